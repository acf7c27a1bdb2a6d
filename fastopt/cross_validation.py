"""Choose a penalty's strength by how well fits to part of the rows predict the rest.

A fold is the same matrix with some weights at zero, so no rows are copied. The folds walk down the path in step, which
lets them all stop once weaker penalties, the dearest to solve, no longer help.
"""

import contextlib
import copy
import dataclasses
import math
import numbers
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastopt.backends.cpu import CpuBackend
from fastopt.checks import as_numbers, check_choice, check_type, checked_count, require
from fastopt.data.matrix import Matrix
from fastopt.driver import warn_of
from fastopt.jit import Floats, Integers
from fastopt.losses.protocol import has_probabilities
from fastopt.many import ManyResults, MultiOutput, OneVsRest, reweighted
from fastopt.options import Options
from fastopt.paths import Walk, check_has_strength, checked_strengths, falling_shares
from fastopt.problem import Problem
from fastopt.progress import Progress
from fastopt.result import Result
from fastopt.solvers import resolve_solver
from fastopt.solvers.base import Solver
from fastopt.strengths import held_back, largest_strength
from fastopt.threads import Threads

Fit = Result | ManyResults
Metric = Callable[[Any, Integers], float]
Split = tuple[NDArray[np.bool_], NDArray[np.bool_]]  # the rows to train on, and those held out

MAX_FOLDS = 1000
# A default grid ends once so many strengths in a row have improved on nothing.
_PATIENCE = 4
# While it still gains this share of the score for each tenfold fall, it goes on, to at most so many times its length.
_WORTHWHILE, _MOST_LENGTHS = 1e-3, 4
# With more walks than this, each keeps only its coefficients between strengths.
_MAX_FULL_WALKS = 20


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """`scores[k, f]` is fold f's held-out score at `strengths[k]`. Lower is better."""

    strengths: Floats
    scores: Floats
    mean: Floats  # over the folds, by their held-out weight
    metric: str
    strength: float  # the best
    result: Any  # the fit to all the rows at that strength: a Result, or ManyResults

    @property
    def standard_error(self) -> Floats:
        n_folds = self.scores.shape[1]
        return self.scores.std(axis=1) / np.sqrt(n_folds - 1) if n_folds > 1 else np.zeros_like(self.mean)

    def __repr__(self) -> str:
        return f"<CrossValidation: strength={self.strength:.3g}, held-out {self.metric} {np.nanmin(self.mean):.6g}>"


def cross_validate(
    problem: Problem | OneVsRest | MultiOutput,
    solver: str | Solver = "auto",
    *,
    folds: int | Iterable[tuple[ArrayLike, ArrayLike]] = 5,
    metric: str | Metric = "auto",
    strengths: ArrayLike | None = None,
    n_points: int = 33,
    min_ratio: float | None = None,
    **options: Any,
) -> CrossValidation:
    """Find the strength that predicts held-out rows best, and fit all the rows at it.

    Args:
        problem: As for `path`, whose penalty gives only the shape. Many targets share one strength.
        solver: As for `solve`.
        folds: How many random folds, each with its share of every label. Or pairs of row numbers (train, test).
        metric: The held-out "loss"; the "error" rate; or function(fit, test_rows), where lower is better. "auto" is
            the error for a classifier that gives no probabilities, and otherwise the loss.
        strengths: All of these are tried. By default they fall geometrically until the held-out score stops improving.
        n_points: How many default strengths lead from the first to `min_ratio` of it.
        min_ratio: The last default strength over the first. By default 1e-4, or 1e-8 for an L2 penalty, and then the
            grid goes on at the same spacing for as long as weaker penalties help.
        options: Those of `solve`, but for `warm_start`. Each holds for one fit at a time, and `seed` draws the folds.
    """
    check_type(problem, "problem", Problem, OneVsRest, MultiOutput)
    settings = Options.of(options, "cross_validate")
    targets = _Targets(problem, solver, dataclasses.replace(settings, progress=False))
    first, labels = targets.first, targets.labels
    if metric == "auto":
        metric = "loss" if labels is None or has_probabilities(first.loss) else "error"
    if not callable(metric):
        check_choice(metric, "metric", ("loss",) if labels is None else ("loss", "error"))
    splits = _splits(folds, first.samples.weights, labels, settings.seed)
    if strengths is None:
        shares = falling_shares(first, n_points, min_ratio, 1e-4)
        further = [shares[1:] * shares[-1] ** k for k in range(1, _MOST_LENGTHS) if min_ratio is None]
        grid = np.concatenate([shares, *further]) * targets.largest_strength()
    else:
        grid = shares = checked_strengths(strengths)

    parts = [_Part(targets, train, len(splits)) for train, _ in splits]
    masses = np.array([first.samples.weights[test].sum() for _, test in splits])
    scores, losses = np.empty((2, grid.size, len(splits)))
    tried: list[int] = []
    with contextlib.closing(Progress(settings.progress)) as bar:
        for k in np.argsort(-grid, kind="stable"):
            bar.show("cross-validating", len(tried) / max(shares.size, len(tried) + 1), f"strength {grid[k]:.3g}")
            for f, fit in enumerate(fits := targets.fit(parts, grid[k])):
                losses[k, f], scores[k, f] = targets.held_out(fit, splits[f][1], metric)
            tried.append(k)
            if strengths is None and k:
                curves = losses[tried] @ masses, scores[tried] @ masses
                if k + 1 >= shares.size and targets.is_perfect(curves[0]):
                    break
                if _has_levelled(*curves, shares, first.n_rows) and not targets.is_held_back(fits, splits):
                    break
        else:
            if grid.size > shares.size:
                warn_of([f"weaker penalties still helped at {grid[-1]:.3g}, the grid's end; try standardize=True"], "")
    grid, scores = grid[: len(tried)], scores[: len(tried)]
    mean = scores @ masses / masses.sum()
    if np.isnan(mean).all():
        raise ValueError("the held-out score is NaN at every strength")
    best = float(grid[tried[np.nanargmin(mean[tried])]])  # of equals, the strongest
    del parts
    (result,) = targets.fit([_Part(targets, None, 1)], best)
    warn_of(targets.complaints, "fits")
    name = metric if isinstance(metric, str) else getattr(metric, "__name__", "score")
    return CrossValidation(grid, scores, mean, name, best, result)


