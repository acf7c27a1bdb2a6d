"""Hedge: a weight on each expert, in proportion to prior·exp(−eta·its total loss).

An expert's log is its total loss, negated and shifted. The rate multiplies it only on the way to a weight, so it can
change, and one array serves both the weights and the regret.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastopt.checks import checked_count, checked_number
from fastopt.data.rows import CsrRows, is_dense, row_add, span
from fastopt.jit import Floats, inline, kernel
from fastopt.mirror_maps.entropy import checked_distribution
from fastopt.mirror_maps.multiplicative import SHARPEST, Experts, exponentiate, recentre, reweigh
from fastopt.online import crew, tree
from fastopt.online.learner import NO_POINTS, Learner, Trace, fixed_rate
from fastopt.online.rounds import Rounds, many_rounds, one_round
from fastopt.online.tree import LOGS, PLAYED, PRIOR, WEIGHTS
from fastopt.theory.mirror import mirror_descent_step
from fastopt.threads import CALL_WORK, MAX_THREADS, Threads

# The tally. Losses are counted in multiples of 1/unit. An expert's total is offset − its log, and the learner's is
# offset + excess. With a tuning constant above 0, the rate is AdaHedge's: that constant over the mixability gap.
_TALLY = ("rounds", "unit", "rate", "tuning", "gap", "offset", "excess", "total")
_ROUNDS, _UNIT, _RATE, _TUNING, _GAP, _OFFSET, _EXCESS, _TOTAL, _IN_TREE = range(len(_TALLY) + 1)
# From the first loss above this, a smaller unit keeps every sum finite.
_LARGE_LOSS, _SMALL_UNIT = 1e280, 2.0**-100
_SMALLEST_PRIOR = 1e-300
# A round is gentle if no weight can change by more than the exponential of this.
_GENTLE = 8.0
# A nonzero's path through the tree costs as much as this many experts of a plain round.
_PATH_COST = 200


@inline
def _play_round(experts: Any, tally: Floats, losses: NDArray[Any], largest: float) -> float:
    rate, before, unit = float(tally[_RATE]), float(tally[_TOTAL]), float(tally[_UNIT])
    total, shift, excess = reweigh(experts, rate, losses, None, 1 / before, rate * (unit * largest) < _GENTLE)
    gap = excess + math.log(total / before) / rate if tally[_TUNING] > 0 else 0.0
    if gap > 0:
        tally[_GAP] += gap
        tally[_RATE] = min(float(tally[_TUNING]) / float(tally[_GAP]), SHARPEST)
        if tally[_RATE] != rate:
            total = exponentiate(experts, tally[_RATE], 0.0)
    tally[_TOTAL] = total
    tally[_OFFSET] -= shift
    tally[_EXCESS] += excess
    tally[_ROUNDS] += 1
    return (excess - shift) / unit


@kernel
def _play(
    experts: Any,
    tally: Floats,
    rows: Any,
    first: int,
    last: int,
    largest: float,
    scratch: Floats,
    losses: Floats,
    points: Floats,
) -> None:
    for t in range(first, last):
        for i in range(points.shape[1]):
            points[t, i] = experts.weights[i] / tally[_TOTAL]
        if is_dense(rows) and tally[_UNIT] == 1:
            start, stop = span(rows, t)
            losses[t] = _play_round(experts, tally, rows.values[start:stop], largest)
        else:
            for i in range(scratch.size):
                scratch[i] = 0.0
            row_add(rows, t, tally[_UNIT], scratch)
            losses[t] = _play_round(experts, tally, scratch, largest)


@kernel
def _play_in_tree(
    table: Floats, slot: int, tally: Floats, rows: CsrRows, first: int, last: int, losses: Floats
) -> None:
    for t in range(first, last):
        loss = tree.play_round(table, slot, tally[_RATE], rows, t, tally[_UNIT])
        tally[_EXCESS] += loss
        losses[t] = loss / tally[_UNIT]
    tally[_ROUNDS] += last - first


@kernel
def _enter_tree(table: Floats, slot: int, tally: Floats) -> None:
    tree.build(table, slot, tally[_RATE])
    tally[_IN_TREE] = 1


@kernel
def _leave_tree(table: Floats, slot: int, tally: Floats) -> None:
    tree.flush(table, slot)
    tally[_TOTAL], shift = recentre(
        Experts(table[LOGS, slot:], table[WEIGHTS, slot:], table[PRIOR, slot:], None), tally[_RATE]
    )
    tally[_OFFSET] -= shift
    tally[_EXCESS] += shift
    tally[_IN_TREE] = 0


class Hedge(Learner):
    """Prediction with expert advice, by multiplicative weights. Losses may be any finite numbers.

    The rate is `eta`; or the best one for `horizon` rounds of losses in [−loss_bound, loss_bound]; or by default
    AdaHedge's, which tunes itself. An expert whose `prior` is 0 is left out, of the regret too.
    """

    __module__ = "fastopt.online"  # the name that pickles keep

    def __init__(
        self,
        n_experts: int,
        eta: float | None = None,
        *,
        horizon: int | None = None,
        loss_bound: float = 1.0,
        prior: ArrayLike | None = None,
        n_threads: int | None = None,
    ) -> None:
        n_experts = checked_count(n_experts, "n_experts", 1)
        loss_bound = checked_number(loss_bound, "loss_bound", strict=True)
        n_threads = None if n_threads is None else checked_count(n_threads, "n_threads", 1, MAX_THREADS)
        self._allocate(n_experts, None if prior is None else checked_distribution(prior, "prior", n_experts), n_threads)
        priors = self._experts.weights[self._experts.weights > 0]
        radius = math.sqrt(math.log(max(priors.sum() / priors.min(), 2)))
        rate = fixed_rate(eta, horizon, mirror_descent_step(radius, loss_bound, 1))
        self._tally[_UNIT], self._tally[_RATE] = 1.0, min(rate or SHARPEST, SHARPEST)
        self._tally[_TUNING] = 0.0 if rate else math.log(max(priors.size, 2))
        self._tally[_TOTAL] = self._experts.weights.sum()

    def _allocate(self, n_experts: int, prior: Floats | None, n_threads: int | None) -> None:
        self.n_experts, self._given_prior, self._n_threads = n_experts, prior, n_threads
        self._table, first = tree.new_table(n_experts)
        self._slots = slice(first, first + n_experts)
        logs, weights, priors, played = self._table[:, self._slots]
        logs[:] = 0.0 if prior is None else np.where(prior > 0, 0.0, -math.inf)
        priors[:] = 1.0 if prior is None else np.maximum(prior, _SMALLEST_PRIOR)
        weights[:] = np.where(logs == 0, priors, 0.0)
        self._experts = Experts(logs, weights, None if prior is None else priors, played)
        self._threads = Threads.of(n_threads)
        self._has_crew = crew.n_parts(self._threads, n_experts) > 1
        self._tally, self._scratch, self._last_loss = np.zeros(_IN_TREE + 1), np.empty(n_experts), np.empty(1)

    def update(self, losses: Any, *, indices: ArrayLike | None = None) -> float:
        """Play one round, and return the learner's loss: the mean of the losses under its weights.

        `losses` is a vector or a sparse row; or with `indices`, the losses of those experts, the others' being 0.
        """
        self._advance(one_round(losses, indices, self.n_experts, "losses"), self._last_loss, NO_POINTS)
        return self._last_loss.item()

    def run(self, losses: Any, *, keep_weights: bool = False) -> Trace:
        """Play a round for each row of a dense or sparse matrix."""
        rounds = many_rounds(losses, self.n_experts, "losses")
        trace = Trace.empty(rounds.length, self.n_experts, keep_weights)
        self._advance(rounds, trace.losses, NO_POINTS if trace.weights is None else trace.weights)
        return trace

    def _advance(self, rounds: Rounds, losses: Floats, points: Floats) -> None:
        rows, tally = rounds.rows, self._tally
        if rounds.largest > _LARGE_LOSS and tally[_UNIT] == 1:
            self._use_tree(False)
            self._experts.logs[:] *= _SMALL_UNIT
            tally[[_UNIT, _GAP, _OFFSET, _EXCESS]] *= _SMALL_UNIT
            tally[_RATE] = min(float(tally[_RATE]) / _SMALL_UNIT, SHARPEST)
        sparse = rows.values.size * _PATH_COST < rounds.length * self.n_experts
        self._use_tree(in_tree := sparse and not tally[_TUNING] and not points.size)
        if in_tree:
            for first, last in rounds.pieces(1, 4 * _PATH_COST):
                _play_in_tree(self._table, self._slots.start, tally, rows, first, last, losses)
        elif self._has_crew and rounds.length * self.n_experts > CALL_WORK // 4 and not points.size:
            self._play_on_threads(rounds, losses)
        else:
            for first, last in rounds.pieces(2 * self.n_experts + 100, 1):
                _play(self._experts, tally, rows, first, last, rounds.largest, self._scratch, losses, points)

    def _play_on_threads(self, rounds: Rounds, losses: Floats) -> None:
        def play(rank: int, member: crew.Member, first: int, last: int) -> None:
            # Rank 0 cannot change the tally before every member has posted a sum, and so has its copy.
            own = (self._tally.copy(), np.empty(self.n_experts)) if rank else (self._tally, self._scratch)
            _play(member, own[0], rounds.rows, first, last, rounds.largest, own[1], losses, NO_POINTS)

        crew.share_out(play, self._experts, rounds.pieces(self.n_experts, 1), self._threads)

    def _use_tree(self, wanted: bool) -> None:
        if wanted != self._tally.item(_IN_TREE):
            (_enter_tree if wanted else _leave_tree)(self._table, self._slots.start, self._tally)

    def _flat(self) -> tuple[Floats, Floats]:
        """The experts' part of the table and the tally, as a plain round would leave them. Looking changes nothing."""
        table, tally = self._table, self._tally
        if self._tally[_IN_TREE]:
            _leave_tree(table := table.copy(), self._slots.start, tally := tally.copy())
        return table[:, self._slots], tally

    @property
    def weights(self) -> Floats:
        experts, tally = self._flat()
        return experts[WEIGHTS] / tally[_TOTAL]

    @property
    def log_weights(self) -> Floats:
        """The logarithms of the weights, which are right even where those underflow."""
        experts, tally = self._flat()
        with np.errstate(over="ignore"):
            return tally[_RATE] * experts[LOGS] + np.log(experts[PRIOR]) - math.log(tally[_TOTAL])

    @property
    def average(self) -> Floats:
        played = self._flat()[0][PLAYED]
        return played / played.sum() if self.rounds else self.weights

    @property
    def rounds(self) -> int:
        return int(self._tally[_ROUNDS])

    @property
    def eta(self) -> float:
        """The rate behind the present weights. AdaHedge's is infinite until the experts first disagree."""
        tally = self._tally
        return math.inf if tally[_TUNING] and not tally[_GAP] else float(tally[_RATE] * tally[_UNIT])

    @property
    def loss(self) -> float:
        return float(self._tally[_OFFSET] + self._tally[_EXCESS]) / float(self._tally[_UNIT])

    @property
    def expert_losses(self) -> Floats:
        """Each expert's total loss."""
        with np.errstate(over="ignore"):
            return (self._tally[_OFFSET] - self._experts.logs) / self._tally[_UNIT]

    @property
    def regret(self) -> float:
        top = self._table[LOGS, tree.ROOT] if self._tally[_IN_TREE] else self._experts.logs.max()
        return float(self._tally[_EXCESS] + top) / float(self._tally[_UNIT])

    def _saved(self) -> dict[str, Any]:
        experts, tally = self._flat()
        arrays = {"logs": experts[LOGS], "weights": experts[WEIGHTS], "played": experts[PLAYED]}
        return {
            "prior": self._given_prior,
            "n_threads": self._n_threads,
            **arrays,
            **dict(zip(_TALLY, tally.tolist(), strict=False)),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self._allocate(state["logs"].size, state["prior"], state["n_threads"])
        self._table[[LOGS, WEIGHTS, PLAYED], self._slots] = state["logs"], state["weights"], state["played"]
        self._tally[:_IN_TREE] = [state[name] for name in _TALLY]
