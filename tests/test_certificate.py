"""The gap never understates the error, however a point was reached."""

import numpy as np
import pytest
from reference import LOSSES, random_case, solvers_for

import fastopt as fo

pytestmark = pytest.mark.filterwarnings("ignore::fastopt.ConvergenceWarning")


def drawn_case(loss, seed):
    rng = np.random.default_rng([seed, list(LOSSES).index(loss)])
    n_features = rng.integers(2, 25)
    l1, l2 = 10 ** rng.uniform(-3, -0.5, 2) * [[1, 0], [0, 1], [1, 1]][seed % 3]
    shapes = [
        {},
        {"factors": rng.uniform(0.1, 3, n_features)},
        {"lower": 0.0},
        {"lower": rng.uniform(-1, 0.1, n_features), "upper": rng.uniform(0.1, 1, n_features)},
        {"groups": rng.integers(4, size=n_features)},
    ]
    weighted, intercept = rng.random(2) < 0.6
    size = rng.integers(30, 60), n_features
    return random_case(loss, size, 0.5, seed, weighted, l1=l1, l2=l2, intercept=intercept, **shapes[seed % 5]), rng


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("loss", LOSSES)
def test_the_gap_bounds_the_error_anywhere(loss, seed):
    case, rng = drawn_case(loss, seed)
    w, b = case.solution
    for distance in (1, 1e-2, 1e-4):
        for only_intercept in (False, True):
            start = (
                w + distance * rng.normal(size=w.shape) * (not only_intercept),
                b + distance * rng.normal(size=b.shape),
            )
            result = case.solve("cd", warm_start=start, max_epochs=0)
            case.check_claims(result)
            assert np.isfinite(result.gap)
    for solver in solvers_for(case):
        case.solve(solver, max_epochs=4, callback=case.check_claims)
    case.check_solved(case.solve())


@pytest.mark.parametrize("solver", ["auto", "newton", "cd", "sdca", "saga", "sag", "svrg"])
def test_the_error_follows_the_tolerance(solver):
    case = random_case(l2=0.01)
    X = np.c_[case.dense, np.ones(120)]
    exact = np.linalg.solve(X.T @ X / 120 + np.diag([0.01] * 8 + [0]), X.T @ case.y / 120)
    optimum = case.objective(exact[:-1], exact[-1])
    for tol in 10.0 ** np.arange(-4, -13, -2):
        result = case.solve(solver, tol=tol)
        assert result.status == "gap"
        assert case.objective(result.coef, result.intercept) - optimum <= result.gap <= (tol + 1e-14) * optimum * 1.001


@pytest.mark.parametrize("options", [{}, {"lower": 0.0}, {"l2": 0.1, "factors": np.arange(8.0)}])
def test_open_directions_leave_no_gap_and_say_so(options):
    case = random_case("logistic", **options)
    result = case.solve()
    assert (result.status, result.gap, result.converged) == ("stationary", np.inf, True)
    case.check_solved(result)


def test_stationarity_is_free_of_units():
    case = random_case()
    scales = 10.0 ** np.arange(-8, 8, 2)
    result = case.but(X=case.dense * scales, y=case.y * 1e-9).solve()
    assert result.converged
    np.testing.assert_allclose(result.coef * scales * 1e9, case.solution[0], atol=1e-5)


def test_a_tolerance_of_zero_ends_at_rounding_error():
    result = fo.solve(random_case("logistic", l2=0.1).problem(), tol=0)
    assert result.status in ("gap", "stalled")
    assert result.gap < 1e-14
