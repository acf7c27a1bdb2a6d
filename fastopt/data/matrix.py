"""A checked matrix and its threaded products."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastopt.data import on_disk
from fastopt.data.renumbering import renumbered
from fastopt.data.rows import (
    Affine,
    CsrRows,
    DenseRows,
    MappedRows,
    Mapping,
    Rows,
    Squares,
    prefetch_columns,
    read_ahead,
    row_adds,
    row_dots,
)
from fastopt.data.tiles import gather_tiles, scatter_tiles
from fastopt.jit import Floats, Integers, frozen, kernel
from fastopt.threads import LANE_WORK, Lanes, Threads

# What a line costs beyond its entries, in entries.
_LINE_OVERHEAD = 4
# Dense tiles do about this many multiply-adds in the time of a sparse one.
TILE_SPEEDUP = 8
# Vectors this short cost next to nothing, however much of them is unused.
FEW_COLUMNS = 1 << 15


@kernel
def _gather(lines: Rows, start: int, stop: int, vector: Floats, width: int, out: Floats) -> None:
    for i in range(start, stop):
        read_ahead(lines, i)
        prefetch_columns(lines, min(i + 2, stop - 1), vector, width)
        row_dots(lines, i, vector, width, out, i * width)


@kernel
def _scatter(lines: Rows, start: int, stop: int, scales: Floats, width: int, out: Floats) -> None:
    for i in range(start, stop):
        read_ahead(lines, i)
        prefetch_columns(lines, min(i + 2, stop - 1), out, width)
        row_adds(lines, i, scales, i * width, out, width)


@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """The user's matrix, in place. Its lines are its rows, or its columns if it is CSC or in Fortran order."""

    source: Any
    lines: Rows
    by_columns: bool
    line_norms: Floats  # squared
    affine: Affine | None = None

    @classmethod
    def over(cls, source: Any) -> "Matrix":
        """View CSR, CSC or contiguous dense storage, leaving `line_norms` to be filled."""
        lines: Rows
        if sp.issparse(source):
            by_columns = source.format == "csc"
            indices = source.indices.view(f"u{source.indices.itemsize}")
            lines = CsrRows(frozen(source.data), frozen(indices), frozen(source.indptr.astype(np.uint64)))
        else:
            by_columns = not source.flags.c_contiguous
            lines = DenseRows(frozen(source.ravel("K")), source.shape[not by_columns])
        return cls(source, lines, by_columns, np.zeros(source.shape[by_columns]))

    @functools.cached_property
    def shape(self) -> tuple[int, int]:
        return self.source.shape

    @functools.cached_property
    def is_sparse(self) -> bool:
        return not isinstance(self.source, np.ndarray)

    @functools.cached_property
    def is_on_disk(self) -> bool:
        """Whether it is mapped from a file that is too large to stay in memory."""
        arrays = (self.source.data, self.source.indices) if self.is_sparse else (self.source,)
        return on_disk.is_too_large(*arrays)

    def grouped_for_disk(self, order: Integers, rng: np.random.Generator) -> Integers:
        """An order of the lines that keeps to a small part of the file at a time, if the matrix is on disk."""
        if not self.is_on_disk or self.by_columns:
            return order
        starts = self.source.indptr[order] if self.is_sparse else order * self.shape[1]
        return order[on_disk.by_windows(starts, self.n_entries, self.entry_bytes, rng)]

    @property
    def entry_bytes(self) -> int:
        return self.source.dtype.itemsize + (self.source.indices.itemsize if self.is_sparse else 0)

    @property
    def is_ordered(self) -> bool:
        """Whether the indices rise along each line."""
        return not self.is_sparse or self.source.has_sorted_indices

    @functools.cached_property
    def n_entries(self) -> int:
        return self._entries_before(self.line_norms.size)

    @functools.cached_property
    def row_norms(self) -> Floats:
        """Squared, and found without converting column storage."""
        return self.times(np.ones(self.shape[1]), Threads.of(1), Squares()) if self.by_columns else self.line_norms

    @functools.cached_property
    def largest_norm(self) -> float:
        """No entry is larger than this."""
        return float(np.sqrt(self.line_norms.max(initial=0)))

    @property
    def by_rows(self) -> "Matrix":
        """The same matrix with rows for lines, copied once if it is stored by columns."""
        return self._converted if self.by_columns else self

    @functools.cached_property
    def _converted(self) -> "Matrix":
        return _stored_by_rows(self.source)

    def transformed(self, affine: Affine) -> "Matrix":
        """The stored matrix with its columns shifted and scaled as they are read."""
        source = self.by_rows.source
        lines = MappedRows(Matrix.over(source).lines, Affine(*map(frozen, affine)))
        return Matrix(source, lines, False, np.zeros(self.shape[0]), affine)._with_norms()

    def only(self, columns: Integers) -> "Matrix":
        """A copy of these columns, in rising order. The last one is kept, since a path asks again at every point."""
        if columns.size == self.shape[1]:
            return self
        known, part = self.__dict__.get("_part", ((), self))
        if not np.array_equal(known, columns):
            part = self.holding(self.source[:, columns], columns)
            self.__dict__["_part"] = columns, part
        return part

    def holding(self, stored: Any, columns: Integers) -> "Matrix":
        """A matrix of values that were copied out of these columns, which is read as they are."""
        part = _stored_by_rows(stored)
        return part.transformed(Affine(*(array[columns] for array in self.affine))) if self.affine else part

    @functools.cached_property
    def without_empty_columns(self) -> "tuple[Matrix, Integers] | None":
        """The same values under new column numbers, and the old ones; or None if that would save little."""
        source, n_columns = self.source, self.shape[1]
        if not self.is_sparse or n_columns < max(self.n_entries / 4, FEW_COLUMNS) or self.is_on_disk:
            return None
        held: tuple[Integers, Integers] | None
        if self.by_columns:
            held = source.indices, np.flatnonzero(np.diff(source.indptr))
        else:
            held = renumbered(source.indices, n_columns, n_columns // 2)
        if held is None or not 0 < (columns := held[1]).size <= n_columns / 2:
            return None
        narrow, norms = type(source)((self.shape[0], columns.size)), self.line_norms
        narrow.data, narrow.indices, narrow.indptr = source.data, held[0], source.indptr
        if self.by_columns:
            narrow.indptr, norms = source.indptr[np.append(columns, -1)], norms[columns]
        narrow.has_sorted_indices = self.is_ordered
        matrix = dataclasses.replace(Matrix.over(narrow), line_norms=norms)
        return matrix.transformed(Affine(*(part[columns] for part in self.affine))) if self.affine else matrix, columns

    def _with_norms(self) -> "Matrix":
        self.times(np.ones(self.shape[1]), Threads.of(None), Squares(), out=self.line_norms)
        return self

    def deal(self, threads: Threads, width: int = 1, private: int = 0) -> Lanes:
        """Split the lines into lanes, for a pass that does `width` multiply-adds an entry."""
        return threads.deal(
            self.line_norms.size, lambda i: (self._entries_before(i) + _LINE_OVERHEAD * i) * width, private
        )

    def _is_small(self, width: int) -> bool:
        return (self.n_entries + _LINE_OVERHEAD * self.line_norms.size) * width < LANE_WORK

    def _entries_before(self, line: int) -> int:
        return int(self.source.indptr[line]) if self.is_sparse else line * self.shape[not self.by_columns]

    def each(self, task: Callable[[int, int], Any], threads: Threads, width: int = 1) -> list[Any]:
        """Call task(start, stop) over all lines."""
        if self._is_small(width):
            return [task(0, self.line_norms.size)]
        return threads.run(lambda _, piece: task(*piece), self.deal(threads, width))

    def accumulate(
        self, task: Callable[[int, int, Floats], None], out: Floats, threads: Threads, width: int = 1
    ) -> Floats:
        """Call task(start, stop, total) over all lines, with a private total for each lane, and add these to `out`."""
        if self._is_small(width):
            task(0, self.line_norms.size, out)
            return out
        lanes = self.deal(threads, width, out.size)
        totals = [out, *(np.zeros_like(out) for _ in lanes[1:])]
        threads.run(lambda lane, piece: task(*piece, totals[lane]), lanes)
        for total in totals[1:]:
            out += total
        return out

    def times(
        self, vector: Floats, threads: Threads, mapping: Mapping | None = None, out: Floats | None = None
    ) -> Floats:
        """X @ vector, added to `out` if there is one. The vector's width follows from its size."""
        return self._product(vector, threads, mapping, out, transpose=False)

    def transposed_times(
        self, vector: Floats, threads: Threads, mapping: Mapping | None = None, out: Floats | None = None
    ) -> Floats:
        """X.T @ vector, likewise."""
        return self._product(vector, threads, mapping, out, transpose=True)

    def _product(
        self, vector: Floats, threads: Threads, mapping: Mapping | None, out: Floats | None, transpose: bool
    ) -> Floats:
        width = vector.size // self.shape[not transpose]
        total = np.zeros(self.shape[transpose] * width) if out is None else out
        lines, vector = self.lines if mapping is None else MappedRows(self.lines, mapping), frozen(vector)
        if width > 1 and not self.is_sparse:
            self._add_by_tiles(lines, vector.reshape(-1, width), total.reshape(-1, width), threads, transpose)
        elif transpose == self.by_columns:
            self.each(lambda start, stop: _gather(lines, start, stop, vector, width, total), threads, width)
        else:
            self.accumulate(
                lambda start, stop, to: _scatter(lines, start, stop, vector, width, to), total, threads, width
            )
        return total

    def _add_by_tiles(self, lines: Rows, table: Floats, total: Floats, threads: Threads, transpose: bool) -> None:
        work = 1 + table.shape[1] // TILE_SPEEDUP
        if transpose == self.by_columns:
            vectors = frozen(np.ascontiguousarray(table.T))
            self.each(lambda start, stop: gather_tiles(lines, start, stop, vectors, total), threads, work)
        else:
            sums = np.zeros(total.shape[::-1])
            self.accumulate(lambda start, stop, to: scatter_tiles(lines, start, stop, table, to), sums, threads, work)
            total += sums.T


def _stored_by_rows(source: Any) -> Matrix:
    return Matrix.over(source.tocsr() if sp.issparse(source) else np.ascontiguousarray(source))._with_norms()
