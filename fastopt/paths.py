"""Regularisation paths: one problem at a falling sequence of strengths, each solve starting from the last."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterable, Sequence
from typing import Any, overload

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike

from fastopt.backends.cpu import CpuBackend
from fastopt.certificate import Certificate, Iterate
from fastopt.checks import MAX_MAGNITUDE, check_type, checked_count, checked_number, per_item, require
from fastopt.driver import Driver, warn_of
from fastopt.gram.starts import gram_starts
from fastopt.jit import Floats
from fastopt.losses.protocol import has_constant_curvature
from fastopt.options import Options
from fastopt.penalties import CustomPenalty
from fastopt.penalties.protocol import feasible
from fastopt.problem import Problem
from fastopt.progress import Progress
from fastopt.result import Result
from fastopt.solvers import resolve_solver
from fastopt.solvers.base import Solver
from fastopt.strengths import at_strength, largest_strength
from fastopt.threads import Threads

MAX_POINTS = 1_000_000
_MAX_PLOTTED = 200
# Rounding error builds up in scores that are handed on, so every so many points they are computed again.
_FRESH_EVERY = 34


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Path(Sequence[Result]):
    """`path[k]` is the `Result` at `strengths[k]`. Arrays have the points on their first axis."""

    strengths: Floats
    sparse_coef: Any  # a CSR array with each point's flattened coefficients for a row
    _coef_shape: tuple[int, ...]
    _results: tuple[Result, ...]  # without their coefficients

    def __len__(self) -> int:
        return len(self._results)

    @overload
    def __getitem__(self, k: int) -> Result: ...
    @overload
    def __getitem__(self, k: slice) -> "Path": ...
    def __getitem__(self, k: int | slice) -> "Result | Path":
        if isinstance(k, slice):
            return Path(self.strengths[k], self.sparse_coef[k], self._coef_shape, self._results[k])
        k = range(len(self))[k]
        return dataclasses.replace(self._results[k], coef=self.sparse_coef[[k]].toarray().reshape(self._coef_shape))

    def __repr__(self) -> str:
        ends = f" from {self.strengths[0]:.3g} to {self.strengths[-1]:.3g}" if self else ""
        return f"<Path: {len(self)} strengths{ends}, converged={self.converged}>"

    @functools.cached_property
    def coef(self) -> Floats:
        return self.sparse_coef.toarray().reshape(len(self), *self._coef_shape)

    @property
    def intercept(self) -> Floats:
        return np.array([result.intercept for result in self._results])

    @property
    def objective(self) -> Floats:
        return np.array([result.objective for result in self._results])

    @property
    def gap(self) -> Floats:
        return np.array([result.gap for result in self._results])

    @property
    def epochs(self) -> Floats:
        return np.array([result.history.epochs[-1] for result in self._results])

    @property
    def converged(self) -> bool:
        return all(result.converged for result in self._results)

    def plot(self, ax: Any = None) -> Any:
        """Draw the coefficients, or the 200 that grow largest, against the strength. Return the Matplotlib axes."""
        if ax is None:
            import matplotlib.pyplot as plt

            ax = plt.subplots()[1]
        peaks = abs(self.sparse_coef).max(axis=0).toarray().ravel()
        shown = np.argsort(-peaks, kind="stable")[: min(_MAX_PLOTTED, np.count_nonzero(peaks))]
        ax.plot(self.strengths, self.sparse_coef[:, shown].toarray(), linewidth=1)
        ax.set(xscale="log", xlabel="strength", ylabel="coefficient")
        ax.xaxis.set_inverted(True)
        return ax


def _foreseen(
    problem: Problem, strength: float, earlier: float, first: Certificate, later: float, second: Certificate
) -> Iterate | None:
    """A lasso path is straight between its kinks, and so are its scores, dual and gradient, which then take no pass."""
    if not has_constant_curvature(problem.loss) or not 0 < later - strength < 1.01 * (earlier - later):
        return None
    share = (later - strength) / (earlier - later)
    ahead = Iterate(*(now + share * (now - was) for was, now in zip(first[:4], second[:4], strict=True)))
    return ahead if np.array_equal(feasible(problem.regulariser, ahead.x[:-1]), ahead.x[:-1]) else None


class Walk:
    """Solves at falling strengths, each starting from those before."""

    def __init__(
        self, solver: str | Solver, options: Options, start: Iterate | None = None,
        cancelled: threading.Event | None = None,
    ) -> None:  # fmt: skip
        self._solver, self._options, self._start, self._cancelled = solver, options, start, cancelled
        self._trail: list[tuple[float, Certificate]] = []
        self._n_points = 0

    def to(
        self, strength: float, problem: Problem, backend: CpuBackend, guess: Iterate | None = None
    ) -> tuple[Result, str | None]:
        """The result, and why it stopped short if it did. A guess takes the place of the usual start."""
        driver, start = Driver(at_strength(problem, strength), backend, self._options, self._cancelled), self._start
        self._n_points += 1
        if guess:
            start = guess
        elif start and self._n_points % _FRESH_EVERY == 0:
            start, self._trail = Iterate(start.x, dual=start.dual), []
        elif len(self._trail) == 2:
            start = _foreseen(driver.problem, strength, *self._trail[0], *self._trail[1]) or start
        result = driver.solve(self._solver, start)
        reached = driver.reached
        self._start, self._trail = reached.at, [*self._trail[-1:], (strength, reached)]
        return result, driver.complaint

    def forget_rows(self) -> None:
        """Keep only the coefficients, so that many walks take no memory of order rows."""
        self._start, self._trail = Iterate(self._start.x) if self._start else None, []


def check_has_strength(problem: Problem) -> None:
    if isinstance(problem.penalty, CustomPenalty):
        return
    if problem.penalty is None or not (problem.penalty.l1 or problem.penalty.l2):
        raise ValueError(f"a path needs a penalty with a strength, such as L1(1), but it is {problem.penalty!r}")


def falling_shares(problem: Problem, n_points: int, min_ratio: float | None, usual_for_l1: float) -> Floats:
    """A geometric grid of shares of the largest strength."""
    if min_ratio is None:
        min_ratio = usual_for_l1 ** (
            1 if isinstance(problem.penalty, CustomPenalty) or (problem.penalty and problem.penalty.l1) else 2
        )
    min_ratio = checked_number(min_ratio, "min_ratio", 0, 1, strict=True)
    return np.geomspace(1, min_ratio, checked_count(n_points, "n_points", 1, MAX_POINTS))


def checked_strengths(strengths: ArrayLike) -> Floats:
    grid = np.atleast_1d(per_item(strengths, "strengths", item="point"))
    checked_count(grid.size, "the number of strengths", 1, MAX_POINTS)
    require((grid >= 0) & (grid <= MAX_MAGNITUDE), grid, "strengths", "must be finite and not negative")
    return grid


def path(
    problem: Problem,
    solver: str | Solver = "auto",
    *,
    strengths: ArrayLike | None = None,
    n_points: int = 100,
    min_ratio: float | None = None,
    **options: Any,
) -> Path:
    """Solve a problem at many strengths of its penalty.

    The penalty gives only the shape: its factors, bounds, groups, and ratio of L2 to L1. A strength is that of the L1
    part, or of the L2 part if there is no other.

    Args:
        problem: A problem with a penalty.
        solver: As for `solve`.
        strengths: Solved from the largest down, and returned in the order given. By default they fall geometrically
            from the least strength that holds every penalised coefficient at zero.
        n_points: How many default strengths.
        min_ratio: The last default strength over the first. By default 1e-3, or 1e-2 if there are more columns than
            rows; and the square of that for an L2 penalty.
        options: Those of `solve`, but for `warm_start`. Each holds for one point at a time.
    """
    check_type(problem, "problem", Problem)
    check_has_strength(problem)
    settings, solver = Options.of(options, "path"), resolve_solver(solver, problem, problem.place)
    backend, each = problem.backend(Threads.of(settings.n_threads)), dataclasses.replace(settings, progress=False)
    start: Iterate | None = None
    if strengths is None:
        shares = falling_shares(problem, n_points, min_ratio, 1e-2 if problem.n_features > problem.n_rows else 1e-3)
        top, start = largest_strength(problem, backend, each)
        grid = top * shares
    else:
        grid = checked_strengths(strengths)
    guesses = gram_starts(problem, backend, -np.sort(-grid), each) if solver.name == "auto" else ()
    found, complaints = walk_down(Walk(solver, each, start), problem, backend, grid, settings.progress, guesses)
    warn_of(complaints, "points")
    return found


def walk_down(
    walk: Walk, problem: Problem, backend: CpuBackend, grid: Floats, progress: bool | None = False,
    guesses: Iterable[Iterate] = (),
) -> tuple[Path, tuple[str | None, ...]]:  # fmt: skip
    """The path, and why each point stopped short if it did. Any guesses are for the largest strengths, in order."""
    points: dict[int, tuple[Any, ...]] = {}
    guesses = iter(guesses)
    with contextlib.closing(Progress(progress)) as bar:
        for k in np.argsort(-grid, kind="stable"):
            result, complaint = walk.to(grid[k], problem, backend, next(guesses, None))
            coef = result.coef.ravel()
            support = np.flatnonzero(coef != 0)
            bare = dataclasses.replace(result, coef=np.empty(0), dual=None)
            points[k] = coef[support], support, bare, complaint
            bar.show("path", len(points) / grid.size, f"strength {grid[k]:.3g}, {support.size:,} nonzeros")
    values, supports, results, complaints = zip(*(points[k] for k in range(grid.size)), strict=True)
    parts = np.concatenate(values), np.concatenate(supports), np.cumsum([0, *map(len, supports)])
    return Path(grid, sp.csr_array(parts, (grid.size, coef.size)), result.coef.shape, results), complaints
