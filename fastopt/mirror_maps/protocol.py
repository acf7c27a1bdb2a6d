"""What the engine asks of a mirror map.

A `MirrorMap` is what the user writes. It binds to a dimension as a `Geometry`: a named tuple that kernels can take,
with methods named after the functions here. Called from Python, they run compiled code too. Beside the point x, a
geometry may keep a hidden vector of the same size, which holds what x would lose to rounding.
"""

import abc
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastopt.checks import as_numbers, checked_number, require
from fastopt.jit import Floats, kernel, method
from fastopt.vectors import norm

Geometry = Any


@method
def mirror_step(geometry: Geometry, x: Floats, hidden: Floats, gradient: Floats, eta: float) -> None:
    """x ← the u that minimises eta·(gradient·u + penalty(u)) + D(u, x), for eta > 0. `hidden` follows."""
    raise NotImplementedError


@method
def dual_norm(geometry: Geometry, gradient: Floats) -> float:
    """The dual of the norm in which the map is strongly convex."""
    return euclidean_norm(gradient)


@method
def tangent_norm(geometry: Geometry, gradient: Floats) -> float:
    """`dual_norm` less any part that no step can feel, such as a constant on the simplex. Bounds hold for it too."""
    return dual_norm(geometry, gradient)


@method
def penalty_at(geometry: Geometry, x: Floats) -> float:
    """The penalty that the step includes, at a feasible point."""
    return 0.0


@method
def is_interpreted(geometry: Geometry) -> bool:
    """Whether it calls plain Python, so that no kernel can take it. Runs in Python."""
    return False


@kernel
def euclidean_norm(vector: Floats) -> float:
    return norm(vector)


def finite_vector(values: ArrayLike, name: str, size: int | None = None) -> Floats:
    """A private float64 copy."""
    vector = as_numbers(values, name).astype(np.float64)
    if vector.ndim != 1 or not vector.size or size not in (None, vector.size):
        raise ValueError(f"{name} must have shape ({size or 'n'},), but its shape is {vector.shape}")
    require(np.isfinite(vector), vector, name, "must be finite")
    return vector


class MirrorMap(abc.ABC):
    """A potential Φ on a convex set, which is `strong_convexity`-strongly convex in some norm."""

    strong_convexity: float = 1.0

    @abc.abstractmethod
    def bind(self, size: int) -> Geometry:
        """The map on vectors of this size, for kernels."""

    @abc.abstractmethod
    def start(self, size: int) -> Floats:
        """The point of the set at which Φ is lowest."""

    @abc.abstractmethod
    def radius(self, start: ArrayLike) -> float:
        """An R with D(x, start) ≤ R² for every x in the set."""

    @abc.abstractmethod
    def to_dual(self, x: ArrayLike) -> Floats:
        """∇Φ(x)."""

    @abc.abstractmethod
    def divergence(self, x: ArrayLike, y: ArrayLike) -> float:
        """The Bregman divergence D(x, y) = Φ(x) − Φ(y) − ∇Φ(y)·(x − y)."""

    @abc.abstractmethod
    def lowest(self, slope: ArrayLike) -> float:
        """The infimum over the set of slope·x, plus any penalty. Regret is measured against it."""

    def checked_point(self, x: ArrayLike, name: str, size: int | None = None) -> Floats:
        """A private copy of a point that a step can start from."""
        return finite_vector(x, name, size)

    def checked_start(self, start: ArrayLike, size: int) -> Floats:
        """The same, moved into the set."""
        return self.checked_point(start, "start", size)

    def hidden_at(self, x: Floats) -> Floats:
        """The hidden vector that goes with a point."""
        return np.zeros(x.size)

    def step(self, x: ArrayLike, gradient: ArrayLike, eta: float) -> Floats:
        """The u in the set that minimises eta·gradient·u + D(u, x), with eta times any penalty added."""
        point = self.checked_point(x, "x")
        slope, eta = finite_vector(gradient, "gradient", point.size), checked_number(eta, "eta", strict=True)
        mirror_step(self.bind(point.size), point, self.hidden_at(point), slope, eta)
        require(np.isfinite(point), point, "the new x", "must be finite")
        return point

    def dual_norm(self, gradient: ArrayLike) -> float:
        """The norm in which B bounds the gradients."""
        slope = finite_vector(gradient, "gradient")
        return dual_norm(self.bind(slope.size), slope)
