"""Proximal stochastic dual coordinate ascent.

Each step maximises the dual of  mean loss + penalty(w) + Σ stiffnessⱼ·(wⱼ − centreⱼ)²/2  exactly in one row's dual
value. The added term is a proximal-point outer loop. It supplies the strong convexity that the dual needs where the
penalty has none, as for the intercept, and with momentum on its centre it accelerates a weakly regularised problem.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastopt.certificate import Certificate, Iterate, penalty_of
from fastopt.data.rows import NONZERO, Rows, Squares, entry, look_ahead, row_add, row_dot, span
from fastopt.elementary import TINY
from fastopt.jit import Floats, Integers, aligned_table, kernel, unsigned
from fastopt.losses.protocol import Loss, conjugate, derivative, dual_step, value, width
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


class Model(NamedTuple):
    """The primal point that the dual values imply."""

    x: Floats
    lines: Floats  # empty if w is simply `compliance` times its pull
    compliance: float
    intercept_compliance: float


@kernel
def _sweep(
    rows: Rows, loss: Loss, penalty: Regulariser, model: Model, samples: Floats, offset: Floats, order: Integers,
    gap_mask: int, slack: float, kept: Integers,
) -> tuple[int, float, float, float]:  # fmt: skip
    """Visit `order`, and list in `kept` the rows that moved or would have if their score were off by `slack`.

    Return their number, the sum of their squared changes of score, and the loss and gap of the rows whose step
    has no bit of `gap_mask`.
    """
    x, lines = model.x, model.lines
    intercept = x[x.size - 1]
    n_kept, changes, losses, gaps, ascent = 0, 0.0, 0.0, 0.0, 0.0
    for t in range(order.size):
        look_ahead(rows, samples, order, t)
        i = order[t]
        row = unsigned(i)
        y, weight, old, coupling = samples[row, TARGET], samples[row, WEIGHT], samples[row, DUAL], samples[row, COUPLING]
        z = row_dot(rows, i, x) + intercept + (offset[row] if offset.size else 0.0)
        if not t & gap_mask:
            primal = value(loss, y, z)
            losses += weight * primal
            gaps += weight * (primal + conjugate(loss, y, old) - old * z)
        new = dual_step(loss, y, z, old, coupling)
        if new == old:
            if derivative(loss, y, z - slack) != old or derivative(loss, y, z + slack) != old:
                kept[n_kept] = i
                n_kept += 1
            continue
        kept[n_kept] = i
        n_kept += 1
        samples[row, DUAL] = new
        changes += (coupling * (new - old)) ** 2
        ascent += weight * coupling * (new - old) ** 2
        pull = weight * (old - new)
        intercept += model.intercept_compliance * pull
        if not lines.size:
            row_add(rows, i, model.compliance * pull, x)
            continue
        start, stop = span(rows, i)
        for position in range(start, stop):
            j, entry_value = entry(rows, position, start)
            lines[j, PULL] += pull * entry_value
            x[j] = minimiser(penalty, j, lines[j, PULL], lines[j, STIFFNESS])
    x[x.size - 1] = intercept
    return n_kept, changes, losses, gaps, ascent


@kernel
def _settle(penalty: Regulariser, lines: Floats, x: Floats) -> None:
    for j in range(lines.shape[0]):
        x[j] = minimiser(penalty, j, lines[j, PULL], lines[j, STIFFNESS])


@dataclass(frozen=True)
class SDCA(Solver):
    """For any loss with one score a row, smooth or not, and any separable penalty. It has no step to choose.

    Args:
        accelerate: Add momentum if the penalty is weak and progress is slow.
        shrink: After each sweep over all rows, sweep again over just those that are not at a bound.
    """

    name = "sdca"
    accelerate: bool = True
    shrink: bool = True

    def objection(self, loss: Loss, penalty: Regulariser) -> str | None:
        if width(loss) > 1:
            return "a loss with one score a row"
        return None if is_separable(penalty) else "a penalty that is a sum over coefficients"

    def start(self, context: Context, iterate: Iterate) -> Run:
        return _SdcaRun(self, context, iterate)


class _SdcaRun(Run):
    def __init__(self, settings: SDCA, context: Context, iterate: Iterate) -> None:
        super().__init__(settings.name, context)
        backend = self.backend
        self._settings, self._matrix = settings, backend.matrix.by_rows
        self._offset = np.empty(0) if backend.offset is None else backend.offset
        self._order = np.flatnonzero(backend.samples.weights)
        self._kept = np.empty_like(self._order)
        self._ridge = ridge(self.penalty)
        self._plain = is_quadratic(self.penalty) and np.ndim(self._ridge) == 0 and self._ridge > 0
        self._samples = aligned_table(backend.n_rows, 4)
        self._samples[:, TARGET], self._samples[:, WEIGHT] = backend.samples

        z = backend.scores(iterate.x)
        self._curvature = backend.typical_curvature(z)
        cold = iterate.dual is None and not iterate.x[:-1].any()
        if cold and self._plain and self._matrix.n_entries:  # the zero dual's gradient takes no pass
            iterate = Iterate(iterate.x, z, np.zeros_like(z), backend.zeros())
        self._first: Certificate | None = context.certify(iterate._replace(scores=z))
        gradient = backend.zeros()
        convex = np.all(self._ridge > 0)
        if not cold and (not convex or self._first.partial_gap < self._first.objective):
            self._samples[:, DUAL], gradient = self._first.at.dual, self._first.at.gradient

        self._centre = iterate.x.copy() if not cold or backend.fit_intercept or not convex else backend.zeros()
        self._previous, self._age, self._inner = self._centre, 0, 0
        self._stiffness: float | Floats = 0.0
        self._level = 0.0
        self._scales: float | Floats = 1.0
        self._estimates: list[float] = []
        self._model = Model(backend.zeros(), np.empty((0, 2)) if self._plain else aligned_table(backend.n_features, 2), 0.0, 0.0)
        if convex:
            self._couple()
        else:
            self._begin_outer_loop()
        if not (cold and self._plain):
            self._place(gradient)
        else:
            self._model.x[-1] = self._centre[-1]

    def _begin_outer_loop(self) -> None:
        """Choose the stiffness at which a row's own curvature and its coupling to the others are about equal."""
        backend, weights = self.backend, self.backend.samples.weights
        if self._plain:
            spread = dot(weights, self._matrix.line_norms)
        else:  # in units of each column's typical entry
            held = self._matrix.transposed_times(weights, backend.threads, NONZERO)
            squares = self._matrix.transposed_times(weights, backend.threads, Squares())
            self._scales, spread = np.where(squares > 0, squares / held, 1.0), held.sum() or 1.0
        self._level = self._natural = self._curvature * spread / self._order.size
        self._couple()

    def _couple(self) -> None:
        backend, weights = self.backend, self.backend.samples.weights
        self._stiffness = np.maximum(self._level * self._scales - self._ridge, 0.0)
        compliance = 1 / (self._ridge + self._stiffness)
        if np.ndim(compliance):
            reach = self._matrix.times(compliance, backend.threads, Squares())
        else:
            reach = self._matrix.line_norms * compliance
        # Loose enough for the intercept to keep up with the coefficients, without coupling the rows much more.
        loose = backend.fit_intercept * max(dot(weights, reach) * P['ic'], max(self._order.size / 20, 3) / self._curvature)
        self._samples[:, COUPLING] = np.maximum(weights * (reach + loose), TINY)
        self._model = self._model._replace(compliance=compliance if self._plain else 0.0, intercept_compliance=loose)

    def _gradient(self) -> Floats:
        """The gradient of the dual values, read back from the primal point."""
        x, lines, compliance, loose = self._model
        pull = x[:-1] / compliance if self._plain else lines[:, PULL]
        return np.append(self._stiffness * self._centre[:-1] - pull, (self._centre[-1] - x[-1]) / loose if loose else 0.0)

    def _place(self, gradient: Floats) -> None:
        """Set the primal point from the gradient and the centre."""
        x, lines, compliance, loose = self._model
        pull = self._stiffness * self._centre[:-1] - gradient[:-1]
        x[-1] = self._centre[-1] - loose * gradient[-1]
        if self._plain:
            x[:-1] = pull * compliance
        else:
            lines[:, PULL], lines[:, STIFFNESS] = pull, self._stiffness
            _settle(self.penalty, lines, x)

    def _visit(self, order: Integers, slack: float) -> tuple[Integers, float, float, float]:
        """Sweep. Return the rows kept, their typical change of score, and estimates of the visited rows' loss and gap."""
        stride = 1 << (order.size // _GAP_SAMPLE // 2).bit_length()
        state = self._matrix.lines, self.backend.loss, self.penalty, self._model, self._samples, self._offset
        n_kept, sums = 0, np.zeros(4)
        for _, piece in in_pieces(shuffle(order, self.context.rng), self.backend):
            count, *piece_sums = _sweep(*state, piece, stride - 1, slack, self._kept[n_kept:])
            n_kept, sums = n_kept + count, sums + piece_sums
        self._ascent = sums[3]
        self.passes += order.size / self._order.size
        return self._kept[:n_kept], math.sqrt(sums[0] / max(n_kept, 1)), stride * sums[1], stride * sums[2]

    def step(self) -> float:
        if self._first is None:
            self._recentre()
        self._first = None
        active, moved, mean_loss, gap = self._visit(self._order, getattr(self, "_slack", math.inf))
        budget, full_gap = P['budget'] * self._order.size, gap
        while self._settings.shrink and 0 < active.size < P['frac'] * self._order.size and budget > 0 and gap > full_gap / P['drop']:
            budget -= max(active.size, self._order.size / 20)
            active, moved, _, gap = self._visit(active, P['slack'] * moved)
        self._slack = P['slack'] * moved
        self._gap = gap
        x = self._model.x
        objective = mean_loss + penalty_of(self.penalty, x[:-1])
        self._travel = 0.0
        if self._level:
            move = x[:-1] - self._centre[:-1]
            self._travel = dot(move * self._stiffness, move) / 2
        estimate = (gap + self._travel) / objective
        self._estimates.append(estimate)
        if P['debug']: print(len(self._estimates), f"{self.passes:.1f} gap {gap:.1e} full {full_gap:.1e} travel {self._travel:.1e} level {self._level:.1e} act {active.size} age {self._age}")
        return estimate * P['opt']

    def _recentre(self) -> None:
        x, history = self._model.x, self._estimates
        if not self._level:
            natural = self._curvature * dot(self.backend.samples.weights, self._samples[:, COUPLING].copy()) if len(history) == 8 else 0
            if self._settings.accelerate and len(history) >= 8 and history[-1] > history[-5] * P['slow']:
                gradient = self._gradient()
                self._centre = self._previous = x.copy()
                self._begin_outer_loop()
                self._place(gradient)
            else:
                self._centre[-1], x[-1] = x[-1], 2 * x[-1] - self._centre[-1]
            return
        self._inner += 1
        if self._ascent > P['eta'] * self._travel and self._inner < P['cap']:
            return
        gradient, point = self._gradient(), x.copy()
        advance = point - self._previous
        uphill = dot((self._centre - point)[:-1] * self._stiffness, advance[:-1]) > 0
        self._age = 0 if uphill or not self._settings.accelerate else self._age + 1
        self._centre, self._previous = point + self._age / (self._age + 3) * advance, point
        if self._inner >= P['cap'] or (self._inner <= P['lo'] and self._ascent < P['easy']*self._travel):
            self._level = min(max(self._level * (P['up'] if self._inner >= P['cap'] else 1 / P['dn']), 1e-6 * self._natural), 1e4 * self._natural)
            self._couple()
        self._inner = 0
        self._place(gradient)

    def certificate(self) -> Certificate:
        if self._first is not None:
            return self._first
        x = self._model.x.copy()
        exact = self._plain and not self._level and not self.backend.fit_intercept
        return self.context.certify(Iterate(x, None, self._samples[:, DUAL].copy(), -self._ridge * x if exact else None))

P = dict(easy=.01, ic=.25, budget=2, frac=.7, drop=30, slack=2, opt=.1, slow=.2, eta=.03, cap=10, lo=-1, up=1, dn=1, debug=0)
