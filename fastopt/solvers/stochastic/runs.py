"""Trajectories as runs, along whole subgradients or sampled ones, and their certificates."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastopt.assessment import Cut
from fastopt.backends.cpu import CpuBackend
from fastopt.backends.oracles import drawn_rows
from fastopt.certificate import Iterate, penalty_of
from fastopt.jit import Floats, Integers, kernel
from fastopt.objectives import FiniteSum
from fastopt.oracles import Oracle, evaluate
from fastopt.penalties.protocol import feasible
from fastopt.solvers.base import BaseRun, Context, FunctionContext
from fastopt.solvers.sampling import Sampler
from fastopt.solvers.stochastic.trajectory import Trajectory
from fastopt.solvers.stochastic.walk import Walk
from fastopt.threads import Pacer

# At a kink no single subgradient certifies anything, but their mean does. These oracles keep it, with weights linear in
# the number of the call.


class _MeanDual(NamedTuple):
    backend: CpuBackend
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


def exact_run(name: str, context: Context | FunctionContext, walk: Walk) -> BaseRun:
    """A walk along whole subgradients, one an epoch."""
    calls, penalty = np.zeros(1), context.penalty
    if isinstance(context, Context):
        backend = context.backend
        duals = _MeanDual(backend, np.zeros(backend.n_rows * backend.width), calls)

        def certify(x: Floats) -> Any:
            x[: backend.n_coefficients] = feasible(penalty, x[: backend.n_coefficients])
            own = context.certify(Iterate(x))
            mean = context.certify(Iterate(x, own.scores, duals.dual.copy())) if calls[0] else own
            return min(own, mean, key=lambda certificate: certificate.error)

        return _ExactRun(name, walk, duals, certify)
    cuts = _MeanCut(context.oracle, np.zeros(context.target.x0.size + 1), calls)

    def assess(x: Floats) -> Any:
        return context.assessor.assess(feasible(penalty, x), Cut(cuts.means[-1], cuts.means[:-1]) if calls[0] else None)

    return _ExactRun(name, walk, cuts if context.assessor.has_gaps else context.oracle, assess)


class _ExactRun(BaseRun):
    def __init__(self, name: str, walk: Walk, oracle: Oracle, certify: Callable[[Floats], Any]) -> None:
        super().__init__(name)
        self._walk, self._oracle, self._certify = walk, oracle, certify
        self._pacer = Pacer()

    def leap(self, most: int, goal: float) -> tuple[int, float]:
        with self._pacer.piece(most) as length:
            if not self._walk.advance(self._oracle, np.zeros(length, np.int64)):
                self.ending = self._walk.fault()
        done, self.passes = self._walk.n_steps - int(self.passes), self._walk.n_steps
        return done, 1.0  # no guess, so the checks come at each doubling

    def certificate(self) -> Any:
        return self._certify(self._walk.point())


def sampled_run(
    name: str, context: Context | FunctionContext, trajectory: Trajectory, sampler: Sampler, may_be_last: bool = False
) -> BaseRun:
    """An epoch draws each row once, on average, in whole batches. `may_be_last` lets the last point beat the mean."""
    penalty = context.penalty
    if isinstance(context, FunctionContext):
        oracle = (
            context.oracle._replace(gains=sampler.gains) if isinstance(context.target, FiniteSum) else context.oracle
        )

        def assess(points: list[Floats]) -> Any:
            assessments = (context.assessor.assess(feasible(penalty, x)) for x in points)
            return min(assessments, key=lambda assessment: assessment.objective)

        return _SampledRun(
            name, trajectory, oracle, sampler, assess, may_be_last and isinstance(context.target, FiniteSum)
        )
    backend, size = context.backend, context.backend.n_coefficients

    def objective(iterate: Iterate) -> float:
        assert iterate.scores is not None
        return np.nan_to_num(backend.value(iterate.scores) + penalty_of(penalty, iterate.x[:size]), nan=math.inf)

    def certify(points: list[Floats]) -> Any:
        for x in points:
            x[:size] = feasible(penalty, x[:size])
        iterates = [Iterate(x, backend.scores(x)) for x in points]
        return context.certify(min(iterates, key=objective) if iterates[1:] else iterates[0])

    return _SampledRun(name, trajectory, drawn_rows(backend, sampler.gains), sampler, certify, may_be_last)


class _SampledRun(BaseRun):
    def __init__(
        self, name: str, trajectory: Trajectory, source: Any, sampler: Sampler, certify: Callable[[list[Floats]], Any],
        may_be_last: bool,
    ) -> None:  # fmt: skip
        super().__init__(name)
        self._trajectory, self._source, self._sampler = trajectory, source, sampler
        self._certify, self._may_be_last = certify, may_be_last
        self._n_draws = math.ceil(sampler.rows.size / trajectory.batch_size) * trajectory.batch_size

    def leap(self, most: int, goal: float) -> tuple[int, float]:
        if not self._trajectory.advance(self._source, self._sampler.draw(self._n_draws)):
            self.ending = self._trajectory.fault()
        self.passes += self._n_draws / self._sampler.rows.size
        return 1, 1e-2 / self.passes**2  # hopeful, so that the first checks come early enough

    def certificate(self) -> Any:
        last = [self._trajectory.sums()[0]] if self._may_be_last and self.passes else []
        return self._certify([self._trajectory.point(), *last])
