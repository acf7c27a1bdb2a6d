"""Primal-dual hybrid gradient steps on some rows and columns, with the rest held still.

Each iterate is the reflection of the last in its step, pulled towards the anchor by a share of 1/(k + 2) (Halpern).
Everything is kept as a move from that anchor, so what is held still enters only through its scores and gradient.
"""

import math
from typing import NamedTuple

import numpy as np

from fastopt.backends.cpu import CpuBackend
from fastopt.data.columns import block_of
from fastopt.data.rows import Rows, Squares, read_ahead, row_add, row_dot
from fastopt.data.scaling import spreads_of
from fastopt.jit import Floats, Integers, inline, kernel, unsigned
from fastopt.losses.protocol import Loss, dual_step
from fastopt.penalties.protocol import Regulariser, minimiser, restricted
from fastopt.threads import CALL_WORK
from fastopt.vectors import dot

# The lines of the rows' table. COUPLING is the inverse of a dual step.
TARGET, WEIGHT, COUPLING, SCORE, DUAL, NEXT_DUAL, DUAL_MOVE, SCORE_MOVE, REFLECTED_SCORE = range(9)
# The lines of the columns' table. Its last column is for the score at the columns' means, in the intercept's place.
MEAN, STIFFNESS, POINT, SLOPE, MOVE, REFLECTION, NEXT_POINT = range(7)
# The steps so far, their length, the ratio of dual to primal steps, and the squared sizes of the first and last.
COUNT, LENGTH, BALANCE, PRIMAL_SIZE, FIRST_SIZE, LAST_SIZE = range(6)
# What follows the gradient among a pass's sums.
_DUAL_SIZE, _SCORE_SIZE, _CROSS = range(-3, 0)
# Steps are stable while the scores move by less than the point, each in its own metric.
_STABLE = 0.8
# An anchor has done its work once the squared steps have shrunk by this factor.
_SHRUNK = 0.04
# So many rows stay in the cache between their scores and their part of the gradient, and let the steps be vectorised.
_BATCH = 32


class _State(NamedTuple):
    rows: Floats
    columns: Floats
    control: Floats


@inline
def _adapt(control: Floats, sums: Floats) -> None:
    """An unstable direction soon dominates the steps, which shows it with no need for the matrix's norm."""
    gain = sums[_SCORE_SIZE] / control[PRIMAL_SIZE] if control[PRIMAL_SIZE] > 0 else 0.0
    control[LAST_SIZE] = abs(control[PRIMAL_SIZE] + sums[_DUAL_SIZE] - 2 * sums[_CROSS])
    if gain > _STABLE:
        control[LENGTH] *= 0.95 * math.sqrt(_STABLE / gain)
    if control[COUNT] == 1:
        control[FIRST_SIZE] = control[LAST_SIZE]


@inline
def _step_columns(penalty: Regulariser, state: _State, sums: Floats) -> None:
    table, control = state.columns, state.control
    control[COUNT] += 1
    last, kept = table.shape[1] - 1, control[COUNT] / (control[COUNT] + 1)
    scale, size, shift = control[BALANCE] / control[LENGTH], 0.0, 0.0
    for j in range(unsigned(0), unsigned(last)):
        stiffness, w = scale * table[STIFFNESS, j], table[POINT, j] + table[MOVE, j]
        slope = table[SLOPE, j] + sums[j] - table[MEAN, j] * sums[last]
        table[NEXT_POINT, j] = new = minimiser(penalty, j, stiffness * w - slope, stiffness)
        table[REFLECTION, j] = reflection = table[MOVE, j] + 2 * (new - w)
        table[MOVE, j] = kept * reflection
        size += stiffness * (new - w) ** 2
        shift += table[MEAN, j] * reflection
    slope = table[SLOPE, last] + sums[last]
    step = -slope / (scale * table[STIFFNESS, last])
    table[NEXT_POINT, last], reflection = table[MOVE, last] + step, table[MOVE, last] + 2 * step
    table[MOVE, last], table[REFLECTION, last] = kept * reflection, reflection - shift
    control[PRIMAL_SIZE] = size - step * slope
    sums[:] = 0


