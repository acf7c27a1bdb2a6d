"""Arithmetic on long vectors that stays off BLAS, whose threads would spin against ours after every call."""

import math

import numpy as np

from fastopt.jit import Floats, elementwise, frozen, inline

# BLAS keeps shorter vectors on one thread, and is the quicker to call.
_UNTHREADED = 4096


@elementwise
def inner(a: Floats, b: Floats) -> float:
    total = 0.0
    for k in range(a.size):
        total += a[k] * b[k]
    return total


@elementwise
def _combine(target: Floats, keep: float, scale: float, source: Floats) -> None:
    for k in range(target.size):
        target[k] = keep * target[k] + scale * source[k]


@inline
def norm(vector: Floats) -> float:
    """For kernels. It is right even where the squares overflow or underflow."""
    total = 0.0
    for k in range(vector.size):
        total += vector[k] * vector[k]
    if not (total < 1e-280 or total == math.inf):
        return math.sqrt(total)
    largest = total = 0.0
    for k in range(vector.size):
        largest = max(largest, abs(vector[k]))
    for k in range(vector.size):
        total += (vector[k] / largest) ** 2
    return largest * math.sqrt(total) if 0 < largest < math.inf else largest


def dot(a: Floats, b: Floats) -> float:
    return float(a.dot(b)) if a.size < _UNTHREADED or not isinstance(a, np.ndarray) else inner(frozen(a), frozen(b))


def combine(target: Floats, keep: float, scale: float, source: Floats) -> None:
    """target ← keep·target + scale·source, with no temporary."""
    _combine(target, float(keep), float(scale), frozen(source))
