"""The largest curvature of the data's quadratic form, from which the steps of gradient methods follow."""

from collections.abc import Callable

import numpy as np

from fastopt.backends.cpu import CpuBackend, Samples
from fastopt.jit import Floats, frozen
from fastopt.losses import Squared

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


def gram_backend(backend: CpuBackend) -> CpuBackend:
    """Least squares on the same rows with zero targets, whose gradient is the product with Σ weightᵢ·xᵢxᵢᵀ."""
    samples = Samples(frozen(np.zeros(backend.n_rows)), backend.samples.weights)
    return CpuBackend(backend.matrix, samples, None, Squared(), backend.fit_intercept, backend.threads)


def gram_norm(backend: CpuBackend, scales: float | Floats = 1.0) -> float:
    """The largest eigenvalue of Σ weightᵢ·xᵢxᵢᵀ, with the intercept's column, and each column times its scale."""
    gram = gram_backend(backend)
    scales = scales * np.append(np.ones(backend.n_features), backend.fit_intercept)
    return largest_eigenvalue(lambda v: scales * gram.sweep(scales * v)[2], backend.n_features + 1)
