"""The objective: data, a loss and a penalty."""

import copy
import functools
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from fastopt.backends.base import Backend
from fastopt.backends.cluster import DaskBackend
from fastopt.backends.cpu import CpuBackend, Samples
from fastopt.checks import checked_flag, checked_vector, is_dask
from fastopt.data.blocks import BlockMatrix
from fastopt.data.origin import Origin
from fastopt.data.scaling import centred, standardized
from fastopt.data.targets import coded_targets, shares_of
from fastopt.data.validation import checked_matrix
from fastopt.jit import Floats, frozen
from fastopt.losses import Multinomial, loss_name, resolve_loss
from fastopt.losses.custom import Adapted
from fastopt.losses.protocol import Loss, Targets, targets, width
from fastopt.losses.verification import verified
from fastopt.penalties import Box, Penalty, check_penalty
from fastopt.penalties.protocol import feasible, is_quadratic, is_separable, resting_point
from fastopt.penalties.separable import uniform
from fastopt.remote.recipes import gathered, is_remote, summed
from fastopt.remote.vectors import RowVector, per_row
from fastopt.threads import Threads

_NO_PENALTY = Box()


def _block_offset(offset: Any, score_shape: tuple[int, ...]) -> Floats:
    return checked_vector(offset, "offset", (len(offset), *score_shape))


def _count(y: Floats, *others: Any) -> int:
    return y.size


