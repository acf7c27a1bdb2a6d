"""Write LIBSVM text that reads back as the same doubles."""

import contextlib
import io
import itertools
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastopt.checks import checked_count
from fastopt.data.validation import canonical_rows
from fastopt.files.atomic import replacing
from fastopt.files.dataset import checked_labels
from fastopt.files.decimals import LONGEST, Text, write_byte, write_integer, write_number
from fastopt.files.parser import MAX_INDEX
from fastopt.files.text import Source, compression_of, in_order, is_path
from fastopt.jit import Floats, Integers, frozen, kernel
from fastopt.threads import Threads

_BLOCK_NUMBERS = 1 << 16
_SPACE, _COLON, _TAB, _FEED = b" :\t\n"


@kernel
def _format(labels: Floats, pointers: Integers, indices: Integers, values: Floats, text: Text) -> int:
    at = 0
    for i in range(labels.size):
        at = write_number(text, at, labels[i])
        for position in range(pointers[i], pointers[i + 1]):
            at = write_integer(text, write_byte(text, at, _SPACE), indices[position])
            at = write_number(text, write_byte(text, at, _COLON), values[position])
        at = write_byte(text, at, _FEED)
    return at


@kernel
def _format_table(table: Floats, text: Text) -> int:
    at = 0
    for row in table:
        for k in range(row.size):
            at = write_byte(text, write_number(text, at, row[k]), _TAB if k + 1 < row.size else _FEED)
    return at


def table_text(table: ArrayLike) -> memoryview:
    """A line for each row of numbers, with tabs between them."""
    numbers = frozen(np.ascontiguousarray(table, np.float64))
    text = np.empty(numbers.size * (LONGEST + 1), np.uint8)
    return text[: _format_table(numbers, text)].data


def write_libsvm(target: Source, X: Any, y: ArrayLike, *, index_base: int = 1) -> None:
    """Write each row as `label index:value ...`, with the fewest digits that keep every number.

    Args:
        target: A file object, or a path, which is replaced atomically. One that ends in .gz, .bz2 or .xz is compressed.
        X: A sparse or dense matrix.
        y: A number for each row.
        index_base: The index of the first column: 1, as LIBSVM and LIBLINEAR require, or 0.
    """
    library, base = compression_of(target), checked_count(index_base, "index_base", 0, 1)
    rows = canonical_rows(X)
    labels = checked_labels(y, rows)
    checked_count(rows.shape[1], "the number of columns", 0, MAX_INDEX + 1 - base)
    # A stored zero in an empty end column lets a reader find the same base and width.
    ends = {0: rows.indices.min(initial=1)} if base == 0 else {}
    ends[rows.shape[1] - 1] = rows.indices.max(initial=-1)
    marks = [column for column, nearest in ends.items() if column != nearest and all(rows.shape)]

    def text_of(first: int, last: int) -> Any:
        entries = slice(rows.indptr[first], rows.indptr[last])
        pointers = rows.indptr[first : last + 1].astype(np.int64) - entries.start
        indices, values = rows.indices[entries].astype(np.int64), rows.data[entries].astype(np.float64, copy=False)
        for column in marks * (first == 0):
            place = pointers[1] if column else 0
            indices, values = np.insert(indices, place, column), np.insert(values, place, 0)
            pointers[1:] += 1
        text = np.empty((last - first + values.size) * (LONGEST + len(f" {MAX_INDEX}:")), np.uint8)
        text = text[: _format(frozen(labels[first:last]), pointers, indices + base, frozen(values), text)]
        return library.compress(text.data) if library else text.data  # archives can be joined end to end

    numbers_before = rows.indptr + np.arange(labels.size + 1)
    cuts = np.searchsorted(numbers_before, np.arange(_BLOCK_NUMBERS, numbers_before[-1], _BLOCK_NUMBERS))
    tasks = (partial(text_of, *piece) for piece in itertools.pairwise([0, *sorted({*cuts.tolist(), labels.size})]))
    destination: Any = target
    file: Any
    with replacing(destination) if is_path(target) else contextlib.nullcontext(destination) as file:
        for text in in_order(tasks, Threads.of(None).limit):
            file.write(str(text, "ascii") if isinstance(file, io.TextIOBase) else text)
