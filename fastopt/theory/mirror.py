"""The guarantees of mirror descent, online learning and mirror-prox, and the steps for which they hold.

The map is σ-strongly convex, B bounds the gradients in the dual norm, and R² bounds the divergence D(x*, x₀).
"""

import math
from typing import Any

import numpy as np


def mirror_descent_step(R: float, B: float, t: int, sigma: float = 1.0) -> float:
    """The fixed step that minimises `mirror_descent_error` and `online_mirror_descent_regret`."""
    return R / B * math.sqrt(2 * sigma / t)


def mirror_descent_error(R: float, B: float, t: Any, sigma: float = 1.0, step: float | None = None) -> Any:
    """f(x̄) − f* after t steps, in expectation if they are stochastic. The step defaults to the best."""
    return online_to_batch_error(online_mirror_descent_regret(R, B, t, sigma, step), t)


def exponentiated_gradient_error(n: int, B: float, t: Any) -> Any:
    """`mirror_descent_error` for the entropy map from the uniform start, with B bounding each gradient entry."""
    return mirror_descent_error(math.sqrt(math.log(n)), B, t)


def bregman_proximal_gradient_error(L: float, R: float, t: Any, sigma: float = 1.0) -> Any:
    """F − F* after t steps of σ/L, where the loss is L-smooth in the map's norm."""
    return L * R**2 / (sigma * t)


def mirror_prox_step(largest_payoff: float) -> float:
    return 1 / (2 * largest_payoff)


def mirror_prox_gap(largest_payoff: float, n_rows: int, n_columns: int, t: Any) -> Any:
    """The duality gap of a matrix game after t iterations, with no payoff larger in magnitude than this."""
    return 2 * largest_payoff * math.log(n_rows * n_columns) / t


def online_mirror_descent_regret(R: float, B: float, t: Any, sigma: float = 1.0, step: float | None = None) -> Any:
    """Regret over t rounds. The step defaults to the best."""
    return B * R * np.sqrt(2 * t / sigma) if step is None else R**2 / step + step * B**2 * t / (2 * sigma)


def hedge_regret(n: int, B: float, t: Any) -> Any:
    """Regret of Hedge over n experts, tuned to t rounds of losses in [−B, B]."""
    return online_mirror_descent_regret(math.sqrt(math.log(n)), B, t)


def adahedge_regret(n: int, B: float, t: Any) -> Any:
    """The same for the self-tuning rate, which is told neither B nor t."""
    return 2 * B * (np.sqrt(t * math.log(n)) + 4 / 3 * math.log(n) + 2)


def strongly_convex_regret(m: float, B: float, t: Any) -> Any:
    """Regret of online gradient descent with the step 1/(mt), on m-strongly convex losses."""
    return B**2 * (1 + np.log(t)) / (2 * m)


def online_to_batch_error(regret: float, t: Any) -> Any:
    """The expected excess risk of the average of t points, played on independent samples."""
    return regret / t
