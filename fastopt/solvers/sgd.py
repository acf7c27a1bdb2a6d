"""Stochastic gradient descent: x ← prox(x − step·g), with g an unbiased estimate of the gradient."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastopt.certificate import Iterate
from fastopt.checks import check_choice, checked_flag
from fastopt.jit import Floats
from fastopt.losses.protocol import Loss
from fastopt.objectives import FiniteSum, Objective
from fastopt.penalties.protocol import Regulariser, is_separable
from fastopt.schedules import FixedHorizon, Step, check_step, schedule_of
from fastopt.solvers.base import MAX_EPOCHS, BaseRun, Context, FunctionContext, Solver
from fastopt.solvers.sampling import batch_length, checked_batch, checked_sampling, is_named, row_sampler, term_sampler
from fastopt.solvers.stochastic.on_data import calibration_for, trajectory_for
from fastopt.solvers.stochastic.runs import SampledRun
from fastopt.solvers.stochastic.trajectory import AVERAGES
from fastopt.solvers.stochastic.walk import AdaGrad, Proximal, Walk, first_distance
from fastopt.vectors import dot

# By default a run takes about so many gradients, in at least so many epochs.
_DEFAULT_DRAWS, _LEAST_EPOCHS = 1_000_000, 10


@dataclass(frozen=True)
class SGD(Solver):
    """For any loss and penalty, on data, streams and the user's functions.

    Args:
        step: A constant, `Decay`, `FixedHorizon`, `StronglyConvex`, or a function of the step number k = 1, 2, ...
            The default needs no tuning.
        average: The answer is the "last" point, or the points' mean: "uniform", weighted by their "step", with weights
            "linear" in k, or over the "tail". "auto" is the linear mean, or the last point if its objective is lower.
        sampling: "uniform", "shuffled", "importance" (by the rows' norms), or each row's probability. "auto" shuffles
            unless the weights are very uneven.
        batch_size: How many gradients a step takes the mean of. By default 1, or on a GPU a 256th of the rows.
        adagrad: Divide each coordinate's step by the root of its summed squared gradients.
    """

    name = "sgd"
    places = ("cpu", "cuda")
    step: Step | None = None
    average: str = "auto"
    sampling: Any = "auto"
    batch_size: int | None = None
    adagrad: bool = False

    def __post_init__(self) -> None:
        check_step(self.step)
        check_choice(self.average, "average", AVERAGES)
        self.__dict__["sampling"] = checked_sampling(self.sampling)
        self.__dict__["batch_size"] = checked_batch(self.batch_size)
        self.__dict__["adagrad"] = checked_flag(self.adagrad, "adagrad")
        if self.adagrad and not isinstance(self.step, numbers.Real | FixedHorizon | None):
            raise ValueError(f"adagrad makes its own decay, so its step must be a constant, not {self.step!r}")

    def objection(self, loss: Loss, penalty: Regulariser) -> str | None:
        return (
            "a penalty that is a sum over coefficients for adagrad"
            if self.adagrad and not is_separable(penalty)
            else None
        )

    def objection_to(self, target: Objective) -> str | None:
        if type(target) is Objective:
            return "a FiniteSum or a StochasticObjective"
        if not isinstance(target, FiniteSum) and not is_named(self.sampling, "auto"):
            return "terms to sample from"
        return self.objection(None, target.regulariser)

    def default_epochs(self, n_terms: int) -> int:
        return min(max(_DEFAULT_DRAWS // n_terms, _LEAST_EPOCHS), MAX_EPOCHS)

    def start(self, context: Context, iterate: Iterate) -> BaseRun:
        backend, penalty = context.cpu, context.penalty
        settings = replace(self, batch_size=(batch_size := batch_length(self.batch_size, context.backend)))
        sampler = row_sampler(self.sampling, backend, context.rng)
        n_steps = math.ceil(sampler.rows.size / batch_size)
        calibration = calibration_for(settings, backend, penalty, backend is not context.backend)
        trajectory = trajectory_for(
            settings,
            iterate.x,
            backend.width,
            backend.fit_intercept,
            penalty,
            calibration,
            n_steps * context.max_epochs,
        )
        return SampledRun(self.name, context, trajectory, sampler)

    def start_on(self, context: FunctionContext, x: Floats) -> BaseRun:
        target, penalty, batch_size = context.target, context.penalty, self.batch_size or 1
        step = self.step or (float(np.abs(x).max()) or 1.0 if self.adagrad else None)
        horizon = math.ceil(target.n_terms / batch_size) * context.max_epochs
        walk = Walk(
            x, AdaGrad(penalty, x.size) if self.adagrad else Proximal(penalty, x.size),
            None if step is None else schedule_of(step, horizon), self.average, batch_size,
            target.is_compiled, first_distance(penalty, x, math.sqrt(dot(x, x)) or 1.0),
        )  # fmt: skip
        sampler = term_sampler(self.sampling, target.n_terms, context.rng)
        return SampledRun(self.name, context, walk, sampler)
