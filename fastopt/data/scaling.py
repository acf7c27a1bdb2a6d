"""Shift and scale columns as they are read, with no copy and no loss of sparsity."""

from typing import Any, TypeVar

import numpy as np
import scipy.sparse as sp

from fastopt.data.blocks import BlockMatrix
from fastopt.data.matrix import Matrix
from fastopt.data.rows import STORED, Affine, Squares
from fastopt.elementary import CANCELLED
from fastopt.jit import Floats, Integers
from fastopt.remote.parts import Part
from fastopt.remote.recipes import gathered
from fastopt.threads import Threads

_SAMPLED_ROWS = 16
AnyMatrix = TypeVar("AnyMatrix", Matrix, BlockMatrix)


def centred(matrix: AnyMatrix, weights: Floats, threads: Threads) -> AnyMatrix:
    """Move columns that lie far from zero, such as years or timestamps, back to it.

    Beside an intercept this changes nothing but the intercept, and it spares every solver their cancellation. A column
    is far if it is full and its values in a sample of rows are all within a factor of two of each other.
    """
    if isinstance(matrix, BlockMatrix):
        counts = gathered(np.count_nonzero, weights)
        n_counted, few = sum(counts.values()), _sampled_rows(matrix, weights, counts)
        columns, sample = _sample(few, np.arange(_SAMPLED_ROWS), n_counted)
    else:
        counted = weights.nonzero()[0]
        n_counted, few = counted.size, matrix
        columns, sample = _sample(matrix, counted[_picks(n_counted)], n_counted)
    lowest, highest = np.minimum.reduce(sample, 0, np.float64), np.maximum.reduce(sample, 0, np.float64)
    far = (highest < 2 * lowest) | (lowest > 2 * highest)
    if few.is_sparse and far.any():
        far &= matrix.transposed_times(np.sign(weights), threads, STORED)[columns] == n_counted
    if not np.count_nonzero(far):
        return matrix
    shifts = np.zeros(matrix.shape[1])
    shifts[columns[far]] = (lowest[far] + highest[far]) / 2
    return matrix.transformed(Affine(shifts, np.ones_like(shifts)))


def spreads(matrix: AnyMatrix, weights: Floats, threads: Threads, about_mean: bool) -> Floats:
    """Each column's root mean square, under weights that sum to one. About the mean, a constant column's is 0."""
    squares = matrix.transposed_times(weights, threads, Squares())
    return spreads_of(squares, matrix.transposed_times(weights, threads) if about_mean else None)


def spreads_of(squares: Floats, means: Floats | None) -> Floats:
    """The same from the columns' mean squares."""
    if means is not None:
        variances = squares - means**2
        squares = np.where(variances > CANCELLED * squares, variances, 0.0)
    return np.sqrt(squares)


def standardized(matrix: AnyMatrix, weights: Floats, threads: Threads, keep_shifts: bool) -> AnyMatrix:
    """Divide each column that is not constant by its standard deviation."""
    near_zero = centred(matrix, weights, threads)
    deviations = spreads(near_zero, weights, threads, about_mean=True)
    factors = 1 / np.where(deviations > 0, deviations, 1.0)
    shifts = near_zero.affine.shifts if near_zero.affine and keep_shifts else np.zeros_like(factors)
    return matrix.transformed(Affine(shifts, factors))


def _picks(n_counted: int) -> Integers:
    return np.arange(_SAMPLED_ROWS) * n_counted // _SAMPLED_ROWS


def _sampled_rows(matrix: BlockMatrix, weights: Floats, counts: dict[int, int]) -> Matrix:
    """The same rows that would be sampled in one process, where the blocks have so many rows that count."""
    picks, ends = _picks(sum(counts.values())), np.cumsum([0, *counts.values()])
    own = {k: picks[(picks >= a) & (picks < b)] - a for k, a, b in zip(counts, ends, ends[1:], strict=False)}
    return Matrix.over(sp.vstack(list(gathered(_rows, matrix.session.part, matrix, weights, own).values()), "csr"))


def _rows(part: Part, matrix: Matrix, weights: Floats, picks: dict[int, Integers]) -> Any:
    return sp.csr_array(matrix.source[np.flatnonzero(weights)[picks[part.index]]])


def _sample(matrix: Matrix, picks: Integers, n_counted: int) -> tuple[Integers, Floats]:
    """The columns that may be full, and some of their values."""
    source = matrix.source
    if not matrix.is_sparse:
        return np.arange(source.shape[1]), source[picks]
    if matrix.by_columns:
        columns = np.flatnonzero(np.diff(source.indptr) >= n_counted)
        return columns, source[picks][:, columns].toarray() if columns.size else np.empty((picks.size, 0))
    positions = np.concatenate([*map(np.arange, source.indptr[picks].tolist(), source.indptr[picks + 1].tolist())])
    positions = positions[np.argsort(source.indices[positions], kind="stable")]
    indices = source.indices[positions]
    firsts = np.flatnonzero(indices[: 1 - picks.size] == indices[picks.size - 1 :])
    return indices[firsts], source.data[positions[firsts + np.arange(picks.size)[:, None]]]
