"""Starts for the points of a least-squares path on tall data, each with all that it takes to certify it."""

import math
from collections.abc import Iterator

import numpy as np

from fastopt.backends.cpu import CpuBackend
from fastopt.certificate import Iterate
from fastopt.gram.condensed import Condensed, is_tall, repays
from fastopt.gram.lasso import gram_path
from fastopt.jit import Floats
from fastopt.losses import Squared
from fastopt.options import Options
from fastopt.penalties.separable import Separable
from fastopt.problem import Problem

# About how many passes a point takes from the one before.
_PASSES_A_POINT = 5
# So many points share each pass over a dense matrix.
_AT_ONCE = 8


def gram_starts(problem: Problem, backend: CpuBackend, strengths: Floats, options: Options) -> Iterator[Iterate]:
    """For the first of these falling strengths, or for none if a Gram matrix would not help."""
    penalty, matrix = problem.regulariser, problem.matrix
    if not (
        isinstance(problem.loss, Squared)
        and isinstance(penalty, Separable)
        and backend.place == options.device == "cpu"
    ):
        return
    is_plain = (
        penalty.l1 > 0 and not penalty.table.size and penalty.lower in (0, -math.inf) and penalty.upper == math.inf
    )
    if not (is_plain and is_tall(matrix) and repays(matrix, problem.n_features, _PASSES_A_POINT * strengths.size)):
        return
    y, weights = problem.samples
    y = y if problem.offset is None else y - problem.offset
    small = Condensed.of(problem, y[:, None], backend.threads)
    if matrix.affine:
        factors = np.append(matrix.affine.factors, 1.0)
        small = small._replace(gram=small.gram * factors * factors[:, None])
    terms = np.outer(strengths, [1.0, penalty.l2 / penalty.l1])
    coef = gram_path(small, terms, penalty.lower, options.tol / 2, options.max_epochs)
    for first in range(0, len(coef), _AT_ONCE):
        some = coef[first : first + _AT_ONCE]
        fits = matrix.times(some.T.ravel(), backend.threads).reshape(-1, len(some)).T.copy()
        points = [
            np.append(w, backend.mean(y - fit) * problem.fit_intercept) for w, fit in zip(some, fits, strict=True)
        ]
        fits += np.array(points)[:, -1:] + (0 if problem.offset is None else problem.offset)
        duals = np.array([backend.balanced(backend.derivatives(z)) for z in fits])
        slopes = matrix.transposed_times((duals * weights).T.ravel(), backend.threads).reshape(-1, len(some)).T
        for x, z, u, gradient in zip(points, fits, duals, slopes, strict=True):
            yield Iterate(x, z, u, np.append(gradient, backend.mean(u) * problem.fit_intercept))
