"""A store for AdaGrad. A column's step is constant between its visits, so it catches up in a logarithm of the gap."""

import math
from typing import NamedTuple

from fastopt.elementary import clip
from fastopt.jit import Floats, formula, inline, prefetch, signed
from fastopt.penalties.separable import Separable, terms
from fastopt.solvers.stochastic.lazy import OneClass
from fastopt.solvers.stochastic.walk import adagrad_step

# The columns of a coefficient's line. It is up to date with the first SEEN steps.
VALUE, TOTAL, SQUARES, SEEN = range(4)
# The numbers: the steps taken, their size, and the weight of the one under way.
TAKEN, STEP, WEIGHT = range(3)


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
        steps_left = math.log1p(rate * straight) / math.log1p(rate) if rate > 0 else straight
        moving = float(signed(steps_left) + 1) if steps_left < count else count
    size, gained = _shrink(size, cut, 1 / (1 + rate), signed(moving), first, store.slope)
    gained += rest * _total_weight(first + store.slope * moving, store.slope, count - moving)
    return math.copysign(max(size, rest), w), total + math.copysign(gained, w)


@inline
def _shrink(size: float, cut: float, kept: float, count: int, weight: float, slope: float) -> tuple[float, float]:
    """Repeat size ← kept·(size − cut), and sum the sizes before each repeat under rising weights.

    After i repeats the size is aᵢ·size − bᵢ·cut. A block of n repeats is known by aₙ and bₙ, and the sums over i < n of
    aᵢ, bᵢ, i·aᵢ and i·bᵢ. Blocks double with no subtraction, which closed forms would need.
    """
    n, a, b, a_sum, b_sum, a_moment, b_moment, total = 1.0, kept, kept, 1.0, 0.0, 0.0, 0.0, 0.0
    while count:
        used = float(count & 1)
        total += used * (weight * (size * a_sum - cut * b_sum) + slope * (size * a_moment - cut * b_moment))
        size, weight = a * size - b * cut if used else size, weight + used * slope * n
        later = a_moment + n * a_sum
        a_moment, b_moment = a_moment + a * later, 2 * b_moment + n * b_sum + b * later
        a_sum, b_sum = a_sum * (1 + a), 2 * b_sum + b * a_sum
        n, a, b, count = 2 * n, a * a, b * (1 + a), count >> 1
    return size, total
