"""Minimise a quadratic plus L1 terms within bounds, given only products with its matrix.

On a face, where each coefficient keeps its sign or stays at its kink or bound, the objective is quadratic. Conjugate
gradients descend there, and their step is bent along the face's edges, which leads to the next face.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastopt.jit import Floats
from fastopt.vectors import combine, dot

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
        rising = np.where(w < self.upper, gradient + np.where(w >= 0, self.l1, -self.l1), 0.0)
        falling = np.where(w > self.lower, gradient + np.where(w > 0, self.l1, -self.l1), 0.0)
        return np.minimum(rising, 0.0) + np.maximum(falling, 0.0)

    def box(self, w: Floats, slopes: Floats) -> tuple[Floats, Floats]:
        """The bounds, and zero on the side of it that each coefficient is on or is pulled to."""
        side = np.where(self.l1 > 0, np.where(w != 0, w, -slopes), 0.0)
        lowest = np.where(side > 0, np.maximum(self.lower, 0.0), self.lower)
        return lowest, np.where(side < 0, np.minimum(self.upper, 0.0), self.upper)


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
    solve, residual = quadratic.preconditioner(face), np.where(face, -slopes, 0.0)
    direction, total_response, search = 0.0 * residual, 0.0 * residual, solve(residual)
    target = share * (norm := dot(residual, search))
    while norm > target:
        response = quadratic.product(search)
        if not 0 < (curvature := dot(search, response)) < math.inf:
            break
        combine(direction, 1, norm / curvature, search)
        combine(total_response, 1, norm / curvature, response)
        combine(residual, 1, -norm / curvature, np.where(face, response, 0.0))
        beyond = direction - np.minimum(np.maximum(direction, least), most)
        strayed, travelled = (dot(part * quadratic.diagonal, part) for part in (beyond, direction))
        if strayed > _OUTSIDE * travelled or quadratic.is_spent():
            break
        preconditioned, previous = solve(residual), norm
        norm = dot(residual, preconditioned)
        combine(search, norm / previous, 1, preconditioned)
    return direction, total_response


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
