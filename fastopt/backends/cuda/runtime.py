"""The one file that imports CUDA: compiling, launching, memory, and what a thread knows of the others."""

import importlib.metadata
import math
import os
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numba import cuda as _cuda
from numpy.typing import NDArray

from fastopt import jit
from fastopt.backends.cuda.arguments import kind_of
from fastopt.jit import Function

cuda = cast(Any, _cuda)
SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM", "0") != "0"
# The simulator starts a Python thread for each of the GPU's.
WARP, BLOCK = (4, 8) if SIMULATED else (32, 256)
# Numba warns of a grid of fewer blocks.
LEAST_BLOCKS = 1 if SIMULATED else 128
_LACKS = {"CUDA_ERROR_NO_DEVICE": "no GPU", "before forking": "no GPU in a forked process; start it with 'spawn'"}
_OUT_OF_MEMORY = 2


def current_gpu() -> int:
    """The number of this thread's GPU, or an error that says why it has none."""
    if SIMULATED:
        return 0
    try:
        return int(cuda.current_context().device.id)
    except Exception as fault:  # the bindings and Numba each have their own errors
        reason = " ".join(str(fault).split())
        lack = next((lack for sign, lack in _LACKS.items() if sign in reason), "no working NVIDIA driver")
        raise RuntimeError(f"device='cuda' found {lack}: {reason}") from fault


def allocate(shape: tuple[int, ...], dtype: Any) -> Any:
    try:
        return cuda.device_array(shape, dtype)
    except cuda.cudadrv.driver.CudaAPIError as fault:
        if fault.code != _OUT_OF_MEMORY:
            raise
        wanted, (free, total) = math.prod(shape) * np.dtype(dtype).itemsize, cuda.current_context().get_memory_info()
        raise MemoryError(
            f"too little GPU memory: another {wanted / 1e6:,.0f} MB is needed, and {free / 1e6:,.0f} of "
            f"{total / 1e6:,.0f} MB is free; float32 values with int32 indices take the least"
        ) from None


def upload(array: NDArray[Any]) -> Any:
    """An empty array has no address, so it is a slice of one that has."""
    if not array.size:
        return allocate((1, *array.shape[1:]), array.dtype)[:0]
    copy = allocate(array.shape, array.dtype)
    copy.copy_to_device(np.ascontiguousarray(array))
    return copy


_specialised: dict[Any, Any] = {}


def launch(kernel: Callable[..., None], n_blocks: int, *args: Any) -> None:
    """Numba takes longer to find the types of tuples than to launch, so each kind of call has its own dispatcher."""
    if (key := (kernel, kind_of(args))) not in _specialised:
        _specialised[key] = _compiled(kernel, args)
    _specialised[key][n_blocks, BLOCK](*args)


def _compiled(kernel: Callable[..., None], args: tuple[Any, ...]) -> Any:
    dispatcher = cuda.jit(kernel)
    if not SIMULATED:
        teach_formulas()
        version = importlib.metadata.version("numba-cuda")
        dispatcher._cache = jit.DiskCache(kernel, cuda.dispatcher.CUDACacheImpl, version)
        dispatcher.compile(tuple(map(dispatcher.typeof_pyval, args)))
        dispatcher._specialized = True
    return dispatcher


def device_function(function: Function) -> Function:
    return cast(Function, cuda.jit(function, device=True) if SIMULATED else cuda.jit(function, forceinline=True))


def _overload(function: Callable[..., Any], choose: Callable[..., Any]) -> None:
    cuda.extending.overload(function, jit_options={"forceinline": True}, strict=False, target="cuda")(choose)


def teach_formulas() -> None:
    """Let the GPU compile whatever the CPU's kernels may call."""
    if not hasattr(np, "row_stack"):  # gone from NumPy 2.5, but numba-cuda 0.30 looks it up as it loads
        vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
        importlib.import_module("numba.cuda.np.arrayobj")
        del vars(np)["row_stack"]
    importlib.import_module("numba.cuda.extending")
    while jit.UNTAUGHT:
        _overload(*jit.UNTAUGHT.pop())


@device_function
def place() -> tuple[int, int, int, int]:
    """This thread's rank in its block, the block's size, the block's rank, and the number of blocks."""
    signed = jit.signed
    return signed(cuda.threadIdx.x), signed(cuda.blockDim.x), signed(cuda.blockIdx.x), signed(cuda.gridDim.x)


@device_function
def thread() -> tuple[int, int]:
    """This thread's rank among them all, and their number."""
    rank, size, block, n_blocks = place()
    return block * size + rank, n_blocks * size


@device_function
def atomic_add(array: Any, position: int, value: float) -> None:
    cuda.atomic.add(array, position, value)


@device_function
def block_total(value: float, least: bool) -> float:
    """In a block's first thread, the sum of its threads' values or the least of them. All of them must call this."""
    values = cuda.shared.array(BLOCK, np.float64)
    rank, half = place()[0], place()[1] // 2
    values[rank] = value
    while half:
        cuda.syncthreads()
        if rank < half:
            other = values[rank + half]
            values[rank] = value = (other if other < value or other != other else value) if least else value + other
        half //= 2
    cuda.syncthreads()
    return value


if SIMULATED:  # which has no warp operations

    @device_function
    def exchange(value: float, distance: int) -> float:
        values = cuda.shared.array(BLOCK, np.float64)
        values[cuda.threadIdx.x] = value
        cuda.syncthreads()
        other = values[cuda.threadIdx.x ^ distance]
        cuda.syncthreads()
        return other

    @device_function
    def meet() -> None:
        cuda.syncthreads()

else:

    @device_function
    def exchange(value: float, distance: int) -> float:
        """The value of the thread whose rank differs in this bit. The whole block must call this."""
        return cuda.shfl_xor_sync(0xFFFFFFFF, value, distance)

    @device_function
    def meet() -> None:
        """Wait for the rest of the warp, and see what it has written. The whole block must call this."""
        cuda.syncwarp(0xFFFFFFFF)
