"""Many targets on one prepared matrix, solved in parallel."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastopt.checks import as_numbers, check_type, checked_vector, normalised_weights
from fastopt.driver import Driver, warn_of
from fastopt.jit import Floats
from fastopt.losses import loss_name, resolve_loss
from fastopt.losses.protocol import Loss, Targets, targets
from fastopt.options import Options
from fastopt.penalties import Penalty
from fastopt.problem import Problem
from fastopt.progress import Progress
from fastopt.result import Result, linear_scores
from fastopt.solvers.base import Solver
from fastopt.threads import Threads


class ManyTargets(Sequence[Problem]):
    """Problems that differ only in their targets. Each is made when it is asked for."""

    classes: NDArray[Any] | None = None

    def __init__(self, X: Any, n_targets: int, loss: str | Loss, penalty: Penalty | None, **options: Any) -> None:
        self._n_targets = n_targets
        if targets(resolve_loss(loss)) is Targets.CLASSES:
            raise ValueError("the multinomial loss already fits all classes at once; use fastopt.Problem")
        self._first = Problem(X, self._target(0), loss, penalty, **options)

    def _target(self, k: int) -> NDArray[Any]:
        raise NotImplementedError

    def __len__(self) -> int:
        return self._n_targets

    def __getitem__(self, k: int) -> Problem:  # type: ignore[override]
        return self._first.with_targets(self._target(range(len(self))[k]))


class MultiOutput(ManyTargets):
    """One problem for each column of Y. The other arguments are those of `Problem`, and hold for every column."""

    def __init__(
        self, X: Any, Y: ArrayLike, loss: str | Loss = "squared", penalty: Penalty | None = None, **options: Any
    ) -> None:
        self._table = table = as_numbers(Y, "Y").copy(order="F")
        if table.ndim != 2 or not table.shape[1]:
            raise ValueError(f"Y must have a column for each target, but its shape is {table.shape}")
        checked_vector(table, "Y", table.shape)
        super().__init__(X, table.shape[1], loss, penalty, **options)
        for k in range(1, len(self)):
            try:
                self[k]
            except ValueError as fault:
                raise ValueError(f"in column {k} of Y: {fault}") from None

    def _target(self, k: int) -> NDArray[Any]:
        return self._table[:, k]


class OneVsRest(ManyTargets):
    """One two-class problem for each label in y, which may be of any sortable type. The rest is as for `Problem`."""

    def __init__(
        self, X: Any, y: ArrayLike, loss: str | Loss = "logistic", penalty: Penalty | None = None, **options: Any
    ) -> None:
        if targets(resolve_loss(loss)) is not Targets.SIGNS:
            raise ValueError(f"OneVsRest needs a loss on two classes, not the {loss_name(resolve_loss(loss))} loss")
        labels = np.array(y)
        if labels.ndim != 1 or not labels.size:
            raise ValueError(f"y must hold one label for each row, but its shape is {labels.shape}")
        # NumPy would turn a NaN among strings into the label "nan".
        as_given = np.array(y, object) if labels.dtype.kind in "OU" and not isinstance(y, np.ndarray) else labels
        if (missing := _missing(as_given)).any():
            raise ValueError(f"y must have no missing labels, but y[{missing.argmax()}] is {as_given[missing][0]}")
        self.classes = np.unique(labels[normalised_weights(options.get("sample_weight"), labels.size) > 0])
        if self.classes.size < 2:
            raise ValueError(f"y must hold at least two labels on rows of positive weight, but it has {self.classes}")
        places = np.searchsorted(self.classes, labels).clip(max=self.classes.size - 1)
        self.codes = np.where(self.classes[places] == labels, places, self.classes.size)  # past the end: no weight
        super().__init__(X, self.classes.size, loss, penalty, **options)

    def _target(self, k: int) -> NDArray[Any]:
        return self.codes == k


def _missing(labels: NDArray[Any]) -> NDArray[np.bool_]:
    """None, and whatever is not plainly equal to itself: NaN, NaT and pandas' NA."""
    if labels.dtype != object:
        return labels != labels
    return np.array([label is None or not any((label == label) is yes for yes in (True, np.True_)) for label in labels])


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ManyResults:
    """One `Result` for each target. Arrays have the targets on their last axis."""

    results: tuple[Result, ...]
    classes: NDArray[Any] | None  # the labels of a one-against-rest fit

    @functools.cached_property
    def coef(self) -> Floats:
        return np.stack([result.coef for result in self.results], axis=1)

    @property
    def intercept(self) -> Floats:
        return np.array([result.intercept for result in self.results])

    @property
    def objective(self) -> Floats:
        return np.array([result.objective for result in self.results])

    @property
    def gap(self) -> Floats:
        return np.array([result.gap for result in self.results])

    @property
    def converged(self) -> bool:
        return all(result.converged for result in self.results)

    def __repr__(self) -> str:
        return f"<ManyResults: {len(self.results)} targets, converged={self.converged}>"

    def predict_scores(self, X: Any, offset: ArrayLike | None = None) -> Floats:
        """X·coef + intercept + offset, with one offset for each row."""
        scores = linear_scores(X, self.coef, self.intercept)
        return scores if offset is None else scores + checked_vector(offset, "offset", scores.shape[:1])[:, None]

    def predict(self, X: Any, offset: ArrayLike | None = None) -> NDArray[Any]:
        """The label with the highest score, or for many outputs each one's prediction."""
        return self.from_scores(self.predict_scores(X, offset))

    def predict_proba(self, X: Any, offset: ArrayLike | None = None) -> Floats:
        """Each target's probability of its positive label; scaled to sum to one if they are one against the rest."""
        return self.probabilities(self.predict_scores(X, offset))

    def from_scores(self, scores: Floats) -> NDArray[Any]:
        if self.classes is not None:
            return self.classes[scores.argmax(axis=1)]
        return np.stack([result.from_scores(z) for result, z in zip(self.results, scores.T, strict=True)], axis=1)

    def probabilities(self, scores: Floats) -> Floats:
        if self.classes is not None:  # where every probability would underflow, only their ratios matter
            scores = scores - np.minimum(scores.max(axis=1, keepdims=True) + 100, 0)
        chances = self.results[0].probabilities(scores.ravel())[:, 1].reshape(scores.shape)
        return chances if self.classes is None else chances / chances.sum(axis=1, keepdims=True)


