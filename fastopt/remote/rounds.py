"""How a request reaches the blocks, and their answers come back. All of it is Dask's own transport."""

import asyncio
import collections
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

from fastopt.remote.parts import Answer, Part, Request, answer, merged
from fastopt.threads import Threads

# The most answers that meet in one place.
FAN_IN = 8
# The most workers in a cluster whose workers are called directly.
MOST_CALLED = FAN_IN
# A scheduler that sees no tasks takes itself for idle, and may be set to shut down.
MOST_SECONDS_UNSEEN = 5.0
_GONE = "the problem's blocks are no longer on the cluster ({}); make the problem again"


def held(tasks: Sequence[Any], summary: Callable[[Any], Any]) -> tuple[list[Any], list[Any]]:
    """Delayed values computed and kept where Dask's scheduler puts them, and a summary of each."""
    import dask

    kept = dask.persist(*tasks, optimize_graph=False)
    return list(kept), list(dask.compute(*(dask.delayed(summary)(one) for one in kept), optimize_graph=False))


def transport_to(parts: Sequence[Any]) -> "InProcess | OnCluster":
    """For delayed parts that are held."""
    import dask
    from distributed import futures_of

    futures = [future for part in parts for future in futures_of(part)]
    return OnCluster(futures) if futures else InProcess(dask.compute(*parts, scheduler="synchronous"))


class InProcess:
    """Under Dask's local schedulers, each block takes its turn on all the threads."""

    n_workers, threads = 1, None

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts, self.n_parts = parts, len(parts)

    def ask(self, request: Request) -> Answer:
        return answer(request, self._parts)

    def locate(self) -> None:
        pass


class OnCluster:
    """A round is a task for each worker and a tree of merges, all of which Dask reruns if a worker dies.

    Where the tree would have only its root, the workers are called instead, which takes a fifth of the time.
    """

    def __init__(self, futures: Sequence[Any]) -> None:
        self._futures, self._client, self.n_parts = futures, futures[0].client, len(futures)
        self._last_seen = time.monotonic()
        self.locate()

    def locate(self) -> None:
        with self._while_held():
            holders, threads = self._client.who_has(self._futures), self._client.nthreads()
        self._groups: dict[str, list[Any]] = collections.defaultdict(list)
        self._strays = [future for future in self._futures if not holders.get(future.key)]
        for future in self._futures:
            if addresses := holders.get(future.key):
                self._groups[min(sorted(addresses), key=lambda one: len(self._groups.get(one, ())))].append(future)
        self.n_workers, self.threads = len(self._groups) or 1, Threads.of(min(threads.values(), default=1))
        self._calls = len(threads) <= MOST_CALLED and not self._strays

    @contextlib.contextmanager
    def _while_held(self) -> Iterator[None]:
        if self._client.status in ("closing", "closed"):
            raise ConnectionError(_GONE.format("its Dask client is closed"))
        try:
            yield
        except CancelledError:
            raise ConnectionError(_GONE.format("a restart, a cancellation or the loss of scattered data")) from None

    def ask(self, request: Request) -> Answer:
        with self._while_held():
            return self._ask(request)

    def _ask(self, request: Request) -> Answer:
        if self._calls and time.monotonic() - self._last_seen < MOST_SECONDS_UNSEEN:
            keys = {address: [future.key for future in group] for address, group in self._groups.items()}
            replies = self._client.run(_answer_call, request, keys, on_error="ignore")
            if keys.keys() <= replies.keys():
                return merged(*(replies[address] for address in keys))
            self.locate()
        self._last_seen = time.monotonic()
        reply = self._by_tasks(request)
        if self._strays:
            self.locate()
        return reply

    def _by_tasks(self, request: Request) -> Answer:
        import dask

        # A failed future's exception refers to this frame, and the client would keep both for ever.
        with contextlib.ExitStack() as releases:

            def submit(*task: Any, **options: Any) -> Any:
                future = self._client.submit(*task, pure=False, **options)
                releases.callback(future.release)
                return future

            with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}):  # a model may be large
                shared = submit(_same, request)  # sent once, and then from worker to worker
            level = [
                submit(answer, shared, group, workers=[at], allow_other_workers=True)
                for at, group in self._groups.items()
            ]
            level += [submit(answer, shared, [future]) for future in self._strays]
            while len(level) > FAN_IN:
                level = [submit(merged, *level[k : k + FAN_IN]) for k in range(0, len(level), FAN_IN)]
            return merged(*self._client.gather(level))


def _same(request: Request) -> Request:
    return request


async def _answer_call(request: Request, keys: dict[str, list[Any]], dask_worker: Any) -> Answer:
    """It runs on the worker's event loop, which must not wait for the work."""
    parts = [dask_worker.data[key] for key in keys.get(dask_worker.address, ()) if key in dask_worker.data]
    return await asyncio.to_thread(answer, request, parts)
