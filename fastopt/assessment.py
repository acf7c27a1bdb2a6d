"""How far a point is from the optimum of a user's function: a gap if it is convex, and otherwise stationarity."""

import functools
import math
from typing import NamedTuple

import numpy as np

from fastopt.certificate import gap_of, penalty_of
from fastopt.elementary import EPSILON
from fastopt.jit import Floats, over_user_code
from fastopt.objectives import Objective, StochasticObjective
from fastopt.oracles import Oracle, Whole, evaluation
from fastopt.penalties.protocol import apply_prox, open_directions
from fastopt.status import Status
from fastopt.vectors import dot

# The length of the probe for curvature, relative to the point's.
_PROBE = 1e-6
# A NaN at a point this large is the result of overflow.
_RUNAWAY = 1e50
# The length of a larger point would overflow.
_OVERFLOWING = 1e140
# The search for a hidden gain tries so many directions, with steps that grow by this factor.
_DIRECTIONS, _GROWTH = 4, 8.0


class Assessment(NamedTuple):
    x: Floats
    objective: float
    gap: float = math.inf
    error: float = math.inf  # the smallest tolerance that the point meets; infinite if there is no telling
    fault: Status | None = None


class Cut(NamedTuple):
    """The function, if convex, is everywhere at least level + slopes·x."""

    level: float
    slopes: Floats


def fault_of(x: Floats, *outputs: float | Floats) -> Status:
    """Why a function's outputs at x, or the step that they gave, are not finite."""
    is_nan = any(np.isnan(output).any() for output in outputs)
    return Status.NOT_A_NUMBER if is_nan and np.abs(x).max() < _RUNAWAY else Status.DIVERGED


class Assessor:
    def __init__(self, objective: Objective, oracle: Oracle, tol: float) -> None:
        self._objective, self._oracle, self._penalty, self._tol = objective, oracle, objective.regulariser, tol
        with np.errstate(all="ignore"):
            objective.check_outputs()
        self.has_gaps = objective.convex and open_directions(self._penalty, objective.x0.size) is None

    @functools.cached_property
    def _first_size(self) -> float:
        x0 = self._objective.x0
        return np.nan_to_num(abs(self.evaluate(x0)[0] + penalty_of(self._penalty, x0)), posinf=0.0)

    def evaluate(self, x: Floats) -> tuple[float, Floats]:
        gradient = np.zeros(x.size)
        return over_user_code(evaluation, self._objective.is_compiled)(self._oracle, x, gradient), gradient

    def assess(self, x: Floats, cut: Cut | None = None) -> Assessment:
        target = self._objective
        if not np.abs(x).max() < _OVERFLOWING:
            return Assessment(x, math.inf, fault=Status.DIVERGED)
        if not isinstance(target, StochasticObjective):
            value, gradient = self.evaluate(x)
        elif target.has_values:
            value, gradient = Whole(target.function, None, target.shape, target.args).value_at(x), np.zeros(0)
        else:
            return Assessment(x, math.inf)
        objective = value + penalty_of(self._penalty, x)
        if not math.isfinite(objective + dot(gradient, gradient)):
            return Assessment(x, math.inf, fault=fault_of(x, value, gradient))
        if not gradient.size:
            return Assessment(x, objective)
        gap = gap_of(self._penalty, x, gradient) if self.has_gaps else math.inf
        if cut and self.has_gaps:
            gap = min(gap, value - cut.level - dot(cut.slopes, x) + gap_of(self._penalty, x, cut.slopes))
        if not math.isfinite(gap):
            return Assessment(x, objective, error=self._stationarity(x, objective, gradient))
        rounding = 16 * EPSILON * (abs(objective) + dot(np.abs(gradient), np.abs(x)))
        gap = max(gap, 0.0) + rounding
        error = _ratio(gap - 2 * rounding, abs(objective))
        # If the optimum is 0, no gap is a small share of it.
        vanished = target.smooth and error > self._tol and abs(objective) <= self._tol**2 * self._first_size
        if vanished and (stationarity := self._stationarity(x, objective, gradient)) <= self._tol:
            return Assessment(x, objective, error=stationarity)
        return Assessment(x, objective, gap, error)

    def _stationarity(self, x: Floats, objective: float, gradient: Floats) -> float:
        """What the slope could gain over a distance like the point's own, as a share of the objective.

        Where the optimum is 0 that never shrinks. Then it is enough that the objective and the gradient have both all
        but vanished, the gradient by comparison with the curvature.
        """
        length = max(_length(x), _length(x - self._objective.x0))
        slope, curvature = self._probed(x, gradient, length or 1.0)
        if slope and not curvature and 0 < length < 1:  # the point may be all but 0, and no measure of distance
            curvature = self._probed(x, gradient, 1.0)[1]
        error = 0.0
        if slope:
            if not self._objective.smooth:
                return math.inf
            distance = max(length, math.sqrt(abs(objective) / curvature)) if curvature else length
            vanishing = _ratio(slope, curvature * length)
            exactness = math.sqrt(max(vanishing, _ratio(abs(objective), self._first_size)))
            share = _ratio(slope * distance, abs(objective)) if distance else math.inf
            error = 0.0 if vanishing <= 16 * EPSILON else min(share, exactness)
        if error > self._tol:
            return error
        gain = self._hidden_gain(x, objective, gradient, length or 1.0) - curvature * (16 * EPSILON * length) ** 2
        has_vanished = abs(objective) <= self._tol**2 * self._first_size
        return error if has_vanished else max(error, _ratio(gain - 16 * EPSILON * abs(objective), abs(objective)))

    def _probed(self, x: Floats, gradient: Floats, length: float) -> tuple[float, float]:
        """The slope and the curvature, over a small share of this length."""
        step = _PROBE * length / (_length(gradient) or 1.0)
        if not (moved := _length((nearby := self._moved(x, gradient, step)) - x)):
            return 0.0, 0.0
        curvature = _length(self.evaluate(nearby)[1] - gradient) / moved if self._objective.smooth else 0.0
        return moved / step, curvature if curvature < math.inf else 0.0

    def _moved(self, x: Floats, direction: Floats, step: float) -> Floats:
        apply_prox(self._penalty, point := x - step * direction, step)
        return point

    def _hidden_gain(self, x: Floats, objective: float, gradient: Floats, length: float) -> float:
        """The most that a search finds. Badly scaled variables can make a point seem stationary that is far from it.

        It follows the gradient, and then the part of it that is left once the stiffest directions are taken out.
        """
        lowest, direction, stiff = objective, gradient, list[Floats]()
        while len(stiff) < _DIRECTIONS and 0 < (size := _length(direction)) < math.inf:
            step, best, change = _PROBE * length / size, objective, np.zeros(x.size)
            for _ in range(40):
                value, slopes = self.evaluate(point := self._moved(x, direction, step))
                value, change = value + penalty_of(self._penalty, point), change if change.any() else slopes - gradient
                if not value <= best + 16 * EPSILON * abs(objective):
                    break
                best, step = min(best, value), step * _GROWTH
            lowest = min(lowest, best)
            for earlier in stiff:
                change = change - dot(change, earlier) * earlier
            if not 0 < _length(change) < math.inf:
                break
            stiff.append(unit := change / _length(change))
            direction = direction - dot(direction, unit) * unit
        return objective - lowest


def _length(vector: Floats) -> float:
    return math.sqrt(dot(vector, vector))


def _ratio(part: float, whole: float) -> float:
    return 0.0 if part <= 0 else part / whole if whole else math.inf
