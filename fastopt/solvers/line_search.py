"""Move to about where the slope along a direction vanishes, which takes one pass however far that is."""

import math
from collections.abc import Callable
from typing import NamedTuple

from fastopt.backends.base import Backend
from fastopt.jit import Floats
from fastopt.vectors import dot

# The share of its first slope at which a search ends.
_FLAT_ENOUGH = 0.1


class Landing(NamedTuple):
    length: float
    scores: Floats
    dual: Floats
    mean_loss: float


def line_search(
    backend: Backend, z: Floats, mean_loss: float, direction: Floats, first_slope: float,
    penalty_at: Callable[[float], tuple[float, float]], noise: float, is_segment: bool = False,
) -> Landing | None:  # fmt: skip
    """`penalty_at` gives the penalty's rise and slope at a length. A rise in F of up to `noise` counts as none.

    A segment ends at length 1, which is taken if it gains enough, and the penalty may have kinks along it.
    """
    change = backend.product(direction)
    weighted_change = backend.weighted(change)
    length, low, high = 1.0, (0.0, first_slope), (math.inf, math.inf)
    for _ in range(60):
        moved = z + length * change
        u = backend.derivatives(moved)
        rise, slope = penalty_at(length)
        slope += dot(u, weighted_change)
        rise += (reached := backend.value(moved)) - mean_loss
        is_done = abs(slope) <= -_FLAT_ENOUGH * first_slope
        if is_segment and length == 1:
            is_done |= slope < 0 or rise <= _FLAT_ENOUGH * first_slope
        elif is_segment:
            is_done |= high[0] - low[0] < 0.02 * length
        if is_done and rise <= noise:
            return Landing(length, moved, u, reached)
        low, high = ((length, slope), high) if slope < 0 else (low, (length, slope))
        if is_segment and high[0] == math.inf:
            break
        length = _next_length(first_slope, *low, *high)
    return None


def _next_length(first_slope: float, low: float, low_slope: float, high: float, high_slope: float) -> float:
    """A secant step, kept well inside what is known so that the bracket always shrinks."""
    if high == math.inf:
        return low / max(1 - low_slope / first_slope, 0.25)
    share = low_slope / (low_slope - high_slope) if low_slope < high_slope < math.inf else 0.0
    return low + (high - low) * min(max(share, 0.25 if low else 0.05), 0.75 if low else 0.95)
