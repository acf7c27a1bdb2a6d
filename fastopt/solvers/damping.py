"""Levenberg-Marquardt damping, for the second-order solvers."""

from fastopt.backends.base import Backend
from fastopt.jit import Floats

_LEAST = 1e-13


class Damping:
    """Curvature to add to every row, as if the columns were uncorrelated.

    It is next to nothing until a model overshoots, as one does where the loss is flat on most rows.
    """

    def __init__(self, backend: Backend, z: Floats) -> None:
        self._unit, self._share = backend.typical_curvature(z), _LEAST
        self._short = 0.1

    @property
    def curvature(self) -> float:
        return self._unit * self._share

    @property
    def is_active(self) -> bool:
        return self._share > _LEAST

    def learn(self, length: float) -> None:
        """Take note of the share of a model's step that the line search accepted."""
        if length < self._short:
            self._share = min(max(self._share * 10, 1e-3), 1e6)
            # Where short steps recur they are the way across many kinks, and damping would only slow it.
            self._short = max(self._short * 0.3, 1e-6)
        elif length >= 5 * self._short:
            self._share = max(self._share / 10, _LEAST) if self._share > 1e-9 else _LEAST
