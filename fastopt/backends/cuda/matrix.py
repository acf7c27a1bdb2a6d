"""A matrix on the GPU, and the one kernel that reads it.

A group of threads takes a row. Together they find its scores, the first turns those into pulls, and together they add
the row times its pulls to a total. So the row comes from memory once, in coalesced reads.

The additions are atomic, which needs no copy by columns. Very frequent features would make them queue, so blocks add
into different copies of the total, as many as stay in the cache.
"""

import math
from typing import Any, NamedTuple

from fastopt.backends.cuda import runtime
from fastopt.backends.cuda.arguments import View, resident
from fastopt.backends.cuda.device import MOST_BLOCKS, Device, blocks_for
from fastopt.backends.cuda.runtime import atomic_add, device_function, exchange, meet, place
from fastopt.backends.cuda.vector import Vector
from fastopt.data.matrix import Matrix
from fastopt.data.rows import MappedRows, Mapping, Rows, entry, span
from fastopt.jit import Floats, method, signed, unsigned

# So many entries are loaded at once by each thread, to keep the memory busy.
_IN_FLIGHT = 4
_CACHED_NUMBERS, _MOST_COPIES = 1 << 21, 256
# Rows differ in length, so passes are cut finer than other kernels.
_MOST_BLOCKS = MOST_BLOCKS if runtime.SIMULATED else 8 * MOST_BLOCKS

Response = Any


@method
def respond(response: Response, i: int, z: Floats, pulls: Floats) -> None:
    """Turn row i's scores into its pulls."""


class _Given(NamedTuple):
    """The pulls are there already, or none are wanted."""


class _Plan(NamedTuple):
    """An empty view leaves out its step."""

    n_visits: int
    order: View  # the rows to visit, if not all in turn
    width: int
    group: int  # the threads that share a row
    across: int  # how many of them take different scores
    x: View
    offset: View
    z: View
    pulls: View
    totals: View
    size: int  # of a point
    batch_size: int  # of the visits that have a total to themselves; 0 if all the totals are copies of one
    intercept: float  # what its column holds


class _Seat(NamedTuple):
    """A thread's first score and first entry in its group's row, and the step to its next entry."""

    score: int
    entry: int
    step: int


# A `range` with a step costs a 64-bit division, so these loops count for themselves.


@device_function
def _gather(rows: Rows, plan: _Plan, i: int, seat: _Seat, k: int) -> float:
    """This thread's part of row i's product with the coefficients of score k."""
    start, stop = span(rows, i)
    position, last, total = signed(start) + seat.entry, signed(stop) - 1, 0.0
    while position <= last:
        for _ in range(_IN_FLIGHT):
            j, value = entry(rows, unsigned(min(position, last)), start)
            coefficient = plan.x.buffer[unsigned(plan.x.start + signed(j) * plan.width + k)]
            total += (value if position <= last else 0.0) * coefficient
            position += seat.step
    return total


@device_function
def _store_scores(rows: Rows, plan: _Plan, i: int, visit: int, seat: _Seat, busy: bool) -> None:
    lowest = 0
    while lowest < plan.width:
        k, distance = lowest + seat.score, plan.group >> 1
        score = _gather(rows, plan, i, seat, k) if busy and k < plan.width else 0.0
        while distance >= plan.across:
            score += exchange(score, distance)
            distance >>= 1
        if busy and k < plan.width and seat.entry == 0:
            score += plan.x.buffer[plan.x.start + plan.size - plan.width + k]
            shift = plan.offset.buffer[plan.offset.start + i * plan.width + k] if plan.offset.size else 0.0
            plan.z.buffer[plan.z.start + visit * plan.width + k] = score + shift
        lowest += plan.across


@device_function
def _scatter(rows: Rows, plan: _Plan, i: int, seat: _Seat, pull: float, to: int) -> None:
    start, stop = span(rows, i)
    position = signed(start) + seat.entry
    while position < signed(stop):
        j, value = entry(rows, unsigned(position), start)
        atomic_add(plan.totals.buffer, unsigned(to + signed(j) * plan.width), pull * value)
        position += seat.step
    if seat.entry == 0 and plan.intercept != 0:
        atomic_add(plan.totals.buffer, unsigned(to + plan.size - plan.width), pull * plan.intercept)


