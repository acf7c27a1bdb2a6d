"""Proximal stochastic dual coordinate ascent.

Each step maximises the dual of  mean loss + penalty(w) + Σ stiffnessⱼ·(wⱼ − centreⱼ)²/2  in one row's dual value. The
added term is a proximal-point outer loop. It supplies the strong convexity that the dual needs where the penalty has
none, as for the intercept, and with momentum on its centre it accelerates a weakly regularised problem (Catalyst).
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastopt.certificate import Certificate, Iterate, penalty_of
from fastopt.checks import checked_flag
from fastopt.data.rows import NONZERO, Rows, Squares, entry, look_ahead, row_add, row_dot, span
from fastopt.elementary import TINY
from fastopt.jit import Floats, Integers, aligned_table, kernel, unsigned
from fastopt.losses.protocol import Loss, conjugate, dual_step, is_smooth, value, width
from fastopt.penalties.protocol import Regulariser, is_quadratic, is_separable, minimiser, ridge
from fastopt.solvers.base import Context, Run, Solver
from fastopt.solvers.sampling import in_pieces, shuffle
from fastopt.vectors import dot

# The columns of a row's line. COUPLING is how far its score falls when its dual value rises by one.
TARGET, WEIGHT, DUAL, COUPLING = range(4)
# The columns of a feature's line.
PULL, STIFFNESS = range(2)
# The gap is estimated from about this many of a sweep's rows.
_GAP_SAMPLE = 4096
# The most epochs spent on one proximal subproblem.
_INNER_EPOCHS = 10


class Primal(NamedTuple):
    """The point that the dual values imply."""

    x: Floats
    lines: Floats  # empty if w is simply `compliance` times its pull
    compliance: float
    intercept_compliance: float


@kernel
def _sweep(
    rows: Rows, loss: Loss, penalty: Regulariser, primal: Primal, samples: Floats, offset: Floats, order: Integers,
    gap_mask: int, gains: Floats,
) -> tuple[float, float]:  # fmt: skip
    """Visit `order`, storing each step's gain. Return the loss and gap of the steps with no bit of `gap_mask`."""
    x, lines = primal.x, primal.lines
    intercept = x[x.size - 1]
    losses = gaps = 0.0
    for t in range(order.size):
        look_ahead(rows, samples, order, t)
        i = order[t]
        row = unsigned(i)
        y, weight = samples[row, TARGET], samples[row, WEIGHT]
        old, coupling = samples[row, DUAL], samples[row, COUPLING]
        z = row_dot(rows, i, x) + intercept + (offset[row] if offset.size else 0.0)
        if not t & gap_mask:
            row_loss = value(loss, y, z)
            losses += weight * row_loss
            gaps += weight * (row_loss + conjugate(loss, y, old) - old * z)
        new = dual_step(loss, y, z, old, coupling)
        pull = weight * (old - new)
        gains[t] = pull * coupling * (old - new)
        if new == old:
            continue
        samples[row, DUAL] = new
        intercept += primal.intercept_compliance * pull
        if not lines.size:
            row_add(rows, i, primal.compliance * pull, x)
            continue
        start, stop = span(rows, i)
        for position in range(start, stop):
            j, entry_value = entry(rows, position, start)
            lines[j, PULL] += pull * entry_value
            x[j] = minimiser(penalty, j, lines[j, PULL], lines[j, STIFFNESS])
    x[x.size - 1] = intercept
    return losses, gaps


@kernel
def _settle(penalty: Regulariser, lines: Floats, x: Floats) -> None:
    for j in range(lines.shape[0]):
        x[j] = minimiser(penalty, j, lines[j, PULL], lines[j, STIFFNESS])