@inline
def _step_rows(rows: Rows, loss: Loss, state: _State, start: int, stop: int, sums: Floats) -> None:
    table, control, reflection = state.rows, state.control, state.columns[REFLECTION]
    last, kept = reflection.size - 1, control[COUNT] / (control[COUNT] + 1)
    scale = 1 / (control[BALANCE] * control[LENGTH])
    total = dual_size = score_size = cross = 0.0
    for first in range(start, stop, _BATCH):
        end = min(first + _BATCH, stop)
        for row in range(first, end):
            read_ahead(rows, row)
            table[REFLECTED_SCORE, unsigned(row)] = row_dot(rows, row, reflection) + reflection[last]
        for i in range(unsigned(first), unsigned(end)):
            weight, coupling, u = table[WEIGHT, i], scale * table[COUPLING, i], table[DUAL, i] + table[DUAL_MOVE, i]
            moved, known = table[REFLECTED_SCORE, i] if weight > 0 else 0.0, table[NEXT_DUAL, i]
            # A reflected dual value may lie outside the conjugate's domain, so the step is taken from the last result.
            new = dual_step(loss, table[TARGET, i], table[SCORE, i] + moved + coupling * (u - known), known, coupling)
            new = new if weight > 0 else u
            score_step, move = (moved - table[SCORE_MOVE, i]) / 2, kept * (table[DUAL_MOVE, i] + 2 * (new - u))
            table[NEXT_DUAL, i], table[DUAL_MOVE, i], table[SCORE_MOVE, i] = new, move, kept * moved
            dual_size += weight * coupling * (new - u) ** 2
            score_size += weight * score_step**2 / coupling
            cross += weight * (new - u) * score_step
            total += weight * move
        for row in range(first, end):
            if table[DUAL_MOVE, unsigned(row)] != 0:
                row_add(rows, row, table[WEIGHT, unsigned(row)] * table[DUAL_MOVE, unsigned(row)], sums)
    sums[last] += total
    sums[_DUAL_SIZE] += dual_size
    sums[_SCORE_SIZE] += score_size
    sums[_CROSS] += cross


@kernel
def _iterate(
    rows: Rows, loss: Loss, penalty: Regulariser, state: _State, start: int, stop: int, sums: Floats, n_steps: int
) -> None:
    """Take so many steps on a range of the rows. With none, take just these rows' part in the step that has begun."""
    for _ in range(max(n_steps, 1)):
        if n_steps:
            _adapt(state.control, sums)
            _step_columns(penalty, state, sums)
        _step_rows(rows, loss, state, start, stop, sums)


def step_cost(n_entries: int, n_rows: int, n_columns: int) -> int:
    """In entries."""
    return n_entries + 6 * n_rows + 2 * n_columns


