"""Weighted sums of rows' outer products, a dense panel of rows at a time."""

import numpy as np

from fastopt.data.matrix import TILE_SPEEDUP, Matrix
from fastopt.data.rows import DenseRows, Rows, look_ahead, row_add
from fastopt.data.tiles import add_triangle
from fastopt.jit import Floats, Integers, aligned_table, frozen, kernel
from fastopt.threads import LANE_WORK, Threads

# BLAS is the faster on wider panels. On these it is not, and its threads would then spin against ours.
_MAX_TILED = 400
_TILED_ENTRIES, _BLAS_ENTRIES = 1 << 15, 1 << 20


@kernel
def _fill(
    rows: Rows, chosen: Integers, scales: Floats, pivot: Floats, more: Floats, row: Floats, panel: Floats
) -> None:
    for r in range(chosen.size):
        look_ahead(rows, more, chosen, r)
        for j in range(pivot.size):
            row[j] = -pivot[j]
        row_add(rows, chosen[r], 1.0, row)
        for j in range(pivot.size):
            panel[r, j] = row[j] * scales[r]
        for k in range(more.shape[1]):
            panel[r, pivot.size + k] = more[chosen[r], k] * scales[r]


def dense_rows(matrix: Matrix, chosen: Integers, more: Floats) -> Floats:
    """A copy of these rows, each followed by its row of `more`. SciPy's indexing is slow to start."""
    size = matrix.shape[1] + more.shape[1]
    if not matrix.is_sparse:
        return np.concatenate([matrix.source[chosen], more[chosen]], axis=1, dtype=np.float64)
    rows, pivot, more = np.empty((chosen.size, size)), frozen(np.zeros(matrix.shape[1])), np.ascontiguousarray(more)
    _fill(matrix.by_rows.lines, chosen, np.ones(chosen.size), pivot, frozen(more), np.empty(size), rows)
    return rows


def second_moments(matrix: Matrix, weights: Floats, pivot: Floats, more: Floats, threads: Threads) -> Floats:
    """Σ weightᵢ·vᵢvᵢᵀ, where vᵢ is row i less the pivot, followed by row i of `more`."""
    chosen, size = weights.nonzero()[0], pivot.size + more.shape[1]
    pivot, more = frozen(np.ascontiguousarray(pivot)), frozen(np.ascontiguousarray(more))
    matrix = matrix.by_rows if matrix.is_sparse else matrix

    def filled(space: Floats, some: Integers) -> Floats:
        scales, panel = np.sqrt(weights[some]), space[: some.size]
        if matrix.by_columns:
            rows = slice(some[0], some[-1] + 1) if some[-1] - some[0] < some.size else some  # a view, if it can be
            np.subtract(matrix.source[rows], pivot, out=panel[:, : pivot.size])
            panel[:, pivot.size :] = more[rows]
            panel *= scales[:, None]
        else:
            _fill(matrix.lines, some, scales, pivot, more, np.empty(size), space)
        return panel

    work = size * (1 + size // (2 * TILE_SPEEDUP))
    if size > _MAX_TILED or work * chosen.size < LANE_WORK:
        total, space = np.zeros((size, size)), np.empty((min(max(_BLAS_ENTRIES // size, 1024), chosen.size), size))
        for start in range(0, chosen.size, len(space) or 1):
            panel = filled(space, chosen[start : start + len(space)])
            total += panel.T @ panel
        return total

    height = max(_TILED_ENTRIES // size, 256) & -16 | 8  # an odd number of cache lines, which then share no set
    lanes = threads.deal(chosen.size, lambda i: i * work, size * size)
    totals = np.zeros((len(lanes), size, size))

    def add(lane: int, piece: tuple[int, int]) -> None:
        columns, rows = aligned_table(size, height), chosen[slice(*piece)]
        lines = DenseRows(frozen(columns.ravel()), height)
        for start in range(0, rows.size, height):
            add_triangle(lines, len(filled(columns.T, rows[start : start + height])), totals[lane])

    threads.run(add, lanes)
    lower, places = totals.sum(axis=0), np.arange(size)
    return np.where(places <= places[:, None], lower, lower.T)
