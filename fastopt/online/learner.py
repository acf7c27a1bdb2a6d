"""What the online learners have in common."""

import abc
import math
from typing import Any, NamedTuple

import numpy as np

from fastopt.checks import checked_count, checked_flag, checked_number
from fastopt.jit import Floats

_FORMAT = 1
NO_POINTS = np.empty((0, 0))


class Trace(NamedTuple):
    """The learner's loss in each round of a run, and if asked for, a row for each with the weights that it played."""

    losses: Floats
    weights: Floats | None

    @classmethod
    def empty(cls, n_rounds: int, size: int, keep_weights: bool) -> "Trace":
        return cls(
            np.empty(n_rounds), np.empty((n_rounds, size)) if checked_flag(keep_weights, "keep_weights") else None
        )


def fixed_rate(eta: float | None, horizon: int | None, for_one_round: float) -> float:
    """The user's rate, or the best one for a horizon, or 0 if neither is given."""
    if horizon is None:
        return 0.0 if eta is None else checked_number(eta, "eta", strict=True)
    if eta is not None:
        raise ValueError("give eta or horizon, not both")
    return for_one_round / math.sqrt(checked_count(horizon, "horizon", 1))


class Learner(abc.ABC):
    """Plays `weights`, is shown the round's loss, and moves. Not to be updated from two threads at once."""

    @property
    @abc.abstractmethod
    def weights(self) -> Floats:
        """A copy of the point to be played next."""

    @property
    @abc.abstractmethod
    def average(self) -> Floats:
        """The mean of the points played so far. On independent rounds its excess risk is at most regret / rounds."""

    @property
    @abc.abstractmethod
    def rounds(self) -> int:
        """How many rounds have been played."""

    @property
    @abc.abstractmethod
    def loss(self) -> float:
        """The learner's total loss."""

    @property
    @abc.abstractmethod
    def regret(self) -> float:
        """How far the learner's total loss exceeds that of the best fixed choice in hindsight."""

    @abc.abstractmethod
    def _saved(self) -> dict[str, Any]:
        """Numbers, strings and arrays that say all there is to say about the learner."""

    @abc.abstractmethod
    def _restore(self, state: dict[str, Any]) -> None: ...

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _FORMAT, **self._saved()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise ValueError(f"this learner was saved in format {state['format']}; upgrade fastopt to open it")
        self._restore(state)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: rounds={self.rounds}, loss={self.loss:.6g}, regret={self.regret:.6g}>"