class _Dual:
    """The dual of one proximal subproblem."""

    def __init__(self, context: Context, centre: Floats, curvature: float) -> None:
        self._context, self._backend, self._curvature = context, context.backend, curvature
        backend, self._matrix, self._ridge = context.backend, context.backend.matrix.by_rows, ridge(context.penalty)
        self._offset = np.empty(0) if backend.offset is None else backend.offset
        self.is_linear = is_plain_ridge(context.penalty)
        self.samples = aligned_table(backend.n_rows, 4)
        self.samples[:, TARGET], self.samples[:, WEIGHT] = backend.samples
        self.centre, self.stiffness, self.x = centre, 0.0, backend.zeros()
        self.x[-1] = centre[-1]
        self._primal = Primal(self.x, aligned_table(0 if self.is_linear else backend.n_features, 2), 0.0, 0.0)

    def natural_stiffness(self) -> float | Floats:
        """What must be added to the ridge for a row's coupling to the others to match its own curvature."""
        threads, weights = self._backend.threads, self._backend.samples.weights
        if self.is_linear:
            spread = dot(weights, self._matrix.line_norms)
        else:  # in units of each column's typical entry
            held = self._matrix.transposed_times(weights, threads, NONZERO)
            squares = self._matrix.transposed_times(weights, threads, Squares())
            spread = np.where(squares > 0, squares / held, 1.0) * (held.sum() or 1.0)
        return np.maximum(self._curvature * spread / np.count_nonzero(weights) - self._ridge, 0.0)

    def couple(self, stiffness: float | Floats) -> None:
        backend, weights = self._backend, self._backend.samples.weights
        self.stiffness, compliance = stiffness, 1 / (self._ridge + stiffness)
        if np.ndim(compliance):
            reach = self._matrix.times(compliance, backend.threads, Squares())
        else:
            reach = self._matrix.line_norms * compliance
        # Loose enough for the intercept to keep up with the coefficients, without coupling the rows much more.
        loose = max(dot(weights, reach) / 10, max(backend.n_rows / 20, 3) / self._curvature) * backend.fit_intercept
        self.samples[:, COUPLING] = np.maximum(weights * (reach + loose), TINY)
        compliance = float(compliance) if self.is_linear else 0.0
        self._primal = self._primal._replace(compliance=compliance, intercept_compliance=loose)

    def gradient(self) -> Floats:
        """The gradient of the dual values, read back from the primal point."""
        x, lines, compliance, loose = self._primal
        pull = x[:-1] / compliance if self.is_linear else lines[:, PULL]
        return np.append(self.stiffness * self.centre[:-1] - pull, (self.centre[-1] - x[-1]) / (loose or 1.0))

    def place(self, centre: Floats, gradient: Floats) -> None:
        """Set the primal point from a centre and the gradient of the dual values."""
        x, lines, compliance, loose = self._primal
        self.centre, pull = centre, self.stiffness * centre[:-1] - gradient[:-1]
        x[-1] = centre[-1] - loose * gradient[-1]
        if self.is_linear:
            x[:-1] = pull * compliance
        else:
            lines[:, PULL], lines[:, STIFFNESS] = pull, self.stiffness
            _settle(self._context.penalty, lines, x)

    def recentre_intercept(self) -> None:
        self.centre[-1], self.x[-1] = self.x[-1], 2 * self.x[-1] - self.centre[-1]

    def sweep(self, order: Integers) -> tuple[Floats, float, float]:
        """Shuffle and visit these rows. Return each step's gain, and estimates of their loss and their gap."""
        stride, gains, sums = 1 << (order.size // _GAP_SAMPLE // 2).bit_length(), np.empty(order.size), np.zeros(2)
        state = self._matrix.lines, self._backend.loss, self._context.penalty, self._primal, self.samples, self._offset
        for done, piece in in_pieces(shuffle(order, self._context.rng), self._backend):
            sums += _sweep(*state, piece, stride - 1, gains[done:])
        return gains, *(stride * sums)


def is_plain_ridge(penalty: Regulariser) -> bool:
    return is_quadratic(penalty) and np.ndim(ridge(penalty)) == 0 and ridge(penalty) > 0


@dataclass(frozen=True)
class SDCA(Solver):
    """For any loss with one score a row, smooth or not, and any separable penalty. It has no step to choose.

    Args:
        accelerate: Add momentum if the penalty is weak and progress is slow.
        shrink: After each sweep over all rows, sweep again over just those that still matter.
    """

    name = "sdca"
    accelerate: bool = True
    shrink: bool = True

    def __post_init__(self) -> None:
        checked_flag(self.accelerate, "accelerate")
        checked_flag(self.shrink, "shrink")

    def objection(self, loss: Loss, penalty: Regulariser) -> str | None:
        if width(loss) > 1:
            return "a loss with one score a row"
        return None if is_separable(penalty) else "a penalty that is a sum over coefficients"

    def start(self, context: Context, iterate: Iterate) -> Run:
        return _SdcaRun(self, context, iterate)


class _SdcaRun(Run):
    def __init__(self, settings: SDCA, context: Context, iterate: Iterate) -> None:
        super().__init__(settings.name, context)
        backend, self._settings = self.backend, settings
        self._order = np.flatnonzero(backend.samples.weights)
        z = backend.scores(iterate.x) if iterate.scores is None else iterate.scores
        cold = iterate.dual is None and not iterate.x[:-1].any()
        self._dual = dual = _Dual(context, iterate.x.copy(), backend.typical_curvature(z))
        self._in_outer_loop = not np.all(ridge(self.penalty) > 0)
        dual.couple(dual.natural_stiffness() if self._in_outer_loop else 0.0)
        self._previous, self._momentum_age, self._inner_epochs, self._settled = dual.centre, 0, 0, False
        self._estimates: list[float] = []

        self._opening: Certificate | None
        if cold and dual.is_linear and backend.matrix.n_entries:  # the zero dual's gradient takes no pass
            self._opening = context.certify(Iterate(iterate.x, z, np.zeros_like(z), backend.zeros()))
            return
        self._opening = opening = context.certify(iterate._replace(scores=z))
        if not cold and (self._in_outer_loop or opening.partial_gap < opening.objective):
            dual.samples[:, DUAL] = opening.at.dual
            dual.place(dual.centre, opening.at.gradient)
        else:
            dual.place(dual.centre, backend.zeros())

    def step(self) -> float:
        if self._opening is None:
            self._recentre()
        self._opening, dual = None, self._dual
        gains, mean_loss, gap = dual.sweep(self._order)
        self.passes += 1
        if self._settings.shrink:
            self._revisit(gains)
        travel = 0.0
        if self._in_outer_loop:
            move = dual.x[:-1] - dual.centre[:-1]
            travel = dot(move * dual.stiffness, move) / 2
            self._settled = gains.sum() <= travel * (1.0 if is_smooth(self.backend.loss) else 0.1)
        self._estimates.append(np.divide(gap + travel, mean_loss + penalty_of(self.penalty, dual.x[:-1])))
        # The rows were met a sweep after their last step, so their gap is that of an epoch ago.
        rate = self._estimates[-1] / self._estimates[-2] if len(self._estimates) > 1 else 1.0
        return self._estimates[-1] * min(rate, 1.0)

    def _revisit(self, gains: Floats) -> None:
        """While a few rows hold most of the gain, as those off their bounds do in an SVM, sweep again over just them."""
        n_rows, average = self._order.size, gains.mean()
        order, budget = self._order, float(n_rows)
        while budget > 0:
            sample = np.sort(gains[:: order.size // _GAP_SAMPLE + 1])
            top_third = gains > sample[2 * sample.size // 3]
            if dot(gains, top_third.astype(np.float64)) > 0.8 * gains.sum() and order.size >= min(n_rows, 1000):
                order = order.compress(top_third)
            elif order is self._order:
                return
            gains = self._dual.sweep(order)[0]
            self.passes += order.size / n_rows
            budget -= max(order.size, n_rows / 20)
            if not gains.mean() > average / 3:  # a full sweep would now do as well
                return

    def _recentre(self) -> None:
        dual, estimates = self._dual, self._estimates
        if self._in_outer_loop:
            self._inner_epochs += 1
            if self._settled or self._inner_epochs >= _INNER_EPOCHS:
                point, self._inner_epochs = dual.x.copy(), 0
                advance = point - self._previous
                uphill = dot((dual.centre - point)[:-1] * dual.stiffness, advance[:-1]) > 0
                self._momentum_age = 0 if uphill or not self._settings.accelerate else self._momentum_age + 1
                dual.place(point + self._momentum_age / (self._momentum_age + 3) * advance, dual.gradient())
                self._previous = point
        elif self._settings.accelerate and len(estimates) >= 8 and estimates[-1] > estimates[-5] / 5:
            gradient, self._previous, self._in_outer_loop = dual.gradient(), dual.x.copy(), True
            dual.couple(dual.natural_stiffness())
            dual.place(self._previous, gradient)
        else:
            dual.recentre_intercept()

    def certificate(self) -> Certificate:
        if self._opening is not None:
            return self._opening
        x = self._dual.x.copy()
        known = self._dual.is_linear and not self._in_outer_loop and not self.backend.fit_intercept
        gradient = -ridge(self.penalty) * x if known else None
        return self.context.certify(Iterate(x, None, self._dual.samples[:, DUAL].copy(), gradient))
