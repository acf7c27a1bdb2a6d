"""Proximal gradient descent, x ← prox(y − step·∇f(y)), where y is x, or for FISTA a point ahead of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastopt.assessment import fault_of
from fastopt.backends.oracles import AllRows
from fastopt.backends.spectrum import gram_norm
from fastopt.certificate import Iterate
from fastopt.checks import check_choice, checked_flag, checked_number
from fastopt.elementary import EPSILON, TINY
from fastopt.jit import Floats, inline, kernel, over_user_code
from fastopt.losses.protocol import Loss, is_smooth, largest_curvature
from fastopt.objectives import Objective
from fastopt.oracles import Oracle, assign, clear, evaluate, gradient_at, value_at
from fastopt.penalties.protocol import Regulariser, is_strongly_convex, prox
from fastopt.solvers.base import BaseContext, BaseRun, Context, FunctionContext, Solver
from fastopt.threads import Pacer
from fastopt.vectors import dot

# The rows of the vectors. The gradient is that at Y.
X, Y, GRADIENT, TRIAL, NEXT_GRADIENT = range(5)
# The numbers. VALUE is f(y) where backtracking needs it, REFUSED the last value that it refused, and PROGRESS the last
# step's length squared over its size.
STEP, MOMENTUM_AGE, VALUE, REFUSED, PROGRESS, PASSES = range(6)


class Rule(NamedTuple):
    n_penalised: int
    backtracks: bool
    accelerated: bool
    adapts: bool  # whether momentum restarts, and a backtracked step may grow again


@kernel
def _propose(penalty: Regulariser, n_penalised: int, vectors: Floats, step: float) -> tuple[float, float]:
    """Fill in the trial point. Return the slope times the move from y, and the move's length squared."""
    y, gradient, trial = vectors[Y], vectors[GRADIENT], vectors[TRIAL]
    for j in range(y.size):
        trial[j] = y[j] - step * gradient[j]
    prox(penalty, trial[:n_penalised], step)
    linear = moved = 0.0
    for j in range(y.size):
        move = trial[j] - y[j]
        linear += gradient[j] * move
        moved += move * move
    return linear, moved


@kernel
def _accept(accelerated: bool, restarts: bool, vectors: Floats, numbers: Floats) -> None:
    x, y, trial = vectors[X], vectors[Y], vectors[TRIAL]
    uphill = 0.0
    for j in range(x.size if restarts else 0):
        uphill += (y[j] - trial[j]) * (trial[j] - x[j])
    age = 1.0 if uphill > 0 else numbers[MOMENTUM_AGE]
    numbers[MOMENTUM_AGE] = (1 + math.sqrt(1 + 4 * age * age)) / 2
    momentum = (age - 1) / numbers[MOMENTUM_AGE] if accelerated else 0.0
    for j in range(x.size):
        x[j], y[j] = trial[j], trial[j] + momentum * (trial[j] - x[j])


@inline
def _arrive(oracle: Oracle, rule: Rule, vectors: Floats, numbers: Floats) -> None:
    clear(vectors[GRADIENT])
    numbers[PASSES] += 1
    if rule.backtracks:
        numbers[VALUE] = evaluate(oracle, vectors[Y], vectors[GRADIENT])
    else:
        gradient_at(oracle, vectors[Y], vectors[GRADIENT])


@inline
def _backtrack(oracle: Oracle, penalty: Regulariser, rule: Rule, vectors: Floats, numbers: Floats) -> float:
    """Halve the step until its parabola lies above the function. Return the progress, or NaN if there can be none."""
    numbers[REFUSED] = 0.0
    while numbers[STEP] > TINY:
        step, start = numbers[STEP], numbers[VALUE]
        linear, moved = _propose(penalty, rule.n_penalised, vectors, step)
        if not math.isfinite(start + linear):
            break
        if moved == 0:
            return 0.0 if math.isfinite(numbers[REFUSED]) else math.nan
        numbers[PASSES] += 1
        if rule.accelerated:
            value = value_at(oracle, vectors[TRIAL])
        else:
            clear(vectors[NEXT_GRADIENT])
            value = evaluate(oracle, vectors[TRIAL], vectors[NEXT_GRADIENT])
        bend, allowed, noise = value - start - linear, moved / (2 * step), 32 * EPSILON * abs(start)
        if bend <= allowed + noise:
            numbers[VALUE] = value
            if rule.adapts and 3 * max(bend, 10 * noise) < allowed:
                numbers[STEP] *= 1.5
            return moved / step
        numbers[STEP], numbers[REFUSED] = step / 2, value
    return math.nan


@kernel
def _descend(
    oracle: Oracle, penalty: Regulariser, rule: Rule, vectors: Floats, numbers: Floats, most: int, goal: float
) -> int:
    """Iterate until the progress is down to the goal, or is not finite. Return the number of iterations."""
    for done in range(1, most + 1):
        if rule.backtracks:
            progress = _backtrack(oracle, penalty, rule, vectors, numbers)
            if rule.accelerated and math.isnan(progress):  # momentum may have carried y out of the function's domain
                assign(vectors[Y], 1.0, vectors[X])
                numbers[MOMENTUM_AGE] = 1.0
                _arrive(oracle, rule, vectors, numbers)
                progress = _backtrack(oracle, penalty, rule, vectors, numbers)
        else:
            linear, moved = _propose(penalty, rule.n_penalised, vectors, numbers[STEP])
            progress = moved / numbers[STEP] + 0 * linear
        numbers[PROGRESS] = progress
        if not math.isfinite(progress):
            return done
        _accept(rule.accelerated, rule.adapts, vectors, numbers)
        if not rule.backtracks or rule.accelerated:
            _arrive(oracle, rule, vectors, numbers)
        elif progress > 0:
            assign(vectors[GRADIENT], 1.0, vectors[NEXT_GRADIENT])
        if progress <= goal:
            return done
    return most


