"""Step sizes that change with the step number k, which counts from 1."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastopt.checks import MAX_MAGNITUDE, as_numbers, checked_number
from fastopt.jit import Floats

Schedule = Callable[[Floats], Floats]


def _checked_scale(value: Any, name: str) -> float:
    return checked_number(value, name, 1 / MAX_MAGNITUDE, MAX_MAGNITUDE)


@dataclass(frozen=True)
class Decay:
    """scale / k^power. Robbins and Monro's conditions hold for a power above 1/2."""

    scale: float
    power: float = 0.5

    def __post_init__(self) -> None:
        self.__dict__.update(scale=_checked_scale(self.scale, "scale"), power=checked_number(self.power, "power", 0, 1))

    def __call__(self, k: Floats) -> Floats:
        return self.scale / k**self.power


@dataclass(frozen=True)
class FixedHorizon:
    """The constant scale / √t, where t is the number of steps in `max_epochs` epochs."""

    scale: float

    def __post_init__(self) -> None:
        self.__dict__["scale"] = _checked_scale(self.scale, "scale")


@dataclass(frozen=True)
class StronglyConvex:
    """2 / (m·(k + 1)), for an objective that is m-strongly convex."""

    m: float

    def __post_init__(self) -> None:
        self.__dict__["m"] = _checked_scale(self.m, "m")

    def __call__(self, k: Floats) -> Floats:
        return 2 / (self.m * (k + 1))


Step = float | FixedHorizon | Callable[[Any], Any]


def check_step(step: Any) -> None:
    if not (step is None or callable(step) or isinstance(step, FixedHorizon)):
        _checked_scale(step, "step")


def schedule_of(step: Step, horizon: int | None) -> Schedule:
    """A function of an array of step numbers, whose steps are checked."""
    if isinstance(step, FixedHorizon):
        if horizon is None:
            raise ValueError("a stream has no horizon; give the step as a number, or use Decay")
        step = step.scale / math.sqrt(max(horizon, 1))
    if not callable(step):
        return lambda k: np.full(k.size, step, np.float64)

    def checked(k: Floats) -> Floats:
        numbers = np.resize(k, max(k.size, 2))  # an older NumPy takes an array of one for a number, and warns
        try:
            given = step(numbers.copy())
        except (TypeError, ValueError):  # it is written for one number at a time
            given = [step(int(number)) for number in numbers]
        steps = np.broadcast_to(as_numbers(given, "the schedule's step"), numbers.shape)[: k.size].astype(np.float64)
        if not (valid := (steps >= 1 / MAX_MAGNITUDE) & (steps <= MAX_MAGNITUDE)).all():
            bad = np.argmin(valid)
            raise ValueError(f"the schedule must give positive, finite steps, but step {k[bad]:.0f} is {steps[bad]}")
        return steps

    return checked
