"""The multiplicative-weights kernel, shared by the entropy map, Hedge and games.

The state is `logs`, renormalised by a shift that keeps the largest near 0. The weights, prior·exp(sharpness·logs), are
derived from it and never fed back, so one that underflows to 0 can still recover. An argument that is None compiles its
work away, and a step of None is 1.
"""

import math
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastopt.elementary import clip
from fastopt.jit import Floats, bits_of, double, formula, from_bits, inline, method

Losses = NDArray[Any] | None

HUGE = sys.float_info.max
# A rate that stays finite when it is changed to base 2.
SHARPEST = HUGE / 2
_ALL_BUT_SIGN = 2**63 - 1
_LONGEST_MOVE = 1e300
_LOG2_E = 1 / math.log(2)
# Adding this rounds to an integer, and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2.0**52
# (2ʳ − 1)/r on [−1/2, 1/2], to rounding error: Taylor's series, shortened in Chebyshev's basis.
_TAYLOR = np.polynomial.Polynomial([math.log(2) ** k / math.factorial(k) for k in range(1, 18)])
_SHORTENED = _TAYLOR.convert(domain=(-0.5, 0.5), kind=np.polynomial.Chebyshev).truncate(10)
_SERIES = tuple(map(float, _SHORTENED.convert(kind=np.polynomial.Polynomial).coef))


@formula
def _weight(exponent: float) -> float:
    """2^exponent, but 0 where that is subnormal and capped where it is huge, in half the time of a full `exp`."""
    c, capped = _SERIES, 900.0 if exponent > 900.0 else exponent
    rounded = capped + _ROUNDER
    r = capped - (rounded - _ROUNDER)
    r2 = r * r
    odd = c[0] + r2 * (c[2] + r2 * (c[4] + r2 * (c[6] + r2 * c[8])))
    even = c[1] + r2 * (c[3] + r2 * (c[5] + r2 * (c[7] + r2 * c[9])))
    power = from_bits(bits_of((1 + r * odd) + r2 * even) + (bits_of(rounded) << 52))
    return power if exponent > -1021.0 else 0.0


@formula
def _ordered(bits: int) -> int:
    """Map a float's bits to an integer in the same order, and back. LLVM vectorises only an integer maximum."""
    return bits ^ ((bits >> 63) & _ALL_BUT_SIGN)


@formula
def _move(step: float | None, loss: float, shift: float) -> float:
    """The shift meets the loss before either meets a logarithm, so a huge loss that all share cancels exactly."""
    if step is None:
        return double(loss) + shift
    return clip(step * double(loss), -_LONGEST_MOVE, _LONGEST_MOVE) + shift


@formula
def _lowered(log: float, move: float) -> float:
    """Kept apart from the loop's sums, which may be reordered."""
    return log - move


@inline
def largest_magnitude(values: NDArray[Any]) -> float:
    """NaN if any value is."""
    largest = 0
    for i in range(values.size):
        largest = max(largest, bits_of(double(values[i])) & _ALL_BUT_SIGN)
    return from_bits(largest)


@inline
def extremes(values: Floats) -> tuple[float, float]:
    least = most = _ordered(bits_of(values[0]))
    for i in range(values.size):
        key = _ordered(bits_of(values[i]))
        least, most = min(least, key), max(most, key)
    return from_bits(_ordered(least)), from_bits(_ordered(most))


@inline
def _top(logs: Floats, losses: Losses, step: float | None) -> float:
    top = _ordered(bits_of(-HUGE))
    for i in range(logs.size):
        log = logs[i]
        if losses is not None:
            log -= _move(step, losses[i], 0.0)
        top = max(top, _ordered(bits_of(log)))
    return from_bits(_ordered(top))


@inline
def _sweep(
    logs: Floats,
    weights: Floats,
    prior: Floats | None,
    played: Floats | None,
    sharpness: float,
    shift: float,
    losses: Losses,
    step: float | None,
    share: float,
) -> tuple[float, float]:
    total = excess = 0.0
    in_base_two = sharpness * _LOG2_E
    for i in range(logs.size):
        if losses is None:
            log = _lowered(logs[i], shift)
        else:
            move, old = _move(step, losses[i], shift), share * weights[i]
            logs[i] = log = _lowered(logs[i], move)
            excess += old * move
            if played is not None:
                played[i] += old
        weight = _weight(in_base_two * log)
        if prior is not None:
            weight *= prior[i]
        weights[i] = weight
        total += weight
    return total, excess


class Experts(NamedTuple):
    """`weights` need not sum to one. `played` adds up the normalised weights of each round."""

    logs: Floats
    weights: Floats
    prior: Floats | None
    played: Floats | None


@method
def top_log(experts: Any, losses: Losses, step: float | None) -> float:
    """The largest of logs − step·losses, or the lowest finite number if all are −∞."""
    return _top(experts.logs, losses, step)


@method
def sweep(
    experts: Any, sharpness: float, shift: float, losses: Losses, step: float | None, share: float
) -> tuple[float, float]:
    """One pass of `reweigh`, which returns its first and last results. With no losses, only the weights change."""
    logs, weights, prior, played = experts
    return _sweep(logs, weights, prior, played, sharpness, shift, losses, step, share)


@method
def lower_logs(experts: Any, shift: float) -> None:
    for i in range(experts.logs.size):
        experts.logs[i] -= shift


@inline
def exponentiate(experts: Any, sharpness: float, top: float) -> float:
    """weights ← prior·exp(sharpness·(logs − top)). Returns their total."""
    return sweep(experts, sharpness, top, None, None, 0.0)[0]


@inline
def recentre(experts: Any, sharpness: float) -> tuple[float, float]:
    """Put the largest logarithm at exactly 0. Returns the weights' total, and how far the logarithms fell."""
    top = top_log(experts, None, None)
    lower_logs(experts, top)
    return exponentiate(experts, sharpness, 0.0), top


@inline
def reweigh(
    experts: Any, sharpness: float, losses: NDArray[Any], step: float | None, share: float, gentle: bool
) -> tuple[float, float, float]:
    """logs ← logs − step·losses − shift, and the weights follow. `share` is what normalises the old weights.

    Returns the new weights' total, the shift, and the mean of step·losses + shift under the old weights. A `gentle`
    round, one known to change no weight by a large factor, saves a pass by shifting only once the total has drifted.
    """
    shift = 0.0 if gentle else top_log(experts, losses, step)
    total, excess = sweep(experts, sharpness, shift, losses, step, share)
    if not 1e-10 < total < 1e15:
        total, rest = recentre(experts, sharpness)
        return total, shift + rest, excess + rest
    return total, shift, excess
