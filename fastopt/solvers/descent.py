"""Proximal gradient descent, x ← prox(y − step·∇f(y)), where y is x, or for FISTA a point ahead of it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastopt.assessment import fault_of
from fastopt.backends.oracles import AllRows
from fastopt.backends.spectrum import gram_norm
from fastopt.certificate import Iterate
from fastopt.checks import check_choice, checked_flag, checked_number
from fastopt.elementary import EPSILON, TINY
from fastopt.jit import Floats, elementwise, inline, kernel, method, over_user_code
from fastopt.losses.protocol import Loss, is_smooth, largest_curvature
from fastopt.objectives import Objective
from fastopt.oracles import Oracle, assign, clear, evaluate, gradient_at, value_at
from fastopt.penalties.protocol import Regulariser, is_strongly_convex
from fastopt.solvers.base import BaseRun, Context, FunctionContext, Solver
from fastopt.solvers.stochastic.walk import Mover, Proximal, first_memory, move
from fastopt.status import Status
from fastopt.threads import Pacer
from fastopt.vectors import dot

# The rows of the vectors. The gradient is that at Y. The last two exist only for a mover that keeps a memory.
X, Y, GRADIENT, TRIAL, NEXT_GRADIENT, MEMORY, NEXT_MEMORY = range(7)
# The numbers. VALUE is f(y) where backtracking needs it, REFUSED the last value that it refused, and PROGRESS the last
# step's length squared over its size.
STEP, MOMENTUM_AGE, VALUE, REFUSED, PROGRESS, PASSES = range(6)
_LONGEST_STEP = 1e300


class Rule(NamedTuple):
    backtracks: bool
    accelerated: bool
    adapts: bool  # whether momentum restarts, and a backtracked step may grow again


@method
def propose(mover: Mover, vectors: Floats, step: float) -> tuple[float, float]:
    """Fill in the trial point. Return the slope times the move from y, and the move's length squared."""
    return _propose(mover, vectors[Y], vectors[GRADIENT], vectors[TRIAL], step)


@elementwise
def _propose(mover: Proximal, y: Floats, gradient: Floats, trial: Floats, step: float) -> tuple[float, float]:
    for j in range(y.size):
        trial[j] = y[j]
    move(mover, trial, trial, gradient, step)
    linear = moved = 0.0
    for j in range(y.size):
        change = trial[j] - y[j]
        linear += gradient[j] * change
        moved += change * change
    return linear, moved


@elementwise
def _uphill(x: Floats, y: Floats, trial: Floats) -> float:
    total = 0.0
    for j in range(x.size):
        total += (y[j] - trial[j]) * (trial[j] - x[j])
    return total


@elementwise
def _carry_on(x: Floats, y: Floats, trial: Floats, momentum: float) -> None:
    for j in range(x.size):
        x[j], y[j] = trial[j], trial[j] + momentum * (trial[j] - x[j])


@inline
def _accept(rule: Rule, vectors: Floats, numbers: Floats) -> None:
    x, y, trial, momentum = vectors[X], vectors[Y], vectors[TRIAL], 0.0
    if rule.accelerated:
        age = 1.0 if rule.adapts and _uphill(x, y, trial) > 0 else numbers[MOMENTUM_AGE]
        numbers[MOMENTUM_AGE] = (1 + math.sqrt(1 + 4 * age * age)) / 2
        momentum = (age - 1) / numbers[MOMENTUM_AGE]
    _carry_on(x, y, trial, momentum)
    if len(vectors) > MEMORY:
        assign(vectors[MEMORY], 1.0, vectors[NEXT_MEMORY])


@inline
def _arrive(oracle: Oracle, rule: Rule, vectors: Floats, numbers: Floats) -> None:
    clear(vectors[GRADIENT])
    numbers[PASSES] += 1
    if rule.backtracks:
        numbers[VALUE] = evaluate(oracle, vectors[Y], vectors[GRADIENT])
    else:
        gradient_at(oracle, vectors[Y], vectors[GRADIENT])


@inline
def _backtrack(oracle: Oracle, mover: Mover, rule: Rule, vectors: Floats, numbers: Floats) -> float:
    """Halve the step until its parabola lies above the function. Return the progress, or NaN if there can be none."""
    numbers[REFUSED] = 0.0
    while numbers[STEP] > TINY:
        step, start = numbers[STEP], numbers[VALUE]
        linear, moved = propose(mover, vectors, step)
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
                numbers[STEP] = min(1.5 * step, _LONGEST_STEP)
            return moved / step
        numbers[STEP], numbers[REFUSED] = step / 2, value
    return math.nan


