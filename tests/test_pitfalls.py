"""Small problems on which solvers are known to go wrong, with their right answers."""

import math
import warnings

import numpy as np
import pytest
import scipy.sparse as sp
from reference import LOSSES, SOLVERS, Case, noisy_targets, random_case, solvers_for

import fastopt as fo


def fits(case, **options):
    return [case.solve(solver, **options) for solver in solvers_for(case)]


def quietly(case, solver, **options):
    with warnings.catch_warnings(action="ignore", category=fo.ConvergenceWarning):
        return case.solve(solver, **options)


@pytest.mark.parametrize("loss", ["squared", "logistic", "hinge", "poisson", "multinomial"])
def test_a_weight_is_so_many_copies_of_its_row(loss):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((40, 5))
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    y, copies = noisy_targets(X, loss, rng), np.r_[1000, 0, np.ones(38, int)]
    repeated = Case(sp.csr_array(X.repeat(copies, axis=0)), y.repeat(copies), loss, l2=0.01).solve(tol=1e-11)
    for result in fits(Case(sp.csr_array(X), y, loss, l2=0.01, weights=copies), tol=1e-9):
        np.testing.assert_allclose(result.coef, repeated.coef, atol=1e-3)


def test_weights_break_a_tie():
    case = Case(sp.csr_array(np.ones((2, 1))), np.array([1.0, -1.0]), "hinge", l2=1, intercept=False, weights=[3, 1])
    for result in fits(case, tol=1e-12):
        assert result.coef == pytest.approx([0.5], abs=1e-6)


def test_a_row_of_zero_weight_is_never_looked_at():
    case = random_case("poisson", l2=0.01)
    X = sp.csr_array(np.vstack([case.dense, np.full(8, 1e30)]))
    for result in fits(case.but(X=X, y=np.r_[case.y, 1e30], weights=np.r_[np.ones(120), 0])):
        case.check_solved(result)


def test_the_intercept_is_not_damped_on_sparse_input():
    case = random_case(l2=0.01, density=1)
    X = case.dense - case.dense.mean(axis=0)
    expected = case.but(X=X).solution
    for shift, layout in (500, sp.csr_array), (600, sp.csr_array), (500, np.array):
        for result in fits(case.but(X=layout(X), y=case.y + shift), tol=1e-10):
            np.testing.assert_allclose(result.coef, expected[0], atol=1e-4)
            assert result.intercept == pytest.approx(expected[1] + shift, abs=1e-4)


@pytest.mark.parametrize("penalty", [{"l1": 1e6}, {"l2": 1e12}])
def test_a_huge_penalty_spares_the_intercept(penalty):
    case = random_case("logistic", (100, 8), y=np.repeat([1.0, -1.0], [90, 10]), **penalty)
    for result in fits(case, warm_start=(np.ones(8), -1.0), tol=1e-12):
        assert result.intercept == pytest.approx(math.log(9), abs=1e-5)
        np.testing.assert_allclose(result.coef, 0, atol=1e-11)


def test_standing_still_is_not_convergence():
    case = Case(sp.csr_array([[-2.0], [0], [0], [2]]), np.array([-1.0, 0, 0, 1]), l1=0.2, l2=0.2)
    for seed in range(200):
        for result in fits(case, seed=seed):
            assert result.coef[0] == pytest.approx(4 / 11, abs=5e-4)


@pytest.mark.parametrize("unit", [1e-6, 1e9])
def test_the_tolerance_has_no_units(unit):
    case = random_case(l1=0.15)
    for plain, scaled in zip(fits(case), fits(case.but(y=case.y * unit, l1=case.l1 * unit)), strict=True):
        np.testing.assert_allclose(scaled.coef / unit, plain.coef, atol=1e-5)
        np.testing.assert_array_equal(scaled.coef != 0, plain.coef != 0)


