"""Read LIBSVM files on Dask's workers, under one numbering of their columns."""

import errno
import glob
import io
import itertools
import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from fastopt.checks import checked_count
from fastopt.data.blocks import stacked
from fastopt.files.atomic import FilePath
from fastopt.files.dataset import Dataset
from fastopt.files.parser import MAX_INDEX, Block, Limits
from fastopt.files.reader import Reader
from fastopt.files.text import blocks_of, compression_of
from fastopt.remote.rounds import held

BLOCK_BYTES = 64 << 20


def read_libsvm_dask(
    paths: FilePath | Iterable[FilePath],
    *,
    block_bytes: int = BLOCK_BYTES,
    like: Any = None,
    index_base: int | None = None,
    n_features: int | None = None,
    dtype: DTypeLike = np.float64,
) -> Dataset:
    """Read LIBSVM text as Dask arrays (X, y), with blocks of CSR that are parsed once and kept on the workers.

    Args:
        paths: A file, a folder of shards or a pattern such as "part-*.svm", or a list of these. This process and every
            worker must see them at the same paths.
        block_bytes: How much of a file makes a block. A compressed file is one block.
        like: As for `read_libsvm`.
        index_base: By default it is 1 unless any of the files has an index 0.
        n_features: By default the greatest index in any of the files is the last.
        dtype: float64 or float32, for X.
    """
    files = shard_files(paths)
    return read_shards(files, Reader(files[0], like, index_base, n_features, dtype), block_bytes)


def shard_files(paths: FilePath | Iterable[FilePath]) -> list[str]:
    """A folder's files that begin with . or _ are taken for notes on the others."""
    files: list[str] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = os.fspath(given)
        pattern = os.path.join(glob.escape(path), "[!._]*") if os.path.isdir(path) else path
        if not (found := [path] if os.path.isfile(path) else list(filter(os.path.isfile, glob.glob(pattern)))):
            raise FileNotFoundError(errno.ENOENT, "no such file, folder of files or pattern", path)
        files += sorted(map(os.path.abspath, found), key=_in_natural_order)
    if not files:
        raise ValueError("paths must name at least one file")
    return files


def _in_natural_order(path: str) -> list[Any]:
    """So that part-2 comes before part-10."""
    return [int(word) if k % 2 else word for k, word in enumerate(re.split("([0-9]+)", path))]


class _Piece(NamedTuple):
    """The lines of a file that begin in a range of bytes. With no end, it is the whole file."""

    path: str
    start: int
    stop: int | None


def read_shards(files: list[str], reader: Reader, block_bytes: int = BLOCK_BYTES) -> Dataset:
    """The reader says what is known of the numbering."""
    import dask

    pieces = [piece for path in files for piece in _pieces(path, checked_count(block_bytes, "block_bytes", 1))]
    parse = dask.delayed(_parsed, pure=False)  # a file may have changed since it was last read
    parsed, summaries = held([parse(*piece, reader.limits()) for piece in pieces], _summary)
    _refuse_first_fault(pieces, summaries)
    lengths, _, lowest, highest = zip(*summaries, strict=True)
    reader.name = files[0] if len(files) == 1 else f"the set of {len(files)} files from {files[0]}"
    reader.settle(min(lowest), max(highest))

    pairs = [dask.delayed(_numbered)(reader, blocks) for blocks in parsed]
    no_rows = sp.csr_array((0, 0), dtype=reader.dtype)
    X = stacked([pair[0] for pair in pairs], lengths, (reader.n_features or 0,), no_rows)
    y = stacked([pair[1] for pair in pairs], lengths, (), np.empty(0))
    X, y = dask.persist(X, y, optimize_graph=False)
    return Dataset.of(X, y, reader.index_base, reader.guesses)


def _pieces(path: str, block_bytes: int) -> list[_Piece]:
    if compression_of(path) or (size := os.path.getsize(path)) <= block_bytes:
        return [_Piece(path, 0, None)]
    n_pieces = -(-size // block_bytes)
    return [_Piece(path, *ends) for ends in itertools.pairwise(size * k // n_pieces for k in range(n_pieces + 1))]


def _parsed(path: str, start: int, stop: int | None, limits: Limits) -> list[Block] | str:
    """The rows, or what is wrong with them."""
    source: Any = path
    if stop is not None:
        with open(path, "rb") as file:
            ends = []
            for end in start, stop:
                file.seek(max(end - 1, 0))
                ends.append(end and end - 1 + len(file.readline()))
            file.seek(ends[0])
            source = io.BytesIO(file.read(ends[1] - ends[0]))
            source.name = path
    try:
        return list(blocks_of(source, limits, 1))
    except ValueError as fault:
        return str(fault)


def _summary(blocks: list[Block] | str) -> Any:
    """The numbers of rows and lines, and the lowest and highest index."""
    if isinstance(blocks, str):
        return blocks
    lowest, highest = [block.lowest_index for block in blocks], [block.highest_index for block in blocks]
    counts = sum(block.labels.size for block in blocks), sum(block.n_lines for block in blocks)
    return *counts, min(lowest, default=MAX_INDEX), max(highest, default=-1)


def _refuse_first_fault(pieces: list[_Piece], summaries: list[Any]) -> None:
    """A piece counts lines from its own start."""
    n_lines = 0
    for piece, summary in zip(pieces, summaries, strict=True):
        n_lines *= piece.start > 0
        if isinstance(summary, str):
            line, cause = summary.removeprefix(f"{piece.path}, line ").split(":", 1)
            raise ValueError(f"{piece.path}, line {n_lines + int(line)}:{cause}")
        n_lines += summary[1]


def _numbered(reader: Reader, blocks: list[Block]) -> tuple[Any, Any]:
    X, y = reader.gathered([block._replace(share=0.0) for block in blocks])
    return X, y
