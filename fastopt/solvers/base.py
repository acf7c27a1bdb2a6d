"""What the driver asks of a solver."""

import abc
import math
import threading
import time
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fastopt.backends.cpu import CpuBackend
from fastopt.certificate import Certificate, Iterate, certify
from fastopt.losses.protocol import Loss
from fastopt.penalties.protocol import Regulariser

# What Python adds to an inner iteration, in multiply-adds.
CALL_COST = 50_000


@dataclass
class Context:
    """What all the runs of one solve share."""

    backend: CpuBackend
    penalty: Regulariser
    tol: float
    rng: np.random.Generator
    deadline: float = math.inf
    cancelled: threading.Event | None = None  # how Ctrl-C reaches a solve on a helper thread
    objective: float = math.inf  # the last one certified

    def out_of_time(self) -> bool:
        return time.perf_counter() >= self.deadline or (self.cancelled is not None and self.cancelled.is_set())

    def certify(self, iterate: Iterate) -> Certificate:
        return certify(self.backend, self.penalty, iterate)


class Run(abc.ABC):
    """A solver's changing state on one problem."""

    def __init__(self, name: str, context: Context) -> None:
        self.name, self.context = name, context
        self.backend, self.penalty = context.backend, context.penalty
        self.passes = 0.0
        self.stalled = False

    @abc.abstractmethod
    def step(self) -> float:
        """Run one epoch. Return a cheap guess at the relative gap; the driver learns the factor that it is off by."""

    @abc.abstractmethod
    def certificate(self) -> Certificate:
        """Certify the current point. Later steps must not write to the certificate's arrays."""


class Solver(abc.ABC):
    """Immutable settings."""

    name: ClassVar[str]

    @abc.abstractmethod
    def objection(self, loss: Loss, penalty: Regulariser) -> str | None:
        """What the solver needs and this problem lacks, if anything."""

    @abc.abstractmethod
    def start(self, context: Context, iterate: Iterate) -> Run:
        """Begin at a feasible point, whose arrays the run must not write to."""


def settle(run: Run, max_steps: int) -> bool:
    """Step an inner run, and return whether it met its tolerance or can do no better."""
    tol = run.context.tol
    for _ in range(max_steps):
        estimate = run.step()
        if run.stalled or (estimate <= tol and run.certificate().error <= tol):
            return True
        if run.context.out_of_time():
            break
    return False


class StallWatch:
    """Tells when a descent method has come down to rounding error."""

    def __init__(self) -> None:
        self._objective = self._error = math.inf
        self._idle = 0

    def sees_no_progress(self, objective: float, error: float) -> bool:
        improved = objective < self._objective * (1 - 1e-13) or error < 0.9 * self._error
        self._objective, self._error = min(self._objective, objective), min(self._error, error)
        self._idle = 0 if improved else self._idle + 1
        return self._idle >= 10
