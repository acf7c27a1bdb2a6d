"""Working-set proximal Newton with coordinate descent, for a smooth loss plus any penalty.

An epoch takes one pass for the whole gradient, which both certifies the point and picks the working set: the
coefficients that are free to move, and those most pressed to. It then takes Newton steps on those columns alone.
"""

import math
from dataclasses import dataclass

import numpy as np

from fastopt.certificate import Certificate, Iterate, penalty_of
from fastopt.elementary import EPSILON
from fastopt.jit import Floats, Integers, frozen, kernel
from fastopt.losses.protocol import Loss, has_constant_curvature, is_smooth
from fastopt.penalties.protocol import (
    Regulariser,
    feasible,
    is_coupled_set,
    is_opaque,
    is_strongly_convex,
    pressures,
    restricted,
)
from fastopt.solvers.base import CALL_COST, Context, CpuRun, InnerSolver, Run, StallWatch
from fastopt.solvers.coordinate_descent import CoordinateDescent
from fastopt.solvers.coordinate_model import QuadraticModel, WorkingSet
from fastopt.solvers.damping import Damping
from fastopt.solvers.multipliers import MultipliersRun
from fastopt.solvers.relaxation import RelaxationRun

_LEAST_ROOM = 100
# A model that is only an approximation is solved until its steps have shrunk by this factor.
_MODEL_ACCURACY = 0.2
_MAX_SWEEPS = 2000
_GOLDEN_SECTIONS = 20


@kernel
def _pressures(penalty: Regulariser, w: Floats, gradient: Floats, out: Floats) -> None:
    pressures(penalty, w, gradient, out)


@dataclass(frozen=True)
class CD(InnerSolver):
    """For any loss and penalty; the fastest where the answer is sparse. Its zeros are exact."""

    name = "cd"

    def objection(self, loss: Loss, penalty: Regulariser) -> str | None:
        return "a penalty that it can take apart" if is_opaque(penalty) else None

    def start(self, context: Context, iterate: Iterate) -> Run:
        if is_coupled_set(context.penalty):
            return RelaxationRun(self, context, iterate)
        if not is_smooth(context.backend.loss):
            return MultipliersRun(self, context, iterate)
        return _CdRun(self.name, context, iterate)


