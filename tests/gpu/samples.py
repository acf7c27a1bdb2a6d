import numpy as np
import scipy.sparse as sp

import fastopt as fo
from fastopt.backends.cuda.runtime import SIMULATED

SHAPE = (13, 6) if SIMULATED else (3001, 150)


def problem(loss="logistic", penalty=None, form=sp.csr_array, shape=SHAPE, extras=True, n_classes=3, **options):
    """Rows of all lengths, one empty and one full. The extras are offsets and weights, one of which is 0."""
    rng, (n_rows, n_features) = np.random.default_rng(0), shape
    X = rng.standard_normal(shape) * (rng.random(shape) < rng.random((n_rows, 1)))
    X[0], X[1] = 0, rng.standard_normal(n_features)
    z = X @ rng.standard_normal(n_features) / n_features**0.5 + rng.standard_normal(n_rows)
    by_rank = np.argsort(np.argsort(z)) * n_classes // n_rows
    name = loss if isinstance(loss, str) else "squared"
    y = z > 0 if "hinge" in name or name in ("logistic", "modified_huber") else z
    y = by_rank if name in ("multinomial", "poisson") else y
    if extras:
        options["offset"] = rng.standard_normal((n_rows, n_classes) if name == "multinomial" else n_rows) / 3
        options["sample_weight"] = (rng.random(n_rows) + 0.5) * (np.arange(n_rows) != 2)
    return fo.Problem(form(X), y, loss, penalty, **options)


def assert_close(actual, expected, rtol=1e-11):
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=rtol * np.abs(expected).max())
