"""The mean loss's Hessian at fixed scores, as passes over the rows."""

import itertools
import math
from typing import TYPE_CHECKING

import numpy as np

from fastopt.backends.base import Hessian
from fastopt.backends.per_row import couple
from fastopt.data.moments import second_moments
from fastopt.data.rows import (
    CACHED_NUMBERS,
    Rows,
    Squares,
    add_scaled,
    entry,
    look_ahead,
    prefetch_columns,
    read_ahead,
    row_add,
    row_adds,
    row_dot,
    soon,
    span,
)
from fastopt.jit import Floats, Integers, frozen, kernel, prefetch, signed, unsigned

if TYPE_CHECKING:
    from fastopt.backends.cpu import CpuBackend

# Costs are in multiply-adds of a sparse pass. BLAS does about this many in the time of one, and a dense pass this many.
BLAS_SPEEDUP = 25
DENSE_SPEEDUP = 3
# A sample of fewer rows than this for each column would be a poor likeness of the Gram matrix.
_ROWS_A_COLUMN = 8


@kernel
def _product(rows: Rows, start: int, stop: int, curved: Integers, curvatures: Floats, v: Floats, out: Floats) -> None:
    """Over a range of all the rows, or of those in `curved` if it lists any. The curvatures are a column."""
    last = v.size - 1
    total = 0.0
    for step in range(start, stop):
        if curved.size:
            i = curved[unsigned(step)]
            look_ahead(rows, curvatures, curved, step)
        else:
            i = step
            read_ahead(rows, i)
        later = soon(curved, step) if curved.size else min(step + 2, stop - 1)
        prefetch_columns(rows, later, v, 1)
        prefetch_columns(rows, later, out, 1)
        if curvatures[unsigned(i), 0] != 0:
            response = curvatures[unsigned(i), 0] * (row_dot(rows, i, v) + v[last])
            row_add(rows, i, response, out)
            total += response
    out[last] += total


@kernel
def _coupled_product(
    rows: Rows, start: int, stop: int, shares: Floats, weights: Floats, v: Floats, out: Floats, response: Floats
) -> None:
    width = response.size
    last, final = v.size - width, span(rows, max(stop - 1, 0))[1] - unsigned(1)
    for i in range(start, stop):
        read_ahead(rows, i)
        for k in range(width):
            response[k] = v[unsigned(last + k)]
        first, end = span(rows, i)
        for position in range(first, end):
            j, x = entry(rows, position, first)
            if v.size > CACHED_NUMBERS:  # the part of v for an entry further on, and the part of `out` for this one
                later = signed(entry(rows, min(position + unsigned(8), final), first)[0])
                for k in range(0, width + 7, 8):
                    prefetch(v, later * width + k)
                    prefetch(out, signed(j) * width + k)
            add_scaled(response, 0, x, v, signed(j) * width, width)
        couple(shares, i * width, weights[i], response, response)
        for k in range(width):
            out[unsigned(last + k)] += response[k]
        row_adds(rows, i, response, 0, out, width)


@kernel
def _couple_rows(start: int, stop: int, shares: Floats, weights: Floats, moves: Floats) -> None:
    for i in range(start, stop):
        couple(shares, i * moves.shape[1], weights[i], moves[i], moves[i])


@kernel
def _add_pairs(rows: Rows, first: int, last: int, weights: Floats, half: Floats) -> None:
    """Add each row's weighted outer product, with a constant last column, as a matrix that lacks its transpose."""
    constant = half.shape[0] - 1
    for i in range(first, last):
        weight = weights[unsigned(i)]
        if weight == 0:
            continue
        start, stop = span(rows, i)
        for position in range(start, stop):
            j, x = entry(rows, position, start)
            line, scale = half[j], weight * x
            for earlier in range(start, position):
                k, other = entry(rows, earlier, start)
                line[k] += scale * other
            line[j] += scale * x / 2
            line[constant] += scale
        half[constant, constant] += weight / 2


