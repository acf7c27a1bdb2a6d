"""Find the shuffles behind a Dask collection, since two of them may put the same rows in different orders."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

# The tasks that give a data frame's partitions after a shuffle, sort or merge. An array's `shuffle` has a fixed order.
_SHUFFLED = re.compile("(disk|task|simple|p2p)shuffle-|hashjoinp2p-|broadcastjoin-")


def check_same_order(blocks: dict[str, Sequence[Any]]) -> None:
    """Dask optimises each `.values` alone, so that it shuffles only its own columns, and on its own."""
    if len(blocks) < 2:
        return
    shuffles = {name: _shuffles_of(delayed) for name, delayed in blocks.items()}
    for name in blocks:
        if shuffles[name] != shuffles["X"]:
            raise ValueError(
                f"X and {name} do not come from the same run of a shuffle, sort or merge, so their rows may be in "
                "different orders; call frame = frame.persist() before you take them from it, or pass the frame and "
                "its column without .values or .to_dask_array()"
            )


def _shuffle_at(key: Any) -> str | None:
    return key[0] if isinstance(key, tuple) and _SHUFFLED.match(key[0]) else None


def _shuffles_of(blocks: Sequence[Any]) -> set[str]:
    """The last ones. A value that the first and the last block share, such as a total, sets no order."""
    from dask.core import get_dependencies

    graph = getattr(blocks[0], "dask", {})
    if not any(map(_shuffle_at, graph)):
        return set()
    tasks = dict(graph)

    def sources(some: Iterable[Any], shared: set[Any]) -> set[Any]:
        found, stack = set(), [block.key for block in some]
        while stack:
            if (key := stack.pop()) not in found and (_shuffle_at(key) or key not in shared):
                found.add(key)
                stack += () if _shuffle_at(key) else get_dependencies(tasks, key)
        return found

    shared = sources(blocks[:1], set()) & sources(blocks[-1:], set()) if len(blocks) > 1 else set()
    return {name for key in sources(blocks, shared) if (name := _shuffle_at(key))}
