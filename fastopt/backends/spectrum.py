"""The largest curvature of the data's quadratic form, from which the steps of gradient methods follow."""

from collections.abc import Callable

import numpy as np

from fastopt.backends.base import Backend
from fastopt.jit import Floats

_DIRECT = 8
_ACCURACY = 1e-2


def largest_eigenvalue(product: Callable[[Floats], Floats], size: int) -> float:
    """Of a positive semidefinite matrix: within about 1%, and erring upwards."""
    if size <= _DIRECT:
        return float(np.linalg.eigvalsh([product(unit) for unit in np.eye(size)])[-1])
    from scipy.sparse.linalg import LinearOperator, eigsh  # slow to import

    start = product(np.random.default_rng(0).standard_normal(size) + 1)
    if not (scale := np.abs(start).max()):
        return 0.0
    operator = LinearOperator((size, size), lambda v: product(np.ascontiguousarray(v)) / scale, dtype=np.float64)
    values, vectors = eigsh(operator, 1, which="LA", v0=start / scale, ncv=6, tol=_ACCURACY)
    return float(values[0] + np.linalg.norm(operator @ vectors[:, 0] - values[0] * vectors[:, 0])) * scale


def gram_norm(backend: Backend, scales: float | Floats = 1.0) -> float:
    """The largest eigenvalue of Σ weightᵢ·xᵢxᵢᵀ, with the intercept's column, and each column times its scale."""
    scales = scales * np.append(np.ones(backend.n_features), backend.fit_intercept)
    return largest_eigenvalue(lambda v: scales * backend.gram_product(scales * v), backend.n_features + 1)
