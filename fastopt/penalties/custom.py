"""The user's own penalties, and the adapters that give the engine all else from `value` and `prox`."""

import contextlib
import copy
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastopt.checks import check_type, checked_count
from fastopt.elementary import EPSILON
from fastopt.jit import Floats, Integers, calls_user, double, formula, frozen, kernel, method, signed, unsigned
from fastopt.penalties.protocol import Penalty, apply_prox
from fastopt.penalties.search import nearest, searched_gap, term
from fastopt.penalties.verification import check_terms, check_vector
from fastopt.user_code import described, formulas_of, plain_errors, require_methods
from fastopt.vectors import dot

# The columns of a coefficient's line: its bounds, its least point, that again if it is a kink and otherwise NaN, and
# the steepest that the penalty gets on the way down and on the way up.
LOWER, UPPER, REST, KINK, FALL, RISE = range(6)
_FAR, _NO_STEP = 1e100, 1e-150
_SAME_ORDER = frozen(np.empty(0, np.int64))


class CustomPenalty(Penalty):
    _multiplier = 1.0

    def __repr__(self) -> str:
        return described(self) if self._multiplier == 1 else f"{self._multiplier:g} * {described(self)}"

    def at_strength(self, strength: float) -> Penalty:
        """This penalty as it was defined, times the strength."""
        other = copy.copy(self)
        other.__dict__["_multiplier"] = max(strength, 1 / _FAR)
        return other


class SeparablePenalty(CustomPenalty):
    """Subclass this for a sum over coefficients of terms that are convex and never negative.

    Define value(self, j, w), the term of feature j, and prox(self, j, v, step), the w that minimises
    step·value(j, w) + (w − v)²/2. A prox that keeps to an interval makes that a constraint. Both take numbers, and are
    compiled as the methods of a `CustomLoss` are.
    """

    def bind(self, n_features: int, width: int, column_factors: Floats | None) -> "Termwise":
        require_methods(self, {"value": "j, w", "prox": "j, v, step"})
        self._check_indices(n_features)
        table, formulas = np.empty((n_features, 6)), formulas_of(self, {"value": {}, "prox": {}})
        penalty = Termwise(formulas, 1.0, _SAME_ORDER, frozen(table))
        with plain_errors(formulas, value=(0, 0.0), prox=(0, 0.0, 1.0)):
            _survey(penalty, table)
        if self._multiplier == 1:  # a path's multiples need no check of their own
            check_terms(penalty, n_features)
        if column_factors is not None and not np.isin(np.abs(table[:, :REST]), (0, math.inf)).all():
            raise ValueError(f"{self!r} bounds the coefficients in their own units, so it cannot take standardize=True")
        table[:, FALL:] *= self._multiplier
        features = frozen(np.arange(n_features).repeat(width)) if width > 1 else _SAME_ORDER
        return Termwise(formulas, self._multiplier, features, frozen(table.repeat(width, axis=0)))

    def _check_indices(self, n_features: int) -> None:
        """Compiled code would read past the end of an array that is too short."""
        for name, arguments in ("value", (1.0,)), ("prox", (1.0, 1.0)):
            try:
                with np.errstate(all="ignore"), contextlib.suppress(ArithmeticError, ValueError, TypeError, NameError):
                    getattr(self, name)(max(n_features - 1, 0), *arguments)
            except IndexError as fault:
                raise ValueError(f"{self!r} has too few values for {n_features} features: {fault}") from None


class VectorPenalty(CustomPenalty):
    """Subclass this for any convex penalty that is never negative, and grows or is constrained in every direction.

    Define value(self, w), which runs in Python, and prox(self, v, step), which is compiled and returns the array w that
    minimises step·value(w) + ‖w − v‖²/2. For a constraint, these are 0 and the projection. Both see flat arrays.
    """

    def bind(self, n_features: int, width: int, column_factors: Floats | None) -> "Whole":
        require_methods(self, {"value": "w", "prox": "v, step"})
        penalty = Whole(formulas_of(self, {"prox": {}}, allocates=True), 1.0)
        if self._multiplier == 1:
            with plain_errors(penalty.formulas, prox=(np.ones(1), 1.0)):
                check_vector(penalty, n_features * width)
        return penalty._replace(multiple=self._multiplier)


