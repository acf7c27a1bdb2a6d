"""Replace a file all at once, or not at all."""

import contextlib
import errno
import os
import re
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

FilePath = str | os.PathLike[str]

_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(?:dev|proc/self)/fd/(\d+)")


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


def stream_at(path: FilePath) -> FilePath | int | None:
    """What to open in place of replacing: a pipe, a device, or a descriptor, whose file reopening would empty."""
    if found := _DESCRIPTOR.fullmatch(os.fspath(path)):
        return int(found[2] or {"out": 1, "err": 2}[found[1]])
    return path if os.path.exists(path) and not os.path.isfile(path) else None


def check_writable(path: FilePath) -> None:
    """A rename would also go through over a read-only file, or under a name that was meant for a folder."""
    folder, code = os.path.dirname(os.path.realpath(path)), 0
    if os.path.isdir(path) or os.fspath(path).endswith(("/", os.sep)):
        code = errno.EISDIR
    elif stream_at(path) is not None:
        return
    elif not os.fspath(path) or not os.path.isdir(folder):
        code = errno.ENOENT
    elif not all(os.access(name, os.W_OK) for name in (folder, path) if os.path.exists(name)):
        code = errno.EACCES
    if code:
        raise OSError(code, os.strerror(code), os.fspath(path))


def _inherit(partial: Path, old: os.stat_result) -> None:
    """The same people may read the new file. If it cannot have the old group, its own gets no rights."""
    for ids in (-1, old.st_gid), (old.st_uid, -1):
        with contextlib.suppress(OSError, AttributeError):
            os.chown(partial, *ids)
    partial.chmod(stat.S_IMODE(old.st_mode) & ~(stat.S_IRWXG * (partial.stat().st_gid != old.st_gid)))


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once the block has ended well and its bytes are on the disk."""
    given = checked_path(path)
    check_writable(path)
    if (stream := stream_at(given)) is not None:
        with open(stream, "wb", closefd=not isinstance(stream, int)) as file:
            yield file
        return
    target = Path(os.path.realpath(given))
    partial = target.with_name(f".{target.name[:40]}.{uuid.uuid4().hex[:12]}.partial")
    try:
        old = target.stat() if target.exists() else None
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if old else 0o666)) as file:
            if old:
                _inherit(partial, old)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as fault:
        if fault.errno and fault.filename in (None, partial, str(partial)):
            fault.filename = str(given)
        raise
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
