"""How well a model's scores predict the labels that a file has."""

import contextlib
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from fastopt.cli.inputs import distinct, value_of
from fastopt.cli.output import label_text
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
    # A label is found as it is, or as it is written, or as the number that it spells.
    places = {key: k for k, label in enumerate(model.classes.tolist()) for key in (label, label_text(label))}
    labels, rows_label = distinct(y)
    keys = ((label, text := label_text(label), value_of(text)) for label in labels.tolist())
    truth = np.array([next((places[key] for key in each if key in places), -1) for each in keys])[rows_label]
    if (truth < 0).all():
        return {}
    right = (truth >= 0) & (model.fit.from_scores(scores) == model.classes[truth])
    counts = np.bincount(groups := np.where(truth < 0, model.classes.size + rows_label, truth))
    recalls = np.bincount(groups, right)[counts > 0] / counts[counts > 0]
    metrics = {"accuracy": right.mean(), "balanced_accuracy": recalls.mean()}
    if (truth < 0).any():
        return metrics | {"unknown_labels": int(np.count_nonzero(truth < 0))}
    if has_probabilities(model.results[0].loss):
        chances = model.fit.probabilities(scores)[np.arange(y.size), truth]
        metrics["log_loss"] = -np.log(np.maximum(chances, TINY)).mean()
    if model.classes.size == recalls.size == 2:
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
