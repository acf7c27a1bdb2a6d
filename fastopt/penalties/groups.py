"""The group lasso."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastopt.checks import MAX_MAGNITUDE, checked_number, per_item, require
from fastopt.elementary import EPSILON
from fastopt.jit import Floats, Integers, frozen, inline
from fastopt.penalties.protocol import Penalty


class Groups(NamedTuple):
    """Σ factors·(l1·‖w_g‖ + l2·‖w_g‖²/2), where group g holds the coefficients members[starts[g] : starts[g + 1]]."""

    l1: float
    l2: float
    factors: Floats
    starts: Integers
    members: Integers

    def prox(self, w: Floats, step: float) -> None:
        for g in range(self.factors.size):
            norm, scaled = math.sqrt(_dot(self, g, w, w)), step * self.factors[g]
            kept = (1 - scaled * self.l1 / norm) / (1 + scaled * self.l2) if norm > scaled * self.l1 else 0.0
            for position in range(self.starts[g], self.starts[g + 1]):
                w[self.members[position]] *= kept

    def penalty_value(self, w: Floats) -> float:
        total = 0.0
        for g in range(self.factors.size):
            norm = math.sqrt(_dot(self, g, w, w))
            if norm > 0:
                total += self.factors[g] * norm * (self.l1 + self.l2 * norm / 2)
        return total

    def penalty_gap(self, w: Floats, gradient: Floats, scale: float) -> float:
        total = 0.0
        for g in range(self.factors.size):
            l1, l2 = self.factors[g] * self.l1, self.factors[g] * self.l2
            if 0 < l1 + l2 < math.inf:
                norm, excess = math.sqrt(_dot(self, g, w, w)), scale * math.sqrt(_dot(self, g, gradient, gradient)) - l1
                total += norm * (l1 + l2 * norm / 2) + scale * _dot(self, g, w, gradient)
                total += excess * excess / (2 * l2) if excess > 0 else 0.0
        return total

    def dual_scales(self, gradient: Floats) -> tuple[float, float]:
        within = 1.0
        for g in range(self.factors.size):
            norm = math.sqrt(_dot(self, g, gradient, gradient))
            if norm > self.factors[g] * self.l1 > 0:
                within = min(within, self.factors[g] * self.l1 / norm * (1 - 8 * EPSILON))
        return 1.0 if self.l2 > 0 else within, within

    def pressures(self, w: Floats, gradient: Floats, out: Floats) -> None:
        for g in range(self.factors.size):
            excess = math.sqrt(_dot(self, g, gradient, gradient)) - self.factors[g] * self.l1
            pressure = -math.inf if self.factors[g] == math.inf else math.inf if _dot(self, g, w, w) > 0 else excess
            for position in range(self.starts[g], self.starts[g + 1]):
                out[self.members[position]] = pressure

    def group_minimiser(self, g: int, pulls: Floats, stiffness: Floats, out: Floats) -> None:
        """For consecutive members, minimise the group's penalty + Σ stiffness·w²/2 − pulls·w."""
        first, last = self.starts[g], self.starts[g + 1]
        l1, l2 = self.factors[g] * self.l1, self.factors[g] * self.l2
        # Each w is pull·norm/((stiffness + l2)·norm + l1). Newton's method finds the norm from below, as it does
        # a trust region's multiplier.
        norm = 0.0 if l1 > 0 else 1.0
        for _ in range(50 if l1 > 0 else 0):
            total = slope = 0.0
            for c in range(first, last):
                divisor = (stiffness[c] + l2) * norm + l1
                total += (pulls[c] / divisor) ** 2
                slope += (pulls[c] / divisor) ** 2 * (stiffness[c] + l2) / divisor
            if not total > 1 + 4 * EPSILON:
                break
            norm += total * (math.sqrt(total) - 1) / slope
        for c in range(first, last):
            out[c] = pulls[c] * norm / ((stiffness[c] + l2) * norm + l1)

    def _per_member(self, per_group: NDArray[Any]) -> NDArray[Any]:
        spread = np.empty(self.members.size, per_group.dtype)
        spread[self.members] = np.repeat(per_group, np.diff(self.starts))
        return spread

    def restricted(self, coefficients: Integers) -> tuple["Groups", Integers]:
        chosen = np.zeros(self.factors.size, bool)
        chosen[self._per_member(np.arange(chosen.size))[coefficients]] = True
        sizes = np.diff(self.starts)
        members = self.members[np.repeat(chosen, sizes)]
        arrays = self.factors[chosen], np.r_[0, np.cumsum(sizes[chosen])], np.arange(members.size)
        return Groups(self.l1, self.l2, *map(frozen, arrays)), members

    def _tensions(self, w: Floats) -> tuple[Floats, Floats]:
        """For each coefficient, its group's norm, and its L1 strength over that; 0 where the norm is."""
        norms = self._per_member(np.sqrt(np.add.reduceat(w[self.members] ** 2, self.starts[:-1])))
        return norms, np.where(norms > 0, self._per_member(self.factors * self.l1) / norms, 0.0)

    def face(self, w: Floats) -> tuple[Floats, Floats, Floats]:
        norms, tensions = self._tensions(w)
        # A group cannot pass through zero while its largest member keeps its sign.
        leads = (np.abs(w) == self._per_member(np.maximum.reduceat(np.abs(w[self.members]), self.starts[:-1]))) & (
            tensions > 0
        )
        lowest = np.where((norms == 0) | (leads & (w > 0)), 0.0, -math.inf)
        highest = np.where((norms == 0) | (leads & (w < 0)), 0.0, math.inf)
        return lowest, highest, (tensions + self.ridge()) * w

    def face_curvature(self, w: Floats, free: Integers) -> Floats:
        norms, tensions = (array[free] for array in self._tensions(w))
        labels, radial = self._per_member(np.arange(self.factors.size))[free], w[free] / norms * np.sqrt(tensions)
        return np.diag(tensions + self.ridge()[free]) - np.outer(radial, radial) * (labels[:, None] == labels)

    def curvature_product(self, w: Floats, v: Floats) -> Floats:
        norms, tensions = self._tensions(w)
        along = self._per_member(np.add.reduceat((w * v)[self.members], self.starts[:-1]))
        return tensions * (v - np.where(norms > 0, w * along / norms**2, 0.0)) + self.ridge() * v

    def ridge(self) -> Floats:
        return self._per_member(np.minimum(self.factors, MAX_MAGNITUDE) * self.l2)

    def feasible(self, w: Floats) -> Floats:
        return np.where(self._per_member(self.factors == math.inf), 0.0, w)

    def open_directions(self, size: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]] | None:
        free = self.factors == 0 if self.l1 + self.l2 else self.factors < math.inf
        return (self._per_member(free),) * 2 if free.any() else None


