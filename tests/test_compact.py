"""What `auto` does on small data. test_solvers.py crosses it with every loss and penalty."""

import numpy as np
import pytest
import scipy.sparse as sp
from reference import Case, noisy_targets, random_case

import fastopt as fo
from fastopt.driver import Driver
from fastopt.options import Options
from fastopt.solvers import compact
from fastopt.threads import Threads


def awkward_case(seed):
    """Tall or wide, with correlated columns of many scales, one of them repeated and one empty."""
    rng = np.random.default_rng(seed)
    n_rows, n_columns = rng.integers(15, 200), rng.integers(4, 25)
    X = rng.normal(0.5, 1, (n_rows, n_columns)) + rng.standard_normal((n_rows, 1))
    X[:, 0], X[:, -1] = X[:, 1], 0
    loss = ("squared", "logistic", "hinge", "quantile", "poisson")[seed % 5]
    y, strength = noisy_targets(X, loss, rng), 10 ** rng.uniform(-3, -1)
    penalty = ({"l2": strength}, {"l1": strength}, {"l1": strength, "l2": strength, "lower": 0.0})[seed % 3]
    return Case(sp.csr_array(X * 10 ** rng.uniform(-1.5, 1.5, n_columns)), y, loss, **penalty)


@pytest.mark.parametrize("seed", range(30))
def test_awkward_data_takes_a_few_epochs(seed):
    case = awkward_case(seed)
    case.check_solved(result := case.solve())
    assert result.solver == "newton"
    assert result.history.epochs[-1] <= 8


def test_a_stalled_run_goes_on_with_another_solver(monkeypatch):
    monkeypatch.setattr(compact, "_MAX_PASSES", 0)
    case = random_case("hinge", l1=0.02)
    case.check_solved(result := case.solve(check_every=1))
    assert result.solver == "cd"
    assert (np.diff(result.history.passes) > 0).all()
    assert (result.history.gap[2:] <= result.history.gap[1]).all()


@pytest.mark.parametrize("seed", range(6))
def test_what_cd_solves_on_columns_of_any_scale_is_solved(seed):
    case = random_case("quantile", (20, 50), seed=seed, l1=0.01)
    case = case.but(X=sp.csr_array(case.X * 10 ** np.random.default_rng(seed).uniform(-7, 7, 50)))
    result, expected = (list(fo.steps(case.problem(), solver))[-1] for solver in ("auto", "cd"))
    assert result.converged or not expected.converged
    assert case.objective(result.coef, result.intercept) <= expected.objective * (1 + 1e-6)


def test_newton_steps_that_crawl_are_given_up():
    case = random_case("logistic", (14, 12), l2=3e-4)
    result = case.but(X=case.X * 1e9).solve()
    assert result.converged
    assert result.history.epochs[-1] < 150


@pytest.mark.parametrize("seed", range(6))
def test_labels_that_a_ball_can_separate_are_fitted_exactly(seed):
    case = random_case("hinge", (20, 60), seed=seed, within=fo.L1Ball(40.0))
    result = case.solve()
    assert result.converged
    assert case.objective(result.coef, result.intercept) < 1e-12


def test_passes_made_before_a_restart_stay_counted():
    problem = random_case("hinge", l1=0.02).problem()
    run = Driver(problem, problem.backend(Threads.of(1)), Options()).plan("auto", None)[0]()
    run.passes += 1e6
    run.step()
    assert run.passes > 1e6


def test_a_callback_sees_each_newton_step():
    case, seen = random_case("logistic", l2=1e-3), []
    case.check_solved(case.solve(callback=lambda result: seen.append(result.objective)))
    assert len(seen) >= 3
    assert (np.diff(seen) < 0).all()


@pytest.mark.parametrize("penalty", [{"l1": 0.02}, {"l2": 0.02}])
@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_a_start_at_the_optimum_is_kept_and_a_far_one_is_left(loss, penalty):
    case = random_case(loss, **penalty)
    assert case.solve(warm_start=case.solve()).history.epochs[-1] == 0
    case.check_solved(case.solve(warm_start=(np.full(8, 1e3), -1e4)))


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("seed", range(4))
def test_a_small_lasso_has_five_good_digits_at_the_default_tolerance(loss, seed):
    case = random_case(loss, seed=seed, l1=0.05)
    expected = case.solution[0]
    np.testing.assert_allclose(case.solve().coef, expected, atol=1e-5 * np.abs(expected).max())
