"""Check a user's loss where there is no `Problem` to do it: on request, or on targets as they arrive."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastopt.checks import as_numbers, check_type
from fastopt.data.targets import coded_targets
from fastopt.jit import Floats
from fastopt.losses.custom import OPTIONAL, Adapted, CustomLoss, adapted
from fastopt.losses.protocol import Loss
from fastopt.losses.verification import verified


def verify_loss(loss: CustomLoss, y: ArrayLike | None = None) -> dict[str, Any]:
    """Compare a loss's methods with numerical ones at some of these targets, and raise an error if they differ.

    Return whether it is "smooth", its "largest_curvature", and the methods that are "derived" numerically.
    """
    check_type(loss, "loss", CustomLoss)
    made = adapted(loss)
    usual = {"real": [-2.5, 0, 0.3, 4], "counts": [0, 1, 7], "signs": [-1, 1]}[loss.targets]
    given = as_numbers(usual if y is None else y, "y").ravel()
    if not given.size:
        raise ValueError("y must hold at least one target")
    made = verified(made, coded_targets(given, made.targets(), np.ones(given.size))[0])
    derived = [name for name in OPTIONAL if not hasattr(made.formulas, name)]
    return {"smooth": made.smooth, "largest_curvature": made.curvature_bound, "derived": derived}


class LossChecker:
    """Checks a user's loss on the first targets, and again whenever the range of those seen has doubled."""

    def __init__(self, loss: Loss) -> None:
        self._loss, self._low, self._high = loss, np.inf, -np.inf

    def meet(self, y: Floats) -> None:
        if not isinstance(self._loss, Adapted) or not y.size:
            return
        low, high = min(self._low, y.min()), max(self._high, y.max())
        if high - low > 2 * (self._high - self._low):
            verified(self._loss, y)
            self._low, self._high = low, high
