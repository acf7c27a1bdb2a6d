"""SAG: storedᵢ ← ∇fᵢ(x), then x ← x − step·(mean of the table)."""

from dataclasses import dataclass

from fastopt.certificate import Iterate
from fastopt.losses.protocol import Loss
from fastopt.penalties.protocol import Regulariser, is_quadratic
from fastopt.solvers.base import Context, Run
from fastopt.solvers.variance_reduction import VarianceReduced, VarianceReducedRun


@dataclass(frozen=True)
class SAG(VarianceReduced):
    """For smooth losses with an L2 penalty or none.

    Args:
        step: By default 1/(2L), with L the largest smoothness of a row's reweighted term.
        sampling: "uniform", "shuffled" or "importance". "auto" is uniform unless some rows are far steeper than most.
    """

    name = "sag"

    def objection(self, loss: Loss, penalty: Regulariser) -> str | None:
        return super().objection(loss, penalty) or (None if is_quadratic(penalty) else "an L2 penalty or none")

    def start(self, context: Context, iterate: Iterate) -> Run:
        return VarianceReducedRun(self, context, iterate, 1 / 2, refreshes_table=True, biased=True)
