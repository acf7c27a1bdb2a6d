"""How far a point is from the optimum: the duality gap, or stationarity where no dual bound exists."""

import math
from typing import NamedTuple

import numpy as np

from fastopt.backends.base import Backend
from fastopt.elementary import EPSILON, TINY
from fastopt.jit import Floats, frozen
from fastopt.losses.protocol import is_smooth
from fastopt.penalties.loops import gap_of, penalty_of, scales_of
from fastopt.penalties.protocol import Regulariser, open_directions, strength
from fastopt.status import Status
from fastopt.vectors import dot

# The relative error in a score below which a fit counts as exact.
_SCORE_ROUNDING = 256 * EPSILON
# The error in a slope, relative to the sizes of its column and the dual.
_SLOPE_ROUNDING = 16 * EPSILON
# More than rounding could take off a user's formula.
_CLEARLY_NEGATIVE = 1e-10


class Iterate(NamedTuple):
    """A point, and whatever else a solver already knows there."""

    x: Floats
    scores: Floats | None = None
    dual: Floats | None = None  # any values in the conjugate's domain; the derivatives at the scores by default
    gradient: Floats | None = None  # of `dual`


class Certificate(NamedTuple):
    x: Floats
    scores: Floats
    dual: Floats  # balanced against the intercept
    gradient: Floats
    objective: float
    partial_gap: float  # leaves out any pull in a direction that the penalty leaves open
    stationarity: float  # the largest such pull, as a cosine between a column and the dual; 0 if there is none
    floor: float  # how much of the objective rounding can account for

    @property
    def at(self) -> Iterate:
        return Iterate(self.x, self.scores, self.dual, self.gradient)

    @property
    def fault(self) -> Status | None:
        return None if math.isfinite(self.objective) else Status.DIVERGED

    @property
    def gap(self) -> float:
        """An upper bound on F − F*."""
        return self.partial_gap if self.stationarity == 0 else math.inf

    @property
    def error(self) -> float:
        """The smallest tolerance that the point meets."""
        if not math.isfinite(self.objective):
            return math.inf
        if self.objective <= self.floor:
            return 0.0
        relative_floor = self.floor / self.objective
        return max(self.partial_gap / self.objective - relative_floor, self.stationarity - _SCORE_ROUNDING, 0.0)


def l1_reach(penalty: Regulariser, slopes: Floats) -> float:
    """The L1 strength as a share of the least that would hold every coefficient still; 1 if there is no L1 part."""
    return scales_of(penalty, slopes)[1]


def certify(backend: Backend, penalty: Regulariser, iterate: Iterate) -> Certificate:
    """Bound F − F* on all the data, as a sum of Fenchel gaps that are each at least zero."""
    x, z, u, gradient = iterate
    z = backend.scores(x) if z is None else z
    u = backend.derivatives(z) if u is None else u
    if gradient is None or not backend.is_balanced(u, gradient):
        u = backend.balanced(u)
        gradient = backend.gradient(u)
    w, slopes = frozen(x[: backend.n_coefficients]), frozen(gradient[: backend.n_coefficients])
    penalised = penalty_of(penalty, w)
    slopes, lost = _without_noise(backend, penalty, w, u, slopes)
    candidates = []
    for scale in set(scales_of(penalty, slopes)):
        mean_loss, loss_gap, sizes = backend.gap_sums(z, u if scale == 1 else scale * u)
        rounding = 4 * EPSILON * (sizes + penalised) + lost
        gap = max(loss_gap + gap_of(penalty, w, slopes, scale), 0.0) + rounding
        candidates.append((gap if math.isfinite(gap) else math.inf, rounding))
    objective, (gap, rounding) = mean_loss + penalised, min(candidates)

    # What an error in the last bits of the scores does beyond the first order: all that is left of an exact fit.
    nudge = _SCORE_ROUNDING * math.sqrt(backend.mean_square(z))
    blur = backend.blur(z, nudge)
    stationarity = _stationarity(backend, penalty, u, slopes)
    if stationarity and objective > blur and is_smooth(backend.loss):
        stationarity = max(stationarity - math.sqrt(blur / objective), TINY)
    # No loss or penalty is negative, so the objective bounds its own excess.
    floor = 2 * rounding + blur if math.isfinite(gap) else blur
    if min(mean_loss, penalised) < -_CLEARLY_NEGATIVE - floor and math.isfinite(objective):
        culprit = "loss" if mean_loss < penalised else "penalty"
        raise ValueError(
            f"the {culprit} must never be negative, but it is {min(mean_loss, penalised):g}; add a constant"
        )
    return Certificate(x, z, u, gradient, objective, min(gap, objective), stationarity, floor)


def _without_noise(
    backend: Backend, penalty: Regulariser, w: Floats, u: Floats, slopes: Floats
) -> tuple[Floats, float]:
    """The slopes, less any rounding error that would drown the penalty, and what that adds to the gap.

    This takes columns as large as timestamps in nanoseconds.
    """
    if not 0 < 1e7 * strength(penalty) <= backend.largest_norm:
        return slopes, 0.0
    noise = np.repeat(backend.spreads(), backend.width) * (_SLOPE_ROUNDING * math.sqrt(backend.mean_square(u)))
    noise = backend.from_host(noise)
    return frozen(slopes - np.clip(slopes, -noise, noise)), dot(noise, np.abs(w))


def _stationarity(backend: Backend, penalty: Regulariser, u: Floats, slopes: Floats) -> float:
    directions = open_directions(penalty, slopes.size)
    if directions is None:
        return 0.0
    pulls = np.where(np.where(slopes > 0, *directions), np.abs(slopes), 0.0)
    if not pulls.any():
        return 0.0
    largest = np.abs(u).max()  # divided out, so that tiny duals do not underflow
    with np.errstate(all="ignore"):
        cosines = np.where(pulls != 0, pulls / largest / np.repeat(backend.spreads(), backend.width), 0.0)
        return float(np.divide(cosines.max(), math.sqrt(backend.mean_square(u / largest))))
