"""Checks of the user's numbers and vectors, with errors that name the argument and the place."""

import math
import numbers
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from fastopt.jit import Floats

# Squares of larger values, and their sums, would overflow.
MAX_MAGNITUDE = 1e100
_FINITE = f"must be finite and at most {MAX_MAGNITUDE:g} in size"


def is_dask(value: Any) -> bool:
    return hasattr(value, "__dask_graph__")


def refuse_dask(values: Any, name: str) -> None:
    if is_dask(values):
        raise TypeError(f"{name} is a Dask collection, which this would gather in one process; pass {name}.compute()")


def as_numbers(values: Any, name: str) -> NDArray[Any]:
    """An array of real numbers of any type and shape."""
    if type(values) is np.ndarray and values.dtype.kind in "biuf":
        return values
    refuse_dask(values, name)
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked entries; fill or drop them first")
    if sp.issparse(values):
        raise TypeError(f"{name} must be a dense array, not a sparse one")
    try:
        array = np.asarray(values)
        if array.dtype == object:
            array = array.astype(np.float64)
    except (TypeError, ValueError) as fault:
        raise ValueError(f"{name} must be an array of numbers: {fault!s:.160}") from None
    check_real(array.dtype, name)
    return array


def checked_vector(values: Any, name: str, shape: tuple[int, ...]) -> Floats:
    """A private, flat, finite float64 copy of an array of the given shape."""
    array = as_numbers(values, name)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but its shape is {array.shape}")
    array = array.astype(np.float64, order="C")
    require(np.abs(array) <= MAX_MAGNITUDE, array, name, _FINITE)
    return array.ravel()


def per_item(values: Any, name: str, n_items: int | None = None, item: str = "feature") -> Floats:
    """A private float64 copy of one number, or of one for each item."""
    array = np.array(values) if type(values) is float else as_numbers(values, name).astype(np.float64)
    if array.ndim > 1 or (array.ndim and n_items not in (None, array.size)):
        count = "" if n_items is None else f" ({n_items})"
        raise ValueError(f"{name} must be one number or one for each {item}{count}, but its shape is {array.shape}")
    array.flags.writeable = False
    return array


def normalised_weights(sample_weight: Any, n_rows: int) -> Floats:
    """Sample weights that sum to one."""
    if sample_weight is None:
        return np.full(n_rows, 1 / n_rows)
    weights = checked_weights(sample_weight, n_rows)
    return weights / total_weight(weights)


def checked_weights(sample_weight: Any, n_rows: int) -> Floats:
    weights = checked_vector(sample_weight, "sample_weight", (n_rows,))
    require(weights >= 0, weights, "sample_weight", "must not be negative")
    return weights


def total_weight(weights: Floats) -> float:
    if not (total := float(weights.sum())):
        raise ValueError("sample_weight is zero for every row")
    return total


def require(valid: NDArray[np.bool_], values: NDArray[Any], name: str, rule: str) -> None:
    """Refuse the first value that is not valid."""
    if not (np.count_nonzero(valid) == valid.size if valid.ndim else valid):  # several times as quick as `all`
        place = np.unravel_index(np.argmin(valid), valid.shape)
        where = f"{name}[{', '.join(map(str, place))}]" if place else "it"
        raise ValueError(f"{name} {rule}, but {where} is {values[place]}")


def checked_number(
    value: Any, name: str, lowest: float = 0.0, highest: float = math.inf, strict: bool = False
) -> float:
    """A finite number in an interval, whose ends are excluded if `strict`."""
    if not isinstance(value, (float, int, numbers.Real)):  # the abstract class is slow to ask
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not math.isfinite(number) or not lowest <= number <= highest or (strict and number in (lowest, highest)):
        rule = f"{'above' if strict else 'at least'} {_shown(lowest)}"
        rule += f" and {'below' if strict else 'at most'} {_shown(highest)}" if highest < math.inf else " and finite"
        raise ValueError(f"{name} must be {rule}, but it is {value}")
    return number


def _shown(limit: float) -> str:
    return f"{int(limit):,}" if 1 <= abs(limit) < 1e19 and limit == int(limit) else f"{limit:g}"


def checked_count(value: Any, name: str, lowest: int = 0, highest: float = math.inf) -> int:
    if not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    checked_number(value, name, lowest, highest)
    return int(value)


def checked_flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def check_choice(value: Any, name: str, choices: Any) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, but it is {value!r}")


def check_type(value: Any, name: str, *kinds: type) -> None:
    if not isinstance(value, kinds):
        wanted = " or ".join(f"fastopt.{kind.__name__}" for kind in kinds)
        raise TypeError(f"{name} must be a {wanted}, not {type(value).__name__}")


def check_real(dtype: np.dtype[Any], name: str) -> None:
    if dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, but its dtype is {dtype}")
