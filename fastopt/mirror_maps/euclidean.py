"""Half the squared Euclidean norm, whose step is projected or proximal gradient descent."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastopt.checks import check_type
from fastopt.jit import Floats, kernel
from fastopt.mirror_maps.protocol import MirrorMap, euclidean_norm, finite_vector
from fastopt.penalties.custom import VectorPenalty
from fastopt.penalties.loops import compiled_value, gap_of, penalty_of
from fastopt.penalties.protocol import (
    Penalty,
    Regulariser,
    feasible,
    is_equality,
    open_directions,
    proximal_step,
    reach,
)
from fastopt.penalties.separable import uniform
from fastopt.vectors import dot


@kernel
def _descend(penalty: Regulariser, x: Floats, gradient: Floats, eta: float) -> None:
    proximal_step(penalty, x, x.size, gradient, eta)


@kernel
def _tangent_norm(penalty: Regulariser, gradient: Floats) -> float:
    length = euclidean_norm(gradient)
    if not is_equality(penalty) or length == 0:
        return length
    mean = total = 0.0
    for j in range(gradient.size):
        mean += gradient[j] * (1 / gradient.size)
    for j in range(gradient.size):
        total += ((gradient[j] - mean) / length) ** 2
    return length * math.sqrt(total)


class EuclideanGeometry(NamedTuple):
    """The hidden vector is not used."""

    penalty: Regulariser

    def mirror_step(self, x: Floats, hidden: Floats, gradient: Floats, eta: float) -> None:
        _descend(self.penalty, x, gradient, eta)

    def tangent_norm(self, gradient: Floats) -> float:
        return _tangent_norm(self.penalty, gradient)

    def penalty_at(self, x: Floats) -> float:
        return compiled_value(self.penalty, x)


@dataclass(frozen=True)
class Euclidean(MirrorMap):
    """Φ(x) = ‖x‖²/2, with a constraint set such as `L2Ball(1)`, any other penalty, or none."""

    penalty: Penalty | None = None

    def __post_init__(self) -> None:
        if self.penalty is not None:
            check_type(self.penalty, "penalty", Penalty)
        if isinstance(self.penalty, VectorPenalty):
            raise TypeError("a mirror map cannot take a VectorPenalty, whose value is not compiled")

    def bind(self, size: int) -> EuclideanGeometry:
        return EuclideanGeometry(uniform() if self.penalty is None else self.penalty.bind(size, 1, None))

    def start(self, size: int) -> Floats:
        return feasible(self.bind(size).penalty, np.zeros(size))

    def checked_start(self, start: ArrayLike, size: int) -> Floats:
        return feasible(self.bind(size).penalty, finite_vector(start, "start", size))

    def radius(self, start: ArrayLike) -> float:
        point = finite_vector(start, "start")
        return reach(self.bind(point.size).penalty, point) / math.sqrt(2)

    def to_dual(self, x: ArrayLike) -> Floats:
        return finite_vector(x, "x")

    def divergence(self, x: ArrayLike, y: ArrayLike) -> float:
        point = finite_vector(x, "x")
        distance = euclidean_norm(point - finite_vector(y, "y", point.size))
        return distance * distance / 2

    def lowest(self, slope: ArrayLike) -> float:
        slope = finite_vector(slope, "slope")
        penalty, point = self.bind(slope.size).penalty, self.start(slope.size)
        if (ways := open_directions(penalty, slope.size)) and np.any(np.where(slope > 0, *ways) & (slope != 0)):
            return -math.inf
        return dot(slope, point) + penalty_of(penalty, point) - gap_of(penalty, point, slope)
