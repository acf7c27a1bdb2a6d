"""Steps that move every coordinate, along the estimates of any oracle."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastopt.assessment import fault_of
from fastopt.jit import Floats, Integers, formula, kernel, method, over_user_code
from fastopt.oracles import Oracle, add_to, clear, estimate
from fastopt.penalties.protocol import Regulariser, minimiser, prox, reach
from fastopt.schedules import Schedule
from fastopt.solvers.stochastic.trajectory import WEIGHT, Trajectory
from fastopt.status import Status

# The rows of the vectors. MEMORY is the mover's own.
X, GRADIENT, TOTAL, MEMORY = range(4)
# What an adaptive step has learnt: a distance, and the sum of the gradients' squared norms.
DISTANCE, SQUARES = range(2)

# An adaptive step starts from this share of the distance that it may have to go, and soon grows.
_FIRST_SHARE = 1e-3

Mover = Any


@method
def move(mover: Mover, x: Floats, memory: Floats, gradient: Floats, step: float) -> None:
    raise NotImplementedError


@method
def squared_size(mover: Mover, gradient: Floats) -> float:
    total = 0.0
    for j in range(gradient.size):
        total += gradient[j] * gradient[j]
    return total


@method
def distance(mover: Mover, x: Floats, memory: Floats) -> float:
    """How far the point has come, for an adaptive step. 0 leaves the first guess standing."""
    return 0.0


@method
def first_memory(mover: Mover, x: Floats) -> Floats:
    return np.zeros(x.size)


class Proximal(NamedTuple):
    """x ← prox(x − step·gradient). It remembers the start."""

    penalty: Regulariser
    n_penalised: int

    def move(self, x: Floats, memory: Floats, gradient: Floats, step: float) -> None:
        for j in range(x.size):
            x[j] -= step * gradient[j]
        prox(self.penalty, x[: self.n_penalised], step)

    def distance(self, x: Floats, memory: Floats) -> float:
        total = 0.0
        for j in range(x.size):
            total += (x[j] - memory[j]) ** 2
        return math.sqrt(total)

    def first_memory(self, x: Floats) -> Floats:
        return x


@formula
def adagrad_step(penalty: Regulariser, j: int, w: float, gradient: float, squares: float, step: float) -> float:
    """The proximal step of size step/√squares."""
    stiffness = math.sqrt(squares) / step
    return minimiser(penalty, j, stiffness * w - gradient, stiffness) if squares > 0 else w


class AdaGrad(NamedTuple):
    """It remembers each coordinate's sum of squared gradients."""

    penalty: Regulariser

    def move(self, x: Floats, memory: Floats, gradient: Floats, step: float) -> None:
        for j in range(x.size):
            memory[j] += gradient[j] * gradient[j]
            x[j] = adagrad_step(self.penalty, j, x[j], gradient[j], memory[j], step)


class Rule(NamedTuple):
    batch_size: int
    adaptive: bool  # whether steps are multiplied by distance over gradients
    weighs_by_step: bool


@kernel
def _step(mover: Mover, rule: Rule, vectors: Floats, tally: Floats, learnt: Floats, step: float, weight: float) -> bool:
    x, gradient, total = vectors[X], vectors[GRADIENT], vectors[TOTAL]
    size = squared_size(mover, gradient)
    if not size * step < math.inf:
        return False
    if rule.adaptive:
        learnt[DISTANCE] = max(learnt[DISTANCE], distance(mover, x, vectors[MEMORY]))
        learnt[SQUARES] += size
        step *= learnt[DISTANCE] / math.sqrt(learnt[SQUARES]) if learnt[SQUARES] > 0 else learnt[DISTANCE]
        weight = step if rule.weighs_by_step else weight
    tally[WEIGHT] += weight
    if weight > 0:
        add_to(total, weight, x)
    move(mover, x, vectors[MEMORY], gradient, step)
    clear(gradient)
    return True


# For a mover that calls plain Python, in place of `take_step`.
interpreted_step = over_user_code(_step, False)


@method
def take_step(
    mover: Mover, rule: Rule, vectors: Floats, tally: Floats, learnt: Floats, step: float, weight: float
) -> bool:
    """Count the point towards the average and move, unless the gradient is not finite."""
    return _step(mover, rule, vectors, tally, learnt, step, weight)


@kernel
def _walk(
    oracle: Oracle, mover: Mover, rule: Rule, vectors: Floats, tally: Floats, learnt: Floats, order: Integers,
    steps: Floats, weights: Floats,
) -> int:  # fmt: skip
    for t in range(steps.size):
        estimate(oracle, vectors[X], order[t * rule.batch_size : (t + 1) * rule.batch_size], vectors[GRADIENT])
        if not take_step(mover, rule, vectors, tally, learnt, steps[t], weights[t]):
            return t
    return steps.size


def first_distance(penalty: Regulariser, w: Floats, scale: float) -> float:
    return _FIRST_SHARE * (min(reach(penalty, w), scale) or scale)


class Walk(Trajectory):
    """Its source is an oracle.

    With no schedule, the step is the furthest distance yet from the start, or `first_distance` if that is more, over
    the root of the summed squared gradients (Ivgi, Hinder and Carmon's DoG). That needs no constant of the problem.
    """

    def __init__(
        self, x: Floats, mover: Mover, schedule: Schedule | None, average: str, batch_size: int,
        compiled: bool | None, first_distance: float = 1.0,
    ) -> None:  # fmt: skip
        """`compiled` is None if the oracle is a kernel's own."""
        super().__init__(x, schedule or np.ones_like, average, batch_size)
        self._mover, self._rule = mover, Rule(batch_size, schedule is None, average == "step")
        self._loop = _walk if compiled is None else over_user_code(_walk, compiled)
        self.vectors = np.zeros((4, x.size))
        self.vectors[X], self.vectors[MEMORY] = x, first_memory(mover, x)
        self.state |= {"vectors": self.vectors, "learnt": np.array([first_distance, 0.0])}

    def _take(self, source: Oracle, order: Integers, steps: Floats, weights: Floats) -> int:
        state = self.vectors, self.tally, self.state["learnt"]
        return self._loop(source, self._mover, self._rule, *state, order, steps, weights)

    def sums(self) -> tuple[Floats, Floats]:
        return self.vectors[X].copy(), self.vectors[TOTAL].copy()

    def fault(self) -> Status:
        return Status.DIVERGED if self._loop is _walk else fault_of(self.vectors[X], self.vectors[GRADIENT])

    def clear_sum(self) -> None:
        self.vectors[TOTAL] = 0
