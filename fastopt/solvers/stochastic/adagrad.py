"""A store for AdaGrad. A column's step is constant between its visits, so it catches up in closed form.

That form and the step itself are long chains of roots, quotients and exponentials. So a row's coefficients take seats
side by side on a bench, where they go through both as vectors. Most rows fit, and stay there from score to step.
"""

import math
from typing import NamedTuple

import numpy as np

from fastopt.data.rows import Rows, entry, span
from fastopt.elementary import clip, exp, log1p
from fastopt.jit import (
    Floats,
    Integers,
    aligned_table,
    formula,
    inline,
    kernel,
    prefetch_bulk,
    signed,
    unsigned,
    unvectorised,
)
from fastopt.penalties.separable import Separable, terms
from fastopt.solvers.stochastic.lazy import OneClass
from fastopt.solvers.stochastic.walk import adagrad_step

# The columns of a coefficient's line. It is up to date with the first SEEN steps.
VALUE, TOTAL, SQUARES, SEEN = range(4)
# The numbers: the steps taken, their size, and the weight of the one under way.
TAKEN, STEP, WEIGHT = range(3)
# The bench is flat, so that the compiler can tell that its parts lie apart.
_SEATS, _VECTOR = 136, 8
_PARTS = range(0, 14 * _SEATS, _SEATS)
_L1, _L2, _LOWER, _UPPER, _VALUE, _TOTAL, _SQUARES, _SEEN, _ENTRY, _GRADIENT, _CUT, _RATE, _DECAY, _MOVING = _PARTS
# Below the limit, so many terms of a binomial series are exact to rounding.
_SERIES_LIMIT, _SERIES_TERMS = 0.25, 10
# Likewise for the series of log(1 + rate).
_SMALL_RATE, _LOG_TERMS = 2.0**-7, 8
_RECIPROCALS = tuple(1 / max(k, 1) for k in range(_SERIES_TERMS + 4))


class AdaGradStore(NamedTuple):
    """Step k's point has the weight base + slope·k."""

    lines: Floats
    classes: OneClass
    numbers: Floats
    penalty: Separable
    base: float
    slope: float
    bench: Floats
    seated: Integers  # the coefficient in each seat
    shrinks: bool
    may_rest: bool  # whether shrinking can end, at 0 or at a bound

    @classmethod
    def of(cls, penalty: Separable, size: int, base: float, slope: float) -> "AdaGradStore":
        l1, l2, lower, upper = penalty.columns()
        shrinks, may_rest = bool(np.any(l1 + l2)), bool(np.any((l1 != 0) | (lower > 0) | (upper < 0)))
        bench = aligned_table(len(_PARTS), _SEATS)
        bench[:4] = np.reshape(penalty[:4], (4, 1))
        scratch = bench.ravel(), np.zeros(_SEATS, np.uint64)
        return cls(aligned_table(size, 4), OneClass(), np.zeros(3), penalty, base, slope, *scratch, shrinks, may_rest)

    def read_row(self, rows: Rows, i: int, reaches: Floats, n_scores: int, alone: bool, z: Floats) -> float:
        return reaches[0] * _read_row(self, rows, i, n_scores, alone, z)

    def begin(self, steps: Floats, t: int, weight: float) -> None:
        self.numbers[STEP], self.numbers[WEIGHT] = steps[0, t], weight

    def push_row(self, rows: Rows, i: int, n_scores: int, u: Floats, pending: Floats) -> float:
        bench, size = self.bench, _row_size(rows, i, n_scores)
        is_idle = n_scores == 1 and not pending.size and u[0] == 0
        for first in range(0, 0 if is_idle else size, _SEATS):
            count = min(size - first, _SEATS)
            if pending.size or size > _SEATS:
                _seat_row(self, rows, i, n_scores, first, count)
            if pending.size:
                for k in range(count):
                    bench[_GRADIENT + k], pending[self.seated[k]] = pending[self.seated[k]], 0.0
            else:
                for k in range(_in_vectors(count)):
                    bench[_GRADIENT + k] = bench[_ENTRY + k] * u[unsigned(first + k) % unsigned(n_scores)]
            _step_seated(self.bench, self.penalty.table, self.numbers, count)
            _unseat(self, count)
        return 0.0

    def finish(self, pushed: float) -> bool:
        self.numbers[TAKEN] += 1
        return True

    def prefetch_coefficient(self, j: int, c: int) -> None:
        prefetch_bulk(self.lines, c * self.lines.shape[1])

    def read_out(self, n_scores: int, w: Floats, totals: Floats) -> None:
        for first in range(0, w.size, _SEATS):
            count = min(w.size - first, _SEATS)
            for k in range(count):
                _seat(self, k, unsigned(first + k))
            _catch_up(self, count)
            for k in range(count):
                w[first + k], totals[first + k] = self.bench[_VALUE + k], self.bench[_TOTAL + k]


