"""Generated data with the traits of real data, for the demo and for benchmarks."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from fastopt.checks import checked_count
from fastopt.jit import Floats, Integers
from fastopt.losses import resolve_loss
from fastopt.losses.protocol import Loss, Targets, targets

_MAX_SIZE = 2**31 - 1


def documents(n_rows: int, n_columns: int, mean_length: int = 80, *, counts: bool = False, seed: int = 0) -> Any:
    """A CSR matrix like bags of words: uneven rows, a few common columns and many rare ones, and topics.

    The values are tf-idf weights on rows of unit length, or raw `counts`.
    """
    checked_count(n_rows, "the number of rows", 1, _MAX_SIZE // (2 * checked_count(mean_length, "mean_length", 1)))
    checked_count(n_columns, "the number of columns", 1, _MAX_SIZE // 2)
    rng = np.random.default_rng(seed)
    lengths = 1 + rng.poisson(rng.gamma(3, (mean_length - 1) / 3, n_rows))
    words = _zipf_ranks(rng, n_columns, int(lengths.sum()))
    # Half the words are common to all rows. The rest come from a part of the vocabulary that the topic picks.
    topics = rng.choice(rng.integers(n_columns, size=40, dtype=np.int32), n_rows)
    words += np.repeat(topics, lengths) * rng.integers(2, size=words.size, dtype=np.int8)
    words = rng.permutation(n_columns).astype(np.int32)[words % n_columns]
    X = sp.csr_array((np.ones(words.size), words, np.r_[0, np.cumsum(lengths)].astype(np.int32)), (n_rows, n_columns))
    X.sum_duplicates()
    if not counts:
        rarity = 1 + np.log((1 + n_rows) / (1 + np.bincount(X.indices, minlength=n_columns)))
        X.data = (1 + np.log(X.data)) * rarity[X.indices]
        X.data /= np.repeat(np.sqrt(np.add.reduceat(X.data**2, X.indptr[:-1])), np.diff(X.indptr))
    return X


def categories(n_rows: int, n_levels: list[int], *, seed: int = 0) -> Any:
    """A CSR matrix of one-hot fields with so many levels each, which are correlated and unevenly frequent."""
    rng = np.random.default_rng(seed)
    starts, common = np.cumsum([0, *n_levels]), _zipf_ranks(rng, max(n_levels), n_rows)
    fields = [np.where(rng.random(n_rows) < 0.25, common % size, _zipf_ranks(rng, size, n_rows)) for size in n_levels]
    indices = (np.stack(fields, axis=1) + starts[:-1]).astype(np.int32).ravel()
    pointers = np.arange(n_rows + 1, dtype=np.int32) * len(n_levels)
    return sp.csr_array((np.ones(indices.size), indices, pointers), (n_rows, starts[-1]))


def planted_targets(X: Any, loss: str | Loss = "squared", *, n_classes: int = 5, seed: int = 0) -> Floats:
    """Noisy targets of the kind that a loss takes, from a linear model on a fifth of the columns."""
    rng, kind = np.random.default_rng([seed, 1]), targets(resolve_loss(loss))
    shape = (X.shape[1], n_classes) if kind is Targets.CLASSES else X.shape[1]
    scores = X @ (rng.standard_normal(shape) * (rng.random(shape) < 0.2))
    scores = (scores - scores.mean(axis=0)) / (scores.std() or 1.0)
    if kind is Targets.CLASSES:
        return np.argmax(3 * scores + rng.gumbel(size=scores.shape), axis=1).astype(np.float64)
    if kind is Targets.SIGNS:
        return np.where(3 * scores + rng.logistic(size=scores.size) > 0.5, 1.0, -1.0)
    if kind is Targets.COUNTS:
        return rng.poisson(np.exp(np.minimum(scores / 2, 5))).astype(np.float64)
    return 1 + scores + rng.standard_normal(scores.size) / 2


def _zipf_ranks(rng: np.random.Generator, n_ranks: int, size: int) -> Integers:
    """Rank r comes up about in proportion to 1/(r + 5)."""
    ranks = 5 * np.expm1(rng.random(size, np.float32) * np.float32(np.log1p(n_ranks / 5)))
    return np.minimum(ranks.astype(np.int32), n_ranks - 1)
