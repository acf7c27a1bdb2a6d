"""Check a user's loss against itself on a grid of scores, and learn its shape there.

The certificate rests on these formulas, so every problem does this. The tests are inequalities that any convex function
meets, kinks and all.
"""

import contextlib
import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastopt.elementary import EPSILON
from fastopt.jit import Floats, kernel
from fastopt.losses.custom import OPTIONAL, Adapted, tabulated
from fastopt.losses.protocol import Targets, conjugate, dual_step
from fastopt.losses.search import searched_dual_step
from fastopt.user_code import plain_errors

_SAMPLED_TARGETS = 9
_NEAR = np.geomspace(1.1e-4, 29, 28)
_FAR = np.array([97, 997, 1e6])
# The second of a close pair of scores is this much further out.
_PAIRED = 1 + 1e-4
# How far a formula may be off, relative to the size of its terms.
_SLACK = 1e-10


def verified(loss: Adapted, y: Floats) -> Adapted:
    """The loss, with what it is like on these targets filled in."""
    levels = np.array([-1.0, 1.0])
    if loss.targets() is not Targets.SIGNS:
        sample = np.sort(np.r_[y.min(), y[:: y.size // 1000 + 1], y.max()])
        levels = np.unique(sample[np.linspace(0, sample.size - 1, _SAMPLED_TARGETS).astype(np.intp)])
    return Adapted(loss.formulas, *_shape(loss.formulas, bool(loss.formulas.source.smooth), tuple(levels)))


def _check_indices(source: Any, levels: tuple[float, ...]) -> None:
    """Compiled code would read past the end of an array that is too short for a target."""
    for name in "value", "derivative":
        for y in levels[0], levels[-1]:
            try:
                with contextlib.suppress(ArithmeticError, ValueError, TypeError, NameError):
                    getattr(source, name)(y, 0.0)
            except IndexError as fault:
                raise ValueError(f"{type(source).__name__}.{name} reads past an array at y={y:g}: {fault}") from None


@functools.lru_cache(64)
def _shape(formulas: Any, smooth: bool, levels: tuple[float, ...]) -> tuple[bool, float, float, float]:
    unit, largest = float(np.ptp(levels) or abs(levels[0]) or 1.0), max(map(abs, levels))
    loss = Adapted(formulas, smooth, 1e-6 * min(max(unit, 1e-3), 1.0))
    # On tiny targets a fault would pass for rounding error.
    y = np.append(levels, np.divide(levels, largest) if 0 < largest < 1e-3 else [])
    with np.errstate(all="ignore"):
        _check_indices(formulas.source, levels)
        grid = _Grid(loss, y[:, None], unit)
        grid.check_derivative()
        grid.check_sign()
        smooth = smooth and not grid.has_a_kink()
        with plain_errors(formulas, conjugate=(1.0, 0.0), dual_step=(1.0, 0.0, 0.0, 1.0)):
            for name in filter(dir(formulas).__contains__, OPTIONAL):
                getattr(grid, f"check_{name}")()
        return (
            (True, loss.probe, grid.stride(), grid.curvature_bound()) if smooth else (False, loss.probe, 0.0, math.inf)
        )


@kernel
def _conjugates(loss: Adapted, y: Floats, u: Floats, out: Floats) -> None:
    for i in range(y.size):
        out[i] = conjugate(loss.formulas, y[i], u[i])


@kernel
def _dual_steps(loss: Adapted, y: Floats, z: Floats, u: Floats, q: float, given: Floats, searched: Floats) -> None:
    for i in range(y.size):
        given[i] = dual_step(loss, y[i], z[i], u[i], q)
        searched[i] = searched_dual_step(loss, y[i], z[i], u[i], q, False)


class _Grid:
    """A row of rising scores for each target. Where a formula overflows, comparisons with NaN let it pass."""

    def __init__(self, loss: Adapted, y: Floats, unit: float) -> None:
        self._loss, self._y = loss, y
        outward = np.r_[_NEAR, _NEAR * _PAIRED, _FAR]
        offsets = np.r_[-outward, 0, outward]
        self._z = z = np.sort(np.hstack([offsets + 0 * y, y + unit * offsets]))
        self._is_near = (np.abs(z) < 30) | (np.abs(z - y) < 30 * unit)
        table = tabulated(loss, y, z)
        for name, column in zip(("value", "derivative"), table, strict=False):
            rule = "must be a number at every score"
            self._refuse(np.isnan(column) & (np.abs(z) < 30), name, rule, z=z, gives=column)
        self._overflows: Any = ~np.isfinite(table[:2]).all(axis=0)
        self._values, self._slopes, self._bends = np.where(self._overflows, math.nan, table)
        self._base = 1 + np.abs(tabulated(loss, y, 0.0)[0])
        self._sizes = self._base + np.abs(self._values) + np.abs(z) * (np.abs(self._slopes) + np.abs(y))

    def _refuse(self, faults: NDArray[np.bool_], name: str, rule: str, **shown: Any) -> None:
        if faults.any():
            columns = np.broadcast_arrays(faults, self._y, *shown.values())[1:]
            at = np.argmin(np.where(faults, np.abs(np.abs(columns[1]) - 1), math.inf))  # the most ordinary
            place = ", ".join(f"{key}={part.flat[at]:.6g}" for key, part in zip(("y", *shown), columns, strict=True))
            raise ValueError(f"{type(self._loss.formulas.source).__name__}.{name} {rule}; see {place}")

    def check_derivative(self) -> None:
        z, slopes, widths, rises = self._z, self._slopes, np.diff(self._z), np.diff(self._values)
        slack, numerical = _SLACK * (self._sizes[:, :-1] + self._sizes[:, 1:]), rises / widths
        # Over the narrowest intervals, what is off is the formula's own rounding error.
        off = np.maximum(slopes[:, :-1] * widths - rises, rises - slopes[:, 1:] * widths)
        slack += 10 * np.fmax.reduce(np.where((widths < 1e-6) & (np.abs(z[:, 1:]) < 1), off, 0), 1, keepdims=True)
        too_steep, too_flat = slopes[:, :-1] * widths > rises + slack, slopes[:, 1:] * widths < rises - slack
        self._refuse(too_steep & too_flat, "value", "must be convex in z", z=z[:, :-1])
        faults, close = too_steep | too_flat, widths < 2e-4 * np.abs(z[:, 1:])
        self._refuse(
            faults & close if (faults & close).any() else faults, "derivative", "does not match value",
            z=z[:, :-1], gives=slopes[:, :-1], numerical=numerical,
        )  # fmt: skip

    def _halved(self, go_up: Any, times: int) -> tuple[Floats, Floats, Floats]:
        """Halve each interval, keeping the upper half where go_up(slopes at its start, middle and end)."""
        low, high, low_slope, high_slope = self._z[:, :-1], self._z[:, 1:], self._slopes[:, :-1], self._slopes[:, 1:]
        for _ in range(times):
            middle = (low + high) / 2
            slope = tabulated(self._loss, self._y, middle)[1]
            up = go_up(low_slope, slope, high_slope)
            low, low_slope = np.where(up, middle, low), np.where(up, slope, low_slope)
            high, high_slope = np.where(up, high, middle), np.where(up, high_slope, slope)
        return (low + high) / 2, low_slope, high_slope

    def check_sign(self) -> None:
        z = self._halved(lambda _, slope, __: slope < 0, 24)[0]
        values = tabulated(self._loss, self._y, z)[0]
        rule = "must never be negative, so add a constant, which may depend on y"
        slack = 64 * EPSILON * (self._base + np.abs(z) * (1 + np.abs(self._y)))
        self._refuse((values < -slack) & (values > -math.inf), "value", rule, z=z, gives=values)

    @functools.cached_property
    def _steepest(self) -> tuple[Floats, Floats, Floats]:
        """Where the derivative rises fastest in each interval, and its values just before and after."""
        return self._halved(lambda low, middle, high: high - middle > middle - low, 36)

    def has_a_kink(self) -> bool:
        z, below, above = self._steepest
        noise = 1e-7 * (np.abs(below) + np.abs(above)) + 1e-12 * (1 + np.abs(self._y))
        resolved = np.diff(self._z) > 1e-9 * np.abs(z)
        return bool((resolved & (above - below > noise + 1e-3 * np.diff(self._slopes))).any())

    def check_curvature(self) -> None:
        widths, ends = np.diff(self._z), np.array([self._bends[:, :-1], self._bends[:, 1:]])
        numerical = np.diff(self._slopes) / widths
        noise = _SLACK * (1 + np.abs(self._y) + np.abs(self._slopes[:, 1:])) / widths
        faults = (numerical > 1.01 * ends.max(axis=0) + noise) | (numerical < 0.99 * ends.min(axis=0) - noise)
        # Where the curvature is level, no kink or peak lies between the two.
        level = (np.ptp(ends, axis=0) <= 0.01 * np.abs(ends[0])) & (widths < 2e-4 * np.abs(self._z[:, 1:] - self._y))
        faults = (faults & level) | (np.isnan(ends[0]) & (np.abs(self._z[:, :-1]) < 30) & ~self._overflows[:, :-1])
        self._refuse(
            faults, "curvature", "does not match derivative", z=self._z[:, :-1], gives=ends[0], numerical=numerical
        )

    def check_conjugate(self) -> None:
        slopes = np.where(self._is_near, self._slopes, math.nan)
        attained, zero = slopes * self._z - self._values, 0 * self._y
        # Between and beyond the derivatives, the grid gives only bounds.
        u = np.hstack([slopes, (slopes[:, :-1] + slopes[:, 1:]) / 2, zero, 2 * slopes, -slopes])
        _conjugates(self._loss, np.repeat(self._y, u.shape[1]), u.ravel(), (given := np.empty(u.shape)).ravel())
        lines = u[:, :, None] * self._z[:, None] - (self._values + _SLACK * self._sizes)[:, None]
        lowest = np.fmax.reduce(lines - _SLACK * np.abs(u[:, :, None] * self._z[:, None]), axis=2)
        ceiling = attained + _SLACK * self._sizes
        highest = np.hstack([ceiling, (ceiling[:, :-1] + ceiling[:, 1:]) / 2, _SLACK * self._base])
        highest = np.pad(highest, ((0, 0), (0, 2 * slopes.shape[1])), constant_values=math.nan)
        rule = "must be a number at the ends of its domain too, as fastopt.xlogx(0) is"
        self._refuse(np.isnan(given) & np.isfinite(highest), "conjugate", rule, u=u, gives=given)
        for faults in (given > highest) | ((given < lowest) & np.isfinite(highest)), given < lowest:
            rule = "is not the supremum of u·z - value(y, z), which may be math.inf"
            self._refuse(faults, "conjugate", rule, u=u, gives=given, numerical=lowest)

    def check_dual_step(self) -> None:
        moderate = (np.abs(self._z) < 5) | (np.abs(self._z - self._y) < 5)
        z, u = np.where(moderate, self._z, 0.0), np.roll(np.where(moderate, self._slopes, 0.0), 17, axis=1)
        given, searched = np.empty((2, *z.shape))
        for q in (0.03, 1.0, 30.0):
            _dual_steps(
                self._loss, np.repeat(self._y, z.shape[1]), z.ravel(), u.ravel(), q, given.ravel(), searched.ravel()
            )
            faults = ~(np.abs(given - searched) <= 0.02 * np.abs(searched - u) + 1e-6 * (1 + np.abs(u)))
            faults &= np.abs(u) < 1e6 * self._base
            self._refuse(faults, "dual_step", "is not the maximiser", z=z, u=u, q=q, gives=given, numerical=searched)

    def stride(self) -> float:
        floor = 1e-11 * (np.abs(self._slopes) + np.abs(self._y)) / self._loss.probe + 1e-300
        changes, clear = np.abs(np.diff(np.log(np.maximum(self._bends, floor)))), self._bends > floor
        rates = (changes - 1e-3) / np.diff(self._z)
        return 0.03 / float(rates[(clear[:, 1:] | clear[:, :-1]) & np.isfinite(rates)].max(initial=1e-3))

    def curvature_bound(self) -> float:
        """Infinite if the curvature is still growing far away."""
        if np.isinf(tabulated(self._loss, self._y, self._z)[1]).any():
            return math.inf
        peaks = tabulated(self._loss, self._y, self._steepest[0] + self._loss.probe * np.array([[[-2]], [[1]]]))[2]
        near, on_grid, at_peaks = (
            np.nanmax(part, initial=0) for part in (self._bends[self._is_near], self._bends, peaks)
        )
        return float(max(on_grid, at_peaks)) if 0 < on_grid <= 1.01 * near else math.inf
