"""Passes over all the rows, on this machine's threads.

A point x is flat: each feature's coefficients, then the intercepts (zero if none is fitted). Scores z and dual values u
are flat too, a row's side by side.
"""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from fastopt.data.columns import Columns
from fastopt.data.matrix import Matrix
from fastopt.data.rows import CACHED_NUMBERS, Mapping, Rows, prefetch_columns, read_ahead, row_adds, row_dots
from fastopt.data.scaling import spreads
from fastopt.elementary import EPSILON
from fastopt.jit import Floats, frozen, kernel, signed, unsigned
from fastopt.losses.protocol import (
    Loss,
    baseline,
    derivative,
    row_conjugate,
    row_curvature,
    row_derivative,
    row_value,
    width,
)
from fastopt.threads import Threads
from fastopt.vectors import combine, dot

# What evaluating a loss at one score costs, in multiply-adds.
_LOSS_WORK = 4
# So many rows stay in the cache between their scores and their part of the gradient, and let the loss be vectorised.
_BLOCK = 32


class Samples(NamedTuple):
    """Each row's target and weight. The weights sum to one, and a row of weight 0 is never looked at."""

    y: Floats
    weights: Floats


@kernel
def _values(loss: Loss, samples: Samples, start: int, stop: int, z: Floats) -> float:
    total = 0.0
    for i in range(unsigned(start), unsigned(stop)):
        term = row_value(loss, samples.y[i], z, signed(i) * width(loss))
        total += samples.weights[i] * term if samples.weights[i] > 0 else 0.0
    return total


@kernel
def _derivatives(loss: Loss, samples: Samples, start: int, stop: int, z: Floats, out: Floats) -> None:
    for i in range(unsigned(start), unsigned(stop)):
        row_derivative(loss, samples.y[i], z, signed(i) * width(loss), out)


@kernel
def _curvatures(loss: Loss, samples: Samples, start: int, stop: int, z: Floats, out: Floats) -> None:
    for i in range(unsigned(start), unsigned(stop)):
        row_curvature(loss, samples.y[i], z, signed(i) * width(loss), out)


@kernel
def _gaps(loss: Loss, samples: Samples, start: int, stop: int, z: Floats, u: Floats) -> tuple[float, float, float]:
    losses = gaps = sizes = 0.0
    for i in range(unsigned(start), unsigned(stop)):
        at, weight = signed(i) * width(loss), samples.weights[i]
        primal, dual = row_value(loss, samples.y[i], z, at), row_conjugate(loss, samples.y[i], u, z, at)
        pairing = 0.0
        for k in range(at, at + width(loss)):
            pairing += u[unsigned(k)] * z[unsigned(k)]
        losses += weight * primal if weight > 0 else 0.0
        gaps += weight * (primal + dual - pairing) if weight > 0 else 0.0
        sizes += weight * (primal + abs(dual) + abs(pairing)) if weight > 0 else 0.0
    return losses, gaps, sizes


@kernel
def _blurs(loss: Loss, samples: Samples, start: int, stop: int, z: Floats, nudge: float) -> float:
    total = 0.0
    for i in range(unsigned(start), unsigned(stop)):
        rise = derivative(loss, samples.y[i], z[i] + nudge) - derivative(loss, samples.y[i], z[i] - nudge)
        total += samples.weights[i] * rise if samples.weights[i] > 0 else 0.0
    return total * nudge / 4


@kernel
def _sweep(
    rows: Rows, loss: Loss, samples: Samples, start: int, stop: int, x: Floats, z: Floats, u: Floats, pulls: Floats,
    out: Floats,
) -> None:  # fmt: skip
    """Add Xw to the scores z, store their derivatives u, and add the gradient to `out`."""
    n_scores = width(loss)
    for first in range(start, stop, _BLOCK):
        last = min(first + _BLOCK, stop)
        for i in range(first, last):
            read_ahead(rows, i)
            if x.size > CACHED_NUMBERS:
                prefetch_columns(rows, min(i + 2, stop - 1), x, n_scores)
                prefetch_columns(rows, i, out, n_scores)
            row_dots(rows, i, x, n_scores, z, i * n_scores)
        for i in range(unsigned(first), unsigned(last)):
            row_derivative(loss, samples.y[i], z, signed(i) * n_scores, u)
        for i in range(first, last):
            weight = samples.weights[unsigned(i)]
            for k in range(n_scores):
                at = unsigned(i * n_scores + k)
                u[at] = u[at] if weight > 0 else 0.0
                pulls[k] = weight * u[at]
            row_adds(rows, i, pulls, 0, out, n_scores)


