"""The epoch that SAGA, SAG and SVRG share.

Each keeps a table of past derivatives and their mean gradient, and steps along a row's change of gradient plus that
mean. A step touches only its row's features. To make up for the steps that pass it by, a feature takes the mean and the
penalty with its step divided by the chance that a row holds it. On dense rows that is the textbook method.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastopt.certificate import Certificate, Iterate
from fastopt.checks import checked_number
from fastopt.data.rows import STORED, Rows, entry, look_ahead, prefetch_columns, soon, span
from fastopt.jit import Floats, Integers, aligned_table, formula, inline, kernel, signed, unsigned
from fastopt.losses.protocol import Loss, is_smooth, row_derivative, width
from fastopt.objectives import FiniteSum, Objective
from fastopt.penalties.protocol import Regulariser, is_separable, minimiser, resting_point, simplest
from fastopt.solvers.base import BaseRun, Context, CpuRun, FunctionContext, Run, Solver
from fastopt.solvers.finite_sums import FiniteSumRun
from fastopt.solvers.sampling import RANDOM_SAMPLINGS, checked_sampling, in_pieces
from fastopt.solvers.stepping import Stepping

# The columns of a coefficient's line. STIFFNESS is one over its step for the mean and the penalty.
VALUE, MEAN, STIFFNESS = range(3)
# The columns of a row's line. GAIN multiplies its change of gradient, and its past derivatives start at TABLE.
TARGET, WEIGHT, GAIN, TABLE = range(4)


class Rule(NamedTuple):
    """What tells the three methods apart in the kernel."""

    step: float
    intercept_scale: float  # of the step
    refreshes_table: bool = False
    biased: bool = False  # SAG: step along the refreshed mean alone


@inline
def _scores(rows: Rows, i: int, offset: Floats, lines: Floats, n_scores: int, z: Floats) -> None:
    for k in range(n_scores):
        z[k] = lines[len(lines) - n_scores + k, VALUE] + (offset[unsigned(i * n_scores + k)] if offset.size else 0.0)
    start, stop = span(rows, i)
    if n_scores == 1:
        total = 0.0
        for position in range(start, stop):
            j, x = entry(rows, position, start)
            total += x * lines[j, VALUE]
        z[0] += total
        return
    for position in range(start, stop):
        j, x = entry(rows, position, start)
        for k in range(n_scores):
            z[k] += x * lines[unsigned(signed(j) * n_scores + k), VALUE]


@formula
def _stepped(penalty: Regulariser, c: int, kicked: float, mean: float, stiffness: float) -> float:
    return minimiser(penalty, c, stiffness * kicked - mean, stiffness)


@kernel
def _epoch(
    rows: Rows, loss: Loss, penalty: Regulariser, rule: Rule, samples: Floats, offset: Floats, lines: Floats,
    travel: Floats | None, order: Integers, done: int, z: Floats, change: Floats,
) -> float:  # fmt: skip
    """Step through `order`, and return the weighted sum of the squared changes of derivative.

    `travel` sums each coefficient's moves times the number of steps before them, from which the mean iterate follows.
    """
    n_scores = width(loss)
    intercepts = lines.shape[0] - n_scores
    changes = 0.0
    for t in range(order.size):
        look_ahead(rows, samples, order, t)
        prefetch_columns(rows, soon(order, t), lines, n_scores * lines.shape[1])
        i = order[t]
        row, elapsed = unsigned(i), float(done + t)
        _scores(rows, i, offset, lines, n_scores, z)
        row_derivative(loss, samples[row, TARGET], z, 0, change)
        for k in range(n_scores):
            fresh = change[k]
            change[k] -= samples[row, TABLE + k]
            changes += samples[row, GAIN] * change[k] * change[k]
            if rule.refreshes_table:
                samples[row, TABLE + k] = fresh
        weight = samples[row, WEIGHT] if rule.refreshes_table else 0.0
        kick, drag = (0.0, weight) if rule.biased else (rule.step * samples[row, GAIN], 0.0)
        first_change = change[0]  # held in a register when it is the only one

        start, stop = span(rows, i)
        for position in range(start, stop):
            j, x = entry(rows, position, start)
            for k in range(n_scores):
                c = unsigned(signed(j) * n_scores + k)
                delta = x * (first_change if n_scores == 1 else change[k])
                old, mean, stiffness = lines[c, VALUE], lines[c, MEAN], lines[c, STIFFNESS]
                new = _stepped(penalty, c, old - kick * delta, mean + drag * delta, stiffness)
                lines[c, VALUE], lines[c, MEAN] = new, mean + weight * delta
                if travel is not None:
                    travel[c] += elapsed * (new - old)
        for k in range(n_scores):
            c = unsigned(intercepts + k)
            move = -rule.intercept_scale * (kick * change[k] + rule.step * (lines[c, MEAN] + drag * change[k]))
            lines[c, VALUE] += move
            lines[c, MEAN] += weight * change[k]
            if travel is not None:
                travel[c] += elapsed * move
    return changes


@kernel
def _batches(
    rows: Rows, loss: Loss, penalty: Regulariser, rule: Rule, samples: Floats, offset: Floats, lines: Floats,
    travel: Floats | None, order: Integers, done: int, z: Floats, change: Floats, pending: Floats, size: int,
) -> float:  # fmt: skip
    """`_epoch` for SVRG in mini-batches. `pending` gathers each coefficient's kick, and how many rows hold it."""
    n_scores = width(loss)
    intercepts = lines.shape[0] - n_scores
    changes = 0.0
    for first in range(0, order.size, size):
        elapsed = float(done + first // size)
        for t in range(first, first + size):
            look_ahead(rows, samples, order, t)
            row = unsigned(order[t])
            _scores(rows, order[t], offset, lines, n_scores, z)
            row_derivative(loss, samples[row, TARGET], z, 0, change)
            start, stop = span(rows, order[t])
            for k in range(n_scores):
                difference = change[k] - samples[row, TABLE + k]
                changes += samples[row, GAIN] * difference * difference
                kick = rule.step * samples[row, GAIN] * difference / size
                pending[intercepts + k, 0] += kick
                for position in range(start, stop):
                    j, x = entry(rows, position, start)
                    pending[unsigned(signed(j) * n_scores + k), 0] += kick * x
                    pending[unsigned(signed(j) * n_scores + k), 1] += 1
        for t in range(first, first + size):
            start, stop = span(rows, order[t])
            for position in range(start, stop):
                for k in range(n_scores):
                    c = unsigned(signed(entry(rows, position, start)[0]) * n_scores + k)
                    if pending[c, 1] > 0:
                        old, stiffness = lines[c, VALUE], lines[c, STIFFNESS] * size / pending[c, 1]
                        lines[c, VALUE] = _stepped(penalty, c, old - pending[c, 0], lines[c, MEAN], stiffness)
                        pending[c, 0] = pending[c, 1] = 0.0
                        if travel is not None:
                            travel[c] += elapsed * (lines[c, VALUE] - old)
        for last in range(intercepts, intercepts + n_scores):
            move = -rule.intercept_scale * (pending[last, 0] + rule.step * lines[last, MEAN])
            lines[last, VALUE], pending[last, 0] = lines[last, VALUE] + move, 0.0
            if travel is not None:
                travel[last] += elapsed * move
    return changes


@dataclass(frozen=True)
class VarianceReduced(Solver):
    step: float | None = None
    sampling: Any = "auto"

    relative_step: ClassVar[float] = 1 / 3  # the default step times the largest smoothness of a reweighted term
    keeps_table: ClassVar[bool] = True
    biased: ClassVar[bool] = False
    usual_sampling: ClassVar[str] = "shuffled"

    def __post_init__(self) -> None:
        self.__dict__["sampling"] = checked_sampling(self.sampling, RANDOM_SAMPLINGS)
        if self.step is not None:
            checked_number(self.step, "step", strict=True)

    def objection(self, loss: Loss, penalty: Regulariser) -> str | None:
        if not is_smooth(loss):
            return "a smooth loss"
        return None if is_separable(penalty) else "a penalty that is a sum over coefficients"

    def objection_to(self, target: Objective) -> str | None:
        return None if isinstance(target, FiniteSum) and target.smooth else "a FiniteSum of smooth terms"

    def epoch_plan(self, n_terms: int, rng: np.random.Generator) -> tuple[int, int, bool]:
        """The next epoch's number of steps and batch size, and whether it ends at its mean point."""
        return n_terms, 1, False

    def start(self, context: Context, iterate: Iterate) -> Run:
        return VarianceReducedRun(self, context, iterate)

    def start_on(self, context: FunctionContext, x: Floats) -> BaseRun:
        return FiniteSumRun(self, context, x)


class VarianceReducedRun(CpuRun):
    """By default an epoch is one step for each row, and refreshes the table as it goes."""

    def __init__(self, settings: VarianceReduced, context: Context, iterate: Iterate, batch_size: int = 1) -> None:
        super().__init__(settings.name, context)
        backend, matrix = self.backend, self.backend.matrix.by_rows
        self.known = iterate  # for as long as the point has not moved
        self._rows, self._offset = matrix.lines, np.empty(0) if backend.offset is None else backend.offset
        self._stepping = stepping = Stepping(settings, context, iterate, batch_size)
        self.sampler, chances, step = stepping.sampler, stepping.sampler.probabilities, stepping.step
        self.counted = self.sampler.rows
        self._rule = Rule(step, stepping.intercept_scale, settings.keeps_table, settings.biased)

        self.samples = aligned_table(backend.n_rows, TABLE + backend.width)
        self.samples[:, TARGET], self.samples[:, WEIGHT] = backend.samples
        self.samples[:, GAIN] = self.sampler.gains
        held = np.repeat(matrix.transposed_times(chances, backend.threads, STORED), backend.width)
        self.lines = aligned_table(iterate.x.size, 3)
        self.lines[:, VALUE] = iterate.x
        coefficients = self.lines[: backend.n_coefficients]
        coefficients[:, STIFFNESS] = held / step
        # No step will reach a column that no row holds, so it starts at its optimum.
        self._resting = np.flatnonzero(held == 0), resting_point(self.penalty, held.size)[held == 0]

    def take_snapshot(self) -> None:
        """Fill the table with the derivatives at the current point."""
        backend, x = self.backend, self.lines[:, VALUE].copy()
        z, u, gradient = backend.sweep(x)
        self.known = Iterate(x, z, u, gradient)
        self.samples[:, TABLE:], self.lines[:, MEAN] = u.reshape(backend.n_rows, -1), gradient
        self.passes += 1

    def sweep(self, n_steps: int, travel: Floats | None = None, batch_size: int = 1) -> float:
        """Take so many steps, and return the mean squared change of derivative."""
        backend, changes = self.backend, 0.0
        self.lines[self._resting[0], VALUE] = self._resting[1]
        state = self._rows, backend.loss, simplest(self.penalty), self._rule, self.samples, self._offset, self.lines
        scratch = np.empty(backend.width), np.empty(backend.width)
        pending = np.zeros((len(self.lines) * (batch_size > 1), 2))
        for done, piece in in_pieces(self.sampler.draw(n_steps * batch_size), backend, batch_size):
            if batch_size == 1:
                changes += _epoch(*state, travel, piece, done, *scratch)
            else:
                changes += _batches(*state, travel, piece, done, *scratch, pending, batch_size)
        self.passes += n_steps * batch_size / self.counted.size
        return changes / max(n_steps * batch_size, 1)

    def advance(self) -> float:
        changes = self.sweep(self.counted.size)
        self.known = Iterate(self.lines[:, VALUE].copy())
        return changes

    def step(self) -> float:
        before = self.known.x
        changes = self.advance()
        self.passes += self._stepping.backs_off
        if self._stepping.has_overshot(self.known.x):
            self._rule = self._rule._replace(step=self._rule.step / 2)
            self.lines[:, VALUE], self.lines[:, STIFFNESS] = before, 2 * self.lines[:, STIFFNESS]
            self.take_snapshot()
            return 1.0
        return self._stepping.error_from(changes)

    def certificate(self) -> Certificate:
        return self.context.certify(self.known)
