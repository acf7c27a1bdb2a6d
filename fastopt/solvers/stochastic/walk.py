"""Steps that move every coordinate, along the estimates of any oracle."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastopt.assessment import fault_of
from fastopt.jit import Floats, Integers, elementwise, formula, kernel, method, over_user_code, thinned
from fastopt.oracles import Oracle, add_to, clear, estimate
from fastopt.penalties.protocol import Regulariser, minimiser, proximal_step, reach
from fastopt.schedules import Schedule
from fastopt.solvers.stochastic.trajectory import WEIGHT, Trajectory
from fastopt.status import Status
from fastopt.vectors import inner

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
    return inner(gradient, gradient)


@method
def squared_distance(mover: Mover, x: Floats, memory: Floats) -> float:
    """Of how far the point has come, for an adaptive step. 0 leaves the first guess standing."""
    return 0.0


@method
def first_memory(mover: Mover, x: Floats) -> Floats:
    return np.zeros_like(x)


@method
def measure(mover: Mover, adaptive: bool, x: Floats, memory: Floats, gradient: Floats) -> tuple[float, float]:
    """The gradient's squared size, and if the step adapts, the distance squared."""
    return squared_size(mover, gradient), squared_distance(mover, x, memory) if adaptive else 0.0


@method
def tally_and_move(
    mover: Mover, x: Floats, memory: Floats, gradient: Floats, total: Floats, step: float, weight: float
) -> None:
    """Add the point to the average's total, move it, and clear the gradient."""
    if weight > 0:
        add_to(total, weight, x)
    move(mover, x, memory, gradient, step)
    clear(gradient)


@formula
def _n_thinned(size: int, first: int, stride: int) -> int:
    return (size - first + stride - 1) // stride


class Proximal(NamedTuple):
    """x ← prox(x − step·gradient). It remembers the start."""

    penalty: Regulariser
    n_penalised: int

    def move(self, x: Floats, memory: Floats, gradient: Floats, step: float) -> None:
        proximal_step(self.penalty, x, self.n_penalised, gradient, step)

    def squared_distance(self, x: Floats, memory: Floats) -> float:
        total = 0.0
        for j in range(x.size):
            total += (x[j] - memory[j]) ** 2
        return total

    def thinned(self, first: int, stride: int) -> "Proximal":
        return Proximal(thinned(self.penalty, first, stride), _n_thinned(self.n_penalised, first, stride))

    def first_memory(self, x: Floats) -> Floats:
        return x


@formula
def adagrad_step(penalty: Regulariser, j: int, w: float, gradient: float, squares: float, inverse_step: float) -> float:
    """The proximal step of size 1/(inverse_step·√squares)."""
    stiffness = math.sqrt(squares) * inverse_step
    return minimiser(penalty, j, stiffness * w - gradient, stiffness) if squares > 0 else w


class AdaGrad(NamedTuple):
    """It remembers each coordinate's sum of squared gradients."""

    penalty: Regulariser
    n_penalised: int
    units: Floats = np.empty(0)  # what multiplies each coordinate's step, unless it is empty

    def move(self, x: Floats, memory: Floats, gradient: Floats, step: float) -> None:
        for j in range(x.size):
            memory[j] += gradient[j] * gradient[j]
            length = step * self.units[j] if self.units.size else step
            if j < self.n_penalised:
                x[j] = adagrad_step(self.penalty, j, x[j], gradient[j], memory[j], 1 / length)
            elif memory[j] > 0:
                x[j] -= length * gradient[j] / math.sqrt(memory[j])

    def thinned(self, first: int, stride: int) -> "AdaGrad":
        n_penalised = _n_thinned(self.n_penalised, first, stride)
        return AdaGrad(thinned(self.penalty, first, stride), n_penalised, self.units[first::stride])


class Rule(NamedTuple):
    batch_size: int
    adaptive: bool  # whether steps are multiplied by distance over gradients
    weighs_by_step: bool


@kernel
def _step(mover: Mover, rule: Rule, vectors: Floats, tally: Floats, learnt: Floats, step: float, weight: float) -> bool:
    x, memory, gradient = vectors[X], vectors[MEMORY], vectors[GRADIENT]
    size, travelled = measure(mover, rule.adaptive, x, memory, gradient)
    if not size * step < math.inf:
        return False
    if rule.adaptive:
        learnt[DISTANCE] = max(learnt[DISTANCE], math.sqrt(travelled))
        learnt[SQUARES] += size
        step *= learnt[DISTANCE] / math.sqrt(learnt[SQUARES]) if learnt[SQUARES] > 0 else learnt[DISTANCE]
        weight = step if rule.weighs_by_step else weight
    tally[WEIGHT] += weight
    tally_and_move(mover, x, memory, gradient, vectors[TOTAL], step, weight)
    return True


# For a mover that calls plain Python, in place of `take_step`.
interpreted_step = over_user_code(_step, False)


@elementwise
def _measure(mover: Mover, adaptive: bool, x: Floats, memory: Floats, gradient: Floats) -> tuple[float, float]:
    return measure(mover, adaptive, x, memory, gradient)


@elementwise
def _tally_and_move(
    mover: Mover, x: Floats, memory: Floats, gradient: Floats, total: Floats, step: float, weight: float
) -> None:
    tally_and_move(mover, x, memory, gradient, total, step, weight)


class _OnDevice(NamedTuple):
    """A step is two launches of another mover's loops."""

    mover: Mover

    def take_step(self, *args: Any) -> bool:
        return interpreted_step(self, *args)

    def measure(self, *args: Any) -> tuple[float, float]:
        return _measure(self.mover, *args)

    def tally_and_move(self, *args: Any) -> None:
        _tally_and_move(self.mover, *args)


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
        """`compiled` is None if the oracle is a back end's."""
        super().__init__(x, schedule or np.ones_like, average, batch_size)
        self._mover, self._rule = mover, Rule(batch_size, schedule is None, average == "step")
        self._loop, self._on_data = _walk if compiled is None else over_user_code(_walk, compiled), compiled is None
        if not isinstance(x, np.ndarray):
            self._mover, self._loop = _OnDevice(mover), over_user_code(_walk, False)
        self.vectors = np.zeros((4, x.size), like=x)
        self.vectors[X], self.vectors[MEMORY] = x, first_memory(mover, x)
        self.state |= {"vectors": self.vectors, "learnt": np.array([first_distance, 0.0])}

    @classmethod
    def at_constant_step(
        cls, x: Floats, mover: Mover, step: float, averaged: bool, batch_size: int, compiled: bool | None
    ) -> "Walk":
        return cls(x, mover, lambda k: np.full(k.size, step), "uniform" if averaged else "last", batch_size, compiled)

    def end(self, start: Floats) -> Floats:
        """The last point, or the uniform mean of the points after each step."""
        last, total = self.sums()
        return last if self.average == "last" else (total - start + last) / self.tally[WEIGHT]

    def _take(self, source: Oracle, order: Integers, steps: Floats, weights: Floats) -> int:
        state = self.vectors, self.tally, self.state["learnt"]
        return self._loop(source, self._mover, self._rule, *state, order, steps, weights)

    def sums(self) -> tuple[Floats, Floats]:
        return self.vectors[X].copy(), self.vectors[TOTAL].copy()

    def fault(self) -> Status:
        return Status.DIVERGED if self._on_data else fault_of(self.vectors[X], self.vectors[GRADIENT])

    def clear_sum(self) -> None:
        self.vectors[TOTAL] = 0