def verify_penalty(penalty: CustomPenalty, n_features: int) -> None:
    """Raise an error unless the prox is that of the value, and the value is convex and never negative."""
    check_type(penalty, "penalty", SeparablePenalty, VectorPenalty)
    penalty.bind(checked_count(n_features, "n_features", 1), 1, None)


@method
def value(formulas: Any, j: int, w: float) -> float:
    raise NotImplementedError


def prox(formulas: Any, *arguments: Any) -> Any:
    raise NotImplementedError


_term_prox, _vector_prox = method(prox), method(prox, allocates=True)


@formula
def _feature(penalty: "Termwise", j: int) -> int:
    return penalty.features[unsigned(j)] if penalty.features.size else signed(j)


class Termwise(NamedTuple):
    formulas: Any
    multiple: float
    features: Integers  # of each coefficient, unless that is its own position
    table: Floats

    def term(self, j: int, w: float) -> float:
        return self.multiple * double(value(self.formulas, _feature(self, j), w))

    def nearest(self, j: int, v: float, step: float) -> float:
        return double(_term_prox(self.formulas, _feature(self, j), v, step * self.multiple))

    def minimiser(self, j: int, pull: float, stiffness: float) -> float:
        step = 1 / max(stiffness, 1 / _FAR)
        # AdaGrad asks for the intercepts too.
        return nearest(self, j, pull * step, step) if signed(j) < self.table.shape[0] else pull * step

    def prox(self, w: Floats, step: float) -> None:
        for j in range(w.size):
            w[j] = nearest(self, j, w[j], step)

    def penalty_value(self, w: Floats) -> float:
        total = 0.0
        for j in range(w.size):
            total += term(self, j, w[j])
        return total

    def penalty_gap(self, w: Floats, gradient: Floats, scale: float) -> float:
        total = 0.0
        for j in range(w.size):
            is_open = self.table[j, FALL if gradient[j] > 0 else RISE] == 0
            total += searched_gap(self, j, w[j], 0.0 if is_open else -scale * gradient[j])
        return total

    def dual_scales(self, gradient: Floats) -> tuple[float, float]:
        finite = 1.0
        for j in range(gradient.size):
            steepest = self.table[j, FALL if gradient[j] > 0 else RISE]
            if steepest > 0 and steepest < abs(gradient[j]):
                finite = min(finite, steepest / abs(gradient[j]) * (1 - 4 * EPSILON))
        return finite, finite

    def pressures(self, w: Floats, gradient: Floats, out: Floats) -> None:
        for j in range(w.size):
            out[j] = math.inf
            if w[j] == self.table[j, REST] or w[j] == self.table[j, LOWER] or w[j] == self.table[j, UPPER]:
                step = abs(w[j] / gradient[j]) if w[j] * gradient[j] != 0 else 1.0
                out[j] = abs(nearest(self, j, w[j] - step * gradient[j], step) - w[j]) / step

    def restricted(self, coefficients: Integers) -> tuple["Termwise", Integers]:
        features = self.features[coefficients] if self.features.size else coefficients.astype(np.int64)
        return self._replace(features=frozen(features), table=frozen(self.table[coefficients])), coefficients

    def _differences(self, w: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """The face's ends, and the slopes and curvatures within it."""
        lower, upper, rest, kink = self.table.T[:FALL]
        lowest, highest = np.where(w >= kink, kink, lower), np.where(w <= kink, kink, upper)
        held = (w == lowest) | (w == highest)
        reach = np.minimum(1e-4 * np.where(w == rest, 1e-2, np.abs(w - rest)), np.minimum(w - lowest, highest - w) / 2)
        below, here, above = (self.terms(np.arange(w.size), w + side * reach) for side in (-1, 0, 1))
        reach[reach < _NO_STEP] = math.inf
        bends = np.maximum(above - 2 * here + below - 8 * EPSILON * np.abs(here), 0) / reach**2
        return np.where(held, w, lowest), np.where(held, w, highest), (above - below) / (2 * reach), bends

    def face(self, w: Floats) -> tuple[Floats, Floats, Floats]:
        return self._differences(w)[:3]

    def face_curvature(self, w: Floats, free: Integers) -> Floats:
        return np.diag(self._differences(w)[3][free])

    def curvature_product(self, w: Floats, v: Floats) -> Floats:
        return self._differences(w)[3] * v

    def terms(self, j: Integers, w: Floats) -> Floats:
        _terms(self, j, w, out := np.empty(w.size))
        return out

    def proxes(self, j: Integers, v: Floats, step: float) -> Floats:
        _proxes(self, j, v, step, out := np.empty(v.size))
        return out

    def is_separable(self) -> bool:
        return True

    def strength(self) -> float:
        return math.inf

    def feasible(self, w: Floats) -> Floats:
        return np.clip(w, self.table[:, LOWER], self.table[:, UPPER])

    def resting_point(self, size: int) -> Floats:
        return self.table[:, REST].copy()

    def costs_nothing(self, w: Floats) -> Any:
        return self._differences(w)[2] == 0

    def open_directions(self, size: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]] | None:
        falls, rises = self.table.T[FALL:] == 0
        return (falls, rises) if falls.any() or rises.any() else None


