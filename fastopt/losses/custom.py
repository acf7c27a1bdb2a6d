"""The user's own loss, and the adapter that gives the engine whatever it leaves out. See docs/extending.md."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastopt.checks import check_choice
from fastopt.elementary import clip
from fastopt.jit import Floats, double, frozen, kernel, method
from fastopt.losses.protocol import Targets, conjugate, curvature, derivative, dual_step, value
from fastopt.losses.search import bracket, newton_dual_step, searched_conjugate, searched_dual_step
from fastopt.user_code import described, formulas_of, plain_errors, require_methods

METHODS = {"value": "y, z", "derivative": "y, z", "curvature": "y, z", "conjugate": "y, u", "dual_step": "y, z, u, q"}
OPTIONAL = ("curvature", "conjugate", "dual_step")


class CustomLoss:
    """Subclass this for a loss of your own, convex in the score z and never negative.

    Define value(self, y, z) and derivative(self, y, z), on numbers. They are compiled, and may use the object's numbers
    and arrays, its other methods, and plain functions. These are found numerically unless you define them:
    curvature(self, y, z), conjugate(self, y, u) and dual_step(self, y, z, u, q).

    Attributes:
        targets: "real"; "counts", which are not negative; or "signs", for two classes that the methods see as ±1.
        smooth: False says that the loss has a kink, which is otherwise found numerically.
    """

    targets = "real"
    smooth = True

    def __repr__(self) -> str:
        return described(self)


@method
def _curvature(formulas: Any, loss: "Adapted", y: float, z: float) -> float:
    ahead = z + (loss.probe + 2.0**-36 * (abs(z) + abs(y)))
    return clip((derivative(loss, y, ahead) - derivative(loss, y, z)) / (ahead - z), 0.0, math.inf)


def _given_curvature(formulas: Any, loss: "Adapted", y: float, z: float) -> float:
    return double(curvature(formulas, y, z))


@method
def _conjugate(formulas: Any, loss: "Adapted", y: float, u: float, z: float) -> float:
    return searched_conjugate(loss, y, u, z, loss.smooth)


def _given_conjugate(formulas: Any, loss: "Adapted", y: float, u: float, z: float) -> float:
    return double(conjugate(formulas, y, u))


@method
def _dual_step(formulas: Any, loss: "Adapted", y: float, z: float, u: float, q: float) -> float:
    quick = newton_dual_step(loss, y, z, u, q, loss.stride) if loss.smooth else math.nan
    return searched_dual_step(loss, y, z, u, q, loss.smooth) if math.isnan(quick) else quick


def _given_dual_step(formulas: Any, loss: "Adapted", y: float, z: float, u: float, q: float) -> float:
    return double(dual_step(formulas, y, z, u, q))


_ENTRIES: dict[str, dict[str, Any]] = {
    "value": {},
    "derivative": {},
    "curvature": {"_curvature": _given_curvature},
    "conjugate": {"_conjugate": _given_conjugate},
    "dual_step": {"_dual_step": _given_dual_step},
}


class Adapted(NamedTuple):
    """The numbers are what `verification.py` learns of the loss on a problem's targets."""

    formulas: Any
    smooth: bool
    probe: float = 1e-6  # the step for differences
    stride: float = 0.0  # over which the curvature changes by a few percent at most
    curvature_bound: float = math.inf

    def value(self, y: float, z: float) -> float:
        return double(value(self.formulas, y, z))

    def derivative(self, y: float, z: float) -> float:
        return double(derivative(self.formulas, y, z))

    def curvature(self, y: float, z: float) -> float:
        return _curvature(self.formulas, self, y, z)

    def conjugate_near(self, y: float, u: float, z: float) -> float:
        return _conjugate(self.formulas, self, y, u, z)

    def dual_step(self, y: float, z: float, u: float, q: float) -> float:
        return _dual_step(self.formulas, self, y, z, u, q)

    def targets(self) -> Targets:
        return Targets[self.formulas.source.targets.upper()]

    def is_smooth(self) -> bool:
        return self.smooth

    def largest_curvature(self) -> float:
        return self.curvature_bound

    def baseline(self, y: Floats, weights: Floats, z: Floats) -> float:
        if self.targets() is Targets.SIGNS and not z.any():  # there are only two kinds of row
            y, weights, z = np.array([-1.0, 1.0]), np.array([np.sum(weights * (y * s > 0)) for s in (-1, 1)]), z[:2]
        shift = _best_shift(_MeanLoss(self, frozen(y), frozen(weights), frozen(np.resize(z, y.size))), self.smooth)
        return shift if abs(shift) < 1e100 else 0.0

    def escape(self, y: Floats) -> Floats | None:
        two_kinds = self.targets() is Targets.SIGNS
        levels = np.array([-1.0, 1.0]) if two_kinds else y
        signs = np.zeros(levels.size)
        for sign in (-1.0, 1.0):  # the loss still falls far away, ever more slowly, and never turns
            rows = np.flatnonzero(~(sign * tabulated(self, levels, sign * 1e120)[1] > 0))
            near, far = (sign * tabulated(self, levels[rows], sign * reach)[1] for reach in (0.0, 300.0))
            signs[rows[(far < 0) & (far > 1e-3 * near)]] = sign
        return (np.where(y > 0, signs[1], signs[0]) if two_kinds else signs) if signs.any() else None

    def mean(self, z: Floats) -> Floats:
        if not self.gives_mean():
            return z
        fitted = np.asarray(self.formulas.source.mean(z), np.float64)
        return np.stack([1 - fitted, fitted], axis=1) if self.targets() is Targets.SIGNS else fitted

    def gives_mean(self) -> bool:
        return hasattr(self.formulas.source, "mean")