@formula
def _row_size(rows: Rows, i: int, n_scores: int) -> int:
    start, stop = span(rows, i)
    return signed(stop - start) * n_scores


@formula
def _in_vectors(count: int) -> int:
    """Loops run on to a whole vector, over seats that nobody reads."""
    return (count + _VECTOR - 1) & -_VECTOR


@formula
def _seat(store: AdaGradStore, k: int, c: int) -> None:
    lines, bench = store.lines, store.bench
    store.seated[k], bench[_VALUE + k], bench[_TOTAL + k] = c, lines[c, VALUE], lines[c, TOTAL]
    bench[_SQUARES + k], bench[_SEEN + k] = lines[c, SQUARES], lines[c, SEEN]
    if store.penalty.table.size:
        bench[_L1 + k], bench[_L2 + k], bench[_LOWER + k], bench[_UPPER + k] = terms(store.penalty, c)


@formula
def _seat_row(store: AdaGradStore, rows: Rows, i: int, n_scores: int, first: int, count: int) -> None:
    """So many of the row's coefficients, from its `first`."""
    start, width = span(rows, i)[0], unsigned(n_scores)
    for k in range(count):
        j, store.bench[_ENTRY + k] = entry(rows, start + unsigned(first + k) // width, start)
        _seat(store, k, unvectorised(j * width + unsigned(first + k) % width))


@formula
def _unseat(store: AdaGradStore, count: int) -> None:
    lines, bench = store.lines, store.bench
    for k in range(count):
        c = unvectorised(store.seated[k])
        lines[c, VALUE], lines[c, TOTAL] = bench[_VALUE + k], bench[_TOTAL + k]
        lines[c, SQUARES], lines[c, SEEN] = bench[_SQUARES + k], bench[_SEEN + k]


@inline
def _read_row(store: AdaGradStore, rows: Rows, i: int, n_scores: int, alone: bool, z: Floats) -> float:
    """Add the row's scores to z, and return its squared norm."""
    bench, size = store.bench, _row_size(rows, i, n_scores)
    total = squares = 0.0
    for first in range(0, size, _SEATS):
        count = min(size - first, _SEATS)
        _seat_row(store, rows, i, n_scores, first, count)
        _catch_up(store, count)
        for k in range(count):
            x = bench[_ENTRY + k]
            squares += x * x
            if n_scores == 1:
                total += x * bench[_VALUE + k]
            else:
                z[unsigned(first + k) % unsigned(n_scores)] += x * bench[_VALUE + k]
        if size > _SEATS or not alone:
            _unseat(store, count)
    z[0] += total
    return squares / n_scores


@kernel
def _step_seated(bench: Floats, table: Floats, numbers: Floats, count: int) -> None:
    taken, inverse_step, weight = numbers[TAKEN], 1 / numbers[STEP], numbers[WEIGHT]
    for k in range(_in_vectors(count)):
        w, gradient, is_due = bench[_VALUE + k], bench[_GRADIENT + k], bench[_SEEN + k] == taken
        squares = bench[_SQUARES + k] + gradient * gradient
        own = Separable(bench[_L1 + k], bench[_L2 + k], bench[_LOWER + k], bench[_UPPER + k], table[:0])
        new = adagrad_step(own, 0, w, gradient, squares, inverse_step)
        # An earlier row of the batch may have taken this coefficient's step, and all its gradient.
        bench[_VALUE + k], bench[_SQUARES + k], bench[_SEEN + k] = new if is_due else w, squares, taken + 1
        bench[_TOTAL + k] += weight * w if is_due else 0.0


@formula
def _catch_up(store: AdaGradStore, count: int) -> None:
    bench, taken, behind = store.bench, store.numbers[TAKEN], False
    for k in range(count):
        behind |= bench[_SEEN + k] != taken
    if behind:
        rule = store.numbers[STEP], store.base, store.slope, store.shrinks, store.may_rest
        _pass_time(bench, _in_vectors(count), taken, *rule)


@kernel
def _pass_time(
    bench: Floats, count: int, taken: float, step: float, base: float, slope: float, shrinks: bool, may_rest: bool
) -> None:
    """In several short loops, since the processor can overlap more rounds of each."""
    if not shrinks:
        for k in range(count):
            seen, bench[_SEEN + k] = bench[_SEEN + k], taken
            bench[_TOTAL + k] += bench[_VALUE + k] * _total_weight(base + slope * (seen + 1), slope, taken - seen)
        return
    n_large = 0
    for k in range(count):
        own_step = step / math.sqrt(bench[_SQUARES + k]) if bench[_SQUARES + k] > 0 else 0.0
        rate = bench[_L2 + k] * own_step
        bench[_CUT + k], bench[_RATE + k], bench[_DECAY + k] = bench[_L1 + k] * own_step, rate, _small_log1p(rate)
        n_large += rate > _SMALL_RATE
    for k in range(count if n_large else 0):
        bench[_DECAY + k] = log1p(bench[_RATE + k]) if bench[_RATE + k] > _SMALL_RATE else bench[_DECAY + k]
    if not may_rest:
        for k in range(count):
            w, n, bench[_SEEN + k] = bench[_VALUE + k], taken - bench[_SEEN + k], taken
            _, power, first, second, _ = _power_sums(bench[_RATE + k], bench[_DECAY + k], n)
            bench[_VALUE + k] = w * power
            bench[_TOTAL + k] += w * ((base + slope * taken) * first - slope * second)
        return
    for k in range(count):
        rest, rate = abs(clip(0.0, bench[_LOWER + k], bench[_UPPER + k])), bench[_RATE + k]
        steps = _steps_to_rest(abs(bench[_VALUE + k]) - rest, bench[_CUT + k] + rate * rest, rate, bench[_DECAY + k])
        bench[_MOVING + k] = steps if steps < taken - bench[_SEEN + k] else taken - bench[_SEEN + k]
    for k in range(count):
        w, seen, n = bench[_VALUE + k], bench[_SEEN + k], bench[_MOVING + k]
        rest, last_weight = abs(clip(0.0, bench[_LOWER + k], bench[_UPPER + k])), base + slope * (seen + n)
        kept, power, first, second, third = _power_sums(bench[_RATE + k], bench[_DECAY + k], n)
        # Each of the n steps is size ← (size − cut)·kept.
        size, cut = abs(w), bench[_CUT + k] * kept
        gained = last_weight * (size * first - cut * second) - slope * (size * second - cut * third)
        gained += rest * _total_weight(last_weight + slope, slope, taken - seen - n)
        bench[_VALUE + k], bench[_SEEN + k] = math.copysign(clip(size * power - cut * first, rest, math.inf), w), taken
        bench[_TOTAL + k] += math.copysign(gained, w)


@formula
def _small_log1p(rate: float) -> float:
    series = 0.0
    for m in range(_LOG_TERMS, 0, -1):
        series = rate * (_RECIPROCALS[m] - series)
    return series


@formula
def _total_weight(first: float, slope: float, count: float) -> float:
    return count * (first + slope * (count - 1) / 2)


@formula
def _steps_to_rest(above: float, last_fall: float, rate: float, decay: float) -> float:
    """For a size so far above its rest, where a step would take `last_fall` off it. Infinite or NaN if that is 0."""
    straight = above / last_fall
    return np.floor(log1p(rate * straight) / decay if rate > 0 else straight) + 1


@formula
def _power_sums(rate: float, decay: float, n: float) -> tuple[float, float, float, float, float]:
    """The share kept, 1/(1 + rate) = exp(−decay); its nth power; and the first three running sums of its powers.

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
        power, inverse = exp(-n * decay), 1 / lost
        first = (1 - power) * inverse
        second = (n - first) * inverse
        third = (pairs - second) * inverse
    return kept, power, first, second, third
