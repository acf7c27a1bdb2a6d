"""A loss's conjugate and dual step from its value and derivative alone.

Both minimise  loss(y, t) − u·t + give·(t − z)²/2  over t, with no give for the conjugate.
"""

import math

from fastopt.elementary import EPSILON, clip
from fastopt.jit import formula
from fastopt.losses.protocol import Loss, curvature, derivative, value

_MAX_STEPS = 400


@formula
def bracket(
    loss: Loss, y: float, z: float, u: float, give: float, smooth: bool, slack: float
) -> tuple[float, float, float, float]:
    """Scores on each side of the minimiser, as close as rounding allows, and the derivatives there.

    One is infinite if there is no minimiser. With some slack, the minimum need only be known to that share of the fall
    from z.
    """
    low, high, low_slope, high_slope = -math.inf, math.inf, -math.inf, math.inf
    t, last, last_excess, stride, first_stride, first_excess = z, z, 0.0, 0.0, 0.0, 0.0
    for k in range(_MAX_STEPS):
        slope = derivative(loss, y, t)
        excess = slope - u + give * (t - z)
        if abs(excess) <= 4 * EPSILON * (abs(u) + give * (abs(t) + abs(z))):
            return t, t, slope, slope
        if excess < 0 or (t < z and not excess > 0):  # NaN is overflow, so too far
            low, low_slope = t, slope
        else:
            high, high_slope = t, slope
        if high - low == math.inf:
            if k == 0:
                newton = abs(excess) / (give + curvature(loss, y, z) * smooth) * (1 + slack / 2)
                stride = first_stride = min(1 + abs(z) + abs(y), newton)
                first_excess = excess
            else:
                stride *= 4 if k < 30 else 1e4
            after = t + stride if high == math.inf else t - stride
            if not abs(after) < 1e150:
                break
        else:
            close = 2 * EPSILON * (abs(low) + abs(high) + first_stride)
            if high - low <= 2 * close or abs(excess) * (high - low) < slack * abs(first_excess * (t - z)):
                break
            after = t - excess * (t - last) / (excess - last_excess)
            if not smooth and k % 4 < 2:  # the tangents meet at a kink
                rise = value(loss, y, high) - value(loss, y, low)
                after = low + (high_slope * (high - low) - rise) / (high_slope - low_slope)
            inside = low - close <= after <= high + close
            after = clip(after, low + close, high - close) if inside and k % 4 < 3 else (low + high) / 2
        t, last, last_excess = after, t, excess
    return low, high, low_slope, high_slope


@formula
def searched_conjugate(loss: Loss, y: float, u: float, z: float, smooth: bool) -> float:
    """An upper bound, by convexity, which overstates the Fenchel gap at z by a few percent."""
    low, high, low_slope, high_slope = bracket(loss, y, z, u, 0.0, smooth, 0.02 * smooth)
    if high - low == math.inf:
        return 0.0 if u == 0 else math.inf  # no loss is negative
    t, slope = (high, high_slope) if high_slope - u < u - low_slope else (low, low_slope)
    bound = u * t - value(loss, y, t) + abs(u - slope) * (high - low)
    return bound + EPSILON * abs(u * t) if abs(bound) < math.inf else math.inf


@formula
def searched_dual_step(loss: Loss, y: float, z: float, u: float, q: float, smooth: bool) -> float:
    """It lies between two derivatives, and so in the conjugate's domain."""
    low, high, low_slope, high_slope = bracket(loss, y, z, u, 1 / q, smooth, 0.0)
    return clip(u - ((low + high) / 2 - z) / q, low_slope, high_slope) if high - low < math.inf else u


@formula
def newton_dual_step(loss: Loss, y: float, z: float, u: float, q: float, stride: float) -> float:
    """The same to about 1% of its move, for a smooth loss whose curvature hardly changes over `stride`. Else NaN."""
    t = z
    for k in range(5):
        slope, bend = derivative(loss, y, t), curvature(loss, y, t)
        residual, share = z - t - q * (slope - u), 1 / (1 + q * bend)
        if k == 0 and abs(residual * share) <= stride:
            return clip(u + share * (slope - u), min(u, slope), max(u, slope))
        if abs(residual) <= 0.01 * abs(t - z):
            return slope
        t += residual * share
    return math.nan
