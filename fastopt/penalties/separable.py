"""L1, L2, their sum, and bounds: one kernel type with run-time parameters."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastopt.checks import MAX_MAGNITUDE, checked_number, per_item, require
from fastopt.elementary import EPSILON, clip, soft_threshold
from fastopt.jit import Floats, Integers, formula, frozen, inline, unsigned
from fastopt.penalties.protocol import Penalty, Regulariser, everywhere

_NO_TABLE = frozen(np.empty((0, 4)))
# The usual settings need no checks, and all penalties share their arrays.
_USUAL = {"factors": 1.0, "lower": -math.inf, "upper": math.inf}
_USUAL_ARRAYS = {name: per_item(value, name) for name, value in _USUAL.items()}


class _Ridge(NamedTuple):
    l2: float

    def minimiser(self, j: int, pull: float, stiffness: float) -> float:
        return pull / (self.l2 + stiffness)


class _Unbounded(NamedTuple):
    l1: float
    l2: float

    def minimiser(self, j: int, pull: float, stiffness: float) -> float:
        return soft_threshold(pull, self.l1) / (self.l2 + stiffness)


class Separable(NamedTuple):
    """Σ l1·|w| + l2·w²/2 over lower ≤ w ≤ upper. If `table` has rows, they hold these four for each coefficient.

    A negative l1 needs 0 ≤ w ≤ upper < ∞. Its term is measured from the upper bound, which keeps it positive.
    """

    l1: float
    l2: float
    lower: float
    upper: float
    table: Floats

    def minimiser(self, j: int, pull: float, stiffness: float) -> float:
        l1, l2, lower, upper = terms(self, j)
        return clip(soft_threshold(pull, l1) / (l2 + stiffness), lower, upper)

    def thinned(self, first: int, stride: int) -> "Separable":
        return Separable(self.l1, self.l2, self.lower, self.upper, self.table[first::stride])

    def penalty_value(self, w: Floats) -> float:
        return _total_value(self, w)

    def penalty_gap(self, w: Floats, gradient: Floats, scale: float) -> float:
        return _total_gap(self, w, gradient, scale)

    def dual_scales(self, gradient: Floats) -> tuple[float, float]:
        finite = within = 1.0
        for j in range(gradient.size if self.l1 > 0 else 0):
            l1, l2, lower, upper = terms(self, j)
            if abs(gradient[j]) > l1 > 0 and (upper if gradient[j] < 0 else -lower) > 0:
                scale = l1 / abs(gradient[j]) * (1 - 2 * EPSILON)
                within = min(within, scale)
                if l2 == 0 and (upper if gradient[j] < 0 else -lower) == math.inf:
                    finite = min(finite, scale)
        return finite, within

    def pressures(self, w: Floats, gradient: Floats, out: Floats) -> None:
        for j in range(w.size):
            l1, l2, lower, upper = terms(self, j)
            slope = gradient[j] + l2 * w[j]
            rising = -slope - (l1 if w[j] >= 0 else -l1) if w[j] < upper else -math.inf
            falling = slope - (l1 if w[j] <= 0 else -l1) if w[j] > lower else -math.inf
            free = (w[j] > lower) & (w[j] < upper) & ((w[j] != 0) | (l1 == 0))
            out[j] = math.inf if free else clip(rising, falling, math.inf)

    def restricted(self, coefficients: Integers) -> tuple["Separable", Integers]:
        return self._replace(table=frozen(self.table[coefficients])) if self.table.size else self, coefficients

    def simplest(self) -> Regulariser:
        if self.table.size or self.lower > -math.inf or self.upper < math.inf:
            return self
        return _Unbounded(self.l1, self.l2) if self.l1 else _Ridge(self.l2)

    def face(self, w: Floats) -> tuple[Floats, Floats, Floats]:
        l1, l2, lower, upper = self.columns()
        lowest = np.where((w >= 0) & (l1 > 0), np.maximum(lower, 0), lower)
        highest = np.where((w <= 0) & (l1 > 0), np.minimum(upper, 0), upper)
        held = (w == lowest) | (w == highest)
        return np.where(held, w, lowest), np.where(held, w, highest), l1 * np.sign(w) + l2 * w

    def columns(self) -> tuple[Any, ...]:
        """l1, l2, lower and upper, each a number or an array."""
        return tuple(self.table.T) if self.table.size else self[:4]

    def ridge(self) -> float | Floats:
        return self.columns()[1]

    def is_quadratic(self) -> bool:
        l1, _, lower, upper = self.columns()
        return everywhere((l1 == 0) & (lower == -math.inf) & (upper == math.inf))

    def is_separable(self) -> bool:
        return True

    def feasible(self, w: Floats) -> Floats:
        lower, upper = self.columns()[2:]
        return w if everywhere((lower == -math.inf) & (upper == math.inf)) else np.clip(w, lower, upper)

    def reach(self, w: Floats) -> float:
        lower, upper = self.columns()[2:]
        return math.sqrt(np.sum(np.maximum(w - lower, upper - w) ** 2))

    def open_directions(self, size: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]] | None:
        l1, l2, lower, upper = self.columns()
        if everywhere(l1 + l2 > 0):
            return None
        falls, rises = ((l1 + l2 == 0) & (end == math.inf) for end in (-lower, upper))
        return (np.broadcast_to(falls, size), np.broadcast_to(rises, size)) if np.any(falls | rises) else None


def uniform(l1: float = 0.0, l2: float = 0.0, lower: float = -math.inf, upper: float = math.inf) -> Separable:
    """The same terms for every coefficient."""
    return Separable(float(l1), float(l2), float(lower), float(upper), _NO_TABLE)


@formula
def terms(penalty: Separable, j: int) -> tuple[float, float, float, float]:
    """l1, l2, lower and upper for coefficient j."""
    if penalty.table.shape[0]:
        row = unsigned(j)
        return penalty.table[row, 0], penalty.table[row, 1], penalty.table[row, 2], penalty.table[row, 3]
    return penalty.l1, penalty.l2, penalty.lower, penalty.upper


@formula
def _gap(penalty: Separable, j: int, w: float, pull: float) -> float:
    l1, l2, lower, upper = terms(penalty, j)
    excess = soft_threshold(pull, l1)
    best = clip(excess / l2 if excess != 0 else 0.0, lower, upper)
    if abs(best) == math.inf:
        return 0.0 if l1 + l2 == 0 else math.inf
    return l1 * (abs(w) - abs(best)) + (w - best) * (l2 * (w + best) / 2 - pull)


@inline
def _total_value(penalty: Separable, w: Floats) -> float:
    total = 0.0
    for j in range(w.size):
        l1, l2, _, upper = terms(penalty, j)
        total += abs(w[j]) * (l1 + l2 * abs(w[j]) / 2) - (l1 * upper if l1 < 0 else 0.0)
    return total


@inline
def _total_gap(penalty: Separable, w: Floats, gradient: Floats, scale: float) -> float:
    total = 0.0
    for j in range(w.size):
        total += _gap(penalty, j, w[j], -scale * gradient[j])
    return total


@dataclass(frozen=True, eq=False, repr=False)
class ElasticNet(Penalty):
    """Σⱼ factorsⱼ·(l1·|wⱼ| + l2·wⱼ²/2), subject to lowerⱼ ≤ wⱼ ≤ upperⱼ.

    `factors`, `lower` and `upper` are each one number, or one for each feature. A factor of 0 leaves a feature
    unpenalised, and an infinite one holds its coefficient at 0.
    """

    _: KW_ONLY
    l1: float
    l2: float
    factors: ArrayLike = 1.0
    lower: ArrayLike = -math.inf
    upper: ArrayLike = math.inf

    def __post_init__(self) -> None:
        for name in ("l1", "l2"):
            self.__dict__[name] = checked_number(getattr(self, name), f"the {name} strength", 0, MAX_MAGNITUDE)
        if all(type(given := getattr(self, name)) is float and given == usual for name, usual in _USUAL.items()):
            self.__dict__.update(_USUAL_ARRAYS)
            return
        factors, lower, upper = (per_item(getattr(self, name), name) for name in _USUAL)
        require(factors >= 0, factors, "factors", "must not be negative or NaN")
        require(lower <= MAX_MAGNITUDE, lower, "lower", "must be a number or -inf")
        require(upper >= -MAX_MAGNITUDE, upper, "upper", "must be a number or inf")
        self.__dict__.update(factors=factors, lower=lower, upper=upper)

    def bind(self, n_features: int, width: int, column_factors: Floats | None) -> Separable:
        if all(getattr(self, name) is usual for name, usual in _USUAL_ARRAYS.items()):
            return uniform(self.l1, self.l2)
        factors, lower, upper = (per_item(getattr(self, name), name, n_features) for name in _USUAL)
        factors, lower, upper = np.broadcast_arrays(factors, lower, upper)
        require(lower <= upper, lower, "lower", "must not be above upper")
        held = factors > MAX_MAGNITUDE
        require(~held | ((lower <= 0) & (upper >= 0)), factors, "factors", "must be finite where bounds exclude 0")
        if column_factors is not None and np.any(np.isfinite(lower) | np.isfinite(upper)):
            lower, upper = lower / column_factors, upper / column_factors
        factors, lower, upper = (np.where(held, 0.0, column) for column in (factors, lower, upper))
        columns = self.l1 * factors, self.l2 * factors, lower, upper
        if not lower.ndim:
            return uniform(*map(float, columns))
        table = np.repeat(np.stack(np.broadcast_arrays(*columns), axis=1), width, axis=0)
        return Separable(self.l1, self.l2, -math.inf, math.inf, frozen(table))


class L1(ElasticNet):
    """strength·‖w‖₁, with the `factors`, `lower` and `upper` of `ElasticNet`."""

    def __init__(self, strength: float, **options: ArrayLike) -> None:
        super().__init__(l1=strength, l2=0.0, **options)


class L2(ElasticNet):
    """strength·‖w‖²/2, with the `factors`, `lower` and `upper` of `ElasticNet`."""

    def __init__(self, strength: float, **options: ArrayLike) -> None:
        super().__init__(l1=0.0, l2=strength, **options)


class Box(ElasticNet):
    """Bounds alone: lower ≤ w ≤ upper. `Box(lower=0)` keeps the coefficients non-negative."""

    def __init__(self, lower: ArrayLike = -math.inf, upper: ArrayLike = math.inf) -> None:
        super().__init__(l1=0.0, l2=0.0, lower=lower, upper=upper)
