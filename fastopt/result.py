"""What a solve returns."""

import abc
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastopt.checks import checked_vector
from fastopt.data.origin import Origin
from fastopt.data.predictions import by_block
from fastopt.data.validation import checked_matrix
from fastopt.jit import Floats
from fastopt.losses import loss_name
from fastopt.losses.protocol import Loss, has_probabilities, mean
from fastopt.status import Status
from fastopt.threads import Threads


class ConvergenceWarning(UserWarning):
    """A solve stopped short of its tolerance."""


class History(NamedTuple):
    """One entry for each time that the run was certified. A pass is one visit to every row."""

    epochs: Floats
    passes: Floats
    seconds: Floats
    objective: Floats
    gap: Floats
    net_seconds: Floats = np.empty(0)  # without the checks and callbacks; empty in a result pickled by 0.1


class Predictor(abc.ABC):
    """The predictions of one linear model, or of one for each target."""

    coef: Floats
    intercept: Any

    @abc.abstractmethod
    def _check_input(self, X: Any) -> None: ...

    @abc.abstractmethod
    def from_scores(self, scores: Floats) -> NDArray[Any]: ...

    @abc.abstractmethod
    def probabilities(self, scores: Floats) -> Floats: ...

    def _offset_shape(self, scores: Floats) -> tuple[int, ...]:
        return scores.shape

    @by_block
    def predict_scores(self, X: Any, offset: ArrayLike | None = None) -> Floats:
        """X·coef + intercept + offset. Many targets share one offset for each row."""
        self._check_input(X)
        scores = linear_scores(X, self.coef, self.intercept)
        if offset is not None:
            shape = self._offset_shape(scores)
            np.add(scores.T, checked_vector(offset, "offset", shape).reshape(shape).T, out=scores.T)
        return scores

    @by_block
    def predict(self, X: Any, offset: ArrayLike | None = None) -> NDArray[Any]:
        """Labels, coded as they were in training; or for a regression the fitted mean or quantile."""
        return self.from_scores(self.predict_scores(X, offset))

    @by_block
    def predict_proba(self, X: Any, offset: ArrayLike | None = None) -> Floats:
        """The probability of each label, in the order of `classes`; or of each output's positive label."""
        return self.probabilities(self.predict_scores(X, offset))


@dataclass(frozen=True, eq=False, repr=False)
class Result(Predictor):
    """A fitted linear model, or the minimiser of a function, and the proof of how good it is.

    `gap` is an upper bound on `objective` minus the optimum, or infinity where the penalty allows no such bound.
    """

    coef: Floats
    intercept: Any
    objective: float
    gap: float
    status: Status
    solver: str
    history: History
    loss: Loss = None
    classes: NDArray[Any] | None = None
    dual: Floats | None = None  # each row's dual value, from which a warm start resumes; None on Dask
    state: dict[str, Any] | None = None  # the same for a stream
    validation_losses: Floats | None = None  # at each check after the first
    origin: Origin = Origin()  # noqa: RUF009

    @property
    def index_base(self) -> int | None:
        return self.origin.index_base

    @property
    def n_features(self) -> int:
        return len(self.coef)

    @property
    def x(self) -> Floats:
        """`coef`, by the name that suits a function's minimiser."""
        return self.coef

    @property
    def converged(self) -> bool:
        return self.status in (Status.GAP, Status.STATIONARY)

    def __repr__(self) -> str:
        return (
            f"<Result {self.solver}: objective={self.objective:.9g}, gap={self.gap:.2g}, "
            f"status={self.status.value!r}, epochs={self.history.epochs[-1]:.0f}>"
        )

    def without_dual(self) -> "Result":
        return replace(self, dual=None)

    def _check_input(self, X: Any) -> None:
        if self.loss is None:
            raise TypeError("this result is a function's minimiser, not a linear model, so it cannot predict")
        self.origin.check(X)

    def from_scores(self, scores: Floats) -> NDArray[Any]:
        if self.classes is None:
            return mean(self.loss, scores)
        return self.classes[scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0).astype(np.intp)]

    def probabilities(self, scores: Floats) -> Floats:
        if not has_probabilities(self.loss):
            raise TypeError(f"the {loss_name(self.loss)} loss gives no probabilities; use predict or predict_scores")
        return mean(self.loss, scores)


def linear_scores(X: Any, coef: Floats, intercept: Any) -> Floats:
    threads = Threads.of(None)
    matrix = checked_matrix(X, threads)
    if matrix.shape[1] != len(coef):
        raise ValueError(f"X must have the model's {len(coef)} columns, but it has {matrix.shape[1]}")
    scores = np.full((matrix.shape[0], *coef.shape[1:]), intercept, np.float64)
    if scores.size:
        matrix.times(np.ascontiguousarray(coef, np.float64).ravel(), threads, out=scores.ravel())
    return scores