class _CdRun(CpuRun):
    def __init__(self, name: str, context: Context, iterate: Iterate) -> None:
        super().__init__(name, context)
        self._latest = context.certify(iterate if iterate.gradient is not None else iterate._replace(dual=None))
        self._x, self._z = self._latest.x, self._latest.scores
        self._damping, self._watch = Damping(self.backend, self._z), StallWatch()
        self._pass_cost = self.backend.n_entries * self.backend.width + 10 * self._x.size + 8 * CALL_COST
        self._strongly_convex = is_strongly_convex(self.penalty)
        self.passes = 1.0

    def certificate(self) -> Certificate:
        return self._latest

    def _choose(self, pressure: Floats) -> tuple[Integers, bool]:
        """The working coefficients, and whether they include all that are pressed to move."""
        backend = self.backend
        if backend.n_entries * backend.width < CALL_COST / 4:  # choosing would cost more than it saved
            return np.flatnonzero(pressure > -math.inf), True
        pressed = np.flatnonzero(pressure > 0)
        n_free = int(np.count_nonzero(pressure[pressed] == math.inf))
        room = n_free + max(_LEAST_ROOM, n_free, min(pressed.size, backend.n_rows) // 10)
        if pressed.size <= room:
            return pressed, True
        return np.sort(pressed[np.argpartition(pressure[pressed], -room)[-room:]]), False

    def _runners_up(self, pressure: Floats, n_chosen: int) -> Integers:
        """The sparse columns that are nearest to being pressed, at the next epoch or the next point of a path."""
        if not self.backend.matrix.is_sparse or (room := 2 * n_chosen + _LEAST_ROOM) >= pressure.size:
            return np.arange(self.backend.n_features * self.backend.matrix.is_sparse)
        sample = np.sort(pressure[:: (stride := 1 + room // _LEAST_ROOM)])
        return np.flatnonzero(pressure > sample[-(room // stride)]) // self.backend.width

    def step(self) -> float:
        backend, pressure = self.backend, np.empty(end := self.backend.n_coefficients)
        _pressures(self.penalty, frozen(self._x[:end]), frozen(self._latest.gradient[:end]), pressure)
        chosen, complete = self._choose(pressure)
        penalty, chosen = restricted(self.penalty, chosen)
        features, scores = np.divmod(chosen, backend.width)
        columns = backend.columns().fetch(features, lambda: self._runners_up(pressure, chosen.size))
        working = WorkingSet(*columns, scores)
        lengths = backend.columns().lengths(features)
        self._x = self._x.copy()

        # Steps shrink as the gap does, or as its root if the penalty is strongly convex.
        needed = min(self.context.tol / 3 / self._latest.error, 0.1) if self._latest.error > 0 else 0.1
        needed = max(math.sqrt(needed) if self._strongly_convex else needed, 1e-8)
        # Another pass is worth its cost once this working set has had as much, or at once if it lacks some columns.
        # Near the optimum the set seldom changes.
        budget, spent, goal = (6 if self._latest.error < 0.01 else 2) * self._pass_cost * complete, 0.0, None
        model_cost = 2 * lengths.sum() + 30 * self._z.size + 4 * CALL_COST
        exact = has_constant_curvature(backend.loss)
        while True:
            model = QuadraticModel(backend, working, lengths, self._x[chosen], self._z, self._damping.curvature)
            descent = CoordinateDescent(self.context, model, penalty)
            opening = size = descent.sweep()
            goal = needed * opening if goal is None else goal
            for _ in range(_MAX_SWEEPS):
                paid = descent.spent >= (budget if exact else model_cost)
                if not size > goal or (paid and size <= _MODEL_ACCURACY * opening) or self.context.out_of_time():
                    break
                size = descent.sweep(goal)
            spent += model_cost + descent.spent
            length = self._search(model, penalty, chosen)
            self._damping.learn(length)
            if exact or spent >= budget or not _MODEL_ACCURACY * opening > goal:
                break
        self._latest = self.context.certify(Iterate(self._x, self._z))
        self.passes += 1 + spent / (2 * max(backend.n_entries, self._pass_cost))
        self.stalled = self._watch.sees_no_progress(self._latest.objective, self._latest.error)
        return self._latest.error

    def _search(self, model: QuadraticModel, penalty: Regulariser, chosen: Integers) -> float:
        """Take as much of the model's step as lowers the objective."""
        backend, start, end = self.backend, model.state.start, model.state.w
        intercepts, change = model.outcome()
        before = backend.value(self._z) + penalty_of(penalty, start)
        promised = min(model.value() + penalty_of(penalty, end) - penalty_of(penalty, start), 0.0)

        def trial(length: float) -> tuple[float, float, Floats, Floats]:
            z, w = self._z + length * change, end if length == 1 else feasible(penalty, start + length * (end - start))
            return backend.value(z) + penalty_of(penalty, w), length, z, w

        for length in [1.0, 0.5, *(0.25**k for k in range(1, 25))]:
            if (best := trial(length))[0] <= before * (1 + 64 * EPSILON) + length * promised / 10:
                break
        else:
            return 0.0
        # A short step has met rows that the model took for flat. Stopping on them gives the next one their curvature.
        low, high = 0.0, min(4 * length, 1.0)
        for _ in range(_GOLDEN_SECTIONS * (length < 1)):
            far = high if high - best[1] > best[1] - low else low
            other = trial(best[1] + 0.382 * (far - best[1]))
            if other[0] < best[0]:
                best, other = other, best
            low, high = (other[1], high) if other[1] < best[1] else (low, other[1])
        _, length, self._z, self._x[chosen] = best
        self._x[backend.n_coefficients :] += length * intercepts
        return length
