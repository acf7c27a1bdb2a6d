"""Newton's method for a smooth loss plus L1 and L2 terms within bounds, which sees the data only through whole passes.

Each step minimises the loss's quadratic model plus the exact penalty. The model is reached through Hessian products,
until those have cost as much as the Gram matrix of the columns that matter.
"""

import math
from collections.abc import Callable

import numpy as np

from fastopt.backends.base import Hessian
from fastopt.backends.hessian import DENSE_SPEEDUP
from fastopt.certificate import Certificate, Iterate
from fastopt.elementary import EPSILON
from fastopt.jit import Floats, Integers
from fastopt.losses.protocol import has_constant_curvature
from fastopt.penalties.protocol import is_strongly_convex
from fastopt.solvers.base import CALL_COST, Context, Run, StallWatch
from fastopt.solvers.damping import Damping
from fastopt.solvers.faces import Mask, Terms, minimise
from fastopt.solvers.line_search import line_search
from fastopt.solvers.preconditioners import MAX_FACTORED, Cholesky, Diagonal
from fastopt.vectors import dot

_LEAST_ROOM = 100
_MAX_PRODUCTS = 300
# What copying some columns out costs, in Hessian products.
_NARROWING = 5


class _Implicit:
    """The model's matrix, with a pass for each product."""

    def __init__(self, context: Context, hessian: Hessian, added: Floats, most: float) -> None:
        self._context, self._hessian, self._added, self._most = context, hessian, added, most
        self._parts = Diagonal.parts(context.backend, hessian)  # which the preconditioners of all faces share
        self.diagonal, self.n_products = self._parts[0].ravel() + added, 0

    def product(self, v: Floats) -> Floats:
        self.n_products += 1
        return self._hessian.product(v) + self._added * v

    def preconditioner(self, face: Mask) -> Callable[[Floats], Floats]:
        return Diagonal(*self._parts, np.where(face, self._added, math.inf)).solve

    def is_spent(self) -> bool:
        return self.n_products >= self._most or self._context.out_of_time()


class _Explicit:
    """The model's matrix in NumPy."""

    def __init__(self, context: Context, matrix: Floats) -> None:
        self._context, self._matrix, self.diagonal = context, matrix, matrix.diagonal().copy()
        self._n_products = self.n_faces = 0

    def product(self, v: Floats) -> Floats:
        self._n_products += 1
        return self._matrix @ v

    def preconditioner(self, face: Mask) -> Callable[[Floats], Floats]:
        self.n_faces += 1
        factor = Cholesky(self._matrix[np.ix_(face, face)])

        def solve(residual: Floats) -> Floats:
            out = np.zeros(residual.size)
            out[face] = factor.solve(residual[face])
            return out

        return solve

    def is_spent(self) -> bool:
        return self._n_products >= 3 * _MAX_PRODUCTS or self._context.out_of_time()


