"""The primal-dual hybrid gradient method, restarted on a shrinking block of the matrix.

Near the optimum of a problem with kinks, most dual values and coefficients rest on theirs. Each restart leaves out
those that would stay there if their scores and slopes moved several times as far as they last did.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastopt.certificate import Certificate, Iterate
from fastopt.data import on_disk
from fastopt.data.rows import Squares
from fastopt.jit import Floats, frozen, kernel
from fastopt.losses.protocol import Loss, dual_step
from fastopt.penalties.protocol import Regulariser, minimiser
from fastopt.solvers.base import CALL_COST, Context, CpuRun, InnerSolver, StallWatch
from fastopt.solvers.faces import Mask
from fastopt.solvers.primal_dual import Block, step_cost
from fastopt.solvers.sdca import SDCA
from fastopt.vectors import dot

# An anchor is kept for at least so many steps, and at most this share of those that went before it.
_FIRST_STEPS, _GROWTH = 10, 0.3
# The most work in an epoch, in steps on the whole matrix.
_EPOCH = 20
# How many times its last move, plus the typical one, a score or slope must be from where it would matter.
_MARGIN = 2.5
# A block is copied only if that leaves at most this share of the work.
_WORTH_COPYING = 0.65


class _Point(NamedTuple):
    """The certificate's dual values are shrunk off their kinks to balance the intercept, and these are not."""

    x: Floats
    scores: Floats
    dual: Floats
    gradient: Floats


@kernel
def _find_restless(
    loss: Loss, penalty: Regulariser, y: Floats, z: Floats, u: Floats, score_margins: Floats, coupling: float,
    w: Floats, slopes: Floats, slope_margins: Floats, stiffness: Floats, rows: Mask, columns: Mask,
) -> None:  # fmt: skip
    """Mark the dual values and coefficients that a step would move, were their scores or slopes off by the margins."""
    for side in (-1.0, 1.0):
        for i in range(z.size):
            rows[i] |= dual_step(loss, y[i], z[i] + side * score_margins[i], u[i], coupling) != u[i]
        for j in range(w.size):
            pull = stiffness[j] * w[j] - slopes[j] + side * slope_margins[j]
            columns[j] |= minimiser(penalty, j, pull, stiffness[j]) != w[j]


@dataclass(frozen=True)
class PDHG(InnerSolver):
    """For a loss with a kink on large data, under any separable penalty. It has no step to choose."""

    name = "pdhg"

    def objection(self, loss: Loss, penalty: Regulariser) -> str | None:
        return SDCA().objection(loss, penalty)

    def start(self, context: Context, iterate: Iterate) -> "PdhgRun":
        return PdhgRun(self.name, context, iterate)


