"""A matrix and its labels, with the numbering that its columns had in their file."""

import numbers
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from fastopt.checks import as_numbers
from fastopt.jit import Floats, Integers


class Dataset(tuple[Any, Floats]):
    """The pair (X, y). `index_base` is the index that column 0 has in LIBSVM text, or None if that is unknown."""

    index_base: int | None = None

    @classmethod
    def of(cls, X: Any, y: NDArray[Any], index_base: int | None, is_guess: bool = False) -> "Dataset":
        data = cls((X, y))
        data.index_base = X.index_base = index_base  # on X too, which is all that a problem or a model is shown
        if is_guess:
            X.guessed_index_base = index_base
        return data

    @property
    def X(self) -> Any:
        return self[0]

    @property
    def y(self) -> Floats:
        return self[1]

    @property
    def n_features(self) -> int:
        return self.X.shape[1]


def checked_labels(y: Any, X: Any) -> Floats:
    labels = as_numbers(y, "y").astype(np.float64)
    if labels.shape != X.shape[:1]:
        raise ValueError(f"y must have shape {X.shape[:1]}, but its shape is {labels.shape}")
    # A reader gives doubles, so to write every digit would only put off the loss.
    if (large := np.flatnonzero(np.abs(labels) >= 2.0**53)).size:
        for k, given in zip(large, np.asarray(y, object)[large], strict=True):
            if isinstance(given, numbers.Integral) and int(given) != float(labels[k]):
                raise ValueError(
                    f"y[{k}] is {given}, which a double cannot hold, so labels could merge; "
                    "recode them, or pass y.astype(float) if they may be rounded"
                )
    return labels


def index_type(*sizes: int) -> np.dtype[Any]:
    return np.dtype(np.int32 if max(sizes) < 2**31 else np.int64)


def csr_over(values: NDArray[Any], indices: Integers, pointers: Integers, n_features: int) -> Any:
    """A CSR array on these very arrays, which SciPy's constructor might copy."""
    X = sp.csr_array((pointers.size - 1, n_features))
    kind = index_type(*X.shape, values.size)
    X.data, X.indices, X.indptr = values, indices.astype(kind, copy=False), pointers.astype(kind, copy=False)
    return X


def drop_beyond(X: Any) -> int:
    """Take out the entries whose indices are past the last column, and count them."""
    return _keep(X, X.indices < X.shape[1])


def only_columns(X: Any, columns: Integers) -> Any:
    """These rising columns of a CSR array, in time and memory that do not grow with its width."""
    places = np.searchsorted(columns, X.indices)
    part = csr_over(X.data, places, X.indptr, columns.size)
    _keep(part, np.append(columns, -1)[places] == X.indices)
    return part


def _keep(X: Any, kept: NDArray[np.bool_]) -> int:
    if (dropped := np.flatnonzero(~kept)).size:
        pointers = X.indptr - np.searchsorted(dropped, X.indptr).astype(X.indptr.dtype)
        X.data, X.indices, X.indptr = X.data[kept], X.indices[kept], pointers
    return dropped.size
