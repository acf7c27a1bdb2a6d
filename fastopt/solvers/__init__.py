"""The solvers, one algorithm a file."""

from fastopt.checks import check_choice
from fastopt.losses import loss_name
from fastopt.objectives import Objective
from fastopt.problem import Problem
from fastopt.solvers.auto import Auto
from fastopt.solvers.base import Solver
from fastopt.solvers.cd import CD
from fastopt.solvers.descent import FISTA, GD
from fastopt.solvers.mirror import Mirror
from fastopt.solvers.newton import Newton
from fastopt.solvers.pdhg import PDHG
from fastopt.solvers.sag import SAG
from fastopt.solvers.saga import SAGA
from fastopt.solvers.sdca import SDCA
from fastopt.solvers.sgd import SGD
from fastopt.solvers.subgradient import Subgradient
from fastopt.solvers.svrg import SVRG

SOLVERS: dict[str, Solver] = {
    kind.name: kind() for kind in (Auto, Newton, CD, SDCA, PDHG, SAGA, SAG, SVRG, GD, FISTA, Subgradient, SGD, Mirror)
}


def resolve_solver(solver: str | Solver, problem: Problem | Objective, place: str = "cpu") -> Solver:
    """The solver with this name or these settings, once it is known to suit the problem."""

    def objection(one: Solver) -> str | None:
        if isinstance(problem, Objective):
            return one.objection_to(problem)
        if place not in one.places:
            return f"to run on {' or '.join(one.places)}, not {place}"
        return (one.objection if place == "cpu" else one.objection_elsewhere)(problem.loss, problem.regulariser)

    if need := objection(solver := named_solver(solver)):
        able = [repr(name) for name, other in SOLVERS.items() if not objection(other)]
        what = (
            f"this {type(problem).__name__}"
            if isinstance(problem, Objective)
            else f"the {loss_name(problem.loss)} loss"
        )
        raise ValueError(
            f"{solver.name} needs {need}, so it cannot take {what} "
            f"with penalty={problem.penalty!r}" + f"; use solver={' or '.join(able)}" * bool(able)
        )
    return solver.for_function(problem) if isinstance(problem, Objective) else solver


def named_solver(solver: str | Solver) -> Solver:
    if isinstance(solver, Solver):
        return solver
    check_choice(solver, "solver", SOLVERS)
    return SOLVERS[solver]
