"""Approximate inverses of a Hessian, for conjugate gradients."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastopt.backends.base import Backend, Hessian
from fastopt.backends.hessian import BLAS_SPEEDUP
from fastopt.elementary import CANCELLED
from fastopt.jit import Floats, kernel
from fastopt.vectors import combine, dot

# The most unknowns for which a dense matrix is formed: 128 MiB.
MAX_FACTORED = 4096


class Diagonal:
    """The diagonal of the Hessian after centring the columns, which takes out their coupling to the intercept."""

    @staticmethod
    def parts(backend: Backend, hessian: Hessian) -> tuple[Floats, Floats | None]:
        """The diagonal and any intercept's row, with a column for each score. Each takes a pass."""
        shape = -1, backend.width
        return hessian.diagonal().reshape(*shape), hessian.intercept_row().reshape(
            *shape
        ) if backend.fit_intercept else None

    def __init__(self, diagonal: Floats, sums: Floats | None, added: Floats) -> None:
        added, self._means = added.reshape(*diagonal.shape), None
        if sums is not None:
            own = diagonal[-1] + added[-1]
            self._means = np.where(own > 0, sums / own, 0.0)
            self._means[-1] = 0
            diagonal = np.maximum(diagonal - sums * self._means, CANCELLED * diagonal)
        diagonal = diagonal + added
        self._inverse = np.where(diagonal > 0, 1 / diagonal, 0.0)

    def solve(self, residual: Floats) -> Floats:
        table, means = residual.reshape(*self._inverse.shape), self._means
        if means is None:
            return (table * self._inverse).ravel()
        out = means * table[-1]
        combine(out.ravel(), -1, 1, residual)
        out *= self._inverse
        out[-1] -= dot(means.ravel(), out.ravel()) if means.shape[1] == 1 else (means * out).sum(axis=0)
        return out.ravel()


class Cholesky:
    """A factor of a positive semi-definite matrix, made just definite. Unknowns with a zero diagonal stay at zero."""

    def __init__(self, matrix: Floats) -> None:
        diagonal = matrix.diagonal()
        self._scales = np.divide(1, np.sqrt(diagonal), out=np.zeros(diagonal.size), where=diagonal > 0)
        scaled = matrix * self._scales
        scaled *= self._scales[:, None]
        for exponent in range(-14, 1, 2):
            scaled.flat[:: diagonal.size + 1] = 1 + 10.0**exponent
            try:
                self._lower: NDArray[Any] = np.linalg.cholesky(scaled)
                return
            except np.linalg.LinAlgError:
                continue
        self._lower = np.eye(diagonal.size)  # the matrix has overflowed

    @staticmethod
    def cost(size: int) -> float:
        return size**2 * (8 + size / 3 / BLAS_SPEEDUP)

    def solve(self, residual: Floats) -> Floats:
        out = residual * self._scales
        _substitute(self._lower, out)
        return out * self._scales


@kernel
def _substitute(lower: Floats, x: Floats) -> None:
    """x ← (L Lᵀ)⁻¹ x. NumPy has no triangular solve, and SciPy's would wake a second BLAS and its threads."""
    for i in range(x.size):
        total = 0.0
        for k in range(i):
            total += lower[i, k] * x[k]
        x[i] = (x[i] - total) / lower[i, i]
    for i in range(x.size - 1, -1, -1):
        x[i] = solved = x[i] / lower[i, i]
        for k in range(i):
            x[k] -= lower[i, k] * solved