def adapted(loss: CustomLoss) -> Adapted:
    require_methods(loss, METHODS, OPTIONAL)
    check_choice(loss.targets, f"{type(loss).__name__}.targets", ("real", "counts", "signs"))
    made = Adapted(formulas_of(loss, _ENTRIES), bool(loss.smooth))
    with plain_errors(made.formulas, value=(1.0, 0.0), derivative=(1.0, 0.0), curvature=(1.0, 0.0)):
        tabulated(made, np.empty(0), 0.0)
    return made


@kernel
def _tabulate(loss: Adapted, y: Floats, z: Floats, values: Floats, slopes: Floats, bends: Floats) -> None:
    for i in range(y.size):
        values[i], slopes[i] = value(loss, y[i], z[i]), derivative(loss, y[i], z[i])
        bends[i] = curvature(loss, y[i], z[i])


def tabulated(loss: Adapted, y: Any, z: Any) -> Floats:
    """The values, derivatives and curvatures."""
    table = np.empty((3, *np.broadcast_shapes(np.shape(y), np.shape(z))))
    y, z = (array.astype(np.float64, order="C").ravel() for array in np.broadcast_arrays(y, z))
    _tabulate(loss, y, z, *table.reshape(3, table[0].size))
    return table


class _MeanLoss(NamedTuple):
    """The mean loss as a function of a shift in all the scores."""

    loss: Adapted
    y: Floats
    weights: Floats
    z: Floats

    def value(self, _: float, shift: float) -> float:
        total = 0.0
        for i in range(self.y.size):
            total += self.weights[i] * value(self.loss, self.y[i], self.z[i] + shift) if self.weights[i] > 0 else 0.0
        return total

    def derivative(self, _: float, shift: float) -> float:
        total = sizes = 0.0
        for i in range(self.y.size):
            term = self.weights[i] * derivative(self.loss, self.y[i], self.z[i] + shift) if self.weights[i] > 0 else 0.0
            total, sizes = total + term, sizes + abs(term)
        return 0.0 if abs(total) < 1e-14 * sizes else total


@kernel
def _best_shift(mean_loss: _MeanLoss, smooth: bool) -> float:
    low, high, _, _ = bracket(mean_loss, 0.0, 0.0, 0.0, 0.0, smooth, 0.0)
    return (low + high) / 2