def solve_many(problems: ManyTargets, solver: str | Solver = "auto", **options: Any) -> ManyResults:
    """Solve each problem of a `MultiOutput` or `OneVsRest`, sharing the threads among them.

    The options are those of `solve`, but for `warm_start`, and each holds for one target at a time.
    """
    check_type(problems, "problems", MultiOutput, OneVsRest)
    settings = Options.of(options, "solve_many")
    each, threads = dataclasses.replace(settings, progress=False), Threads.of(settings.n_threads)
    shared = problems[0].backend(threads._replace(lanes=max(1, threads.lanes // len(problems))))
    cancelled, finished, caller = threading.Event(), [], threading.get_ident()

    def solve_one(_: int, k: int) -> tuple[Result, str | None]:
        problem = problems[k]
        driver = Driver(problem, shared.with_samples(problem.samples), each, cancelled)
        # Keeping every dual would take memory of order rows × targets.
        result = dataclasses.replace(driver.solve(solver), dual=None)
        finished.append(k)
        if threading.get_ident() == caller:
            bar.show("targets", len(finished) / len(problems), f"{len(finished)} of {len(problems)}")
        return result, driver.complaint

    with contextlib.closing(Progress(settings.progress)) as bar:
        try:
            results, complaints = zip(*threads.run(solve_one, [[k] for k in range(len(problems))]), strict=True)
        finally:
            cancelled.set()
    warn_of(complaints, "targets")
    return ManyResults(results, problems.classes)
