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

from fastopt.data.rows import Rows, entry, is_dense, span
from fastopt.elementary import clip, soft_threshold
from fastopt.jit import Floats, Integers, formula, inline, kernel, method, prefetch_bulk, signed, unsigned, unvectorised
from fastopt.penalties.separable import Separable, terms

# The rows of the clocks. The first five are kept for each step, where a coefficient can come to rest between visits.
SCALE, DRIFT, SCALE_SUM, DRIFT_SUM, WEIGHT_SUM, L2, PACE, NEXT_SCALE = range(8)
# The steps since the last rebase and the most that there may be; the least SCALE; a ball's radius, and ‖marks‖².
AGE, LONGEST, FAINTEST, RADIUS, SQUARES = range(5)
_NEWTON_LOOKS = 6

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
        prefetch_bulk(self.of_column, j)


# A store has the `classes` of its columns. Throughout, c is a coefficient and `kind` its class.


@method
def read_row(store: Store, rows: Rows, i: int, reaches: Floats, n_scores: int, alone: bool, z: Floats) -> float:
    """Add the row's scores to z. Return how far a step along the row, of unit derivative, would move them.

    If the row is `alone` in its batch, it is the next to be pushed.
    """
    return _read_row(store, rows, i, reaches, n_scores, z)


@method
def push_row(store: Store, rows: Rows, i: int, n_scores: int, u: Floats, pending: Floats) -> float:
    """Push the row's own gradient, or if there is a batch's, what is still pending of that."""
    return _push_row(store, rows, i, n_scores, u, pending)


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
    prefetch_bulk(store.marks, c * store.stride)


@method
def weighted_sum(store: Store, c: int, kind: int) -> float:
    """Of a coefficient over the steps so far."""
    raise NotImplementedError


