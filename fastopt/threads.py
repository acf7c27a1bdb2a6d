"""A shared thread pool for `nogil` kernels: reproducible, interruptible, and safe across threads and forks.

Work is dealt into lanes, and a lane's pieces run in order. Results depend on the lanes alone, never on how many
threads were free to run them.
"""

import bisect
import contextlib
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

Piece = TypeVar("Piece")
Output = TypeVar("Output")
Lanes = list[list[tuple[int, int]]]

MAX_THREADS = 1024
# In multiply-adds. Less work than LANE_WORK does not repay waking a thread. A kernel cannot be interrupted, so no
# call is given much more than CALL_WORK.
LANE_WORK = 1 << 18
CALL_WORK = 1 << 24
_CALL_SECONDS = 0.01


class Threads(NamedTuple):
    """How many lanes work is dealt into, and how many threads of the process may be busy with them."""

    lanes: int
    limit: int

    @classmethod
    def of(cls, n_threads: int | None) -> "Threads":
        if n_threads is not None:
            return cls(n_threads, n_threads)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        share = os.environ.get("OMP_NUM_THREADS", "")  # how joblib and Dask tell a worker its share of the cores
        return cls(cores, min(cores, int(share)) if share.isdecimal() else cores)

    def deal(self, n_items: int, work_before: Callable[[int], int], private: int = 0) -> Lanes:
        """Split items into lanes of equal work. `private` is the size of the array that each lane would need."""
        work = work_before(n_items)
        n_lanes = max(1, min(self.lanes, n_items, work // max(LANE_WORK, private)))
        calls = work // (n_lanes * CALL_WORK) + 1
        if (n_pieces := n_lanes * calls) == 1:
            return [[(0, n_items)]]
        cuts = (bisect.bisect_left(range(n_items), work * k // n_pieces, key=work_before) for k in range(n_pieces))
        pieces = list(itertools.pairwise([*cuts, n_items]))
        return [pieces[lane * calls : (lane + 1) * calls] for lane in range(n_lanes)]

    def run(self, task: Callable[[int, Piece], Output], lanes: Sequence[Sequence[Piece]]) -> list[Output]:
        """Call task(lane, piece) on every piece, and return the outputs in order."""
        if len(lanes) == 1:
            return [task(0, piece) for piece in lanes[0]]
        outputs: list[list[Output]] = [[] for _ in lanes]
        unclaimed, abandoned = iter(range(len(lanes))), threading.Event()

        def work() -> None:
            with busy():
                for lane in unclaimed:
                    outputs[lane] = [task(lane, piece) for piece in lanes[lane] if not abandoned.is_set()]

        with busy():
            helpers = [_pool.submit(work) for _ in range(min(len(lanes) - 1, self.limit - len(_busy)))]
            try:
                work()
                for helper in helpers:
                    if not helper.cancel():
                        helper.result()
            finally:
                abandoned.set()
        return [output for lane in outputs for output in lane]

    def together(self, task: Callable[[int, int], Output], most: int) -> list[Output]:
        """Call task(rank, size) on up to so many threads at once, as many as there are free cores for."""

        def help_with(rank: int) -> Output:
            with busy():
                return task(rank, size)

        with busy():
            size = max(1, min(most, 1 + self.limit - len(_busy)))
            helpers = [_pool.submit(help_with, rank) for rank in range(1, size)]
            return [task(0, size), *(helper.result() for helper in helpers)]


class Pacer:
    """Sizes the calls of a loop whose steps cost an unknown time, so that each call is short enough to interrupt."""

    def __init__(self) -> None:
        self._length = 1

    @contextlib.contextmanager
    def piece(self, most: int) -> Iterator[int]:
        length, began = min(self._length, most), time.perf_counter()
        yield length
        seconds = time.perf_counter() - began
        if seconds > 4 * _CALL_SECONDS:
            self._length = max(length // 4, 1)
        elif seconds < _CALL_SECONDS:
            self._length = max(self._length, 4 * length)


@contextlib.contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Hold back a first Ctrl-C until the block ends. A second one goes through."""
    if threading.current_thread() is not threading.main_thread() or not callable(
        usual := signal.getsignal(signal.SIGINT)
    ):
        yield
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda *args: usual(*args) if held else held.append(args))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if held:
        usual(*held[0])


@contextlib.contextmanager
def busy() -> Iterator[None]:
    """Count this thread as occupying a core, so that solves in other threads do not call for helpers."""
    thread = threading.get_ident()
    nested = thread in _busy
    try:
        _busy.add(thread)
        yield
    finally:
        if not nested:
            _busy.discard(thread)


def _start_afresh() -> None:
    global _pool, _busy
    _pool, _busy = ThreadPoolExecutor(MAX_THREADS, "fastopt"), set()


_pool: ThreadPoolExecutor
_busy: set[int]
_start_afresh()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)  # a child inherits the pool but none of its threads
