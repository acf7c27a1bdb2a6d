"""Stop once the loss on held-out rows no longer falls."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastopt.checks import checked_count
from fastopt.chunks import checked_chunk
from fastopt.jit import Floats
from fastopt.options import asks_to_stop
from fastopt.result import Result
from fastopt.status import Status
from fastopt.threads import Threads


class EarlyStopping:
    """A callback, which passes each result on to the user's own."""

    def __init__(self, validation: Any, patience: int, problem: Any, callback: Callable[[Result], Any] | None) -> None:
        self._patience, self._callback = checked_count(patience, "patience", 1), callback
        rows = checked_chunk(validation, "validation", problem.loss, getattr(problem, "n_features", None))[0]
        if not rows.weights.any():
            raise ValueError("validation must have at least one row of positive weight")
        self._backend = rows.backend(problem.loss, True, Threads.of(None))
        self._X, self._has_offset = validation[0], len(validation) == 4 and validation[3] is not None
        self.check_offset(getattr(problem, "offset", None))
        self._losses: list[float] = []
        self._best: Result | None = None

    def check_offset(self, offset: Floats | None) -> None:
        """Given that of the rows being fitted."""
        if not self._has_offset and offset is not None and offset.any():
            raise ValueError(
                "the rows being fitted have an offset, so validation needs its own; "
                "pass validation=(X, y, None, offset), where None stands for the sample weights"
            )

    def __call__(self, result: Result) -> bool:
        if len(result.coef) != self._backend.n_features:
            raise ValueError(f"in validation: X must have the stream's {len(result.coef)} columns")
        result.origin.check(self._X)
        x = np.append(result.coef, result.intercept)
        loss = self._backend.value(self._backend.scores(x))
        if self._best is None or loss < min(self._losses):
            self._best = result
        self._losses.append(math.inf if math.isnan(loss) else loss)
        return asks_to_stop(self._callback and self._callback(result)) or self._has_had_enough()

    def _has_had_enough(self) -> bool:
        return bool(self._losses) and len(self._losses) - 1 - int(np.argmin(self._losses)) >= self._patience

    def conclude(self, result: Result) -> Result:
        """Unless the run converged, the model that did best, with the whole run's history and a stream's last state."""
        if self._best and not result.converged:
            status = Status.VALIDATION if result.status is Status.CALLBACK and self._has_had_enough() else result.status
            result = dataclasses.replace(self._best, status=status, history=result.history, state=result.state)
        return dataclasses.replace(result, validation_losses=np.array(self._losses))