class ProximalNewtonRun(Run):
    def __init__(self, name: str, context: Context, iterate: Iterate) -> None:
        super().__init__(name, context)
        backend = self.backend
        l1, self._ridge, lower, upper = (self._per_unknown(column) for column in self.penalty.columns())
        if backend.fit_intercept:
            lower[backend.n_coefficients :], upper[backend.n_coefficients :] = -math.inf, math.inf
        self._terms = Terms(l1, lower, upper)
        self._squares = self._per_unknown(np.repeat(backend.spreads() ** 2, backend.width))
        self._squares[backend.n_coefficients :] = float(backend.fit_intercept)
        z = backend.scores(iterate.x) if iterate.scores is None else iterate.scores
        self._damping, self._watch = Damping(backend, z), StallWatch()
        self._spent = 0.0  # on the last model that was reached through products, and on any such just before it
        self._n_faces = 10  # that the last model on a Gram matrix took, each of which is factored
        self._arrive(iterate.x, z, backend.derivatives(z), backend.value(z))

    def _per_unknown(self, values: float | Floats) -> Floats:
        vector = self.backend.zeros()
        vector[: self.backend.n_coefficients] = values
        return vector

    def _arrive(self, x: Floats, z: Floats, u: Floats, mean_loss: float) -> None:
        self.backend.note_scores(z, x)
        loss_gradient = self.backend.gradient(u)
        self._x, self._z, self._mean_loss, self._gradient = x, z, mean_loss, loss_gradient + self._ridge * x
        self._latest = self.context.certify(Iterate(x, z, u, loss_gradient))
        self.passes += 1 + (self._latest.gradient is not loss_gradient)

    def certificate(self) -> Certificate:
        return self._latest

    def step(self) -> float:
        self._damping.learn(self._search(self._model_minimum()))
        self.stalled = self._watch.sees_no_progress(self._latest.objective, self._latest.error)
        return self._latest.error

    def _forcing(self) -> float:
        """The factor by which this step should cut the slopes: all that is needed, as far as the model is trusted."""
        error = self._latest.error
        share = self.context.tol / 5 / error if error > 0 else 1.0
        needed = math.sqrt(share) if is_strongly_convex(self.penalty) else share
        trusted = min(0.2, 3 * math.sqrt(error)) / (3 if has_constant_curvature(self.backend.loss) else 1)
        return min(max(needed, trusted), 0.2)

    def _working_set(self) -> tuple[Mask, bool]:
        """The free unknowns and those most pressed to move, and whether that is all that are pressed."""
        free, slopes = self._terms.is_free(self._x), self._terms.slopes(self._x, self._gradient)
        pressures = np.where(free | (slopes == 0), 0.0, np.minimum(slopes * slopes / self._squares, 1e300))
        n_pressed = int((pressures > 0).sum())
        room = max(_LEAST_ROOM, int(free.sum()), min(n_pressed, self.backend.n_rows) // 4)
        if n_pressed <= room:
            return free | (pressures > 0), True
        low, high = 1e-12 * (top := float(pressures.max())), top
        for _ in range(10):  # a device has no cheap selection
            middle = math.sqrt(low) * math.sqrt(high)
            low, high = (middle, high) if int((pressures > middle).sum()) > room else (low, middle)
        return free | (pressures > low), False

    def _model_minimum(self) -> Floats:
        backend, hessian, (working, is_whole) = self.backend, self.backend.hessian(self._z), self._working_set()
        added = self._ridge + self._damping.curvature * self._squares
        step_cost, factor = hessian.product_cost + 30 * added.size + 3 * CALL_COST, self._forcing()
        gram_cost, features = self._cheapest_gram(hessian, working, self._spent + 5 * step_cost, step_cost)
        if self._spent + 5 * step_cost >= gram_cost:
            return self._by_gram(hessian, features, added, working, is_whole, factor / 30 if is_whole else 0.1)
        quadratic = _Implicit(self.context, hessian, added, min(_MAX_PRODUCTS, max(gram_cost / step_cost, 10)))
        allowed = working | (self._squares >= 0) if is_whole else working
        point = minimise(quadratic, self._terms, self._x, self._gradient, allowed, factor if is_whole else 0.3)
        self._spent = self._spent / 2 + quadratic.n_products * step_cost
        self.passes += 1 + backend.fit_intercept + quadratic.n_products
        return point

    def _cheapest_gram(
        self, hessian: Hessian, working: Mask, budget: float, step_cost: float
    ) -> tuple[float, Integers | None]:
        """The cost of a model that is solved on a Gram matrix, and the features that it has if not all."""
        backend, size, n_working = self.backend, self._x.size, int(working.sum())
        if n_working > MAX_FACTORED:
            return math.inf, None
        solving = self._n_faces * (Cholesky.cost(n_working) + 20 * n_working**2 / DENSE_SPEEDUP)
        whole = hessian.gram_cost(backend.n_rows) + size**2 if size <= MAX_FACTORED else math.inf
        narrowing = _NARROWING * step_cost
        if n_working > backend.max_narrowed or whole <= narrowing or budget < solving + narrowing:
            return whole + solving, None
        features = np.flatnonzero(backend.to_host(working).reshape(-1, backend.width)[:-1].any(axis=1))
        if not features.size or (features.size + 1) * backend.width > min(MAX_FACTORED, backend.max_narrowed):
            return whole + solving, None
        part = narrowing + backend.only(features).hessian(self._z).gram_cost(backend.n_rows)
        return (part + solving, features) if part < whole else (whole + solving, None)

    def _by_gram(
        self, hessian: Hessian, features: Integers | None, added: Floats, working: Mask, is_whole: bool, factor: float
    ) -> Floats:
        backend, unknowns = self.backend, np.arange(self._x.size)
        if features is not None:
            hessian = backend.only(features).hessian(self._z)
            unknowns = unknowns.reshape(-1, backend.width)[np.append(features, -1)].ravel()
        point, *others = map(backend.to_host, (self._x.copy(), added, working, self._gradient, *self._terms))
        added, working, gradient, *terms = (vector[unknowns] for vector in others)
        gram = hessian.gram(backend.n_rows, self.context.rng)
        np.fill_diagonal(gram, gram.diagonal() + added)
        quadratic, allowed = _Explicit(self.context, gram), (working != 0) | is_whole
        point[unknowns] = minimise(quadratic, Terms(*terms), point[unknowns], gradient, allowed, factor)
        self.passes, self._n_faces = self.passes + 1, max(quadratic.n_faces, 3)
        return backend.from_host(point)

    def _search(self, end: Floats) -> float:
        """Go to the model's minimum, whose zeros are exact, or as far towards it as the objective falls."""
        x, (l1, lower, upper) = self._x, self._terms
        direction = end - x
        pulled = self._ridge * direction
        linear, quadratic = dot(pulled, x), dot(pulled, direction)

        def point_at(length: float) -> Floats:
            return end if length == 1 else np.minimum(np.maximum(x + length * direction, lower), upper)

        def penalty_at(length: float) -> tuple[float, float]:
            w = point_at(length)
            rise = dot(l1, np.abs(w) - np.abs(x)) + length * (linear + length * quadratic / 2)
            return rise, dot(l1 * np.sign(np.where(w != 0, w, x)), direction) + linear + length * quadratic

        first_slope = dot(self._gradient + l1 * np.sign(np.where(x != 0, x, direction)), direction)
        if not first_slope < 0:
            return 0.0
        self.passes += 1
        noise = 16 * EPSILON * self._latest.objective
        landing = line_search(self.backend, self._z, self._mean_loss, direction, first_slope, penalty_at, noise, True)
        if not landing:
            return 0.0
        self._arrive(point_at(landing.length), *landing[1:])
        return landing.length
