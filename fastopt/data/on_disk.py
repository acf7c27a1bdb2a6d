"""What changes when a matrix is mapped from a file that memory cannot hold."""

import contextlib
import math
import mmap
import os
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastopt.jit import Integers

# A window holds this many stretches of the file, drawn at random, so that it is a fair sample even of sorted data.
_STRETCHES = 256


def memory_limit() -> int:
    """The least of the machine's memory, the process's limit, and its container's. It does not vary with the load."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_DATA)[0]]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for level in Path(group), *Path(group).parents:
                with contextlib.suppress(OSError, ValueError):
                    limits.append(int(Path(f"/sys/fs/cgroup/{controllers}{level}", name).read_text()))
    return min(limit for limit in limits if limit > 0)


def _mapping_of(array: Any) -> Any:
    while array is not None and not isinstance(getattr(array, "base", None), mmap.mmap):
        array = getattr(array, "base", None)
    return array


def is_too_large(*arrays: NDArray[Any]) -> bool:
    """Whether these are mapped, and leave no room in memory for a copy of themselves."""
    size = sum(array.nbytes for array in arrays if _mapping_of(array) is not None)
    return size > 0 and size > memory_limit() / 2


def by_windows(starts: Integers, n_entries: int, entry_bytes: int, rng: np.random.Generator) -> Integers:
    """Sort visits to these positions into windows that each fit in memory. Within a window they keep their order."""
    n_windows = min(math.ceil(8 * n_entries * entry_bytes / memory_limit()), 1 << 16)
    window_of_stretch = rng.permutation(np.arange(n_windows, dtype=np.uint16).repeat(_STRETCHES))
    return np.argsort(window_of_stretch[starts // (n_entries // window_of_stretch.size + 1)], kind="stable")


class GrowingFile:
    """An array in a file with no name, beside a mapped one if that folder can be written to."""

    def __init__(self, beside: NDArray[Any], dtype: np.dtype[Any]) -> None:
        folder = os.path.dirname(getattr(_mapping_of(beside), "filename", None) or "")
        self._file = tempfile.TemporaryFile(dir=folder if os.access(folder, os.W_OK) else None)  # noqa: SIM115
        self._dtype = dtype
        weakref.finalize(self, self._file.close)

    def extended(self, kept: int, part: NDArray[Any]) -> NDArray[Any]:
        """The first so many items and then this part. Writing through the map would crash on a full disk."""
        self._file.seek(kept * self._dtype.itemsize)
        self._file.write(part.data)
        self._file.flush()
        return np.memmap(self._file, self._dtype, "r", shape=kept + part.size) if kept + part.size else part
