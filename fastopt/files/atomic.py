"""Replace a file all at once, or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

FilePath = str | os.PathLike[str]


def checked_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be the name of a file, not {type(path).__name__}")
    return Path(path)


def check_apart(output: FilePath, *inputs: Any) -> None:
    """Refuse to write over an input, under whatever name. An input is a path or a file object."""
    for source in inputs:
        with contextlib.suppress(OSError, AttributeError):
            status = os.stat(source if isinstance(source, str | os.PathLike) else source.fileno())
            if os.path.isfile(output) and os.path.samestat(os.stat(output), status):
                raise ValueError(f"{output} is an input, so it cannot also be the output")


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once the block has ended well and its bytes are on the disk."""
    given = checked_path(path)
    # A pipe or a device must not be replaced, nor a file that the shell has open for this process.
    if (given.exists() and not given.is_file()) or str(given).startswith(("/dev/std", "/dev/fd/")):
        with given.open("wb") as file:
            yield file
        return
    target = Path(os.path.realpath(given))
    partial = target.with_name(f".{target.name[:40]}.{uuid.uuid4().hex[:12]}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as fault:
        if fault.errno and fault.filename in (None, str(partial)):
            fault.filename = str(given)
        raise
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