@pytest.mark.parametrize("penalty", [{}, {"l2": 0.1}, {"l1": 0.1}])
@pytest.mark.parametrize("loss", ["squared", "huber", "quantile"])
def test_an_exact_null_model_is_found_at_once(loss, penalty):
    case = random_case(loss, **penalty)
    for level in (0.0, 7.0):
        for result in fits(case.but(y=np.full(120, level))):
            assert (result.intercept, result.coef.any(), result.history.epochs[-1]) == (level, False, 0)


@pytest.mark.parametrize("penalty", [{}, {"l2": 0.1}, {"l1": 0.1}])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_matrix_with_no_entries_gives_the_null_model(loss, penalty):
    case = random_case(loss, **penalty).but(X=sp.csr_array((120, 8)))
    for result in fits(case):
        assert not result.coef.any()
        case.check_solved(result)


def test_a_noiseless_fit_converges():
    case = random_case()
    for result in fits(case.but(y=case.dense @ np.arange(8.0) + 2)):
        assert result.converged
        np.testing.assert_allclose(result.coef, np.arange(8.0), atol=1e-9)


def test_an_infinite_factor_drops_its_column():
    kept = np.array([1, 0, 1, 1, 0, 1, 1, 1], bool)
    case = random_case(l1=0.01, l2=0.01)
    without = case.but(X=case.dense[:, kept])
    for result in fits(case.but(factors=np.where(kept, 1, np.inf))):
        assert not result.coef[~kept].any()
        assert result.objective == pytest.approx(without.optimum, rel=1e-6)


def test_poisson_does_not_overflow_on_a_large_column():
    case = Case(sp.csr_array(np.repeat([[0.0], [2000]], 10, axis=0)), np.r_[[1.0, 3] * 5, [5.0, 7] * 5], "poisson")
    for result in fits(case):
        assert result.intercept == pytest.approx(math.log(2), rel=1e-5)
        assert result.coef[0] == pytest.approx(math.log(3) / 2000, rel=1e-5)
        np.testing.assert_allclose(result.predict([[0], [2000]]), [2, 6], rtol=1e-5)


@pytest.mark.parametrize("size", [1e-200, 1e-100, 1e99])
@pytest.mark.parametrize("penalty", [{}, {"l2": 0.1}, {"l1": 0.1}])
@pytest.mark.parametrize("loss", ["squared", "logistic", "hinge", "poisson"])
def test_extreme_values_give_a_finite_answer(loss, penalty, size):
    case = random_case(loss, (10, 2), **penalty).but(X=sp.csr_array(([size], ([3], [1])), (10, 2)))
    for solver in solvers_for(case):
        result = quietly(case, solver, max_epochs=50)
        assert np.isfinite([*result.coef, result.intercept, result.objective]).all()


def test_a_column_far_from_zero():
    x = 1e9 + np.linspace(0, 50, 60)
    noise = np.random.default_rng(0).standard_normal(60)
    slope = np.polyfit(x - 1e9, 3 * (x - 1e9) + noise, 1)[0]
    for layout in (sp.csr_array, sp.csc_array, np.array):
        for result in fits(Case(layout(x[:, None]), 3 * (x - 1e9) + noise)):
            assert result.coef[0] == pytest.approx(slope, rel=1e-6)
            assert np.abs(result.predict(x[:, None]) - 3 * (x - 1e9)).max() < 1


@pytest.mark.parametrize("penalty", [{}, {"l2": 1e-7}, {"l1": 1e-5}])
@pytest.mark.parametrize("loss", ["squared", "logistic", "hinge", "poisson", "multinomial"])
def test_unscaled_columns_are_solved_or_owned_up_to(loss, penalty):
    case, scales = random_case(loss, **penalty), np.tile([1e-3, 1e3], 4)
    optimum = case.but(factors=scales ** (-1.0 if case.l1 else -2.0)).optimum
    unscaled = case.but(X=sp.csr_array(case.dense * scales))
    for solver in solvers_for(case):
        result = quietly(unscaled, solver, max_epochs=200)
        assert result.converged or solver not in ("auto", "newton", "cd")
        assert not result.converged or result.objective == pytest.approx(optimum, rel=1.1e-6)


