"""The guarantees of the gradient and stochastic gradient methods. Each is met, and is broken by a fault."""

import math
import runpy
import sys
from pathlib import Path

import matplotlib
import numba
import numpy as np
import pytest
from reference import random_case

import fastopt as fo
from fastopt import theory

pytestmark = pytest.mark.filterwarnings("ignore::fastopt.ConvergenceWarning")


def trail(problem, solver, n_epochs, **options):
    """The results after 1, 2, ... epochs. A run that ends early stays where it ended."""
    seen = []
    last = fo.solve(problem, solver, tol=0, max_epochs=n_epochs, callback=seen.append, **options)
    return seen + [last] * (n_epochs - len(seen))


def objectives(*args, **options):
    return np.array([result.objective for result in trail(*args, **options)])


def wavy(x):
    return x**2 + 3 * np.sin(x) ** 2


def wavy_slope(x):
    return 2 * x + 3 * np.sin(2 * x)


WAVY, T = fo.Objective(wavy, wavy_slope, 7.0), np.arange(1, 301)


def test_gradient_descent_never_rises_below_twice_its_step():
    def rises(step):
        return np.diff(np.r_[wavy(7.0), objectives(WAVY, fo.GD(step), 300)]).max() > 0

    assert not any(rises(share * theory.gd_step(8)) for share in (0.1, 1, 1.99))
    assert rises(2.5 * theory.gd_step(8))


def test_the_gradient_of_a_non_convex_function_vanishes():
    def holds(step):
        points = np.array([7.0, *(result.x[0] for result in trail(WAVY, fo.GD(step), 299))])
        return np.all(np.minimum.accumulate(wavy_slope(points) ** 2) <= theory.gd_gradient_bound(8, wavy(7.0), T))

    assert holds(theory.gd_step(8))
    assert not holds(1e-4)


def test_the_non_convex_example_converges_linearly():
    grid = np.linspace(0.01, 10, 10_000)
    assert np.all(wavy_slope(grid) ** 2 >= 2 / 32 * wavy(grid))
    bound = theory.gd_linear_bound(8, 1 / 32, wavy(7.0), T)
    assert np.all(objectives(WAVY, fo.GD(theory.gd_step(8)), 300) <= bound)
    assert not np.all(objectives(WAVY, fo.GD(2e-4), 300) <= bound)


def test_the_non_convex_example_is_star_convex_enough():
    grid = np.linspace(0.01, 7, 10_000)
    bound = theory.gd_star_convex_bound(8, 7, np.min(grid * wavy_slope(grid) / wavy(grid)), T)
    assert np.all(objectives(WAVY, fo.GD(theory.gd_step(8)), 300) <= bound)
    assert not np.all(objectives(WAVY, fo.GD(2e-4), 300) <= bound)


def test_proximal_gradient_and_fista_on_the_hardest_quadratic():
    """A chain of differences passes news of the target along one column a step."""
    size = 400
    X, y = np.eye(size + 1, size) - np.eye(size + 1, size, -1), np.eye(size + 1)[0]
    case = random_case(intercept=False, l1=1e-9).but(X=X, y=y)
    problem, distance = case.problem(), np.linalg.norm(case.solution[0])
    L = theory.constants(problem).L

    def excess(solver):
        return objectives(problem, solver, 300) - case.optimum

    assert np.all(excess("gd") <= theory.proximal_gradient_bound(L, distance, T))
    assert np.all(excess(fo.FISTA(restart=False)) <= theory.fista_bound(L, distance, T))
    assert np.all(excess(fo.FISTA("backtracking", restart=False)) <= theory.fista_bound(2 * L, distance, T))
    assert not np.all(excess("gd") <= theory.fista_bound(L, distance, T))


def test_proximal_gradient_on_a_lasso():
    case = random_case(l1=0.05, intercept=False)
    L = theory.constants(case.problem()).L
    bound = case.optimum + theory.proximal_gradient_bound(L, np.linalg.norm(case.solution[0]), T)
    assert np.all(objectives(case.problem(), "gd", 300) <= bound)
    assert not np.all(objectives(case.problem(), fo.GD(0.01 / L), 300) <= bound)


