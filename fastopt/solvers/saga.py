"""SAGA: x ← prox(x − step·(∇fᵢ(x) − storedᵢ + mean of the table)), then storedᵢ ← ∇fᵢ(x)."""

from dataclasses import dataclass

from fastopt.solvers.variance_reduction import VarianceReduced


@dataclass(frozen=True)
class SAGA(VarianceReduced):
    """For smooth losses with any separable penalty.

    Args:
        step: By default 1/(3L), with L the largest smoothness of a row's reweighted term.
        sampling: "uniform", "shuffled", "importance", or each row's probability.
            "auto" shuffles unless some rows are far steeper than most.
    """

    name = "saga"
