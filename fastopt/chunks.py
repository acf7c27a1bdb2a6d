"""Rows that arrive apart from a `Problem`: a stream's chunks, and validation sets."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from fastopt.backends.cpu import CpuBackend, Samples
from fastopt.checks import checked_vector, require
from fastopt.data.matrix import Matrix
from fastopt.data.targets import coded_targets
from fastopt.data.validation import checked_matrix
from fastopt.jit import Floats, frozen
from fastopt.losses.protocol import Loss, targets, width
from fastopt.threads import Threads


class Chunk(NamedTuple):
    """Checked rows, with coded targets and the weights as they were given."""

    matrix: Matrix
    y: Floats
    weights: Floats
    offset: Floats

    @classmethod
    def of(cls, X: Any, *columns: Floats) -> "Chunk":
        return cls(checked_matrix(X, Threads.of(None)).by_rows, *columns)

    def arrays(self, rows: slice | NDArray[Any]) -> list[Any]:
        """A copy of these rows, as `of` takes them."""
        return [part[rows].copy() for part in (self.matrix.source, *self[1:])]

    def after(self, earlier: list[Any]) -> "Chunk":
        pair = earlier[0], self.matrix.source
        X = sp.vstack([sp.csr_array(part) for part in pair], "csr") if any(map(sp.issparse, pair)) else np.vstack(pair)
        return Chunk.of(X, *map(np.concatenate, zip(earlier[1:], self[1:], strict=True)))

    def with_blank_rows(self, y: Floats, weight: float) -> "Chunk":
        """These targets come first, on rows of zeros."""
        shape = y.size, self.matrix.shape[1]
        X = sp.csr_array(shape) if self.matrix.is_sparse else np.zeros(shape)
        return self.after([X, y, np.full(y.size, weight), np.tile(self.offset[0], (y.size, 1))]) if y.size else self

    def shifted(self, shifts: Floats | None) -> "Chunk":
        if shifts is None:
            return self
        X = self.matrix.source
        far = sp.csr_array(np.ones((self.y.size, 1))) @ sp.csr_array(shifts[None]) if self.matrix.is_sparse else shifts
        return Chunk.of(X - far, *self[1:])

    def backend(self, loss: Loss, fit_intercept: bool, threads: Threads) -> CpuBackend:
        samples = Samples(frozen(self.y), frozen(self.weights / self.weights.sum()))
        return CpuBackend(self.matrix, samples, self.offset.ravel(), loss, fit_intercept, threads)


def checked_chunk(given: Any, name: str, loss: Loss, n_features: int | None) -> tuple[Chunk, NDArray[Any] | None]:
    """The rows, and the user's labels in the order of their codes."""
    if not isinstance(given, tuple | list) or not 2 <= len(given) <= 4:
        raise TypeError(f"{name} must be a tuple (X, y), to which sample weights and offsets may be added")
    X, y, sample_weight, offset = (*given, None, None)[:4]
    try:
        matrix = checked_matrix(X, Threads.of(None)).by_rows
        n_rows, n_scores = matrix.shape[0], width(loss)
        if n_features not in (None, matrix.shape[1]):
            raise ValueError(f"X must have the model's {n_features} columns, but it has {matrix.shape[1]}")
        weights = (
            np.ones(n_rows) if sample_weight is None else checked_vector(sample_weight, "sample_weight", (n_rows,))
        )
        require(weights >= 0, weights, "sample_weight", "must not be negative")
        coded, classes = coded_targets(y, targets(loss), weights, n_scores)
        shape = (n_rows, n_scores) if n_scores > 1 else (n_rows,)
        offset = np.zeros(shape) if offset is None else checked_vector(offset, "offset", shape)
    except (TypeError, ValueError) as fault:
        raise type(fault)(f"in {name}: {fault}") from None
    return Chunk(matrix, coded, weights, offset.reshape(n_rows, n_scores)), classes
