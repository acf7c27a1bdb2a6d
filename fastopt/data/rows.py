"""Row layouts, and the few primitives on one row that every kernel is built from.

A vector with `width` numbers for each column is stored flat, a column's numbers side by side.
"""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from fastopt.jit import Floats, Integers, double, formula, inline, method, prefetch, prefetch_bulk, signed, unsigned

# Past this many entries the processor's own prefetcher has picked the row up.
_PREFETCHED_ENTRIES = 1024
_ROWS_AHEAD = 6
_POINTERS_AHEAD = 16
_ENTRIES_AHEAD = 1024
# A vector of up to so many numbers stays in a core's own caches.
CACHED_NUMBERS = 1 << 17


class CsrRows(NamedTuple):
    """Compressed rows. Indices are unsigned, within range and not repeated in a row; they need not be sorted."""

    values: NDArray[Any]
    indices: Integers
    pointers: Integers

    def span(self, i: int) -> tuple[int, int]:
        return self.pointers[unsigned(i)], self.pointers[unsigned(i + 1)]

    def entry(self, position: int, start: int) -> tuple[int, float]:
        return unsigned(self.indices[position]), double(self.values[position])

    def prefetch_span(self, i: int) -> None:
        prefetch(self.pointers, i)

    def prefetch_entries(self, start: int, stop: int) -> None:
        for position in range(start, stop, 16):
            prefetch_bulk(self.indices, position)
            prefetch_bulk(self.values, position)
            prefetch_bulk(self.values, position + 8)


class DenseRows(NamedTuple):
    """A C-ordered matrix, flattened."""

    values: NDArray[Any]
    n_columns: int

    def is_dense(self) -> bool:
        return True

    def span(self, i: int) -> tuple[int, int]:
        return unsigned(i * self.n_columns), unsigned((i + 1) * self.n_columns)

    def entry(self, position: int, start: int) -> tuple[int, float]:
        return position - start, double(self.values[position])

    def prefetch_entries(self, start: int, stop: int) -> None:
        for position in range(start, stop, 8):
            prefetch_bulk(self.values, position)


class MappedRows(NamedTuple):
    """Rows whose stored values pass through a mapping as they are read."""

    stored: "Rows"
    mapping: "Mapping"

    def is_dense(self) -> bool:
        return is_dense(self.stored)

    def span(self, i: int) -> tuple[int, int]:
        return span(self.stored, i)

    def entry(self, position: int, start: int) -> tuple[int, float]:
        j, x = entry(self.stored, position, start)
        return j, mapped(self.mapping, j, x)

    def prefetch_span(self, i: int) -> None:
        prefetch_span(self.stored, i)

    def prefetch_entries(self, start: int, stop: int) -> None:
        prefetch_entries(self.stored, start, stop)


class Affine(NamedTuple):
    """A shift and then a factor for each column. A shift must be 0 unless its column is stored in every row."""

    shifts: Floats
    factors: Floats

    def mapped(self, j: int, x: float) -> float:
        return (x - self.shifts[j]) * self.factors[j]


class Squares(NamedTuple):
    def mapped(self, j: int, x: float) -> float:
        return x * x


class BySign(NamedTuple):
    """One constant for each sign of a stored value, for counting."""

    negative: float
    zero: float
    positive: float

    def mapped(self, j: int, x: float) -> float:
        return self.negative if x < 0 else self.positive if x > 0 else self.zero


Rows = CsrRows | DenseRows | MappedRows
Mapping = Affine | Squares | BySign
STORED, NONZERO, SIGN = BySign(1.0, 1.0, 1.0), BySign(1.0, 0.0, 1.0), BySign(-1.0, 0.0, 1.0)


@method
def mapped(mapping: Mapping, j: int, x: float) -> float:
    """What is read in place of the value x of column j."""
    raise NotImplementedError


@method
def is_dense(rows: Rows) -> bool:
    """Whether consecutive positions are known to be consecutive columns."""
    return False


