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
from fastopt.jit import Floats, Integers, formula, inline, kernel, method, prefetch, signed, unsigned
from fastopt.penalties.separable import Separable, terms

# The rows of the clocks. The first five are kept for each step, where a coefficient can come to rest between visits.
SCALE, DRIFT, SCALE_SUM, DRIFT_SUM, WEIGHT_SUM, L2, PACE, NEXT_SCALE = range(8)
# The steps since the last rebase and the most that there may be; the least SCALE; a ball's radius, and ‖marks‖².
AGE, LONGEST, FAINTEST, RADIUS, SQUARES = range(5)

Store = Any


@method
def class_of(classes: Any, j: int) -> int:
    return 0


@method
def prefetch_class(classes: Any, j: int) -> None:
    pass


@method
def needs_norm(classes: Any) -> bool:
    return False


class OneClass(NamedTuple):
    pass


class InBall(NamedTuple):
    """One class, whose scale also falls to keep it in a ball."""

    def needs_norm(self) -> bool:
        return True


class Classes(NamedTuple):
    of_column: Integers

    def class_of(self, j: int) -> int:
        return self.of_column[j]

    def prefetch_class(self, j: int) -> None:
        prefetch(self.of_column, j)


# A store has the `classes` of its columns. Throughout, c is a coefficient and `kind` its class.


@method
def read(store: Store, c: int, kind: int) -> float:
    raise NotImplementedError


@method
def begin(store: Store, steps: Floats, t: int, weight: float) -> None:
    """Count the point towards the average, and open a step whose size for each class is in steps[:, t]."""
    clocks = store.clocks
    for kind in range(clocks.shape[1]):
        scale, step = clocks[SCALE, kind], steps[kind, t]
        clocks[SCALE_SUM, kind] += weight * scale
        clocks[DRIFT_SUM, kind] += weight * scale * clocks[DRIFT, kind]
        clocks[WEIGHT_SUM, kind] += weight
        clocks[PACE, kind], clocks[NEXT_SCALE, kind] = step / scale, scale / (1 + step * clocks[L2, kind])
        for part in range(store.history.shape[1]):
            store.history[kind, part, unsigned(store.numbers[AGE])] = clocks[part, kind]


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
    for kind in range(clocks.shape[1]):
        clocks[DRIFT, kind] += clocks[PACE, kind]
        clocks[SCALE, kind] = clocks[NEXT_SCALE, kind]
        if needs_norm(store.classes) and clocks[SCALE, kind] ** 2 * numbers[SQUARES] > numbers[RADIUS] ** 2:
            clocks[SCALE, kind] = numbers[RADIUS] / math.sqrt(numbers[SQUARES])
        healthy &= clocks[SCALE, kind] > numbers[FAINTEST]
    return healthy and numbers[AGE] < numbers[LONGEST]


@method
def prefetch_coefficient(store: Store, j: int, c: int) -> None:
    prefetch_class(store.classes, j)
    prefetch(store.marks, c)
    prefetch(store.remainders, c if store.remainders.size else 0)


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

    marks: Floats
    remainders: Floats  # empty if there is no average
    classes: Any
    clocks: Floats
    history: Floats
    numbers: Floats

    def read(self, c: int, kind: int) -> float:
        return self.marks[c] * self.clocks[SCALE, kind]

    def push(self, c: int, kind: int, gradient: float) -> float:
        old, change = self.marks[c], gradient * self.clocks[PACE, kind]
        self.marks[c] = old - change
        if self.remainders.size > 0:
            self.remainders[c] += change * self.clocks[SCALE_SUM, kind]
        return change * (change - 2 * old) if needs_norm(self.classes) else 0.0

    def read_out(self, c: int, kind: int) -> tuple[float, float]:
        mark, averaged = self.marks[c], self.remainders.size > 0
        total = self.remainders[c] + mark * self.clocks[SCALE_SUM, kind] if averaged else 0.0
        return mark * self.clocks[SCALE, kind], total


class Thresholded(NamedTuple):
    """For an L1 part, or bounds."""

    marks: Floats
    remainders: Floats  # empty if there is no average
    classes: Any
    clocks: Floats
    history: Floats
    numbers: Floats
    penalty: Separable
    is_bounded: bool

    def read(self, c: int, kind: int) -> float:
        l1, _, lower, upper = terms(self.penalty, c)
        w = soft_threshold(self.marks[c], l1 * self.clocks[DRIFT, kind]) * self.clocks[SCALE, kind]
        return clip(w, lower, upper) if self.is_bounded else w

    def push(self, c: int, kind: int, gradient: float) -> float:
        clocks, old = self.clocks, self.marks[c]
        l1, _, lower, upper = terms(self.penalty, c)
        owed, pace = l1 * clocks[DRIFT, kind], clocks[PACE, kind]
        level = soft_threshold(old, owed)
        if self.is_bounded:
            level = clip(level, lower / clocks[SCALE, kind], upper / clocks[SCALE, kind])
        level -= gradient * pace
        if self.is_bounded:  # bounds act after the step's own shrinkage
            scale = clocks[NEXT_SCALE, kind]
            level = clip(soft_threshold(level, l1 * pace), lower / scale, upper / scale)
            level += math.copysign(l1 * pace, level) if level != 0 else 0.0
        new = level + math.copysign(owed, level) if abs(level) > l1 * pace or (self.is_bounded and level != 0) else 0.0
        self.marks[c] = new
        if self.remainders.size > 0:
            opening = new * clocks[SCALE_SUM, kind] - math.copysign(l1, new) * clocks[DRIFT_SUM, kind]
            closing = _sum_under(self, c, kind, old, signed(self.numbers[AGE]))
            self.remainders[c] += closing - (opening if new != 0 else 0.0)
        return 0.0

    def read_out(self, c: int, kind: int) -> tuple[float, float]:
        total, age = 0.0, signed(self.numbers[AGE])
        if self.remainders.size > 0:
            total = self.remainders[c] + (_sum_under(self, c, kind, self.marks[c], age - 1) if age else 0.0)
        return _thresholded(self, c, kind), total


_thresholded = inline(Thresholded.read)


@inline
def _sum_under(store: Thresholded, c: int, kind: int, mark: float, last: int) -> float:
    """The weighted sum that this mark would give, up to and including that step of the history."""
    l1, _, lower, upper = terms(store.penalty, c)
    size, rest, history = abs(mark), abs(clip(0.0, lower, upper)), store.history[kind]
    if size == 0:
        return 0.0
    moving = last  # the last step at which the coefficient has not come to rest
    if not _is_moving(history, last, size, l1, rest):
        moving, span = 0, last
        while span > 1:
            half = span >> 1
            moving, span = moving + half * _is_moving(history, moving + half, size, l1, rest), span - half
    total = size * history[SCALE_SUM, unsigned(moving)] - l1 * history[DRIFT_SUM, unsigned(moving)]
    if rest > 0:
        total += rest * (history[WEIGHT_SUM, last] - history[WEIGHT_SUM, moving])
    return total if mark > 0 else -total


@formula
def _is_moving(history: Floats, step: int, size: float, l1: float, rest: float) -> bool:
    return size - l1 * history[DRIFT, unsigned(step)] >= (rest / history[SCALE, step] if rest > 0 else 0.0)
