"""Turn the user's matrix into a checked one, or say what is wrong and where. The original is never written to."""

import copy
import functools
from typing import Any, NoReturn

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from fastopt.checks import MAX_MAGNITUDE, as_numbers, check_real, require
from fastopt.data.matrix import Matrix
from fastopt.data.rows import Rows, entry, read_ahead, span
from fastopt.jit import Floats, Integers, kernel, unsigned
from fastopt.threads import Threads

MAX_COLUMNS = 2**32
_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_INDICES = (np.dtype(np.int32), np.dtype(np.int64))


def checked_matrix(X: Any, threads: Threads, name: str = "X") -> Matrix:
    """Check X. CSR and CSC without repeated entries, and contiguous arrays, are used in place if they hold floats."""
    source = _two_dimensional(X, name)
    if not 0 < source.shape[1] <= MAX_COLUMNS:
        raise ValueError(f"{name} must have between 1 and {MAX_COLUMNS:,} columns, but its shape is {source.shape}")
    matrix = Matrix.over(compressed(source, name) if sp.issparse(source) else contiguous(source))
    length = source.shape[not matrix.by_columns]
    reports = matrix.each(lambda start, stop: _inspect(matrix.lines, start, stop, matrix.line_norms), threads)
    if max(largest for largest, _ in reports) >= length and matrix.n_entries:
        refuse_index(matrix, name)
    if not matrix.line_norms.max(initial=0) <= MAX_MAGNITUDE**2:
        _check_entries(matrix, name)
    if matrix.is_sparse:
        matrix.source.has_sorted_indices = not any(disordered for _, disordered in reports)
    if not matrix.is_ordered and _has_repeats(matrix):
        merged = matrix.source.astype(np.float64, copy=True)
        merged.has_canonical_format = merged.has_sorted_indices = False
        merged.sum_duplicates()
        return checked_matrix(merged, threads, name)
    return matrix


def canonical_rows(X: Any, name: str = "X") -> Any:
    """X as CSR with sound, sorted and unrepeated indices, copied only if need be. Its values are not checked."""
    source = _two_dimensional(X, name)
    if not sp.issparse(source):
        return sp.csr_array(contiguous(source))
    ours = compressed(source, name)
    indices, length = ours.indices, ours.shape[ours.format == "csr"]
    if indices.size and not 0 <= indices.min() <= indices.max() < length:
        refuse_index(Matrix.over(ours), name)
    rows = ours.tocsr()
    if not rows.has_canonical_format:
        rows = rows.astype(np.float64, copy=True)
        rows.sum_duplicates()
    return rows


def _two_dimensional(X: Any, name: str) -> Any:
    source = X if sp.issparse(X) else as_numbers(X, name)
    if source.ndim != 2:
        raise ValueError(f"{name} must have two dimensions (rows, columns), but its shape is {source.shape}")
    return source


