"""Xw + b in one pass over X. Bad input shows in that pass, and only then does the engine look for its place."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from fastopt.data.rows import CsrRows, entry, read_ahead, row_dots, span
from fastopt.jit import Floats, frozen, kernel, unsigned
from fastopt.result import linear_scores
from fastopt.threads import LANE_WORK, Threads


def scores_of(X: Any, coef: Floats, intercept: Floats) -> Floats:
    """For coefficients with a column for each score. A single score gives a vector."""
    coef, scores = coef[:, 0] if coef.shape[1] == 1 else coef, None
    with np.errstate(all="ignore"):
        if X.shape[1] == len(coef) and type(X) is np.ndarray and X.dtype == np.float64:
            scores = X @ coef
        elif X.shape[1] == len(coef) and _is_plain_csr(X):
            scores = _csr_product(X, np.ascontiguousarray(coef, np.float64))
        if scores is not None and np.isfinite(np.add(scores, intercept, out=scores).sum()):
            return scores
    return linear_scores(X, coef, intercept)


def _is_plain_csr(X: Any) -> bool:
    if not (sp.issparse(X) and X.format == "csr" and X.dtype in (np.float32, np.float64)):
        return False
    data, indices, pointers = parts = X.data, X.indices, X.indptr
    return (
        all(part.ndim == 1 and part.flags.c_contiguous and part.flags.aligned for part in parts)
        and (indices.dtype == np.int64 or (indices.dtype == np.int32 and X.shape[1] < 2**31))
        and pointers.dtype.kind == "i"
        and pointers.size == X.shape[0] + 1
        and pointers[0] == 0
        and pointers[-1] == data.size == indices.size
    )


def _csr_product(X: Any, coef: Floats) -> Floats | None:
    """None if an index or a pointer is out of range."""
    pointers, (n_rows, n_columns) = X.indptr, X.shape
    indices, width = X.indices.view(f"u{X.indices.itemsize}"), coef.size // n_columns
    rows, scores = CsrRows(*map(frozen, (X.data, indices, pointers.astype(np.uint64)))), np.zeros((n_rows, width))
    given = rows, indices.size, frozen(coef.ravel()), n_columns, scores.ravel(), width
    if indices.size * width < LANE_WORK:
        is_sound = _guarded_product(*given, 0, n_rows)
    else:
        threads = Threads.of(None)
        lanes = threads.deal(n_rows, lambda i: i * indices.size // n_rows * width)
        is_sound = all(threads.run(lambda _, piece: _guarded_product(*given, *piece), lanes))
    return scores.reshape(n_rows, *coef.shape[1:]) if is_sound else None


@kernel
def _guarded_product(
    rows: CsrRows, n_entries: int, coef: Floats, n_columns: int, out: Floats, width: int, first: int, last: int
) -> bool:
    for i in range(first, last):
        start, stop = span(rows, i)
        if stop < start or stop > unsigned(n_entries):
            return False
        read_ahead(rows, i)
        largest = unsigned(0)
        for position in range(start, stop):
            j = entry(rows, position, start)[0]
            largest = j if j > largest else largest
        if largest >= unsigned(n_columns):
            return False
        row_dots(rows, i, coef, width, out, i * width)
    return True
