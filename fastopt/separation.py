"""Recognise problems with no finite optimum: those where the loss falls for ever in a direction that costs nothing."""

from typing import Any

import numpy as np

from fastopt.backends.cpu import CpuBackend
from fastopt.data.rows import NONZERO, SIGN, Squares
from fastopt.elementary import EPSILON
from fastopt.jit import Floats, Integers
from fastopt.losses.protocol import escape
from fastopt.penalties.protocol import Regulariser, open_directions
from fastopt.remote.recipes import lazily, summed

_NEGLIGIBLE = 1e-2
# Any ratio with a denominator up to 8 is a whole number of these parts.
_DENOMINATOR = 840


class _Rows:
    """The way in which each score can run off with its loss still falling, for all the rows or for one block of them.

    The methods give counts, which add up over blocks.
    """

    def __init__(self, backend: CpuBackend) -> None:
        self._backend, self._counted = backend, backend.samples.weights > 0
        signs = escape(backend.loss, backend.samples.y)
        self._signs = np.zeros(backend.n_rows * backend.width) if signs is None else signs

    def tally(self) -> Integers:
        """The scores that can fall, that cannot run off, and that can rise."""
        signs = self._signs.reshape(self._backend.n_rows, -1)
        signs = signs if self._counted.all() else signs[self._counted]
        falling, rising = np.count_nonzero(signs < 0), np.count_nonzero(signs > 0)
        return np.array([falling, signs.size - falling - rising, rising])

    def along(self, ray: Floats) -> Integers:
        """The scores that a ray harms, and those that it clearly helps."""
        backend, signs = self._backend, self._signs.reshape(-1, self._backend.width)
        moves = backend.product(ray).reshape(signs.shape)
        squares = backend.matrix.times(ray[: backend.n_coefficients] ** 2, backend.threads, Squares())
        rounding = 16 * EPSILON * np.sqrt(squares.reshape(signs.shape) + ray[backend.n_coefficients :] ** 2)
        if backend.width > 1:  # only the differences from the label's own score matter
            moves, rounding = moves - moves[signs > 0][:, None], rounding + rounding[signs > 0][:, None]
        gains, rounding = np.where(signs == 0, -np.abs(moves), signs * moves)[self._counted], rounding[self._counted]
        return np.array([np.count_nonzero(~(gains >= -rounding)), np.count_nonzero(gains > 1000 * rounding)])

    def by_coefficient(self) -> Floats:
        """How many more scores each coefficient helps than harms, and how many it moves."""
        backend = self._backend
        counted = np.repeat(self._counted, backend.width).astype(np.float64)
        sums = backend.column_sums(self._signs * counted, SIGN), backend.column_sums(counted, NONZERO)
        return np.array(sums)[:, : backend.n_coefficients]


class Separation:
    """Each method returns the cause that it has proved, or None. The back end is on the CPU or on Dask."""

    def __init__(self, backend: Any, penalty: Regulariser) -> None:
        self._backend = backend
        self._directions = open_directions(penalty, backend.n_coefficients)
        self._tally = [0, 1, 0]  # as for a loss that always has a minimum
        if (backend.fit_intercept or self._directions is not None) and hasattr(backend.loss, "escape"):
            self._rows = lazily(_Rows, backend)
            self._tally = summed(_Rows.tally, self._rows).tolist()
        self.is_possible = self._directions is not None and any(self._tally[::2])

    def by_intercept(self) -> str | None:
        if not self._backend.fit_intercept or self._backend.width > 1:
            return None
        is_one_way = max(self._tally[::2]) == sum(self._tally)
        return "every row has the same label, or a count of 0" if is_one_way else None

    def by_travel(self, before: Floats, x: Floats) -> str | None:
        return self.by_rays(x, x - before) if self.is_possible else None

    def by_rays(self, *rays: Floats) -> str | None:
        """Whether going on for ever along the unpenalised part of one of these would help some rows and harm none."""
        if self.is_possible:
            for ray in map(self._open_part, rays):
                if ray.any() and (
                    self._separates(ray) or self._separates(self._open_part(self._in_whole_numbers(ray)))
                ):
                    return "the unpenalised features separate the labels"
        return None

    def _open_part(self, ray: Floats) -> Floats:
        assert self._directions is not None
        w, intercepts = np.split(ray, [self._backend.n_coefficients])
        return np.append(w * np.where(w < 0, *self._directions), intercepts)

    def _in_whole_numbers(self, ray: Floats) -> Floats:
        """Dummies that separate some rows must cancel exactly on the rest, and a solver's direction is not exact."""
        backend, table = self._backend, ray.reshape(-1, self._backend.width)
        factors = np.append(backend.matrix.affine.factors, 1)[:, None] if backend.matrix.affine else 1.0
        if backend.width > 1:  # what all classes share changes nothing
            table = table - np.sort(table, axis=1)[:, [backend.width // 2]]
        reach = np.abs(table) * np.append(backend.spreads(), 1)[:, None]
        table = np.where(reach > _NEGLIGIBLE * reach.max(), table * factors, 0.0)
        unit = np.abs(table[table != 0]).min(initial=np.inf) / _DENOMINATOR
        return (np.round(table / unit) / factors).ravel()

    def _separates(self, ray: Floats) -> bool:
        harmed, helped = summed(_Rows.along, self._rows, ray)
        return bool(helped and not harmed)

    def by_column(self) -> str | None:
        """Whether some unpenalised coefficient alone would."""
        if not self.is_possible or self._directions is None:
            return None
        backend, (helped, moved) = self._backend, summed(_Rows.by_coefficient, self._rows)
        separating = (moved > 0) & (np.abs(helped) == moved) & np.where(helped < 0, *self._directions)
        if not separating.any():
            return None
        return f"unpenalised column {np.argmax(separating) // backend.width} separates some rows from the rest"