@kernel
def _descend(oracle: Oracle, mover: Mover, rule: Rule, vectors: Floats, numbers: Floats, most: int, goal: float) -> int:
    """Iterate until the progress is down to the goal, or is not finite. Return the number of iterations."""
    for done in range(1, most + 1):
        if rule.backtracks:
            progress = _backtrack(oracle, mover, rule, vectors, numbers)
            if rule.accelerated and math.isnan(progress):  # momentum may have carried y out of the function's domain
                assign(vectors[Y], 1.0, vectors[X])
                numbers[MOMENTUM_AGE] = 1.0
                _arrive(oracle, rule, vectors, numbers)
                progress = _backtrack(oracle, mover, rule, vectors, numbers)
        else:
            linear, moved = propose(mover, vectors, numbers[STEP])
            progress = moved / numbers[STEP] + 0 * linear
        numbers[PROGRESS] = progress
        if not math.isfinite(progress):
            return done
        _accept(rule, vectors, numbers)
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
    places = ("cpu", "cuda", "dask")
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

    def _rule(self, backtracks: bool) -> Rule:
        return Rule(backtracks, accelerated=False, adapts=True)

    def start(self, context: Context, iterate: Iterate) -> BaseRun:
        backend, step = context.backend, self.step
        if step is None and (curvature := largest_curvature(backend.loss)) < math.inf:
            step = 1 / max(curvature * gram_norm(backend), 1e-300)
        return self._run(context, Proximal(context.penalty, backend.n_coefficients), iterate.x, step, False)

    def start_on(self, context: FunctionContext, x: Floats) -> BaseRun:
        return self._run(context, Proximal(context.penalty, x.size), x, self.step, context.target.is_compiled)

    def _run(self, context: Context | FunctionContext, mover: Mover, x: Floats, step: Any, compiled: bool) -> BaseRun:
        fixed = None if step is None or isinstance(step, str) else float(step)
        return _DescentRun(self.name, context, mover, self._rule(fixed is None), x, fixed, compiled)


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

    def _rule(self, backtracks: bool) -> Rule:
        return Rule(backtracks, accelerated=True, adapts=bool(self.restart))


def backtracking_run(name: str, context: Context | FunctionContext, mover: Mover, x: Floats, compiled: bool) -> BaseRun:
    """Plain descent by another mover's steps."""
    return _DescentRun(name, context, mover, Rule(backtracks=True, accelerated=False, adapts=True), x, None, compiled)


class _DescentRun(BaseRun):
    def __init__(
        self, name: str, context: Context | FunctionContext, mover: Mover, rule: Rule, x: Floats, step: float | None,
        compiled: bool,
    ) -> None:  # fmt: skip
        super().__init__(name)
        self._context, self._mover, self._rule = context, mover, rule
        self._loop, self._pacer = over_user_code(_descend, compiled), Pacer()
        n_vectors = MEMORY if isinstance(mover, Proximal) else NEXT_MEMORY + 1
        self._vectors = vectors = np.zeros((n_vectors, x.size), like=x)
        self._numbers = numbers = np.zeros(6)
        vectors[X], vectors[Y], vectors[MEMORY:], numbers[MOMENTUM_AGE] = x, x, first_memory(mover, x), 1.0
        slopes = vectors[GRADIENT]
        if isinstance(context, FunctionContext):
            self._oracle = context.oracle
            numbers[VALUE], slopes[:] = context.assessor.evaluate(x)
            guess = (math.sqrt(dot(x, x)) or 1.0) / np.sqrt(dot(slopes, slopes))
        else:
            self._oracle = AllRows(context.backend)
            numbers[VALUE] = evaluate(self._oracle, x, slopes)
            guess = 2 * numbers[VALUE] / dot(slopes, slopes)  # at least 1/L, since the loss is never negative
        numbers[STEP] = step or (guess if 0 < guess < math.inf else 1.0)
        # The error goes as the gradient's length, or under a strongly convex penalty as its square.
        self._power = 1 if is_strongly_convex(context.penalty) else 2

    def leap(self, most: int, goal: float) -> tuple[int, float]:
        vectors, numbers, size = self._vectors, self._numbers, abs(self._context.objective) or 1.0
        state = self._oracle, self._mover, self._rule, vectors, numbers
        with self._pacer.piece(most) as length:
            done = self._loop(*state, length, min(goal, 1e100) ** self._power * size)
        self.passes, self.stalled = numbers[PASSES], numbers[PROGRESS] == 0
        if not math.isfinite(numbers[PROGRESS]):
            on_data = isinstance(self._context, Context)
            self.ending = (
                Status.DIVERGED if on_data else fault_of(vectors[Y], vectors[GRADIENT], numbers[[VALUE, REFUSED]])
            )
        return done, (numbers[PROGRESS] / size) ** (1 / self._power)

    def certificate(self) -> Any:
        context, x = self._context, self._vectors[X].copy()
        return context.certify(Iterate(x)) if isinstance(context, Context) else context.assessor.assess(x)
