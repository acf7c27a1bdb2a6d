"""Elementary functions that LLVM can inline and vectorise; Numba's own are scalar library calls."""

import math

import numpy as np

from fastopt.jit import bits_of, formula, from_bits, replaces

EPSILON = 2.0**-52
TINY = 2.0**-1022
# A centred sum of squares below this share of the plain one is rounding error.
CANCELLED = 1e-13

# ln 2 in two parts; the first has few enough bits that its product with an exponent is exact.
_LN2_HIGH = 2977044471 / 2**32
_LN2_LOW = 1.9082149292705877e-10
# Adding this rounds to an integer, and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2.0**52
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(2, 14))
_ATANH_SERIES = tuple(2 / k for k in range(3, 27, 2))
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))


@formula
def clip(x: float, lower: float, upper: float) -> float:
    """Limit x to an interval. NaN stays NaN."""
    raised = lower if x < lower else x
    return upper if raised > upper else raised


@formula
def soft_threshold(x: float, threshold: float) -> float:
    return x - clip(x, -threshold, threshold)


@formula
def _polynomial(c: tuple[float, ...], x: float) -> float:
    """Twelve coefficients by Estrin's scheme, whose products do not wait for each other."""
    x2 = x * x
    x4 = x2 * x2
    low = (c[0] + c[1] * x) + x2 * (c[2] + c[3] * x)
    middle = (c[4] + c[5] * x) + x2 * (c[6] + c[7] * x)
    high = (c[8] + c[9] * x) + x2 * (c[10] + c[11] * x)
    return low + x4 * (middle + x4 * high)


@formula
def _split_exp(x: float) -> tuple[float, float, float]:
    """(p, a, b) with exp(x) = (1 + p)·a·b. Two powers of two reach past the normal range where one cannot."""
    x = clip(x, -746.0, 710.0)
    rounded = x * (1 / (_LN2_HIGH + _LN2_LOW)) + _ROUNDER
    k = rounded - _ROUNDER
    r = (x - k * _LN2_HIGH) - k * _LN2_LOW
    exponent = bits_of(rounded) - bits_of(_ROUNDER)
    half = exponent >> 1
    p = r + r * r * _polynomial(_EXP_SERIES, r)
    return p, from_bits((half + 1023) << 52), from_bits((exponent - half + 1023) << 52)


@replaces(np.exp)
def exp(x: float) -> float:
    p, a, b = _split_exp(x)
    return (1 + p) * a * b


@replaces(np.expm1)
def expm1(x: float) -> float:
    p, a, b = _split_exp(x)
    return (1 + p) * a * b if x > 40 else p * (a * b) + (a * b - 1)


@replaces(np.log)
def log(x: float) -> float:
    subnormal = x < TINY
    bits = bits_of(x * 2.0**54 if subnormal else x)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    f = from_bits(bits - (exponent << 52)) - 1
    k = float(np.int32(exponent)) - (54.0 if subnormal else 0.0)
    s = f / (2 + f)
    series = f - s * (f - s * s * _polynomial(_ATANH_SERIES, s * s))
    special = -math.inf if x == 0 else (x if x > 0 else math.nan)
    return k * _LN2_HIGH + (series + k * _LN2_LOW) if (x > 0) & (x < math.inf) else special


@replaces(np.log1p)
def log1p(x: float) -> float:
    total = 1 + x
    lost = x - (total - 1)
    return log(total) + (lost / total if abs(lost) > 0 else 0.0)


@formula
def xlogx(x: float) -> float:
    """x log x, continued to 0 at 0."""
    return x * log(TINY if x < TINY else x)
