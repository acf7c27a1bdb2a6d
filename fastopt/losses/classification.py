"""Losses on labels. Two-class losses see them as −1 and +1."""

import math
from typing import NamedTuple

import numpy as np

from fastopt.elementary import EPSILON, clip, exp, log, log1p, xlogx
from fastopt.jit import Floats, formula, inline, signed, unsigned
from fastopt.losses.protocol import Targets, row_derivative, weighted_mean


@formula
def _miss_probability(margin: float) -> float:
    return 1 / (1 + exp(margin))


@formula
def _entropy_of_rest(p: float) -> float:
    """(1 − p) log(1 − p), accurate for small p."""
    return (1 - p) * log1p(-p) if p < 1 else 0.0


def _softmax(z: Floats) -> Floats:
    odds = np.exp(z - z.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


class Logistic(NamedTuple):
    """log(1 + exp(−yz))."""

    def value(self, y: float, z: float) -> float:
        return log1p(exp(-abs(z))) + clip(-y * z, 0.0, math.inf)

    def derivative(self, y: float, z: float) -> float:
        return -y * _miss_probability(y * z)

    def curvature(self, y: float, z: float) -> float:
        odds = exp(-abs(z))
        return odds / ((1 + odds) * (1 + odds))

    def conjugate(self, y: float, u: float) -> float:
        miss = -y * u
        return xlogx(miss) + _entropy_of_rest(miss) if (miss >= 0) & (miss <= 1) else math.inf

    def dual_step(self, y: float, z: float, u: float, q: float) -> float:
        # The new margin m solves m − q·miss(m) = level. Mirrored so that m ≥ 0, that is concave in m, and Newton's
        # method cannot cycle.
        margin, level = y * z, y * z + q * y * u
        mirrored = level + q / 2 < 0
        if mirrored:
            margin, level = -margin, -margin - q * (1 + y * u)
        miss, slope, step = 0.0, 0.0, 0.0
        for _ in range(100):
            margin = clip(margin, 0.0, math.inf)
            miss = _miss_probability(margin)
            slope = miss * (1 - miss)
            step = (level + q * miss - margin) / (1 + q * slope)
            if not abs(step) > 0.03:
                break
            margin += step
        miss -= slope * step
        return -y * (1 - miss if mirrored else miss)

    def row_implicit_derivative(self, y: float, z: Floats, at: int, q: float, out: Floats) -> None:
        # As for a parabola with the most curvature that lies ahead, which takes one exponential and not several.
        odds = 1 + exp(y * z[unsigned(at)])
        out[unsigned(at)] = -y / (odds + q * clip(odds / 4, 0.0, 1.0))

    def targets(self) -> Targets:
        return Targets.SIGNS

    def largest_curvature(self) -> float:
        return 0.25

    def baseline(self, y: Floats, weights: Floats, z: Floats) -> float:
        positive, negative = np.sum(weights * (y > 0)), np.sum(weights * (y < 0))
        return math.log(positive or EPSILON) - math.log(negative or EPSILON) - weighted_mean(z, weights)

    def escape(self, y: Floats) -> Floats:
        return y

    def mean(self, z: Floats) -> Floats:
        return _softmax(np.stack([np.zeros_like(z), z], axis=1))


class Hinge(NamedTuple):
    """max(0, 1 − yz)."""

    def value(self, y: float, z: float) -> float:
        return clip(1 - y * z, 0.0, math.inf)

    def derivative(self, y: float, z: float) -> float:
        return -y if y * z < 1 else 0.0

    def conjugate(self, y: float, u: float) -> float:
        return y * u if (y * u >= -1) & (y * u <= 0) else math.inf

    def dual_step(self, y: float, z: float, u: float, q: float) -> float:
        return y * clip(y * u + (y * z - 1) / q, -1.0, 0.0)

    def targets(self) -> Targets:
        return Targets.SIGNS

    def is_smooth(self) -> bool:
        return False

    def baseline(self, y: Floats, weights: Floats, z: Floats) -> float:
        return np.sign(np.sum(weights[y > 0]) - np.sum(weights[y < 0])) - weighted_mean(z, weights)


class SquaredHinge(NamedTuple):
    """max(0, 1 − yz)²."""

    def value(self, y: float, z: float) -> float:
        shortfall = clip(1 - y * z, 0.0, math.inf)
        return shortfall * shortfall

    def derivative(self, y: float, z: float) -> float:
        return -2 * y * clip(1 - y * z, 0.0, math.inf)

    def curvature(self, y: float, z: float) -> float:
        return 2.0 if y * z < 1 else 0.0

    def conjugate(self, y: float, u: float) -> float:
        return u * (y + u / 4) if y * u <= 0 else math.inf

    def dual_step(self, y: float, z: float, u: float, q: float) -> float:
        return y * clip((y * z - 1 + q * y * u) / (q + 0.5), -math.inf, 0.0)

    def targets(self) -> Targets:
        return Targets.SIGNS

    def largest_curvature(self) -> float:
        return 2.0

    def baseline(self, y: Floats, weights: Floats, z: Floats) -> float:
        return weighted_mean(y - z, weights)


@inline
def _odds(z: Floats, at: int, n_classes: int, out: Floats) -> float:
    """Store exp(z − max z), and return their sum."""
    top = _largest(z, at, n_classes)
    total = 0.0
    for k in range(at, at + n_classes):
        odds = exp(z[unsigned(k)] - top)
        out[unsigned(k)] = odds
        total += odds
    return total


@inline
def _largest(z: Floats, at: int, n_classes: int) -> float:
    top = z[unsigned(at)]
    for k in range(at + 1, at + n_classes):
        top = clip(z[unsigned(k)], top, math.inf)
    return top


class ModifiedHuber(SquaredHinge):
    """The squared hinge, which below a margin of −1 goes on as the line −4yz."""

    __slots__ = ()

    def value(self, y: float, z: float) -> float:
        miss = clip(1 - y * z, 0.0, 2.0)
        return miss * (2 * (1 - y * z) - miss)

    def derivative(self, y: float, z: float) -> float:
        return -2 * y * clip(1 - y * z, 0.0, 2.0)

    def curvature(self, y: float, z: float) -> float:
        return 2.0 if abs(z) <= 1 else 0.0

    def conjugate(self, y: float, u: float) -> float:
        return u * (y + u / 4) if (y * u >= -4) & (y * u <= 0) else math.inf

    def dual_step(self, y: float, z: float, u: float, q: float) -> float:
        return y * clip(y * (z - y + q * u) / (0.5 + q), -4.0, 0.0)


class Multinomial(NamedTuple):
    """logsumexp(z) − z[y], with one score for each class. `n_classes` is found from the labels."""

    n_classes: int = 0

    def width(self) -> int:
        return self.n_classes

    def row_value(self, y: float, z: Floats, at: int) -> float:
        label, top, others = at + signed(y), _largest(z, at, self.n_classes), 0.0
        for k in range(at, at + self.n_classes):
            others += exp(z[unsigned(k)] - top) * (k != label)
        behind = top - z[unsigned(label)]
        return log1p(others) if behind == 0 else behind + log(others + exp(-behind))

    def row_derivative(self, y: float, z: Floats, at: int, out: Floats) -> None:
        scale, label, others = 1 / _odds(z, at, self.n_classes, out), unsigned(at + signed(y)), 0.0
        out[label] = 0.0
        for k in range(at, at + self.n_classes):
            out[unsigned(k)] *= scale
            others += out[unsigned(k)]
        out[label] = -clip(others, 0.0, 1.0)

    def row_implicit_derivative(self, y: float, z: Floats, at: int, q: float, out: Floats) -> None:
        row_derivative(self, y, z, at, out)
        for k in range(at, at + self.n_classes):
            out[unsigned(k)] /= 1 + q / 2  # as for the parabola of the largest curvature

    def row_curvature(self, y: float, z: Floats, at: int, out: Floats) -> None:
        scale = 1 / _odds(z, at, self.n_classes, out)
        for k in range(at, at + self.n_classes):
            out[unsigned(k)] *= scale

    def row_conjugate(self, y: float, u: Floats, z: Floats, at: int) -> float:
        label = at + signed(y)
        total = _entropy_of_rest(-u[unsigned(label)])
        for k in range(at, at + self.n_classes):
            total += xlogx(u[unsigned(k)] * (k != label))
        return total

    def targets(self) -> Targets:
        return Targets.CLASSES

    def largest_curvature(self) -> float:
        return 0.5

    def baseline(self, y: Floats, weights: Floats, z: Floats) -> Floats:
        log_odds = np.log(np.bincount(y.astype(np.intp), weights, self.n_classes))
        log_odds -= np.einsum("i,ik->k", weights, z.reshape(y.size, -1))
        return log_odds - log_odds.mean()

    def escape(self, y: Floats) -> Floats:
        return np.where(np.arange(self.n_classes) == y[:, None], 1.0, -1.0).ravel()

    def mean(self, z: Floats) -> Floats:
        return _softmax(z)
