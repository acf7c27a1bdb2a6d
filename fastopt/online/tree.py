"""A log-sum-exp tree over the experts, in which a round costs O(nonzeros · log experts).

Experts and nodes are slots of one table. A node is to its parent what an expert is to a node: its log is the largest
of its children's, and its prior is the total of their weights. Totals are always summed afresh, so nothing cancels
when the leader collapses. Probability played on a node waits there, since it divides among the children in fixed
proportions until one of them changes.
"""

import math

from fastopt.data.rows import Rows, entry, span
from fastopt.elementary import TINY
from fastopt.jit import Floats, aligned_table, formula, inline, prefetch, signed, unsigned
from fastopt.mirror_maps.multiplicative import Experts, exponentiate, top_log

LOGS, WEIGHTS, PRIOR, PLAYED = range(4)
_FAN = 32
ROOT = _FAN - 1


def new_table(n_experts: int) -> tuple[Floats, int]:
    """An empty table, and the slot of its first expert."""
    first = (ROOT + n_experts // (_FAN - 1)) // 8 * 8 + 8
    table = aligned_table(4, _FAN * (first - ROOT + 1))
    table[LOGS] = -math.inf
    return table, first


@inline
def _parent(slot: int) -> int:
    return slot // _FAN + ROOT - 1


@inline
def _children(node: int) -> tuple[int, int]:
    return _FAN * (node - ROOT + 1), _FAN * (node - ROOT + 2)


@formula
def _part(whole: float, weight: float, total: float) -> float:
    return whole * (weight * (1 / max(total, TINY)))


@inline
def _sum_up(table: Floats, node: int, sharpness: float) -> None:
    start, stop = _children(node)
    children = Experts(table[LOGS, start:stop], table[WEIGHTS, start:stop], table[PRIOR, start:stop], None)
    table[LOGS, node] = top = top_log(children, None, None)
    table[PRIOR, node] = exponentiate(children, sharpness, top)


@inline
def _hand_down(table: Floats, node: int) -> None:
    waiting, total = table[PLAYED, node], table[PRIOR, node]
    if waiting > 0:
        start, stop = _children(node)
        played, weights = table[PLAYED, start:stop], table[WEIGHTS, start:stop]
        for k in range(played.size):
            played[k] += _part(waiting, weights[k], total)
        table[PLAYED, node] = 0.0


@inline
def _prefetch_family(table: Floats, node: int) -> None:
    start, stop = _children(node)
    for row in range(len(table)):
        for slot in range(start, stop, 8):
            prefetch(table, row * table.shape[1] + slot)


@inline
def _open_path(table: Floats, slot: int) -> float:
    """Hand down all that waits above a slot, and return the slot's probability."""
    probability, node = 1.0, ROOT
    while node != slot:
        child = slot
        while _parent(child) != node:
            child = _parent(child)
        _hand_down(table, node)
        probability = _part(probability, table[WEIGHTS, child], table[PRIOR, node])
        node = child
    return probability


@inline
def build(table: Floats, first: int, sharpness: float) -> None:
    for node in range(first - 1, ROOT - 1, -1):
        _sum_up(table, node, sharpness)


@inline
def flush(table: Floats, first: int) -> None:
    for node in range(ROOT, first):
        _hand_down(table, node)


@inline
def play_round(table: Floats, first: int, sharpness: float, rows: Rows, t: int, step: float) -> float:
    """Lower the experts' logs by step times row t. Returns the mean fall under the old weights."""
    start, stop = span(rows, t)
    table[PLAYED, ROOT] += 1
    mean = 0.0
    for position in range(start, stop):
        _prefetch_family(table, _parent(first + signed(entry(rows, position, start)[0])))
    for position in range(start, stop):
        j, loss = entry(rows, position, start)
        mean += _open_path(table, first + signed(j)) * (step * loss)
    for position in range(start, stop):
        j, loss = entry(rows, position, start)
        node = first + signed(j)
        table[LOGS, node] -= step * loss
        # Where this path joins the next entry's, the rest of the climb is left to that one.
        following = (
            first + signed(entry(rows, position + unsigned(1), start)[0]) if position + unsigned(1) < stop else 0
        )
        while node != ROOT:
            node, following = _parent(node), _parent(following) if following > ROOT else 0
            if node == following:
                break
            _sum_up(table, node, sharpness)
    return mean
