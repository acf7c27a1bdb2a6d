"""Number the columns that have entries from 0 up, through one bit a column, which stays in the caches."""

import numpy as np

from fastopt.jit import Integers, count_ones, frozen, kernel, signed, unsigned
from fastopt.threads import CALL_WORK

# The columns of the table: one bit for each of 64 columns, and how many are set in the earlier lines.
_BITS, _BEFORE = range(2)


@kernel
def _mark(indices: Integers, table: Integers) -> None:
    for j in indices:
        table[unsigned(j >> 6), _BITS] |= unsigned(1) << unsigned(j & 63)


@kernel
def _count(table: Integers) -> int:
    total = 0
    for line in range(len(table)):
        table[line, _BEFORE] = total
        total += count_ones(table[line, _BITS])
    return total


@kernel
def _rank(indices: Integers, table: Integers, out: Integers) -> None:
    for k in range(indices.size):
        line, lower_bits = unsigned(indices[k] >> 6), (unsigned(1) << unsigned(indices[k] & 63)) - unsigned(1)
        out[k] = signed(table[line, _BEFORE]) + count_ones(table[line, _BITS] & lower_bits)


def renumbered(indices: Integers, n_columns: int, most: int) -> tuple[Integers, Integers] | None:
    """Each checked index's place among those that occur, and those in rising order; or None if they are too many."""
    table = np.zeros((n_columns // 64 + 1, 2), np.uint64)
    pieces = [slice(start, start + CALL_WORK) for start in range(0, indices.size, CALL_WORK)]
    for piece in pieces:
        _mark(frozen(indices[piece]), table)
    if _count(table) > most:
        return None
    places, is_held = np.empty_like(indices), table[:, _BITS].astype("<u8").view(np.uint8)
    for piece in pieces:
        _rank(frozen(indices[piece]), table, places[piece])
    return places, np.flatnonzero(np.unpackbits(is_held, bitorder="little").view(bool))
