"""Zero-sum matrix games by mirror-prox, in the entropy geometry.

Both players' strategies lie end to end in one vector z. Its field F(z) holds what each pure strategy would lose against
the other player's, in units of the payoffs' spread. An iteration steps from z along F(z) to a trial point w, and then
from z again along F(w). The step-weighted mean of the trial points has a gap of at most log(pq) / Σ steps, as long as
Σ log E_z exp(−step·F(w)) stays negative. That always holds at a step of 1, and often at far longer ones.
"""

import math
import time
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from fastopt.checks import checked_number
from fastopt.data.matrix import Matrix
from fastopt.data.rows import Rows, entry, is_dense, read_ahead, span
from fastopt.data.validation import checked_matrix
from fastopt.elementary import EPSILON, clip, log
from fastopt.jit import Floats, inline, kernel, method
from fastopt.mirror_maps.entropy import entropy_step
from fastopt.mirror_maps.multiplicative import extremes
from fastopt.options import Options
from fastopt.result import ConvergenceWarning, Status
from fastopt.threads import CALL_WORK, LANE_WORK, Threads

# Rows of the table. A point's logarithms are in the row after it.
_Z, _Z_LOGS, _TRIAL, _TRIAL_LOGS, _NEXT, _NEXT_LOGS, _FIELD, _TRIAL_FIELD, _SUM, _FIELD_SUM, _BEST = range(11)
# The tally. A player's floor is the least loss that the other can get away with, against the best strategy so far.
_FLOORS, _STEP, _STEPS, _SLACK, _RESTART_GAP, _EPOCHS = 0, 2, 3, 4, 5, 6
_LONGEST_STEP = 1e12


@dataclass(frozen=True, eq=False, repr=False)
class GameResult:
    """`row_strategy` wins at least `lower` against any reply, and `column_strategy` pays at most `upper`."""

    row_strategy: Floats
    column_strategy: Floats
    lower: float
    upper: float
    status: Status
    epochs: int

    @property
    def value(self) -> float:
        """Within gap / 2 of the game's value."""
        return (self.lower + self.upper) / 2

    @property
    def gap(self) -> float:
        """Neither player could gain more than this by changing strategy."""
        return self.upper - self.lower

    @property
    def converged(self) -> bool:
        return self.status == Status.GAP

    def __repr__(self) -> str:
        return f"<GameResult: value={self.value:.9g}, gap={self.gap:.2g}, status={self.status.value!r}>"


@inline
def _add_four_lines(lines: Any, i: int, z: Floats, reply: Floats, scale: float, own: Floats, other: Floats) -> None:
    """Dense lines share their reads and writes of the vectors, which would otherwise cost more than the matrix."""
    n = reply.size
    a = lines.values[i * n :]
    b, c, d = a[n:], a[2 * n :], a[3 * n :]
    weights = scale * z[i], scale * z[i + 1], scale * z[i + 2], scale * z[i + 3]
    sum_a = sum_b = sum_c = sum_d = 0.0
    for j in range(n):
        sum_a, sum_b = sum_a + a[j] * reply[j], sum_b + b[j] * reply[j]
        sum_c, sum_d = sum_c + c[j] * reply[j], sum_d + d[j] * reply[j]
        other[j] += weights[0] * a[j] + weights[1] * b[j] + weights[2] * c[j] + weights[3] * d[j]
    for k, total in enumerate((sum_a, sum_b, sum_c, sum_d)):
        own[i + k] = -scale * total


@kernel
def _add_field(
    lines: Rows, start: int, stop: int, z: Floats, split: int, scale: float, own: Floats, other: Floats
) -> None:
    """Both products in one pass over the matrix."""
    reply = z[split:]
    rest = stop - (stop - start) % 4 if is_dense(lines) else start
    for i in range(start, rest, 4):
        _add_four_lines(lines, i, z, reply, scale, own, other)
    for i in range(rest, stop):
        read_ahead(lines, i)
        first, last = span(lines, i)
        total, weight = 0.0, scale * z[i]
        for position in range(first, last):
            j, payoff = entry(lines, position, first)
            total += payoff * reply[j]
            other[j] += weight * payoff
        own[i] = -scale * total


class _Game(NamedTuple):
    """The player who picks a line comes first in z, and wins `scale` times the payoff."""

    lines: Rows
    split: int
    scale: float


class _ThreadedGame(NamedTuple):
    """Stands in for `_Game` when Python runs the loop."""

    matrix: Matrix
    split: int
    scale: float
    threads: Threads

    def field(self, z: Floats, out: Floats) -> None:
        def add(start: int, stop: int, total: Floats) -> None:
            _add_field(self.matrix.lines, start, stop, z, self.split, self.scale, out, total)

        out[:] = 0.0
        self.matrix.accumulate(add, out[self.split :], self.threads, width=2)