def _has_levelled(losses: Floats, scores: Floats, shares: Floats, n_rows: int) -> bool:
    """Whether the held-out curves so far give no reason to go further down a default grid."""
    if losses.size >= shares.size:
        least_gain = -_WORTHWHILE * math.log10(shares[1])
        return not any(curve[:-1].min() - curve[-1] > least_gain * abs(curve[-1]) for curve in (losses, scores))
    # Until a fit is better than the first by more than chance, or clearly worse, the search has not begun.
    has_begun = losses.min() < (1 - 10 / n_rows) * losses[0] or not losses[-1] < 1.1 * losses[0]
    return has_begun and losses.size - int(max(losses.argmin(), scores.argmin())) > _PATIENCE


def _splits(folds: Any, weights: Floats, labels: Integers | None, seed: int | None) -> list[Split]:
    counted = weights > 0
    if isinstance(folds, numbers.Integral):
        strata = np.zeros(weights.size, np.intp) if labels is None else labels
        # A label's only row is never held out, or its fold could not learn that label.
        rows = np.flatnonzero(counted & (np.bincount(strata, counted)[strata] > 1))
        if (n_folds := checked_count(folds, "folds", 2, MAX_FOLDS)) > rows.size:
            raise ValueError(f"{n_folds} folds need as many rows to hold out, but there are only {rows.size}")
        rows, fold_of = np.random.default_rng(seed).permutation(rows), np.full(weights.size, -1)
        fold_of[rows[np.argsort(strata[rows], kind="stable")]] = np.arange(rows.size) % n_folds
        return [(fold_of != f, fold_of == f) for f in range(n_folds)]
    if not isinstance(folds, Iterable):
        raise TypeError(f"folds must be an integer or pairs of row numbers (train, test), not {folds!r}")
    if not (splits := [(_mask(train, counted), _mask(test, counted)) for train, test in folds]):
        raise ValueError("folds holds no pair (train, test)")
    return splits


def _mask(rows: ArrayLike, counted: NDArray[np.bool_]) -> NDArray[np.bool_]:
    given, mask = as_numbers(rows, "a fold"), np.zeros_like(counted)
    if given.size and (given.dtype.kind == "f" or (given.dtype == bool and given.shape != mask.shape)):
        raise TypeError("a fold must hold row numbers, or a flag for each row")
    require((given >= 0) & (given < mask.size), given, "fold", f"must hold row numbers from 0 to {mask.size - 1}")
    mask[given if given.size else []] = True
    if not (mask & counted).any():
        raise ValueError("each fold must have rows of positive weight both to train on and to hold out")
    return mask & counted


def _results_of(fit: Fit) -> tuple[Result, ...]:
    return fit.results if isinstance(fit, ManyResults) else (fit,)


def _on_rows(problem: Problem, rows: NDArray[np.bool_]) -> Problem:
    return reweighted(problem, problem.samples.weights * rows)


