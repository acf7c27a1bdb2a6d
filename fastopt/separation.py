"""Recognise problems with no finite optimum: those where the loss falls for ever in a direction that costs nothing."""

import numpy as np

from fastopt.backends.cpu import CpuBackend
from fastopt.data.rows import NONZERO, SIGN, Squares
from fastopt.elementary import EPSILON
from fastopt.jit import Floats
from fastopt.losses.protocol import escape
from fastopt.penalties.protocol import Regulariser, open_directions

_NEGLIGIBLE = 1e-2
# Any ratio with a denominator up to 8 is a whole number of these parts.
_DENOMINATOR = 840


class Separation:
    """Each method returns the cause that it has proved, or None."""

    def __init__(self, backend: CpuBackend, penalty: Regulariser) -> None:
        self._backend = backend
        self._counted = backend.samples.weights > 0
        self._directions = open_directions(penalty, backend.n_coefficients)
        anything_free = backend.fit_intercept or self._directions is not None
        self._signs = escape(backend.loss, backend.samples.y) if anything_free else None
        self.is_possible = self._signs is not None and self._directions is not None and self._signs.any()

    def by_intercept(self) -> str | None:
        if self._signs is None or not self._backend.fit_intercept or self._backend.width > 1:
            return None
        signs = self._signs[self._counted]
        return "every row has the same label, or a count of 0" if signs[0] and (signs == signs[0]).all() else None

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
        assert self._signs is not None
        backend, signs = self._backend, self._signs.reshape(-1, self._backend.width)
        moves = backend.product(ray).reshape(signs.shape)
        squares = backend.matrix.times(ray[: backend.n_coefficients] ** 2, backend.threads, Squares())
        rounding = 16 * EPSILON * np.sqrt(squares.reshape(signs.shape) + ray[backend.n_coefficients :] ** 2)
        if backend.width > 1:  # only the differences from the label's own score matter
            moves, rounding = moves - moves[signs > 0][:, None], rounding + rounding[signs > 0][:, None]
        gains, rounding = np.where(signs == 0, -np.abs(moves), signs * moves)[self._counted], rounding[self._counted]
        return bool((gains >= -rounding).all() and (gains > 1000 * rounding).any())

    def by_column(self) -> str | None:
        """Whether some unpenalised coefficient alone would."""
        if self._signs is None or self._directions is None:
            return None
        backend = self._backend
        counted = np.repeat(self._counted, backend.width).astype(np.float64)
        helped = backend.column_sums(self._signs * counted, SIGN)[: backend.n_coefficients]
        moved = backend.column_sums(counted, NONZERO)[: backend.n_coefficients]
        separating = (moved > 0) & (np.abs(helped) == moved) & np.where(helped < 0, *self._directions)
        if not separating.any():
            return None
        return f"unpenalised column {np.argmax(separating) // backend.width} separates some rows from the rest"