@method
def field(game: Any, z: Floats, out: Floats) -> None:
    for i in range(out.size):
        out[i] = 0.0
    _add_field(game.lines, 0, game.split, z, game.split, game.scale, out, out[game.split :])


@inline
def _copy(table: Floats, to: int, source: int) -> None:
    for i in range(table.shape[1]):
        table[to, i] = table[source, i]


@kernel
def _step(table: Floats, split: int, to: int, along: int, eta: float) -> float:
    """Step from z. Returns log E_z exp(−eta·field), summed over the players."""
    _copy(table, to + 1, _Z_LOGS)
    first = entropy_step(table[to, :split], table[to + 1, :split], table[along, :split], eta)
    return first + entropy_step(table[to, split:], table[to + 1, split:], table[along, split:], eta)


@inline
def _keep_best(table: Floats, tally: Floats, split: int, point: int, its_field: int, share: float) -> float:
    """Keep either player's part of a point if it guarantees more than any before. Returns the point's gap."""
    gap, size = 0.0, table.shape[1]
    for player, (start, stop) in enumerate(((0, split), (split, size))):
        replies = table[its_field, :split] if player else table[its_field, split:]
        floor = share * extremes(replies)[0]
        gap -= floor
        if floor > tally[_FLOORS + player]:
            tally[_FLOORS + player] = floor
            for i in range(start, stop):
                table[_BEST, i] = share * table[point, i]
    return gap


@kernel
def _accepts(table: Floats, tally: Floats, split: int, noise: float) -> bool:
    """Whether the step to the trial point keeps the guarantee. Either way, choose the next step to try."""
    eta = tally[_STEP]
    excess = _step(table, split, _NEXT, _TRIAL_FIELD, eta) - noise * eta
    moved = corrected = 0.0
    for i in range(table.shape[1]):
        moved += (table[_TRIAL, i] - table[_Z, i]) * (table[_TRIAL_LOGS, i] - table[_Z_LOGS, i])
        corrected += (table[_NEXT, i] - table[_TRIAL, i]) * (table[_NEXT_LOGS, i] - table[_TRIAL_LOGS, i])
    accepted = excess <= tally[_SLACK] or eta <= 1
    # corrected / moved is about the square of the step times the field's Lipschitz constant here.
    change = math.sqrt(0.7 * moved / corrected) if corrected > 0 and moved > 0 else math.inf
    tally[_STEP] = clip(eta * min(change, 1.2 if accepted else 0.5), 1.0, _LONGEST_STEP)
    tally[_SLACK] -= excess if accepted else 0.0
    return accepted


@kernel
def _advance(table: Floats, tally: Floats, split: int, eta: float, restarts: bool) -> None:
    """Move z on. Each time the gap has fallen tenfold, start afresh from the better of z and the mean."""
    tally[_STEPS] += eta
    tally[_EPOCHS] += 1
    for i in range(table.shape[1]):
        table[_SUM, i] += eta * table[_TRIAL, i]
        table[_FIELD_SUM, i] += eta * table[_TRIAL_FIELD, i]
    _copy(table, _Z, _NEXT)
    _copy(table, _Z_LOGS, _NEXT_LOGS)
    share = 1 / tally[_STEPS]
    mean_gap = _keep_best(table, tally, split, _SUM, _FIELD_SUM, share)
    last_gap = _keep_best(table, tally, split, _TRIAL, _TRIAL_FIELD, 1.0)
    if restarts and min(mean_gap, last_gap) < tally[_RESTART_GAP] / 10:
        tally[_RESTART_GAP], tally[_STEPS], tally[_SLACK] = min(mean_gap, last_gap), 0.0, 0.0
        for i in range(table.shape[1]):
            if mean_gap < last_gap:
                table[_Z, i] = max(share * table[_SUM, i], 1e-100)
                table[_Z_LOGS, i] = log(table[_Z, i])
            table[_SUM, i] = table[_FIELD_SUM, i] = 0.0


@kernel
def _iterate(game: Any, table: Floats, tally: Floats, count: int, target: float, adapts: bool, noise: float) -> None:
    """Every loop over entries is in another kernel, so Python can run this one around threaded products."""
    for _ in range(count):
        field(game, table[_Z], table[_FIELD])
        accepted = False
        while not accepted:
            eta = tally[_STEP]
            _step(table, game.split, _TRIAL, _FIELD, eta)
            field(game, table[_TRIAL], table[_TRIAL_FIELD])
            accepted = _accepts(table, tally, game.split, noise) or not adapts
        if not adapts:
            tally[_STEP] = eta
        _advance(table, tally, game.split, eta, adapts)
        if -(tally[_FLOORS] + tally[_FLOORS + 1]) <= target:
            return


