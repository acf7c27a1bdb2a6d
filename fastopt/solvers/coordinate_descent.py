"""Minimise a quadratic model plus the penalty: sweeps, and three ways past their slowness on correlated columns."""

import math
from collections import deque

import numpy as np

from fastopt.backends.hessian import DENSE_SPEEDUP
from fastopt.certificate import penalty_of
from fastopt.data.rows import is_dense
from fastopt.jit import Floats, Integers
from fastopt.penalties.protocol import Regulariser, face, face_curvature, feasible, is_separable
from fastopt.solvers.base import CALL_COST, Context
from fastopt.solvers.coordinate_model import QuadraticModel, move_to, responses, sweep, sweep_groups
from fastopt.solvers.preconditioners import MAX_FACTORED, Cholesky
from fastopt.solvers.sampling import shuffled
from fastopt.solvers.shared_sweeps import SharedSweeps
from fastopt.threads import CALL_WORK
from fastopt.vectors import dot

_SWEEPS_A_LEAP = 5
_REMEMBERED_SWEEPS = 30
# Many sparse columns are shuffled in blocks that lie side by side, which is kinder to memory.
_FEW_COLUMNS, _NEIGHBOURS = 1000, 8


class CoordinateDescent:
    def __init__(self, context: Context, model: QuadraticModel, penalty: Regulariser) -> None:
        self._model, self._penalty, self._w = model, penalty, model.state.w
        self._separable = is_separable(penalty)
        if self._separable and self._w.size > _FEW_COLUMNS and not is_dense(model.working.columns):
            self._order = shuffled(np.argsort(model.working.lines, kind="stable"), context.rng, _NEIGHBOURS)
        else:
            self._order = context.rng.permutation(self._w.size if self._separable else penalty.factors.size)
        self._stretches = np.ones(self._order.size)
        work = 2.0 * model.lengths.sum() + 20 * self._w.size
        self._repeats = 1 + int(CALL_COST / (work + 100)) * self._separable
        self._sweep_cost = work * self._repeats + CALL_COST / 4
        self._n_pieces = math.ceil(self._sweep_cost / CALL_WORK)
        # Where each recent sweep ended, and its step in the model's own metric.
        self._history: deque[tuple[Floats, Floats]] = deque(maxlen=_REMEMBERED_SWEEPS)
        self._n_sweeps, self._scales = 0, np.sqrt(model.state.diagonal)
        self._earlier: list[Floats] = []
        self.spent, self._sweeps_before_solve = 0.0, 0
        vectorised = is_dense(model.working.columns) and context.cpu.width == 1
        self._sweep_time = work * self._repeats / DENSE_SPEEDUP + CALL_COST if vectorised else self._sweep_cost
        self._shared = SharedSweeps.if_worthwhile(context.cpu, model, penalty) if self._separable else None

    def _pieces(self, order: Integers) -> list[Integers]:
        return [order] if self._n_pieces == 1 else np.array_split(order, self._n_pieces)

    def sweep(self, goal: float = math.inf) -> float:
        """Sweep once more, and return the size of the steps. Tiny sweeps are repeated, unless they reach the goal."""
        phase = self._n_sweeps % _SWEEPS_A_LEAP
        if phase == _SWEEPS_A_LEAP - 2:
            self._earlier = self._model.position()
        elif phase == 0 and self._n_sweeps and not self._solve_on_face() and not self._extrapolate():
            self._slide()
        before, state = self._w.copy(), (self._model.working, self._model.state, self._penalty)
        if self._shared:
            for piece in self._pieces(self._order):
                self._shared.sweep(piece)
            progress = dot(step := (self._w - before) * self._scales, step)
        elif self._separable:
            progress = sum(sweep(*state, piece, self._repeats, goal * goal) for piece in self._pieces(self._order))
        else:
            scratch = self._stretches, np.empty((5, self._w.size))
            progress = sum(sweep_groups(*state, piece, *scratch) for piece in self._pieces(self._order))
        self._history.append((self._w.copy(), (self._w - before) * self._scales))
        self.spent += self._sweep_cost
        self._n_sweeps += 1
        return math.sqrt(progress)

    def _value(self) -> float:
        return self._model.value() + penalty_of(self._penalty, self._w)

    def _try(self, w: Floats) -> bool:
        """Move there if that is an improvement."""
        model, before, saved = self._model, self._value(), self._model.position()
        for piece in self._pieces(np.flatnonzero(w != self._w)):
            move_to(model.working, model.state, w, piece)
        if not (improved := self._value() <= before + 1e-15 * penalty_of(self._penalty, w)):
            model.place(saved)
        return improved

    def _extrapolate(self) -> bool:
        """Anderson's method: the mixture of the last sweeps' results whose steps come nearest to cancelling."""
        ends, steps = map(np.array, zip(*self._history, strict=True))
        mixture = Cholesky(np.einsum("ac,bc->ab", steps, steps)).solve(np.ones(len(steps)))
        w = self._w + np.einsum("a,ac->c", mixture / mixture.sum(), ends - self._w)
        return self._try(np.clip(w, *face(self._penalty, self._w)[:2]))

    def _slide(self) -> None:
        """Follow the last sweeps' drift for as long as that helps.

        Among collinear columns the loss is flat, and sweeps creep at a steady pace towards a distant kink.
        """
        best = start = self._model.position()
        drift, lowest = [now - was for now, was in zip(start, self._earlier, strict=True)], self._value()
        for doublings in range(20):
            trial = [now + 2**doublings * move for now, move in zip(start, drift, strict=True)]
            self._model.place(trial)
            if not (value := self._value()) < lowest or (feasible(self._penalty, self._w) != self._w).any():
                break
            best, lowest = trial, value
        self._model.place(best)
        self._history.clear()

    def _solve_on_face(self) -> bool:
        """Solve directly for the coefficients that are off their kinks and bounds, once sweeps have cost as much.

        A coefficient that reaches a kink or a bound on the way stays there, and the rest are solved for again.
        """
        model, w = self._model, self._w.copy()
        lowest, highest, penalty_slopes = face(self._penalty, w)
        free = np.flatnonzero(lowest < highest)
        budget = self._sweep_time * (self._n_sweeps - self._sweeps_before_solve)
        if not 0 < free.size <= MAX_FACTORED or budget < model.hessian_cost(free) + Cholesky.cost(free.size):
            return False
        slopes = np.empty(free.size)
        responses(model.working, model.state, free, slopes)
        slopes += model.state.gradient[free] + penalty_slopes[free]
        hessian = model.hessian(free)
        np.fill_diagonal(hessian, model.state.diagonal[free])
        hessian += face_curvature(self._penalty, w, free)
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
        w = np.clip(w, lowest, highest)
        for _ in range(1 if self._separable else 12):  # a norm is only roughly quadratic
            if self._try(w):
                break
            w = (self._w + w) / 2
        self._sweeps_before_solve = self._n_sweeps
        return True
