"""Choose a solver."""

from dataclasses import dataclass

from fastopt.certificate import Iterate
from fastopt.losses.protocol import Loss, width
from fastopt.penalties.protocol import Regulariser
from fastopt.solvers.base import Context, Run, Solver
from fastopt.solvers.saga import SAGA
from fastopt.solvers.sdca import SDCA


@dataclass(frozen=True)
class Auto(Solver):
    name = "auto"

    def objection(self, loss: Loss, penalty: Regulariser) -> str | None:
        return None

    def start(self, context: Context, iterate: Iterate) -> Run:
        return (SAGA() if width(context.backend.loss) > 1 else SDCA()).start(context, iterate)
