"""Minimise a quadratic plus L1 terms within bounds, given only products with its matrix.

On a face, where each coefficient keeps its sign or stays at its kink or bound, the objective is quadratic. Conjugate
gradients descend there, and their step is bent along the face's edges, which leads to the next face.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastopt.elementary import clip
from fastopt.jit import Floats, elementwise, frozen
from fastopt.solvers.conjugate_gradients import conjugate_steps
from fastopt.vectors import dot

Mask = Any

# Conjugate gradients end once this share of their step's squared length lies outside the face.
_OUTSIDE = 0.05
# Held coefficients are set free once their squared slopes come to this share of the free ones'.
_PROPORTION = 0.3


class Terms(NamedTuple):
    """Σ l1·|w| over lower ≤ w ≤ upper, with one of each for every unknown."""

    l1: Floats
    lower: Floats
    upper: Floats

    def is_free(self, w: Floats) -> Mask:
        return (w > self.lower) & (w < self.upper) & ((w != 0) | (self.l1 == 0))

    def slopes(self, w: Floats, gradient: Floats) -> Floats:
        """The subgradient nearest zero, where the smooth part has this gradient."""
        _slopes(*self, frozen(w), gradient, slopes := np.zeros_like(w))
        return slopes

    def box(self, w: Floats, slopes: Floats) -> tuple[Floats, Floats]:
        """The bounds, and zero on the side of it that each coefficient is on or is pulled to."""
        lowest, highest = self.lower.copy(), self.upper.copy()
        _keep_to_side(self.l1, frozen(w), slopes, lowest, highest)
        return lowest, highest


@elementwise
def _slopes(l1: Floats, lower: Floats, upper: Floats, w: Floats, gradient: Floats, out: Floats) -> None:
    for j in range(w.size):
        rising = gradient[j] + (l1[j] if w[j] >= 0 else -l1[j]) if w[j] < upper[j] else 0.0
        falling = gradient[j] + (l1[j] if w[j] > 0 else -l1[j]) if w[j] > lower[j] else 0.0
        out[j] = clip(rising, -math.inf, 0.0) + clip(falling, 0.0, math.inf)


@elementwise
def _keep_to_side(l1: Floats, w: Floats, slopes: Floats, lowest: Floats, highest: Floats) -> None:
    for j in range(w.size):
        side = (w[j] if w[j] != 0 else -slopes[j]) if l1[j] > 0 else 0.0
        if side > 0:
            lowest[j] = max(lowest[j], 0.0)
        elif side < 0:
            highest[j] = min(highest[j], 0.0)


@elementwise
def _squared_lengths(direction: Floats, least: Floats, most: Floats, diagonal: Floats) -> tuple[float, float]:
    """Of the direction's part outside these limits, and of all of it."""
    strayed = travelled = 0.0
    for j in range(direction.size):
        beyond = direction[j] - clip(direction[j], least[j], most[j])
        strayed += beyond * diagonal[j] * beyond
        travelled += direction[j] * diagonal[j] * direction[j]
    return strayed, travelled


class Quadratic(Protocol):
    diagonal: Floats

    def product(self, v: Floats) -> Floats: ...

    def preconditioner(self, face: Mask) -> Callable[[Floats], Floats]:
        """An approximate inverse on these unknowns, which gives 0 for the rest."""

    def is_spent(self) -> bool:
        """Whether no more should be asked of it."""


def minimise(quadratic: Quadratic, terms: Terms, w: Floats, gradient: Floats, allowed: Mask, factor: float) -> Floats:
    """Move the allowed unknowns from w, where the quadratic has this gradient, until the slopes fall by the factor."""
    inverse = np.where(allowed & (quadratic.diagonal > 0), 1 / quadratic.diagonal, 0.0)
    allowed, target = inverse > 0, None
    is_idle = (quadratic.diagonal == 0) & (np.abs(gradient) < terms.l1)  # as an empty column is
    w = np.where(is_idle, np.minimum(np.maximum(terms.lower, 0.0), terms.upper), w)
    while True:
        slopes, free = np.where(allowed, terms.slopes(w, gradient), 0.0), terms.is_free(w) & allowed
        scaled = slopes * inverse
        total, inside = dot(scaled, slopes), dot(np.where(free, scaled, 0.0), slopes)
        widens = target is None or total - inside > _PROPORTION * inside
        target = factor**2 * total if target is None else target
        if not target < total < math.inf:
            return w
        face, goal = (free | (slopes != 0), target) if widens else (free, max(target, (total - inside) / 10))
        box = terms.box(w, slopes)
        direction, response = _descend(quadratic, face, slopes, goal / total / 2, box[0] - w, box[1] - w)
        if not (found := _bend(quadratic, w, slopes, direction, response, *box)):
            return w
        w, gradient = found[0], gradient + found[1]
        if quadratic.is_spent():
            return w


def _descend(
    quadratic: Quadratic, face: Mask, slopes: Floats, share: float, least: Floats, most: Floats
) -> tuple[Floats, Floats]:
    """A step that leaves this share of the squared slopes on the face, or strays too far from it, and its product."""
    start = np.where(face, -slopes, 0.0)
    direction, residual = 0.0 * start, start.copy()
    # The preconditioner ignores the residual off the face, where it gathers the rest of the step's product.
    for _ in conjugate_steps(quadratic.product, quadratic.preconditioner(face), residual, share, direction):
        strayed, travelled = _squared_lengths(direction, least, most, quadratic.diagonal)
        if strayed > _OUTSIDE * travelled or quadratic.is_spent():
            break
    return direction, start - residual


def _bend(
    quadratic: Quadratic, w: Floats, slopes: Floats, direction: Floats, response: Floats, lowest: Floats,
    highest: Floats,
) -> tuple[Floats, Floats] | None:  # fmt: skip
    """A lower point on the direction's projection into the box, and the change in the gradient there."""
    ends = np.where(direction > 0, highest, lowest)
    reaches = np.where(direction != 0, (ends - w) / direction, math.inf)
    if not (reaches < 1).any():
        return (np.minimum(np.maximum(w + direction, lowest), highest), response) if (direction != 0).any() else None
    # The path is straight until the first coefficient that moves at all meets its end.
    length, straight = 1.0, -float(np.where(reaches > 0, -reaches, -math.inf).max())
    while True:
        point = np.where(reaches <= length, ends, np.minimum(np.maximum(w + length * direction, lowest), highest))
        step, best = point - w, 0.5
        if (slope := dot(slopes, step)) < 0:
            response = quadratic.product(step)
            curvature = dot(step, response)
            if curvature <= -1.8 * slope:
                return point, response
            best = -slope / curvature if curvature < math.inf else 0.0
            if length <= straight:
                return (w + best * step, best * response) if best else None
        elif length <= straight:
            return None
        length = max(length * min(max(best, 0.1), 0.5), straight)
