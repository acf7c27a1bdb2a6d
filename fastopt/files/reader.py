"""Read LIBSVM text, whole or in chunks, under one numbering of its columns."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fastopt.checks import checked_count
from fastopt.data.drift import Drift
from fastopt.files.dataset import Dataset, csr_over, drop_beyond
from fastopt.files.parser import MAX_INDEX, Block, Limits
from fastopt.files.text import Source, blocks_of, is_path, name_of
from fastopt.threads import MAX_THREADS, Threads


def read_libsvm(
    source: Source,
    *,
    like: Any = None,
    index_base: int | None = None,
    n_features: int | None = None,
    dtype: DTypeLike = np.float64,
    n_threads: int | None = None,
    progress: bool | None = None,
) -> Dataset:
    """Read lines of `label index:value ...` as the pair (X, y), where X is a CSR array.

    Args:
        source: A file object, or a path. One that ends in .gz, .bz2 or .xz is decompressed.
        like: The training `Dataset`, a `Result` or a `Model`, whose columns this file shares. Others are left out.
        index_base: The index of the first column, 0 or 1. By default it is 1 unless the file has an index 0.
        n_features: The number of columns. By default the greatest index is the last.
        dtype: float64 or float32, for X.
        n_threads: By default, as many as there are cores.
        progress: Whether to show a bar. By default, only after a second in a terminal or notebook.
    """
    return Reader(source, like, index_base, n_features, dtype, n_threads, progress).whole()


def read_libsvm_chunks(source: Source, rows: int = 65_536, **options: Any) -> "Chunks":
    """The same data as pairs (X, y) of so many rows and one width, in bounded memory. The options are `read_libsvm`'s.

    Unless `like`, or `index_base` and `n_features`, say how the columns are numbered, one pass is made to find out.
    """
    return Chunks(Reader(source, **options), checked_count(rows, "rows", 1))


class Reader:
    """One file, and what is known of its numbering. `finite` refuses NaN, and numbers above that size."""

    def __init__(
        self, source: Source, like: Any = None, index_base: int | None = None, n_features: int | None = None,
        dtype: DTypeLike = np.float64, n_threads: int | None = None, progress: bool | None = None,
        finite: float = math.inf,
    ) -> None:  # fmt: skip
        self.source, self.name, self.dtype = source, name_of(source), np.dtype(dtype)
        if like is not None:
            if not hasattr(like, "index_base"):
                raise TypeError(
                    f"like must be what read_libsvm, solve or load_model returned, not {type(like).__name__}"
                )
            if n_features is not None:
                raise ValueError("like sets the number of columns, so n_features cannot be given with it")
            index_base, n_features = like.index_base if index_base is None else index_base, like.n_features
        if self.dtype not in (np.float32, np.float64):
            raise ValueError(f"dtype must be float64 or float32, but it is {self.dtype}")
        self.index_base = None if index_base is None else checked_count(index_base, "index_base", 0, 1)
        self.n_features = None if n_features is None else checked_count(n_features, "n_features", 0, MAX_INDEX + 1)
        self._drops, self._progress, self.guesses = like is not None, progress, index_base is None
        self._threads = Threads.of(None if n_threads is None else checked_count(n_threads, "n_threads", 1, MAX_THREADS))
        self._magnitude = finite if self.dtype == np.float64 else min(finite, float(np.finfo(np.float32).max))
        self.n_dropped = 0  # entries beyond the columns of `like`

    def limits(self) -> Limits:
        base, width = self.index_base, self.n_features
        last = MAX_INDEX if width is None or self._drops else min(width - (base == 0), MAX_INDEX)
        return Limits(base or 0, last, self._magnitude)

    def blocks(self) -> Iterator[Block]:
        """The file's blocks, after the last of which its numbering is settled."""
        lowest, highest = MAX_INDEX, -1
        for block in blocks_of(self.source, self.limits(), self._threads.limit, self._progress):
            lowest, highest = min(lowest, block.lowest_index), max(highest, block.highest_index)
            yield block
        self.settle(lowest, highest)

    def settle(self, lowest: int, highest: int) -> None:
        """Fix the numbering, from the ends of the indices in all of the text."""
        base, width = self.index_base, self.n_features
        if base is None:
            base = min(lowest, 1)
            if width is not None and base and highest >= 0 and (self._drops or highest < width):
                raise ValueError(
                    f"{self.name} has no index 0, so its columns could be numbered from 0 or from 1; "
                    "give the index base that the training data had (index_base, or --index-base)"
                )
            if width is not None and not self._drops and highest - base >= width:
                raise ValueError(f"{self.name} has the indices 0 and {highest}, which {width} columns cannot both hold")
        self.index_base, self.n_features = base, max(highest + 1 - base, 0) if width is None else width

    def whole(self) -> Dataset:
        return self.gathered(self.blocks())

    def gathered(self, blocks: Iterable[Block]) -> Dataset:
        room = sum(block.values.size for block in blocks) if isinstance(blocks, list) else 0
        labels, pointers = _Growing(np.float64, 0), _Growing(np.int64, 1)
        indices, values = _Growing(np.int32, room), _Growing(self.dtype, room)
        pointers.extend(np.zeros(1), 0)
        for block in blocks:
            pointers.extend(block.pointers[1:] + np.int64(indices.size), block.share)
            for array, part in (labels, block.labels), (indices, block.indices), (values, block.values):
                array.extend(part, block.share)
        columns = indices.finished()
        if self.index_base:
            columns -= 1
        X = csr_over(values.finished(), columns, pointers.finished(), self.n_features or 0)
        if self._drops:
            self.n_dropped += drop_beyond(X)
        X.has_canonical_format = True
        return Dataset.of(X, labels.finished(), self.index_base, self.guesses)


