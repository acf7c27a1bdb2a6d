"""Passes over blocks of rows on Dask's workers, each of which runs the CPU back end on its own blocks.

Weights sum to one over all the blocks, so the blocks' sums add up to the whole's. A round costs far more than a sum
over a block's scores, so the sums that solvers ask for next are foreseen and come back in the same round.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fastopt.backends.base import Backend, Hessian
from fastopt.backends.cpu import CpuBackend, Samples
from fastopt.backends.hessian import CpuHessian
from fastopt.data.blocks import BlockMatrix
from fastopt.data.rows import Mapping, Squares
from fastopt.data.scaling import spreads_of
from fastopt.jit import Floats, Integers
from fastopt.losses.protocol import Loss, Targets, baseline, targets, weighted_mean
from fastopt.remote.recipes import Remote, Total, gathered, lazily, summed
from fastopt.remote.vectors import RowVector
from fastopt.threads import Threads

# In multiply-adds on one worker: what a round costs beyond its work, and what each number that it carries adds.
_ROUND_COST = 4_000_000
_NUMBER_COST = 30
# The most unknowns whose Gram matrix may travel: 8 MiB.
MAX_GRAM = 1024


class DaskBackend(Backend, Remote):
    """As an argument of a recipe, it is each block's `CpuBackend`."""

    place, max_narrowed = "dask", MAX_GRAM

    def __init__(
        self, matrix: BlockMatrix, samples: Samples, offset: Any, loss: Loss, fit_intercept: bool, threads: Threads
    ) -> None:
        Backend.__init__(self, matrix.shape, matrix.n_entries, matrix.largest_norm, loss, fit_intercept)
        self.matrix, self.samples, self.offset, self.threads = matrix, samples, offset, threads
        Remote.__init__(
            self, CpuBackend, matrix, lazily(Samples, *samples), offset, loss, fit_intercept,
            matrix.threads_for(threads),
        )  # fmt: skip
        self._shared: dict[str, Any] = {}  # what depends on the columns and weights alone

    def _beside(self, samples: Samples, offset: Any, loss: Loss) -> "DaskBackend":
        other = DaskBackend(self.matrix, samples, offset, loss, self.fit_intercept, self.threads)
        other._shared = self._shared
        return other

    def with_loss(self, loss: Loss, shift: Any) -> "DaskBackend":
        other = self._beside(self.samples, shift if self.offset is None else self.offset + shift, loss)
        vars(other)["_curvature_cap"] = self._curvature_cap
        return other

    def with_samples(self, samples: Samples) -> "DaskBackend":
        """Other targets under the same weights."""
        return self._beside(samples, self.offset, self.loss)

    def only(self, features: Integers) -> "DaskBackend":
        part = self.matrix.only(features)
        return DaskBackend(part, self.samples, self.offset, self.loss, self.fit_intercept, self.threads)

    def _vector(self, function: Callable[..., Any], *args: Any) -> Any:
        return RowVector((self.n_rows * self.width,), function, self, *args)

    def _foresee(self, function: Callable[..., Any], vector: Any) -> Total:
        if (key := (function, self.node.key)) not in vector.totals:
            vector.totals[key] = Total(operator.add, function, self, vector)
        return vector.totals[key]

    def _sums(self, function: Callable[..., Any], *args: Any) -> Floats:
        """What has crossed the network may be read-only."""
        return np.require(summed(function, *args), requirements="W")

    def spreads(self) -> Floats:
        if "spreads" not in self._shared:
            squares, means = summed(_moments, self)
            self._shared["spreads"] = spreads_of(squares, means if self.fit_intercept else None)
        return self._shared["spreads"]

    def with_best_intercept(self, x: Floats) -> Floats:
        if self.fit_intercept:
            rows = np.vstack([row for some in gathered(_stand_ins, self, self.scores(x)).values() for row in some])
            x[self.n_coefficients :] = baseline(self.loss, rows[:, 0].copy(), rows[:, 1].copy(), rows[:, 2:].ravel())
        return x

    def product(self, x: Floats) -> Floats:
        return self._vector(CpuBackend.product, x.copy())

    def scores(self, x: Floats) -> Floats:
        return self._vector(CpuBackend.scores, x.copy())

    def note_scores(self, z: Any, x: Floats) -> None:
        self.session.redefine(z, CpuBackend.scores, self, x.copy())

    def weighted(self, per_score: Floats) -> Floats:
        return self._vector(CpuBackend.weighted, per_score)

    def column_sums(self, per_score: Floats, mapping: Mapping | None = None) -> Floats:
        return self._sums(CpuBackend.column_sums, self, per_score, mapping)

    def value(self, z: Floats) -> float:
        return self._foresee(CpuBackend.value, z).result()

    def derivatives(self, z: Floats) -> Floats:
        u = self._vector(CpuBackend.derivatives, z)
        self._foresee(CpuBackend.value, z)
        self._foresee(CpuBackend.mean_square, z)
        self._foresee(CpuBackend.mean_square, u)
        if self.fit_intercept and self.width == 1:
            self._foresee(CpuBackend.signed_masses, u)
        return u

    def sweep(self, x: Floats) -> tuple[Floats, Floats, Floats]:
        swept = lazily(CpuBackend.sweep, self, x.copy())
        z, u = (RowVector((self.n_rows * self.width,), operator.getitem, swept, k) for k in range(2))
        self._foresee(CpuBackend.value, z)
        return z, u, self._sums(operator.getitem, swept, 2)  # type: ignore[return-value]

    def mean_square(self, per_score: Floats) -> float:
        return self._foresee(CpuBackend.mean_square, per_score).result()

    def signed_masses(self, u: Floats) -> Floats:
        return self._foresee(CpuBackend.signed_masses, u).result()

    def hessian(self, z: Floats) -> Hessian:
        return _DaskHessian(self, lazily(CpuBackend.hessian, self, z))

    def gram_product(self, v: Floats) -> Floats:
        return self._sums(CpuBackend.gram_product, self, v)

    def gap_sums(self, z: Floats, u: Floats) -> tuple[float, float, float]:
        self._foresee(CpuBackend.mean_square, z)
        return tuple(summed(_gap_sums, self, z, u).tolist())

    def blur(self, z: Floats, nudge: float) -> float:
        return summed(CpuBackend.blur, self, z, nudge) if self.width == 1 else 0.0

    def class_flows(self, u: Floats) -> Floats:
        return summed(CpuBackend.class_flows, self, u)

    def times_by_class(self, u: Floats, factors: Floats) -> Floats:
        return self._vector(CpuBackend.times_by_class, u, factors)

    def costs(self, hessian: Remote) -> Floats:
        """Of a product and of a Gram matrix, on one worker. The first Hessian's stand for all."""
        if "costs" not in self._shared:
            self._shared["costs"] = summed(_costs, self, hessian) / self.session.transport.n_workers
        return self._shared["costs"]


