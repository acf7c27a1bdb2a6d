"""The constants of a problem that the guarantees are stated in."""

import math
from typing import NamedTuple

import numpy as np

from fastopt.backends.spectrum import gram_norm
from fastopt.checks import check_type
from fastopt.losses import loss_name
from fastopt.losses.protocol import has_constant_curvature, is_smooth, largest_curvature
from fastopt.penalties.protocol import ridge
from fastopt.problem import Problem
from fastopt.solvers.preconditioners import MAX_FACTORED
from fastopt.threads import Threads


class Constants(NamedTuple):
    """Of the loss plus the penalty's L2 part."""

    L: float  # the smoothness, within about 1%
    L_max: float  # the largest smoothness of one row's term, under uniform sampling
    m: float  # the strong convexity


def constants(problem: Problem) -> Constants:
    """L, L_max and m, in the coordinates that the solvers work in.

    m is exact for least squares with up to 4,096 columns, and otherwise a lower bound from the L2 strength. With an
    intercept, which is not penalised, that bound is 0 for every other loss.
    """
    check_type(problem, "problem", Problem)
    if not is_smooth(problem.loss) or (curvature := largest_curvature(problem.loss)) == math.inf:
        raise ValueError(f"the {loss_name(problem.loss)} loss has no bound on its curvature, and so no L")
    backend, l2 = problem.backend(Threads.of(None)), ridge(problem.regulariser)
    weights, m = backend.samples.weights, np.min(l2)
    steepest = np.count_nonzero(weights) * np.max(weights * (backend.matrix.row_norms + backend.fit_intercept))
    if has_constant_curvature(problem.loss) and (size := problem.n_features + problem.fit_intercept) <= MAX_FACTORED:
        gram = backend.least_squares().hessian(np.zeros(backend.n_rows)).gram(backend.n_rows, np.random.default_rng(0))
        hessian = curvature * gram + np.diag(np.append(np.broadcast_to(l2, problem.n_features), 0))
        m = max(np.linalg.eigvalsh(hessian[:size, :size])[0], 0)
    elif problem.fit_intercept:
        means = backend.gradient(np.ones(backend.n_rows * backend.width))
        m = has_constant_curvature(problem.loss) * m / (means @ means + m / curvature)
    return Constants(
        float(curvature * gram_norm(backend) + np.max(l2)), float(curvature * steepest + np.max(l2)), float(m)
    )