class _Growing:
    """An array with room for what the rest of the file is likely to hold, so that little is ever copied twice."""

    def __init__(self, dtype: DTypeLike, room: int) -> None:
        self._array, self.size = np.empty(room, dtype), 0

    def extend(self, part: NDArray[Any], share: float) -> None:
        """`share` is that of the file which has now been read."""
        if (needed := self.size + part.size) > self._array.size:
            room = needed / share * 1.05 if share else needed * 1.5
            if share < 1 / 64:  # too small a sample to stake much memory on
                room = max(room / 32, needed * 1.5)
            self._array, held = np.empty(int(room) + 1, self._array.dtype), self._array[: self.size]
            self._array[: self.size] = held
        self._array[self.size : needed], self.size = part, needed

    def finished(self) -> NDArray[Any]:
        self._array.resize(self.size, refcheck=False)
        return self._array


class Chunks(Iterable[Dataset]):
    """A file's rows, a chunk at a time. Each loop starts again from the top, if the file can seek."""

    def __init__(self, reader: Reader, rows: int) -> None:
        source: Any = reader.source
        self.reader, self.rows, self._is_used = reader, rows, False
        self._drift: Drift | None = None
        self._start = None if is_path(source) or not source.seekable() else source.tell()
        is_pipe = is_path(source) and os.path.exists(source) and not os.path.isfile(source)
        self._repeats = not is_pipe if is_path(source) else source.seekable()
        if reader.index_base is None or reader.n_features is None:
            if not self._repeats:
                raise ValueError(f"{reader.name} can be read only once, so give its index base and number of columns")
            self._survey()
        self.index_base, self.n_features = reader.index_base, reader.n_features

    def _survey(self) -> None:
        drift = Drift()
        for block in self._blocks():
            drift.meet(block.labels)
        self._drift = drift

    def can_and_must_be_mixed(self) -> bool:
        """Whether the file can be read again, and is ordered by its labels. Finding out takes at most one pass."""
        if self._drift is None and self._repeats:
            with contextlib.suppress(ValueError):  # a bad line is reported when its chunk is due
                self._survey()
        return self._drift is not None and self._drift.is_strong

    def _blocks(self) -> Iterator[Block]:
        if self._is_used and not self._repeats:
            raise ValueError(f"{self.reader.name} can be read only once")
        if self._start is not None:
            self.reader.source.seek(self._start)  # type: ignore[union-attr]
        self._is_used = True
        return self.reader.blocks()

    def __iter__(self) -> Iterator[Dataset]:
        held: list[Block] = []
        room = self.rows
        for block in self._blocks():
            first = 0
            while block.labels.size - first >= room:
                yield self.reader.gathered([*held, _rows_of(block, first, first + room)])
                held, first, room = [], first + room, self.rows
            if first < block.labels.size:
                held.append(_rows_of(block, first, block.labels.size))
                room -= block.labels.size - first
        if held:
            yield self.reader.gathered(held)


def _rows_of(block: Block, first: int, last: int) -> Block:
    entries, pointers = slice(block.pointers[first], block.pointers[last]), block.pointers[first : last + 1]
    return block._replace(
        labels=block.labels[first:last], pointers=pointers - pointers[0], indices=block.indices[entries],
        values=block.values[entries], share=0.0,
    )  # fmt: skip
