"""Least squares by way of a Gram matrix, where X is far from square. What comes of it is certified on the data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastopt.data.matrix import Matrix
from fastopt.data.moments import dense_rows, second_moments
from fastopt.elementary import EPSILON
from fastopt.jit import Floats
from fastopt.problem import Problem
from fastopt.threads import Threads

_BLOCK_ENTRIES = 1 << 17
_SAMPLED_ROWS = 64
_TARGETS_AT_ONCE = 128
_CHEAP_WORK = 3e6


def is_tall(matrix: Matrix) -> bool:
    """Whether a sweep on its Gram matrix costs well under a pass."""
    return 4 * matrix.shape[1] ** 2 <= matrix.n_entries


def is_cheap(matrix: Matrix) -> bool:
    """Whether its Gram matrix costs less than the interpreter would add to a solver's sweeps."""
    return matrix.shape[1] ** 2 * (matrix.shape[0] + 200) <= _CHEAP_WORK


def repays(matrix: Matrix, side: int, n_passes: float) -> bool:
    """Whether a Gram matrix with this side is no larger than X, and costs less than so many passes."""
    # BLAS does about 20 multiply-adds in the time that a pass takes over one entry, and only half of these are needed.
    work = matrix.shape[0] * matrix.shape[1] * side
    return side**2 <= matrix.n_entries and work <= 40 * n_passes * matrix.n_entries


def groups_of_targets(problem: Problem, n_targets: int) -> list[slice]:
    """Those to condense together. The targets' moments with each other would otherwise grow as their square."""
    length = max(problem.n_features, _TARGETS_AT_ONCE)
    return [slice(start, start + length) for start in range(0, n_targets, length)]


def joined(models: Sequence[tuple[Floats, Floats]]) -> tuple[Floats, Floats]:
    """The coefficients and intercepts of all the groups."""
    if len(models) == 1:
        return models[0]
    coef, intercepts = map(np.hstack, zip(*models, strict=True))
    return coef, intercepts


class Condensed(NamedTuple):
    """The weighted second moments of the columns of X and then Y, about their means if an intercept is fitted."""

    gram: Floats
    means: Floats
    width: int  # of X

    @classmethod
    def of(cls, problem: Problem, Y: Floats, threads: Threads) -> "Condensed":
        """Of the problem's rows and weights, for these targets."""
        matrix, weights, width = problem.matrix, problem.samples.weights, problem.n_features
        # Rows are taken from a point near their mean, against cancellation. That leaves a constant column exactly 0.
        counted, stored = weights.nonzero()[0], Matrix.over(matrix.source) if matrix.affine else matrix
        picks, Y = counted[:: -(-counted.size // _SAMPLED_ROWS)].copy(), np.asarray(Y, np.float64)
        pivot = _mean(dense_rows(stored, picks, Y), weights[picks]) * problem.fit_intercept
        more = np.empty((len(Y), Y.shape[1] + 1))
        more[:, :-1], more[:, -1] = Y - pivot[width:], problem.fit_intercept
        moments = second_moments(stored, weights, pivot[:width], more, threads)
        shift = moments[-1, :-1]
        return cls(moments[:-1, :-1] - shift * shift[:, None], pivot + shift, width)

    def of_target(self, k: int) -> "Condensed":
        if len(self.gram) == self.width + 1:
            return self
        kept = np.append(np.arange(self.width), self.width + k)
        return Condensed(self.gram[np.ix_(kept, kept)], self.means[kept], self.width)

    def rows(self) -> tuple[Floats, Floats]:
        """A small X and Y on which, with no intercept, any coefficients have the same mean squared error."""
        scales = np.sqrt(np.diag(self.gram).clip(min=0))
        inverses = np.divide(1, scales, out=np.zeros_like(scales), where=scales > 0)
        correlations, lift = self.gram * inverses * inverses[:, None], EPSILON * scales.size
        while True:  # rounding leaves collinear columns a little short of positive definite
            np.fill_diagonal(correlations, 1 + lift)
            try:
                root = np.linalg.cholesky(correlations).T * (scales * np.sqrt(scales.size))
                return root[:, : self.width], root[:, self.width :]
            except np.linalg.LinAlgError:
                lift *= 100

    def intercepts(self, coef: Any) -> Floats:
        """For coefficients with a row for each target, or for each point of one target's path."""
        return self.means[self.width :] - coef @ self.means[: self.width]


def ridge_solution(problem: Problem, Y: Floats, strengths: Floats, threads: Threads) -> tuple[Floats, Floats]:
    """Coefficients and intercepts under an L2 strength for each target, from the smaller of the Gram matrices."""
    if problem.n_features <= problem.n_rows:
        groups = groups_of_targets(problem, strengths.size)
        return joined([_tall_ridge(Condensed.of(problem, Y[:, some], threads), strengths[some]) for some in groups])
    X, weights = problem.matrix.source, problem.samples.weights
    roots, length = np.sqrt(weights)[:, None], max(_BLOCK_ENTRIES // problem.n_rows, problem.n_rows)
    gram, means = np.zeros((problem.n_rows, problem.n_rows)), np.zeros(problem.n_features)
    parts = [slice(start, start + length) for start in range(0, problem.n_features, length)]
    for part in parts:
        means[part] = weights @ X[:, part] * problem.fit_intercept
        block = X[:, part] - means[part]
        gram += block @ block.T
    levels = _mean(Y, weights) * problem.fit_intercept
    duals = roots * _solve_shifted(gram * roots * roots.T, roots * (Y - levels), strengths)
    coef = np.vstack([(X[:, part] - means[part]).T @ duals for part in parts])
    return coef, levels - means @ coef


def _tall_ridge(small: Condensed, strengths: Floats) -> tuple[Floats, Floats]:
    lines = small.gram[: small.width]
    coef = _solve_shifted(lines[:, : small.width], lines[:, small.width :], strengths)
    return coef, small.intercepts(coef.T)


def _solve_shifted(gram: Floats, sides: Floats, shifts: Floats) -> Floats:
    """(gram + shift)⁻¹·side for each column. The least shift is one that rounding would not lose."""
    solutions, diagonal = np.empty_like(sides), gram.diagonal().copy()
    for shift in set(shifts.tolist()):
        np.fill_diagonal(gram, diagonal * (1 + EPSILON * diagonal.size) + shift)
        solutions[:, shifts == shift] = np.linalg.solve(gram, sides[:, shifts == shift])
    return solutions


def _mean(rows: Floats, weights: Floats) -> Floats:
    first = rows[weights.argmax()].astype(np.float64)
    return first + weights @ (rows - first) / weights.sum()
