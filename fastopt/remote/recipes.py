"""Handles on values that stay with the blocks.

A handle is a recipe: a function, of other handles and of values no larger than the model. Nothing runs until a total is
asked for. One round then takes every step that is due, and the blocks keep the values that still have a handle. A block
that was lost or moved has none, and makes them again from the recipes.

Given no handle, each function here is a plain call, so the same code serves data in this process.
"""

import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol

from fastopt.remote.parts import PART, Answer, Merge, Part, Ref, Request, Step
from fastopt.threads import Threads

_MAX_REPLAYS = 3
_UNKNOWN = object()


class Transport(Protocol):
    n_parts: int
    n_workers: int

    @property
    def threads(self) -> Threads | None:
        """Those of a worker; None if the parts are in this process."""

    def ask(self, request: Request) -> Answer: ...

    def locate(self) -> None:
        """Find out where the parts are now."""


class Node:
    __slots__ = ("args", "function", "key")

    def __init__(self, key: int, function: Callable[..., Any], args: Iterable[Any]) -> None:
        self.key = key
        self.define(function, args)

    def define(self, function: Callable[..., Any], args: Iterable[Any]) -> None:
        self.function, self.args = function, tuple(arg.node if isinstance(arg, Remote) else arg for arg in args)

    def step(self) -> Step:
        return Step(self.key, self.function, tuple(Ref(a.key) if isinstance(a, Node) else a for a in self.args))


class Session:
    """The blocks of one data set, and what they are believed to hold. Dropping it frees them."""

    def __init__(self, transport: Transport) -> None:
        self.transport, self.n_rounds = transport, 0
        self._keys, self._lock = itertools.count(PART + 1), threading.RLock()
        self._held: set[int] = set()
        self._handles: weakref.WeakValueDictionary[int, Remote] = weakref.WeakValueDictionary()
        self._pending: weakref.WeakValueDictionary[int, Total] = weakref.WeakValueDictionary()

    def __reduce__(self) -> Any:
        raise TypeError("a problem on Dask cannot be pickled, since its data stays on the workers; its result can")

    @property
    def part(self) -> "Remote":
        part = Remote.__new__(Remote)
        part.session, part.node = self, Node(PART, Part, ())
        return part

    def add(self, handle: "Remote", function: Callable[..., Any], args: Iterable[Any]) -> None:
        with self._lock:
            handle.session, handle.node = self, Node(next(self._keys), function, args)
            if isinstance(handle, Total):
                self._pending[handle.node.key] = handle
            else:
                self._handles[handle.node.key] = handle

    def redefine(self, handle: "Remote", function: Callable[..., Any], *args: Any) -> None:
        """Give a value a shorter recipe, unless that would make it depend on a later one."""
        with self._lock:
            if all(arg.node.key < handle.node.key for arg in args if isinstance(arg, Remote)):
                handle.node.define(function, args)

    def settle(self, wanted: "Total") -> None:
        """One round for this total, and for every other that is still waited for."""
        with self._lock:
            if wanted.is_known:
                return
            totals = {**self._pending, wanted.node.key: wanted}
            self._pending.clear()
            answer = self._ask(totals)
            for _ in range(_MAX_REPLAYS):
                if answer.faults or answer.n_parts == self.transport.n_parts:
                    break
                self._held = set()
                self.transport.locate()
                answer = self._ask(totals)
            if answer.faults:
                raise _first_fault(answer)
            if answer.n_parts != self.transport.n_parts:
                raise RuntimeError("the blocks kept moving between workers, so a pass over them could not finish")
            for key, total in totals.items():
                total.found = answer.totals[key]

    def _ask(self, totals: dict[int, "Total"]) -> Answer:
        due = _ancestry([total.node for total in totals.values()], self._held)
        there = self._held | {key for key in due if key not in totals}
        live = [handle.node for handle in self._handles.values()]
        waiting = _ancestry(live, there).values()
        kept = there & {node.key for node in [*live, *(a for n in waiting for a in n.args if isinstance(a, Node))]}
        steps = [due[key].step() for key in sorted(due)]
        answer = self.transport.ask(Request(steps, {key: total.merge for key, total in totals.items()}, kept))
        self._held, self.n_rounds = set() if answer.faults else kept, self.n_rounds + 1
        return answer


def _first_fault(answer: Answer) -> Exception:
    """A new exception, since one that a frame of its own traceback refers to would keep the blocks in memory."""
    fault = min(answer.faults, key=operator.itemgetter(0))[1]
    return type(fault)(*fault.args)


def _ancestry(nodes: list[Node], known: Collection[int]) -> dict[int, Node]:
    """These nodes and all that they are made from, short of the known ones."""
    found, stack = {}, list(nodes)
    while stack:
        if (node := stack.pop()).key != PART and node.key not in known and node.key not in found:
            found[node.key] = node
            stack += [arg for arg in node.args if isinstance(arg, Node)]
    return found


class Remote:
    """function(*args) on each block. At least one argument is a handle. The others must not change afterwards."""

    session: Session
    node: Node

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        next(arg for arg in args if isinstance(arg, Remote)).session.add(self, function, args)


class Total(Remote):
    """The blocks' values merged into one. It is found in the next round, whatever that round is for."""

    def __init__(self, merge: Merge, function: Callable[..., Any], *args: Any) -> None:
        self.merge, self.found = merge, _UNKNOWN
        super().__init__(function, *args)

    @property
    def is_known(self) -> bool:
        return self.found is not _UNKNOWN

    def result(self) -> Any:
        self.session.settle(self)
        return self.found


def is_remote(*values: Any) -> bool:
    return any(isinstance(value, Remote) for value in values)


def lazily(function: Callable[..., Any], *args: Any) -> Any:
    return Remote(function, *args) if is_remote(*args) else function(*args)


def reduced(merge: Merge, function: Callable[..., Any], *args: Any) -> Any:
    return Total(merge, function, *args).result() if is_remote(*args) else function(*args)


def summed(function: Callable[..., Any], *args: Any) -> Any:
    return reduced(operator.add, function, *args)


def gathered(function: Callable[..., Any], *args: Any) -> dict[int, Any]:
    """Each block's own small value, in order and by the block's number."""
    if not is_remote(*args):
        return {0: function(*args)}
    part = next(arg for arg in args if isinstance(arg, Remote)).session.part
    return dict(sorted(reduced(operator.or_, _numbered, part, function, *args).items()))


def _numbered(part: Part, function: Callable[..., Any], *args: Any) -> dict[int, Any]:
    return {part.index: function(*args)}
