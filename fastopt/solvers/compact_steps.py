"""Newton steps on a small dense copy of the data, as many as it takes in one compiled call.

They minimise a smooth loss plus the penalty's L2 part and the Moreau envelope of the rest of it.
"""

import math
from typing import NamedTuple

from fastopt.backends.per_row import Samples
from fastopt.elementary import CANCELLED, clip, soft_threshold
from fastopt.jit import Floats, Integers, formula, inline, kernel, unsigned
from fastopt.losses.protocol import Loss, curvature, derivative

# The lines of `per_row`. PULL is the weighted dual, BEND the weighted curvature, and GRAM_BEND that in the Gram matrix.
SCORE, DUAL, PULL, BEND, GRAM_BEND, CHANGE, N_ROW_LINES = range(7)
# The lines of `per_unknown`. NEAREST is the prox of the point, and SQUARE its column's mean square.
L1, L2, LOWER, UPPER, POINT, MULTIPLIER, NEAREST, SQUARE, SLOPE, ADDED, DIRECTION, N_UNKNOWN_LINES = range(12)
# The share of its first slope at which a line search ends.
_FLAT_ENOUGH = 0.02
_MAX_TRIALS = 50
# A fall of this share of the objective comes from rounding in the slopes.
_NOISE = 1e-28


class Space(NamedTuple):
    columns: Floats  # the intercept's is last
    scaled: Floats  # room for their curved rows
    curved: Integers
    gram: Floats
    factor: Floats
    per_row: Floats
    per_unknown: Floats


@inline
def _dot(a: Floats, b: Floats, length: int) -> float:
    total = 0.0
    for k in range(unsigned(0), unsigned(length)):
        total += a[k] * b[k]
    return total


@formula
def _enveloped(table: Floats, j: int, x: float, stiffness: float) -> tuple[float, float, bool]:
    """For the L1 term and bounds of unknown j: their envelope's slope at x, their prox, and whether they hold it."""
    l1, stiffness = table[L1, j], stiffness * table[SQUARE, j]
    pull = table[MULTIPLIER, j] + stiffness * x
    unbounded = soft_threshold(pull, l1) / stiffness
    nearest = clip(unbounded, table[LOWER, j], table[UPPER, j])
    return clip(pull, -l1, l1) + stiffness * (unbounded - nearest), nearest, (abs(pull) < l1) | (nearest != unbounded)


@inline
def _make_gram(space: Space) -> None:
    """Its lower half, from the curved rows, unless their curvatures are as they were."""
    bends, made_with, roots, count = space.per_row[BEND], space.per_row[GRAM_BEND], space.per_row[CHANGE], 0
    for i in range(bends.size):
        count += bends[i] != made_with[i]
        made_with[i] = bends[i]
    if not count:
        return
    count = 0
    for i in range(bends.size):
        space.curved[count], roots[count] = i, math.sqrt(bends[i])
        count += bends[i] > 0
    for j in range(len(space.gram)):
        column, scaled = space.columns[j], space.scaled[j]
        for r in range(count):
            scaled[r] = column[unsigned(space.curved[r])] * roots[r]
        for k in range(j + 1):
            space.gram[j, k] = _dot(scaled, space.scaled[k], count)


@inline
def _factorise(space: Space) -> None:
    """Cholesky's factor of the Gram matrix plus a diagonal, with its own diagonal inverted."""
    lower = space.factor
    for j in range(len(lower)):
        line = lower[j]
        for k in range(j):
            line[k] = (space.gram[j, k] - _dot(line, lower[k], k)) * lower[k, k]
        whole = (space.gram[j, j] + space.per_unknown[ADDED, j]) * (1 + CANCELLED)  # definite despite rounding
        line[j] = 1 / math.sqrt(clip(whole - _dot(line, line, j), CANCELLED * whole, math.inf))


@inline
def _solve(space: Space) -> float:
    """Store the direction, and return how steeply the objective falls along it."""
    lower, direction = space.factor, space.per_unknown[DIRECTION]
    for j in range(direction.size):
        direction[j] = (-space.per_unknown[SLOPE, j] - _dot(lower[j], direction, j)) * lower[j, j]
    fall = _dot(direction, direction, direction.size)
    for j in range(direction.size - 1, -1, -1):
        direction[j] = solved = direction[j] * lower[j, j]
        for k in range(j):
            direction[k] -= lower[j, k] * solved
    return fall


