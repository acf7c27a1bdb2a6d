"""Threads that share every step of a sequential loop.

A step's sum is cut into parts. Each member adds up its own parts, posts them, and waits for the others' by spinning,
which takes a fraction of a microsecond where a lock would take tens. The result depends on the parts alone, so when the
cores turn out to be taken, one thread can finish the loop with the same bits.
"""

import threading
import time
from collections.abc import Callable

import numpy as np

from fastopt.jit import Integers, bits_of, from_bits, inline, load_shared, store_shared
from fastopt.threads import Threads

MAX_PARTS = 8
_EMPTY = -1  # the bits of a NaN that arithmetic never makes
_SPINS = 200_000
# A member that runs out of spins this often in one loop is waiting for a thread that has no core.
_PATIENCE = 30

# Takes the member's rank, its first and last part, the mail, and a range of steps. Returns the first step not done.
Member = Callable[[int, int, int, Integers, int, int], int]


@inline
def post(mail: Integers, part: int, step: int, term: float) -> None:
    store_shared(mail, part * mail.shape[1] + step, bits_of(term))


@inline
def collect(mail: Integers, step: int) -> tuple[bool, float]:
    """Whether all the parts of a step came in time, and their sum."""
    total = 0.0
    for part in range(len(mail)):
        bits = _EMPTY
        for _ in range(_SPINS):
            bits = load_shared(mail, part * mail.shape[1] + step)
            if bits != _EMPTY:
                break
        if bits == _EMPTY:
            return False, 0.0
        total += from_bits(bits)
    return True, total


class Team:
    """Members other than rank 0 must keep their own copy of any state that all the parts share."""

    def __init__(self, threads: Threads, n_parts: int) -> None:
        self._threads, self.n_parts = threads, n_parts
        self._loops_alone, self._setback = 0, 1

    def run(self, member: Member, n_steps: int) -> None:
        mail, disbanded = np.full((self.n_parts, n_steps), _EMPTY, np.int64), threading.Event()

        def advance(rank: int, size: int, start: int, stop: int) -> int:
            return member(rank, rank * self.n_parts // size, (rank + 1) * self.n_parts // size, mail, start, stop)

        def work(rank: int, size: int) -> int:
            done = 0
            for _ in range(_PATIENCE):
                if (done := advance(rank, size, done, n_steps)) == n_steps or disbanded.is_set():
                    return done
                time.sleep(0)
            disbanded.set()
            return done

        reached = self._threads.together(work, 1 if self._loops_alone else self.n_parts)
        self._loops_alone = max(self._loops_alone - 1, 0)
        if disbanded.is_set():
            for rank, done in enumerate(reached):  # at most one step behind, whose mail is all in
                advance(rank, len(reached), done, max(reached))
            advance(0, 1, max(reached), n_steps)
            self._loops_alone = self._setback = 2 * self._setback