@pytest.mark.parametrize("penalty", [{}, {"l2": 1e-6}, {"l1": 1e-4}])
@pytest.mark.parametrize("loss", ["squared", "logistic", "quantile"])
def test_collinear_constant_and_empty_columns(loss, penalty):
    case = random_case(loss, **penalty)
    X = case.dense
    X = np.c_[X, X[:, :2], X[:, 2] + X[:, 3], np.full(120, 0.1), np.zeros(120), np.eye(3)[np.arange(120) % 3]]
    case = case.but(X=sp.csr_array(X))
    case.check_solved(case.solve())


def test_float32_sums_do_not_drift():
    rng = np.random.default_rng(0)
    X = np.c_[rng.random(2_000_000) < 0.999, rng.random(2_000_000)].astype(np.float32)
    y = X @ [2.0, 1.0] + rng.standard_normal(len(X))
    exact = np.linalg.solve(X.T.astype(float) @ X / len(X) + 0.01 * np.eye(2), X.T @ y / len(X))
    for solver in ("newton", "cd", "sdca"):
        result = fo.solve(fo.Problem(sp.csr_array(X), y, penalty=fo.L2(0.01), fit_intercept=False), solver, tol=1e-12)
        np.testing.assert_allclose(result.coef, exact, rtol=1e-5)


@pytest.mark.parametrize(
    ("loss", "X", "y", "cause"),
    [
        ("logistic", [[-2, 1], [-1, 3], [1, 0], [2, 2]], [-1, -1, 1, 1], "separate"),
        ("logistic", [[1, 1], [0, 3], [0, 0], [0, 2], [0, 4]], [1, -1, -1, 1, 1], "separate"),
        ("multinomial", [[-2, 0], [0, 1], [2, 0]], [0, 1, 2], "separate"),
        ("logistic", [[1], [2]], [1, 1], "same label"),
        ("poisson", [[1], [2]], [0, 0], "count of 0"),
    ],
)
def test_no_finite_optimum_is_named(loss, X, y, cause):
    case = Case(sp.csr_array(np.array(X, float)), np.array(y, float), loss)
    for solver in solvers_for(case):
        with pytest.warns(fo.ConvergenceWarning, match=f"no finite optimum.*{cause}"):
            result = case.solve(solver, max_epochs=300)
        assert not result.converged
        assert np.isfinite(result.coef).all()


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_a_warm_start_from_another_problem_gives_the_cold_fit(loss):
    first = random_case(loss, l2=0.01)
    X = first.dense.copy()
    X[:, 0], X[:, 1] = 0, 3
    start, changed = first.solve(), first.but(X=sp.csr_array(X))
    for case in changed, changed.but(l1=0.02, l2=0), first.but(lower=0.0), first.but(y=-first.y), random_case(l2=1):
        for result in fits(case, warm_start=start):
            case.check_solved(result)


def test_a_warm_start_with_another_number_of_classes_is_refused():
    case = random_case("multinomial", l2=0.1)
    with pytest.raises(ValueError, match=r"warm_start's coef must have shape \(8, 2\)"):
        case.but(y=case.y % 2).solve(warm_start=case.solve())


@pytest.mark.parametrize("solver", SOLVERS)
def test_rows_sorted_by_label_take_about_the_usual_passes(solver):
    X = fo.datasets.documents(100_000, 2000, 20)
    y = fo.datasets.planted_targets(X, "logistic")
    usual, ordered = (
        fo.solve(fo.Problem(X[rows], y[rows], "logistic", fo.L2(1e-5)), solver)
        for rows in (np.arange(y.size), np.argsort(y))
    )
    assert ordered.objective == pytest.approx(usual.objective, rel=1e-6)
    assert ordered.history.passes[-1] <= 2 * usual.history.passes[-1]
