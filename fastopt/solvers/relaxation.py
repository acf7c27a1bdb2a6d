"""Solve under a ball or a simplex by searching for the constraint's one Lagrange multiplier.

Each round solves a penalised problem, from the last one's answer. Once one answer uses more of the set than there is,
and another less, the mixture of the two that uses it exactly is feasible, and the same mixture of their dual values
certifies it. That holds even where the answer jumps as the multiplier passes its optimum.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from fastopt.certificate import Certificate, Iterate, penalty_of
from fastopt.checks import MAX_MAGNITUDE
from fastopt.penalties.protocol import feasible, is_equality, multiplier, relaxed, usage
from fastopt.solvers.base import Context, InnerSolver, Run, StallWatch, settle

_MAX_INNER_STEPS = 10
# How far below the present error each round is solved.
_INNER_ACCURACY = 0.003
# The search is on the logarithm of the multiplier, and this is its longest stride.
_STRIDE = math.log(6)


class _Trial(NamedTuple):
    position: float
    excess: float  # the share of the set that is used, less one
    mean_loss: float
    solution: Certificate


class RelaxationRun(Run):
    def __init__(self, penalised_solver: InnerSolver, context: Context, iterate: Iterate) -> None:
        super().__init__(penalised_solver.name, context)
        self._solver, self._watch, size = penalised_solver, StallWatch(), self.backend.n_coefficients
        self._latest = opening = context.certify(iterate)
        if is_equality(self.penalty) and np.ptp(iterate.x[:size]) == 0:  # zero is a far sparser start than the centre
            opening = context.certify(Iterate(self.backend.with_best_intercept(self.backend.zeros())))
        self._start, slopes = opening, opening.gradient[:size]
        # At this multiplier, using all of the set costs as much as the loss.
        boundary = np.eye(1, size)[0] * self.penalty.size
        natural = max(opening.objective, self._latest.objective) / penalty_of(relaxed(self.penalty, 1.0), boundary)
        natural = float(np.clip(natural, 1 / MAX_MAGNITUDE, MAX_MAGNITUDE))
        first = min(multiplier(self.penalty, slopes) or natural, natural) / (1 if opening.x[:size].any() else 2)
        # Below this unit the scale turns linear, so that an equality's multiplier can pass through zero.
        self._unit = 1e-3 * (np.abs(slopes).max() or natural) if is_equality(self.penalty) else 1e-100 * first
        self._position = math.asinh(first / self._unit)
        self._trials: list[_Trial] = []  # the last two
        self._ends: dict[bool, _Trial] = {}  # by whether they use too much
        self._improving, self._passes_before = True, 0.0
        self._unfinished: Run | None = None

    def _begin(self, position: float) -> Run:
        context, start, latest = self.context, self._start, self._latest
        w, penalty = start.x[: self.backend.n_coefficients], relaxed(self.penalty, self._unit * math.sinh(position))
        objective = self.backend.value(start.scores) + penalty_of(penalty, w)
        wanted = max(_INNER_ACCURACY * min(latest.error, 0.1), context.tol / 10) * latest.objective
        if len(self._ends) == 1 and not is_equality(self.penalty):  # the miss in the size outweighs a finer answer
            wanted = max(wanted, _INNER_ACCURACY * min(abs(self._trials[-1].excess), 1) * penalty_of(penalty, w))
        tol = wanted / max(objective, latest.objective)
        self._position, self._passes_before = position, self.passes + 1
        return self._solver.start(dataclasses.replace(context, penalty=penalty, tol=tol, objective=objective), start.at)

    def step(self) -> float:
        context, size = self.context, self.backend.n_coefficients
        run = self._unfinished or self._begin(self._next_position())
        self._unfinished = None if settle(run, _MAX_INNER_STEPS) else run
        self.name, self.passes = run.name, self._passes_before + run.passes
        self._start = solution = run.certificate()
        excess = usage(self.penalty, solution.x[:size]) - 1
        trial = _Trial(self._position, excess, self.backend.value(solution.scores), solution)
        self._ends = {side: end for side, end in self._ends.items() if end.position != trial.position}
        self._ends[excess > 0] = trial
        self._trials = [*[other for other in self._trials if other.position != trial.position][-1:], trial]

        (_, heavy), *light = sorted(self._shares(), key=lambda pair: -pair[0])
        x, _, dual, gradient = (
            values + sum(share * (end.solution[k] - values) for share, end in light)
            for k, values in enumerate(heavy.solution[:4])
        )
        x[:size] = feasible(self.penalty, x[:size])
        reached = context.certify(Iterate(x, None, dual, gradient))
        self._improving = reached.error < self._latest.error / 3
        self._latest = min(reached, self._latest, key=lambda certificate: certificate.partial_gap)
        if len(self._ends) == 2 or run.stalled or self._unfinished or not 0 < abs(self._position) < 400:
            self.stalled = self._watch.sees_no_progress(reached.objective, reached.error)
        return self._latest.error

    def _shares(self) -> list[tuple[float, _Trial]]:
        """Each end of the bracket, with its part in the mixture."""
        if len(self._ends) == 1:
            return [(1.0, end) for end in self._ends.values()]
        over, under = self._ends[True], self._ends[False]
        share = under.excess / (under.excess - over.excess)
        return [(share, over), (1 - share, under)]

    def _next_position(self) -> float:
        if not self._trials:
            return self._position
        earlier, last = self._trials[0], self._trials[-1]
        slope = np.divide(last.excess - earlier.excess, last.position - earlier.position)
        secant = -last.excess / slope if -math.inf < slope < 0 else math.copysign(10 * _STRIDE, last.excess)
        if len(self._ends) == 1 and -secant > 30 * _STRIDE and self._is_levelling_off():
            return 0.0  # the ball seems not to bind
        if len(self._ends) == 1:  # go a little past the root, to bracket it
            longest = _STRIDE if earlier is not last else min(2 * abs(last.excess), _STRIDE / 2)
            position = last.position + np.clip(1.05 * secant, -longest, longest)
            return position if is_equality(self.penalty) else max(position, 0.0)
        for share, end in self._shares():
            if end is not last and share * end.solution.partial_gap > self._latest.partial_gap / 3:
                return end.position  # it was solved too roughly, and may be on the wrong side
        low, high = self._ends[True].position, self._ends[False].position
        if self._improving and low < last.position + secant < high:
            return last.position + secant
        return low + (high - low) * np.clip(np.nan_to_num(np.divide(self._crossing() - low, high - low)), 0.02, 0.98)

    def _is_levelling_off(self) -> bool:
        earlier, last = self._trials
        return not is_equality(self.penalty) and last.excess - earlier.excess < 0.02 * (1 + last.excess)

    def _crossing(self) -> float:
        """Where the two ends are equally good answers, which is just where a linear programme's answer jumps."""
        over, under, unit = self._ends[True], self._ends[False], relaxed(self.penalty, 1.0)
        used = [penalty_of(unit, end.solution.x[: self.backend.n_coefficients]) for end in (over, under)]
        return np.arcsinh(np.divide(under.mean_loss - over.mean_loss, used[0] - used[1]) / self._unit)

    def certificate(self) -> Certificate:
        return self._latest
