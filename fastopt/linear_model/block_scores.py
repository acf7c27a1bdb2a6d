"""An estimator's `score` on Dask, from a few sums for each block."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from fastopt.checks import checked_vector, checked_weights, require, total_weight
from fastopt.data.blocks import fitted_to, plain_block, row_blocks
from fastopt.jit import Floats
from fastopt.remote.parts import in_block

Divergence = Callable[[Any, Any], Any]


def accuracy(estimator: Any, X: Any, y: Any, sample_weight: Any) -> float:
    weights, hits = _over_blocks(_hits, estimator, X, y, sample_weight)
    return float(hits.sum() / total_weight(weights))


def explained(divergence: Divergence, estimator: Any, X: Any, y: Any, sample_weight: Any) -> float:
    """R² or D². Such a divergence from the mean is that within the blocks plus that between them."""
    weights, errors, means, within = _over_blocks(_divergences, estimator, X, y, sample_weight, divergence)
    mean = weights @ means / total_weight(weights)
    error, spread = errors.sum(axis=0), within.sum(axis=0) + weights @ divergence(means, mean)
    return float(np.mean(1 - np.divide(error, spread, out=1.0 * (error > 0), where=spread > 0)))


def squared_error(y: Floats, fitted: Floats) -> Floats:
    return (y - fitted) ** 2


def poisson_error(y: Floats, fitted: Floats) -> Floats:
    require(y[:, 0] >= 0, y[:, 0], "y", "must not be negative for a loss on counts")
    return special.kl_div(y, fitted)


def _over_blocks(tally: Callable[..., Any], estimator: Any, X: Any, y: Any, weights: Any, *args: Any) -> list[Floats]:
    import dask

    if y is None:
        raise ValueError("score requires y to be passed, but the target y is None")
    shared, (blocks, _) = dask.delayed(estimator, traverse=False), row_blocks(X, y=y, sample_weight=weights)
    found = dask.compute(*(dask.delayed(_on_block)(tally, shared, k, *block, *args) for k, block in enumerate(blocks)))
    if not any(found):
        raise ValueError("X must have at least one row of positive weight")
    return [np.array(column) for column in zip(*filter(None, found), strict=True)]


def _on_block(tally: Callable[..., Any], estimator: Any, index: int, X: Any, vectors: Any, *args: Any) -> Any:
    with in_block(index):
        vectors = fitted_to(X.shape[0], vectors)
        weights = checked_weights(vectors.get("sample_weight", np.ones(X.shape[0])), X.shape[0])
        if not weights.any():
            return None
        return weights.sum(), *tally(estimator, plain_block(X), vectors["y"], weights, *args)


def _hits(estimator: Any, X: Any, y: Any, weights: Floats) -> tuple[float]:
    return (estimator.score(X, y, weights) * weights.sum(),)


def _divergences(estimator: Any, X: Any, y: Any, weights: Floats, divergence: Divergence) -> tuple[Floats, ...]:
    fitted = (prediction := estimator.predict(X)).reshape(weights.size, -1)
    shape = y.shape if y.size == fitted.size else prediction.shape
    y = checked_vector(y, "y", shape).reshape(fitted.shape)
    mean = np.average(y, axis=0, weights=weights)
    return weights @ divergence(y, fitted), mean, weights @ divergence(y, mean)