@kernel
def _aim(space: Space, stiffness: float, damping: float, goal: float) -> float:
    """Find Newton's direction, its change in the scores and its fall; or return 0 if the slopes meet the goal."""
    table, pulls, change = space.per_unknown, space.per_row[PULL], space.per_row[CHANGE]
    steepness = 0.0
    for j in range(len(space.gram)):
        slope, _, is_held = _enveloped(table, j, table[POINT, j], stiffness)
        table[SLOPE, j] = _dot(space.columns[j], pulls, pulls.size) + table[L2, j] * table[POINT, j] + slope
        table[ADDED, j] = table[L2, j] + (damping + stiffness * is_held) * table[SQUARE, j]
        steepness += table[SLOPE, j] ** 2 / table[SQUARE, j]
    if steepness <= goal:
        return 0.0
    _make_gram(space)
    _factorise(space)
    fall = _solve(space)
    for i in range(change.size):
        change[i] = 0.0
    for j in range(len(space.gram)):
        column, step = space.columns[j], table[DIRECTION, j]
        for i in range(change.size):
            change[i] += step * column[i]
    return fall


@inline
def _slope_at(loss: Loss, samples: Samples, space: Space, stiffness: float, length: float) -> float:
    """The objective's slope so far along the direction. The dual values there are stored."""
    rows, table, total = space.per_row, space.per_unknown, 0.0
    scores, duals, pulls, change = rows[SCORE], rows[DUAL], rows[PULL], rows[CHANGE]
    for i in range(scores.size):
        dual = derivative(loss, samples.y[i], scores[i] + length * change[i])
        duals[i] = dual = dual if samples.weights[i] > 0 else 0.0
        pulls[i] = pull = samples.weights[i] * dual
        total += pull * change[i]
    for j in range(len(space.gram)):
        x = table[POINT, j] + length * table[DIRECTION, j]
        total += table[DIRECTION, j] * (table[L2, j] * x + _enveloped(table, j, x, stiffness)[0])
    return total


@inline
def _search(loss: Loss, samples: Samples, space: Space, stiffness: float, fall: float, objective: float) -> float:
    """About where the slope vanishes, by the Illinois form of false position. With no fall, that is here."""
    low, low_slope, high, high_slope, length, last = 0.0, -fall, math.inf, math.inf, 1.0 if fall > 0 else 0.0, 0.0
    for trial in range(_MAX_TRIALS + 1):
        length = length if trial < _MAX_TRIALS else low
        slope = _slope_at(loss, samples, space, stiffness, length)
        # Far beyond a kink the slope can be slight, though the objective has risen all the way there.
        is_flat = abs(slope) <= _FLAT_ENOUGH * fall and slope * length <= _FLAT_ENOUGH * objective
        if is_flat or length == low or high - low < 1e-3 * low:
            return length
        if slope < 0:
            low, low_slope, high_slope = length, slope, high_slope / (2 if last < 0 else 1)
        else:
            high, high_slope, low_slope = length, slope, low_slope / (2 if last > 0 else 1)
        last, share = slope, low_slope / (low_slope - high_slope)
        if high == math.inf:
            length = low / clip(1 + slope / fall, 0.25, 1.0)
        elif high > 8 * low:
            length = math.sqrt(low * high) if low else high * (share if share > 0.3 else 0.1)
        else:
            length = low + (high - low) * (share if share > 0.01 else 0.3)
    return low


@kernel
def descend(
    loss: Loss, samples: Samples, space: Space, stiffness: float, damping: float, objective: float, goal: float,
    most: int,
) -> int:  # fmt: skip
    """Step until the squared slopes meet the goal, update the multipliers, and return the number of steps.

    The stiffness and damping are curvatures for a column of mean square 1. The objective need only be rough.
    """
    rows, table, fall, n_steps = space.per_row, space.per_unknown, 0.0, 0
    scores, bends, change = rows[SCORE], rows[BEND], rows[CHANGE]
    while True:
        length = _search(loss, samples, space, stiffness, fall, objective)
        if n_steps and not length > 0:
            break
        for j in range(len(space.gram)):
            table[POINT, j] += length * table[DIRECTION, j]
        for i in range(scores.size):
            scores[i] += length * change[i]
            bend = samples.weights[i] * curvature(loss, samples.y[i], scores[i])
            bends[i] = bend if samples.weights[i] > 0 else 0.0
        fall = _aim(space, stiffness, damping, goal if n_steps else 0.0) if n_steps < most else 0.0
        if not fall > _NOISE * objective:
            break
        n_steps += 1
    for j in range(len(space.gram)):
        table[MULTIPLIER, j], table[NEAREST, j], _ = _enveloped(table, j, table[POINT, j], stiffness)
    return n_steps
