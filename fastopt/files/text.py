"""Open a LIBSVM file, and parse it block by block on several threads."""

import bz2
import collections
import contextlib
import gzip
import lzma
import os
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO, Any, NoReturn, TypeVar

from fastopt.files.atomic import FilePath
from fastopt.files.decimals import PADDING
from fastopt.files.parser import BadLine, Block, Limits, count_lines, parse
from fastopt.progress import Progress

Source = FilePath | IO[Any]
Output = TypeVar("Output")

COMPRESSIONS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
MAX_LINE_BYTES = 1 << 30
# A block's text and rows stay in a core's cache.
BLOCK_BYTES = 1 << 20
# One thread reads and gathers, and cannot keep more than this many busy.
MAX_WORKERS = 8


def is_path(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike) and not hasattr(source, "readline") and not hasattr(source, "write"):
        raise TypeError(f"expected the name of a file or a file object, not {type(source).__name__}")
    return isinstance(source, str | os.PathLike)


def name_of(source: Any) -> str:
    name = source if is_path(source) else getattr(source, "name", None)
    return os.fspath(name) if name and isinstance(name, str | os.PathLike) else "the file"


def compression_of(source: Any) -> Any:
    """The library that the end of a path names, if any."""
    return COMPRESSIONS.get(Path(source).suffix.lower()) if is_path(source) else None


def in_order(tasks: Iterable[Callable[[], Output]], n_threads: int) -> Generator[Output, None, None]:
    """What the tasks return. Threads work a few tasks ahead, while the caller makes more and takes the results."""
    tasks, n_workers = iter(tasks), min(n_threads, MAX_WORKERS)
    for task in tasks:  # a small job needs no threads
        yield task()
        if n_workers > 1:
            break
    with ThreadPoolExecutor(n_workers, "fastopt") as pool:
        running: collections.deque[Future[Output]] = collections.deque()
        for task in tasks:
            running.append(pool.submit(task))
            if len(running) > 2 * n_workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def blocks_of(source: Any, limits: Limits, n_threads: int, progress: bool | None = False) -> Iterator[Block]:
    """The rows of a file, in order."""
    with contextlib.ExitStack() as stack:
        stream, size, n_lines, n_rows = source, 0, 0, 0
        if is_path(source):
            stream = file = stack.enter_context(open(source, "rb"))
            if library := compression_of(source):
                stream = stack.enter_context(library.open(file))
            size = os.path.getsize(source) if file.seekable() else 0
        bar = stack.enter_context(contextlib.closing(Progress(progress)))
        tasks = _parses(stream, limits, lambda: file.tell() / size if size else 0.0)
        try:
            for block in stack.enter_context(contextlib.closing(in_order(tasks, n_threads))):
                n_lines, n_rows = n_lines + block.n_lines, n_rows + block.labels.size
                bar.show("reading", block.share, f"{n_rows:,} rows")
                yield block
        except BadLine as fault:
            raise ValueError(f"{name_of(source)}, line {n_lines + fault.args[0] + 1}: {fault.args[1]}") from None


def _parses(stream: IO[Any], limits: Limits, share: Callable[[], float]) -> Iterator[Callable[[], Block]]:
    """A task for each block of whole lines."""
    read = getattr(stream, "read1", stream.read)  # `read` would lose what it had before a fault
    while True:
        parts, room = [], BLOCK_BYTES
        try:
            while room > 0 and (part := read(room)):
                parts.append(_encoded(part))
                room -= len(part)
            if not parts:
                return
            if len(rest := _encoded(stream.readline(MAX_LINE_BYTES))) >= MAX_LINE_BYTES:
                yield partial(_refuse, parts, f"it is longer than the limit of {MAX_LINE_BYTES:,} bytes")
                return
        except (EOFError, OSError, UnicodeError, lzma.LZMAError, zlib.error) as fault:
            yield partial(_refuse, parts, f"the file is cut short or damaged ({fault})")
            return
        yield partial(parse, b"".join([*parts, rest, PADDING]), limits, share())


def _refuse(parts: list[bytes], cause: str) -> NoReturn:
    """A fault in reading waits its turn among the tasks, so that the lines before it are counted."""
    raise BadLine(count_lines(b"".join(parts)), cause)


def _encoded(part: str | bytes) -> bytes:
    return part.encode() if isinstance(part, str) else part
