"""What `auto` does on small data. test_solvers.py crosses it with every loss and penalty."""

import numpy as np
import pytest
import scipy.sparse as sp
from reference import Case, noisy_targets, random_case

from fastopt.solvers import compact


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
    case.check_solved(result := case.solve())
    assert result.solver == "cd"
    assert (np.diff(result.history.passes) > 0).all()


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
