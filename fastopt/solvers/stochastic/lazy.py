"""Coefficients that take every step's prox, and enter every step's average, while only a row's own are touched.

Columns fall into a few classes, each with one step and one L2 strength. A class has a clock, whose SCALE is the product
of its L2 shrinkages so far, and whose DRIFT is the sum of step/SCALE. Between visits a coefficient is then

    SCALE · soft_threshold(mark, l1·DRIFT), within its bounds,

for a constant mark. The clock also sums weight·SCALE and weight·SCALE·DRIFT, which give the sum that the average needs
as if the mark had always been in force. Each change of mark corrects that by a remainder. A `rebase` puts the clocks
back, before they lose precision.
"""

import math
from typing import Any, NamedTuple

from fastopt.elementary import clip, soft_threshold
from fastopt.jit import Floats, Integers, inline, kernel, method, signed, unsigned
from fastopt.penalties.separable import Separable, terms

# The columns of a coefficient's line. The second exists only with an average.
MARK, REMAINDER = range(2)
# The columns of a clock. The first five are kept for each step, where a coefficient can come to rest between visits.
SCALE, DRIFT, SCALE_SUM, DRIFT_SUM, WEIGHT_SUM, L2, PACE, NEXT_SCALE = range(8)
# The steps since the last rebase and the most that there may be; the least SCALE; a ball's radius, and ‖marks‖².
AGE, LONGEST, FAINTEST, RADIUS, SQUARES = range(5)

Store = Any


@method
def class_of(classes: Any, j: int) -> int:
    return 0


class OneClass(NamedTuple):
    pass


class Classes(NamedTuple):
    of_column: Integers

    def class_of(self, j: int) -> int:
        return self.of_column[j]


# A store has the `classes` of its columns. Throughout, c is a coefficient and `kind` its class.


@method
def read(store: Store, c: int, kind: int) -> float:
    raise NotImplementedError


@method
def begin(store: Store, steps: Floats, t: int, weight: float) -> None:
    """Count the point towards the average, and open a step whose size for each class is in steps[t]."""
    clocks = store.clocks
    for kind in range(len(clocks)):
        scale, step = clocks[kind, SCALE], steps[t, kind]
        clocks[kind, SCALE_SUM] += weight * scale
        clocks[kind, DRIFT_SUM] += weight * scale * clocks[kind, DRIFT]
        clocks[kind, WEIGHT_SUM] += weight
        clocks[kind, PACE], clocks[kind, NEXT_SCALE] = step / scale, scale / (1 + step * clocks[kind, L2])
        for column in range(store.history.shape[2]):
            store.history[kind, signed(store.numbers[AGE]), column] = clocks[kind, column]


@method
def push(store: Store, c: int, kind: int, gradient: float) -> float:
    """Apply the whole of this step's gradient in one coefficient. Return what `finish` needs the sum of."""
    raise NotImplementedError


@method
def finish(store: Store, pushed: float) -> bool:
    """Close the step. Return whether the next can follow without a rebase."""
    clocks, numbers, healthy = store.clocks, store.numbers, True
    numbers[AGE] += 1
    numbers[SQUARES] += pushed
    for kind in range(len(clocks)):
        clocks[kind, DRIFT] += clocks[kind, PACE]
        clocks[kind, SCALE] = clocks[kind, NEXT_SCALE]
        if numbers[RADIUS] < math.inf and clocks[kind, SCALE] ** 2 * numbers[SQUARES] > numbers[RADIUS] ** 2:
            clocks[kind, SCALE] = numbers[RADIUS] / math.sqrt(numbers[SQUARES])
        healthy &= clocks[kind, SCALE] > numbers[FAINTEST]
    return healthy and numbers[AGE] < numbers[LONGEST]


@method
def read_out(store: Store, c: int, kind: int) -> tuple[float, float]:
    """A coefficient and its weighted sum, with no change to the store."""
    raise NotImplementedError