class _Targets:
    """One problem or many, to be fitted on parts of their rows."""

    def __init__(self, problem: Problem | OneVsRest | MultiOutput, solver: str | Solver, options: Options) -> None:
        self.problems: Any = [problem] if isinstance(problem, Problem) else problem
        self.first = first = self.problems[0]
        check_has_strength(first)
        self.solver, self.options, self.threads = resolve_solver(solver, first), options, Threads.of(options.n_threads)
        self.backend, self._stored = first.backend(self.threads), Matrix.over(first.matrix.source)
        self.cancelled = threading.Event()
        self.complaints: list[str | None] = []
        self.labels: Integers | None = None  # each row's place among the classes
        if isinstance(problem, OneVsRest):
            self.labels = problem.codes
        elif isinstance(problem, Problem) and first.classes is not None:
            self.labels = np.maximum(first.samples.y, 0).astype(np.intp)

    def largest_strength(self) -> float:
        on = self.backend.with_samples
        return max(largest_strength(problem, on(problem.samples), self.options)[0] for problem in self.problems)

    def fit(self, parts: list["_Part"], strength: float) -> list[Fit]:
        size = len(self.problems)
        jobs = [[(part, k)] for part in parts for k in range(size)]
        try:
            results, complaints = zip(*self.threads.run(lambda _, job: job[0].fit(job[1], strength), jobs), strict=True)
        except BaseException:
            self.cancelled.set()
            raise
        self.complaints += complaints
        if isinstance(self.problems, list):
            return list(results)
        return [ManyResults(results[k : k + size], self.problems.classes) for k in range(0, len(results), size)]

    def _scores(self, result: Result) -> Floats:
        z = self._stored.times(np.ascontiguousarray(result.coef).ravel(), self.threads).reshape(self.first.n_rows, -1)
        z += result.intercept + (0 if self.first.offset is None else self.first.offset.reshape(z.shape))
        return z

    def is_perfect(self, losses: Floats) -> bool:
        """With no noise in the targets, weaker penalties would help for ever."""
        return bool(losses[-1] <= losses[0] * (1e-12 if self.labels is None else 1e-3))

    def is_held_back(self, fits: list[Fit], splits: list[Split]) -> bool:
        """Whether the penalty still keeps out a useful column, as where another in larger units set the grid's top."""
        weights = self.first.samples.weights
        train_share = sum(weights @ test for _, test in splits) / sum(weights @ train for train, _ in splits)
        for problem, results in zip(self.problems, zip(*map(_results_of, fits), strict=True), strict=True):
            backend = self.backend.with_samples(problem.samples)
            held, fitted = np.zeros((2, weights.size, backend.width))
            for result, (train, test) in zip(results, splits, strict=True):
                slopes = backend.derivatives(self._scores(result).ravel()).reshape(held.shape) * weights[:, None]
                held[test] += slopes[test]
                fitted[train] += train_share * slopes[train]
            if held_back(problem, results[0].coef, self.threads, held, fitted, n_targets=len(self.problems)).any():
                return True
        return False

    def held_out(self, fit: Fit, rows: NDArray[np.bool_], metric: str | Metric) -> tuple[float, float]:
        """The mean loss on these rows, and the metric."""
        backend = _on_rows(self.first, rows).backend(self.threads)
        losses, highest, guesses = [], np.full(rows.size, -np.inf), np.zeros(rows.size, np.intp)
        for k, result in enumerate(_results_of(fit)):
            z = self._scores(result)
            samples = backend.samples._replace(y=self.problems[k].samples.y)
            losses.append(backend.with_samples(samples).value(z.ravel()))
            if metric == "error" and isinstance(fit, ManyResults):
                guesses[z[:, 0] > highest], highest = k, np.maximum(highest, z[:, 0])
            elif metric == "error":
                guesses = z.argmax(axis=1) if self.first.score_shape else (z[:, 0] > 0).astype(np.intp)
        loss = float(np.mean(losses))
        if callable(metric):
            return loss, float(metric(fit, np.flatnonzero(rows)))
        # Rounded, so that strengths which make as many mistakes tie.
        return loss, loss if metric == "loss" else round(backend.samples.weights[guesses != self.labels].sum(), 14)


class _Part:
    """The rows that one fold trains on, and a walk down the path for each target."""

    def __init__(self, targets: _Targets, rows: NDArray[np.bool_] | None, n_parts: int) -> None:
        first, size = targets.first, len(targets.problems)
        self._targets, self._problem = targets, first if rows is None else _on_rows(first, rows)
        if first.score_shape:
            self._problem.with_targets(first.samples.y)  # refuses a fold that lacks a class
        if first.standardize and rows is not None:  # by its own rows alone
            offset = None if first.offset is None else first.offset.reshape(-1, *first.score_shape)
            self._problem = Problem(
                first.matrix.source, first.samples.y, first.loss, first.penalty, fit_intercept=first.fit_intercept,
                sample_weight=self._problem.samples.weights, offset=offset, standardize=True,
            )  # fmt: skip
        lanes = max(1, targets.threads.lanes // (n_parts * size))
        self._backend: CpuBackend = self._problem.backend(targets.threads._replace(lanes=lanes))
        if self._problem.matrix is first.matrix:
            self._backend.share_columns(targets.backend)
        self._walks = [Walk(targets.solver, targets.options, None, targets.cancelled) for _ in range(size)]
        self._is_one_of_many = n_parts * size > _MAX_FULL_WALKS

    def fit(self, k: int, strength: float) -> tuple[Result, str | None]:
        problem, target = copy.copy(self._problem), self._targets.problems[k]
        problem.samples, problem.classes = problem.samples._replace(y=target.samples.y), target.classes
        result, complaint = self._walks[k].to(strength, problem, self._backend.with_samples(problem.samples))
        if self._is_one_of_many:
            self._walks[k].forget_rows()
        return dataclasses.replace(result, dual=None), complaint
