"""The kernels of online mirror descent.

Round t's loss is loss(yₜ, rowₜ·x) + ridge·‖x‖²/2 + penalty(x). With g its gradient at the point x that was played, and
m its strong convexity, the regret against u is at most the sum of g·(x − u) − m‖x − u‖²/2 and the penalties'
difference. The terms in x alone add up in PAID, and the factor of u, g − m·x, in SLOPES.
"""

import math
from typing import NamedTuple

from fastopt.data.rows import CsrRows, Rows, entry, prefetch_columns, row_add, row_dot, span
from fastopt.jit import Floats, inline, kernel
from fastopt.losses.protocol import Loss, derivative, value
from fastopt.mirror_maps.multiplicative import largest_magnitude
from fastopt.mirror_maps.protocol import Geometry, mirror_step, penalty_at, tangent_norm
from fastopt.penalties.protocol import Regulariser, minimiser
from fastopt.vectors import norm

# The points played add up to played + idle·x, so that a sparse round need not visit every entry.
VECTORS = ("x", "hidden", "played", "slopes", "start", "hidden_start")
X, HIDDEN, PLAYED, SLOPES, START, HIDDEN_START, GRADIENT = range(len(VECTORS) + 1)
# `norm` is the root of the sum of the gradients' squared norms.
TALLY = ("rounds", "loss", "paid", "norm", "eta", "idle")
ROUNDS, LOSS, PAID, NORM, ETA, IDLE = range(len(TALLY))
_LARGEST_STEP = 1e300
# A running sum of the scale loses as many digits as the scale has shrunk by.
_SMALLEST_SCALE = 1e-3


class Linear(NamedTuple):
    """The row is the gradient."""

    def value(self, y: float, z: float) -> float:
        return z

    def derivative(self, y: float, z: float) -> float:
        return 1.0


class LogWealth(NamedTuple):
    """The row holds each asset's closing price over its last."""

    def value(self, y: float, z: float) -> float:
        return -math.log(z)

    def derivative(self, y: float, z: float) -> float:
        return -1 / z


class Rule(NamedTuple):
    """The step is `eta` if that is above 0; or else 1/(convexity·t); or else pace / norm."""

    eta: float
    convexity: float
    pace: float
    ridge: float
    from_start: bool  # dual averaging: step from the start, along the sum of the gradients


@kernel
def _next_step(rule: Rule, tally: Floats, gradient_norm: float) -> float:
    if rule.pace > 0:
        tally[NORM] = math.hypot(tally[NORM], gradient_norm)
        tally[ETA] = min(rule.pace / tally[NORM], _LARGEST_STEP) if tally[NORM] > 0 else 0.0
    else:
        tally[ETA] = rule.eta if rule.eta > 0 else 1 / (rule.convexity * tally[ROUNDS])
    return tally[ETA]


@inline
def _charge(
    loss: Loss, rule: Rule, tally: Floats, y: float, z: float, square: float, penalty: float
) -> tuple[float, float]:
    """Count a round with score z at a point of this squared norm. Returns its loss, and the derivative in z."""
    cost, slope = value(loss, y, z) + rule.ridge * square / 2 + penalty, derivative(loss, y, z)
    tally[ROUNDS] += 1
    tally[LOSS] += cost
    tally[PAID] += slope * z + (rule.ridge - rule.convexity / 2) * square + penalty
    return cost, slope


@kernel
def _observe(
    loss: Loss, rule: Rule, table: Floats, tally: Floats, rows: Rows, t: int, y: float, penalty: float
) -> float:
    """Count round t, and leave its gradient in the table."""
    x, played, slopes, gradient = table[X], table[PLAYED], table[SLOPES], table[GRADIENT]
    square = norm(x) ** 2 if rule.convexity > 0 else 0.0
    cost, slope = _charge(loss, rule, tally, y, row_dot(rows, t, x), square, penalty)
    ridge, convexity, times = rule.ridge, rule.convexity, 1 + tally[IDLE]
    for j in range(x.size):
        gradient[j] = ridge * x[j]
        played[j] += times * x[j]
    tally[IDLE] = 0.0
    row_add(rows, t, slope, gradient)
    for j in range(x.size):
        slopes[j] += gradient[j] - convexity * x[j]
    return cost


