"""solver="mirror", on data and on the user's functions."""

import math

import numba
import numpy as np
import pytest
import scipy.sparse as sp
from reference import random_case
from scipy.special import rel_entr, softmax

import fastopt as fo
from fastopt import theory

quiet = pytest.mark.filterwarnings("ignore::fastopt.ConvergenceWarning")


@pytest.mark.parametrize("total", [1, 3])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson"])
def test_exact_steps_certify_a_smooth_loss_on_the_simplex(loss, intercept, total):
    case = random_case(loss, (120, 30), weighted=True, intercept=intercept, within=fo.Simplex(total))
    case.check_solved(result := case.solve("mirror"))
    assert (result.solver, result.status) == ("mirror", "gap")
    case.check_solved(case.solve("mirror", warm_start=(np.eye(30)[np.argmin(result.coef)] * total, 0.0)))


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize("batch_size", [None, 1, 16])
def test_a_kink_and_sampled_steps_need_no_tuning(batch_size, unit):
    case = random_case("quantile", (400, 30), within=fo.Simplex())
    result = case.but(X=case.X * unit, y=case.y * unit).solve(fo.Mirror(batch_size=batch_size), tol=2e-2)
    assert result.status == "gap"
    assert 0 <= result.objective / unit - case.optimum <= result.gap / unit


@pytest.mark.parametrize("penalty", [{"l1": 0.02}, {"within": fo.L2Ball(0.3)}, {"within": fo.Simplex()}], ids=str)
def test_the_euclidean_map_takes_any_penalty(penalty):
    case = random_case("logistic", **penalty)
    case.check_solved(result := case.solve(fo.Mirror(fo.Euclidean())))
    assert result.solver == "mirror"


@quiet
def test_euclidean_mirror_descent_is_projected_subgradient_step_for_step():
    case, x = random_case("hinge", intercept=False, within=fo.L2Ball(0.5)), np.zeros(8)
    as_custom = fo.CustomMap(lambda x: x @ x / 2, lambda x: x, lambda v: v / max(1, 2 * np.linalg.norm(v)))
    solvers = (
        fo.Subgradient(fo.Decay(1), "last"),
        *(fo.Mirror(m, fo.Decay(1), "last") for m in (fo.Euclidean(), as_custom)),
    )
    for k in range(1, 12):
        x = x + k**-0.5 * case.dense.T @ (case.y * (case.y * (case.dense @ x) < 1)) / 120
        x /= max(1, 2 * np.linalg.norm(x))
        for solver in solvers:
            np.testing.assert_allclose(case.solve(solver, tol=0, max_epochs=k).coef, x, rtol=0, atol=1e-14)


@quiet
def test_sampled_entropy_steps_are_the_exponentiated_gradient():
    """The rows are all alike, so their order does not matter."""
    row, logs, points = np.array([1.0, 0, -2, 0.5]), np.zeros(4), []
    for _ in range(9):
        points.append(softmax(logs))
        logs -= 0.3 * (row @ points[-1] - 0.8) * row
    problem = fo.Problem(sp.csr_array(np.tile(row, (6, 1))), np.full(6, 0.8), penalty=fo.Simplex(), fit_intercept=False)
    result = fo.solve(problem, fo.Mirror(step=0.3, average="uniform", batch_size=2), max_epochs=3)
    np.testing.assert_allclose(result.coef, np.mean(points, axis=0), rtol=0, atol=1e-14)


SIZE = 200
COSTS = np.r_[-0.5, np.full(SIZE - 1, 0.5)]


@numba.njit
def cost(x):
    return np.sum(COSTS * x)


@numba.njit
def costs(x):
    return COSTS


@numba.njit
def noisy_costs(x, rng):
    return COSTS + rng.uniform(-0.5, 0.5, SIZE)


@quiet
@pytest.mark.parametrize("noisy", [False, True])
def test_the_entropy_maps_bound(noisy):
    start, t, B = np.full(SIZE, 1 / SIZE), 400, 1.0
    target = fo.Objective(cost, costs, start, fo.Simplex(), smooth=False)
    if noisy:
        target = fo.StochasticObjective(noisy_costs, start, fo.Simplex(), function=cost, epoch_length=1)
    step, bound = (
        theory.mirror_descent_step(math.sqrt(math.log(SIZE)), B, t),
        theory.exponentiated_gradient_error(SIZE, B, t),
    )

    def error(step):
        solver = fo.Mirror(step=step, average="uniform")
        return np.mean([fo.solve(target, solver, max_epochs=t, seed=seed).objective + 0.5 for seed in range(5)])

    assert max(error(step), error(None)) <= bound < error(step / 4)


@quiet
def test_bregman_proximal_gradient_bound():
    case = random_case(shape=(60, 40), intercept=False, within=fo.Simplex())
    L, R = np.abs(case.dense.T @ case.dense / 60).max(), math.sqrt(rel_entr(case.solution[0], 1 / 40).sum())

    def holds(step):
        results = {t: case.solve(fo.Mirror(step=step, average="last"), tol=0, max_epochs=t) for t in (1, 10, 100)}
        return all(
            r.objective - case.optimum <= theory.bregman_proximal_gradient_error(L, R, t) for t, r in results.items()
        )

    assert holds(1 / L)
    assert not holds(0.05 / L)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_function_and_a_map_of_the_users_own(compiled):
    """The likelihood of a mixture, and the entropy map written out."""
    wrap = numba.njit if compiled else lambda function: function
    P = np.random.default_rng(0).gamma(1, size=(80, 6))
    target = fo.Objective(
        wrap(lambda x: 1 - np.mean(np.log(P @ x))), wrap(lambda x: -(P.T @ (1 / (P @ x))) / 80), np.full(6, 1 / 6),
        fo.Simplex(), convex=True,
    )  # fmt: skip
    inverse = wrap(lambda v: np.exp(v - v.max()) / np.exp(v - v.max()).sum())
    own = fo.CustomMap(lambda x: x @ np.log(x), wrap(lambda x: np.log(x)), inverse, span=math.log(6), support=np.max)
    x = target.x0
    for _ in range(20_000):  # expectation-maximisation
        x = x * np.mean(P / (P @ x)[:, None], axis=0)
    for solver, tol in ("mirror", 1e-6), (fo.Mirror(own), 1e-6), (fo.Mirror(own, average="linear"), 1e-3):
        result = fo.solve(target, solver, tol=tol)
        assert result.status == "gap"
        assert -1e-12 <= result.objective - 1 + np.mean(np.log(P @ x)) <= result.gap


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: fo.Mirror("entropy"), "map must be a fastopt.MirrorMap"),
        (lambda: fo.Mirror(fo.Euclidean(fo.L2Ball(1))), "belongs to the problem"),
        (lambda: fo.Mirror(sampling="uniform"), "needs a batch_size"),
        (lambda: fo.Mirror(batch_size=0), "batch_size must be at least 1"),
        (lambda: random_case().solve(fo.Mirror(fo.Entropy())), "needs a Simplex"),
        (lambda: random_case(l1=1).solve(fo.Mirror(fo.CustomMap(sum, abs, abs))), "for a custom map"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()
