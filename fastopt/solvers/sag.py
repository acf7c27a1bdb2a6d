"""SAG: storedᵢ ← ∇fᵢ(x), then x ← x − step·(mean of the table)."""

from dataclasses import dataclass

from fastopt.losses.protocol import Loss
from fastopt.objectives import Objective
from fastopt.penalties.protocol import Regulariser, is_quadratic
from fastopt.solvers.variance_reduction import VarianceReduced


@dataclass(frozen=True)
class SAG(VarianceReduced):
    """For smooth losses with an L2 penalty or none.

    Args:
        step: By default 1/(2L), with L the largest smoothness of a row's reweighted term.
        sampling: "uniform", "shuffled", "importance", or each row's probability.
            "auto" is uniform unless some rows are far steeper than most.
    """

    name = "sag"
    relative_step, biased, usual_sampling = 1 / 2, True, "uniform"

    def objection(self, loss: Loss, penalty: Regulariser) -> str | None:
        return super().objection(loss, penalty) or (None if is_quadratic(penalty) else "an L2 penalty or none")

    def objection_to(self, target: Objective) -> str | None:
        return super().objection_to(target) or (None if is_quadratic(target.regulariser) else "an L2 penalty or none")
