"""A penalty's Fenchel gap from its value and prox alone, in kernels for one coefficient and in Python for many."""

import math
from typing import Any

from fastopt.elementary import EPSILON
from fastopt.jit import formula, method
from fastopt.penalties.protocol import Regulariser

_GROWTH, _MAX_STEPS = 16.0, 40


@method
def term(penalty: Regulariser, j: int, w: Any) -> float:
    raise NotImplementedError


@method
def nearest(penalty: Regulariser, j: int, v: Any, step: float) -> Any:
    """The prox of that term."""
    raise NotImplementedError


@method
def inner(penalty: Regulariser, a: Any, b: Any) -> float:
    return a * b


@formula
def searched_gap(penalty: Regulariser, j: int, w: Any, pull: Any) -> float:
    """How far term(w) − pull·w can fall, by proximal steps that grow until its slope is down to rounding error."""
    start = term(penalty, j, w)
    length, force = math.sqrt(inner(penalty, w, w)), math.sqrt(inner(penalty, pull, pull))
    step = length * length / (length * force + start) if length * (length * force + start) > 1e-200 else 1.0
    point, gain = w, 0.0
    for _ in range(_MAX_STEPS):
        after = nearest(penalty, j, point + step * pull, step)
        moved, size = math.sqrt(inner(penalty, after - point, after - point)), math.sqrt(inner(penalty, after, after))
        if not moved < math.inf:
            break
        gain = max(gain, start - term(penalty, j, after) + inner(penalty, pull, after - w))
        if moved <= 16 * EPSILON * (step * force + length) or (moved <= 4 * EPSILON * size <= EPSILON * step * force):
            return gain + moved / step * size
        point, step = after, step * _GROWTH
    return math.inf
