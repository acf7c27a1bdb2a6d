"""A store for AdaGrad. A column's step is constant between its visits, so it catches up in closed form."""

import math
from typing import NamedTuple

from fastopt.elementary import clip, exp, log1p
from fastopt.jit import Floats, formula, inline, prefetch, signed
from fastopt.penalties.separable import Separable, terms
from fastopt.solvers.stochastic.lazy import OneClass
from fastopt.solvers.stochastic.walk import adagrad_step

# The columns of a coefficient's line. It is up to date with the first SEEN steps.
VALUE, TOTAL, SQUARES, SEEN = range(4)
# The numbers: the steps taken, their size, and the weight of the one under way.
TAKEN, STEP, WEIGHT = range(3)
# Below the limit, so many terms of a binomial series are exact to rounding.
_SERIES_LIMIT, _SERIES_TERMS = 0.25, 10
_RECIPROCALS = tuple(1 / max(k, 1) for k in range(_SERIES_TERMS + 4))


class AdaGradStore(NamedTuple):
    """Step k's point has the weight base + slope·k."""

    lines: Floats
    classes: OneClass
    numbers: Floats
    penalty: Separable
    base: float
    slope: float

    def read(self, c: int, kind: int) -> float:
        self.lines[c, VALUE], self.lines[c, TOTAL] = _caught_up(self, c)
        self.lines[c, SEEN] = self.numbers[TAKEN]
        return self.lines[c, VALUE]

    def begin(self, steps: Floats, t: int, weight: float) -> None:
        self.numbers[STEP], self.numbers[WEIGHT] = steps[0, t], weight

    def push(self, c: int, kind: int, gradient: float) -> float:
        lines, w = self.lines, self.lines[c, VALUE]
        lines[c, TOTAL] += self.numbers[WEIGHT] * w
        lines[c, SQUARES] += gradient * gradient
        lines[c, VALUE] = adagrad_step(self.penalty, c, w, gradient, lines[c, SQUARES], self.numbers[STEP])
        lines[c, SEEN] += 1
        return 0.0

    def finish(self, pushed: float) -> bool:
        self.numbers[TAKEN] += 1
        return True

    def prefetch_coefficient(self, j: int, c: int) -> None:
        prefetch(self.lines, c * self.lines.shape[1])

    def read_out(self, c: int, kind: int) -> tuple[float, float]:
        return _caught_up(self, c)


@formula
def _total_weight(first: float, slope: float, count: float) -> float:
    return count * (first + slope * (count - 1) / 2)


@inline
def _caught_up(store: AdaGradStore, c: int) -> tuple[float, float]:
    w, total, seen = store.lines[c, VALUE], store.lines[c, TOTAL], store.lines[c, SEEN]
    count, first = store.numbers[TAKEN] - seen, store.base + store.slope * (seen + 1)
    l1, l2, lower, upper = terms(store.penalty, c)
    size, rest = abs(w), abs(clip(0.0, lower, upper))
    if count == 0 or l1 + l2 == 0 or size == rest or store.lines[c, SQUARES] == 0:
        return w, total + w * _total_weight(first, store.slope, count)
    step = store.numbers[STEP] / math.sqrt(store.lines[c, SQUARES])
    cut, rate, moving = step * l1, step * l2, count
    if size - count * (cut + rate * size) < rest and cut + rate * rest > 0:  # it may come to rest on the way
        straight = (size - rest) / (cut + rate * rest)
        steps_left = log1p(rate * straight) / log1p(rate) if rate > 0 else straight
        moving = float(signed(steps_left) + 1) if steps_left < count else count
    size, gained = _shrink(size, cut, rate, moving, first, store.slope)
    gained += rest * _total_weight(first + store.slope * moving, store.slope, count - moving)
    return math.copysign(max(size, rest), w), total + math.copysign(gained, w)


@formula
def _shrink(size: float, cut: float, rate: float, n: float, weight: float, slope: float) -> tuple[float, float]:
    """Repeat size ← (size − cut)/(1 + rate) n times, and sum the sizes before each repeat under rising weights.

    All follows from the nth power of 1/(1 + rate), and from the first, second and third running sums of its powers.
    Each is a binomial coefficient less `lost` times the next, which is used in whichever direction does not cancel.
    """
    kept = 1 / (1 + rate)
    lost, pairs = rate * kept, n * (n - 1) / 2
    if n * lost < _SERIES_LIMIT:
        third = 1.0
        for m in range(_SERIES_TERMS + 2, 2, -1):
            third = 1 - third * (lost * (n - m) * _RECIPROCALS[m + 1])
        third *= pairs * (n - 2) * _RECIPROCALS[3]
        second = pairs - lost * third
        first = n - lost * second
        power = 1 - lost * first
    else:
        power, inverse = exp(-n * log1p(rate)), 1 / lost
        first = (1 - power) * inverse
        second = (n - first) * inverse
        third = (pairs - second) * inverse
    total, moment = size * first - cut * kept * second, size * second - cut * kept * third
    return size * power - cut * kept * first, (weight + slope * (n - 1)) * total - slope * moment