def solve_game(
    payoffs: Any,
    tol: float = 1e-4,
    *,
    max_gap: float | None = None,
    eta: float | None = None,
    max_epochs: int = 100_000,
    max_seconds: float | None = None,
    n_threads: int | None = None,
) -> GameResult:
    """Find max over x of min over y of x·payoffs·y, where x and y are probability vectors.

    Args:
        payoffs: A dense or sparse matrix of what the column player pays the row player.
        tol: Stop once the gap is within this share of the largest payoff less the smallest.
        max_gap: A gap to stop at in the payoffs' own units, in place of `tol`.
        eta: A fixed step with no restarts, as in the textbook method. By default the step adapts.
        max_epochs: Iterations, each about two passes over the matrix.
    """
    began = time.perf_counter()
    options = Options(tol, max_epochs=max_epochs, max_seconds=max_seconds, n_threads=n_threads)
    threads = Threads.of(options.n_threads)
    matrix = checked_matrix(payoffs, threads, "payoffs")
    if not matrix.shape[0]:
        raise ValueError(f"payoffs must have at least one row, but its shape is {matrix.shape}")
    least, most = _range(matrix)
    spread, size, split = max(most - least, 1e-300, EPSILON * abs(most)), sum(matrix.shape), matrix.line_norms.size
    rounding = (size + 4) * EPSILON * max(most, -least)
    target = max(options.tol * spread if max_gap is None else checked_number(max_gap, "max_gap"), 4 * rounding)
    threaded = _ThreadedGame(matrix, split, (-1 if matrix.by_columns else 1) / spread, threads)
    is_large = matrix.n_entries > 4 * LANE_WORK
    game = threaded if is_large else _Game(matrix.lines, split, threaded.scale)
    iterate = cast(Any, _iterate).py_func if is_large else _iterate

    table, tally = np.zeros((_BEST + 1, size)), np.zeros(_EPOCHS + 1)
    table[_Z] = table[_BEST] = np.repeat([1 / split, 1 / (size - split)], [split, size - split])
    table[_Z_LOGS], tally[_RESTART_GAP] = np.log(table[_Z]), 1.0
    tally[_STEP] = 1.0 if eta is None else min(checked_number(eta, "eta", strict=True) * spread, _LONGEST_STEP)
    inner_target, noise = (target - 2 * rounding) / spread, 16 * EPSILON * (1 + max(most, -least) / spread)
    status, batch = Status.RUNNING, 1 + CALL_WORK // (matrix.n_entries + 50 * size)
    _certify(threaded, table, tally)
    while status == Status.RUNNING:
        if -tally[:_STEP].sum() <= inner_target and _certify(threaded, table, tally) <= inner_target:
            status = Status.GAP
        elif tally[_EPOCHS] >= max_epochs:
            status = Status.MAX_EPOCHS
        elif max_seconds is not None and time.perf_counter() - began >= max_seconds:
            status = Status.MAX_SECONDS
        else:
            iterate(game, table, tally, min(batch, int(max_epochs - tally[_EPOCHS])), inner_target, eta is None, noise)
    if status != Status.GAP:
        _certify(threaded, table, tally)
    order = -1 if matrix.by_columns else 1
    x, y = (table[_BEST, :split].copy(), table[_BEST, split:].copy())[::order]
    won, paid = (spread * tally[:_STEP])[::order].tolist()
    result = GameResult(x, y, won - rounding, rounding - paid, status, int(tally[_EPOCHS]))
    if not result.converged:
        cause = f"{status.value} ran out at a gap of {result.gap:.3g}, short of {target:.3g}"
        warnings.warn(f"solve_game: {cause}; raise it, or loosen the tolerance", ConvergenceWarning, stacklevel=2)
    return result


def _range(matrix: Matrix) -> tuple[float, float]:
    values = cast(Any, matrix.lines).values
    ends = [values.min(), values.max()] if values.size else []
    ends += [0.0] * (values.size < math.prod(matrix.shape))
    return float(min(ends)), float(max(ends))


def _certify(game: _ThreadedGame, table: Floats, tally: Floats) -> float:
    """Find the best strategies' floors afresh, free of the running sums' rounding error. Returns the gap."""
    for strategy in (table[_BEST, : game.split], table[_BEST, game.split :]):
        strategy /= strategy.sum()
    field(game, table[_BEST], table[_FIELD])
    tally[:_STEP] = table[_FIELD, game.split :].min(), table[_FIELD, : game.split].min()
    return -tally[:_STEP].sum()
