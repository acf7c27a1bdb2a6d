"""Newton's method with preconditioned conjugate gradients, for a smooth loss plus Σ ridgeⱼ·wⱼ²/2.

It sees the data only through whole passes: gradients, Hessian products, and the Hessian's diagonal or Gram matrix.
`proximal_newton.py` does the same for L1 terms and bounds.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from fastopt.certificate import Certificate, Iterate
from fastopt.elementary import EPSILON
from fastopt.jit import Floats
from fastopt.losses.protocol import Loss, has_constant_curvature, is_smooth
from fastopt.penalties.protocol import Regulariser, is_quadratic, is_strongly_convex, ridge
from fastopt.penalties.separable import Separable
from fastopt.solvers.base import CALL_COST, Context, InnerSolver, Run, StallWatch
from fastopt.solvers.conjugate_gradients import conjugate_steps
from fastopt.solvers.damping import Damping
from fastopt.solvers.line_search import line_search
from fastopt.solvers.multipliers import MultipliersRun
from fastopt.solvers.preconditioners import MAX_FACTORED, Cholesky, Diagonal
from fastopt.solvers.proximal_newton import ProximalNewtonRun
from fastopt.vectors import dot

_MAX_CG_STEPS = 500


@dataclass(frozen=True)
class Newton(InnerSolver):
    """For any loss with L1 and L2 terms and bounds. Unscaled or collinear columns do not slow it much."""

    name = "newton"
    places = ("cpu", "cuda", "dask")

    def objection(self, loss: Loss, penalty: Regulariser) -> str | None:
        return None if isinstance(penalty, Separable) else "an L1 or L2 penalty, their sum, bounds or none"

    def start(self, context: Context, iterate: Iterate) -> Run:
        if not is_smooth(context.backend.loss):
            return MultipliersRun(self, context, iterate)
        return (_NewtonRun if is_quadratic(context.penalty) else ProximalNewtonRun)(self.name, context, iterate)


class _NewtonRun(Run):
    def __init__(self, name: str, context: Context, iterate: Iterate) -> None:
        super().__init__(name, context)
        backend = self.backend
        self._ridge = backend.zeros()
        self._ridge[: backend.n_coefficients] = ridge(self.penalty)
        self._strongly_convex = is_strongly_convex(self.penalty)
        z = backend.scores(iterate.x) if iterate.scores is None else iterate.scores
        self._damping, self._watch = Damping(backend, z), StallWatch()
        self._preconditioner: Diagonal | Cholesky | None = None
        self._spent = 0.0  # on conjugate gradients since the last factorisation
        self._arrive(iterate.x, z, backend.derivatives(z), backend.value(z))

    def _arrive(self, x: Floats, z: Floats, u: Floats, mean_loss: float) -> None:
        self.backend.note_scores(z, x)
        self._at = Iterate(x, z, u, loss_gradient := self.backend.gradient(u))
        self._z, self._mean_loss, self._gradient = z, mean_loss, self._ridge * x
        self._objective = mean_loss + dot(self._gradient, x) / 2
        self._gradient += loss_gradient
        self.passes += 1
        self._error = 1.0
        if self._strongly_convex:  # the duality gap, but for the intercept
            slopes = self._gradient[: self.backend.n_coefficients]
            self._error = np.divide(dot(slopes, slopes / ridge(self.penalty)), 2 * self._objective)
        elif self._preconditioner:
            self._error = np.sqrt(
                np.divide(dot(self._gradient, self._preconditioner.solve(self._gradient)), self._objective)
            )

    def step(self) -> float:
        direction = self._direction()
        length = self._search(direction)
        self._damping.learn(length)
        self.stalled = self._watch.sees_no_progress(self._objective, self._error)
        return self._error

    def certificate(self) -> Certificate:
        return self.context.certify(self._at)

    def _forcing(self) -> float:
        """The factor by which this step should cut the residual: all that is needed, as far as the model is trusted."""
        share = self.context.tol / 3 / self._error if self._error > 0 else 1.0
        needed = math.sqrt(share) if self._strongly_convex else share
        trusted = 1e-6 if has_constant_curvature(self.backend.loss) else min(0.1, math.sqrt(self._error) * 10)
        return min(max(needed, trusted), 0.3)

    def _direction(self) -> Floats:
        """Conjugate gradients. A factorisation is paid for once they have cost as much as it would."""
        backend, hessian, added = self.backend, self.backend.hessian(self._z), self._ridge
        if self._damping.is_active or not self._strongly_convex:
            spreads = np.repeat(np.append(backend.spreads(), backend.fit_intercept), backend.width)
            added = added + self._damping.curvature * spreads**2
        size, step_cost = added.size, hessian.product_cost + 8 * added.size + CALL_COST
        factor_cost = (
            hessian.gram_cost(hessian.gram_rows(0)) + Cholesky.cost(size) if size <= MAX_FACTORED else math.inf
        )
        if self._spent + 3 * step_cost >= factor_cost:
            gram = hessian.gram(hessian.gram_rows(self._spent), self.context.rng)
            np.fill_diagonal(gram, gram.diagonal() + added)
            if not backend.fit_intercept:
                gram[backend.n_coefficients :] = 0
            self._preconditioner, self._spent = Cholesky(gram), 0.0
            self.passes += 1
        elif not isinstance(self._preconditioner, Cholesky):
            self._preconditioner = Diagonal(*Diagonal.parts(backend, hessian), added)
            self.passes += 1 + backend.fit_intercept

        def product(v: Floats) -> Floats:
            self.passes, self._spent = self.passes + 1, self._spent + step_cost
            response = hessian.product(v)
            response += added * v
            return response

        direction, most = backend.zeros(), min(_MAX_CG_STEPS, max(factor_cost / step_cost, 10))
        steps = conjugate_steps(product, self._preconditioner.solve, -self._gradient, self._forcing() ** 2, direction)
        for _ in itertools.islice(steps, int(most)):
            if self.context.out_of_time():
                break
        return direction

    def _search(self, direction: Floats) -> float:
        x, first_slope = self._at.x, dot(self._gradient, direction)
        if not first_slope < 0:
            return 0.0
        self.passes += 1
        pulled = self._ridge * direction
        linear, quadratic = dot(pulled, x), dot(pulled, direction)

        def penalty_at(length: float) -> tuple[float, float]:
            return length * (linear + length * quadratic / 2), linear + length * quadratic

        noise = 16 * EPSILON * self._objective
        landing = line_search(self.backend, self._z, self._mean_loss, direction, first_slope, penalty_at, noise)
        if not landing:
            return 0.0
        self._arrive(x + landing.length * direction, *landing[1:])
        return landing.length
