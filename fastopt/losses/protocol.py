"""What the engine asks of a loss.

A loss is a named tuple of its parameters, with methods named after the functions here. Throughout, y is a row's
target, z its score, and u a dual value: a derivative of the loss, at z or elsewhere.
"""

import enum
import math
from typing import Any

import numpy as np

from fastopt.jit import Floats, method, unsigned

Loss = Any


class Targets(enum.Enum):
    REAL = enum.auto()
    COUNTS = enum.auto()
    SIGNS = enum.auto()
    CLASSES = enum.auto()


@method
def value(loss: Loss, y: float, z: float) -> float:
    """The loss, which is convex in z and never negative."""
    raise NotImplementedError


@method
def derivative(loss: Loss, y: float, z: float) -> float:
    """The derivative in z; at a kink, the subgradient nearest zero."""
    raise NotImplementedError


@method
def curvature(loss: Loss, y: float, z: float) -> float:
    """The second derivative in z, wherever there is one."""
    return 0.0


@method
def conjugate(loss: Loss, y: float, u: float) -> float:
    """The supremum over z of u·z − value(y, z)."""
    raise NotImplementedError


@method
def conjugate_near(loss: Loss, y: float, u: float, z: float) -> float:
    """The same, given a score at which the derivative is about u."""
    return conjugate(loss, y, u)


@method
def dual_step(loss: Loss, y: float, z: float, u: float, q: float) -> float:
    """The v that maximises v·z − conjugate(y, v) − q(v − u)²/2, for q > 0."""
    raise NotImplementedError


# Kernels see a row's `width` scores side by side from position `at`. Only a loss with several scores overrides these.


@method
def width(loss: Loss) -> int:
    return 1


@method
def row_value(loss: Loss, y: float, z: Floats, at: int) -> float:
    return value(loss, y, z[unsigned(at)])


@method
def row_conjugate(loss: Loss, y: float, u: Floats, z: Floats, at: int) -> float:
    return conjugate_near(loss, y, u[unsigned(at)], z[unsigned(at)])


@method
def row_derivative(loss: Loss, y: float, z: Floats, at: int, out: Floats) -> None:
    out[unsigned(at)] = derivative(loss, y, z[unsigned(at)])


@method
def row_implicit_derivative(loss: Loss, y: float, z: Floats, at: int, q: float, out: Floats) -> None:
    """The derivative at the end of a step that lowers the score by q times that derivative. It cannot overshoot."""
    out[unsigned(at)] = dual_step(loss, y, z[unsigned(at)], 0.0, q)


@method
def row_curvature(loss: Loss, y: float, z: Floats, at: int, out: Floats) -> None:
    """Store the Hessian in the scores. With several scores these are the p of diag(p) − p pᵀ."""
    out[unsigned(at)] = curvature(loss, y, z[unsigned(at)])


# The rest run in Python, on whole arrays.


@method
def check_parameters(loss: Loss) -> None:
    """Refuse parameters that make no sense."""


@method
def targets(loss: Loss) -> Targets:
    return Targets.REAL


@method
def is_smooth(loss: Loss) -> bool:
    """Whether the derivative is continuous."""
    return True


@method
def has_constant_curvature(loss: Loss) -> bool:
    return False


@method
def largest_curvature(loss: Loss) -> float:
    return math.inf


@method
def baseline(loss: Loss, y: Floats, weights: Floats, z: Floats) -> float | Floats:
    """A finite constant to add to the scores: the best one if z is zero, and a fair one otherwise."""
    return 0.0


@method
def escape(loss: Loss, y: Floats) -> Floats | None:
    """The sign in which each score can grow for ever with the loss still falling; None if the loss has a minimum."""
    return None


@method
def mean(loss: Loss, z: Floats) -> Floats:
    """The target that the scores predict, or for a loss on labels each label's probability."""
    return z


@method
def gives_mean(loss: Loss) -> bool:
    return hasattr(loss, "mean")


def has_probabilities(loss: Loss) -> bool:
    return targets(loss) in (Targets.SIGNS, Targets.CLASSES) and gives_mean(loss)


def weighted_mean(values: Floats, weights: Floats) -> float:
    """Exact for a constant, which a plain weighted sum is not."""
    pivot = values[weights.argmax()]
    return float(pivot + (weights * (values - pivot)).sum())


def weighted_quantile(values: Floats, weights: Floats, level: float) -> float:
    order = np.argsort(values)
    mass = np.cumsum(weights[order])
    return float(values[order[np.searchsorted(mass, level * mass[-1])]])
