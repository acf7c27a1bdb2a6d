"""SAGA: x ← prox(x − step·(∇fᵢ(x) − storedᵢ + mean of the table)), then storedᵢ ← ∇fᵢ(x)."""

from dataclasses import dataclass

from fastopt.certificate import Iterate
from fastopt.solvers.base import Context, Run
from fastopt.solvers.variance_reduction import VarianceReduced, VarianceReducedRun


@dataclass(frozen=True)
class SAGA(VarianceReduced):
    """For smooth losses with any separable penalty.

    Args:
        step: By default 1/(3L), with L the largest smoothness of a row's reweighted term.
        sampling: "uniform", "shuffled" or "importance". "auto" shuffles unless some rows are far steeper than most.
    """

    name = "saga"

    def start(self, context: Context, iterate: Iterate) -> Run:
        return VarianceReducedRun(self, context, iterate, 1 / 3, refreshes_table=True)
