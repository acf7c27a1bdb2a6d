"""What the driver asks of a solver."""

import abc
import functools
import math
import threading
import time
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fastopt.assessment import Assessor
from fastopt.backends.base import Backend
from fastopt.backends.cpu import CpuBackend
from fastopt.certificate import Certificate, Iterate, certify
from fastopt.jit import Floats
from fastopt.losses.protocol import Loss
from fastopt.objectives import Objective
from fastopt.oracles import Oracle
from fastopt.penalties.protocol import Regulariser
from fastopt.status import Status

# What Python adds to an inner iteration, in multiply-adds.
CALL_COST = 50_000
MAX_EPOCHS = 10_000


@dataclass
class Randomness:
    """A solve's one generator. Seeding it would be a tenth of a small solve, and many draw nothing."""

    seed: int | None

    @functools.cached_property
    def generator(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)


@dataclass(kw_only=True)
class BaseContext:
    """What all the runs of one solve share."""

    penalty: Regulariser
    tol: float
    randomness: Randomness
    max_epochs: int = MAX_EPOCHS
    deadline: float = math.inf
    cancelled: threading.Event | None = None  # how Ctrl-C reaches a solve on a helper thread
    objective: float = math.inf  # the last one certified

    @property
    def rng(self) -> np.random.Generator:
        return self.randomness.generator

    def out_of_time(self) -> bool:
        return time.perf_counter() >= self.deadline or (self.cancelled is not None and self.cancelled.is_set())


@dataclass(kw_only=True)
class Context(BaseContext):
    """On data."""

    backend: Backend

    @property
    def cpu(self) -> CpuBackend:
        """The data in this process, for a solver that reads single rows or columns."""
        host = self.backend.host
        assert isinstance(host, CpuBackend)
        return host

    def certify(self, iterate: Iterate) -> Certificate:
        return certify(self.backend, self.penalty, iterate)


@dataclass(kw_only=True)
class FunctionContext(BaseContext):
    """On a user's function."""

    target: Objective
    oracle: Oracle
    assessor: Assessor


class BaseRun(abc.ABC):
    """A solver's changing state on one problem."""

    def __init__(self, name: str) -> None:
        self.name, self.passes, self.stalled = name, 0.0, False
        self.ending: Status | None = None  # why it cannot go on

    @abc.abstractmethod
    def leap(self, most: int, goal: float) -> tuple[int, float]:
        """Run one epoch, or if they are brief up to so many, stopping once the guess at the error meets the goal.

        Return their number and that guess. It should be cheap; the driver learns the factor that it is off by.
        """

    @abc.abstractmethod
    def certificate(self) -> Any:
        """Certify the current point. Later steps must not write to the certificate's arrays."""


class Run(BaseRun):
    """A run on data, an epoch at a time."""

    def __init__(self, name: str, context: Context) -> None:
        super().__init__(name)
        self.context, self.backend, self.penalty = context, context.backend, context.penalty

    @abc.abstractmethod
    def step(self) -> float:
        """Run one epoch, and return the guess at the relative gap."""

    @abc.abstractmethod
    def certificate(self) -> Certificate: ...

    def leap(self, most: int, goal: float) -> tuple[int, float]:
        return 1, self.step()


class CpuRun(Run):
    """A run that reads single rows or columns."""

    backend: CpuBackend


class Solver(abc.ABC):
    """Immutable settings."""

    name: ClassVar[str]
    places: ClassVar[tuple[str, ...]] = ("cpu",)  # the back ends that it runs on
    tells_columns_apart: ClassVar[bool] = False  # by their places, so that empty ones cannot be left out
    restarts: ClassVar[int] = 0  # how often it may go on from a better point that it did not find itself

    @abc.abstractmethod
    def objection(self, loss: Loss, penalty: Regulariser) -> str | None:
        """What the solver needs and this problem lacks, if anything."""

    @abc.abstractmethod
    def start(self, context: Context, iterate: Iterate) -> BaseRun:
        """Begin at a feasible point, whose arrays the run must not write to."""

    def objection_elsewhere(self, loss: Loss, penalty: Regulariser) -> str | None:
        """`objection`, away from the CPU, where only whole passes can be made."""
        return self.objection(loss, penalty)

    def for_function(self, target: Objective) -> "Solver":
        """What runs in its name on a user's function."""
        return self

    def objection_to(self, target: Objective) -> str | None:
        """`objection`, for a user's function."""
        return "a Problem with data"

    def start_on(self, context: FunctionContext, x: Floats) -> BaseRun:
        """`start`, for a user's function."""
        raise NotImplementedError

    def default_epochs(self, n_terms: int) -> int:
        return MAX_EPOCHS


class InnerSolver(Solver):
    """A solver that others can run inside their own steps."""

    @abc.abstractmethod
    def start(self, context: Context, iterate: Iterate) -> Run: ...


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
