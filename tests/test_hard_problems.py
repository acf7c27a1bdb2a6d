"""Badly conditioned problems, which the default solver must solve or diagnose with no help."""

import warnings

import numpy as np
import pytest
import scipy.sparse as sp
from reference import KINKED, Case, noisy_targets, random_case, solvers_for

import fastopt as fo


@pytest.mark.parametrize(
    "penalty", [{}, {"l1": 1e-2, "factors": [0, 0, 1]}, {"lower": np.array([-np.inf, -np.inf, 0])}]
)
@pytest.mark.parametrize("loss", ["squared", "logistic", "quantile"])
def test_only_the_difference_of_two_timestamps_matters(loss, penalty):
    rng = np.random.default_rng(0)
    start, duration, other = 1.7e9 + rng.uniform(0, 3e8, 500), rng.exponential(60, 500), rng.normal(size=500)
    y = noisy_targets(np.c_[duration], loss, rng)
    optimum = Case(np.c_[(start - 1.8e9) / 1e8, duration / 60, other], y, loss, **penalty).optimum
    case = Case(sp.csr_array(np.c_[start, start + duration, other]), y, loss, **penalty)
    for solver in solvers_for(case):
        with warnings.catch_warnings(action="ignore", category=fo.ConvergenceWarning):
            result = case.solve(solver, max_epochs=100)
        # A kink on top of this conditioning is beyond `cd`, which must then say so.
        assert result.converged or solver != "auto" or (loss == "quantile" and penalty)
        assert not result.converged or result.objective == pytest.approx(optimum, rel=2e-6)


@pytest.mark.parametrize("penalty", [{"l1": 1e-2}, {"l2": 1e-2}])
@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_a_timestamp_in_nanoseconds_is_certified(loss, penalty):
    case = random_case(loss, density=1, **penalty)
    result = case.but(X=case.dense * np.r_[1e16, np.ones(7)] + np.r_[1.7e18, np.zeros(7)]).solve()
    assert result.status == "gap"
    assert result.objective == pytest.approx(case.but(factors=np.r_[0, np.ones(7)]).optimum, rel=1e-6)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("coding", ["reference level", "1 and 2", "years"])
@pytest.mark.parametrize("loss", ["logistic", "poisson", "multinomial"])
def test_a_level_with_one_label_has_no_optimum_however_it_is_coded(loss, coding, standardize):
    rng = np.random.default_rng(0)
    level, other = rng.integers(3, size=300), rng.normal(size=(300, 1))
    dummies = {"reference level": np.eye(3)[level][:, 1:], "1 and 2": 1 + (level == 0), "years": 2020 - (level == 0)}
    y = rng.integers(3 if loss == "multinomial" else 2, size=300) * (level > 0)
    with pytest.warns(fo.ConvergenceWarning, match="no finite optimum"):
        fo.solve(fo.Problem(np.c_[dummies[coding], other], y, loss, standardize=standardize))


def test_one_far_outlier_is_not_taken_for_separation():
    case = random_case("logistic", density=1)
    X = case.dense.copy()
    X[0] = 1e9 * case.y[0] * case.solution[0]
    assert case.but(X=X).solve().converged


@pytest.mark.parametrize("penalty", [{"l2": 1e-6}, {"l1": 1e-5}])
def test_a_separable_svm_under_a_weak_penalty(penalty):
    X = np.random.default_rng(0).integers(16, size=(600, 40)).astype(float)
    case = Case(X, np.where(X[:, :10].sum(axis=1) > 95, 1.0, -1.0), "squared_hinge", **penalty)
    case.check_solved(case.solve(max_epochs=400))


@pytest.mark.parametrize("penalty", [{}, {"l1": 1e-3}])
def test_huber_on_targets_far_larger_than_delta(penalty):
    case = random_case("huber", (400, 10), **penalty)
    case = case.but(y=1e5 * case.y)
    case.check_solved(case.solve(max_epochs=400))


@pytest.mark.parametrize("penalty", [{"l1": 1e-3}, {"l2": 1e-3}])
def test_poisson_recovers_from_a_start_far_up_the_exponential(penalty):
    case = random_case("poisson", density=1, **penalty)
    case.check_solved(case.solve(warm_start=(np.full(8, 5.0), 20.0), max_epochs=400))


@pytest.mark.parametrize("loss", KINKED)
def test_a_kinked_loss_that_can_fit_every_row(loss):
    for seed in range(8):
        case = random_case(loss, (8, 30), density=1, seed=seed, l2=1e-2)
        case.check_solved(case.solve())


@pytest.mark.parametrize("loss", ["squared", "quantile"])
def test_a_weak_group_lasso_on_correlated_columns(loss):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 100)) + 2 * rng.normal(size=(30, 1))
    case = Case(X, noisy_targets(X, loss, rng), loss, l1=1e-3, groups=np.arange(100) // 4)
    case.check_solved(case.solve(max_epochs=50))


@pytest.mark.parametrize(("shape", "solver"), [((150, 4), "newton"), ((60, 70), "cd")])
def test_many_classes_under_l1_go_to_newton_unless_the_data_is_wide(shape, solver):
    rng = np.random.default_rng(0)
    case = Case(rng.standard_normal(shape), np.arange(shape[0]) % 30.0, "multinomial", l1=0.01)
    case.check_solved(result := case.solve())
    assert result.solver == solver
