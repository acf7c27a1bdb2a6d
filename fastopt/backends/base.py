"""What solvers may ask of the data, wherever it is.

A point x is flat: each feature's coefficients, then the intercepts (zero if none is fitted). Scores z and dual values u
are flat too, a row's side by side. A back end owns these vectors. They follow NumPy's arithmetic and `vectors.dot`, but
need not be NumPy arrays.
"""

import abc
import functools
import math
from typing import Any, ClassVar

import numpy as np

from fastopt.data.rows import Mapping
from fastopt.elementary import EPSILON
from fastopt.jit import Floats, Integers
from fastopt.losses.protocol import Loss, has_constant_curvature, largest_curvature, width
from fastopt.vectors import dot


class Hessian(abc.ABC):
    """Of the mean loss at fixed scores. Where no intercept is fitted, its entries are zero in and out."""

    product_cost: float  # in multiply-adds of a sparse pass

    @abc.abstractmethod
    def product(self, v: Floats) -> Floats: ...

    @abc.abstractmethod
    def diagonal(self) -> Floats: ...

    @abc.abstractmethod
    def intercept_row(self) -> Floats:
        """Each coefficient's entry against the intercept of its own score."""

    def gram_rows(self, budget: float) -> int:
        """How many rows `gram` should take to cost about this much, but no fewer than it needs."""
        return 0

    def gram_cost(self, n_rows: int) -> float:
        """Infinite if there is no `gram`."""
        return math.inf

    def gram(self, n_rows: int, rng: np.random.Generator) -> Floats:
        """The whole matrix, intercepts included, or an estimate of it from about so many rows."""
        raise NotImplementedError


class Backend(abc.ABC):
    place: ClassVar[str]  # which a solver must list among its `places`
    max_narrowed: ClassVar[float] = 0  # the most unknowns for which `only` gives a back end with a Gram matrix

    def __init__(
        self, shape: tuple[int, int], n_entries: int, largest_norm: float, loss: Loss, fit_intercept: bool
    ) -> None:
        self.n_rows, self.n_features = shape
        self.n_entries, self.largest_norm = n_entries, largest_norm  # no entry is larger than the latter
        self.loss, self.fit_intercept, self.width = loss, fit_intercept, width(loss)
        self.n_coefficients = self.n_features * self.width

    @abc.abstractmethod
    def with_loss(self, loss: Loss, shift: Floats) -> "Backend":
        """Another loss on the same rows, with a further offset."""

    @abc.abstractmethod
    def spreads(self) -> Floats:
        """Each column's root mean square, about its mean if there is an intercept. Always a NumPy array."""

    @abc.abstractmethod
    def with_best_intercept(self, x: Floats) -> Floats:
        """Give a point whose intercept is zero the one that suits its coefficients."""

    @abc.abstractmethod
    def product(self, x: Floats) -> Floats:
        """Xw + b."""

    @abc.abstractmethod
    def scores(self, x: Floats) -> Floats:
        """Xw + b + offset."""

    @abc.abstractmethod
    def weighted(self, per_score: Floats) -> Floats:
        """Times each row's weight. The weights sum to one."""

    @abc.abstractmethod
    def column_sums(self, per_score: Floats, mapping: Mapping | None = None) -> Floats:
        """The transpose of `product`, with the intercepts' entries zero if none is fitted."""

    @abc.abstractmethod
    def value(self, z: Floats) -> float:
        """The mean loss."""

    @abc.abstractmethod
    def derivatives(self, z: Floats) -> Floats:
        """Zero in rows of weight 0."""

    @abc.abstractmethod
    def hessian(self, z: Floats) -> Hessian: ...

    @abc.abstractmethod
    def gram_product(self, v: Floats) -> Floats:
        """Σ weightᵢ·xᵢxᵢᵀ, with the intercept's column, times one number for each column. Both are NumPy arrays."""

    @abc.abstractmethod
    def gap_sums(self, z: Floats, u: Floats) -> tuple[float, float, float]:
        """The mean loss, the mean of loss(z) + conjugate(u) − u·z, and the mean size of those three terms."""

    @abc.abstractmethod
    def blur(self, z: Floats, nudge: float) -> float:
        """About how much the mean loss rises if every score moves by `nudge`, up or down at random."""

    @abc.abstractmethod
    def class_flows(self, u: Floats) -> Floats:
        """For each class, the weighted sum of its rows' dual values, as a square NumPy array."""

    @abc.abstractmethod
    def times_by_class(self, u: Floats, factors: Floats) -> Floats:
        """Each row's dual values times the factor of its class."""

    @property
    def host(self) -> "Backend":
        """The same problem where points are NumPy arrays, for setting up and for rare checks."""
        return self

    def from_host(self, array: Any) -> Floats:
        """The back end's vector for one of the host's."""
        return array

    def to_host(self, vector: Floats) -> Floats:
        return vector

    def only(self, features: Integers) -> "Backend":
        """The same rows with a copy of just these columns, in rising order. It takes this one's scores."""
        raise NotImplementedError

    def note_scores(self, z: Floats, x: Floats) -> None:  # noqa: B027
        """Say that z, however it was reached, is the scores at x. A back end that may lose it can then forget how."""

    def zeros(self) -> Floats:
        return np.zeros(self.n_coefficients + self.width)

    def gradient(self, u: Floats) -> Floats:
        """The mean loss's gradient in x, where u is its derivative in each score."""
        return self.column_sums(self.weighted(u))

    def sweep(self, x: Floats) -> tuple[Floats, Floats, Floats]:
        """The scores, their derivatives and the gradient at x."""
        u = self.derivatives(z := self.scores(x))
        return z, u, self.gradient(u)

    def own_curvatures(self, curvatures: Floats) -> Floats:
        """The weighted diagonal of each row's Hessian, from what `row_curvature` stored."""
        return self.weighted(curvatures if self.width == 1 else curvatures * (1 - curvatures))

    def mean_square(self, per_score: Floats) -> float:
        return dot(self.weighted(per_score), per_score) / self.width

    def typical_curvature(self, z: Floats, is_null: bool = False) -> float:
        """That of the parabola with the same mean loss and mean squared derivative, which even a kinked loss has.

        Near an exact fit, or far up an exponential, that says little of the problem, so the null model's caps it.
        """
        if has_constant_curvature(self.loss):
            return largest_curvature(self.loss)
        return min(self._curvature_at(z), math.inf if is_null else self._curvature_cap)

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
        if self.width > 1:
            # A class's rows shrink together, which keeps each on its simplex. Mass must flow in a circle among classes.
            return self.times_by_class(u, _circulation(self.class_flows(u)))
        positive, negative = self.signed_masses(u)
        if positive > negative:
            return np.minimum(u, float(negative / positive) * u)
        return np.maximum(u, float(positive / negative if negative else 0.0) * u)

    def signed_masses(self, u: Floats) -> Floats:
        """The weighted sums of the positive values, and of the sizes of the negative ones, in NumPy."""
        return np.array([self.mean(np.maximum(u, 0)), -self.mean(np.minimum(u, 0))])

    def mean(self, per_row: Floats) -> float:
        return float(self.weighted(per_row).sum())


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