@kernel
def _copy(target: Floats, source: Floats) -> None:
    for j in range(target.size):
        target[j] = source[j]


@kernel
def play(
    geometry: Geometry,
    loss: Loss,
    rule: Rule,
    table: Floats,
    tally: Floats,
    rows: Rows,
    y: Floats,
    first: int,
    last: int,
    losses: Floats,
    points: Floats,
) -> None:
    """Every loop over entries is in another kernel, so Python can run this one around a map that is not compiled."""
    x, hidden, gradient = table[X], table[HIDDEN], table[GRADIENT]
    for t in range(first, last):
        if points.size:
            _copy(points[t], x)
        losses[t] = _observe(loss, rule, table, tally, rows, t, y[t], penalty_at(geometry, x))
        eta = _next_step(rule, tally, tangent_norm(geometry, gradient) if rule.pace > 0 else 0.0)
        if eta > 0:
            if rule.from_start:
                _copy(x, table[START])
                _copy(hidden, table[HIDDEN_START])
            mirror_step(geometry, x, hidden, table[SLOPES] if rule.from_start else gradient, eta)


@kernel
def is_sound(table: Floats, tally: Floats) -> bool:
    """Whether nothing has overflowed or become NaN."""
    sizes = largest_magnitude(table[X]), largest_magnitude(table[PLAYED]), largest_magnitude(table[SLOPES])
    return sizes[0] < math.inf and sizes[1] < math.inf and sizes[2] < math.inf and largest_magnitude(tally) < math.inf


@inline
def _fold(table: Floats, tally: Floats, scale: float) -> None:
    x, played, idle = table[X], table[PLAYED], tally[IDLE]
    for j in range(x.size):
        played[j] += idle * x[j]
        x[j] *= scale
    tally[IDLE] = 0.0


@kernel
def play_sparse(
    box: Regulariser,
    l2: float,
    loss: Loss,
    rule: Rule,
    table: Floats,
    tally: Floats,
    rows: CsrRows,
    y: Floats,
    first: int,
    last: int,
    losses: Floats,
) -> None:
    """The Euclidean step at O(nonzeros) a round: in a box, or unbounded and shrunk by the ridge or an L2 penalty.

    The point is scale·x until the call ends.
    """
    x, played, slopes, row = table[X], table[PLAYED], table[SLOPES], table[GRADIENT]
    shrinks = rule.ridge + l2 > 0
    scale, square = 1.0, norm(x) ** 2 if shrinks else 0.0
    for t in range(first, last):
        for part in (X, PLAYED, SLOPES, GRADIENT):
            prefetch_columns(rows, min(t + 2, last - 1), table[part], 1)
        start, stop = span(rows, t)
        for position in range(start, stop):
            row[entry(rows, position, start)[0]] = 0.0
        row_add(rows, t, 1.0, row)  # which merges repeated entries
        z, size = scale * row_dot(rows, t, x), scale * scale * square
        losses[t], slope = _charge(loss, rule, tally, y[t], z, size, l2 * size / 2)
        tally[IDLE] += scale
        eta = _next_step(rule, tally, abs(slope) * math.sqrt(abs(row_dot(rows, t, row))) if rule.pace > 0 else 0.0)
        scale *= (1 - eta * rule.ridge) / (1 + eta * l2)
        if scale < _SMALLEST_SCALE:
            _fold(table, tally, scale)
            scale, square = 1.0, norm(x) ** 2
        pull, idle = eta * slope / ((1 + eta * l2) * scale), tally[IDLE]
        for position in range(start, stop if slope != 0 else start):
            j = entry(rows, position, start)[0]
            old, new = x[j], minimiser(box, j, x[j] - pull * row[j], 1.0)
            slopes[j] += slope * row[j]
            played[j] -= idle * (new - old)
            square += (new - old) * (new + old) if shrinks else 0.0
            x[j], row[j] = new, 0.0
    if shrinks:
        _fold(table, tally, scale)