@pytest.mark.parametrize("accelerated", [False, True])
def test_a_fixed_step_is_the_textbook_method(accelerated):
    case = random_case(l1=0.05, l2=0.1, intercept=False)
    x = y = np.zeros(8)
    age = 1.0
    for result in trail(case.problem(), fo.FISTA(0.3, restart=False) if accelerated else fo.GD(0.3), 15):
        v = y - 0.3 * case.dense.T @ (case.dense @ y - case.y) / 120
        was, x = x, np.sign(v) * np.maximum(np.abs(v) - 0.3 * 0.05, 0) / 1.03
        earlier, age = age, (1 + math.sqrt(1 + 4 * age**2)) / 2
        y = x + accelerated * (earlier - 1) / age * (x - was)
        np.testing.assert_allclose(result.coef, x, rtol=0, atol=1e-13)


def test_restarts_save_iterations():
    case = random_case(l2=1e-4)
    case = case.but(X=case.dense * np.logspace(-1.5, 0, 8))
    with_them, without = (case.solve(fo.FISTA(restart=on), tol=1e-12, check_every=1) for on in (True, False))
    assert with_them.history.epochs[-1] < without.history.epochs[-1] / 2


def test_projected_subgradient():
    """The largest of 20 coordinates, over the unit ball, has its optimum at −1/√20."""
    problem = fo.Objective(np.max, lambda x: np.eye(20)[x.argmax()], np.zeros(20), fo.L2Ball(1), smooth=False)

    def holds(step_factor, t):
        solver = fo.Subgradient(fo.FixedHorizon(step_factor * theory.fixed_horizon_step(1, 1).scale), "uniform")
        return fo.solve(problem, solver, max_epochs=t).objective + 20**-0.5 <= theory.fixed_horizon_bound(1, 1, 1, t)

    assert all(holds(1, t) for t in (1, 10, 100, 1000))
    assert not holds(0.1, 1000)


# E|x − ξ| for ξ uniform on [−1, 1] is (1 + x²)/2 inside that interval, which is 1-strongly convex. Its subgradients are
# ±1. `bias` makes them wrong.


@numba.njit
def noisy_sign(x, rng, bias):
    return np.sign(x - rng.uniform(-1, 1) + bias)


def excesses(step, average, t, bias=0.0, n_seeds=60):
    problem = fo.StochasticObjective(noisy_sign, 1.0, fo.Box(-1, 1), args=(bias,), epoch_length=t)
    return np.array(
        [fo.solve(problem, fo.SGD(step, average), max_epochs=1, seed=s).x[0] ** 2 / 2 for s in range(n_seeds)]
    )


@pytest.mark.parametrize("t", [1, 30, 3000])
def test_fixed_horizon(t):
    step, bound = theory.fixed_horizon_step(1, 1), theory.fixed_horizon_bound(1, 1, 1, t)
    assert excesses(step, "uniform", t).mean() <= bound
    assert t < 3000 or excesses(step, "uniform", t, bias=0.3).mean() > bound


def test_high_probability():
    bound = theory.high_probability_bound(1, 1, 1, 20_000, D=1, delta=0.05)
    assert bound == pytest.approx((1 + 2 * math.sqrt(2 * math.log(20))) / math.sqrt(20_000))
    assert np.mean(excesses(fo.FixedHorizon(1), "uniform", 20_000) > bound) <= 0.05
    assert np.mean(excesses(fo.FixedHorizon(1), "uniform", 20_000, bias=0.3) > bound) > 0.05


@pytest.mark.parametrize("step", [theory.any_horizon_step(1, 1), fo.Decay(1, 0.7), fo.Decay(2, 1)], ids=repr)
def test_any_horizon(step):
    bounds = theory.any_horizon_bound(1, 1, step(np.arange(1.0, 10_001)))
    for t in 1, 100, 10_000:
        assert excesses(step, "step", t).mean() <= bounds[t - 1]
    assert excesses(step, "step", 10_000, bias=1.2).mean() > bounds[-1]


def test_strongly_convex():
    for t in 1, 100, 10_000:
        assert excesses(theory.strongly_convex_step(1), "linear", t).mean() <= theory.strongly_convex_bound(1, 1, t)
    assert excesses(fo.StronglyConvex(10), "linear", 10_000).mean() > theory.strongly_convex_bound(1, 1, 10_000)


@numba.njit
def noisy_bowl(x, rng, bias):
    return x * np.array([1.0, 3.0]) + rng.standard_normal(2) + bias