class Block:
    """Some rows and columns, each with a step that suits its size. A column's size is at least `least_squares`."""

    def __init__(
        self, backend: CpuBackend, penalty: Regulariser, rows: Integers, columns: Integers, least_squares: Floats
    ) -> None:
        self.rows, self.columns, self._backend = rows, columns, backend
        self._matrix = matrix = block_of(backend.matrix, rows, columns)
        self._penalty, self._lanes = restricted(penalty, columns)[0], matrix.deal(backend.threads, 2, columns.size)
        self.cost = step_cost(matrix.n_entries, rows.size, columns.size)
        self._state = _State(np.zeros((9, rows.size)), np.zeros((7, columns.size + 1)), np.zeros(6))
        self._state.rows[TARGET], self._state.rows[WEIGHT] = (part[rows] for part in backend.samples)
        self._sums = np.zeros(columns.size + 4)
        self._equilibrate(least_squares)

    def _equilibrate(self, least_squares: Floats) -> None:
        """Give the centred columns the same size, then the rows, and then the columns again."""
        matrix, threads, centres = self._matrix, self._backend.threads, self._backend.fit_intercept
        by_row, by_column, _ = self._state
        mass = by_row[WEIGHT].sum()

        def moments(weights: Floats) -> tuple[Floats, Floats]:
            means = matrix.transposed_times(weights, threads) if centres else np.zeros(self.columns.size)
            spreads = spreads_of(matrix.transposed_times(weights, threads, Squares()), means)
            return means, np.maximum(spreads**2, least_squares / mass)

        means, squares = moments(shares := by_row[WEIGHT] / mass)
        norms = matrix.times(1 / squares, threads, Squares()) + dot(means / squares, means) + 1
        if centres:
            norms -= 2 * matrix.times(means / squares, threads)
        norms = np.where(shares > 0, norms, 1.0)
        norms = np.maximum(norms, max(dot(shares, norms) / 20, 1))
        by_row[COUPLING] = norms * (shares / norms).sum()
        by_column[MEAN, :-1], squares = moments(shares / by_row[COUPLING])
        by_column[STIFFNESS] = mass * np.append(squares, 1 if centres else math.inf)

    def distances(self, x_move: Floats, dual_move: Floats) -> tuple[float, float]:
        """The lengths of these moves of the whole point and dual, as far as they are in the block."""
        by_row, by_column, _ = self._state
        w_move, stiffness = x_move[self.columns], by_column[STIFFNESS]
        level = x_move[-1] + np.sum(by_column[MEAN, :-1] * w_move)
        primal = np.sum(stiffness[:-1] * w_move**2) + (stiffness[-1] * level**2 if self._backend.fit_intercept else 0)
        return math.sqrt(primal), math.sqrt(np.sum(by_row[WEIGHT] * by_row[COUPLING] * dual_move[self.rows] ** 2))

    def anchor(self, x: Floats, z: Floats, u: Floats, gradient: Floats, length: float, balance: float) -> None:
        by_row, by_column, control = self._state
        by_row[DUAL_MOVE:], by_column[MOVE:], self._sums[:], control[:] = 0, 0, 0, 0
        by_row[SCORE], by_row[[DUAL, NEXT_DUAL]] = z[self.rows], u[self.rows]
        control[LENGTH], control[BALANCE] = length, balance
        by_column[POINT, :-1] = x[self.columns]
        by_column[SLOPE] = np.append(gradient[self.columns], gradient[-1]) - by_column[MEAN] * gradient[-1]
        self._anchor = x, u

    @property
    def length(self) -> float:
        return self._state.control[LENGTH]

    @property
    def has_shrunk(self) -> bool:
        return self._state.control[LAST_SIZE] < _SHRUNK * self._state.control[FIRST_SIZE]

    def advance(self, most: int) -> int:
        """Take up to so many steps, as few as can be interrupted, and return their number."""
        shared = self._matrix.lines, self._backend.loss, self._penalty, self._state
        if len(self._lanes) == len(self._lanes[0]) == 1:
            _iterate(*shared, 0, self.rows.size, self._sums, n_steps := min(most, 1 + CALL_WORK // 2 // self.cost))
            return n_steps
        _iterate(*shared, 0, 0, self._sums, 1)
        self._matrix.accumulate(
            lambda start, stop, sums: _iterate(*shared, start, stop, sums, 0), self._sums, self._backend.threads, 2
        )
        return 1

    def reached(self) -> tuple[Floats, Floats]:
        """The whole point and dual at the end of the last step. They are feasible, and the zeros are exact."""
        (x, u), (by_row, by_column, _) = map(np.copy, self._anchor), self._state
        w = by_column[NEXT_POINT, :-1]
        x[-1] += by_column[NEXT_POINT, -1] - np.sum(by_column[MEAN, :-1] * (w - by_column[POINT, :-1]))
        x[self.columns], u[self.rows] = w, by_row[NEXT_DUAL]
        return x, u
