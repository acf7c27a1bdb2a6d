"""How well a model's scores predict the labels that a file has."""

import contextlib
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from fastopt.cli.inputs import distinct
from fastopt.elementary import TINY
from fastopt.jit import Floats
from fastopt.losses.protocol import has_probabilities
from fastopt.problem import Problem
from fastopt.result import Result
from fastopt.saved import Model
from fastopt.threads import Threads


def classification_metrics(model: Model, scores: Floats, y: NDArray[Any]) -> dict[str, float]:
    """A label that the model does not know counts as a mistake. If it knows none, there are no metrics."""
    assert model.classes is not None
    places: dict[Any, int] = {label: k for k, label in enumerate(model.classes.tolist())}
    labels, rows_label = distinct(y)
    truth = np.array([places.get(label, places.get(str(label), -1)) for label in labels.tolist()])[rows_label]
    if (truth < 0).all():
        return {}
    right = (truth >= 0) & (model.result.from_scores(scores) == model.classes[truth])
    recalls = np.bincount(rows_label, right) / np.bincount(rows_label)
    metrics = {"accuracy": right.mean(), "balanced_accuracy": recalls.mean()}
    if (truth < 0).any():
        return metrics | {"unknown_labels": int(np.count_nonzero(truth < 0))}
    if has_probabilities(model.results[0].loss):
        chances = model.result.probabilities(scores)[np.arange(y.size), truth]
        metrics["log_loss"] = -np.log(np.maximum(chances, TINY)).mean()
    if len(places) == labels.size == 2:
        metrics["auc"] = _area_under_curve(scores if scores.ndim == 1 else scores[:, 1] - scores[:, 0], truth == 1)
    return metrics


def _area_under_curve(scores: Floats, positive: NDArray[np.bool_]) -> float:
    """The chance that a positive row scores above a negative one, with a tie as half."""
    above, below = np.sort(scores[positive]), np.sort(scores[~positive])
    beaten = np.searchsorted(below, above, "left") + np.searchsorted(below, above, "right")
    return float(beaten.mean() / (2 * below.size))


def regression_metrics(result: Result, scores: Floats, y: NDArray[Any]) -> dict[str, float]:
    y = y.astype(np.float64)
    errors = result.from_scores(scores) - y
    metrics = {"rmse": np.sqrt(np.mean(errors**2)), "mae": np.abs(errors).mean()}
    if np.ptp(y):
        metrics["r2"] = 1 - np.mean(errors**2) / y.var()
    with contextlib.suppress(ValueError):  # targets that the loss does not take
        bare = Problem(sp.csr_array((y.size, 1)), y, result.loss, fit_intercept=False)
        metrics["mean_loss"] = bare.backend(Threads.of(None)).value(scores)
    return metrics
