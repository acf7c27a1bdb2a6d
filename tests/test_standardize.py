"""`standardize=True` against a matrix that was really divided by its deviations."""

import numpy as np
import pytest
import scipy.sparse as sp
from reference import random_case, solvers_for

import fastopt as fo

SCALES = 10.0 ** np.arange(-4, 4)


def deviations(case):
    return np.sqrt(case.shares @ (case.dense - case.shares @ case.dense) ** 2)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(
    ("loss", "penalty"),
    [("squared", {"l1": 0.05}), ("logistic", {"l2": 0.05}), ("squared", {"l1": 0.1, "groups": np.arange(8) // 3})],
)
def test_the_penalty_is_on_each_columns_own_scale(loss, penalty, intercept):
    case = random_case(loss, weighted=True, intercept=intercept, **penalty)
    raw = case.but(X=sp.csr_array(case.dense * SCALES))
    divided = case.but(X=raw.dense / deviations(raw))
    for solver in solvers_for(case):
        result = fo.solve(raw.problem(standardize=True), solver, tol=1e-10)
        assert result.objective == pytest.approx(divided.optimum, rel=1e-8)
        np.testing.assert_allclose(result.coef * deviations(raw), divided.solution[0], atol=1e-4)
        assert result.intercept == pytest.approx(divided.solution[1], abs=1e-4)


def test_bounds_and_warm_starts_stay_in_the_original_units():
    case = random_case(l2=0.01, lower=-0.07 / SCALES, upper=0.03 / SCALES)
    raw = case.but(X=sp.csr_array(case.dense * SCALES))
    problem = raw.problem(standardize=True)
    result = fo.solve(problem, tol=1e-10)
    assert ((result.coef >= raw.lower) & (result.coef <= raw.upper)).all()
    divided = case.but(
        X=raw.dense / deviations(raw), lower=raw.lower * deviations(raw), upper=raw.upper * deviations(raw)
    )
    assert result.objective == pytest.approx(divided.optimum, rel=1e-8)
    assert fo.solve(problem, warm_start=result).history.epochs[-1] == 0


def test_constant_and_far_columns():
    case = random_case(l2=0.1, density=1)
    X = np.c_[case.dense + 1e6, np.full(120, 0.1), np.zeros(120)]
    result = fo.solve(case.but(X=sp.csr_array(X)).problem(standardize=True), tol=1e-10)
    expected = case.but(X=case.dense / deviations(case)).solution[0] / deviations(case)
    np.testing.assert_allclose(result.coef, np.r_[expected, 0, 0], atol=1e-5)


def test_rounding_does_not_take_a_coefficient_past_its_bound():
    case = random_case(shape=(100, 50), l2=1e-3, lower=0.1, upper=0.3)
    coef = fo.solve(case.problem(standardize=True)).coef
    assert 0.1 <= coef.min() < coef.max() <= 0.3


@pytest.mark.parametrize("layout", [sp.csr_array, sp.csc_array, np.array])
def test_a_narrow_column_that_is_missing_where_the_weight_is_zero(layout):
    seconds, counted = np.random.default_rng(0).uniform(0, 600, 200), np.arange(200) >= 30
    X, y = ((1.7e9 + seconds) * counted)[:, None], seconds / 200
    result = fo.solve(fo.Problem(layout(X), y, penalty=fo.L2(1), sample_weight=counted, standardize=True))
    assert result.coef[0] == pytest.approx(1 / 400, rel=1e-3)
