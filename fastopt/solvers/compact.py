"""Newton's method where the data is so small that the interpreter would take longer over a step than its arithmetic.

Kinks, in the loss or the penalty, are met by the method of multipliers. Each round minimises their envelopes in one
compiled call, and is then certified on the data. With no kinks, an epoch is one Newton step; otherwise it is a round.
"""

import math

import numpy as np

from fastopt.certificate import Certificate, Iterate
from fastopt.data.matrix import Matrix
from fastopt.jit import Floats
from fastopt.losses.envelope import Envelope
from fastopt.losses.protocol import Loss, has_constant_curvature, is_smooth, width
from fastopt.penalties.protocol import Regulariser, everywhere, is_quadratic, open_directions
from fastopt.penalties.separable import Separable
from fastopt.solvers import compact_steps as steps
from fastopt.solvers.base import Context, CpuRun, StallWatch

# The most work in a step, in multiply-adds. The other solvers take far longer over a loss with a kink.
_SMOOTH_WORK, _KINKED_WORK = 1.5e6, 2.5e7
# Kinks are crossed a few to a step, so the steps grow in number with the columns.
_FEW_FEATURES, _MAX_KINKED_FEATURES = 10, 80
# The most Newton steps in a round.
_MAX_STEPS = 100
# After so many passes, rounds, or steps where there are no kinks, another solver is likely to do better.
_MAX_PASSES, _MAX_ROUNDS, _MAX_PLAIN_STEPS = 3000, 15, 60
# The envelopes' curvatures, over the loss's typical one: at first, their growth in a round, and at most.
_LOSS_STIFFNESS, _LOSS_GROWTH = 30.0, 30.0
_PENALTY_STIFFNESS, _PENALTY_GROWTH = 300.0, 10.0
_MAX_STIFFNESS = 1e5
_DAMPING = 1e-12


def is_compact(matrix: Matrix, loss: Loss, penalty: Regulariser) -> bool:
    """Whether `CompactRun` can take the problem, and is likely to be the fastest."""
    n_rows, n_features = matrix.shape
    if width(loss) > 1 or not isinstance(penalty, Separable):
        return False
    gram, factor = n_rows * (n_features + 5) ** 2, n_features**3 / 2
    if not is_smooth(loss):
        is_small = gram + factor <= _KINKED_WORK and n_features <= _MAX_KINKED_FEATURES
    elif is_quadratic(penalty):
        is_small = gram + factor <= _SMOOTH_WORK
    else:
        work = gram / (4 if has_constant_curvature(loss) else 1) + factor
        is_small = work * max(n_features / _FEW_FEATURES, 1) <= _SMOOTH_WORK
    return is_small and everywhere(penalty.columns()[0] >= 0) and open_directions(penalty, n_features) is None


class CompactRun(CpuRun):
    def __init__(self, context: Context, iterate: Iterate) -> None:
        super().__init__("newton", context)
        backend, size = self.backend, self.backend.n_features
        self._latest = opening = context.certify(iterate)
        self._unit = backend.typical_curvature(opening.scores, is_null=not np.count_nonzero(opening.x[:size]))
        self._watch, self.passes = StallWatch(), 1.0
        self._is_smooth = is_smooth(backend.loss)
        self._is_plain = self._is_smooth and is_quadratic(self.penalty)
        self._epochs_left = _MAX_PLAIN_STEPS if self._is_plain else _MAX_ROUNDS
        self._loss_stiffness, self._penalty_stiffness = _LOSS_STIFFNESS, _PENALTY_STIFFNESS
        if not self._is_smooth:  # such a loss is flat on most rows
            self._penalty_stiffness /= 100
        self._dual = 0.0 if iterate.dual is None else iterate.dual
        self._shift: float | Floats = 0.0  # of the scores, which carries the dual values into the next round
        self._space: steps.Space | None = None  # a start that meets the tolerance needs none

    def _new_space(self) -> steps.Space:
        (columns, squares), start, size = self.backend.dense_columns(), self._latest, self.backend.n_features
        rows, table = np.zeros((steps.N_ROW_LINES, columns.shape[1])), np.zeros((steps.N_UNKNOWN_LINES, len(columns)))
        table[steps.LOWER, -1], table[steps.UPPER, -1] = -math.inf, math.inf
        table[: steps.UPPER + 1, :size].T[:] = self.penalty.table if self.penalty.table.size else self.penalty[:4]
        table[steps.POINT], table[steps.SQUARE], rows[steps.SCORE] = start.x[: len(columns)], squares, start.scores
        if not self._is_plain:
            pulls = -start.gradient[: len(columns)] - table[steps.L2] * table[steps.POINT]
            table[steps.MULTIPLIER] = np.minimum(np.maximum(pulls, -table[steps.L1]), table[steps.L1])
        scaled, curved, square = np.empty_like(columns), np.empty(columns.shape[1], np.intp), (len(columns),) * 2
        return steps.Space(columns, scaled, curved, np.zeros(square), np.empty(square), rows, table)

    def step(self) -> float:
        return self.leap(1, 0.0)[1]

    def leap(self, most: int, goal: float) -> tuple[int, float]:
        backend, unit, tol, objective = self.backend, self._unit, self.context.tol, self._latest.objective
        self._space = space = self._space or self._new_space()
        loss, most = backend.loss, min(most, _MAX_PLAIN_STEPS) if self._is_plain else _MAX_STEPS
        if not self._is_smooth:
            loss = Envelope(loss, 1 / (unit * self._loss_stiffness))
            shift = loss.softness * self._dual
            space.per_row[steps.SCORE] += shift - self._shift
            self._shift = shift
        # At a kink the gap is of the first order in the slopes, and elsewhere of the second.
        goal = unit * objective * 1e-4 * (tol if self._is_plain else tol * tol)
        curvatures = unit * self._penalty_stiffness, unit * _DAMPING
        n_steps = steps.descend(loss, backend.samples, space, *curvatures, objective, goal, most)
        if self._is_smooth and not self._is_plain and n_steps < most:
            # One round can meet the tolerance with coefficients good to three digits. Another is about one step.
            n_steps += steps.descend(loss, backend.samples, space, *curvatures, objective, goal, most - n_steps)
        x, self._dual = backend.zeros(), space.per_row[steps.DUAL].copy()
        x[: len(space.gram)] = space.per_unknown[steps.NEAREST]
        reached, latest = self.context.certify(Iterate(x, None, self._dual)), self._latest
        if n_steps < most:
            self._loss_stiffness = min(self._loss_stiffness * _LOSS_GROWTH, _MAX_STIFFNESS)
            self._penalty_stiffness = min(self._penalty_stiffness * _PENALTY_GROWTH, _MAX_STIFFNESS)
        error, self.passes = reached.error, self.passes + 3 * n_steps + 1
        if reached.objective < latest.objective or error < latest.error:
            self._latest = reached
        is_idle = self._watch.sees_no_progress(reached.objective, error)
        if n_steps == _MAX_STEPS:  # so long a round with nothing to show was spent on rounding error
            is_idle = not (reached.objective < latest.objective * (1 - 1e-9) or error < latest.error / 2)
        n_epochs = max(n_steps, 1) if self._is_plain else 1
        self._epochs_left -= n_epochs
        self.stalled = is_idle or error == math.inf or self.passes > _MAX_PASSES or self._epochs_left <= 0
        return n_epochs, error

    def certificate(self) -> Certificate:
        return self._latest
