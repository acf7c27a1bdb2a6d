"""Check the targets against the kind that a loss takes, and code labels as numbers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastopt.checks import as_numbers, checked_vector, require
from fastopt.jit import Floats
from fastopt.losses.protocol import Targets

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
        given = as_numbers(y, "y")
    except (TypeError, ValueError) as fault:
        raise type(fault)(f"{fault}{_RECODING.get(kind, '')}") from None
    coded = checked_vector(given, "y", weights.shape)
    if kind is Targets.COUNTS:
        require(coded >= 0, given, "y", "must not be negative for a loss on counts")
    elif kind is Targets.SIGNS:
        negative = -1 if (coded == -1).any() else 0
        require((coded == 1) | (coded == negative), given, "y", "must hold the labels -1 and 1, or 0 and 1")
        return (coded if negative else 2 * coded - 1), np.array([negative, 1]).astype(given.dtype)
    elif kind is Targets.CLASSES:
        valid = (coded >= 0) & (coded < (n_classes or coded.size)) & (coded == np.floor(coded))
        require(valid, given, "y", f"must hold the labels 0, 1, ..., {n_classes - 1 if n_classes else 'K - 1'}")
        if n_classes:
            return coded, np.arange(n_classes).astype(given.dtype)
        masses = np.bincount(coded.astype(np.intp), weights, minlength=2)
        if not masses.all():
            raise ValueError(
                f"y must hold each of the labels 0 to {masses.size - 1}, "
                f"but no row of positive weight has the label {np.argmin(masses)}"
            )
        return coded, np.arange(masses.size).astype(given.dtype)
    return coded, None
