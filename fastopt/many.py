"""Many targets on one prepared matrix, solved in parallel."""

import contextlib
import copy
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastopt.backends.cpu import CpuBackend
from fastopt.certificate import Iterate
from fastopt.checks import as_numbers, check_type, checked_vector, is_dask, normalised_weights, refuse_dask
from fastopt.data.blocks import BlockMatrix
from fastopt.data.targets import MAX_REMOTE_CLASSES, shares_of
from fastopt.driver import Driver, warn_of
from fastopt.early_stopping import EarlyStopping
from fastopt.jit import Floats, Integers
from fastopt.losses import loss_name, resolve_loss
from fastopt.losses.protocol import Loss, Targets, targets
from fastopt.options import Options
from fastopt.penalties import Penalty
from fastopt.problem import Problem
from fastopt.progress import Progress
from fastopt.remote.recipes import is_remote, reduced
from fastopt.remote.vectors import per_row
from fastopt.result import Predictor, Result
from fastopt.solvers.base import Solver
from fastopt.threads import Threads

Output = TypeVar("Output")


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
        if is_dask(X):
            X, Y, options = _on_blocks(X, Y, options)
        self._table = table = per_row(_own_table, Y)
        if table.ndim != 2 or not table.shape[1]:
            raise ValueError(f"Y must have a column for each target, but its shape is {table.shape}")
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
        if is_dask(X):
            X, y, options = _on_blocks(X, y, options)
        labels, weights = per_row(checked_labels, y), options.get("sample_weight")
        counted = (shares_of(weights, X) if is_remote(X) else normalised_weights(weights, labels.size)) > 0
        self.classes, self.codes = coded_labels(labels, counted)
        if self.classes.size < 2:
            raise ValueError(f"y must hold at least two labels on rows of positive weight, but it has {self.classes}")
        super().__init__(X, self.classes.size, loss, penalty, **options)

    def _target(self, k: int) -> NDArray[Any]:
        return self.codes == k


