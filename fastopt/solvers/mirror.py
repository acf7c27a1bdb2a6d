"""Mirror descent: x ← the u that minimises step·(g·u + penalty(u)) + D(u, x), with D a mirror map's divergence."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastopt.backends.cpu import CpuBackend
from fastopt.certificate import Iterate
from fastopt.checks import check_type
from fastopt.jit import Floats, kernel
from fastopt.losses.protocol import Loss, is_smooth
from fastopt.mirror_maps import Entropy, Euclidean, MirrorMap
from fastopt.mirror_maps.protocol import Geometry, is_interpreted, mirror_step, tangent_norm
from fastopt.objectives import Objective, StochasticObjective
from fastopt.oracles import add_to, assign
from fastopt.penalties.protocol import Regulariser, is_equality, strength
from fastopt.schedules import Step, schedule_of
from fastopt.solvers.base import BaseRun, Context, FunctionContext, Solver
from fastopt.solvers.descent import GD, GRADIENT, MEMORY, NEXT_MEMORY, TRIAL, Y, backtracking_run
from fastopt.solvers.sampling import is_named, row_sampler, term_sampler
from fastopt.solvers.sgd import SGD
from fastopt.solvers.stochastic.runs import ExactRun, SampledRun
from fastopt.solvers.stochastic.walk import Walk, interpreted_step, move
from fastopt.solvers.subgradient import Subgradient

# A weight of 0 could never grow, so the steps begin from at least this.
_LEAST_WEIGHT = 1e-12


@kernel
def _slope_between(gradient: Floats, start: Floats, end: Floats) -> float:
    total = 0.0
    for j in range(gradient.size):
        total += gradient[j] * (end[j] - start[j])
    return total


@kernel
def _squared_distance(a: Floats, b: Floats, scale: float) -> float:
    total = 0.0
    for j in range(a.size):
        total += (a[j] - scale * b[j]) ** 2
    return total


class _Mirrored(NamedTuple):
    """The map's step on the coefficients, which are `total` times its point, and a plain step on any intercepts."""

    geometry: Geometry
    hidden: Floats  # at the start
    origin: Floats  # the start, if an adaptive step must learn how far there is to go; otherwise empty
    total: float
    intercept_scale: float

    def move(self, x: Floats, memory: Floats, gradient: Floats, step: float) -> None:
        size = self.hidden.size
        mirror_step(self.geometry, x[:size], memory[:size], gradient[:size], step)
        if self.total != 1:
            assign(x[:size], self.total, x[:size])
        add_to(x[size:], -step * self.intercept_scale, gradient[size:])

    def squared_size(self, gradient: Floats) -> float:
        length, own = tangent_norm(self.geometry, gradient[: self.hidden.size]), gradient[self.hidden.size :]
        return self.total * length * length + self.intercept_scale * _squared_distance(own, own, 0.0)

    def squared_distance(self, x: Floats, memory: Floats) -> float:
        return _squared_distance(self.origin, x, 1.0)

    def first_memory(self, x: Floats) -> Floats:
        return np.append(self.hidden, np.zeros(x.size - self.hidden.size))

    def propose(self, vectors: Floats, step: float) -> tuple[float, float]:
        """Backtracking then asks for half the gain that the slope promises, which needs no divergence."""
        assign(vectors[TRIAL], 1.0, vectors[Y])
        assign(vectors[NEXT_MEMORY], 1.0, vectors[MEMORY])
        move(self, vectors[TRIAL], vectors[NEXT_MEMORY], vectors[GRADIENT], step)
        linear = _slope_between(vectors[GRADIENT], vectors[Y], vectors[TRIAL])
        return linear, abs(linear) * step


class _MirroredInPython(_Mirrored):
    take_step = interpreted_step


