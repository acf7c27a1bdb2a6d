"""The projected subgradient method: x ← prox(x − step·g), with g a subgradient of the whole objective."""

import math
from dataclasses import dataclass

from fastopt.certificate import Iterate
from fastopt.checks import check_choice
from fastopt.jit import Floats
from fastopt.losses.protocol import Loss
from fastopt.objectives import Objective, StochasticObjective
from fastopt.penalties.protocol import Regulariser
from fastopt.schedules import Step, check_step, schedule_of
from fastopt.solvers.base import BaseContext, BaseRun, Context, FunctionContext, Solver
from fastopt.solvers.stochastic.calibration import calibrate
from fastopt.solvers.stochastic.runs import ExactRun
from fastopt.solvers.stochastic.trajectory import AVERAGES
from fastopt.solvers.stochastic.walk import Proximal, Walk, first_distance
from fastopt.vectors import dot


@dataclass(frozen=True)
class Subgradient(Solver):
    """For any loss or function, smooth or not, and any penalty. `step` and `average` are as for `SGD`."""

    name = "subgradient"
    step: Step | None = None
    average: str = "auto"

    def __post_init__(self) -> None:
        check_step(self.step)
        check_choice(self.average, "average", AVERAGES)

    def objection(self, loss: Loss, penalty: Regulariser) -> str | None:
        return None

    def objection_to(self, target: Objective) -> str | None:
        return "exact subgradients" if isinstance(target, StochasticObjective) else None

    def _walk(self, context: BaseContext, x: Floats, n_penalised: int, scale: float, compiled: bool) -> Walk:
        schedule = None if self.step is None else schedule_of(self.step, context.max_epochs)
        first = first_distance(context.penalty, x[:n_penalised], scale)
        return Walk(x, Proximal(context.penalty, n_penalised), schedule, self.average, 1, compiled, first)

    def start(self, context: Context, iterate: Iterate) -> BaseRun:
        scale = calibrate(context.cpu).distance
        return ExactRun(self.name, context, self._walk(context, iterate.x, context.cpu.n_coefficients, scale, False))

    def start_on(self, context: FunctionContext, x: Floats) -> BaseRun:
        walk = self._walk(context, x, x.size, math.sqrt(dot(x, x)) or 1.0, context.target.is_compiled)
        return ExactRun(self.name, context, walk)
