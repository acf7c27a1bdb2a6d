"""Passes over all the rows, on this machine's threads."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastopt.backends import per_row
from fastopt.backends.base import Backend
from fastopt.backends.hessian import CpuHessian
from fastopt.backends.per_row import Samples
from fastopt.data.columns import Columns
from fastopt.data.matrix import Matrix
from fastopt.data.rows import Mapping, Rows, prefetch_columns, read_ahead, row_adds, row_dots
from fastopt.data.scaling import spreads
from fastopt.jit import Floats, Integers, frozen, kernel, signed, unsigned
from fastopt.losses import Squared
from fastopt.losses.protocol import (
    Loss,
    baseline,
    row_derivative,
    width,
)
from fastopt.threads import Threads
from fastopt.vectors import dot

# What evaluating a loss at one score costs, in multiply-adds.
_LOSS_WORK = 4
# So many rows stay in the cache between their scores and their part of the gradient, and let the loss be vectorised.
_BLOCK = 32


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


class CpuBackend(Backend):
    place, max_narrowed = "cpu", np.inf

    def __init__(
        self, matrix: Matrix, samples: Samples, offset: Floats | None, loss: Loss, fit_intercept: bool, threads: Threads
    ) -> None:
        super().__init__(matrix.shape, matrix.n_entries, matrix.largest_norm, loss, fit_intercept)
        self.matrix, self.samples, self.offset, self.threads = matrix, samples, offset, threads
        self.is_weighted = bool(np.count_nonzero(samples.weights != samples.weights[0]))
        self._ignored = (samples.weights == 0).nonzero()[0]
        self.has_ignored_rows = bool(self._ignored.size)
        self._lanes = threads.deal(self.n_rows, lambda i: i * self.width * _LOSS_WORK)
        # Made on first use, and shared with copies.
        self._shared: dict[str, Any] = {}
        # The copied columns of the matrix and of its part, by their number, and the threads that copy them.
        self._copies: tuple[dict[int, Columns], Threads] = {}, threads

    def spreads(self) -> Floats:
        if "spreads" not in self._shared:
            self._shared["spreads"] = spreads(self.matrix, self.samples.weights, self.threads, self.fit_intercept)
        return self._shared["spreads"]

    def mean_row_norm(self) -> float:
        """The weighted mean of ‖xᵢ‖²."""
        return dot(self.samples.weights, self.matrix.row_norms)

    def dense_columns(self) -> tuple[Floats, Floats]:
        """A copy of the columns as lines, with the intercept's last if there is one, and their mean squares, or 1."""
        if "dense" not in self._shared:
            matrix, columns = self.matrix, np.empty((self.n_features + self.fit_intercept, self.n_rows))
            columns[-1] = 1
            columns[: self.n_features] = (matrix.source.toarray() if matrix.is_sparse else matrix.source).T
            if matrix.affine:
                columns[: self.n_features] -= matrix.affine.shifts[:, None]
                columns[: self.n_features] *= matrix.affine.factors[:, None]
            if self.has_ignored_rows:
                columns[:, self._ignored] = 0
            squares = np.einsum("ji,ji->j", columns, columns) / self.n_rows
            self._shared["dense"] = columns, squares + (squares == 0)
        return self._shared["dense"]

    def columns(self) -> Columns:
        known, threads = self._copies
        return known.get(self.n_features) or known.setdefault(self.n_features, Columns(self.matrix, threads))

    def share_columns(self, other: "CpuBackend") -> None:
        """Use the copied columns of another back end on the same matrix, whatever its weights."""
        self._copies = other._copies

    def over_samples(self, loop: Callable[..., Any], *args: Any) -> Any:
        """The sum of what loop(loss, samples, start, stop, *args) returns, if anything, over all the rows."""
        if len(self._lanes) == len(self._lanes[0]) == 1:
            return loop(self.loss, self.samples, 0, self.n_rows, *args)
        outputs = self.threads.run(lambda _, piece: loop(self.loss, self.samples, *piece, *args), self._lanes)
        return None if outputs[0] is None else np.sum(outputs, axis=0)

    def with_loss(self, loss: Loss, shift: Floats) -> "CpuBackend":
        other = copy.copy(self)
        other.loss, other.offset = loss, shift if self.offset is None else self.offset + shift
        return other

    def with_samples(self, samples: Samples) -> "CpuBackend":
        """Other targets under the same weights, sharing what has been learnt about the columns."""
        other = copy.copy(self)
        other.samples = samples
        vars(other).pop("_curvature_cap", None)
        return other

    def only(self, features: Integers) -> "CpuBackend":
        part = self.matrix.only(features)
        return CpuBackend(part, self.samples, self.offset, self.loss, self.fit_intercept, self.threads)

    def on_part(self, matrix: Matrix) -> "CpuBackend":
        """The same rows with fewer columns, which must be the same ones at every call."""
        if "part" not in self._shared:
            part = CpuBackend(matrix, self.samples, self.offset, self.loss, self.fit_intercept, self.threads)
            part.share_columns(self)
            self._shared["part"] = part
        return self._shared["part"].with_samples(self.samples)

    def with_best_intercept(self, x: Floats) -> Floats:
        if self.fit_intercept:
            x[self.n_coefficients :] = baseline(self.loss, *self.samples, self.scores(x))
        return x

    def product(self, x: Floats) -> Floats:
        w, b = x[: self.n_coefficients], x[self.n_coefficients :]
        z = np.empty((self.n_rows, self.width))
        z[:] = b
        return self.matrix.times(w, self.threads, out=z.ravel()) if w[0] or w.any() else z.ravel()

    def scores(self, x: Floats) -> Floats:
        z = self.product(x)
        if self.offset is not None:
            z += self.offset
        return z

    def weighted(self, per_score: Floats) -> Floats:
        if per_score.size == self.n_rows:
            return per_score * self.samples.weights
        return (per_score.reshape(self.n_rows, -1) * self.samples.weights[:, None]).ravel()

    def column_sums(self, per_score: Floats, mapping: Mapping | None = None) -> Floats:
        sums = self.zeros()
        self.matrix.transposed_times(per_score, self.threads, mapping, out=sums[: self.n_coefficients])
        if self.fit_intercept:
            sums[self.n_coefficients :] = per_score.reshape(self.n_rows, -1).sum(axis=0)
        return sums

    def sweep(self, x: Floats) -> tuple[Floats, Floats, Floats]:
        """Reads the matrix once, unless two separate products are faster."""
        if self.matrix.by_columns or (self.width > 1 and not self.matrix.is_sparse):
            return super().sweep(x)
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
        return float(self.over_samples(per_row.values, frozen(z)))

    def derivatives(self, z: Floats) -> Floats:
        return self._per_score(per_row.derivatives, z)

    def curvatures(self, z: Floats) -> Floats:
        return self._per_score(per_row.curvatures, z)

    def _per_score(self, loop: Callable[..., None], z: Floats) -> Floats:
        out = np.empty_like(z)
        self.over_samples(loop, frozen(z), out)
        if self._ignored.size:
            out.reshape(self.n_rows, -1)[self._ignored] = 0
        return out

    def gap_sums(self, z: Floats, u: Floats) -> tuple[float, float, float]:
        return tuple(map(float, self.over_samples(per_row.gaps, frozen(z), frozen(u))))  # type: ignore[return-value]

    def blur(self, z: Floats, nudge: float) -> float:
        return float(self.over_samples(per_row.blurs, frozen(z), nudge)) if self.width == 1 else 0.0

    def mean(self, per_row: Floats) -> float:
        return dot(per_row, self.samples.weights)

    def class_flows(self, u: Floats) -> Floats:
        labels = self.samples.y.astype(np.intp)
        by_class = sp.csc_array((self.samples.weights, labels, np.arange(self.n_rows + 1)), (self.width, self.n_rows))
        return by_class @ u.reshape(self.n_rows, -1)

    def times_by_class(self, u: Floats, factors: Floats) -> Floats:
        return (u.reshape(self.n_rows, -1) * factors[self.samples.y.astype(np.intp), None]).ravel()

    def hessian(self, z: Floats) -> CpuHessian:
        return CpuHessian(self, z)

    def gram_product(self, v: Floats) -> Floats:
        return self.least_squares().sweep(v)[2]

    def least_squares(self) -> "CpuBackend":
        """The same rows with zero targets under the squared loss, whose Hessian is Σ weightᵢ·xᵢxᵢᵀ."""
        if "least squares" not in self._shared:
            samples = Samples(frozen(np.zeros(self.n_rows)), self.samples.weights)
            squares = CpuBackend(self.matrix, samples, None, Squared(), self.fit_intercept, self.threads)
            self._shared["least squares"] = squares
        return self._shared["least squares"]
