"""Xw + b in one pass over X. Bad input shows in that pass, and only then does the engine look for its place."""

import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastopt.data.rows import CsrRows, entry, read_ahead, row_dots, span
from fastopt.jit import Floats, frozen, kernel, unsigned
from fastopt.result import linear_scores
from fastopt.threads import LANE_WORK, Threads

_PLAIN_TYPES = {(np.dtype(data), np.dtype(index), "i") for data in ("f4", "f8") for index in ("i4", "i8")}


def scores_of(X: Any, coef: Floats, intercept: Floats) -> Floats:
    """For coefficients with a column for each score. A single score gives a vector."""
    coef, scores = coef[:, 0] if coef.shape[1] == 1 else coef, None
    if X.shape[1] == len(coef) and type(X) is np.ndarray and X.dtype == np.float64:
        scores = _dense_scores(X, coef, intercept)
    elif X.shape[1] == len(coef) and _is_plain_csr(X):
        scores = _csr_scores(X, np.ascontiguousarray(coef, np.float64), intercept)
    return linear_scores(X, coef, intercept) if scores is None else scores


def _dense_scores(X: Floats, coef: Floats, intercept: Floats) -> Floats | None:
    with np.errstate(all="ignore"):
        scores = X @ coef
        return scores if math.isfinite(np.add(scores, intercept, out=scores).sum()) else None


def _is_plain_csr(X: Any) -> bool:
    if not (sp.issparse(X) and X.format == "csr"):
        return False
    data, indices, pointers = X.data, X.indices, X.indptr
    return (
        (data.dtype, indices.dtype, pointers.dtype.kind) in _PLAIN_TYPES
        and data.ndim == indices.ndim == pointers.ndim == 1
        and all(flags.c_contiguous and flags.aligned for flags in (data.flags, indices.flags))
        and (indices.itemsize == 8 or X.shape[1] < 2**31)
        and pointers.size == X.shape[0] + 1
        and (pointers.item(0), pointers.item(-1), data.size) == (0, indices.size, indices.size)
    )


def _csr_scores(X: Any, coef: Floats, intercept: Floats) -> Floats | None:
    """None if an index or a pointer is out of range, or a score is not finite."""
    indices, (n_rows, n_columns) = X.indices, X.shape
    indices, width = indices.view(np.uint32 if indices.itemsize == 4 else np.uint64), coef.size // n_columns
    rows = CsrRows(frozen(X.data), frozen(indices), frozen(X.indptr.astype(np.uint64)))
    scores = np.empty((n_rows, *coef.shape[1:]))
    scores[:] = intercept
    given = rows, indices.size, frozen(coef.ravel()), n_columns, scores.ravel(), width
    if indices.size * width < LANE_WORK:
        is_sound = _guarded_product(*given, 0, n_rows)
    else:
        threads = Threads.of(None)
        lanes = threads.deal(n_rows, lambda i: i * indices.size // n_rows * width)
        is_sound = all(threads.run(lambda _, piece: _guarded_product(*given, *piece), lanes))
    return scores if is_sound else None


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
    total = 0.0
    for k in range(unsigned(first * width), unsigned(last * width)):
        total += out[k]
    return abs(total) < math.inf