def _on_blocks(X: Any, y: Any, options: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    X, y, weights, offset = BlockMatrix.of(X, y=y, **{name: options.get(name) for name in ("sample_weight", "offset")})
    return X, y, options | {"sample_weight": weights, "offset": offset}


def _own_table(Y: ArrayLike) -> NDArray[Any]:
    table = as_numbers(Y, "Y").copy(order="F")
    if table.ndim == 2:
        checked_vector(table, "Y", table.shape)
    return table


def checked_labels(y: ArrayLike) -> NDArray[Any]:
    refuse_dask(y, "y")
    labels = np.asarray(y)
    if labels.ndim != 1 or not labels.size:
        raise ValueError(f"y must hold one label for each row, but its shape is {labels.shape}")
    # NumPy would turn a NaN among strings into the label "nan".
    as_given = np.array(y, object) if labels.dtype.kind == "U" and not isinstance(y, np.ndarray) else labels
    if _missing(np.fromiter(set(as_given), object) if as_given.dtype == object else as_given).any():
        place = _missing(as_given).argmax()
        raise ValueError(f"y must have no missing labels, but y[{place}] is {as_given[place]}")
    return labels


def _missing(labels: NDArray[Any]) -> NDArray[np.bool_]:
    """None, and whatever is not plainly equal to itself: NaN, NaT and pandas' NA."""
    if labels.dtype != object:
        return labels != labels
    return np.array([label is None or not any((label == label) is yes for yes in (True, np.True_)) for label in labels])


def coded_labels(labels: NDArray[Any], counted: NDArray[np.bool_] | None = None) -> tuple[NDArray[Any], Integers]:
    """The sorted labels of the counted rows, and each row's place among them, which is past the end for any other."""
    if is_remote(labels):
        classes = reduced(_union, _classes_of, labels, counted)
        return classes, per_row(_places_among, classes, labels)
    seen = labels if counted is None else labels[counted]
    if labels.dtype == object:  # hashing is far faster than sorting objects
        classes = np.sort(np.fromiter(set(seen), object))
        return classes, _places_among(classes, labels)
    if labels.dtype.kind in "biuf" and (low := seen.min()) < (high := seen.max()):
        is_high = labels == high
        if (is_high | (labels == low)).all():
            return np.array([low, high]), is_high.astype(np.intp)
    classes = np.unique(seen)
    return classes, _places_among(classes, labels)


def _places_among(classes: NDArray[Any], labels: NDArray[Any]) -> Integers:
    if object in (labels.dtype, classes.dtype):
        place_of = dict.fromkeys(labels, classes.size) | {label: k for k, label in enumerate(classes)}
        return np.fromiter(map(place_of.get, labels), np.intp, labels.size)
    places = np.searchsorted(classes, labels).clip(max=classes.size - 1)
    return np.where(classes[places] == labels, places, classes.size)


def _classes_of(labels: NDArray[Any], counted: NDArray[np.bool_] | None) -> NDArray[Any]:
    """One block's."""
    seen = labels if counted is None else labels[counted]
    return _union(coded_labels(seen)[0] if seen.size else seen, seen[:0])


def _union(classes: NDArray[Any], others: NDArray[Any]) -> NDArray[Any]:
    if (union := np.union1d(classes, others)).size > MAX_REMOTE_CLASSES:
        raise ValueError(f"y must hold at most {MAX_REMOTE_CLASSES:,} different labels on Dask")
    return union


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ManyResults(Predictor):
    """One `Result` for each target. Arrays have the targets on their last axis."""

    results: tuple[Result, ...]
    classes: NDArray[Any] | None  # the labels of a one-against-rest fit

    @functools.cached_property
    def coef(self) -> Floats:  # type: ignore[override]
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

    @property
    def n_features(self) -> int:
        return self.results[0].n_features

    @property
    def index_base(self) -> int | None:
        return self.results[0].index_base

    def __repr__(self) -> str:
        return f"<ManyResults: {len(self.results)} targets, converged={self.converged}>"

    def _check_input(self, X: Any) -> None:
        self.results[0].origin.check(X)

    def _offset_shape(self, scores: Floats) -> tuple[int, ...]:
        return scores.shape[:1]

    def from_scores(self, scores: Floats) -> NDArray[Any]:
        if self.classes is not None:
            return self.classes[scores.argmax(axis=1)]
        return np.stack([result.from_scores(z) for result, z in zip(self.results, scores.T, strict=True)], axis=1)

    def probabilities(self, scores: Floats) -> Floats:
        """Scaled to sum to one if the targets are one against the rest."""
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
    results, complaints = solve_each(problems[0], len(problems), lambda k: Task(problems[k], solver), settings)
    warn_of(complaints, "targets")
    return ManyResults(results, problems.classes)


class Task(NamedTuple):
    """One solve among several on a matrix. A callback here takes the place of the one that they share."""

    problem: Problem
    solver: str | Solver
    start: Iterate | None = None
    callback: Callable[[Result], Any] | None = None


def solve_each(
    first: Problem, n_tasks: int, task_at: Callable[[int], Task], settings: Options
) -> tuple[tuple[Result, ...], tuple[str | None, ...]]:
    """Each result, and why it stopped short if it did. The problems all come from `first`, and share its matrix."""
    shared = first.backend(share_of(settings, n_tasks))

    def solve_one(k: int, each: Options, cancelled: threading.Event) -> tuple[Result, str | None]:
        problem, solver, start, callback = task_at(k)
        each = dataclasses.replace(each, callback=callback) if callback else each
        driver = Driver(problem, backend_beside(shared, problem), each, cancelled)
        result = driver.solve(solver, start)
        result = callback.conclude(result) if isinstance(callback, EarlyStopping) else result
        # Keeping every dual would take memory of order rows × targets.
        return result.without_dual(), driver.complaint

    results, complaints = zip(*in_parallel(solve_one, n_tasks, settings, "targets"), strict=True)
    return results, complaints


def in_parallel(
    job: Callable[[int, Options, threading.Event], Output], n_jobs: int, settings: Options, what: str
) -> list[Output]:
    """Each job(k, options, cancelled), under one progress bar. If one fails, the others are cancelled."""
    cancelled, finished, caller = threading.Event(), [], threading.get_ident()
    if n_jobs == 1:
        return [job(0, settings, cancelled)]
    each = dataclasses.replace(settings, progress=False)

    def run(_: int, k: int) -> Output:
        output = job(k, each, cancelled)
        finished.append(k)
        if threading.get_ident() == caller:
            bar.show(what, len(finished) / n_jobs, f"{len(finished)} of {n_jobs}")
        return output

    with contextlib.closing(Progress(settings.progress)) as bar:
        try:
            return Threads.of(settings.n_threads).run(run, [[k] for k in range(n_jobs)])
        finally:
            cancelled.set()


def share_of(settings: Options, n_jobs: int) -> Threads:
    """The threads for one of so many jobs."""
    threads = Threads.of(settings.n_threads)
    return threads._replace(lanes=max(1, threads.lanes // n_jobs))


def reweighted(problem: Problem, weights: ArrayLike) -> Problem:
    """The same matrix under other weights, which must be zero wherever the problem's own are."""
    other = copy.copy(problem)
    other.samples = problem.samples._replace(weights=shares_of(weights, problem.matrix))
    return other


def backend_beside(shared: CpuBackend, problem: Problem) -> CpuBackend:
    """A back end for the problem, with as much of another's work on the columns as holds for it too."""
    if problem.samples.weights is shared.samples.weights:
        return shared if problem.samples is shared.samples else shared.with_samples(problem.samples)
    backend = problem.backend(shared.threads)
    if problem.matrix is shared.matrix and problem.place == "cpu":
        backend.share_columns(shared)
    return backend