@kernel
def _terms(penalty: Termwise, j: Integers, w: Floats, out: Floats) -> None:
    for k in range(j.size):
        out[k] = term(penalty, j[k], w[k])


@kernel
def _proxes(penalty: Termwise, j: Integers, v: Floats, step: float, out: Floats) -> None:
    for k in range(j.size):
        out[k] = nearest(penalty, j[k], v[k], step)


@kernel
def _survey(penalty: Termwise, table: Floats) -> None:
    for j in range(len(table)):
        for side in range(2):
            sign = 2.0 * side - 1
            end = nearest(penalty, j, sign * _FAR, _NO_STEP)
            bounded = sign * end < _FAR / 2
            slope = math.inf if bounded else (term(penalty, j, end) - term(penalty, j, end / 2)) / abs(end / 2)
            table[j, LOWER + side], table[j, FALL + side] = end if bounded else sign * math.inf, slope
        rest = nearest(penalty, j, 0.0, 1.0)
        for k in range(1, 40):
            rest, before = nearest(penalty, j, rest, 16.0**k), rest
            if abs(rest - before) <= EPSILON * abs(rest):
                break
        nudge = 1e-9 * abs(rest) + 1e-30
        sticks = nearest(penalty, j, rest + nudge, 1.0) == rest or nearest(penalty, j, rest - nudge, 1.0) == rest
        table[j, REST], table[j, KINK] = rest, rest if sticks else math.nan


@calls_user
def _replace_by_prox(formulas: Any, w: Floats, step: float) -> None:
    w[:] = _vector_prox(formulas, w.copy(), step)


class Whole(NamedTuple):
    """Only its prox runs in kernels."""

    formulas: Any
    multiple: float

    def prox(self, w: Floats, step: float) -> None:
        _replace_by_prox(self.formulas, w, step * self.multiple)

    def term(self, j: int, w: Floats) -> float:
        return self.multiple * float(self.formulas.source.value(w.copy()))

    def nearest(self, j: int, v: Floats, step: float) -> Floats:
        apply_prox(self, w := v.copy(), step)
        return w

    def inner(self, a: Floats, b: Floats) -> float:
        return dot(a, b)

    def is_opaque(self) -> bool:
        return True

    def penalty_value(self, w: Floats) -> float:
        return self.term(0, w)

    def penalty_gap(self, w: Floats, gradient: Floats, scale: float) -> float:
        return searched_gap(self, 0, w, -scale * gradient)

    def dual_scales(self, gradient: Floats) -> tuple[float, float]:
        """For a norm, one over the dual norm, by Dinkelbach's iteration. Any other scale only makes a looser gap."""
        level = 1.0
        for _ in range(30):
            excess = self.nearest(0, -gradient, level)
            if not (cost := self.term(0, excess)) > 0:
                return 1.0, 1 / level
            level = max(level, -dot(gradient, excess) / cost) * (1 + 1e-13)
            if not level < _FAR:
                break
        return 1.0, 1.0

    def strength(self) -> float:
        return math.inf

    def feasible(self, w: Floats) -> Floats:
        return self.nearest(0, w, _NO_STEP)

    def face(self, w: Floats) -> tuple[Floats, Floats, Floats]:
        raise TypeError(f"{self.formulas!r} has no derivatives; pass penalty=False")

    def curvature_product(self, w: Floats, v: Floats) -> Floats:
        return self.face(w)[2]
