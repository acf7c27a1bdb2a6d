"""One solve's memory on the GPU, and the CPU's loops run there with a thread for every few elements or rows."""

import contextlib
import functools
import math
import typing
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastopt.backends.cuda import runtime
from fastopt.backends.cuda.arguments import View, resident, thinned_each, three
from fastopt.backends.cuda.runtime import block_total, device_function, place, thread

# Enough to fill a large GPU. Each block sends back its own part of a sum.
MOST_BLOCKS = 2 if runtime.SIMULATED else 512
_MOST_RESULTS = 3
# More sizes of vector than a solve has. Idle buffers of any earlier size are freed.
_POOLED_SIZES = 32


def blocks_for(n_threads: int, most: int = MOST_BLOCKS) -> int:
    return min(max(math.ceil(n_threads / runtime.BLOCK), runtime.LEAST_BLOCKS), most)


class Lease:
    """A buffer that goes back to its pool. Allocating takes as long as a pass, and freeing stalls the GPU."""

    def __init__(self, pool: list[Any], buffer: Any) -> None:
        self._pool, self.buffer = pool, buffer

    def __del__(self) -> None:
        self._pool.append(self.buffer)


class Device:
    def __init__(self) -> None:
        self.gpu = runtime.current_gpu()
        self._pool_of: Callable[[int], list[Any]] = functools.lru_cache(_POOLED_SIZES)(lambda size: [])
        self._constants: dict[int, tuple[Any, Any]] = {}
        self.nothing = View(runtime.allocate((1,), np.float64), 0, 0)

    def lease(self, size: int) -> Lease:
        pool = self._pool_of(size)
        with contextlib.suppress(IndexError):
            return Lease(pool, pool.pop())
        return Lease(pool, runtime.allocate((max(size, 1),), np.float64))

    def _constant(self, array: NDArray[Any]) -> Any:
        """A penalty's table, say, which is uploaded once for as long as it lives."""
        known = self._constants.get(id(array))
        if known is None or known[0]() is not array:
            self._constants = {key: pair for key, pair in self._constants.copy().items() if pair[0]() is not None}
            known = self._constants[id(array)] = weakref.ref(array), runtime.upload(array)
        return known[1]

    def launch(self, kernel: Callable[..., None], n_blocks: int, *args: Any) -> None:
        runtime.launch(kernel, n_blocks, *resident(args, self._constant))

    def elementwise(self, loop: Callable[..., Any], least: bool, size: int, args: tuple[Any, ...]) -> Any:
        """See `jit.elementwise`."""
        return self._reduced(_elementwise(loop, least), loop, least, size, args)

    def over_rows(self, loop: Callable[..., Any], loss: Any, samples: Any, *args: Any) -> Any:
        """The sum of what loop(loss, samples, start, stop, *args) returns, if anything, over all the rows."""
        source = typing.cast(Any, loop).py_func
        return self._reduced(_over_rows(source), source, False, samples.y.size, loss, samples, args)

    def _reduced(
        self, kernel: Callable[..., None], loop: Callable[..., Any], least: bool, size: int, *args: Any
    ) -> Any:
        lease = self.lease(MOST_BLOCKS * _MOST_RESULTS)  # its own, since threads may share the device
        self.launch(kernel, n_blocks := blocks_for(size), lease.buffer, *args)
        if not (n_results := _n_results(loop)):
            return None
        partials = lease.buffer.copy_to_host().reshape(-1, _MOST_RESULTS)[:n_blocks, :n_results]
        results = (partials.min(axis=0) if least else partials.sum(axis=0)).tolist()
        return tuple(results) if n_results > 1 else results[0]


@functools.cache
def _n_results(loop: Callable[..., Any]) -> int:
    returns = loop.__annotations__["return"]
    return 0 if returns is None else len(typing.get_args(returns)) or 1


@device_function
def _report(partials: Any, results: tuple[float, ...], n_results: int, least: bool) -> None:
    rank, _, block, _ = place()
    for k in range(n_results):
        total = block_total(results[k], least)
        if rank == 0:
            partials[block * _MOST_RESULTS + k] = total


def _named_after(loop: Callable[..., Any], kernel: Callable[..., None]) -> Callable[..., None]:
    kernel.__module__, kernel.__name__, kernel.__qualname__ = loop.__module__, loop.__name__, loop.__name__
    return kernel


@functools.cache
def _elementwise(loop: Callable[..., Any], least: bool) -> Callable[..., None]:
    body, n_results = device_function(loop), _n_results(loop)

    def kernel(partials: Any, args: tuple[Any, ...]) -> None:
        first, stride = thread()
        _report(partials, three(body(*thinned_each(args, first, stride))), n_results, least)

    return _named_after(loop, kernel)


@functools.cache
def _over_rows(loop: Callable[..., Any]) -> Callable[..., None]:
    body, n_results = device_function(loop), _n_results(loop)

    def kernel(partials: Any, loss: Any, samples: Any, args: tuple[Any, ...]) -> None:
        first, stride = thread()
        whole, a, b, c = thinned_each(args, 0, 1), 0.0, 0.0, 0.0
        for i in range(first, samples.y.size, stride):
            results = three(body(loss, samples, i, i + 1, *whole))
            a, b, c = a + results[0], b + results[1], c + results[2]
        _report(partials, (a, b, c), n_results, False)

    return _named_after(loop, kernel)
