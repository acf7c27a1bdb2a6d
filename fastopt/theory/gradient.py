"""The guarantees of gradient, stochastic gradient and variance-reduced methods, and the steps that they assume."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastopt.checks import checked_number
from fastopt.schedules import Decay, FixedHorizon, StronglyConvex


def gd_step(L: float) -> float:
    """The step of the five bounds below. Any step under twice this never raises f."""
    return 1 / L


def gd_gradient_bound(L: float, excess: float, t: ArrayLike) -> Any:
    """On the smallest ‖∇f‖² in t steps. f need not be convex."""
    return np.divide(2 * L * excess, t)


def gd_star_convex_bound(L: float, R: float, gamma: float, t: ArrayLike) -> Any:
    """On f − f*, if ⟨∇f(x), x − x*⟩ ≥ gamma·(f(x) − f*), and the starting level set lies within R of x*."""
    return 2 * L * R**2 / (np.multiply(gamma**2, t) + 4)


def gd_linear_bound(L: float, m: float, excess: float, t: ArrayLike) -> Any:
    """On f − f*, if ‖∇f‖² ≥ 2m(f − f*), as it is under strong convexity (Polyak and Łojasiewicz)."""
    return excess * np.power(1 - m / L, t)


def proximal_gradient_bound(L: float, distance: float, t: ArrayLike) -> Any:
    """On F − F*."""
    return np.divide(L * distance**2 / 2, t)


def fista_bound(L: float, distance: float, t: ArrayLike) -> Any:
    """On F − F*, with no restarts."""
    return 2 * L * distance**2 / np.add(t, 1.0) ** 2


def mini_batch_second_moment(variance: float, batch_size: ArrayLike, gradient_norm: float) -> Any:
    """E‖g‖², where one draw has this variance."""
    return np.divide(variance, batch_size) + gradient_norm**2


def fixed_horizon_step(distance: float, G: float) -> FixedHorizon:
    """The one that minimises the bound below."""
    return FixedHorizon(distance / G)


def fixed_horizon_bound(distance: float, G: float, scale: float, t: ArrayLike) -> Any:
    """On E f − f* at the uniform average, with the step scale/√t and ‖g‖ ≤ G."""
    return (distance**2 / scale + scale * G**2) / (2 * np.sqrt(t))


def high_probability_bound(distance: float, G: float, scale: float, t: ArrayLike, D: float, delta: float) -> Any:
    """The same on f − f* itself, with probability 1 − delta, if the points stay within D of x*."""
    return fixed_horizon_bound(distance, G, scale, t) + 2 * G * D * np.sqrt(np.divide(-2 * math.log(delta), t))


def any_horizon_step(distance: float, B: float) -> Decay:
    return Decay(distance / B)


def any_horizon_bound(distance: float, B: float, steps: ArrayLike) -> Any:
    """On E f − f* at the step-weighted average, after each of these steps."""
    return (distance**2 + B**2 * np.cumsum(np.square(steps))) / (2 * np.cumsum(steps))


def strongly_convex_step(m: float) -> StronglyConvex:
    return StronglyConvex(m)


def strongly_convex_bound(B: float, m: float, t: ArrayLike) -> Any:
    """On E f − f* at the linear average."""
    return 2 * B**2 / (m * np.add(t, 1))


def noise_ball_step(L: float, m: float, M: float) -> float:
    """The largest constant step for the bound below."""
    return 2 / ((m + L) * M)


def noise_ball_bound(step: float, m: float, G: float, distance: float, t: ArrayLike) -> Any:
    """On E‖x − x*‖² at the last point, if E‖g‖² ≤ G² + M‖∇f‖²."""
    return distance**2 * np.power(1 - step * m, t) + step * G**2 / m


def svrg_rate(L_max: float, m: float, step: float, inner_steps: int) -> float:
    """The factor on E f − f* in an epoch, with a random or mean snapshot. It is infinite for too long a step."""
    room = 1 - 2 * L_max * step
    return (1 / (m * step * inner_steps) + 2 * L_max * step) / room if room > 0 else math.inf


def svrg_settings(L_max: float, m: float) -> tuple[float, int]:
    """A step and a number of inner steps whose rate is at most 1/2."""
    return 1 / (10 * L_max), math.ceil(50 * L_max / checked_number(m, "m", strict=True))


def svrg_second_moment(L_max: float, excess: float, snapshot_excess: float) -> float:
    """A bound on E‖g‖², from f − f* at the point and at the snapshot."""
    return 4 * L_max * (excess + snapshot_excess)


def saga_step(L_max: float) -> float:
    return 1 / (3 * L_max)


def saga_rate(L_max: float, m: float, n: int) -> float:
    """The factor, each step, on a bound on E‖x − x*‖²."""
    return 1 - min(1 / (4 * n), m / (3 * L_max))


def sag_step(L_max: float) -> float:
    return 1 / (16 * L_max)


def sag_rate(L_max: float, m: float, n: int) -> float:
    """The factor, each step, on a bound on E f − f*."""
    return 1 - min(1 / (8 * n), m / (16 * L_max))
