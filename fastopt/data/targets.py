"""Check the targets and weights, and code labels as numbers. They may be in this process, or beside blocks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastopt.checks import as_numbers, checked_vector, checked_weights, normalised_weights, require, total_weight
from fastopt.data.blocks import BlockMatrix
from fastopt.data.matrix import Matrix
from fastopt.jit import Floats, frozen
from fastopt.losses.protocol import Targets
from fastopt.remote.recipes import is_remote, lazily, reduced
from fastopt.remote.vectors import masses_of, per_row

# More different labels than this would be as large as the data, and are not gathered.
MAX_REMOTE_CLASSES = 1 << 16

_RECODING = {
    Targets.SIGNS: "; for labels that are words, pass y == the_positive_one",
    Targets.CLASSES: "; for labels that are words, pass the codes from numpy.unique(y, return_inverse=True)",
}


def coded_targets(
    y: Any, kind: Targets, weights: Floats, n_classes: int | None = None
) -> tuple[Floats, NDArray[Any] | None]:
    """The targets as a loss sees them, and the user's labels in the order of their codes (None for a regression).

    Unless `n_classes` is known, every class must be present.
    """
    try:
        given = per_row(as_numbers, y, "y")
    except (TypeError, ValueError) as fault:
        raise type(fault)(f"{fault}{_RECODING.get(kind, '')}") from None
    coded = per_row(_checked, given, weights, kind, n_classes or weights.size, bool(n_classes))
    if kind not in (Targets.SIGNS, Targets.CLASSES):
        return coded, None
    has_minus_one, highest, dtype = reduced(_widest, _extent, given, coded)
    if kind is Targets.SIGNS:
        negative = -1 if has_minus_one else 0
        return per_row(_signs, given, coded, negative), np.array([negative, 1]).astype(dtype)
    if n_classes:
        return coded, np.arange(n_classes).astype(dtype)
    if highest >= MAX_REMOTE_CLASSES and is_remote(y):
        raise ValueError(f"y must hold at most {MAX_REMOTE_CLASSES:,} classes on Dask, but it has {highest:g}")
    weight_of = masses_of(per_row(np.intp, coded), weights, max(int(highest) + 1, 2))
    if not weight_of.all():
        raise ValueError(
            f"y must hold each of the labels 0 to {weight_of.size - 1}, "
            f"but no row of positive weight has the label {np.argmin(weight_of)}"
        )
    return coded, np.arange(weight_of.size).astype(dtype)


def _checked(given: NDArray[Any], weights: Floats, kind: Targets, limit: int, is_count: bool) -> Floats:
    """A class must be below the limit, which may be the count of classes."""
    coded = checked_vector(given, "y", weights.shape)
    if kind is Targets.COUNTS:
        require(coded >= 0, given, "y", "must not be negative for a loss on counts")
    elif kind is Targets.CLASSES:
        valid = (coded >= 0) & (coded < limit) & (coded == np.floor(coded))
        require(valid, given, "y", f"must hold the labels 0, 1, ..., {limit - 1 if is_count else 'K - 1'}")
    return coded


def _extent(given: NDArray[Any], coded: Floats) -> tuple[Any, ...]:
    return (coded == -1).any(), coded.max(initial=0), given.dtype


def _widest(one: tuple[Any, ...], other: tuple[Any, ...]) -> tuple[Any, ...]:
    return one[0] | other[0], max(one[1], other[1]), np.result_type(one[2], other[2])


def _signs(given: NDArray[Any], coded: Floats, negative: int) -> Floats:
    require((coded == 1) | (coded == negative), given, "y", "must hold the labels -1 and 1, or 0 and 1")
    return coded if negative else 2 * coded - 1


def checked_row_weights(sample_weight: Any, n_rows: int) -> Floats:
    """Checked weights. Those beside blocks were matched to their rows on arrival."""
    if is_remote(sample_weight):
        return per_row(checked_weights, sample_weight, lazily(len, sample_weight))
    return checked_weights(sample_weight, n_rows)


def shares_of(sample_weight: Any, matrix: Matrix | BlockMatrix) -> Floats:
    """Weights that sum to one."""
    if not isinstance(matrix, BlockMatrix):
        return frozen(normalised_weights(sample_weight, matrix.shape[0]))
    if sample_weight is None:
        return per_row(frozen, matrix.ones() / matrix.shape[0])
    weights = checked_row_weights(sample_weight, matrix.shape[0])
    return per_row(frozen, weights / total_weight(weights))
