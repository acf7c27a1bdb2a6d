"""A whole elastic-net path on a Gram matrix in compiled calls, where a solve for each point would be all overhead."""

import math

import numpy as np

from fastopt.elementary import EPSILON, clip, soft_threshold
from fastopt.gram.condensed import Condensed
from fastopt.jit import Floats, formula, frozen, inline, kernel
from fastopt.threads import CALL_WORK

# A point that needs more is ill-conditioned, and the solvers do better.
_MAX_SWEEPS = 200


def gram_path(small: Condensed, terms: Floats, lower: float, tol: float, max_epochs: int | None) -> Floats:
    """Certified coefficients at as many of the first rows (l1, l2) as plain coordinate descent can manage.

    Their lower bound is 0 or minus infinity.
    """
    most = _MAX_SWEEPS if max_epochs is None else min(max_epochs, _MAX_SWEEPS)
    gram, terms, coef = frozen(np.ascontiguousarray(small.gram)), frozen(terms), np.zeros((len(terms), small.width))
    w, pulls, length = np.zeros(small.width), small.gram[-1].copy(), max(1, CALL_WORK // gram.size // 10)
    for start in range(0, len(terms), length):
        part = slice(start, start + length)
        if (done := _walk(gram, terms[part], lower, tol, most, w, pulls, coef[part])) < len(terms[part]):
            return coef[: start + done]
    return coef


@kernel
def _walk(
    gram: Floats, terms: Floats, lower: float, tol: float, most: int, w: Floats, pulls: Floats, out: Floats
) -> int:
    """The target is the last column of the Gram matrix, and `pulls` is each column's moment with the residual."""
    for point in range(len(terms)):
        l1, l2 = terms[point, 0], terms[point, 1]
        for sweeps in range(most + 1):
            if _is_certified(gram, w, pulls, l1, l2, lower, tol):
                break
            if sweeps == most:
                return point
            for j in range(w.size):
                new = _best(w[j], pulls[j], gram[j, j], l1, l2, lower)
                if new != w[j]:
                    change, w[j] = new - w[j], new
                    for k in range(pulls.size):
                        pulls[k] -= change * gram[j, k]
        for j in range(w.size):
            out[point, j] = w[j]
    return len(terms)


@formula
def _best(w: float, pull: float, bend: float, l1: float, l2: float, lower: float) -> float:
    return clip(soft_threshold(pull + bend * w, l1) / (bend + l2), lower, math.inf) if bend > 0 else 0.0


@inline
def _is_certified(gram: Floats, w: Floats, pulls: Floats, l1: float, l2: float, lower: float, tol: float) -> bool:
    """By the lasso's duality gap, with the L2 part taken as further rows."""
    squares, size, steepest = pulls[w.size], 0.0, l1
    for j in range(w.size):
        pull = pulls[j] - l2 * w[j]
        squares, size = squares - w[j] * pull, size + abs(w[j])
        steepest = clip(pull if lower == 0 else abs(pull), steepest, math.inf)
    objective, scale = squares / 2 + l1 * size, l1 / steepest
    bound = scale * (pulls[w.size] - scale * squares / 2)
    return objective - bound + 16 * EPSILON * gram[w.size, w.size] <= tol * objective
