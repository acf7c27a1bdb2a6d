"""Approximate inverses of a Hessian, for conjugate gradients."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastopt.backends.base import Backend, Hessian
from fastopt.backends.hessian import BLAS_SPEEDUP
from fastopt.elementary import CANCELLED
from fastopt.jit import Floats, kernel

# The most unknowns for which a dense matrix is formed: 128 MiB.
MAX_FACTORED = 4096


class Diagonal:
    """The diagonal of the Hessian after centring the columns, which takes out their coupling to the intercept."""

    def __init__(self, backend: Backend, hessian: Hessian, added: Floats) -> None:
        width, diagonal = backend.width, hessian.diagonal()
        self._means = None
        if backend.fit_intercept:
            sums = hessian.intercept_row().reshape(-1, width)[:-1]
            self._means = np.nan_to_num(sums / (diagonal[-width:] + added[-width:]))
            squares = diagonal[:-width]
            np.maximum(squares - (sums * self._means).ravel(), CANCELLED * squares, out=squares)
        diagonal += added
        self._inverse = np.divide(1, diagonal, out=np.zeros_like(diagonal), where=diagonal > 0)

    def solve(self, residual: Floats) -> Floats:
        out = np.empty_like(residual)
        if self._means is None:
            return np.multiply(residual, self._inverse, out=out)
        _solve_centred(self._inverse, self._means, residual, out)
        return out


@kernel
def _solve_centred(inverse: Floats, means: Floats, residual: Floats, out: Floats) -> None:
    n_features, width = means.shape
    last = n_features * width
    for k in range(width):
        out[last + k] = inverse[last + k] * residual[last + k]
    for j in range(n_features):
        for k in range(width):
            c = j * width + k
            out[c] = inverse[c] * (residual[c] - means[j, k] * residual[last + k])
            out[last + k] -= means[j, k] * out[c]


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
