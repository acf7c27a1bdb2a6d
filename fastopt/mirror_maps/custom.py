"""The user's own mirror map."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastopt.checks import checked_number
from fastopt.jit import Floats, calls_user, is_compiled
from fastopt.mirror_maps.protocol import MirrorMap, euclidean_norm, finite_vector
from fastopt.vectors import dot


@calls_user
def _step(to_dual: Any, to_primal: Any, x: Floats, gradient: Floats, eta: float) -> None:
    dual = np.asarray(to_dual(x))
    if dual.shape != x.shape:
        raise ValueError("the mirror map's gradient must return an array of its argument's shape")
    point = np.asarray(to_primal(dual - eta * gradient))
    if point.shape != x.shape:
        raise ValueError("the mirror map's inverse must return an array of its argument's shape")
    x[:] = point


@calls_user
def _measure(norm: Any, gradient: Floats) -> float:
    return float(norm(gradient))


class CustomGeometry(NamedTuple):
    """The hidden vector is not used. Without `interpreted`, Numba would take the functions for a list of one type."""

    to_dual: Any
    to_primal: Any
    norm: Any
    interpreted: bool

    def mirror_step(self, x: Floats, hidden: Floats, gradient: Floats, eta: float) -> None:
        _step(self.to_dual, self.to_primal, x, gradient, eta)

    def dual_norm(self, gradient: Floats) -> float:
        return _measure(self.norm, gradient)

    def is_interpreted(self) -> bool:
        return self.interpreted


@dataclass(frozen=True)
class CustomMap(MirrorMap):
    """A map given by functions of a vector, which must not change or keep their argument.

    If `gradient`, `inverse` and any `norm` are decorated with `numba.njit`, the whole loop is compiled around them.

    Args:
        potential: Φ(x).
        gradient: ∇Φ(x).
        inverse: The x in the set that maximises θ·x − Φ(x), given θ. With no constraint, the inverse of ∇Φ.
        strong_convexity: Of Φ, in the norm whose dual is `norm`.
        norm: The norm of a gradient; by default the Euclidean one.
        span: The largest value of Φ on the set, less its smallest.
        support: The largest θ·x on the set, given θ. Without it the set is taken to be unbounded.
    """

    potential: Callable[[Floats], float]
    gradient: Callable[[Floats], Floats]
    inverse: Callable[[Floats], Floats]
    _: KW_ONLY
    strong_convexity: float = 1.0
    norm: Callable[[Floats], float] | None = None
    span: float | None = None
    support: Callable[[Floats], float] | None = None

    def __post_init__(self) -> None:
        for name in ("potential", "gradient", "inverse", "norm", "support"):
            function = getattr(self, name)
            if not callable(function) and not (function is None and name in ("norm", "support")):
                raise TypeError(f"{name} must be a function, not {function!r}")
        self.__dict__["strong_convexity"] = checked_number(self.strong_convexity, "strong_convexity", strict=True)
        if self.span is not None:
            checked_number(self.span, "span")

    def bind(self, size: int) -> CustomGeometry:
        functions = self.gradient, self.inverse, self.norm or euclidean_norm
        return CustomGeometry(*functions, not all(map(is_compiled, functions)))

    def start(self, size: int) -> Floats:
        return finite_vector(self.inverse(np.zeros(size)), "the mirror map's inverse at 0", size)

    def checked_start(self, start: ArrayLike, size: int) -> Floats:
        slope = self.to_dual(finite_vector(start, "start", size))
        return finite_vector(self.inverse(slope), "the mirror map's inverse at the start", size)

    def radius(self, start: ArrayLike) -> float:
        if self.span is None:
            return math.inf
        point = finite_vector(start, "start")
        centre, slope = self.start(point.size), self.to_dual(point)
        if np.array_equal(point, centre):
            return math.sqrt(self.span)
        highest = self.span + self.potential(centre)
        return math.sqrt(max(highest - self.potential(point) + dot(slope, point) - self.lowest(slope), 0.0))

    def to_dual(self, x: ArrayLike) -> Floats:
        point = finite_vector(x, "x")
        return finite_vector(self.gradient(point), "the mirror map's gradient", point.size)

    def divergence(self, x: ArrayLike, y: ArrayLike) -> float:
        point = finite_vector(x, "x")
        base = finite_vector(y, "y", point.size)
        return float(self.potential(point) - self.potential(base) - dot(self.to_dual(base), point - base))

    def lowest(self, slope: ArrayLike) -> float:
        slope = finite_vector(slope, "slope")
        if self.support is None:
            return -math.inf if slope.any() else 0.0
        return -float(self.support(-slope))
