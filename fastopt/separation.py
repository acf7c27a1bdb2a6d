"""Recognise problems with no finite optimum: those where the loss falls for ever in a direction that costs nothing."""

import numpy as np

from fastopt.backends.cpu import CpuBackend
from fastopt.data.rows import NONZERO, SIGN
from fastopt.jit import Floats
from fastopt.losses.protocol import escape
from fastopt.penalties.protocol import Regulariser, open_directions


class Separation:
    """Each method returns the cause that it has proved, or None."""

    def __init__(self, backend: CpuBackend, penalty: Regulariser) -> None:
        self._backend = backend
        self._counted = backend.samples.weights > 0
        self._directions = open_directions(penalty, backend.n_coefficients)
        anything_free = backend.fit_intercept or self._directions is not None
        self._signs = escape(backend.loss, backend.samples.y) if anything_free else None

    def by_intercept(self) -> str | None:
        if self._signs is None or not self._backend.fit_intercept or self._backend.width > 1:
            return None
        signs = self._signs[self._counted]
        return "every row has the same label, or a count of 0" if signs[0] and (signs == signs[0]).all() else None

    def by_point(self, x: Floats) -> str | None:
        """Whether scaling up the unpenalised part of x would improve some rows and harm none."""
        if self._signs is None or self._directions is None:
            return None
        backend, ray = self._backend, x.copy()
        w = ray[: backend.n_coefficients]
        w *= np.where(w < 0, *self._directions)
        moves = backend.product(ray).reshape(backend.n_rows, -1)
        signs = self._signs.reshape(moves.shape)
        if backend.width > 1:  # only the differences from the label's own score matter
            moves = moves - moves[signs > 0][:, None]
        moves, signs = moves[self._counted], signs[self._counted]
        harmless = moves.any() and ((moves == 0) | (np.sign(moves) == signs)).all()
        return "the unpenalised features separate the labels" if harmless else None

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