def contiguous(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype in _FLOATS and array.flags.forc and array.flags.aligned:
        return array
    return np.array(array, dtype=array.dtype if array.dtype in _FLOATS else np.float64, order="C")


def compressed(X: Any, name: str) -> Any:
    """A CSR or CSC array of our own around X's buffers, with sound pointers. SciPy's conversions trust their input."""
    check_real(X.dtype, name)
    if X.format == "coo":
        for axis, places in (("row", X.row), ("col", X.col)):
            size = X.shape[axis == "col"]
            require((places >= 0) & (places < size), places, f"{name}.{axis}", f"must lie in 0 to {size - 1}")
        X = sp.coo_array((contiguous(X.data), (X.row, X.col)), X.shape)
    elif X.format == "bsr":
        _check_pointers(X, X.shape[0] // X.blocksize[0], name)
        size = X.shape[1] // X.blocksize[1]
        require((X.indices >= 0) & (X.indices < size), X.indices, f"{name}.indices", f"must lie in 0 to {size - 1}")
    if X.format not in ("csr", "csc"):
        X = X.tocsr()
    _check_pointers(X, X.shape[X.format == "csc"], name)
    ours = copy.copy(_hollow(X.format, X.shape))
    index_type = X.indices.dtype if X.indices.dtype in _INDICES else np.dtype(np.int64)
    if max(*X.shape, X.indices.size) >= 2**31:
        index_type = np.dtype(np.int64)
    ours.data, ours.indptr = contiguous(np.ravel(X.data)), X.indptr.astype(index_type)
    ours.indices = np.require(X.indices, index_type, ["C", "A"])
    return ours


@functools.lru_cache(16)
def _hollow(layout: str, shape: tuple[int, int]) -> Any:
    """An array that lacks its buffers. SciPy takes longer to make one than a small solve takes over a pass."""
    array = (sp.csr_array if layout == "csr" else sp.csc_array)(shape)
    array.indptr = array.indices
    return array


def _check_pointers(X: Any, n_lines: int, name: str) -> None:
    pointers = X.indptr
    if any(array.ndim != 1 or array.dtype.kind not in "iu" for array in (pointers, X.indices)):
        raise ValueError(f"{name}.indptr and {name}.indices must be one-dimensional arrays of integers")
    if pointers.size != n_lines + 1:
        raise ValueError(f"{name}.indptr must have {n_lines + 1} entries, but it has {pointers.size}")
    if pointers[0] != 0 or not pointers[-1] == X.indices.size == len(X.data):
        raise ValueError(
            f"{name}.indptr must run from 0 to the length of {name}.indices ({X.indices.size}) "
            f"and of {name}.data ({len(X.data)}), but it runs from {pointers[0]} to {pointers[-1]}"
        )
    if (falls := pointers[1:] < pointers[:-1]).any():
        require(np.r_[True, ~falls], pointers, f"{name}.indptr", "must never fall")


@kernel
def _inspect(lines: Rows, first: int, last: int, norms: Floats) -> tuple[int, bool]:
    """Fill in the squared norms. Return the largest index, and whether any line's indices fail to rise."""
    largest, falls = unsigned(0), 0
    for i in range(first, last):
        read_ahead(lines, i)
        start, stop = span(lines, i)
        norm = 0.0
        for position in range(start, stop):
            j, x = entry(lines, position, start)
            norm += x * x
            largest = j if j > largest else largest
        for position in range(start + unsigned(1), stop):
            falls += entry(lines, position, start)[0] <= entry(lines, position - unsigned(1), start)[0]
        norms[unsigned(i)] = norm
    return largest, falls > 0


@kernel
def _finds_repeat(lines: Rows, first: int, last: int, last_line_of: Integers) -> bool:
    for i in range(first, last):
        start, stop = span(lines, i)
        for position in range(start, stop):
            j = entry(lines, position, start)[0]
            if last_line_of[j] == i + 1:
                return True
            last_line_of[j] = i + 1
    return False


def _has_repeats(matrix: Matrix) -> bool:
    """Far cheaper than sorting, which kernels have no need of."""
    seen = np.zeros(matrix.shape[not matrix.by_columns], np.int64)
    return any(matrix.each(lambda start, stop: _finds_repeat(matrix.lines, start, stop, seen), Threads.of(1)))


def refuse_index(matrix: Matrix, name: str) -> NoReturn:
    length, indices = matrix.shape[not matrix.by_columns], matrix.source.indices
    position = np.argmax((indices < 0) | (indices >= length))
    line = np.searchsorted(matrix.source.indptr, position, "right") - 1
    raise ValueError(
        f"{name}.indices must lie in 0 to {length - 1}, but {name}.indices[{position}], "
        f"in {'column' if matrix.by_columns else 'row'} {line}, is {indices[position]}"
    )


def _check_entries(matrix: Matrix, name: str) -> None:
    """Refuse the first entry that is not finite or is too large, looking only at lines whose norm is."""
    source = matrix.source
    for line in np.flatnonzero(~(matrix.line_norms <= MAX_MAGNITUDE**2)):
        if matrix.is_sparse:
            stored = slice(*source.indptr[line : line + 2])
            places, values = source.indices[stored], source.data[stored]
        else:
            values = source[:, line] if matrix.by_columns else source[line]
            places = np.arange(values.size)
        for bad in np.flatnonzero(~(np.abs(values, dtype=np.float64) <= MAX_MAGNITUDE))[:1]:
            row, column = (places[bad], line) if matrix.by_columns else (line, places[bad])
            raise ValueError(
                f"{name} must be finite and at most {MAX_MAGNITUDE:g} in size, "
                f"but {name}[{row}, {column}] is {values[bad]}"
            )
