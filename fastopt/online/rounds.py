"""Check one round, or a matrix of them, before a learner sees any. Every finite value is allowed."""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from fastopt.checks import as_numbers, require
from fastopt.data.matrix import Matrix
from fastopt.data.rows import CsrRows, DenseRows
from fastopt.data.validation import compressed, contiguous, refuse_index
from fastopt.jit import Integers, frozen, kernel
from fastopt.mirror_maps.multiplicative import largest_magnitude
from fastopt.threads import Threads

_SERIAL, _FLOAT64 = Threads.of(1), np.dtype(np.float64)


class Rounds(NamedTuple):
    rows: Any  # CsrRows or DenseRows
    length: int
    largest: float  # in magnitude

    def pieces(self, round_work: int, entry_work: int) -> list[tuple[int, int]]:
        """Ranges of rounds that are short enough for one kernel call."""
        if self.length == 1:
            return [(0, 1)]
        pointers = self.rows.pointers if isinstance(self.rows, CsrRows) else None
        (lane,) = _SERIAL.deal(
            self.length, lambda t: t * round_work + (0 if pointers is None else int(pointers[t]) * entry_work)
        )
        return lane


@kernel
def _largest(values: NDArray[Any]) -> float:
    return largest_magnitude(values)


@kernel
def _largest_index(indices: Integers) -> int:
    largest = indices[0]
    for k in range(indices.size):
        largest = max(largest, indices[k])
    return largest


def one_round(given: Any, indices: Any, size: int, name: str) -> Rounds:
    """A vector, a sparse row, or the values at some indices."""
    if type(given) is not np.ndarray or given.dtype is not _FLOAT64 or not given.flags.carray:
        if sp.issparse(given) and indices is None:
            if given.shape not in ((size,), (1, size)):
                raise ValueError(f"{name} must have shape {(size,)} or {(1, size)}, but its shape is {given.shape}")
            if given.format != "csr" or given.indptr[-1] != given.data.size:
                return many_rounds(given.reshape(1, size), size, name)
            given, indices = given.data, given.indices
        given = contiguous(as_numbers(given, name).astype(np.float64, copy=False))
    values = frozen(given)
    rows = DenseRows(values, size) if indices is None else _sparse_row(values, indices, size, name)
    if indices is None and given.shape != (size,):
        raise ValueError(f"{name} must have shape {(size,)}, but its shape is {given.shape}")
    if not (largest := _largest(values)) < math.inf:
        require(np.isfinite(values), values, name, "must be finite")
    return Rounds(rows, 1, largest)


def _sparse_row(values: NDArray[Any], indices: Any, size: int, name: str) -> CsrRows:
    indices = np.asarray(indices)
    if values.ndim != 1 or indices.shape != values.shape:
        raise ValueError(f"{name} and indices must be vectors of one length, not {values.shape} and {indices.shape}")
    if indices.size and indices.dtype.kind not in "iu":
        raise TypeError(f"indices must hold integers, but its dtype is {indices.dtype}")
    columns = frozen(indices.astype(np.uint64))
    if indices.size and _largest_index(columns) >= size:
        require(columns < size, indices, "indices", f"must lie in 0 to {size - 1}")
    return CsrRows(values, columns, frozen(np.array((0, values.size), np.uint64)))


def many_rounds(given: Any, size: int, name: str) -> Rounds:
    """A dense or sparse matrix with a row for each round. Repeated entries of a sparse row add up."""
    source = given if sp.issparse(given) else as_numbers(given, name)
    if source.ndim != 2 or source.shape[1] != size:
        raise ValueError(f"{name} must have shape (rounds, {size}), but its shape is {source.shape}")
    matrix = Matrix.over(compressed(source, name) if sp.issparse(source) else contiguous(source))
    lines: Any = matrix.lines
    if matrix.is_sparse and matrix.n_entries and _largest_index(lines.indices) >= source.shape[not matrix.by_columns]:
        refuse_index(matrix, name)
    threads = Threads.of(None)
    lanes = threads.deal(lines.values.size, lambda entries: entries)
    largest = float(np.max(threads.run(lambda _, piece: _largest(lines.values[slice(*piece)]), lanes)))
    rows: Any = matrix.by_rows.lines
    if not largest < math.inf:
        position = int(np.argmin(np.isfinite(rows.values)))
        t, j = divmod(position, size)
        if matrix.is_sparse:
            t, j = int(np.searchsorted(rows.pointers, position, "right")) - 1, rows.indices[position]
        raise ValueError(f"{name} must be finite, but {name}[{t}, {j}] is {rows.values[position]}")
    return Rounds(rows, source.shape[0], largest)
