"""What runs on a worker: the steps of a request, for each of its blocks in turn."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

# The key by which a step refers to the part itself.
PART = 0
Merge = Callable[[Any, Any], Any]
CHANGED = "it was lost with its worker, and came back with other data; its source must not change"


class Part:
    """A block's checked data, and the values that steps have made of it. Those stay behind if Dask moves it."""

    def __init__(self, index: int, data: Any) -> None:
        self.index, self.data = index, data
        self.values: dict[int, Any] = {}
        self.lock = threading.Lock()  # an interrupted round may still be running

    def __reduce__(self) -> tuple[Any, ...]:
        return Part, (self.index, self.data)

    def __sizeof__(self) -> int:
        """By which Dask knows to bring tasks to the part, and not the part to them."""
        return self.data.nbytes


class Ref(NamedTuple):
    key: int


class Step(NamedTuple):
    key: int
    function: Callable[..., Any]
    args: tuple[Any, ...]  # each a Ref or a plain value


@dataclasses.dataclass(frozen=True)
class Request:
    steps: list[Step]  # each after those that it refers to
    merges: dict[int, Merge]  # the steps whose values are wanted, and how two blocks' combine
    kept: set[int]  # the values to hold on to afterwards


@dataclasses.dataclass(frozen=True)
class Answer:
    merges: dict[int, Merge]
    totals: dict[int, Any]
    n_parts: int = 0  # that had the values which the request took for granted
    faults: tuple[tuple[int, Exception], ...] = ()


@contextlib.contextmanager
def in_block(index: int) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as fault:
        raise (TypeError if isinstance(fault, TypeError) else ValueError)(f"in block {index}: {fault}") from None


def answer(request: Request, parts: Iterable[Part | Exception]) -> Answer:
    total = Answer(request.merges, {})
    for part in parts:
        if isinstance(part, Exception):  # it passed its checks the first time
            return Answer(request.merges, {}, faults=((0, ValueError(f"{part}; {CHANGED}")),))
        try:
            with part.lock, in_block(part.index), np.errstate(all="ignore"):
                total = merged(total, _answer(request, part))
        except (TypeError, ValueError) as fault:  # the user's mistake, which a worker need not log
            return Answer(request.merges, {}, faults=((part.index, fault.with_traceback(None)),))
    return total


def merged(first: Answer, *others: Answer) -> Answer:
    totals, answers = dict(first.totals), (first, *others)
    for other in others:
        for key, value in other.totals.items():
            totals[key] = first.merges[key](totals[key], value) if key in totals else value
    faults = tuple(fault for one in answers for fault in one.faults)
    return Answer(first.merges, totals, sum(one.n_parts for one in answers), faults)


def _answer(request: Request, part: Part) -> Answer:
    values = part.values
    steps, last_uses, missing = _needed(request, values)
    if missing:
        return Answer(request.merges, {})
    for step in steps:
        args = [(part if arg.key == PART else values[arg.key]) if isinstance(arg, Ref) else arg for arg in step.args]
        values[step.key] = step.function(*args)
        for key in last_uses[step.key]:
            del values[key]
    totals = {key: values[key] for key in request.merges}
    part.values = {key: value for key, value in values.items() if key in request.kept}
    return Answer(request.merges, totals, 1)


def _needed(request: Request, values: dict[int, Any]) -> tuple[Sequence[Step], dict[int, set[int]], set[int]]:
    """The steps to run, the values that each is the last to need, and those that are neither held nor made."""
    lasting = request.kept | request.merges.keys()
    wanted, steps, last_uses = lasting & {step.key for step in request.steps}, [], {}
    for step in reversed(request.steps):
        if step.key in wanted and step.key not in values:
            inputs = {arg.key for arg in step.args if isinstance(arg, Ref)} - {PART}
            last_uses[step.key] = inputs - wanted - lasting
            wanted |= inputs
            steps.append(step)
    return steps[::-1], last_uses, wanted - values.keys() - last_uses.keys()
