"""A problem's objective, derivatives and gap at any point, for other tools."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastopt.backends.oracles import DrawnRows, drawn_rows
from fastopt.certificate import Iterate, certify, penalty_of
from fastopt.checks import as_numbers, check_type, checked_vector, require
from fastopt.driver import Driver, warn_of
from fastopt.jit import Floats, Integers, frozen, kernel
from fastopt.options import Options
from fastopt.oracles import estimate
from fastopt.penalties.protocol import curvature_product, face, feasible
from fastopt.problem import Problem
from fastopt.result import Result
from fastopt.saved import Model
from fastopt.threads import Threads

# How far outside its constraints rounding may have left a point, relative to its largest coefficient.
_FEASIBLE_ENOUGH = 1e-12


class Bounds(NamedTuple):
    """F at a point, and bounds on how far that is above the optimum."""

    objective: float
    gap: float
    least_gap: float


@kernel
def _batch_gradient(rows: DrawnRows, x: Floats, batch: Integers, out: Floats) -> None:
    estimate(rows, x, batch, out)


class Evaluator:
    """A problem as functions of a point, in the units of X.

    A point is a `Result`, a `Model`, a tuple (coef, intercept), or a flat vector of `size` numbers: the coefficients,
    and then the intercepts if they are fitted. Gradients and the Hessian are in that flat layout.
    """

    def __init__(self, problem: Problem, n_threads: int | None = None) -> None:
        check_type(problem, "problem", Problem)
        self._problem, self._n_threads = problem, Options(n_threads=n_threads).n_threads
        self._backend = backend = problem.backend(Threads.of(self._n_threads))
        self._n_penalised = backend.n_coefficients
        self.size = backend.n_coefficients + backend.width * problem.fit_intercept

    def split(self, point: Any) -> tuple[Floats, Any]:
        """The point as (coef, intercept)."""
        problem = self._problem
        if isinstance(point, Result | Model):
            point = point.coef, point.intercept
        if not isinstance(point, tuple):
            x = checked_vector(point, "a flat point", (self.size,))
            b = x[self._n_penalised :] if problem.fit_intercept else np.zeros(self._backend.width)
            return x[: self._n_penalised].reshape(-1, *problem.score_shape), b if problem.score_shape else float(b[0])
        if len(point) != 2:
            raise TypeError("a point must be a Result, a tuple (coef, intercept) or a flat array")
        if not problem.fit_intercept and np.any(point[1]):
            raise ValueError(f"the problem fits no intercept, but the point's is {point[1]}")
        return point if problem.fit_intercept else (point[0], np.zeros(problem.score_shape))

    def objective(self, point: Any, penalty: bool = True) -> float:
        """F, which is infinite outside the constraints; or with no penalty, the mean loss."""
        x = self._feasible(point) if penalty else self._inward(point)
        if x is None:
            return math.inf
        mean_loss = self._backend.value(self._backend.scores(x))
        return mean_loss + penalty_of(self._problem.regulariser, x[: self._n_penalised]) if penalty else mean_loss

    def gradient(self, point: Any, rows: ArrayLike | None = None, penalty: bool = True) -> Floats:
        """The gradient of F, or at a kink a subgradient. Constraints add nothing to it.

        With the indices of some `rows`, it is an estimate that is unbiased if those are drawn uniformly.
        """
        x = self._inward(point)
        slopes = self._backend.sweep(x)[2] if rows is None else self._estimate(x, as_numbers(rows, "rows"))
        if penalty:
            with np.errstate(all="ignore"):
                slopes[: self._n_penalised] += face(self._problem.regulariser, x[: self._n_penalised])[2]
        return self._outward(slopes)

    def hessian(self, point: Any, penalty: bool = True) -> Any:
        """The derivative of `gradient`, as a SciPy `LinearOperator` whose products take one pass each."""
        from scipy.sparse.linalg import LinearOperator  # slow to import

        x, size = self._inward(point), self._n_penalised
        hessian = self._backend.hessian(self._backend.scores(x))

        def product(vector: Floats) -> Floats:
            response = hessian.product(v := self._inward(np.ravel(vector)))
            if penalty:
                with np.errstate(all="ignore"):
                    response[:size] += curvature_product(self._problem.regulariser, x[:size], v[:size])
            return self._outward(response)

        return LinearOperator((self.size, self.size), product, product, dtype=np.float64)

    def gap(self, point: Any) -> float:
        """An upper bound on F − F* from the point alone, in two passes. `certify` gives a tight one."""
        if (x := self._feasible(point)) is None:
            return math.inf
        with np.errstate(all="ignore"):
            return certify(self._backend, self._problem.regulariser, Iterate(x)).gap

    def certify(self, point: Any, tol: float = 1e-9) -> Bounds:
        """Bound F − F* from both sides to within tol·F, by solving the problem from the point."""
        options = Options(tol, n_threads=self._n_threads)
        if (x := self._feasible(point)) is None or not math.isfinite(objective := self.objective(point)):
            return Bounds(math.inf, math.inf, math.inf)
        driver = Driver(self._problem, self._backend, options)
        best = driver.solve("auto", Iterate(x))
        warn_of([driver.complaint], "solves")
        gap = min(objective - best.objective + best.gap, best.history.gap[0])
        return Bounds(objective, max(gap, 0.0), max(objective - best.objective, 0.0))

    def _inward(self, point: Any) -> Floats:
        return self._problem.unconstrained_point(*self.split(point), "the point")

    def _outward(self, slopes: Floats) -> Floats:
        """The transpose of `_inward`."""
        if affine := self._problem.matrix.affine:
            table = slopes.reshape(-1, self._backend.width)
            table[:-1] = table[:-1] / affine.factors[:, None] + np.outer(affine.shifts, table[-1])
        return slopes[: self.size]

    def _feasible(self, point: Any) -> Floats | None:
        x = self._inward(point)
        inside = feasible(self._problem.regulariser, w := x[: self._n_penalised])
        if np.abs(inside - w).max(initial=0) > _FEASIBLE_ENOUGH * np.abs(w).max(initial=0):
            return None
        return np.append(inside, x[self._n_penalised :])

    @functools.cached_property
    def _rows(self) -> DrawnRows:
        return drawn_rows(self._backend, self._backend.samples.weights * self._backend.n_rows)

    def _estimate(self, x: Floats, rows: Any) -> Floats:
        backend, slopes = self._backend, self._backend.zeros()
        if rows.ndim != 1 or not rows.size or rows.dtype.kind not in "iu":
            raise ValueError(f"rows must be a list of at least one index, not {rows.dtype} of shape {rows.shape}")
        require((rows >= 0) & (rows < backend.n_rows), rows, "rows", f"must be from 0 to {backend.n_rows - 1}")
        counted = rows[backend.samples.weights[rows] > 0].astype(np.int64)
        own_scratch = self._rows._replace(z=np.empty(backend.width), u=np.empty(backend.width))
        _batch_gradient(own_scratch, frozen(x), counted, slopes)
        return slopes if counted.size == rows.size else slopes * (counted.size / rows.size)
