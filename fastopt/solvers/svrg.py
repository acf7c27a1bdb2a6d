"""Proximal SVRG: from a snapshot x̃ with gradient g̃, steps of x ← prox(x − step·((∇fᵢ(x) − ∇fᵢ(x̃))/pᵢ + g̃))."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastopt.backends.oracles import DrawnOnDevice
from fastopt.certificate import Certificate, Iterate
from fastopt.checks import check_choice, checked_count
from fastopt.penalties.protocol import feasible
from fastopt.solvers.base import Context, Run
from fastopt.solvers.sampling import batch_length, checked_batch
from fastopt.solvers.stepping import Stepping
from fastopt.solvers.stochastic.walk import Proximal, Walk
from fastopt.solvers.variance_reduction import VALUE, VarianceReduced, VarianceReducedRun


@dataclass(frozen=True)
class SVRG(VarianceReduced):
    """For smooth losses with any separable penalty.

    Args:
        step: By default 1/(3L), with L the largest smoothness of a row's reweighted term.
        sampling: "uniform", "shuffled", "importance", or each row's probability.
            "auto" shuffles unless some rows are far steeper than most.
        snapshot: The next snapshot is the "last" inner iterate, a "random" one, or their "mean".
        inner_steps: The steps in an epoch; by default enough to draw each row once.
        batch_size: How many rows a step takes the mean of. By default 1, or on a GPU a 256th of them.
    """

    name = "svrg"
    places = ("cpu", "cuda")
    keeps_table = False
    snapshot: str = "last"
    inner_steps: int | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self.snapshot, "snapshot", ("last", "random", "mean"))
        if self.inner_steps is not None:
            checked_count(self.inner_steps, "inner_steps", 1)
        self.__dict__["batch_size"] = checked_batch(self.batch_size)

    def epoch_plan(self, n_terms: int, rng: np.random.Generator) -> tuple[int, int, bool]:
        batch_size = self.batch_size or 1
        n_steps = self.inner_steps or math.ceil(n_terms / batch_size)
        if self.snapshot == "random":  # the steps after the chosen iterate would be thrown away
            n_steps = int(rng.integers(n_steps)) + 1
        return n_steps, batch_size, self.snapshot == "mean"

    def start(self, context: Context, iterate: Iterate) -> Run:
        settings = replace(self, batch_size=batch_length(self.batch_size, context.backend))
        return (_SvrgRun if context.backend.place == "cpu" else _WalkingRun)(settings, context, iterate)


class _SvrgRun(VarianceReducedRun):
    def __init__(self, settings: SVRG, context: Context, iterate: Iterate) -> None:
        super().__init__(settings, context, iterate, settings.batch_size or 1)
        self._settings = settings

    def advance(self) -> float:
        if not self.passes:
            self.take_snapshot()
        n_steps, batch_size, averaged = self._settings.epoch_plan(self.counted.size, self.context.rng)
        travel = self.backend.zeros() if averaged else None
        changes = self.sweep(n_steps, travel, batch_size)
        if travel is not None:
            self.lines[:, VALUE] -= travel / n_steps
            coefficients = self.lines[: self.backend.n_coefficients, VALUE]
            coefficients[:] = feasible(self.penalty, coefficients)  # rounding may have crossed a bound
        self.take_snapshot()
        return changes


class _WalkingRun(Run):
    """On a GPU a step may as well move every coefficient, so it is the walk of SGD along SVRG's estimate."""

    def __init__(self, settings: SVRG, context: Context, iterate: Iterate) -> None:
        super().__init__(settings.name, context)
        self._settings, self._stepping = settings, Stepping(settings, context, iterate, settings.batch_size or 1)
        self._gains, self._step = self.backend.from_host(self._stepping.sampler.gains), self._stepping.step
        self._snapshot: Any = Iterate(iterate.x, *self.backend.sweep(iterate.x))
        self.passes = 1.0

    def step(self) -> float:
        backend, stepping, before, size = self.backend, self._stepping, self._snapshot, self.backend.n_coefficients
        n_steps, batch_size, averaged = self._settings.epoch_plan(stepping.sampler.rows.size, self.context.rng)
        mean = before.gradient.copy()
        mean[size:] *= stepping.intercept_scale
        walk = Walk.at_constant_step(before.x, Proximal(self.penalty, size), self._step, averaged, batch_size, None)
        oracle = DrawnOnDevice(backend, self._gains, before.dual, mean, stepping.intercept_scale)
        order: Any = backend.from_host(stepping.sampler.draw(n_steps * batch_size))
        finite, x = walk.advance(oracle, order), walk.end(before.x)
        x[:size] = feasible(self.penalty, x[:size])  # rounding may have taken a mean past a bound
        self.passes += 1 + n_steps * batch_size / stepping.sampler.rows.size + stepping.backs_off
        if stepping.has_overshot(x):
            self._step /= 2
            return 1.0
        self._snapshot, self.ending = Iterate(x, *backend.sweep(x)), None if finite else walk.fault()
        return stepping.error_from(backend.width * backend.mean_square(self._snapshot.dual - before.dual))

    def certificate(self) -> Certificate:
        return self.context.certify(self._snapshot)