def _targets_to_try(y: Floats, weights: Floats, most: int) -> Floats:
    """The targets that count, or their ends and about so many between."""
    y = y if weights.all() else y[weights > 0]
    return np.r_[y.min(), y[:: y.size // most], y.max()] if y.size > most else y


class Problem:
    """Minimise F(w, b) = Σ sᵢ·loss(yᵢ, xᵢ·w + b + offsetᵢ) / Σ sᵢ + penalty(w).

    Args:
        X: A SciPy sparse matrix or array, or a dense array, with one row a sample. It is used in place where it can
            be, and must not change while the problem is in use. Or a Dask array of such blocks, which stay on
            their workers; y, the weights and the offset may then be Dask arrays too.
        y: One target a row. Two-class losses take the labels ±1 or 0/1, and the multinomial loss 0, ..., K − 1.
        loss: A name, a loss with parameters such as `Quantile(0.9)`, or a `CustomLoss`.
        penalty: `L1`, `L2`, `ElasticNet`, `Box`, `GroupLasso`, a `SeparablePenalty`, a `VectorPenalty` or None.
        fit_intercept: Whether to fit b, which is never penalised.
        sample_weight: The weights s. A weight of k is the same as k copies of the row.
        offset: A known part of each score.
        standardize: Penalise each coefficient times its column's standard deviation. Coefficients and bounds stay in
            the original units.
    """

    origin = Origin()  # for a problem that was pickled without one

    def __init__(
        self,
        X: Any,
        y: ArrayLike,
        loss: str | Loss = "squared",
        penalty: Penalty | None = None,
        *,
        fit_intercept: bool = True,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        standardize: bool = False,
    ) -> None:
        threads = Threads.of(None)
        self.loss = resolve_loss(loss)
        self.fit_intercept = checked_flag(fit_intercept, "fit_intercept")
        self.origin = Origin.of(X)
        if is_dask(X):
            X, y, sample_weight, offset = BlockMatrix.of(X, y=y, sample_weight=sample_weight, offset=offset)
        matrix: Any = X if isinstance(X, BlockMatrix) else checked_matrix(X, threads)
        self.matrix = matrix
        self.n_rows, self.n_features = self.matrix.shape
        if not self.n_rows:
            raise ValueError(f"X must have at least one row, but its shape is {self.matrix.shape}")
        self._take_targets(y, shares_of(sample_weight, self.matrix))
        self.offset = None if offset is None else self._checked_offset(offset)
        self.standardize = checked_flag(standardize, "standardize")
        if standardize:
            self.matrix = standardized(self.matrix, self.samples.weights, threads, keep_shifts=self.fit_intercept)
        elif self.fit_intercept:
            self.matrix = centred(self.matrix, self.samples.weights, threads)
        self._column_factors = self.matrix.affine.factors if self.matrix.affine and standardize else None
        self._take_penalty(penalty)
        self._finish_checks()

    @property
    def place(self) -> str:
        """Where the data is: "cpu" for this process, or "dask"."""
        return "dask" if isinstance(self.matrix, BlockMatrix) else "cpu"

    def _checked_offset(self, offset: Any) -> Floats:
        if self.place == "cpu":
            return checked_vector(offset, "offset", (self.n_rows, *self.score_shape))
        return cast(Floats, RowVector((self.n_rows * width(self.loss),), _block_offset, offset, self.score_shape))

    def _finish_checks(self) -> None:
        """A block's vectors are checked when they are first used, which must not wait for a solve."""
        if self.place == "dask":
            summed(_count, *self.samples, self.offset)

    def _take_targets(self, y: ArrayLike, weights: Floats) -> None:
        coded, self.classes = coded_targets(y, targets(self.loss), weights)
        self.samples = Samples(per_row(frozen, coded), weights)
        self.score_shape: tuple[int, ...] = ()
        if targets(self.loss) is Targets.CLASSES:
            self.loss = Multinomial(len(cast(Any, self.classes)))
            self.score_shape = (width(self.loss),)
        elif isinstance(self.loss, Adapted):
            tried = gathered(_targets_to_try, coded, weights, self.n_rows if self.place == "cpu" else 16)
            self.loss = verified(self.loss, np.concatenate([*tried.values()]))

    def _take_penalty(self, penalty: Penalty | None) -> None:
        check_penalty(penalty)
        self.penalty = penalty
        bind = functools.partial((penalty or _NO_PENALTY).bind, self.n_features, width(self.loss))
        self.regulariser = bind(self._column_factors)
        # Only bounds are in the user's units.
        self._bounds = self.regulariser if self._column_factors is None else bind(None)
        if not is_separable(self._bounds):
            self._bounds = uniform()

    def __repr__(self) -> str:
        size = f"{self.n_rows:,} x {self.n_features:,}, {self.matrix.n_entries:,} entries"
        return f"<Problem {size}, loss={loss_name(self.loss)!r}, penalty={self.penalty!r}>"

    def with_penalty(self, penalty: Penalty | None) -> "Problem":
        """The same data and loss under another penalty, with nothing checked or copied again."""
        other = copy.copy(self)
        other._take_penalty(penalty)
        return other

    def with_targets(self, y: ArrayLike) -> "Problem":
        """The same matrix, weights and penalty with other targets. Only those are checked."""
        if self.place == "dask" and not is_remote(y):
            raise TypeError("a problem on Dask cannot take other targets; make another, or a MultiOutput or OneVsRest")
        other = copy.copy(self)
        other._take_targets(y, self.samples.weights)
        other._finish_checks()
        if other.score_shape != self.score_shape:
            raise ValueError(f"y must have the problem's {width(self.loss)} classes, but it has {width(other.loss)}")
        return other

    def backend(self, threads: Threads) -> Any:
        kind = DaskBackend if self.place == "dask" else CpuBackend
        return kind(self.matrix, self.samples, self.offset, self.loss, self.fit_intercept, threads)

    def null_point(self, backend: Backend) -> Floats:
        """The coefficients with the least penalty, with the intercept that suits them."""
        x = backend.zeros()
        if not is_quadratic(self.regulariser):
            x[: backend.n_coefficients] = resting_point(self.regulariser, backend.n_coefficients)
        return backend.with_best_intercept(x)

    def model_at(self, x: Floats) -> tuple[Floats, Any]:
        """The coefficients and intercept, in the user's units, of a solver's point."""
        table = x.reshape(self.n_features + 1, -1).copy()
        if affine := self.matrix.affine:
            scaled = (table[:-1] * affine.factors[:, None]).ravel()  # rounding may take this past a bound
            table[:-1] = feasible(self._bounds, scaled).reshape(self.n_features, -1)
            table[-1] -= np.einsum("j,jk->k", affine.shifts, table[:-1])
        return (table[:-1], table[-1]) if self.score_shape else (table[:-1, 0], float(table[-1, 0]))

    def point_at(self, coef: ArrayLike, intercept: ArrayLike, name: str) -> Floats:
        """The feasible point nearest to a model in the user's units."""
        x, size = self.unconstrained_point(coef, intercept, name), self.n_features * width(self.loss)
        x[:size] = feasible(self.regulariser, x[:size])
        return x

    def unconstrained_point(self, coef: ArrayLike, intercept: ArrayLike, name: str) -> Floats:
        """The model itself, as a solver's point."""
        w = checked_vector(coef, f"{name}'s coef", (self.n_features, *self.score_shape)).reshape(self.n_features, -1)
        b = checked_vector(intercept, f"{name}'s intercept", self.score_shape) * self.fit_intercept
        if affine := self.matrix.affine:
            b += np.einsum("j,jk->k", affine.shifts, w)
            w /= affine.factors[:, None]
        return np.concatenate([w.ravel(), b])
