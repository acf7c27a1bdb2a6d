"""The ends of a grid of strengths: the largest that leaves anything to fit, and whether one is still too large."""

import dataclasses
import math

import numpy as np

from fastopt.backends.cpu import CpuBackend
from fastopt.certificate import Certificate, Iterate, certify, gap_of, l1_reach, penalty_of
from fastopt.checks import MAX_MAGNITUDE
from fastopt.data.rows import Squares
from fastopt.driver import Driver
from fastopt.jit import Floats
from fastopt.losses.protocol import is_smooth
from fastopt.options import Options
from fastopt.penalties import CustomPenalty
from fastopt.penalties.protocol import feasible
from fastopt.problem import Problem
from fastopt.threads import Threads

# A strength below any gradient that matters, so that every coefficient pulls against it.
_FAINT = 2.0**-500
_TIGHT = 1e-12
_MAX_ROUNDS = 40


def at_strength(problem: Problem, strength: float) -> Problem:
    assert problem.penalty is not None
    return problem.with_penalty(problem.penalty.at_strength(float(strength)))


def _least_holding_multiple(problem: Problem, backend: CpuBackend, null: Certificate) -> float:
    """For a user's penalty, both rules below in one: the least at which the null model's gap is 1% of its loss."""
    size, allowed, low, high = backend.n_coefficients, backend.value(null.scores) / 100, -20.0, 20.0
    while high - low > 1e-4:
        middle = (low + high) / 2
        holds = gap_of(at_strength(problem, 10**middle).regulariser, null.x[:size], null.gradient[:size]) <= allowed
        low, high = (low, middle) if holds else (middle, high)
    return 10**high if -20 < low < high < 20 else 1.0


def largest_strength(problem: Problem, backend: CpuBackend, options: Options) -> tuple[float, Iterate]:
    """The least L1 strength that holds every penalised coefficient at zero, and the solution there.

    No L2 strength does that, so for a plain L2 penalty it is one at which they gain at most 1% of the objective.
    """
    tight, size = dataclasses.replace(options, tol=_TIGHT, callback=None), backend.n_coefficients

    def solve(strength: float, start: Iterate) -> Certificate:
        driver = Driver(at_strength(problem, strength), backend, tight)
        driver.solve("cd" if backend.place == options.device == "cpu" else "auto", start, narrow=False)
        return driver.reached

    null = certify(backend, problem.regulariser, Iterate(problem.null_point(backend)))
    if isinstance(problem.penalty, CustomPenalty):
        return _least_holding_multiple(problem, backend, null), null.at
    if problem.penalty is not None and not problem.penalty.l1:
        gain = gap_of(at_strength(problem, 1).regulariser, null.x[:size], null.gradient[:size])
        mean_loss = backend.value(null.scores)
        return 100 * gain / mean_loss if gain > 0 < mean_loss else 1.0, null.at

    # The intercept and any unpenalised features are fitted first, under a strength that holds the others still.
    faint = at_strength(problem, _FAINT).regulariser
    resting = penalty_of(faint, null.x[:size])  # above 0 only if the bounds exclude 0

    def moved(fit: Certificate) -> float:
        return (penalty_of(faint, fit.x[:size]) - resting) / _FAINT

    def pull(gradient: Floats) -> float:
        reach = l1_reach(faint, gradient[:size])
        return _FAINT / reach if reach < 1 else 0.0

    holding = 2 * pull(backend.gradient(backend.derivatives(null.scores))) or 1.0
    while moved(fit := solve(holding, null.at)) > 0 and holding < MAX_MAGNITUDE:
        holding *= 4
    null, top = fit, pull(fit.gradient)
    if not top:  # no coefficient would move at any strength
        return 1.0, null.at
    if is_smooth(backend.loss):
        return top, null.at

    # At a kink the gradient is one of many, and `top` is only a bound. The exact strength is the most that any fit
    # gains for each unit of its penalty, which Dinkelbach's iteration climbs to in a few steps.
    null_loss, strength, found = backend.value(null.scores), top / 2, None
    for _ in range(_MAX_ROUNDS):
        fit = solve(strength, null.at)
        gain = null_loss - backend.value(fit.scores)
        if moved(fit) > 0 and gain - strength * moved(fit) > 1000 * _TIGHT * null_loss:
            strength = found = gain / moved(fit)
        elif found:
            break
        else:
            strength /= 2
    return (found, null.at._replace(dual=fit.dual, gradient=None)) if found else (top, null.at)


@np.errstate(all="ignore")
def held_back(problem: Problem, coef: Floats, threads: Threads, *slopes: Floats, n_targets: int = 1) -> Floats:
    """The size of the gradient for each coefficient that the data would clearly move, and 0 for the others.

    This is a score test, so it does not depend on a column's units, as the penalty does. `slopes` are the loss's
    derivatives times the rows' weights. The first gives the noise, and all of them must agree.
    """
    matrix, w = problem.matrix, problem.point_at(coef, np.zeros(problem.score_shape), "coef")[: coef.size]
    gradients = np.array([matrix.transposed_times(one.ravel(), threads) for one in slopes])
    noise = matrix.transposed_times(np.square(slopes[0]).ravel(), threads, Squares())
    # Beyond the largest that chance gives, and worth about a ten-thousandth of the loss.
    least = max(2 * math.log(max(coef.size * n_targets, 1)) + 9, problem.n_rows / 10_000)
    direction = -np.sign(gradients[0])
    nudged = w + direction * (1e-6 * np.abs(w) + _FAINT)
    pulls = (-direction * gradients).min(axis=0)
    return np.where((pulls > np.sqrt(least * noise)) & (feasible(problem.regulariser, nudged) == nudged), pulls, 0.0)