class CpuBackend:
    def __init__(
        self, matrix: Matrix, samples: Samples, offset: Floats | None, loss: Loss, fit_intercept: bool, threads: Threads
    ) -> None:
        self.matrix, self.samples, self.offset, self.loss = matrix, samples, offset, loss
        self.fit_intercept, self.threads = fit_intercept, threads
        self.n_rows, self.n_features = matrix.shape
        self.width = width(loss)
        self.n_coefficients = self.n_features * self.width
        self.is_weighted = bool((samples.weights != samples.weights[0]).any())
        self._ignored = np.flatnonzero(samples.weights == 0)
        self._lanes = threads.deal(self.n_rows, lambda i: i * self.width * _LOSS_WORK)
        # Made on first use, and shared with copies.
        self._shared: dict[str, Any] = {}

    def spreads(self) -> Floats:
        if "spreads" not in self._shared:
            self._shared["spreads"] = spreads(self.matrix, self.samples.weights, self.threads, self.fit_intercept)
        return self._shared["spreads"]

    def mean_row_norm(self) -> float:
        """The weighted mean of ‖xᵢ‖²."""
        return dot(self.samples.weights, self.matrix.row_norms)

    def columns(self) -> Columns:
        return self._shared.get("columns") or self._shared.setdefault("columns", Columns(self.matrix, self.threads))

    def share_columns(self, other: "CpuBackend") -> None:
        """Use the copied columns of another back end on the same matrix, whatever its weights."""
        self._shared["columns"] = other.columns()

    def over_samples(self, loop: Callable[..., Any], *args: Any) -> Any:
        """The sum of what loop(loss, samples, start, stop, *args) returns, if anything, over all the rows."""
        if len(self._lanes) == len(self._lanes[0]) == 1:
            return loop(self.loss, self.samples, 0, self.n_rows, *args)
        outputs = self.threads.run(lambda _, piece: loop(self.loss, self.samples, *piece, *args), self._lanes)
        return None if outputs[0] is None else np.sum(outputs, axis=0)

    def with_loss(self, loss: Loss, shift: Floats) -> "CpuBackend":
        """Another loss on the same rows, with a further offset, sharing what has been learnt about the columns."""
        other = copy.copy(self)
        other.loss, other.offset = loss, shift if self.offset is None else self.offset + shift
        return other

    def with_samples(self, samples: Samples) -> "CpuBackend":
        """Likewise for other targets under the same weights."""
        other = copy.copy(self)
        other.samples = samples
        vars(other).pop("_curvature_cap", None)
        return other

    def zeros(self) -> Floats:
        return np.zeros(self.n_coefficients + self.width)

    def with_best_intercept(self, x: Floats) -> Floats:
        """Give a point whose intercept is zero the one that suits its coefficients."""
        if self.fit_intercept:
            x[self.n_coefficients :] = baseline(self.loss, *self.samples, self.scores(x))
        return x

    def product(self, x: Floats) -> Floats:
        """Xw + b."""
        w, b = x[: self.n_coefficients], x[self.n_coefficients :]
        z = np.empty((self.n_rows, self.width))
        z[:] = b
        return self.matrix.times(w, self.threads, out=z.ravel()) if w[0] or w.any() else z.ravel()

    def scores(self, x: Floats) -> Floats:
        """Xw + b + offset."""
        z = self.product(x)
        if self.offset is not None:
            z += self.offset
        return z

    def weighted(self, per_score: Floats) -> Floats:
        if per_score.size == self.n_rows:
            return per_score * self.samples.weights
        return (per_score.reshape(self.n_rows, -1) * self.samples.weights[:, None]).ravel()

    def column_sums(self, per_score: Floats, mapping: Mapping | None = None) -> Floats:
        """The transpose of `product`, with the intercepts' entries zero if none is fitted."""
        sums = self.zeros()
        self.matrix.transposed_times(per_score, self.threads, mapping, out=sums[: self.n_coefficients])
        if self.fit_intercept:
            sums[self.n_coefficients :] = per_score.reshape(self.n_rows, -1).sum(axis=0)
        return sums

    def gradient(self, u: Floats) -> Floats:
        """The mean loss's gradient in x, where u is its derivative in each score."""
        return self.column_sums(self.weighted(u))

    def sweep(self, x: Floats) -> tuple[Floats, Floats, Floats]:
        """The scores, their derivatives and the gradient at x, reading the matrix once."""
        if self.matrix.by_columns:
            u = self.derivatives(z := self.scores(x))
            return z, u, self.gradient(u)
        z = np.empty((self.n_rows, self.width))
        z[:] = x[self.n_coefficients :]
        z, u, x = z.ravel() if self.offset is None else z.ravel() + self.offset, np.empty(z.size), frozen(x)

        def add(start: int, stop: int, out: Floats) -> None:
            _sweep(self.matrix.lines, self.loss, self.samples, start, stop, x, z, u, np.empty(self.width), out)

        gradient = self.matrix.accumulate(add, self.zeros(), self.threads, 2 * self.width)
        if self.fit_intercept:
            gradient[self.n_coefficients :] = self.weighted(u).reshape(self.n_rows, -1).sum(axis=0)
        return z, u, gradient

    def value(self, z: Floats) -> float:
        """The mean loss."""
        return float(self.over_samples(_values, frozen(z)))

    def derivatives(self, z: Floats) -> Floats:
        return self._per_score(_derivatives, z)

    def curvatures(self, z: Floats) -> Floats:
        return self._per_score(_curvatures, z)

    def _per_score(self, loop: Callable[..., None], z: Floats) -> Floats:
        out = np.empty_like(z)
        self.over_samples(loop, frozen(z), out)
        if self._ignored.size:
            out.reshape(self.n_rows, -1)[self._ignored] = 0
        return out

    def gap_sums(self, z: Floats, u: Floats) -> tuple[float, float, float]:
        """The mean loss, the mean of loss(z) + conjugate(u) − u·z, and the mean size of those three terms."""
        return tuple(map(float, self.over_samples(_gaps, frozen(z), frozen(u))))  # type: ignore[return-value]

    def blur(self, z: Floats, nudge: float) -> float:
        """About how much the mean loss rises if every score moves by `nudge`, up or down at random."""
        return float(self.over_samples(_blurs, frozen(z), nudge)) if self.width == 1 else 0.0

    def mean_square(self, per_score: Floats) -> float:
        return dot(self.weighted(per_score), per_score) / self.width

    def typical_curvature(self, z: Floats) -> float:
        """That of the parabola with the same mean loss and mean squared derivative, which even a kinked loss has.

        Near an exact fit, or far up an exponential, that says little of the problem, so the null model's caps it.
        """
        return min(self._curvature_at(z), self._curvature_cap)

    def _curvature_at(self, z: Floats) -> float:
        mean_loss = self.value(z)
        curvature = self.mean_square(self.derivatives(z)) / (2 * mean_loss) if mean_loss else 1.0
        return curvature if 0 < curvature < math.inf else 1.0

    @functools.cached_property
    def _curvature_cap(self) -> float:
        return 100 * self._curvature_at(self.scores(self.with_best_intercept(self.zeros())))

    def is_balanced(self, u: Floats, gradient: Floats) -> bool:
        """Whether `balanced` would change no more than the last bits."""
        imbalance = max(map(abs, gradient[self.n_coefficients :].tolist()))
        return imbalance == 0 or imbalance <= 8 * EPSILON * math.sqrt(self.mean_square(u))

    def balanced(self, u: Floats) -> Floats:
        """Shrink groups of dual values until each score's weighted sum is zero, as a free intercept requires."""
        if not self.fit_intercept:
            return u
        if self.width == 1:
            above, below = np.maximum(u, 0), np.minimum(u, 0)
            positive, negative = dot(above, self.samples.weights), -dot(below, self.samples.weights)
            if positive > negative:
                combine(above, negative / positive, 1, below)
            else:
                combine(above, 1, positive / negative if negative else 0, below)
            return above
        # A class's rows shrink together, which keeps each on its simplex. Mass must flow in a circle among classes.
        labels = self.samples.y.astype(np.intp)
        by_class = sp.csc_array((self.samples.weights, labels, np.arange(self.n_rows + 1)), (self.width, self.n_rows))
        flows = by_class @ u.reshape(self.n_rows, -1)
        return (u.reshape(self.n_rows, -1) * _circulation(flows)[labels, None]).ravel()


def _circulation(flows: Floats) -> Floats:
    """Factors in [0, 1], the largest 1, at which what flows out of each class equals what flows in.

    This is the Grassmann-Taksar-Heyman elimination, which never subtracts and so is accurate for the smallest flow.
    """
    rates = np.maximum(flows, 1e-150)
    for k in range(len(rates) - 1, 0, -1):
        rates[:k, k] /= rates[k, :k].sum()
        rates[:k, :k] += np.outer(rates[:k, k], rates[k, :k])
    factors = np.ones(len(rates))
    for k in range(1, len(rates)):
        factors[k] = factors[:k] @ rates[:k, k]
        factors[: k + 1] /= max(factors[k], 1.0)
    return factors
