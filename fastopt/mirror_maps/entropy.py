"""Negative entropy on the simplex, whose step is the multiplicative-weights update."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy  # which loads `special` only when it is used
from numpy.typing import ArrayLike

from fastopt.checks import require
from fastopt.jit import Floats, formula, kernel
from fastopt.mirror_maps.multiplicative import Experts, extremes, largest_magnitude, reweigh
from fastopt.mirror_maps.protocol import MirrorMap, finite_vector


@kernel
def entropy_step(x: Floats, logs: Floats, gradient: Floats, eta: float) -> float:
    """x ∝ exp(logs − eta·gradient), and logs ← log x. Returns log Σ exp(logs − eta·gradient), of the old logs."""
    total, shift, _ = reweigh(Experts(logs, x, None, None), 1.0, gradient, eta, 0.0, False)
    share, log_total = 1 / total, math.log(total)
    for i in range(x.size):
        x[i] *= share
        logs[i] -= log_total
    return shift + log_total


@kernel
def _largest_entry(gradient: Floats) -> float:
    return largest_magnitude(gradient)


@formula
def _half_width(least: float, most: float) -> float:
    """Halved first, since the difference could overflow."""
    return most / 2 - least / 2


@kernel
def _half_range(gradient: Floats) -> float:
    return _half_width(*extremes(gradient))


class EntropyGeometry(NamedTuple):
    """The hidden vector is log x."""

    def mirror_step(self, x: Floats, hidden: Floats, gradient: Floats, eta: float) -> None:
        entropy_step(x, hidden, gradient, eta)

    def dual_norm(self, gradient: Floats) -> float:
        return _largest_entry(gradient)

    def tangent_norm(self, gradient: Floats) -> float:
        return _half_range(gradient)


def checked_distribution(values: ArrayLike, name: str, size: int | None = None) -> Floats:
    """A private copy of non-negative weights, scaled to sum to one."""
    weights = finite_vector(values, name, size)
    require(weights >= 0, weights, name, "must not be negative")
    if not weights.any():
        raise ValueError(f"{name} must have a positive entry, but it is all zero")
    weights /= weights.max()
    return weights / weights.sum()


@dataclass(frozen=True)
class Entropy(MirrorMap):
    """Φ(x) = Σ xᵢ log xᵢ on the simplex, strongly convex in the L1 norm. D is the Kullback-Leibler divergence.

    Points are scaled to sum to one. An entry that starts at 0 stays there.
    """

    def bind(self, size: int) -> EntropyGeometry:
        return EntropyGeometry()

    def start(self, size: int) -> Floats:
        return np.full(size, 1 / size)

    def radius(self, start: ArrayLike) -> float:
        """Over the entries that can be reached: those that are positive at the start."""
        point = self.checked_point(start, "start")
        return math.sqrt(abs(math.log(point[point > 0].min())))

    def to_dual(self, x: ArrayLike) -> Floats:
        return 1 + self.hidden_at(self.checked_point(x, "x"))

    def divergence(self, x: ArrayLike, y: ArrayLike) -> float:
        point = self.checked_point(x, "x")
        return max(float(scipy.special.rel_entr(point, self.checked_point(y, "y", point.size)).sum()), 0.0)

    def lowest(self, slope: ArrayLike) -> float:
        return float(finite_vector(slope, "slope").min())

    def checked_point(self, x: ArrayLike, name: str, size: int | None = None) -> Floats:
        return checked_distribution(x, name, size)

    def hidden_at(self, x: Floats) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log(x)