def test_a_constant_step_falls_linearly_to_a_noise_ball():
    """m = 1, L = 3, G² = 2 and M = 1."""
    problem, step = fo.StochasticObjective(noisy_bowl, [10.0, 0.0], args=(0.0,), epoch_length=10), 0.05
    assert step <= theory.noise_ball_step(3, 1, 1) == 0.5

    def squared_distances(step):
        runs = [[result.x for result in trail(problem, fo.SGD(step, "last"), 30, seed=seed)] for seed in range(40)]
        return np.mean(np.sum(np.square(runs), axis=2), axis=0)

    curve, bound = squared_distances(step), theory.noise_ball_bound(step, 1, math.sqrt(2), 10, 10 * np.arange(1, 31))
    assert np.all(curve <= bound)
    assert curve[-10:].mean() == pytest.approx(step / (2 - step) + step / (6 - 9 * step), rel=0.2)  # it stays there
    assert not np.all(squared_distances(5 * step) <= bound)


def first_gradients(sampling, batch_size, n_seeds=1500):
    """The estimates at 0 that one step of size 1 reveals, and the rows' own gradients there."""
    X, y = np.array([[1.0, 0], [0, 3], [2, 2], [0, 0.5]]), np.array([1.0, -2, 0.5, 4])
    problem, seen = fo.Problem(X, y, fit_intercept=False), []
    solver = fo.SGD(lambda k: np.where(k == 1, 1.0, 1e-100), "last", sampling, batch_size)
    for seed in range(n_seeds):
        seen.append(-fo.solve(problem, solver, max_epochs=1, seed=seed).coef)
    return np.array(seen), -X * y[:, None]


@pytest.mark.parametrize("sampling", ["importance", [0.1, 0.6, 0.2, 0.1]], ids=["norms", "given"])
def test_importance_sampling_is_unbiased(sampling):
    estimates, gradients = first_gradients(sampling, 1)
    error = estimates.std(axis=0) / math.sqrt(len(estimates))
    assert np.all(np.abs(estimates.mean(axis=0) - gradients.mean(axis=0)) < 3.5 * error)
    assert np.abs(np.array([0.1, 0.6, 0.2, 0.1]) @ gradients - gradients.mean(axis=0)).max() > 10 * error.max()


def test_a_mini_batch_divides_the_variance():
    estimates, gradients = first_gradients("uniform", 3)
    moments = theory.mini_batch_second_moment(
        gradients.var(axis=0).sum(), [3, 1], np.linalg.norm(gradients.mean(axis=0))
    )
    assert np.mean(np.sum(estimates**2, axis=1)) == pytest.approx(moments[0], rel=0.1)
    assert moments[1] > 2 * moments[0]


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("shape", [(120, 3), (120, 40), (30, 90)])
@pytest.mark.parametrize(("loss", "curvature"), [("squared", 1), ("logistic", 0.25), ("multinomial", 0.5)])
def test_constants(loss, curvature, shape, intercept):
    case = random_case(loss, shape, weighted=True, l1=0.3, l2=0.01, intercept=intercept)
    A = np.c_[case.dense, np.ones((shape[0], int(intercept)))]
    gram, found = curvature * A.T @ (A * case.shares[:, None]), theory.constants(case.problem())
    assert 1 - 1e-12 <= found.L / (np.linalg.eigvalsh(gram)[-1] + 0.01) <= 1.02
    steepest = np.max(case.shares * np.count_nonzero(case.shares) * np.sum(A**2, axis=1))
    assert found.L_max == pytest.approx(curvature * steepest + 0.01)
    least = np.linalg.eigvalsh(gram + 0.01 * np.diag(np.arange(len(gram)) < shape[1]))[0]
    assert found.m == pytest.approx(least if loss == "squared" else 0.01 * (not intercept))


@pytest.mark.parametrize("loss", ["hinge", "poisson"])
def test_a_loss_with_no_smoothness_has_no_constants(loss):
    with pytest.raises(ValueError, match="no bound on its curvature"):
        theory.constants(random_case(loss).problem())


def test_the_example_draws_each_method_under_its_bound():
    matplotlib.use("agg")
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "error_against_passes.py"))
    lines = example["plot"]().axes[0].lines
    assert [line.get_label() for line in lines[::2]] == ["GD", "SGD", "SVRG", "SAGA"]
    for measured, bound in zip(lines[::2], lines[1::2], strict=True):
        assert np.all(measured.get_ydata() < bound.get_ydata())


def test_strong_convexity_is_bounded_from_below_on_wide_least_squares(monkeypatch):
    problem = random_case(shape=(30, 90), l2=0.01).problem()
    exact = theory.constants(problem).m
    monkeypatch.setattr(sys.modules["fastopt.theory.constants"], "MAX_FACTORED", 10)
    assert exact / 100 < theory.constants(problem).m <= exact
