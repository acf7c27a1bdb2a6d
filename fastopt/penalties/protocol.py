"""What the engine asks of a penalty.

A `Penalty` is what the user writes. It binds to a problem as a `Regulariser`: a named tuple that kernels can take, with
methods named after the functions here. Throughout, w is the flat coefficients, and a pull is minus the loss's gradient.
"""

import abc
import copy
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastopt.jit import Floats, Integers, formula, kernel, method

Regulariser = Any


class Penalty(abc.ABC):
    """A convex function of the coefficients that is never negative."""

    l1: float
    l2: float

    def __repr__(self) -> str:
        """The settings that are not at their defaults, with arrays cut short."""
        given = {name: value for name, value in vars(self).items() if np.any(value != getattr(type(self), name, 0))}
        shown = (f"{name}={f'<{value.size:,} values>' if np.ndim(value) else value}" for name, value in given.items())
        return f"{type(self).__name__}({', '.join(shown)})"

    @abc.abstractmethod
    def bind(self, n_features: int, width: int, column_factors: Floats | None) -> Regulariser:
        """The penalty on `width` coefficients a feature, where the columns were multiplied by these factors."""

    def at_strength(self, strength: float) -> "Penalty":
        """The same shape, with this strength for its L1 part, or for its L2 part if there is no other."""
        other = copy.copy(self)
        other.__dict__.update({"l1": strength, "l2": strength * (self.l2 / self.l1)} if self.l1 else {"l2": strength})
        return other


def check_penalty(penalty: Any) -> None:
    if not isinstance(penalty, Penalty | None):
        raise TypeError(f"penalty must be a penalty such as fastopt.L2(0.01), or None, not {penalty!r}")


@method
def minimiser(penalty: Regulariser, j: int, pull: float, stiffness: float) -> float:
    """The w that minimises penalty_j(w) + stiffness·w²/2 − pull·w. The prox of v is at (v/step, 1/step)."""
    raise NotImplementedError


@method
def prox(penalty: Regulariser, w: Floats, step: float) -> None:
    """Replace w by the v that minimises step·penalty(v) + ‖v − w‖²/2. For a set, that is the projection."""
    for j in range(w.size):
        w[j] = minimiser(penalty, j, w[j] / step, 1 / step)


@formula
def proximal_step(penalty: Regulariser, x: Floats, n_penalised: int, gradient: Floats, step: float) -> None:
    """x ← prox(x − step·gradient), where only the first so many entries have a penalty."""
    for j in range(x.size):
        x[j] -= step * gradient[j]
    prox(penalty, x[:n_penalised], step)


@kernel
def apply_prox(penalty: Regulariser, w: Floats, step: float) -> None:
    """`prox`, for Python to call."""
    prox(penalty, w, step)


@method
def penalty_value(penalty: Regulariser, w: Floats) -> float:
    """At feasible coefficients, so 0 for a set."""
    return 0.0


@method
def penalty_gap(penalty: Regulariser, w: Floats, gradient: Floats, scale: float) -> float:
    """penalty(w) + conjugate(pull) − pull·w at pull = −scale·gradient, leaving out any pull in an open direction."""
    raise NotImplementedError


@method
def dual_scales(penalty: Regulariser, gradient: Floats) -> tuple[float, float]:
    """The largest scales, up to 1, at which that gap is finite, and at which the pull is within every L1 threshold."""
    return 1.0, 1.0


@method
def pressures(penalty: Regulariser, w: Floats, gradient: Floats, out: Floats) -> None:
    """How fast F would fall as each coefficient left its kink or bound: infinite if it is at neither."""
    raise NotImplementedError


@method
def group_minimiser(penalty: Regulariser, g: int, pulls: Floats, stiffness: Floats, out: Floats) -> None:
    """`minimiser` for one group of a restricted penalty that is not separable."""
    raise NotImplementedError


# The rest run in Python.


@method
def restricted(penalty: Regulariser, coefficients: Integers) -> tuple[Regulariser, Integers]:
    """The penalty on just these coefficients and any that are tied to them, and all of those in its own order."""
    raise NotImplementedError


@method
def simplest(penalty: Regulariser) -> Regulariser:
    """Something with the same `minimiser` and no more, for loops that call it on every entry of the matrix."""
    return penalty


@method
def face(penalty: Regulariser, w: Floats) -> tuple[Floats, Floats, Floats]:
    """The ends of a box around w in which the penalty is smooth, and its slopes at w."""
    return w, w, np.zeros(w.size)


@method
def face_curvature(penalty: Regulariser, w: Floats, free: Integers) -> Floats:
    """The penalty's Hessian in some coefficients that are inside that box."""
    return np.diag(np.broadcast_to(ridge(penalty), w.size)[free])


@method
def curvature_product(penalty: Regulariser, w: Floats, v: Floats) -> Floats:
    """The derivative of those slopes along v."""
    return ridge(penalty) * v


@method
def ridge(penalty: Regulariser) -> float | Floats:
    """The strength of the L2 part, for all coefficients or for each."""
    return 0.0


@method
def strength(penalty: Regulariser) -> float:
    """The size of the slopes that it resists; 0 if it only constrains, and infinite if that is not known."""
    return 0.0 if is_coupled_set(penalty) else abs(penalty.l1) + math.sqrt(penalty.l2)


@method
def is_quadratic(penalty: Regulariser) -> bool:
    """Whether the L2 part is all that there is."""
    return False


@method
def is_separable(penalty: Regulariser) -> bool:
    """Whether it is a sum over coefficients, with a `minimiser` for each."""
    return False


@method
def feasible(penalty: Regulariser, w: Floats) -> Floats:
    """The nearest coefficients with a finite penalty."""
    apply_prox(penalty, nearest := w.copy(), 1.0)
    return nearest


@method
def resting_point(penalty: Regulariser, size: int) -> Floats:
    """Where the penalty is least."""
    return feasible(penalty, np.zeros(size))


@method
def is_opaque(penalty: Regulariser) -> bool:
    """Whether it has only a prox of the whole vector, and gives its value and gap in Python."""
    return False


@method
def costs_nothing(penalty: Regulariser, w: Floats) -> Any:
    """Whether each coefficient that has an open direction is unpenalised where it is."""
    return True


@method
def reach(penalty: Regulariser, w: Floats) -> float:
    """How far from w the furthest feasible coefficients are."""
    return math.inf


@method
def open_directions(penalty: Regulariser, size: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]] | None:
    """Which coefficients can fall, and which can rise, for ever at no cost; None if none can."""
    return None


@method
def is_coupled_set(penalty: Regulariser) -> bool:
    """Whether it is one constraint on all the coefficients, which has the operations below."""
    return False


@method
def usage(penalty: Regulariser, w: Floats) -> float:
    """The share of the set's size that w takes."""
    raise NotImplementedError


@method
def relaxed(penalty: Regulariser, multiplier: float) -> Regulariser:
    """The penalty that stands in for the constraint at this Lagrange multiplier."""
    raise NotImplementedError


@method
def multiplier(penalty: Regulariser, gradient: Floats) -> float:
    """The Lagrange multiplier, if this is the loss's gradient at the optimum."""
    raise NotImplementedError


@method
def is_equality(penalty: Regulariser) -> bool:
    """Whether all of the size must be used, so that the multiplier may be negative."""
    return False


def is_strongly_convex(penalty: Regulariser) -> bool:
    return everywhere(ridge(penalty) > 0)


def everywhere(holds: bool | NDArray[np.bool_]) -> bool:
    """Whether something holds for all coefficients, without NumPy's overhead if they are alike."""
    return bool(holds.all() if isinstance(holds, np.ndarray) else holds)
