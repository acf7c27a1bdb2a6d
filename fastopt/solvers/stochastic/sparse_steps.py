"""Stochastic gradient steps on data, at the cost of their rows' entries."""

import math
from typing import NamedTuple

import numpy as np

from fastopt.backends.oracles import GAIN, OFFSET, TARGET, DrawnRows
from fastopt.data.rows import CACHED_NUMBERS, Rows, entry, is_dense, look_ahead, row_adds, soon, span
from fastopt.elementary import TINY
from fastopt.jit import (
    Floats,
    Integers,
    aligned_table,
    frozen,
    inline,
    kernel,
    promise_no_overlap,
    signed,
    unsigned,
)
from fastopt.losses.protocol import row_derivative, row_implicit_derivative, width
from fastopt.penalties.protocol import Regulariser, is_quadratic
from fastopt.penalties.separable import Separable
from fastopt.penalties.sets import Ball
from fastopt.schedules import Schedule
from fastopt.solvers.stochastic import adagrad, lazy
from fastopt.solvers.stochastic.lazy import Store, begin, finish, prefetch_coefficient, push_row, read_all, read_row
from fastopt.solvers.stochastic.trajectory import WEIGHT, Trajectory
from fastopt.vectors import dot

# The rows of the intercepts' table.
VALUE, TOTAL, SQUARES = range(3)
# How far a scale may fall between rebases. An average is a difference that grows as the scale falls.
_FAINTEST, _FAINTEST_WITH_AVERAGE = 1e-50, 2.0**-8
_LEAST_AGE = 4096
# More than this leave the first cache, so a mark and its remainder share a line. Fewer lie apart, to suit dense rows.
_FEW_COEFFICIENTS = 1 << 14


class Rule(NamedTuple):
    batch_size: int
    fit_intercept: bool
    adagrad: bool
    implicit: bool
    prefetches: bool = False


@inline
def _prefetch_row(rows: Rows, i: int, store: Store, n_scores: int) -> None:
    start, stop = span(rows, i)
    for position in range(start, start if is_dense(rows) else stop):
        j = signed(entry(rows, position, start)[0])
        prefetch_coefficient(store, j, j * n_scores)


@kernel
def _take_steps(
    source: DrawnRows, store: Store, rule: Rule, intercepts: Floats, tally: Floats, pending: Floats, slopes: Floats,
    cautions: Floats, reaches: Floats, order: Integers, steps: Floats, weights: Floats, done: int,
) -> tuple[int, bool]:  # fmt: skip
    """Go on from step `done` to the end, or until a rebase is due. Return how far that is, and whether one is."""
    promise_no_overlap()
    rows, loss, samples, _, z, u = source
    n_scores, size = width(loss), rule.batch_size
    for t in range(done, weights.size):
        own_step = steps[reaches.size, t] * rule.fit_intercept
        for kind in range(reaches.size):
            reaches[kind] = steps[kind, t] * cautions[kind]
        for k in range(n_scores):
            slopes[k] = 0.0
        for draw in range(t * size, (t + 1) * size):
            look_ahead(rows, samples, order, draw)
            if rule.prefetches:
                _prefetch_row(rows, soon(order, draw), store, n_scores)
            i = order[unsigned(draw)]
            y, gain = samples[unsigned(i), TARGET], samples[unsigned(i), GAIN]
            for k in range(n_scores):
                z[k] = intercepts[VALUE, k] + samples[unsigned(i), OFFSET + k]
            reach = read_row(store, rows, i, reaches, n_scores, size == 1, z) + own_step * cautions[reaches.size]
            if rule.implicit:
                row_implicit_derivative(loss, y, z, 0, gain * reach + TINY, u)
            else:
                row_derivative(loss, y, z, 0, u)
            for k in range(n_scores):
                u[k] *= gain / size
                slopes[k] += u[k]
                if not abs(z[k]) + u[k] * u[k] * reach < math.inf:
                    return t, False
            if size > 1:
                row_adds(rows, i, u, 0, pending, n_scores)

        begin(store, steps, t, weights[t])
        tally[WEIGHT] += weights[t]
        pushed = 0.0
        for draw in range(t * size, (t + 1) * size):
            pushed += push_row(store, rows, order[unsigned(draw)], n_scores, u, pending)
        for k in range(n_scores):
            intercepts[TOTAL, k] += weights[t] * intercepts[VALUE, k]
            if rule.adagrad and slopes[k] != 0:
                intercepts[SQUARES, k] += slopes[k] * slopes[k]
                slopes[k] /= math.sqrt(intercepts[SQUARES, k]) + TINY
            intercepts[VALUE, k] -= own_step * slopes[k]
        if not finish(store, pushed):
            return t + 1, True
    return weights.size, False


