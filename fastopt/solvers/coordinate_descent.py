"""Minimise a quadratic model plus the penalty: sweeps, and two ways past their slowness on correlated columns."""

import math

import numpy as np

from fastopt.certificate import penalty_of
from fastopt.jit import Floats, Integers
from fastopt.penalties.protocol import Regulariser, face, feasible, is_separable, ridge
from fastopt.solvers.base import CALL_COST, Context
from fastopt.solvers.coordinate_model import QuadraticModel, move_to, responses, sweep, sweep_groups
from fastopt.solvers.preconditioners import MAX_FACTORED, Cholesky
from fastopt.threads import CALL_WORK

_EXTRAPOLATED_SWEEPS = 5


class CoordinateDescent:
    def __init__(self, context: Context, model: QuadraticModel, penalty: Regulariser) -> None:
        self._model, self._penalty, self._w = model, penalty, model.state.w
        self._separable = is_separable(penalty)
        self._order = context.rng.permutation(self._w.size if self._separable else penalty.factors.size)
        self._stretches = np.ones(self._order.size)
        self._sweep_cost = 2.0 * model.lengths.sum() + 20 * self._w.size + CALL_COST / 4
        self._n_pieces = math.ceil(self._sweep_cost / CALL_WORK)
        self._trail = [self._w.copy()]
        self.spent = self._spent_before_solve = 0.0

    def _pieces(self, order: Integers) -> list[Integers]:
        return [order] if self._n_pieces == 1 else np.array_split(order, self._n_pieces)

    def sweep(self) -> float:
        """Sweep once more, and return the size of the sweep's steps."""
        if len(self._trail) > _EXTRAPOLATED_SWEEPS:
            if not (self._separable and self._solve_on_face()):
                self._extrapolate()
            self._trail = [self._w.copy()]
        state = self._model.working, self._model.state, self._penalty
        if self._separable:
            progress = sum(sweep(*state, piece) for piece in self._pieces(self._order))
        else:
            scratch = self._stretches, np.empty((5, self._w.size))
            progress = sum(sweep_groups(*state, piece, *scratch) for piece in self._pieces(self._order))
        self._trail.append(self._w.copy())
        self.spent += self._sweep_cost
        return math.sqrt(progress)

    def _move_to(self, w: Floats) -> None:
        for piece in self._pieces(np.flatnonzero(w != self._w)):
            move_to(self._model.working, self._model.state, w, piece)

    def _try(self, w: Floats) -> None:
        """Move there if that is an improvement."""
        state = self._model.state
        changing = state.w, state.intercept_slopes, state.rows, state.coupling
        before, saved = self._model.value() + penalty_of(self._penalty, self._w), [part.copy() for part in changing]
        self._move_to(w)
        after = self._model.value() + penalty_of(self._penalty, w)
        if not after <= before + 1e-15 * penalty_of(self._penalty, w):
            for part, copy in zip(changing, saved, strict=True):
                part[...] = copy

    def _extrapolate(self) -> None:
        """Anderson's method: the mixture of the last sweeps' results whose steps come nearest to cancelling."""
        trail = np.array(self._trail)
        steps = np.diff(trail, axis=0) * np.sqrt(self._model.state.diagonal)
        mixture = Cholesky(np.einsum("ac,bc->ab", steps, steps)).solve(np.ones(len(steps)))
        w = self._w + np.einsum("a,ac->c", mixture / mixture.sum(), trail[1:] - self._w)
        if self._separable:
            lowest, highest, _ = face(self._penalty, self._w)
            self._try(np.clip(w, lowest, highest))
        else:
            self._try(np.where(self._w == 0, 0.0, feasible(self._penalty, w)))

    def _solve_on_face(self) -> bool:
        """Solve directly for the coefficients that are off their kinks and bounds, once sweeps have cost as much.

        A coefficient that reaches a kink or a bound on the way stays there, and the rest are solved for again.
        """
        model, w = self._model, self._w.copy()
        lowest, highest, penalty_slopes = face(self._penalty, w)
        free = np.flatnonzero(lowest < highest)
        budget = self.spent - self._spent_before_solve
        gram_cost = free.size * (model.lengths[free].sum() / 2 + CALL_COST / 4)
        if not 0 < free.size <= MAX_FACTORED or budget < gram_cost + Cholesky.cost(free.size):
            return False
        slopes = np.empty(free.size)
        responses(model.working, model.state, free, slopes)
        slopes += model.state.gradient[free] + penalty_slopes[free]
        hessian = model.hessian(free)
        np.fill_diagonal(hessian, model.state.diagonal[free] + np.broadcast_to(ridge(self._penalty), w.size)[free])
        while free.size and budget > 0:
            budget -= Cholesky.cost(free.size)
            step = -Cholesky(hessian).solve(slopes)
            limits = np.where(step < 0, lowest[free], highest[free])
            reach = np.where(step == 0, math.inf, (limits - w[free]) / step)
            blocked = np.argmin(reach)
            length = min(reach[blocked], 1.0)
            w[free] += length * step
            if not length < 1:
                break
            w[free[blocked]] = limits[blocked]
            rest = np.arange(free.size) != blocked
            free, slopes, hessian = free[rest], (1 - length) * slopes[rest], hessian[rest][:, rest]
        self._try(np.clip(w, lowest, highest))
        self._spent_before_solve = self.spent
        return True