@dataclass(frozen=True)
class Mirror(Solver):
    """Mirror descent and Bregman proximal gradient, exact or stochastic.

    Args:
        map: By default `Entropy()` under a `Simplex`, and otherwise `Euclidean()`, which takes the problem's penalty. A
            `CustomMap` must keep its points inside the problem's constraint set.
        step: As for `SGD`. By default, exact steps on a smooth objective backtrack, and others adapt to the gradients.
        average, sampling: As for `SGD`.
        batch_size: How many gradients a step draws. By default it takes the exact one, where there is one.
    """

    name = "mirror"
    tells_columns_apart = True
    map: MirrorMap | None = None
    step: Step | None = None
    average: str = "auto"
    batch_size: int | None = None
    sampling: Any = "auto"

    def __post_init__(self) -> None:
        if self.map is not None:
            check_type(self.map, "map", MirrorMap)
        if isinstance(self.map, Euclidean) and self.map.penalty is not None:
            raise ValueError("the penalty belongs to the problem here; use map=Euclidean() with none")
        self.__dict__["sampling"] = self._sampled.sampling
        if self.batch_size is None and not is_named(self.sampling, "auto"):
            raise ValueError("sampling needs a batch_size")

    @property
    def _sampled(self) -> SGD:
        """The same settings under the Euclidean map."""
        return SGD(self.step, self.average, self.sampling, 1 if self.batch_size is None else self.batch_size)

    def objection(self, loss: Loss, penalty: Regulariser) -> str | None:
        if isinstance(self.map, Entropy) and not is_equality(penalty):
            return "a Simplex for the entropy map"
        custom = not isinstance(self.map, Entropy | Euclidean | None)
        return "a constraint set or no penalty for a custom map" if custom and strength(penalty) else None

    def objection_to(self, target: Objective) -> str | None:
        return self.objection(None, target.regulariser) or (
            self._sampled.objection_to(target) if self.batch_size else None
        )

    def default_epochs(self, n_terms: int) -> int:
        return self._sampled.default_epochs(n_terms) if self.batch_size else super().default_epochs(n_terms)

    def start(self, context: Context, iterate: Iterate) -> BaseRun:
        plain = self._euclidean(is_smooth(context.cpu.loss), bool(self.batch_size))
        if (mirror_map := self._map(context.penalty)) is None:
            return self._renamed(plain.start(context, iterate))
        return self._run(context, mirror_map, plain, iterate.x, context.cpu.n_coefficients)

    def start_on(self, context: FunctionContext, x: Floats) -> BaseRun:
        target = context.target
        plain = self._euclidean(target.smooth, bool(self.batch_size) or isinstance(target, StochasticObjective))
        if (mirror_map := self._map(context.penalty)) is None:
            return self._renamed(plain.start_on(context, x))
        return self._run(context, mirror_map, plain, x, x.size)

    def _map(self, penalty: Regulariser) -> MirrorMap | None:
        """None stands for the Euclidean map, under which the method is one of three others."""
        mirror_map = self.map or (Entropy() if is_equality(penalty) else Euclidean())
        return None if isinstance(mirror_map, Euclidean) else mirror_map

    def _euclidean(self, smooth: bool, sampled: bool) -> Solver:
        if sampled:
            return self._sampled
        descends = smooth and self.step is None and self.average in ("auto", "last")
        return GD("backtracking") if descends else Subgradient(self.step, self.average)

    def _renamed(self, run: BaseRun) -> BaseRun:
        run.name = self.name
        return run

    def _run(
        self, context: Context | FunctionContext, mirror_map: MirrorMap, plain: Solver, x: Floats, size: int
    ) -> BaseRun:
        x, total, intercept_scale = x.copy(), 1.0, 1.0
        if isinstance(mirror_map, Entropy):
            total = context.penalty.size
            hidden = mirror_map.hidden_at(point := np.maximum(x[:size] / total, _LEAST_WEIGHT / size))
            intercept_scale = total * _spread(context.cpu) if isinstance(context, Context) else 1.0
        else:
            x[:size] = point = mirror_map.checked_start(x[:size], size) if x[:size].any() else mirror_map.start(size)
            hidden = mirror_map.hidden_at(point)
        radius, geometry = (
            mirror_map.radius(point) * math.sqrt(total * mirror_map.strong_convexity),
            mirror_map.bind(size),
        )
        in_python, bounded = is_interpreted(geometry), radius < math.inf
        kind = _MirroredInPython if in_python else _Mirrored
        mover = kind(geometry, hidden, x[: 0 if bounded else size].copy(), total, intercept_scale)
        compiled = isinstance(context, FunctionContext) and context.target.is_compiled and not in_python
        if isinstance(plain, GD):
            return backtracking_run(self.name, context, mover, x, compiled)

        sampler, batch_size, n_steps = None, self.batch_size or 1, context.max_epochs
        if isinstance(plain, SGD):
            if isinstance(context, Context):
                sampler = row_sampler(self.sampling, context.cpu, context.rng)
            else:
                sampler = term_sampler(self.sampling, context.target.n_terms, context.rng)
            n_steps *= math.ceil(sampler.rows.size / batch_size)
        own_kernel = sampler is not None and isinstance(context, Context) and not in_python
        walk = Walk(
            x, mover, None if self.step is None else schedule_of(self.step, n_steps), self.average, batch_size,
            None if own_kernel else compiled, (radius or 1.0) if bounded else 1e-3 * (np.abs(point).max() or 1.0),
        )  # fmt: skip
        return SampledRun(self.name, context, walk, sampler) if sampler else ExactRun(self.name, context, walk)


def _spread(backend: CpuBackend) -> float:
    """The variance among a row's columns. It is to the entropy step's curvature what 1 is to an intercept's."""
    means = backend.product(np.append(np.full(backend.n_features, 1 / backend.n_features), 0))
    variance = backend.mean_row_norm() / backend.n_features - backend.mean_square(means)
    return variance if variance > 0 else 1.0