@kernel
def read_all(store: Store, n_scores: int, w: Floats, totals: Floats) -> None:
    for j in range(w.size // n_scores):
        for c in range(j * n_scores, (j + 1) * n_scores):
            w[c], totals[c] = read_out(store, unsigned(c), unsigned(class_of(store.classes, j)))


class Scaled(NamedTuple):
    """For an L2 penalty, an L2 ball or neither."""

    lines: Floats
    classes: Any
    clocks: Floats
    history: Floats
    numbers: Floats

    def read(self, c: int, kind: int) -> float:
        return self.lines[c, MARK] * self.clocks[kind, SCALE]

    def push(self, c: int, kind: int, gradient: float) -> float:
        old, change = self.lines[c, MARK], gradient * self.clocks[kind, PACE]
        self.lines[c, MARK] = old - change
        if self.lines.shape[1] > REMAINDER:
            self.lines[c, REMAINDER] += change * self.clocks[kind, SCALE_SUM]
        return change * (change - 2 * old)

    def read_out(self, c: int, kind: int) -> tuple[float, float]:
        mark, averaged = self.lines[c, MARK], self.lines.shape[1] > REMAINDER
        total = self.lines[c, REMAINDER] + mark * self.clocks[kind, SCALE_SUM] if averaged else 0.0
        return mark * self.clocks[kind, SCALE], total


class Thresholded(NamedTuple):
    """For an L1 part, or bounds."""

    lines: Floats
    classes: Any
    clocks: Floats
    history: Floats
    numbers: Floats
    penalty: Separable
    is_bounded: bool

    def read(self, c: int, kind: int) -> float:
        l1, _, lower, upper = terms(self.penalty, c)
        w = soft_threshold(self.lines[c, MARK], l1 * self.clocks[kind, DRIFT]) * self.clocks[kind, SCALE]
        return clip(w, lower, upper) if self.is_bounded else w

    def push(self, c: int, kind: int, gradient: float) -> float:
        clocks, old = self.clocks, self.lines[c, MARK]
        l1, _, lower, upper = terms(self.penalty, c)
        owed, pace = l1 * clocks[kind, DRIFT], clocks[kind, PACE]
        level = soft_threshold(old, owed)
        if self.is_bounded:
            level = clip(level, lower / clocks[kind, SCALE], upper / clocks[kind, SCALE])
        level -= gradient * pace
        if self.is_bounded:  # bounds act after the step's own shrinkage
            scale = clocks[kind, NEXT_SCALE]
            level = clip(soft_threshold(level, l1 * pace), lower / scale, upper / scale)
            level += math.copysign(l1 * pace, level) if level != 0 else 0.0
        new = level + math.copysign(owed, level) if level != 0 else 0.0
        self.lines[c, MARK] = new
        if self.lines.shape[1] > REMAINDER:
            opening = new * clocks[kind, SCALE_SUM] - math.copysign(l1, new) * clocks[kind, DRIFT_SUM]
            closing = _sum_under(self, c, kind, old, signed(self.numbers[AGE]))
            self.lines[c, REMAINDER] += closing - (opening if new != 0 else 0.0)
        return 0.0

    def read_out(self, c: int, kind: int) -> tuple[float, float]:
        total, age = 0.0, signed(self.numbers[AGE])
        if self.lines.shape[1] > REMAINDER:
            total = self.lines[c, REMAINDER] + (_sum_under(self, c, kind, self.lines[c, MARK], age - 1) if age else 0.0)
        return _thresholded(self, c, kind), total


_thresholded = inline(Thresholded.read)


@inline
def _sum_under(store: Thresholded, c: int, kind: int, mark: float, last: int) -> float:
    """The weighted sum that this mark would give, up to and including that step of the history."""
    l1, _, lower, upper = terms(store.penalty, c)
    size, rest, history = abs(mark), abs(clip(0.0, lower, upper)), store.history
    if size == 0:
        return 0.0
    moving = last  # the last step at which the coefficient has not come to rest
    if history[kind, last, SCALE] * (size - l1 * history[kind, last, DRIFT]) < rest:
        moving, span = 0, last
        while span > 1:
            middle = moving + (span >> 1)
            moves = history[kind, middle, SCALE] * (size - l1 * history[kind, middle, DRIFT]) >= rest
            moving, span = middle if moves else moving, span - (span >> 1)
    total = size * history[kind, moving, SCALE_SUM] - l1 * history[kind, moving, DRIFT_SUM]
    total += rest * (history[kind, last, WEIGHT_SUM] - history[kind, moving, WEIGHT_SUM])
    return total if mark > 0 else -total
