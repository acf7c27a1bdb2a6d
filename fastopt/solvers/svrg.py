"""Proximal SVRG: from a snapshot x̃ with gradient g̃, steps of x ← prox(x − step·((∇fᵢ(x) − ∇fᵢ(x̃))/pᵢ + g̃))."""

from dataclasses import dataclass

from fastopt.certificate import Iterate
from fastopt.checks import check_choice, checked_count
from fastopt.penalties.protocol import feasible
from fastopt.solvers.base import Context, Run
from fastopt.solvers.variance_reduction import VALUE, VarianceReduced, VarianceReducedRun


@dataclass(frozen=True)
class SVRG(VarianceReduced):
    """For smooth losses with any separable penalty.

    Args:
        step: By default 1/(3L), with L the largest smoothness of a row's reweighted term.
        sampling: "uniform", "shuffled" or "importance". "auto" shuffles unless some rows are far steeper than most.
        snapshot: The next snapshot is the "last" inner iterate, a "random" one, or their "mean".
        inner_steps: The steps in an epoch; by default one for each row.
    """

    name = "svrg"
    snapshot: str = "last"
    inner_steps: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self.snapshot, "snapshot", ("last", "random", "mean"))
        if self.inner_steps is not None:
            checked_count(self.inner_steps, "inner_steps", 1)

    def start(self, context: Context, iterate: Iterate) -> Run:
        return _SvrgRun(self, context, iterate)


class _SvrgRun(VarianceReducedRun):
    def __init__(self, settings: SVRG, context: Context, iterate: Iterate) -> None:
        super().__init__(settings, context, iterate, 1 / 3)
        self._snapshot, self._inner_steps = settings.snapshot, settings.inner_steps or self.counted.size

    def advance(self) -> float:
        if not self.passes:
            self.take_snapshot()
        n_steps = self._inner_steps
        if self._snapshot == "random":  # the steps after the chosen iterate would be thrown away
            n_steps = int(self.context.rng.integers(n_steps)) + 1
        travel = self.backend.zeros() if self._snapshot == "mean" else None
        changes = self.sweep(n_steps, travel)
        if travel is not None:
            self.lines[:, VALUE] -= travel / n_steps
            coefficients = self.lines[: self.backend.n_coefficients, VALUE]
            coefficients[:] = feasible(self.penalty, coefficients)  # rounding may have crossed a bound
        self.take_snapshot()
        return changes