class SparseSteps(Trajectory):
    """Its source is `DrawnRows`.

    `cautions` has each class's share of its step that an implicit row allows for, and last the intercepts'. The
    schedule gives one step for all, or a row for each of those.
    """

    def __init__(
        self, x: Floats, n_scores: int, store: Store, rule: Rule, schedule: Schedule, cautions: Floats, average: str
    ) -> None:
        super().__init__(x, schedule, average, rule.batch_size)
        self._store, self._size, self._intercepts = store, x.size - n_scores, np.zeros((3, n_scores))
        self._rule = rule._replace(prefetches=x.size * (4 if rule.adagrad else store.stride) > CACHED_NUMBERS)
        self._intercepts[VALUE], self._pending = x[-n_scores:], np.zeros(self._size * (rule.batch_size > 1))
        self._scratch = np.empty(n_scores), cautions, np.empty(cautions.size - 1)
        names = "lines", "marks", "remainders", "clocks", "history", "numbers"
        self.state |= {name: getattr(store, name) for name in names if hasattr(store, name)}
        if not rule.adagrad:
            self.state |= {name: self.state[name][:: store.stride] for name in ("marks", "remainders")}
        self.state["intercepts"] = self._intercepts
        self._rebase(x, np.zeros(x.size))

    def _take(self, source: DrawnRows, order: Integers, steps: Floats, weights: Floats) -> int:
        state = self._store, self._rule, self._intercepts, self.tally, self._pending, *self._scratch
        if steps.ndim == 1:
            steps = np.tile(steps, (self._scratch[1].size, 1))
        done, due = 0, True
        while due:
            done, due = _take_steps(source, *state, order, steps, weights, done)
            if due:
                self._rebase(*self.sums())
        return done

    def sums(self) -> tuple[Floats, Floats]:
        size, n_scores = self._size, self._intercepts.shape[1]
        x, totals = np.empty((2, size + n_scores))
        read_all(self._store, n_scores, x[:size], totals[:size])
        x[size:], totals[size:] = self._intercepts[:SQUARES]
        return x, totals

    def clear_sum(self) -> None:
        x = self.sums()[0]
        self._rebase(x, np.zeros(x.size))

    def _rebase(self, x: Floats, totals: Floats) -> None:
        store, size = self._store, self._size
        self._intercepts[TOTAL] = totals[size:]
        if self._rule.adagrad:
            store.lines[:, adagrad.VALUE], store.lines[:, adagrad.TOTAL] = x[:size], totals[:size]
            store.lines[:, adagrad.SEEN] = store.numbers[adagrad.TAKEN]
            return
        marks, remainders = self.state["marks"], self.state["remainders"]
        marks[:], remainders[:] = x[:size], totals[: remainders.size]
        store.clocks[: lazy.L2], store.numbers[lazy.AGE] = np.eye(lazy.L2, 1), 0
        store.numbers[lazy.SQUARES] = dot(x[:size], x[:size])


def lazy_store(penalty: Regulariser, size: int, classes: Integers, l2: Floats, averaged: bool) -> Store:
    """For a separable penalty or an L2 ball. `l2` has each class's strength; `classes` is empty if there is one."""
    clocks = np.zeros((8, l2.size))
    clocks[lazy.L2] = l2
    radius = penalty.size if isinstance(penalty, Ball) else math.inf
    plain = isinstance(penalty, Ball) or is_quadratic(penalty)
    searched = averaged and not plain
    longest = max(_LEAST_AGE, size // max(4, l2.size) if searched else 8 * size)  # so that a rebase adds O(1) to a step
    history = np.zeros((l2.size, lazy.L2 * searched, longest))
    numbers = np.array([0, longest, _FAINTEST_WITH_AVERAGE if averaged else _FAINTEST, radius, 0])
    kinds = lazy.Classes(frozen(classes)) if classes.size else lazy.InBall() if radius < math.inf else lazy.OneClass()
    table = aligned_table(1 + averaged, size).ravel()
    sums = (table, table[1:], 2) if averaged and size > _FEW_COEFFICIENTS else (table[:size], table[size:], 1)
    parts = *sums, kinds, clocks, history, numbers
    if plain:
        return lazy.Scaled(*parts)
    return lazy.Thresholded(*parts, penalty, bool(np.isfinite(np.broadcast_arrays(*penalty.columns()[2:])).any()))


def adagrad_store(penalty: Separable, size: int, average: str, step: float) -> Store:
    base, slope = (0.0, 1.0) if average in ("auto", "linear") else ({"last": 0.0, "step": step}.get(average, 1.0), 0.0)
    return adagrad.AdaGradStore.of(penalty, size, base, slope)
