"""Constraint sets that tie the coefficients together: the L2 ball, the L1 ball and the simplex."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastopt.checks import MAX_MAGNITUDE, checked_number
from fastopt.elementary import clip
from fastopt.jit import Floats, formula, inline
from fastopt.penalties.protocol import Penalty, Regulariser
from fastopt.penalties.separable import Separable, uniform
from fastopt.vectors import dot, norm


class Ball(NamedTuple):
    """‖w‖ ≤ size."""

    size: float

    def prox(self, w: Floats, step: float) -> None:
        length = norm(w)
        for j in range(w.size if length > self.size else 0):
            w[j] *= self.size / length

    def penalty_gap(self, w: Floats, gradient: Floats, scale: float) -> float:
        return scale * (self.size * norm(gradient) + _pairing(w, gradient, 0.0))

    def reach(self, w: Floats) -> float:
        return self.size + math.sqrt(dot(w, w))

    def is_coupled_set(self) -> bool:
        return True

    def usage(self, w: Floats) -> float:
        return math.sqrt(dot(w, w)) / self.size

    def relaxed(self, multiplier: float) -> Separable:
        return uniform(l2=multiplier)

    def multiplier(self, gradient: Floats) -> float:
        return math.sqrt(dot(gradient, gradient)) / self.size


class Polytope(NamedTuple):
    """Σ|w| ≤ size; or for a simplex, w ≥ 0 and Σw = size."""

    size: float
    is_simplex: bool

    def prox(self, w: Floats, step: float) -> None:
        _project(self, w)

    def penalty_gap(self, w: Floats, gradient: Floats, scale: float) -> float:
        steepest = -math.inf
        for j in range(w.size):
            steepest = clip(_height(self, -gradient[j]), steepest, math.inf)
        if self.is_simplex:  # every term is positive, however large the slope that all coefficients share
            return scale * _pairing(w, gradient, steepest)
        return scale * (self.size * steepest + _pairing(w, gradient, 0.0))

    def reach(self, w: Floats) -> float:
        along = w.min() if self.is_simplex else -np.abs(w).max()  # the furthest point is a vertex
        return math.sqrt(max(dot(w, w) + self.size * (self.size - 2 * along), 0.0))

    def is_coupled_set(self) -> bool:
        return True

    def usage(self, w: Floats) -> float:
        return float(np.abs(w).sum()) / self.size

    def relaxed(self, multiplier: float) -> Separable:
        # The upper bound never binds on the simplex, and keeps a negative multiplier's optimum finite.
        return uniform(l1=multiplier, lower=0.0, upper=2 * self.size) if self.is_simplex else uniform(l1=multiplier)

    def multiplier(self, gradient: Floats) -> float:
        return float(-gradient.min() if self.is_simplex else np.abs(gradient).max())

    def is_equality(self) -> bool:
        return self.is_simplex


@inline
def _pairing(w: Floats, gradient: Floats, shift: float) -> float:
    total = 0.0
    for j in range(w.size):
        total += w[j] * _difference(gradient[j], -shift)
    return total


@formula
def _difference(a: float, b: float) -> float:
    """Kept apart from the sum that it goes into, which may be reordered."""
    return a - b


@inline
def _height(polytope: Polytope, value: float) -> float:
    return value if polytope.is_simplex else abs(value)


@inline
def _project(polytope: Polytope, w: Floats) -> None:
    """Lower every height by one level, found by Newton's method from below (Michelot), with no sort."""
    top, total = -math.inf, 0.0
    for j in range(w.size):
        top, total = max(top, _height(polytope, w[j])), total + _height(polytope, w[j])
    if total <= polytope.size and not polytope.is_simplex:
        return
    # Heights are measured from the top, so that huge ones lose no digits of the answer.
    level, n_above = -polytope.size, w.size + 1
    while True:
        total, count = 0.0, 0
        for j in range(w.size):
            height = _difference(_height(polytope, w[j]), top)
            total, count = total + (height if height > level else 0.0), count + (height > level)
        if not 0 < count < n_above:
            break
        level, n_above = (total - polytope.size) / count, count
    for j in range(w.size):
        height = clip(_difference(_difference(_height(polytope, w[j]), top), level), 0.0, math.inf)
        w[j] = height if polytope.is_simplex or w[j] > 0 else -height


class _Set(Penalty):
    """Its one setting is its size."""

    l1 = l2 = 0.0

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            self.__dict__[name] = checked_number(size, name, 1 / MAX_MAGNITUDE, MAX_MAGNITUDE)


@dataclass(frozen=True)
class L2Ball(_Set):
    """The constraint ‖w‖₂ ≤ radius."""

    radius: float

    def bind(self, n_features: int, width: int, column_factors: Floats | None) -> Regulariser:
        return Ball(self.radius)


@dataclass(frozen=True)
class L1Ball(_Set):
    """The constraint ‖w‖₁ ≤ radius."""

    radius: float

    def bind(self, n_features: int, width: int, column_factors: Floats | None) -> Regulariser:
        return Polytope(self.radius, False)


@dataclass(frozen=True)
class Simplex(_Set):
    """The constraints w ≥ 0 and Σw = total."""

    total: float = 1.0

    def bind(self, n_features: int, width: int, column_factors: Floats | None) -> Regulariser:
        if width > 1:
            raise ValueError("Simplex needs one coefficient a feature, so it cannot take the multinomial loss")
        if column_factors is not None:
            raise ValueError("Simplex bounds the coefficients in their own units, so it cannot take standardize=True")
        return Polytope(self.total, True)
