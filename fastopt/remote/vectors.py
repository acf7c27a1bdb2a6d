"""Vectors with an entry for each row, which follow NumPy's arithmetic and stay with the blocks."""

import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fastopt.remote.recipes import Remote, Total, reduced, summed
from fastopt.vectors import dot

NOT_ON_DASK = "this needs all the rows in one process, so it cannot take a problem on Dask"


class RowVector(Remote, NDArrayOperatorsMixin):
    """An operation in place makes a new vector, as it does for a number."""

    def __init__(self, shape: tuple[int, ...], function: Callable[..., Any], *args: Any) -> None:
        self.shape, self.ndim, self.size = shape, len(shape), math.prod(shape)
        self.totals: dict[Any, Total] = {}  # of this vector, asked for or foreseen
        super().__init__(function, *args)

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError(NOT_ON_DASK)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, out: Any = None, **options: Any) -> Any:
        if method != "__call__" or options or any(np.ndim(one) for one in operands if not isinstance(one, RowVector)):
            return NotImplemented
        return per_row(ufunc, *operands)

    def __bool__(self) -> NoReturn:
        raise TypeError("a vector is neither true nor false")

    def __getitem__(self, key: tuple[slice, int | None]) -> "RowVector":
        """A table's column, or a vector as a table."""
        return RowVector(np.broadcast_to(0, self.shape)[key].shape, operator.getitem, self, key)

    def dot(self, other: "RowVector") -> float:
        return summed(dot, self, other)

    def sum(self) -> Any:
        return summed(np.sum, self)

    def max(self) -> Any:
        return reduced(np.maximum, np.max, self)

    def any(self) -> bool:
        return reduced(operator.or_, np.any, self)


def per_row(function: Callable[..., Any], *args: Any) -> Any:
    """For a function that treats each row on its own, and keeps the shape of the first vector."""
    first = next((arg for arg in args if isinstance(arg, RowVector)), None)
    return function(*args) if first is None else RowVector(first.shape, function, *args)


def looked_up(table: Any, places: Any) -> Any:
    """table[places]."""
    return per_row(np.take, table, places)


def masses_of(codes: Any, weights: Any, n_codes: int) -> Any:
    """The weight of the rows with each code."""
    return summed(np.bincount, codes, weights, n_codes)
