"""Losses on real targets and counts."""

import math
from typing import NamedTuple

import numpy as np

from fastopt.elementary import EPSILON, TINY, clip, exp, expm1, log, log1p, soft_threshold, xlogx
from fastopt.jit import Floats
from fastopt.losses.protocol import Targets, weighted_mean, weighted_quantile


class Squared(NamedTuple):
    """(z − y)²/2."""

    def value(self, y: float, z: float) -> float:
        return (z - y) * (z - y) / 2

    def derivative(self, y: float, z: float) -> float:
        return z - y

    def curvature(self, y: float, z: float) -> float:
        return 1.0

    def conjugate(self, y: float, u: float) -> float:
        return u * (y + u / 2)

    def dual_step(self, y: float, z: float, u: float, q: float) -> float:
        return (z - y + q * u) / (1 + q)

    def has_constant_curvature(self) -> bool:
        return True

    def largest_curvature(self) -> float:
        return 1.0

    def baseline(self, y: Floats, weights: Floats, z: Floats) -> float:
        return weighted_mean(y - z, weights)


class Huber(NamedTuple):
    """r²/2 where the residual r = |z − y| is at most `delta`, and delta·(r − delta/2) beyond."""

    delta: float = 1.0

    def value(self, y: float, z: float) -> float:
        slope = clip(z - y, -self.delta, self.delta)
        return slope * (z - y - slope / 2)

    def derivative(self, y: float, z: float) -> float:
        return clip(z - y, -self.delta, self.delta)

    def curvature(self, y: float, z: float) -> float:
        return 1.0 if abs(z - y) <= self.delta else 0.0

    def conjugate(self, y: float, u: float) -> float:
        return u * (y + u / 2) if abs(u) <= self.delta else math.inf

    def dual_step(self, y: float, z: float, u: float, q: float) -> float:
        return clip((z - y + q * u) / (1 + q), -self.delta, self.delta)

    def check_parameters(self) -> None:
        if self.delta <= 0:
            raise ValueError(f"Huber's delta must be above 0, but it is {self.delta}")

    def largest_curvature(self) -> float:
        return 1.0

    def baseline(self, y: Floats, weights: Floats, z: Floats) -> float:
        return weighted_quantile(y - z, weights, 0.5)


class Quantile(NamedTuple):
    """The pinball loss: level·(y − z) where y is above z, and (1 − level)·(z − y) where it is below."""

    level: float = 0.5

    def value(self, y: float, z: float) -> float:
        return (z - y) * (1 - self.level if z > y else -self.level)

    def derivative(self, y: float, z: float) -> float:
        return 1 - self.level if z > y else -self.level if z < y else 0.0

    def conjugate(self, y: float, u: float) -> float:
        return u * y if (u >= -self.level) & (u <= 1 - self.level) else math.inf

    def dual_step(self, y: float, z: float, u: float, q: float) -> float:
        return clip(u + (z - y) / q, -self.level, 1 - self.level)

    def check_parameters(self) -> None:
        if not 0 < self.level < 1:
            raise ValueError(f"Quantile's level must be above 0 and below 1, but it is {self.level}")

    def is_smooth(self) -> bool:
        return False

    def baseline(self, y: Floats, weights: Floats, z: Floats) -> float:
        return weighted_quantile(y - z, weights, self.level)


class EpsilonInsensitive(NamedTuple):
    """max(0, |z − y| − epsilon)."""

    epsilon: float = 0.1

    def value(self, y: float, z: float) -> float:
        return abs(soft_threshold(z - y, self.epsilon))

    def derivative(self, y: float, z: float) -> float:
        return 1.0 if z - y > self.epsilon else -1.0 if y - z > self.epsilon else 0.0

    def conjugate(self, y: float, u: float) -> float:
        return u * y + self.epsilon * abs(u) if abs(u) <= 1 else math.inf

    def dual_step(self, y: float, z: float, u: float, q: float) -> float:
        return clip(soft_threshold(u + (z - y) / q, self.epsilon / q), -1.0, 1.0)

    def check_parameters(self) -> None:
        if self.epsilon < 0:
            raise ValueError(f"EpsilonInsensitive's epsilon must be at least 0, but it is {self.epsilon}")

    def is_smooth(self) -> bool:
        return False

    def baseline(self, y: Floats, weights: Floats, z: Floats) -> float:
        return weighted_quantile(y - z, weights, 0.5)


class SquaredEpsilonInsensitive(NamedTuple):
    """max(0, |z − y| − epsilon)²."""

    epsilon: float = 0.1

    def value(self, y: float, z: float) -> float:
        return soft_threshold(z - y, self.epsilon) ** 2

    def derivative(self, y: float, z: float) -> float:
        return 2 * soft_threshold(z - y, self.epsilon)

    def curvature(self, y: float, z: float) -> float:
        return 2.0 if abs(z - y) >= self.epsilon else 0.0

    def conjugate(self, y: float, u: float) -> float:
        return u * (y + u / 4) + self.epsilon * abs(u)

    def dual_step(self, y: float, z: float, u: float, q: float) -> float:
        return soft_threshold(z - y + q * u, self.epsilon) / (0.5 + q)

    def check_parameters(self) -> None:
        if self.epsilon < 0:
            raise ValueError(f"SquaredEpsilonInsensitive's epsilon must be at least 0, but it is {self.epsilon}")

    def largest_curvature(self) -> float:
        return 2.0

    def baseline(self, y: Floats, weights: Floats, z: Floats) -> float:
        return weighted_mean(y - z, weights)


class Poisson(NamedTuple):
    """exp(z) − yz + y log y − y: half the deviance of a count y with mean exp(z)."""

    def value(self, y: float, z: float) -> float:
        excess = z - log(y)
        return y * (expm1(excess) - excess) if (y > 0) & (excess < 30) else exp(z) - y * z + xlogx(y) - y

    def derivative(self, y: float, z: float) -> float:
        return exp(z) - y

    def curvature(self, y: float, z: float) -> float:
        return exp(z)

    def conjugate(self, y: float, u: float) -> float:
        if u < -y:
            return math.inf
        # The first form keeps its accuracy as the fitted mean y + u nears y.
        near = (y + u) * log1p(u / y) + u * log(y)
        return (near if abs(u) < y / 2 else xlogx(y + u) - xlogx(y)) - u

    def dual_step(self, y: float, z: float, u: float, q: float) -> float:
        # The new mean is exp(t), where t + q·exp(t) = level. That is convex in t, so Newton's method cannot cycle.
        level = z + q * (y + u)
        ceiling = min(level, log(max(level + log(q), 1.0) / q))
        t, fitted, step = min(z, ceiling), 0.0, 0.0
        for _ in range(100):
            fitted = exp(t)
            step = (level - t - q * fitted) / (1 + q * fitted)
            if not abs(step) > 1e-3:
                break
            t = min(t + step, ceiling)
        return fitted * (1 + step) - y

    def targets(self) -> Targets:
        return Targets.COUNTS

    def baseline(self, y: Floats, weights: Floats, z: Floats) -> float:
        top = z[weights > 0].max()
        exposure = max(weighted_mean(np.exp(np.minimum(z - top, 0)), weights), TINY)
        return math.log(weighted_mean(y, weights) or EPSILON) - math.log(exposure) - top

    def escape(self, y: Floats) -> Floats:
        return np.where(y == 0, -1.0, 0.0)

    def mean(self, z: Floats) -> Floats:
        return np.exp(z)
