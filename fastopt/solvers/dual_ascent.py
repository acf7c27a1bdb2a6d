"""Coordinate ascent on the dual of  mean loss + penalty(w) + Σ stiffnessⱼ·(wⱼ − centreⱼ)²/2."""

import numpy as np

from fastopt.data.rows import NONZERO, Rows, Squares, entry, look_ahead, prefetch_columns, row_add, row_dot, soon, span
from fastopt.elementary import TINY
from fastopt.jit import Floats, Integers, aligned_table, kernel, unsigned
from fastopt.losses.protocol import Loss, conjugate_near, dual_step, value
from fastopt.penalties.protocol import Regulariser, is_quadratic, is_strongly_convex, minimiser, ridge, simplest
from fastopt.solvers.base import Context
from fastopt.solvers.copies import ROUND_WORK, average, caution, count_copies
from fastopt.solvers.sampling import block_length, in_pieces, shuffled, step_work
from fastopt.vectors import dot

# The columns of a row's line. COUPLING is how far its score falls when its dual value rises by one.
TARGET, WEIGHT, DUAL, COUPLING = range(4)
# The columns of a feature's line.
PULL, STIFFNESS = range(2)
# The gap is estimated from about this many of a sweep's rows.
GAP_SAMPLE = 4096


@kernel
def _sweep(
    rows: Rows, loss: Loss, penalty: Regulariser, samples: Floats, offset: Floats, gains: Floats, gap_mask: int,
    n_copies: int, order: Integers, x: Floats, lines: Floats, compliance: float, intercept_compliance: float,
) -> tuple[float, float]:  # fmt: skip
    """Visit `order`, storing each row's gain. Return the loss and gap of the steps with no bit of `gap_mask`."""
    intercept = x[x.size - 1]
    losses = gaps = 0.0
    for t in range(order.size):
        look_ahead(rows, samples, order, t)
        prefetch_columns(rows, soon(order, t), x, 1)
        prefetch_columns(rows, soon(order, t), lines, 2)
        i = order[t]
        row = unsigned(i)
        y, weight = samples[row, TARGET], samples[row, WEIGHT]
        old, coupling = samples[row, DUAL], samples[row, COUPLING]
        z = row_dot(rows, i, x) + intercept + (offset[row] if offset.size else 0.0)
        if not t & gap_mask:
            row_loss = value(loss, y, z)
            losses += weight * row_loss
            gaps += weight * (row_loss + conjugate_near(loss, y, old, z) - old * z)
        new = dual_step(loss, y, z, old, caution(n_copies) * coupling)
        pull = weight * (old - new)
        gains[row] = pull * coupling * (old - new)
        if new == old:
            continue
        samples[row, DUAL] = new
        pull *= n_copies
        intercept += intercept_compliance * pull
        if not lines.size:
            row_add(rows, i, compliance * pull, x)
            continue
        start, stop = span(rows, i)
        for position in range(start, stop):
            j, entry_value = entry(rows, position, start)
            lines[j, PULL] += pull * entry_value
            x[j] = minimiser(penalty, j, lines[j, PULL], lines[j, STIFFNESS])
    x[x.size - 1] = intercept
    return losses, gaps


@kernel
def _settle(penalty: Regulariser, lines: Floats, points: Floats, start: int, stop: int) -> None:
    for j in range(unsigned(start), unsigned(stop)):
        w = minimiser(penalty, j, lines[j, PULL], lines[j, STIFFNESS])
        for k in range(len(points)):
            points[k, j] = w


def is_plain_ridge(penalty: Regulariser) -> bool:
    return is_quadratic(penalty) and np.ndim(ridge(penalty)) == 0 and is_strongly_convex(penalty)