@method
def span(rows: Rows, i: int) -> tuple[int, int]:
    """The unsigned positions at which row i starts and stops."""
    raise NotImplementedError


@method
def entry(rows: Rows, position: int, start: int) -> tuple[int, float]:
    """The unsigned column and the float64 value at a position of the row that begins at `start`."""
    raise NotImplementedError


@method
def prefetch_span(rows: Rows, i: int) -> None:
    """Start loading what it takes to find row i."""


@method
def prefetch_entries(rows: Rows, start: int, stop: int) -> None:
    """Start loading the entries between two signed positions."""
    raise NotImplementedError


@inline
def look_ahead(rows: Rows, samples: Floats, order: Integers, step: int) -> None:
    """Hide the memory latency of visiting rows, and their lines of `samples`, in a random order."""
    if step + _POINTERS_AHEAD < order.size:
        later = order[unsigned(step + _POINTERS_AHEAD)]
        prefetch(samples, later * samples.shape[1])
        prefetch_span(rows, later)
        start, stop = span(rows, order[unsigned(step + _ROWS_AHEAD)])
        prefetch_entries(rows, signed(start), min(signed(stop), signed(start) + _PREFETCHED_ENTRIES) + 15)


@inline
def read_ahead(rows: Rows, i: int) -> None:
    """Keep more loads in flight, when rows are visited in turn, than the processor would on its own."""
    start, stop = span(rows, i)
    if signed(stop) - signed(start) <= _ENTRIES_AHEAD:
        prefetch_entries(rows, (signed(start) + _ENTRIES_AHEAD + 15) & -16, signed(stop) + _ENTRIES_AHEAD)


@inline
def prefetch_columns(rows: Rows, i: int, vector: Floats, width: int) -> None:
    """If the vector is long, start loading the parts of it that row i will meet. Best called two rows early."""
    if vector.size > CACHED_NUMBERS and not is_dense(rows):
        start, stop = span(rows, i)
        for position in range(start, stop):
            prefetch_bulk(vector, signed(entry(rows, position, start)[0]) * width)


@formula
def soon(order: Integers, step: int) -> int:
    """The row whose columns to prefetch at this step."""
    return order[unsigned(min(step + 2, order.size - 1))]


@inline
def row_dot(rows: Rows, i: int, vector: Floats) -> float:
    start, stop = span(rows, i)
    total = 0.0
    for position in range(start, stop):
        j, x = entry(rows, position, start)
        total += x * vector[j]
    return total


@inline
def row_add(rows: Rows, i: int, scale: float, vector: Floats) -> None:
    """vector += scale · row i."""
    start, stop = span(rows, i)
    for position in range(start, stop):
        j, x = entry(rows, position, start)
        vector[j] += scale * x


@inline
def row_dots(rows: Rows, i: int, vector: Floats, width: int, out: Floats, at: int) -> None:
    """out[at : at + width] += row i · vector."""
    if width == 1:
        out[unsigned(at)] += row_dot(rows, i, vector)
        return
    start, stop = span(rows, i)
    for position in range(start, stop):
        j, x = entry(rows, position, start)
        add_scaled(out, at, x, vector, signed(j) * width, width)


@inline
def row_adds(rows: Rows, i: int, scales: Floats, at: int, vector: Floats, width: int) -> None:
    """vector += the outer product of row i and scales[at : at + width]."""
    if width == 1:
        if scales[unsigned(at)] != 0:
            row_add(rows, i, scales[unsigned(at)], vector)
        return
    start, stop = span(rows, i)
    for position in range(start, stop):
        j, x = entry(rows, position, start)
        add_scaled(vector, signed(j) * width, x, scales, at, width)


@inline
def add_scaled(target: Floats, to: int, scale: float, source: Floats, at: int, width: int) -> None:
    """target[to : to + width] += scale · source[at : at + width]."""
    for k in range(width):
        target[unsigned(to + k)] += scale * source[unsigned(at + k)]
