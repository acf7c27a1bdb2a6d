"""A CSR matrix and its labels in one file that is mapped, not read. docs/files.md gives the layout."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np

from fastopt.checks import checked_count
from fastopt.data.validation import canonical_rows
from fastopt.files.atomic import FilePath, check_apart, checked_path, replacing, stream_at
from fastopt.files.dataset import Dataset, checked_labels, csr_over, index_type
from fastopt.files.parser import MAX_INDEX
from fastopt.files.reader import Chunks, Reader, read_libsvm_chunks
from fastopt.files.text import Source

MAGIC = b"fastopt csr\n"
VERSION = 1
_PAGE = 4096
_COPIED_ITEMS = 1 << 20

Piece = tuple[Any, ...]  # labels, pointers, indices and values


def convert_libsvm(source: Source, path: FilePath, **options: Any) -> Dataset:
    """Turn LIBSVM text into a mapped file, in one pass and bounded memory, and open it. Options are `read_libsvm`'s."""
    if options.get("like") is not None:
        return write_mapped(path, read_libsvm_chunks(source, **options))
    return converted(Reader(source, **options), path)


def converted(reader: Reader, path: FilePath) -> Dataset:
    check_apart(path, reader.source)
    pieces = ((*block[:3], block.values.astype(reader.dtype, copy=False)) for block in reader.blocks())
    _write(path, pieces, lambda: (reader.n_features, reader.index_base, reader.guesses))
    return read_mapped(path)


def write_mapped(path: FilePath, chunks: Iterable[tuple[Any, Any]], *, index_base: int | None = None) -> Dataset:
    """Write pairs (X, y) of one width, one after another, as a mapped file, and open it.

    The values are kept as float32 if the first chunk's are. `index_base` is that of the LIBSVM text they came from.
    """
    is_guess = False
    if isinstance(chunks, Chunks):
        check_apart(path, chunks.reader.source)
        if index_base is None:
            index_base, is_guess = chunks.index_base, chunks.reader.guesses
    base = None if index_base is None else checked_count(index_base, "index_base", 0, 1)
    width, dtype = 0, np.dtype(np.float64)

    def pieces() -> Iterator[Piece]:
        nonlocal width, dtype
        for k, chunk in enumerate(chunks):
            if not isinstance(chunk, tuple | list) or len(chunk) != 2:
                raise TypeError("chunks must give pairs (X, y); for one pair, pass [(X, y)]")
            X = canonical_rows(chunk[0])
            if k == 0:
                width, dtype = checked_count(X.shape[1], "the number of columns", 0, MAX_INDEX), X.dtype
            if X.shape[1] != width or X.dtype.itemsize > dtype.itemsize:
                raise ValueError(f"chunk {k} has {X.shape[1]} columns of {X.dtype}, but the first {width} of {dtype}")
            yield checked_labels(chunk[1], X), X.indptr, X.indices + (base or 0), X.data.astype(dtype, copy=False)

    _write(path, pieces(), lambda: (width, base, is_guess))
    return read_mapped(path)


def _write(path: FilePath, pieces: Iterable[Piece], numbering: Callable[[], tuple[Any, Any, bool]]) -> None:
    """The values go straight to their place. The rest wait in temporary files until the width and base are known."""
    if stream_at(checked_path(path)) is not None:
        raise ValueError(f"{path} is not a regular file, so it could not be mapped")
    with replacing(path) as file, contextlib.ExitStack() as stack:
        folder = os.path.dirname(file.name)
        indices, pointers, labels = (stack.enter_context(tempfile.TemporaryFile(dir=folder)) for _ in range(3))
        n_rows, n_entries, item_bytes = 0, 0, 8
        file.seek(_PAGE)
        pointers.write(bytes(8))
        for piece in pieces:
            labels.write(np.ascontiguousarray(piece[0], "<f8").data)
            pointers.write((piece[1][1:].astype("<i8") + n_entries).data)
            indices.write(np.ascontiguousarray(piece[2], "<i4").data)
            file.write(np.ascontiguousarray(piece[3], f"<f{(item_bytes := piece[3].itemsize)}").data)
            n_rows, n_entries = n_rows + piece[0].size, n_entries + piece[3].size
        n_features, base, is_guess = numbering()
        header = {"version": VERSION, "rows": n_rows, "columns": n_features, "entries": n_entries}
        header |= {"value_bytes": item_bytes, "index_base": base, "base_is_guess": is_guess}
        _, *places = _layout(header)
        for spool, spooled, shift, (dtype, offset, _) in zip(
            (indices, pointers, labels), ("<i4", "<i8", "<f8"), (base or 0, 0, 0), places, strict=True
        ):
            file.seek(offset)
            _append(spool, np.dtype(spooled), shift, dtype, file)
        file.truncate(places[-1][2])
        file.seek(0)
        file.write((MAGIC + json.dumps(header).encode()).ljust(_PAGE))


def _append(spool: IO[bytes], spooled: np.dtype[Any], shift: int, dtype: np.dtype[Any], file: IO[bytes]) -> None:
    spool.seek(0)
    while part := spool.read(_COPIED_ITEMS * spooled.itemsize):
        file.write((np.frombuffer(part, spooled) - shift).astype(dtype, copy=False).data)


def _layout(header: dict[str, Any]) -> list[tuple[np.dtype[Any], int, int]]:
    """The type, start and end of the values, indices, pointers and labels."""
    n_rows, n_features, n_entries = (checked_count(header[name], name) for name in ("rows", "columns", "entries"))
    values = np.dtype({4: "<f4", 8: "<f8"}[header["value_bytes"]])
    integers = index_type(n_rows, n_features, n_entries).newbyteorder("<")
    places, end = [], _PAGE
    for dtype, size in (values, n_entries), (integers, n_entries), (integers, n_rows + 1), (np.dtype("<f8"), n_rows):
        start = end + -end % 64
        places.append((dtype, start, end := start + size * dtype.itemsize))
    return places


def read_mapped(path: FilePath) -> Dataset:
    """The pair (X, y) of a mapped file. Both are read-only, and come from the disk as they are used."""
    with checked_path(path).open("rb") as file:
        if not (first_page := file.read(_PAGE)).startswith(MAGIC):
            raise ValueError(f"{path} is not a mapped data set; `fastopt convert` makes one")
        try:
            header = json.loads(first_page.removeprefix(MAGIC))
            places = _layout(header) if header["version"] <= VERSION else []
            base = {None: None, 0: 0, 1: 1}[header["index_base"]] if places else None
        except (ValueError, KeyError, TypeError) as fault:
            raise ValueError(f"{path} has a damaged header ({fault})") from None
        if not places:
            raise ValueError(f"{path} is of version {header['version']}, from a newer fastopt; upgrade to read it")
        content = np.memmap(file, np.uint8, "r")
    if content.size != places[-1][2]:
        raise ValueError(f"{path} is cut short or damaged: it has {content.size:,} bytes, not {places[-1][2]:,}")
    values, indices, pointers, labels = (np.asarray(content[start:end]).view(dtype) for dtype, start, end in places)
    return Dataset.of(
        csr_over(values, indices, pointers, header["columns"]), labels, base, bool(header.get("base_is_guess"))
    )