@inline
def _dot(groups: Groups, g: int, a: Floats, b: Floats) -> float:
    total = 0.0
    for position in range(groups.starts[g], groups.starts[g + 1]):
        total += a[groups.members[position]] * b[groups.members[position]]
    return total


@dataclass(frozen=True, eq=False, repr=False)
class GroupLasso(Penalty):
    """Σ over groups g of factors_g·(l1·‖w_g‖ + l2·‖w_g‖²/2), which keeps or drops each group as a whole.

    Args:
        l1: The weight of each group's Euclidean norm.
        groups: An integer label for each feature. By default each feature is a group, which under the multinomial loss
            holds its coefficients for all classes.
        l2: The strength of an added L2 penalty.
        factors: One number, or one for each group in the order of their labels. 0 leaves a group unpenalised, and
            infinity holds it at 0.
    """

    l1: float
    groups: ArrayLike | None = None
    _: KW_ONLY
    l2: float = 0.0
    factors: ArrayLike = 1.0

    def __post_init__(self) -> None:
        for name in ("l1", "l2"):
            self.__dict__[name] = checked_number(getattr(self, name), f"the {name} strength", 0, MAX_MAGNITUDE)
        self.__dict__["factors"] = factors = per_item(self.factors, "factors", item="group")
        require(factors >= 0, factors, "factors", "must not be negative or NaN")
        if self.groups is not None:
            self.__dict__["groups"] = labels = per_item(self.groups, "groups")
            require(labels == np.floor(labels), labels, "groups", "must hold an integer label for each feature")

    def bind(self, n_features: int, width: int, column_factors: Floats | None) -> Groups:
        labels = np.arange(n_features) if self.groups is None else np.asarray(self.groups)
        if labels.shape != (n_features,):
            raise ValueError(
                f"groups must have a label for each feature ({n_features}), but its shape is {labels.shape}"
            )
        sizes = np.unique(labels, return_counts=True)[1] * width
        factors = np.broadcast_to(per_item(self.factors, "factors", sizes.size, "group"), sizes.size)
        members = np.argsort(np.repeat(labels, width), kind="stable")
        arrays = np.where(factors > MAX_MAGNITUDE, math.inf, factors), np.r_[0, np.cumsum(sizes)], members
        return Groups(self.l1, self.l2, *map(frozen, arrays))