@method
def read_out(store: Store, n_scores: int, w: Floats, totals: Floats) -> None:
    """Give every coefficient and its weighted sum, with no change to the store's state."""
    for j in range(w.size // n_scores):
        kind = unsigned(class_of(store.classes, j))
        for c in range(unsigned(j * n_scores), unsigned((j + 1) * n_scores)):
            w[c] = read(store, c, kind)
            totals[c] = weighted_sum(store, c, kind) if store.remainders.size > 0 else 0.0


@kernel
def read_all(store: Store, n_scores: int, w: Floats, totals: Floats) -> None:
    read_out(store, n_scores, w, totals)


@formula
def _place(store: Store, c: int) -> int:
    return c * unsigned(store.stride)


@inline
def _read_row(store: Store, rows: Rows, i: int, reaches: Floats, n_scores: int, z: Floats) -> float:
    start, stop = span(rows, i)
    total = reach = 0.0
    for position in range(start, stop):
        j, x = entry(rows, position, start)
        j = j if is_dense(rows) else unvectorised(j)
        kind = unsigned(class_of(store.classes, j))
        reach += x * x * reaches[kind]
        if n_scores == 1:
            total += x * read(store, j, kind)
        else:
            for k in range(n_scores):
                z[k] += x * read(store, unsigned(signed(j) * n_scores + k), kind)
    z[0] += total
    return reach


@inline
def _push_row(store: Store, rows: Rows, i: int, n_scores: int, u: Floats, pending: Floats) -> float:
    start, stop = span(rows, i)
    pushed, first = 0.0, u[0]
    if n_scores == 1 and not pending.size:
        for position in range(start, stop if first != 0 else start):
            j, x = entry(rows, position, start)
            pushed += push(store, j, unsigned(class_of(store.classes, j)), x * first)
        return pushed
    for position in range(start, stop):
        j, x = entry(rows, position, start)
        for k in range(n_scores):
            c, gradient = unsigned(signed(j) * n_scores + k), x * u[k]
            if pending.size:
                gradient, pending[c] = pending[c], 0.0
            if gradient != 0:
                pushed += push(store, c, unsigned(class_of(store.classes, j)), gradient)
    return pushed


@formula
def _shift(store: Store, c: int, kind: int, gradient: float) -> float:
    """`push`, where a coefficient is linear in its mark."""
    old, change = store.marks[_place(store, c)], gradient * store.clocks[PACE, kind]
    store.marks[_place(store, c)] = old - change
    if store.remainders.size > 0:
        store.remainders[_place(store, c)] += change * store.clocks[SCALE_SUM, kind]
    return change * (change - 2 * old) if needs_norm(store.classes) else 0.0


class Scaled(NamedTuple):
    """For an L2 penalty, an L2 ball or neither."""

    marks: Floats
    remainders: Floats  # empty if there is no average
    stride: int  # of both
    classes: Any
    clocks: Floats
    history: Floats
    numbers: Floats

    def read(self, c: int, kind: int) -> float:
        return self.marks[_place(self, c)] * self.clocks[SCALE, kind]

    def push(self, c: int, kind: int, gradient: float) -> float:
        return _shift(self, c, kind, gradient)

    def weighted_sum(self, c: int, kind: int) -> float:
        return self.remainders[_place(self, c)] + self.marks[_place(self, c)] * self.clocks[SCALE_SUM, kind]


class Thresholded(NamedTuple):
    """For an L1 part, or bounds."""

    marks: Floats
    remainders: Floats  # empty if there is no average
    stride: int  # of both
    classes: Any
    clocks: Floats
    history: Floats
    numbers: Floats
    penalty: Separable
    is_bounded: bool

    def read_row(self, rows: Rows, i: int, reaches: Floats, n_scores: int, alone: bool, z: Floats) -> float:
        if _is_plain(self):
            return _read_row(_plain(self), rows, i, reaches, n_scores, z)
        return _read_row(self, rows, i, reaches, n_scores, z)

    def push_row(self, rows: Rows, i: int, n_scores: int, u: Floats, pending: Floats) -> float:
        if _is_plain(self) and n_scores == 1 and not pending.size:
            return _push_row(_plain(self), rows, i, n_scores, u, pending[:0])
        return _push_row(self, rows, i, n_scores, u, pending)

    def read(self, c: int, kind: int) -> float:
        l1, _, lower, upper = terms(self.penalty, c)
        w = soft_threshold(self.marks[_place(self, c)], l1 * self.clocks[DRIFT, kind]) * self.clocks[SCALE, kind]
        return clip(w, lower, upper) if self.is_bounded else w

    def push(self, c: int, kind: int, gradient: float) -> float:
        clocks, old = self.clocks, self.marks[_place(self, c)]
        l1, _, lower, upper = terms(self.penalty, c)
        owed, pace = l1 * clocks[DRIFT, kind], clocks[PACE, kind]
        least_size = abs(old) - pace * max(gradient * math.copysign(1.0, old) + l1, 0.0)
        # Most often it stays on one side of zero, where the L1 part is the same under either mark.
        if self.remainders.size > 0 and not self.is_bounded and least_size > owed:
            return _shift(self, c, kind, gradient)
        level = soft_threshold(old, owed)
        if self.is_bounded:
            level = clip(level, lower / clocks[SCALE, kind], upper / clocks[SCALE, kind])
        level -= gradient * pace
        if self.is_bounded:  # bounds act after the step's own shrinkage
            scale = clocks[NEXT_SCALE, kind]
            level = clip(soft_threshold(level, l1 * pace), lower / scale, upper / scale)
            level += math.copysign(l1 * pace, level) if level != 0 else 0.0
        moves = (abs(level) > l1 * pace) | (self.is_bounded & (level != 0))
        new = self.marks[_place(self, c)] = level + math.copysign(owed, level) if moves else 0.0
        if self.remainders.size > 0:
            closing = _sum_if_moving(clocks, kind, old, l1)
            if self.is_bounded | ((abs(old) < owed) & (old != 0)):
                closing = _sum_under(self.history[kind], old, l1, lower, upper, signed(self.numbers[AGE]))
            self.remainders[_place(self, c)] += closing - _sum_if_moving(clocks, kind, new, l1)
        return 0.0

    def weighted_sum(self, c: int, kind: int) -> float:
        (l1, _, lower, upper), mark = terms(self.penalty, c), self.marks[_place(self, c)]
        last, remainder = signed(self.numbers[AGE]) - 1, self.remainders[_place(self, c)]
        return remainder + (_sum_under(self.history[kind], mark, l1, lower, upper, last) if last >= 0 else 0.0)


@formula
def _is_plain(store: Thresholded) -> bool:
    return not store.is_bounded and not store.penalty.table.size


@formula
def _plain(store: Thresholded) -> Thresholded:
    """The same store, in a form from which the compiler can see that there is no bound or table to look at."""
    marks, remainders, stride, classes, clocks, history, numbers, (l1, l2, _, _, table), _ = store
    penalty = Separable(l1, l2, -math.inf, math.inf, table[:0])
    return Thresholded(marks, remainders, stride, classes, clocks, history, numbers, penalty, False)


@formula
def _sum_if_moving(clocks: Floats, kind: int, mark: float, l1: float) -> float:
    return mark * clocks[SCALE_SUM, kind] - math.copysign(l1 * (mark != 0), mark) * clocks[DRIFT_SUM, kind]


@inline
def _sum_under(history: Floats, mark: float, l1: float, lower: float, upper: float, last: int) -> float:
    """The weighted sum that this mark would give, up to and including that step of the history."""
    size, rest = abs(mark), abs(clip(0.0, lower, upper))
    if size == 0:
        return 0.0
    moving = last if _room(history, last, size, l1, rest) >= 0 else _last_moving(history, last, size, l1, rest)
    total = size * history[SCALE_SUM, unsigned(moving)] - l1 * history[DRIFT_SUM, unsigned(moving)]
    if rest > 0:
        total += rest * (history[WEIGHT_SUM, last] - history[WEIGHT_SUM, moving])
    return total if mark > 0 else -total


@formula
def _room(history: Floats, step: int, size: float, l1: float, rest: float) -> float:
    """Negative once a mark of this size has come to rest."""
    return size - l1 * history[DRIFT, unsigned(step)] - (rest / history[SCALE, step] if rest > 0 else 0.0)


@kernel
def _last_moving(history: Floats, resting: int, size: float, l1: float, rest: float) -> int:
    """By Newton's method, since most schedules are smooth, and each look at a long history misses the caches."""
    moving, n_looks = 0, 0
    guess = resting * (size - rest) / (size - rest - _room(history, resting, size, l1, rest))
    while resting - moving > 1:
        n_looks += 1
        step = signed(guess) if moving <= guess < resting and n_looks <= _NEWTON_LOOKS else (moving + resting) // 2
        here, after = _room(history, step, size, l1, rest), _room(history, step + 1, size, l1, rest)
        for part in range(SCALE_SUM, WEIGHT_SUM):  # which the caller reads next
            prefetch_bulk(history, part * history.shape[1] + step)
        if not here >= 0:
            resting = step
        elif after >= 0:
            moving = step + 1
        else:
            return step
        guess = step + here / (here - after)
    return moving