class Dual:
    """The dual values, in `samples`, and the primal point `x` that they imply."""

    def __init__(self, context: Context, centre: Floats, curvature: float) -> None:
        self._context, self._backend, self._curvature = context, context.cpu, curvature
        backend, self._matrix, self._ridge = context.cpu, context.cpu.matrix.by_rows, ridge(context.penalty)
        self._offset = np.empty(0) if backend.offset is None else backend.offset
        self.is_linear = is_plain_ridge(context.penalty)  # whether w is simply a constant times its pull
        self._penalty = simplest(context.penalty)
        self.samples, self.gains = aligned_table(backend.n_rows, 4), np.zeros(backend.n_rows)
        self.samples[:, TARGET], self.samples[:, WEIGHT] = backend.samples
        self.stiffness: float | Floats = 0.0
        self.centre, self.centre_intercept = centre[:-1], centre[-1]
        self._compliance = self._intercept_compliance = 0.0

        # The fewest rows that repay merging the copies; and how many make it cheap, for a few more epochs in a hundred.
        merging = (1.2 if self.is_linear else 6) * backend.n_features
        self._least_rows, self._round_rows = (max(ROUND_WORK, k * merging) / step_work(backend) for k in (1, 2.5))
        coupling = curvature * backend.mean_row_norm() / backend.n_rows
        most = 4 if coupling < np.min(self._ridge) / 2 else 2  # copies weaken the steps of strongly coupled rows
        n_copies = count_copies(backend.threads.lanes, backend.n_rows / self._least_rows, most)
        self._points = np.zeros((n_copies, centre.size))
        self._lines = np.zeros((n_copies, 0 if self.is_linear else backend.n_features, 2))
        self.x, self._points[:, -1], self._copies_agree = self._points[0], centre[-1], self.is_linear
        self._feature_lanes = backend.threads.deal(backend.n_features, lambda j: 2 * n_copies * j)

    def natural_stiffness(self) -> float | Floats:
        """What must be added to the ridge for a row's coupling to the others to match its own curvature."""
        threads, weights = self._backend.threads, self._backend.samples.weights
        spread: float | Floats
        if self.is_linear:
            spread = self._backend.mean_row_norm()
        else:  # in units of each column's typical entry
            held = self._matrix.transposed_times(weights, threads, NONZERO)
            squares = self._matrix.transposed_times(weights, threads, Squares())
            spread = np.where(squares > 0, squares / held, 1.0) * (held.sum() or 1.0)
        return np.maximum(self._curvature * spread / np.count_nonzero(weights) - self._ridge, 0.0)

    def couple(self, stiffness: float | Floats) -> None:
        backend, weights = self._backend, self._backend.samples.weights
        self.stiffness, compliance = stiffness, 1 / (self._ridge + stiffness)
        if isinstance(compliance, np.ndarray):
            reach = self._matrix.times(compliance, backend.threads, Squares())
        else:
            reach, self._compliance = self._matrix.line_norms * compliance, float(compliance)
        # Loose enough for the intercept to keep up with the coefficients, without coupling the rows much more.
        loose = max(dot(weights, reach) / 30, max(backend.n_rows / 300, 3) / self._curvature) * backend.fit_intercept
        self.samples[:, COUPLING], self._intercept_compliance = np.maximum(weights * (reach + loose), TINY), loose

    def gradient(self) -> Floats:
        """The gradient of the dual values, read back from the primal point."""
        pull = self.x[:-1] / self._compliance if self.is_linear else self._lines[0, :, PULL]
        imbalance = (self.centre_intercept - self.x[-1]) / (self._intercept_compliance or 1.0)
        return np.append(self.stiffness * self.centre - pull, imbalance)

    def place(self, centre: Floats, gradient: Floats) -> None:
        """Set the primal point from a centre and the gradient of the dual values."""
        self.centre, self.centre_intercept, self._copies_agree = centre[:-1], centre[-1], True
        pull = self.stiffness * self.centre - gradient[:-1]
        self.x[-1] = centre[-1] - self._intercept_compliance * gradient[-1]
        if self.is_linear:
            self._points[:, :-1] = pull * self._compliance
        else:
            self._lines[:, :, PULL], self._lines[:, :, STIFFNESS] = pull, self.stiffness
            _settle(self._penalty, self._lines[0], self._points, 0, pull.size)

    def recentre_intercept(self) -> None:
        self.centre_intercept, self.x[-1] = self.x[-1], 2 * self.x[-1] - self.centre_intercept

    def sweep(self, rows: Integers) -> Floats:
        """Visit these rows in a random order. Return estimates of their loss and their gap."""
        backend, order = self._backend, shuffled(rows, self._context.rng, block_length(self._backend))
        order = backend.matrix.grouped_for_disk(order, self._context.rng)
        stride = 1 << (rows.size // GAP_SAMPLE // 2).bit_length()
        n_copies = len(self._points) if 2 * rows.size > self._least_rows * len(self._points) else 1
        n_rounds = max(round(rows.size / self._round_rows / n_copies), 1)
        shared = self._matrix.lines, backend.loss, self._penalty, self.samples, self._offset, self.gains, stride - 1

        def visit(copy: int, piece: Integers) -> tuple[float, float]:
            primal = self._points[copy], self._lines[copy], self._compliance, self._intercept_compliance
            return _sweep(*shared, n_copies, piece, *primal)

        if n_copies == 1:
            self._copies_agree = False
            return stride * np.sum([visit(0, piece) for _, piece in in_pieces(order, backend)], axis=0)
        if not self._copies_agree:
            self._points[1:], self._lines[1:], self._copies_agree = self._points[:1], self._lines[:1], True
        pieces, sums = np.array_split(order, n_rounds * n_copies), []
        for first in range(0, len(pieces), n_copies):
            self._points[:, -1] = self.x[-1]
            sums += backend.threads.run(visit, [[piece] for piece in pieces[first : first + n_copies]])
            self.x[-1] = self._points[:, -1].sum() / n_copies
            backend.threads.run(lambda _, features: self._merge(*features), self._feature_lanes)
        return stride * np.sum(sums, axis=0)

    def _merge(self, start: int, stop: int) -> None:
        if self.is_linear:
            average(self._points, start, stop)
        else:
            average(self._lines.reshape(len(self._lines), -1), 2 * start, 2 * stop)
            _settle(self._penalty, self._lines[0], self._points, start, stop)
