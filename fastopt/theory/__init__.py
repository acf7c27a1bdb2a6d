"""Each method's guarantee as a function of the problem's constants, and the step that it prescribes.

Throughout, t is a number of steps, or an array of them. `distance` is ‖x₀ − x*‖ and `excess` is f(x₀) − f*. f is
L-smooth and m-strongly convex wherever those appear, and B² bounds E‖g‖².
"""

from fastopt.theory.constants import Constants, constants
from fastopt.theory.gradient import (
    any_horizon_bound,
    any_horizon_step,
    fista_bound,
    fixed_horizon_bound,
    fixed_horizon_step,
    gd_gradient_bound,
    gd_linear_bound,
    gd_star_convex_bound,
    gd_step,
    high_probability_bound,
    mini_batch_second_moment,
    noise_ball_bound,
    noise_ball_step,
    proximal_gradient_bound,
    sag_rate,
    sag_step,
    saga_rate,
    saga_step,
    strongly_convex_bound,
    strongly_convex_step,
    svrg_rate,
    svrg_second_moment,
    svrg_settings,
)

__all__ = [
    "Constants",
    "any_horizon_bound",
    "any_horizon_step",
    "constants",
    "fista_bound",
    "fixed_horizon_bound",
    "fixed_horizon_step",
    "gd_gradient_bound",
    "gd_linear_bound",
    "gd_star_convex_bound",
    "gd_step",
    "high_probability_bound",
    "mini_batch_second_moment",
    "noise_ball_bound",
    "noise_ball_step",
    "proximal_gradient_bound",
    "sag_rate",
    "sag_step",
    "saga_rate",
    "saga_step",
    "strongly_convex_bound",
    "strongly_convex_step",
    "svrg_rate",
    "svrg_second_moment",
    "svrg_settings",
]
