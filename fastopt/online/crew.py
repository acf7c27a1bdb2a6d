"""Threads that share every pass over many experts, inside one kernel call.

Waking a thread for each pass would cost a third of the pass, so each member plays all the rounds on its own parts of
the experts, and they swap their sums by spinning. The result depends on the parts alone.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from fastopt.jit import Floats, Integers, from_bits, inline, load_shared
from fastopt.mirror_maps.multiplicative import Experts, Losses, lower_logs, sweep, top_log
from fastopt.teams import MAX_PARTS, collect, post
from fastopt.threads import Threads

_PART_SIZE = 1 << 14
_SWAPS_A_ROUND = 8
# A member that runs out of spins this often in a round, on average, is waiting for a thread that has no core.
_PATIENCE = 20
_PIECES_ALONE = 30
_SWAPS, _STALLS = range(2)


class Member(NamedTuple):
    """Stands in for `Experts`. It works on the parts from `first` to `last`, which end at the `cuts`."""

    logs: Floats
    weights: Floats
    prior: Floats | None
    played: Floats
    cuts: Integers
    first: int
    last: int
    mail: Integers
    counts: Integers

    def top_log(self, losses: Losses, step: float | None) -> float:
        swap, top = self.counts[_SWAPS], -math.inf
        for part in range(self.first, self.last):
            post(self.mail, part, swap, _top_of(self, part, losses, step))
        _next_sum(self)
        for part in range(len(self.mail)):
            top = max(top, from_bits(load_shared(self.mail, part * self.mail.shape[1] + swap)))
        return top

    def sweep(self, sharpness: float, shift: float, losses: Losses, step: float | None, share: float) -> Any:
        for part in range(self.first, self.last):
            total, excess = _sweep_of(self, part, self.prior, sharpness, shift, losses, step, share)
            post(self.mail, part, self.counts[_SWAPS], total)
            post(self.mail, part, self.counts[_SWAPS] + 1, excess)
        return _next_sum(self), _next_sum(self)

    def lower_logs(self, shift: float) -> None:
        lower_logs(Experts(self.logs[self.cuts[self.first] : self.cuts[self.last]], self.weights, None, None), shift)


@inline
def _top_of(member: Member, part: int, losses: Losses, step: float | None) -> float:
    start, stop = member.cuts[part], member.cuts[part + 1]
    experts = Experts(member.logs[start:stop], member.weights, None, None)
    return top_log(experts, None if losses is None else losses[start:stop], step)


@inline
def _sweep_of(
    member: Member,
    part: int,
    prior: Floats | None,
    sharpness: float,
    shift: float,
    losses: Losses,
    step: Any,
    share: float,
) -> tuple[float, float]:
    own = slice(member.cuts[part], member.cuts[part + 1])
    experts = Experts(member.logs[own], member.weights[own], None if prior is None else prior[own], member.played[own])
    return sweep(experts, sharpness, shift, None if losses is None else losses[own], step, share)


@inline
def _next_sum(member: Member) -> float:
    while True:
        arrived, total = collect(member.mail, member.counts[_SWAPS])
        member.counts[_SWAPS if arrived else _STALLS] += 1
        if arrived:
            return total


def n_parts(threads: Threads, n_experts: int) -> int:
    return min(threads.lanes, MAX_PARTS, n_experts // _PART_SIZE)


def share_out(
    play: Callable[[int, Member, int, int], None], experts: Any, pieces: list[tuple[int, int]], threads: Threads
) -> None:
    """Call play(rank, member, first round, last round) on each member, for one piece after another."""
    parts, alone = n_parts(threads, experts.logs.size), 0
    cuts = np.r_[np.arange(parts) * (experts.logs.size // parts // 8 * 8), experts.logs.size]

    def take_part(rank: int, size: int) -> int:
        counts = np.zeros(2, np.int64)
        own = rank * parts // size, (rank + 1) * parts // size
        play(rank, Member._make((*experts, cuts, *own, mail, counts)), first, last)
        return counts[_STALLS]

    with ThreadPoolExecutor(1) as aside:  # where Ctrl-C cannot leave a member waiting for ever
        for first, last in pieces:
            mail = np.full((parts, _SWAPS_A_ROUND * (last - first)), -1, np.int64)
            stalls = aside.submit(threads.together, take_part, 1 if alone else parts).result()
            alone = _PIECES_ALONE if max(stalls) > _PATIENCE * (last - first) else max(alone - 1, 0)