def _moments(block: CpuBackend) -> Floats:
    matrix, weights = block.matrix, block.samples.weights
    return np.array([matrix.transposed_times(weights, block.threads, mapping) for mapping in (Squares(), None)])


def _gap_sums(block: CpuBackend, z: Floats, u: Floats) -> Floats:
    return np.array(block.gap_sums(z, u))


def _costs(block: CpuBackend, hessian: CpuHessian) -> Floats:
    return np.array([hessian.product_cost, hessian.gram_cost(block.n_rows)])


def _stand_ins(block: CpuBackend, z: Floats) -> list[Floats]:
    """A few rows of a target, a weight and scores, which call for the same intercept as the block's own rows."""
    (y, weights), loss = block.samples, block.loss
    if targets(loss) in (Targets.SIGNS, Targets.CLASSES):
        means = np.einsum("i,ik->k", weights, z.reshape(y.size, -1)) / (weights.sum() or 1)
        masses = np.bincount(y.astype(np.intp) + 1, weights)
        return [np.r_[place - 1, masses[place], means] for place in np.flatnonzero(masses)]
    if not (mass := weights.sum()):
        return []
    target = weighted_mean(y, weights / mass)
    alone = baseline(loss, np.array([target]), np.ones(1), np.zeros(1))
    return [np.array([target, mass, alone - baseline(loss, y, weights / mass, z)])]


def _diagonal_and_row(hessian: CpuHessian, has_intercept: bool) -> Floats:
    return np.array([hessian.diagonal(), *([hessian.intercept_row()] if has_intercept else [])])


def _gram(block: CpuBackend, hessian: CpuHessian) -> Floats:
    return hessian.gram(block.n_rows, np.random.default_rng(0))  # which draws nothing, given every row


class _DaskHessian(Hessian):
    def __init__(self, backend: DaskBackend, blocks: Remote) -> None:
        self._backend, self._blocks, self._size = backend, blocks, backend.n_coefficients + backend.width
        product_work, self._gram_work = backend.costs(blocks)
        self.product_cost = product_work + _ROUND_COST + 2 * _NUMBER_COST * self._size

    def product(self, v: Floats) -> Floats:
        return self._backend._sums(CpuHessian.product, self._blocks, v)

    @functools.cached_property
    def _diagonal_and_row(self) -> Floats:
        return summed(_diagonal_and_row, self._blocks, self._backend.fit_intercept)

    def diagonal(self) -> Floats:
        return self._diagonal_and_row[0]

    def intercept_row(self) -> Floats:
        return self._diagonal_and_row[1]

    def gram_cost(self, n_rows: int) -> float:
        return self._gram_work + _ROUND_COST + _NUMBER_COST * self._size**2 if self._size <= MAX_GRAM else math.inf

    def gram(self, n_rows: int, rng: np.random.Generator) -> Floats:
        return self._backend._sums(_gram, self._backend, self._blocks)
