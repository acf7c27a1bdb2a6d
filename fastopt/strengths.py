"""The largest strength at which a penalty leaves anything to fit."""

import dataclasses

from fastopt.backends.cpu import CpuBackend
from fastopt.certificate import Certificate, Iterate, certify, gap_of, l1_reach, penalty_of
from fastopt.driver import Driver
from fastopt.losses.protocol import is_smooth
from fastopt.options import Options
from fastopt.problem import Problem

# A strength below any gradient that matters, so that every coefficient pulls against it.
_FAINT = 2.0**-500
_TIGHT = 1e-12
_MAX_ROUNDS = 40


def at_strength(problem: Problem, strength: float) -> Problem:
    assert problem.penalty is not None
    return problem.with_penalty(problem.penalty.at_strength(float(strength)))


def largest_strength(problem: Problem, backend: CpuBackend, options: Options) -> tuple[float, Iterate]:
    """The least L1 strength that holds every penalised coefficient at zero, and the solution there.

    No L2 strength does that, so for a plain L2 penalty it is one at which they gain at most 1% of the objective.
    """
    tight, size = dataclasses.replace(options, tol=_TIGHT, callback=None), backend.n_coefficients

    def solve(strength: float, start: Iterate) -> Certificate:
        driver = Driver(at_strength(problem, strength), backend, tight)
        driver.solve("cd", start)
        return driver.latest

    null = certify(backend, problem.regulariser, Iterate(problem.null_point(backend)))
    if problem.penalty is not None and not problem.penalty.l1:
        gain = gap_of(at_strength(problem, 1).regulariser, null.x[:size], null.gradient[:size])
        mean_loss = backend.value(null.scores)
        return 100 * gain / mean_loss if gain > 0 < mean_loss else 1.0, null.at

    # The intercept and any unpenalised features are fitted first, under a strength that holds the others still.
    faint, holding = at_strength(problem, _FAINT).regulariser, 0.0
    while (top := _FAINT / l1_reach(faint, null.gradient[:size])) > holding:
        null = solve(holding := 2 * top, null.at)
    if top == _FAINT:  # no coefficient would move at any strength
        return 1.0, null.at
    if is_smooth(backend.loss):
        return top, null.at

    # At a kink the gradient is one of many, and `top` is only a bound. The exact strength is the most that any fit
    # gains for each unit of its L1 penalty, which Dinkelbach's iteration climbs to in a few steps.
    null_loss, strength, found = backend.value(null.scores), top / 2, None
    for _ in range(_MAX_ROUNDS):
        fit = solve(strength, null.at)
        if not fit.objective < null.objective * (1 - 1000 * _TIGHT):
            if found:
                break
            strength /= 2
            continue
        strength = found = _FAINT * (null_loss - backend.value(fit.scores)) / penalty_of(faint, fit.x[:size])
    return (found, null.at._replace(dual=fit.dual, gradient=None)) if found else (top, null.at)