@device_function
def _add_row(rows: Rows, plan: _Plan, i: int, visit: int, seat: _Seat, total: int) -> None:
    k = seat.score
    while k < plan.width:
        pull = plan.pulls.buffer[plan.pulls.start + visit * plan.width + k]
        if pull != 0:
            _scatter(rows, plan, i, seat, pull, plan.totals.start + total * plan.size + k)
        k += plan.across


def _visit(rows: Rows, plan: _Plan, response: Response) -> None:
    rank, block_size, block, n_blocks = place()
    lane, own_group, n_groups = rank % plan.group, rank // plan.group, block_size // plan.group
    seat = _Seat(lane % plan.across, lane // plan.across, plan.group // plan.across)
    own_copy, earliest = block % max(plan.totals.size // plan.size, 1), block * n_groups
    # Every thread of a block takes every turn, busy or not, since they wait for each other.
    while earliest < plan.n_visits:
        busy = earliest + own_group < plan.n_visits
        visit = earliest + own_group if busy else earliest
        i = signed(plan.order.buffer[plan.order.start + visit]) if plan.order.size else visit
        if plan.x.size:
            _store_scores(rows, plan, i, visit, seat, busy)
        if plan.x.size and plan.totals.size:
            meet()
            if busy and lane == 0:
                z, pulls = plan.z.start + visit * plan.width, plan.pulls.start + visit * plan.width
                respond(response, i, plan.z.buffer[z : z + plan.width], plan.pulls.buffer[pulls : pulls + plan.width])
            meet()
        if busy and plan.totals.size:
            _add_row(rows, plan, i, visit, seat, visit // plan.batch_size if plan.batch_size else own_copy)
        earliest += n_blocks * n_groups


def _lanes_for(n_items: float) -> int:
    return min(1 << (max(math.ceil(n_items), 1) - 1).bit_length(), runtime.WARP)


class DeviceMatrix:
    """It keeps no hold on the host's matrix, so that it can be dropped along with it."""

    def __init__(self, matrix: Matrix) -> None:
        self._rows, (self._n_rows, self._n_features) = resident(matrix.by_rows.lines, runtime.upload), matrix.shape
        self._n_entries = matrix.n_entries

    def scores(self, x: Vector, offset: Vector | None = None) -> Vector:
        z = Vector(x.device, (self._n_rows * x.size // (self._n_features + 1),))
        self.visit(x.device, x=x, offset=offset, z=z)
        return z

    def totals(self, pulls: Vector, intercept: float, **more: Any) -> Vector:
        """The sum of the rows times their pulls, which are given or, with `visit`'s x, z and response, found."""
        width = pulls.size // self._n_rows
        size = (self._n_features + 1) * width
        n_copies = max(min(_CACHED_NUMBERS // size, _MOST_COPIES, self._n_entries * width // (8 * size)), 1)
        totals = Vector.zeros(pulls.device, (n_copies, size))
        self.visit(pulls.device, pulls=pulls, totals=totals, intercept=intercept, **more)
        return totals.sum(axis=0) if n_copies > 1 else totals[0]

    def visit(
        self, device: Device, response: Response = None, mapping: Mapping | None = None, batch_size: int = 0,
        intercept: float = 0.0, **vectors: Vector | None,
    ) -> None:  # fmt: skip
        """Launch the kernel, with the vectors named in `_Plan`."""
        names = "order", "x", "offset", "z", "pulls", "totals"
        views = {name: getattr(vectors.get(name), "kernel_view", device.nothing) for name in names}
        n_visits = views["order"].size or self._n_rows
        width = max(views["z"].size, views["pulls"].size) // n_visits
        across = _lanes_for(width)
        group = min(across * _lanes_for(self._n_entries / self._n_rows / _IN_FLIGHT), runtime.WARP)
        plan = _Plan(
            n_visits=n_visits, width=width, group=group, across=across, size=(self._n_features + 1) * width,
            batch_size=batch_size, intercept=float(intercept), **views,
        )  # fmt: skip
        rows = self._rows if mapping is None else MappedRows(self._rows, mapping)
        n_blocks = blocks_for(n_visits * group, _MOST_BLOCKS)
        device.launch(_visit, n_blocks, rows, plan, _Given() if response is None else response)