class PdhgRun(CpuRun):
    def __init__(self, name: str, context: Context, iterate: Iterate) -> None:
        super().__init__(name, context)
        backend, self._watch = self.backend, StallWatch()
        self._latest = opening = context.certify(iterate)
        u = np.zeros_like(opening.scores) if iterate.dual is None else iterate.dual
        self._at = self._anchor = _Point(opening.x, opening.scores, u, backend.gradient(u))
        self._squares = np.where(backend.spreads() > 0, backend.spreads() ** 2, 1.0)
        self._counts = backend.columns().lengths(np.arange(backend.n_features))
        self._whole_cost = step_cost(backend.n_entries, backend.n_rows, backend.n_features)
        self._balance = self._curvature = backend.typical_curvature(opening.scores)
        self._typical_moves, self._n_steps, self._next_restart = np.zeros(2), 0, _FIRST_STEPS
        self._work_on(np.ones(backend.n_rows, bool), np.ones(backend.n_features, bool))
        self._block.anchor(*self._at, math.sqrt(backend.n_rows / backend.n_features) / 2, self._balance)
        self.passes += 2

    def certificate(self) -> Certificate:
        return self._latest

    def step(self) -> float:
        backend, spent = self.backend, 0
        while spent < _EPOCH * (self._whole_cost + CALL_COST):
            n_steps = self._block.advance(min(self._next_restart - self._n_steps, _FIRST_STEPS + self._n_steps // 20))
            self._n_steps, spent = self._n_steps + n_steps, spent + n_steps * self._block.cost
            if self._is_due() or self.context.out_of_time():
                break
        x, u = self._block.reached()
        z, gradient = backend.scores(x), self._at.gradient + backend.gradient(u - self._at.dual)
        self._at, self._latest = _Point(x, z, u, gradient), self.context.certify(Iterate(x, z, u))
        self.passes += 1.5 + spent / self._whole_cost
        has_missed = not self._holds(*self._restless(np.zeros(z.size), np.zeros(backend.n_features)))
        if has_missed or self._is_due():
            self._restart(has_missed)
            self.stalled = self._watch.sees_no_progress(self._latest.objective, self._latest.error)
        return self._latest.error

    def _is_due(self) -> bool:
        return self._n_steps >= self._next_restart or self._block.has_shrunk

    def _holds(self, rows: Mask, columns: Mask) -> bool:
        parts = (rows, self._block.rows), (columns, self._block.columns)
        return all(np.count_nonzero(mask[held]) == np.count_nonzero(mask) for mask, held in parts)

    def _restless(self, score_margins: Floats, slope_margins: Floats) -> tuple[Mask, Mask]:
        backend, (x, z, u, gradient) = self.backend, map(frozen, self._at)
        rows, columns = np.zeros(backend.n_rows, bool), np.zeros(backend.n_features, bool)
        _find_restless(
            backend.loss, self.penalty, backend.samples.y, z, u, score_margins, 1 / self._curvature, x[:-1],
            gradient[:-1], slope_margins, self._curvature * self._squares, rows, columns,
        )  # fmt: skip
        return rows & (backend.samples.weights > 0), columns

    def _margins(self, moves: _Point, has_missed: bool) -> tuple[Floats, Floats]:
        """For each score and slope. A slope's grows with its column's size on the rows whose dual values moved."""
        backend, slope_moves, moved = self.backend, np.abs(moves.gradient[:-1]), (moves.dual != 0).astype(np.float64)
        sizes = np.sqrt(backend.column_sums(backend.weighted(moved), Squares())[:-1])
        sizes = np.maximum(sizes, 0.3 * math.sqrt(backend.mean(moved)) * backend.spreads())
        relative = np.where(sizes > 0, slope_moves / sizes, 0.0)
        typical = backend.mean_square(moves.scores), dot(relative, relative) / (np.count_nonzero(sizes) or 1)
        self._typical_moves = np.maximum(np.sqrt(typical), self._typical_moves * (2 if has_missed else 0.2))
        of_scores, of_slopes = self._typical_moves
        return _MARGIN * (of_scores + np.abs(moves.scores)), _MARGIN * (of_slopes * sizes + slope_moves)

    def _cost(self, rows: Mask, columns: Mask) -> int:
        n_rows, counts = int(np.count_nonzero(rows)), self._counts[columns]
        return step_cost(int(counts.sum() * (n_rows / rows.size)), n_rows, counts.size)

    def _work_on(self, rows: Mask, columns: Mask) -> None:
        backend, chosen = self.backend, np.flatnonzero(columns)
        # A column keeps the step that it would have with a fair share of its entries, even if the block has none.
        shares = np.maximum(backend.samples.weights[rows].sum(), 1 / np.maximum(self._counts[chosen], 1))
        vars(self).pop("_block", None)  # so that there is never more than one copy
        self._block = Block(backend, self.penalty, np.flatnonzero(rows), chosen, 0.3 * shares * self._squares[chosen])
        self._planned_cost = self._cost(rows, columns)
        self.passes += 4 * self._block.cost / self._whole_cost

    def _restart(self, has_missed: bool) -> None:
        matrix = self.backend.matrix
        moves = _Point._make(now - was for now, was in zip(self._at, self._anchor, strict=True))
        rows, columns = self._restless(*self._margins(moves, has_missed))
        room = on_disk.memory_limit() / 4 / matrix.entry_bytes if matrix.is_on_disk else math.inf
        most = min(room, _WORTH_COPYING * self._whole_cost)
        if not (rows.any() and columns.any() and self._cost(rows, columns) <= most):
            rows[:], columns[:] = True, True
        length = 1.2 * self._block.length  # it shortens itself if that is too bold
        if not self._holds(rows, columns) or self._cost(rows, columns) <= _WORTH_COPYING * self._planned_cost:
            length /= math.sqrt(self._block.rows.size / self._block.columns.size)
            self._work_on(rows, columns)
            length *= math.sqrt(self._block.rows.size / self._block.columns.size)
        self._rebalance(moves)
        self._block.anchor(*self._at, length, self._balance)
        self._anchor, self._next_restart = self._at, self._n_steps + max(_FIRST_STEPS, int(_GROWTH * self._n_steps))

    def _rebalance(self, moves: _Point) -> None:
        """Steps are best in proportion to the distances to go, of which the last ones are a noisy guess."""
        primal, dual = self._block.distances(moves.x, moves.dual)
        # Under an L2 penalty the point may only be following the dual values, so they are not slowed while they lag.
        lags = self.backend.gap_sums(self._at.scores, self._at.dual)[1] > 0.75 * self._latest.partial_gap
        if primal > 0 and dual > 0:
            self._balance *= min(max((dual / primal / self._balance) ** 0.35, 1.0 if lags else 0.5), 2.0)
