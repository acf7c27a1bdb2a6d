"""The solvers, one algorithm a file."""

from fastopt.checks import check_choice
from fastopt.losses import loss_name
from fastopt.problem import Problem
from fastopt.solvers.auto import Auto
from fastopt.solvers.base import Solver
from fastopt.solvers.cd import CD
from fastopt.solvers.newton import Newton
from fastopt.solvers.sag import SAG
from fastopt.solvers.saga import SAGA
from fastopt.solvers.sdca import SDCA
from fastopt.solvers.svrg import SVRG

SOLVERS: dict[str, Solver] = {solver.name: solver for solver in (Auto(), Newton(), CD(), SDCA(), SAGA(), SAG(), SVRG())}


def resolve_solver(solver: str | Solver, problem: Problem) -> Solver:
    """The solver with this name or these settings, once it is known to suit the problem."""
    if not isinstance(solver, Solver):
        check_choice(solver, "solver", SOLVERS)
        solver = SOLVERS[solver]
    if need := solver.objection(problem.loss, problem.regulariser):
        able = [repr(name) for name, other in SOLVERS.items() if not other.objection(problem.loss, problem.regulariser)]
        raise ValueError(
            f"{solver.name} needs {need}, so it cannot take the {loss_name(problem.loss)} loss "
            f"with penalty={problem.penalty!r}; use solver={' or '.join(able)}"
        )
    return solver
