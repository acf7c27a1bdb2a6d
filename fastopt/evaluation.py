"""A problem's objective, derivatives and gap at any point, for other tools."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastopt.backends.cuda import on_gpu
from fastopt.backends.oracles import row_oracle
from fastopt.certificate import Iterate, certify, penalty_of
from fastopt.checks import as_numbers, check_type, checked_vector, require
from fastopt.driver import Driver, warn_of
from fastopt.jit import Floats
from fastopt.options import Options
from fastopt.oracles import Oracle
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


class Evaluator:
    """A problem as functions of a point, in the units of X.

    A point is a `Result`, a `Model`, a tuple (coef, intercept), or a flat vector of `size` numbers: the coefficients,
    and then the intercepts if they are fitted. Gradients and the Hessian are in that flat layout.
    """

    def __init__(self, problem: Problem, n_threads: int | None = None, device: str = "cpu") -> None:
        check_type(problem, "problem", Problem)
        self._problem, self._options = problem, Options(n_threads=n_threads, device=device)
        backend = problem.backend(Threads.of(self._options.n_threads))
        self._backend = on_gpu(backend, problem.regulariser) if device == "cuda" else backend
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
        mean_loss = self._backend.value(self._backend.scores(self._backend.from_host(x)))
        return mean_loss + penalty_of(self._problem.regulariser, x[: self._n_penalised]) if penalty else mean_loss

    def gradient(self, point: Any, rows: ArrayLike | None = None, penalty: bool = True) -> Floats:
        """The gradient of F, or at a kink a subgradient. Constraints add nothing to it.

        With the indices of some `rows`, it is an estimate that is unbiased if those are drawn uniformly. A table of
        indices gives one such estimate for each of its lines.
        """
        backend, x = self._backend, self._inward(point)
        if rows is None:
            slopes = backend.to_host(backend.sweep(backend.from_host(x))[2])
        else:
            slopes = self._estimates(x, as_numbers(rows, "rows"))
        if penalty:
            with np.errstate(all="ignore"):
                slopes[..., : self._n_penalised] += face(self._problem.regulariser, x[: self._n_penalised])[2]
        return self._outward(slopes)

    def hessian(self, point: Any, penalty: bool = True) -> Any:
        """The derivative of `gradient`, as a SciPy `LinearOperator` whose products take one pass each."""
        from scipy.sparse.linalg import LinearOperator  # slow to import

        backend, x, size = self._backend, self._inward(point), self._n_penalised
        hessian = backend.hessian(backend.scores(backend.from_host(x)))

        def product(vector: Floats) -> Floats:
            response = backend.to_host(hessian.product(backend.from_host(v := self._inward(np.ravel(vector)))))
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
            return certify(self._backend, self._problem.regulariser, Iterate(self._backend.from_host(x))).gap

    def certify(self, point: Any, tol: float = 1e-9) -> Bounds:
        """Bound F − F* from both sides to within tol·F, by solving the problem from the point."""
        options = dataclasses.replace(self._options, tol=tol)
        if (x := self._feasible(point)) is None or not math.isfinite(objective := self.objective(point)):
            return Bounds(math.inf, math.inf, math.inf)
        driver = Driver(self._problem, self._backend.host, options)
        best = driver.solve("auto", Iterate(x))
        warn_of([driver.complaint], "solves")
        gap = min(objective - best.objective + best.gap, best.history.gap[0])
        return Bounds(objective, max(gap, 0.0), max(objective - best.objective, 0.0))

    def _inward(self, point: Any) -> Floats:
        return self._problem.unconstrained_point(*self.split(point), "the point")

    def _outward(self, slopes: Floats) -> Floats:
        """The transpose of `_inward`."""
        if affine := self._problem.matrix.affine:
            tables = slopes.reshape(-1, self._backend.n_features + 1, self._backend.width)
            tables[:, :-1] = tables[:, :-1] / affine.factors[:, None] + affine.shifts[:, None] * tables[:, -1:]
        return slopes[..., : self.size]

    def _feasible(self, point: Any) -> Floats | None:
        x = self._inward(point)
        inside = feasible(self._problem.regulariser, w := x[: self._n_penalised])
        if np.abs(inside - w).max(initial=0) > _FEASIBLE_ENOUGH * np.abs(w).max(initial=0):
            return None
        return np.append(inside, x[self._n_penalised :])

    @functools.cached_property
    def _rows(self) -> Oracle:
        return row_oracle(self._backend, self._problem.samples.weights * self._backend.n_rows)

    def _estimates(self, x: Floats, rows: Any) -> Floats:
        n_rows = self._backend.n_rows
        if rows.ndim not in (1, 2) or not rows.size or rows.dtype.kind not in "iu":
            raise ValueError(f"rows must be a list of at least one index, not {rows.dtype} of shape {rows.shape}")
        require((rows >= 0) & (rows < n_rows), rows, "rows", f"must be from 0 to {n_rows - 1}")
        batches = np.ascontiguousarray(np.atleast_2d(rows), np.int64)
        return self._rows.batch_gradients(x, batches).reshape(*rows.shape[:-1], -1)