class CpuHessian(Hessian):
    def __init__(self, backend: "CpuBackend", z: Floats) -> None:
        self._backend, self._matrix = backend, backend.matrix.by_rows
        self._curvatures = frozen(backend.curvatures(z))
        self._own = frozen(backend.own_curvatures(self._curvatures))
        self._n_curved = int(np.count_nonzero(self._own)) if backend.width == 1 else backend.n_rows
        # Near a kink few rows are curved, and finding them would be most of each product.
        self._curved = np.flatnonzero(self._own) if 2 * self._n_curved < backend.n_rows else np.empty(0, np.intp)
        row_length = self._matrix.n_entries / backend.n_rows
        entries = self._n_curved * row_length * backend.width
        self.product_cost = 2 * entries / (1 if self._matrix.is_sparse and backend.width == 1 else DENSE_SPEEDUP)
        by_pairs, by_panels = (
            (row_length + 2) ** 2 / 2,
            backend.n_features * (1 + backend.n_features / 2 / BLAS_SPEEDUP),
        )
        self._uses_panels = by_panels < by_pairs
        self._row_cost = min(by_pairs, by_panels) * backend.width * (backend.width + 1) / 2

    def product(self, v: Floats) -> Floats:
        backend, rows, v = self._backend, self._matrix.lines, frozen(v)
        if backend.width > 1 and not self._matrix.is_sparse:
            moves, given = backend.product(v).reshape(backend.n_rows, -1), (self._curvatures, backend.samples.weights)
            self._matrix.each(lambda start, stop: _couple_rows(start, stop, *given, moves), backend.threads)
            return backend.column_sums(moves.ravel())

        def add(start: int, stop: int, out: Floats) -> None:
            if backend.width == 1:
                first, last = self._curved.searchsorted((start, stop)) if self._curved.size else (start, stop)
                _product(rows, first, last, self._curved, self._own.reshape(-1, 1), v, out)
            else:
                shares, weights = self._curvatures, backend.samples.weights
                _coupled_product(rows, start, stop, shares, weights, v, out, np.empty(backend.width))

        out = self._matrix.accumulate(add, backend.zeros(), backend.threads, 2 * backend.width)
        if not backend.fit_intercept:
            out[backend.n_coefficients :] = 0
        return out

    def diagonal(self) -> Floats:
        return self._backend.column_sums(self._own, Squares())

    def intercept_row(self) -> Floats:
        return self._backend.column_sums(self._own)

    def gram_rows(self, budget: float) -> int:
        if not self._uses_panels or self._backend.width > 1:
            return self._n_curved
        wanted = max(int(budget / self._row_cost), _ROWS_A_COLUMN * self._backend.n_features, 10_000)
        return wanted if 2 * wanted < self._n_curved else self._n_curved

    def gram_cost(self, n_rows: int) -> float:
        return n_rows * self._row_cost + self.product_cost * (n_rows < self._n_curved)

    def gram(self, n_rows: int, rng: np.random.Generator) -> Floats:
        backend, width = self._backend, self._backend.width
        if n_rows < self._n_curved:
            chances = np.minimum(self._own * (n_rows / self._own.sum()), 1)
            gram = self._weighted_gram(np.where(rng.random(chances.size) < chances, self._own / chances, 0.0))
            # The sample may have missed a rare column altogether.
            np.fill_diagonal(gram, np.maximum(gram.diagonal(), self.diagonal()))
            return gram
        if width == 1:
            return self._weighted_gram(self._own)
        gram = np.empty((backend.n_features + 1, width) * 2)
        shares = self._curvatures.reshape(-1, width)
        for k, other in itertools.combinations_with_replacement(range(width), 2):
            weights = self._own[k::width].copy() if k == other else backend.weighted(shares[:, k] * shares[:, other])
            gram[:, k, :, other] = gram[:, other, :, k] = self._weighted_gram(weights) * (1 if k == other else -1)
        return gram.reshape(len(gram) * width, -1)

    def _weighted_gram(self, weights: Floats) -> Floats:
        size, rows = self._backend.n_features + 1, self._matrix.lines
        if not self._uses_panels:
            half, weights = np.zeros((size, size)), frozen(weights)
            pairs_an_entry = math.ceil(self._matrix.n_entries / self._backend.n_rows / 2) + 1
            self._matrix.accumulate(
                lambda start, stop, to: _add_pairs(rows, start, stop, weights, to),
                half, self._backend.threads, pairs_an_entry,
            )  # fmt: skip
            return half + half.T
        ones = np.ones((weights.size, 1))
        return second_moments(self._matrix, weights, np.zeros(size - 1), ones, self._backend.threads)
