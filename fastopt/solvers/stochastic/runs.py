"""Trajectories as runs, along whole subgradients or sampled ones, and their certificates."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastopt.assessment import Assessment, Cut
from fastopt.backends.base import Backend
from fastopt.backends.oracles import row_oracle
from fastopt.certificate import Iterate, penalty_of
from fastopt.jit import Floats, Integers, kernel
from fastopt.objectives import FiniteSum, StochasticObjective
from fastopt.oracles import Oracle, evaluate, gradient_at
from fastopt.penalties.protocol import feasible
from fastopt.solvers.base import BaseRun, Context, FunctionContext
from fastopt.solvers.sampling import Sampler
from fastopt.solvers.stochastic.trajectory import Trajectory
from fastopt.solvers.stochastic.walk import Walk
from fastopt.threads import Pacer

# At a kink no single subgradient certifies anything, but their mean does. These oracles keep it, with weights linear in
# the number of the call.


class _MeanDual(NamedTuple):
    backend: Backend
    dual: Floats
    calls: Floats

    def gradient_at(self, x: Floats, out: Floats) -> None:
        _, u, gradient = self.backend.sweep(x)
        out += gradient
        self.calls[0] += 1
        self.dual[:] = u if self.calls[0] == 1 else self.dual + (u - self.dual) * (2 / (self.calls[0] + 1))


@kernel
def _add_cut(means: Floats, calls: Floats, value: float, x: Floats, gradient: Floats) -> None:
    calls[0] += 1
    share = 2 / (calls[0] + 1)
    for j in range(x.size):
        value -= gradient[j] * x[j]
        means[j] += share * (gradient[j] - means[j])
    means[x.size] += share * (value - means[x.size])


class _MeanCut(NamedTuple):
    oracle: Oracle
    means: Floats  # the slopes, then the level
    calls: Floats

    def estimate(self, x: Floats, batch: Integers, out: Floats) -> None:
        _add_cut(self.means, self.calls, evaluate(self.oracle, x, out), x, out)


class _Exact(NamedTuple):
    """Keeps a finite sum from drawing its terms."""

    oracle: Oracle

    def gradient_at(self, x: Floats, out: Floats) -> None:
        gradient_at(self.oracle, x, out)


def _answer(context: Context, trajectory: Trajectory) -> Iterate:
    backend, size = context.backend, context.backend.n_coefficients
    found = []
    for x in trajectory.candidates():
        x[:size] = feasible(context.penalty, x[:size])
        objective = backend.value(z := backend.scores(x)) + penalty_of(context.penalty, x[:size])
        found.append((math.inf if math.isnan(objective) else objective, Iterate(x, z)))
    return min(found, key=lambda pair: pair[0])[1]


def _assess(context: FunctionContext, trajectory: Trajectory, cut: Cut | None = None) -> Assessment:
    """A noisy objective's values may be noisy too, so they do not choose."""
    points = [trajectory.point()] if isinstance(context.target, StochasticObjective) else trajectory.candidates()
    assessments = (context.assessor.assess(feasible(context.penalty, x), cut) for x in points)
    return min(assessments, key=lambda assessment: assessment.objective)


class ExactRun(BaseRun):
    """A walk along whole subgradients, one an epoch."""

    def __init__(self, name: str, context: Context | FunctionContext, walk: Walk) -> None:
        super().__init__(name)
        self._context, self._walk, self._pacer = context, walk, Pacer()
        self._oracle: Oracle
        if isinstance(context, Context):
            self._oracle = _MeanDual(
                context.backend, np.zeros(context.backend.n_rows * context.backend.width), np.zeros(1)
            )
        elif context.assessor.has_gaps:
            self._oracle = _MeanCut(context.oracle, np.zeros(context.target.x0.size + 1), np.zeros(1))
        else:
            self._oracle = _Exact(context.oracle)

    def leap(self, most: int, goal: float) -> tuple[int, float]:
        with self._pacer.piece(most) as length:
            if not self._walk.advance(self._oracle, np.zeros(length, np.int64)):
                self.ending = self._walk.fault()
        done, self.passes = self._walk.n_steps - int(self.passes), self._walk.n_steps
        return done, 1.0  # no guess, so the checks come at each doubling

    def certificate(self) -> Any:
        context, oracle, has_mean = self._context, self._oracle, self.passes and not self.ending
        if isinstance(context, FunctionContext):
            known = has_mean and isinstance(oracle, _MeanCut)
            return _assess(context, self._walk, Cut(oracle.means[-1], oracle.means[:-1]) if known else None)
        own = context.certify(answer := _answer(context, self._walk))
        mean = context.certify(answer._replace(dual=oracle.dual.copy())) if has_mean else own
        return min(own, mean, key=lambda certificate: certificate.error)


class SampledRun(BaseRun):
    """An epoch draws each row once, on average, in whole batches."""

    def __init__(self, name: str, context: Context | FunctionContext, trajectory: Trajectory, sampler: Sampler) -> None:
        super().__init__(name)
        self._context, self._trajectory, self._sampler = context, trajectory, sampler
        self._n_draws = math.ceil(sampler.rows.size / trajectory.batch_size) * trajectory.batch_size
        if isinstance(context, Context):
            self._source: Oracle = row_oracle(context.backend, sampler.gains)
        else:
            has_terms = isinstance(context.target, FiniteSum)
            self._source = context.oracle._replace(gains=sampler.gains) if has_terms else context.oracle

    def leap(self, most: int, goal: float) -> tuple[int, float]:
        order: Any = self._sampler.draw(self._n_draws)
        if isinstance(self._context, Context):
            order = self._context.backend.from_host(order)
        if not self._trajectory.advance(self._source, order):
            self.ending = self._trajectory.fault()
        self.passes += self._n_draws / self._sampler.rows.size
        return 1, 1e-2 / self.passes**2  # hopeful, so that the first checks come early enough

    def certificate(self) -> Any:
        if isinstance(context := self._context, FunctionContext):
            return _assess(context, self._trajectory)
        return context.certify(_answer(context, self._trajectory))
