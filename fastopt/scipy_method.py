"""The whole-gradient solvers as a `method` for `scipy.optimize.minimize`."""

import inspect
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastopt.driver import FunctionDriver
from fastopt.jit import Floats, is_compiled
from fastopt.objectives import Objective
from fastopt.options import Options
from fastopt.penalties import Box, Penalty
from fastopt.result import Result
from fastopt.solvers import named_solver
from fastopt.solvers.base import Solver
from fastopt.status import Status

# SciPy's usual codes. Any other failure is 2.
_CODES = {Status.GAP: 0, Status.STATIONARY: 0, Status.MAX_EPOCHS: 1, Status.MAX_SECONDS: 1, Status.CALLBACK: 99}
# The cube roots of the rounding errors of float64 and float32. The second is tried if the first shows no change.
_DIFFERENCES = np.array([6e-6, 5e-3])


@dataclass(frozen=True)
class ScipyMethod:
    """Pass `method=ScipyMethod("fista")`, with a name or settings such as `GD(step=0.1)`.

    The `options` are maxiter and disp; penalty, smooth and convex as for `Objective`; and those of `solve`.
    """

    solver: str | Solver = "auto"

    def __post_init__(self) -> None:
        named_solver(self.solver)

    def __call__(
        self, fun: Callable[..., Any], x0: Any, args: tuple[Any, ...] = (), *, jac: Any = None, hess: Any = None,
        hessp: Any = None, bounds: Any = None, constraints: Any = (), callback: Callable[..., Any] | None = None,
        maxiter: float | None = None, disp: bool = False, penalty: Penalty | None = None, smooth: bool = True,
        convex: bool = False, **options: Any,
    ) -> Any:  # fmt: skip
        from scipy.optimize import OptimizeResult  # slow to import

        if constraints:
            raise ValueError("fastopt takes no constraints; use bounds, or options={'penalty': fastopt.Simplex()}")
        if bounds is not None and penalty is not None:
            raise ValueError("with a penalty, give the bounds as its own lower and upper")
        if hess is not None or hessp is not None:
            warnings.warn("fastopt's gradient methods do not use hess or hessp", RuntimeWarning, stacklevel=3)
        limits = _limits(bounds, np.size(x0))
        function = _Counted(fun)
        gradient = _Counted(jac if callable(jac) else lambda x, *more: _differences(function, x, more, *limits))
        compiled = is_compiled(fun) and is_compiled(jac)  # then so is the loop, and nothing is counted
        pair: Any = (fun, jac) if compiled else (function, gradient)
        if bounds is not None and not compiled and not _has_fixed_step(self.solver):
            pair = _kept_inside(function, (), *limits), _kept_inside(gradient, np.shape(x0), *limits)
        penalty = penalty if bounds is None else Box(*limits)
        target = Objective(pair[0], pair[1], x0, penalty, args=args, smooth=smooth, convex=convex)

        def summary(result: Result) -> Any:
            return OptimizeResult(x=result.x, fun=result.objective, gap=result.gap, nit=int(result.history.epochs[-1]))

        maxiter = int(maxiter) if isinstance(maxiter, float) and maxiter.is_integer() else maxiter  # as in 1e4
        given = {"max_epochs": maxiter, "callback": callback and _adapted(callback, summary)} | options
        driver = FunctionDriver(target, Options.of(given, "ScipyMethod"))
        answer = summary(result := driver.solve(self.solver, None))
        answer.update(
            jac=np.asarray(gradient(result.x.copy(), *args), np.float64), success=result.converged,
            status=_CODES.get(result.status, 2), message=driver.complaint or result.status.message,
            **{} if compiled else {"nfev": function.calls, "njev": gradient.calls},
        )  # fmt: skip
        if disp:
            print(f"{answer.message}\n{result}")
        return answer


class _Counted:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.calls = function, 0

    def __call__(self, *args: Any) -> Any:
        self.calls += 1
        return self._function(*args)


def _has_fixed_step(solver: str | Solver) -> bool:
    return getattr(solver, "step", None) not in (None, "backtracking")


def _limits(bounds: Any, size: int) -> tuple[Floats, Floats]:
    """From a `Bounds`, or pairs in which None is no bound."""
    ends: Any
    if bounds is None or hasattr(bounds, "lb"):
        ends = (-math.inf, math.inf) if bounds is None else (bounds.lb, bounds.ub)
    else:
        pairs = [(-math.inf if low is None else low, math.inf if high is None else high) for low, high in bounds]
        ends = tuple(np.reshape(pairs, (-1, 2)).T)
    if any(np.size(end) not in (1, size) for end in ends):
        raise ValueError(f"bounds must have a pair for each of the {size} variables, but it has {np.size(ends[0])}")
    return np.broadcast_to(ends[0], size), np.broadcast_to(ends[1], size)


def _kept_inside(function: _Counted, shape: tuple[int, ...], lower: Floats, upper: Floats) -> Callable[..., Any]:
    """SciPy's methods never call a function outside its bounds. A NaN there makes `fista` drop its momentum."""
    return lambda x, *args: np.full(shape, np.nan) if ((x < lower) | (x > upper)).any() else function(x, *args)


def _differences(function: _Counted, x: Floats, args: tuple[Any, ...], lower: Floats, upper: Floats) -> Floats:
    """Differences that do not step over a bound. Away from one they are of the fourth order.

    The error of plain central differences would keep a run from ever converging where the optimum is 0.
    """

    def value(j: int, where: float) -> float:
        point = x.copy()
        point[j] = where
        return np.asarray(function(point, *args), np.float64).item()

    def slope(j: int, reach: float) -> float:
        below, above = max(x[j] - reach, min(lower[j], x[j])), min(x[j] + reach, max(upper[j], x[j]))
        return (value(j, above) - value(j, below)) / (above - below) if above > below else 0.0

    slopes = np.zeros(x.size)
    for j, here in enumerate(x):
        for reach in _DIFFERENCES * max(abs(here), 1):
            if near := slope(j, reach):
                has_room = lower[j] <= here - 2 * reach and here + 2 * reach <= upper[j]
                slopes[j] = (4 * near - slope(j, 2 * reach)) / 3 if has_room else near
                break
    return slopes


def _adapted(callback: Callable[..., Any], summary: Callable[[Result], Any]) -> Callable[[Result], bool]:
    """SciPy's two forms of callback, either of which may raise StopIteration."""
    try:
        wants_result = set(inspect.signature(callback).parameters) == {"intermediate_result"}
    except ValueError:  # a built-in
        wants_result = False

    def call(result: Result) -> bool:
        try:
            callback(intermediate_result=summary(result)) if wants_result else callback(result.x)
        except StopIteration:
            return True
        return False

    return call
