"""Proximal SVRG: from a snapshot x̃ with gradient g̃, steps of x ← prox(x − step·((∇fᵢ(x) − ∇fᵢ(x̃))/pᵢ + g̃))."""

import math
from dataclasses import dataclass

import numpy as np

from fastopt.certificate import Iterate
from fastopt.checks import check_choice, checked_count
from fastopt.penalties.protocol import feasible
from fastopt.solvers.base import Context, Run
from fastopt.solvers.sampling import MAX_BATCH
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
        batch_size: How many rows a step takes the mean of.
    """

    name = "svrg"
    keeps_table = False
    snapshot: str = "last"
    inner_steps: int | None = None
    batch_size: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self.snapshot, "snapshot", ("last", "random", "mean"))
        if self.inner_steps is not None:
            checked_count(self.inner_steps, "inner_steps", 1)
        self.__dict__["batch_size"] = checked_count(self.batch_size, "batch_size", 1, MAX_BATCH)

    def epoch_plan(self, n_terms: int, rng: np.random.Generator) -> tuple[int, int, bool]:
        n_steps = self.inner_steps or math.ceil(n_terms / self.batch_size)
        if self.snapshot == "random":  # the steps after the chosen iterate would be thrown away
            n_steps = int(rng.integers(n_steps)) + 1
        return n_steps, self.batch_size, self.snapshot == "mean"

    def start(self, context: Context, iterate: Iterate) -> Run:
        return _SvrgRun(self, context, iterate)


class _SvrgRun(VarianceReducedRun):
    def __init__(self, settings: SVRG, context: Context, iterate: Iterate) -> None:
        super().__init__(settings, context, iterate, settings.batch_size)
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
