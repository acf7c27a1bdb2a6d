"""A sequence of steps on a schedule, and the average of the points at which their gradients were taken."""

import abc
from typing import Any

import numpy as np

from fastopt.jit import Floats, Integers
from fastopt.schedules import Schedule
from fastopt.status import Status
from fastopt.threads import Pacer

AVERAGES = ("auto", "last", "uniform", "step", "linear", "tail")
# The tally: the steps taken, the average's total weight, and that of the earlier part of a tail.
TAKEN, WEIGHT, EARLIER_WEIGHT = range(3)
_LONGEST_PIECE = 1 << 16


class Trajectory(abc.ABC):
    """All that changes is in `state`, and none of it depends on how the steps were split among calls."""

    def __init__(self, x: Floats, schedule: Schedule, average: str, batch_size: int) -> None:
        self._schedule, self.average, self.batch_size, self._pacer = schedule, average, batch_size, Pacer()
        self.tally = np.zeros(3)
        earlier = np.zeros(x.size * (average == "tail"), like=x)
        self.state: dict[str, Floats] = {"tally": self.tally, "earlier": earlier}

    @property
    def n_steps(self) -> int:
        return int(self.tally[TAKEN])

    @abc.abstractmethod
    def _take(self, source: Any, order: Integers, steps: Floats, weights: Floats) -> int:
        """Take these steps, but stop before one that is not finite. Add up their weights, and return their number."""

    @abc.abstractmethod
    def sums(self) -> tuple[Floats, Floats]:
        """The last point, and the weighted sum of the points before it."""

    @abc.abstractmethod
    def clear_sum(self) -> None: ...

    def fault(self) -> Status:
        """Why the last step was not finite."""
        return Status.DIVERGED

    def advance(self, source: Any, order: Integers) -> bool:
        """Take a step for each batch of draws. Return whether all were finite."""
        while n_steps := min(order.size // self.batch_size, _LONGEST_PIECE):
            taken = self.n_steps
            milestone = 1 << taken.bit_length()
            with self._pacer.piece(min(n_steps, milestone - taken) if self.average == "tail" else n_steps) as length:
                numbers = np.arange(taken + 1.0, taken + length + 1)
                steps = self._schedule(numbers)
                piece, order = order[: length * self.batch_size], order[length * self.batch_size :]
                done = self._take(source, piece, steps, self._weights(numbers, steps))
            self.tally[TAKEN] += done
            if done < length:
                return False
            if self.average == "tail" and taken + done == milestone:  # a tail starts at the power of two before last
                self.state["earlier"][:], self.tally[EARLIER_WEIGHT] = self.sums()[1], self.tally[WEIGHT]
                self.tally[WEIGHT] = 0
                self.clear_sum()
        return True

    def _weights(self, numbers: Floats, steps: Floats) -> Floats:
        if self.average == "step":
            return steps.reshape(-1, numbers.size)[0]
        return numbers if self.average in ("auto", "linear") else np.full(numbers.size, float(self.average != "last"))

    def candidates(self) -> list[Floats]:
        """The points of which the one with the lowest objective is the answer."""
        return [self.point(), self.sums()[0]] if self.average == "auto" and self.n_steps else [self.point()]

    def point(self) -> Floats:
        """The answer so far. Rounding may have taken it just outside the constraints."""
        x, total = self.sums()
        if not (weight := self.tally[WEIGHT] + self.tally[EARLIER_WEIGHT]):
            return x
        return (total + self.state["earlier"] if self.average == "tail" else total) / weight