@dataclass(frozen=True)
class GD(Solver):
    """Proximal gradient descent, for a smooth loss or function with any penalty.

    Args:
        step: A number, or "backtracking". By default 1/L, with L estimated from the data; or backtracking where there
            is no such L, as for the Poisson loss and a user's function.
    """

    name = "gd"
    step: float | str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.step, str):
            check_choice(self.step, "step, if not a number,", ("backtracking",))
        elif self.step is not None:
            checked_number(self.step, "step", strict=True)

    def objection(self, loss: Loss, penalty: Regulariser) -> str | None:
        return None if is_smooth(loss) else "a smooth loss"

    def objection_to(self, target: Objective) -> str | None:
        return None if target.smooth else "a smooth function with exact gradients"

    def _rule(self, n_penalised: int, backtracks: bool) -> Rule:
        return Rule(n_penalised, backtracks, accelerated=False, adapts=True)

    def start(self, context: Context, iterate: Iterate) -> BaseRun:
        backend, step = context.backend, self.step
        if step is None and (curvature := largest_curvature(backend.loss)) < math.inf:
            step = 1 / max(curvature * gram_norm(backend), 1e-300)
        rule = self._rule(backend.n_coefficients, step is None or isinstance(step, str))
        run = _DescentRun(self.name, context, AllRows(backend), rule, iterate.x, lambda x: context.certify(Iterate(x)))
        value, slopes = run.numbers[VALUE], run.vectors[GRADIENT]
        # A loss that is never negative has a smoothness of at least ‖gradient‖²/(2·loss).
        run.numbers[STEP] = _usable(np.divide(2 * value, dot(slopes, slopes))) if rule.backtracks else step
        return run

    def start_on(self, context: FunctionContext, x: Floats) -> BaseRun:
        rule = self._rule(x.size, self.step is None or isinstance(self.step, str))
        run = _DescentRun(self.name, context, context.oracle, rule, x, context.assessor.assess)
        length, slopes = math.sqrt(dot(x, x)) or 1.0, run.vectors[GRADIENT]
        run.numbers[STEP] = _usable(length / np.sqrt(dot(slopes, slopes))) if rule.backtracks else self.step
        return run


@dataclass(frozen=True)
class FISTA(GD):
    """Proximal gradient descent with Nesterov's momentum.

    Args:
        step: As for `GD`.
        restart: Drop the momentum whenever it points uphill. Without this, a backtracked step never grows again either,
            and the method is the one that the textbook analyses.
    """

    name = "fista"
    restart: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checked_flag(self.restart, "restart")

    def _rule(self, n_penalised: int, backtracks: bool) -> Rule:
        return Rule(n_penalised, backtracks, accelerated=True, adapts=bool(self.restart))


def _usable(step: float) -> float:
    return step if 0 < step < math.inf else 1.0


class _DescentRun(BaseRun):
    def __init__(
        self, name: str, context: BaseContext, oracle: Oracle, rule: Rule, x: Floats, certify: Callable[[Floats], Any]
    ) -> None:
        super().__init__(name)
        self._context, self._oracle, self._rule, self._certify = context, oracle, rule, certify
        self.vectors, self.numbers, self._pacer = np.zeros((5, x.size)), np.zeros(6), Pacer()
        self.vectors[X], self.vectors[Y], self.numbers[MOMENTUM_AGE] = x, x, 1.0
        self._on_data = isinstance(context, Context)
        if isinstance(context, FunctionContext):
            self._loop = over_user_code(_descend, context.target.is_compiled)
            self.numbers[VALUE], self.vectors[GRADIENT] = context.assessor.evaluate(x)
        else:
            self._loop = over_user_code(_descend, False)
            self.numbers[VALUE] = evaluate(oracle, x, self.vectors[GRADIENT])
        # The error goes as the gradient's length, or under a strongly convex penalty as its square.
        self._power = 1 if is_strongly_convex(context.penalty) else 2

    def leap(self, most: int, goal: float) -> tuple[int, float]:
        vectors, numbers, size = self.vectors, self.numbers, abs(self._context.objective) or 1.0
        state = self._oracle, self._context.penalty, self._rule, vectors, numbers
        with self._pacer.piece(most) as length:
            done = self._loop(*state, length, min(goal, 1e100) ** self._power * size)
        self.passes, self.stalled = numbers[PASSES], numbers[PROGRESS] == 0
        if not math.isfinite(numbers[PROGRESS]):
            outputs = () if self._on_data else (vectors[GRADIENT], numbers[[VALUE, REFUSED]])
            self.ending = fault_of(vectors[Y], *outputs)
        return done, (numbers[PROGRESS] / size) ** (1 / self._power)

    def certificate(self) -> Any:
        return self._certify(self.vectors[X].copy())
