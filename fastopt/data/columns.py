"""Column access to a matrix, copying out of row storage only the columns that are asked for."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastopt.data import on_disk
from fastopt.data.matrix import Matrix
from fastopt.data.rows import CsrRows, DenseRows, Rows, entry, read_ahead, span
from fastopt.jit import Floats, Integers, frozen, kernel, prefetch, unsigned
from fastopt.threads import CALL_WORK, Threads

_TILE = 32


@kernel
def _count(rows: Rows, first: int, last: int, counts: Integers) -> None:
    for i in range(first, last):
        read_ahead(rows, i)
        start, stop = span(rows, i)
        for position in range(start, stop):
            counts[entry(rows, position, start)[0]] += 1


@kernel
def _copy_sparse(
    rows: Rows, first: int, last: int, wanted: NDArray[np.bool_], cursors: Integers, found: Integers, values: Floats,
    indices: Integers,
) -> None:  # fmt: skip
    for i in range(first, last):
        read_ahead(rows, i)
        start, stop = span(rows, i)
        n_found = 0
        for position in range(start, stop):  # with no branch to mispredict
            found[unsigned(n_found)] = position
            n_found += wanted[entry(rows, position, start)[0]]
        for k in range(n_found):
            j, x = entry(rows, found[k], start)
            to = cursors[j]
            cursors[j] = to + 1
            values[unsigned(to)], indices[unsigned(to)] = x, i
            prefetch(values, to + 8)
            prefetch(indices, to + 16)


@kernel
def _copy_dense(rows: Rows, first: int, last: int, columns: Integers, lines: Floats) -> None:
    for tile in range(first, last, _TILE):
        for c in range(columns.size):
            for i in range(tile, min(tile + _TILE, last)):
                start = span(rows, i)[0]
                lines[c, i] = entry(rows, start + unsigned(columns[c]), start)[1]


@kernel
def _keep_rows(
    columns: Rows, lines: Integers, places: Integers, values: Floats, indices: Integers, pointers: Integers
) -> None:
    """Append the entries whose rows have a place. There must be room for one more, which spares a branch."""
    to = pointers[0]
    for c in range(lines.size):
        start, stop = span(columns, lines[c])
        for position in range(start, stop):
            i, x = entry(columns, position, start)
            values[to], indices[to] = x, places[i]
            to += unsigned(places[i] >= 0)
        pointers[c + 1] = to


def on_rows(columns: Any, lines: Integers, lengths: Integers, rows: Integers, n_rows: int) -> tuple[Rows, Integers]:
    """A copy of these lines of a layout of columns, with only these rising rows, and the length of each."""
    if isinstance(columns, DenseRows):
        table = columns.values[: columns.values.size // n_rows * n_rows].reshape(-1, n_rows)
        return DenseRows(frozen(table[np.ix_(lines, rows)].ravel()), rows.size), np.full(lines.size, rows.size)
    places, pointers = np.full(n_rows, -1), np.zeros(lines.size + 1, np.uint64)
    places[rows] = np.arange(rows.size)
    # Room for all, but pages that are never written take no memory.
    values, indices = (np.empty(int(lengths.sum()) + 1, part.dtype) for part in columns[:2])
    step = 1 + lines.size * CALL_WORK // values.size
    for first in range(0, lines.size, step):
        _keep_rows(columns, lines[first : first + step], places, values, indices, pointers[first:])
    return CsrRows(*map(frozen, (values, indices, pointers))), np.diff(pointers).astype(np.int64)


def block_of(matrix: Matrix, rows: Integers, columns: Integers) -> Matrix:
    """These rising rows and columns, stored by rows: a copy, unless they are all that there are."""
    matrix = matrix.by_rows
    source, shape = matrix.source, (rows.size, columns.size)
    if shape == matrix.shape:
        return matrix
    if not matrix.is_sparse:
        return matrix.holding(source[np.ix_(rows, columns)], columns)
    lengths, kind = source.indptr[rows + 1] - source.indptr[rows], source.indices.dtype
    kept: Any = on_rows(Matrix.over(source).lines, rows, lengths, columns, matrix.shape[1])[0]
    part, end = type(source)(shape), int(kept.pointers[-1])
    part.data, part.indices, part.indptr = kept.values[:end], kept.indices[:end].view(kind), kept.pointers.astype(kind)
    return matrix.holding(part, columns)


class Columns:
    """The columns fetched so far, as the lines of a row layout. It never holds more than one copy of the matrix."""

    def __init__(self, matrix: Matrix, threads: Threads) -> None:
        self._matrix, self._threads, self._lock = matrix, threads, threading.Lock()
        self._counts: Integers | None = None
        self._values: NDArray[Any]
        self._indices: NDArray[Any]
        self._files: list[on_disk.GrowingFile] = []
        self._reserve(0)

    def lengths(self, columns: Integers) -> Integers:
        matrix = self._matrix
        if not matrix.is_sparse:
            return np.full(columns.size, matrix.shape[0])
        if matrix.by_columns:
            return matrix.source.indptr[columns + 1] - matrix.source.indptr[columns]
        if self._counts is None:
            self._lanes = matrix.deal(self._threads, private=matrix.shape[1])
            counts: Integers = np.zeros((len(self._lanes), matrix.shape[1]), self._indices.dtype)
            self._threads.run(lambda lane, piece: _count(matrix.lines, *piece, counts[lane]), self._lanes)
            self._counts = counts
        return self._counts[:, columns].sum(axis=0, dtype=np.int64)

    def fetch(self, columns: Integers, spares: Callable[[], Integers]) -> tuple[Rows, Integers]:
        """A layout that holds these columns, and the line of each.

        A copy takes a pass however few columns it is for, so it also takes the spares, which may be asked for next.
        """
        if self._matrix.by_columns:
            return self._matrix.lines, columns
        with self._lock:
            if (is_missing := self._slots[columns] < 0).any():
                if self._matrix.is_on_disk:
                    self._spill(np.unique(columns[is_missing]))
                else:
                    self._hold(np.unique(np.append(columns, spares())))
            values = frozen(self._values)
            if not self._matrix.is_sparse:
                return DenseRows(values, self._matrix.shape[0]), self._slots[columns]
            return CsrRows(values, frozen(self._indices), frozen(self._pointers.view(np.uint64))), self._slots[columns]

    def _hold(self, wanted: Integers) -> None:
        new = wanted[self._slots[wanted] < 0]
        if (needed := self._pointers[-1] + self.lengths(new).sum()) > self._values.size:
            # Starting again is cheap, and needs no moment with both the old space and the new.
            self._reserve(8 * int(needed))
            new = wanted
        self._copy(new, self._values[self._pointers[-1] :], self._indices[self._pointers[-1] :])
        self._record(new)

    def _reserve(self, n_entries: int) -> None:
        self._values = self._indices = np.empty(0)
        self._values, self._indices = self._space(min(n_entries, self._matrix.n_entries))
        self._slots, self._pointers = np.full(self._matrix.shape[1], -1), np.zeros(1, np.int64)

    def _space(self, n_entries: int) -> tuple[NDArray[Any], NDArray[Any]]:
        matrix = self._matrix
        values = np.empty(n_entries, np.float64 if matrix.affine else matrix.source.dtype)
        return values, np.empty(n_entries * matrix.is_sparse, np.uint32 if matrix.shape[0] < 2**32 else np.uint64)

    def _spill(self, new: Integers) -> None:
        """Copy to temporary files, as many columns in each pass as there is memory for."""
        source, lengths = self._matrix.source, self.lengths(new)
        stored = source.data if self._matrix.is_sparse else source
        self._files = self._files or [on_disk.GrowingFile(stored, part.dtype) for part in self._space(0)]
        room = max(on_disk.memory_limit() // 4 // (self._values.itemsize + self._indices.itemsize), 1)
        for group in np.split(new, np.flatnonzero(np.diff(np.cumsum(lengths) // room)) + 1):
            self._copy(group, *(parts := self._space(self.lengths(group).sum())))
            used = self._pointers[-1] * np.array([1, self._matrix.is_sparse])
            self._values, self._indices = map(on_disk.GrowingFile.extended, self._files, used, parts)
            self._record(group)
            del parts

    def _copy(self, new: Integers, values: NDArray[Any], indices: NDArray[Any]) -> None:
        matrix, ends = self._matrix, np.cumsum(self.lengths(new))
        if self._counts is None:
            lines = values[: ends[-1]].reshape(new.size, -1)
            matrix.each(lambda start, stop: _copy_dense(matrix.lines, start, stop, new, lines), self._threads)
            return
        wanted = np.zeros(matrix.shape[1], bool)
        wanted[new] = True
        cursors = np.empty(self._counts.shape, np.int64)
        cursors[:, new] = ends - np.cumsum(self._counts[::-1, new], axis=0, dtype=np.int64)[::-1]

        def copy(lane: int, piece: tuple[int, int]) -> None:
            found = np.empty(new.size + 1, np.uint64)
            _copy_sparse(matrix.lines, *piece, wanted, cursors[lane], found, values, indices)

        self._threads.run(copy, self._lanes)

    def _record(self, new: Integers) -> None:
        self._slots[new] = np.arange(new.size) + self._pointers.size - 1
        self._pointers = np.concatenate([self._pointers, self._pointers[-1] + np.cumsum(self.lengths(new))])
