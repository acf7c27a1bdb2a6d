"""The user's own functions, in plain Python and compiled."""

import math
import sys

import numba
import numpy as np
import pytest
from reference import random_case
from scipy.optimize import rosen, rosen_der

import fastopt as fo

quiet = pytest.mark.filterwarnings("ignore::fastopt.ConvergenceWarning")
CASE = random_case("logistic", intercept=False)
DATA = CASE.dense, CASE.y
ZERO = np.zeros(8)
PENALTIES = {
    "none": {},
    "elastic net": {"l1": 0.02, "l2": 0.01},
    "l1": {"l1": 0.02},
    "box": {"lower": -0.2, "upper": 0.3},
    "groups": {"l1": 0.03, "groups": [0, 0, 1, 1, 1, 2, 3, 3]},
    "simplex": {"within": fo.Simplex()},
    "l1 ball": {"within": fo.L1Ball(1)},
}


def loss(x, X, y):
    return np.mean(np.log1p(np.exp(-y * (X @ x))))


def gradient(x, X, y):
    return X.T @ (-y / (1 + np.exp(y * (X @ x)))) / y.size


def term(x, i, X, y):
    return np.log1p(np.exp(-y[i] * (X[i] @ x)))


def term_gradient(x, i, X, y):
    return X[i] * (-y[i] / (1 + np.exp(y[i] * (X[i] @ x))))


def drawn_gradient(x, rng, X, y):
    i = rng.integers(0, y.size)
    return X[i] * (-y[i] / (1 + np.exp(y[i] * (X[i] @ x))))


PLAIN = loss, gradient, term, term_gradient, drawn_gradient
COMPILED = tuple(map(numba.njit, PLAIN))


def forms(functions, penalty=None, **options):
    whole = fo.Objective(*functions[:2], ZERO, penalty, args=DATA, **options)
    terms = fo.FiniteSum(*functions[2:4], 120, ZERO, penalty, args=DATA, **options)
    return whole, terms, fo.StochasticObjective(functions[4], ZERO, penalty, args=DATA, function=functions[0])


@pytest.mark.parametrize("convex", [False, True])
@pytest.mark.parametrize("penalty", PENALTIES)
def test_smooth_solvers_reach_the_optimum(penalty, convex):
    case = CASE.but(**PENALTIES[penalty])
    whole, terms, _ = forms(PLAIN, case.problem().penalty, convex=convex)
    for target, solver in (whole, "auto"), (whole, "gd"), (whole, fo.FISTA(1.0)), (terms, "auto"), (terms, "saga"):
        case.check_solved(result := fo.solve(target, solver))
        assert penalty in ("l1", "groups") or (result.status == "gap") == (convex and penalty != "none")


@quiet
@pytest.mark.parametrize(
    ("form", "solver"),
    [
        (0, "gd"),
        (0, "fista"),
        (0, "subgradient"),
        (1, fo.SGD(batch_size=7, sampling=np.arange(120.0) + 30)),
        (1, fo.SVRG(snapshot="mean", batch_size=3)),
        (1, "saga"),
        (1, "sag"),
        (2, fo.SGD(adagrad=True)),
    ],
    ids=str,
)
def test_compiled_functions_give_the_same_answer_with_no_python_in_the_loop(form, solver):
    def run(functions, calls=None):
        target = forms(functions, fo.L2(0.01), convex=True)[form]
        sys.setprofile(None if calls is None else lambda frame, event, _: calls.append(frame.f_code.co_name))
        try:
            return fo.solve(target, solver, tol=0, max_epochs=8)
        finally:
            sys.setprofile(None)

    plain, compiled = run(PLAIN, interpreted := []), run(COMPILED)
    np.testing.assert_allclose(compiled.x, plain.x, atol=1e-7)
    assert 0 <= compiled.objective / CASE.but(l2=0.01).optimum - 1 + 1e-9 < (0.5 if solver == "subgradient" else 0.05)
    run(COMPILED, calls := [])
    assert "_call_gradient" in interpreted
    assert "_call_gradient" not in calls or (form == 1 and "estimate" not in calls)  # probing for a step is in Python


@quiet
@pytest.mark.parametrize(
    "solver",
    [
        fo.GD(0.5),
        fo.FISTA(0.5),
        fo.Subgradient(fo.Decay(1), "step"),
        fo.SGD(fo.Decay(0.5), "tail", "shuffled", batch_size=4),
        fo.SGD(0.1, "uniform", "uniform", adagrad=True),
        fo.SVRG(0.1, "uniform", "mean", batch_size=5),
        fo.SAGA(0.1, "uniform"),
    ],
    ids=repr,
)
def test_a_finite_sum_takes_the_steps_of_the_same_data(solver):
    case, penalty = random_case("logistic", density=1), fo.ElasticNet(l1=0.01, l2=0.02)
    problem = fo.Problem(case.dense, case.y, "logistic", penalty, fit_intercept=False)
    terms = fo.FiniteSum(term, term_gradient, 120, ZERO, penalty, args=(case.dense, case.y))
    on_data, on_terms = (fo.solve(target, solver, tol=0, max_epochs=4).coef for target in (problem, terms))
    np.testing.assert_allclose(on_terms, on_data, rtol=0, atol=1e-12)


@pytest.mark.parametrize("start", [[-1.2, 1], [0, 0], [30, 900], [1, 1]])
@pytest.mark.parametrize(("unit", "level"), [(1, 0), (1e-12, 0), (1e12, 0), (1, -5)])
def test_rosenbrock_is_solved_in_any_units(start, unit, level):
    target = fo.Objective(lambda x: unit * rosen(x) + level, lambda x: unit * rosen_der(x), start)
    result = fo.solve(target, max_epochs=100_000)
    assert (result.status, result.gap) == ("stationary", np.inf)
    np.testing.assert_allclose(result.x, 1, atol=1e-4)
    assert fo.solve(target, warm_start=result).history.epochs[-1] < 200


def test_a_convex_function_with_kinks_gets_a_true_gap():
    centre = np.array([0.9, 0.4, -0.3])
    target = fo.Objective(
        lambda x: np.abs(x - centre).sum(),
        lambda x: np.sign(x - centre),
        np.zeros(3),
        fo.Simplex(),
        smooth=False,
        convex=True,
    )
    result = fo.solve(target, tol=1e-2)
    assert (result.solver, result.status) == ("subgradient", "gap")
    assert 0 <= result.objective - 0.6 + 1e-12 <= result.gap + 1e-12


def test_a_stochastic_oracle_runs_its_budget_with_no_warning():
    result = fo.solve(forms(PLAIN, fo.L2(0.01))[2], max_epochs=10)
    assert (result.solver, result.status) == ("sgd", "max_epochs")
    assert result.objective == pytest.approx(CASE.but(l2=0.01).optimum, rel=0.01)
    assert fo.solve(fo.StochasticObjective(drawn_gradient, ZERO, args=DATA), max_epochs=1).objective == np.inf


def test_the_point_has_its_shape_and_belongs_to_the_caller():
    goal, start, seen = np.arange(6.0).reshape(2, 3), np.ones((2, 3)), []

    def spoiling_gradient(x):
        seen.append(x)
        x -= goal
        return x

    result = fo.solve(fo.Objective(lambda x: 1 + np.sum((x - goal) ** 2) / 2, spoiling_gradient, start))
    np.testing.assert_allclose(result.x, goal, atol=1e-5)
    assert (start == 1).all()
    assert not np.array_equal(seen[0], seen[-1])
    with pytest.raises(TypeError, match="not a linear model"):
        result.predict(goal)


@pytest.mark.parametrize("solver", ["gd", "fista"])
def test_backtracking_stays_in_the_functions_domain(solver):
    target = fo.Objective(lambda x: np.sum(x - np.log(x)), lambda x: 1 - 1 / x, [50.0, 0.01])
    np.testing.assert_allclose(fo.solve(target, solver).x, 1, atol=1e-5)


@pytest.mark.parametrize("solver", ["gd", "fista", fo.GD(0.1), "subgradient", "sgd", "svrg", fo.SAGA(0.1)], ids=str)
@pytest.mark.parametrize("n_good", [0, 30])
def test_a_nan_ends_the_run_and_is_named(solver, n_good):
    calls = iter(range(10**9))

    def failing(x, i):
        return x**3 - i if next(calls) < n_good else x * np.nan

    with pytest.warns(fo.ConvergenceWarning, match="returned NaN"):
        result = fo.solve(fo.FiniteSum(lambda x, i: np.sum(x**4 / 4 - i * x), failing, 3, [2.0, 0.5]), solver, tol=0)
    assert result.status == "not_a_number"
    assert not np.isnan([*result.x, result.objective, result.gap, *np.ravel(result.history)]).any()


@pytest.mark.parametrize(
    "solver", [kind(step=5.0) for kind in (fo.GD, fo.FISTA, fo.Subgradient, fo.SGD, fo.SVRG)], ids=repr
)
def test_divergence_is_named_and_leaves_a_finite_point(solver):
    for target in fo.FiniteSum(lambda x, i: x @ x, lambda x, i: 2 * x, 4, [1.0, 2.0]), random_case().problem():
        with pytest.warns(fo.ConvergenceWarning, match="use a smaller step"):
            result = fo.solve(target, solver)
        assert result.status == "diverged"
        assert np.isfinite([*result.x, result.objective]).all()


@pytest.mark.parametrize("solver", ["gd", "fista", "subgradient"])
def test_a_function_with_no_minimum_is_not_called_solved(solver):
    with pytest.warns(fo.ConvergenceWarning):
        result = fo.solve(fo.Objective(np.sum, np.ones_like, [1.0, 2.0]), solver, max_epochs=3000)
    assert np.isfinite(result.x).all()


def test_the_users_own_errors_come_through():
    @numba.njit
    def failing(x, X, y):
        if x[0] != 0:
            raise KeyError("mine")
        return np.ones(8)

    with pytest.raises(KeyError, match="mine"):
        fo.solve(fo.Objective(COMPILED[0], failing, ZERO, args=DATA), fo.GD(0.1))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: fo.Objective(rosen, None, [1, 2]), "gradient must be callable"),
        (lambda: fo.Objective(rosen, rosen_der, [1, np.nan]), r"x0\[1\] is nan"),
        (lambda: fo.Objective(rosen, rosen_der, []), "at least one number"),
        (lambda: fo.Objective(rosen, rosen_der, [1, 2], 0.1), "penalty must be a penalty"),
        (lambda: fo.Objective(rosen, rosen_der, [1, 2], args=3), "args must be a tuple"),
        (lambda: fo.FiniteSum(term, term_gradient, 0, ZERO), "n_terms must be at least 1"),
        (lambda: fo.solve(fo.Objective(rosen_der, rosen_der, [1, 2])), "must return one number"),
        (lambda: fo.solve(fo.Objective(rosen, rosen, [1, 2])), "shape of x0"),
        (lambda: fo.solve(fo.Objective(lambda x: None, rosen_der, [1, 2])), "must return one number"),
        (lambda: fo.solve(fo.Objective(np.sum, np.transpose, np.ones((2, 3)))), "shape of x0"),
        (lambda: fo.solve(forms(PLAIN)[0], warm_start=[1, 2]), r"warm_start must have shape \(8,\)"),
        (lambda: fo.solve(forms(PLAIN)[0], "newton"), "newton needs a Problem with data.*'auto' or 'gd'"),
        (lambda: fo.solve(forms(PLAIN)[0], "saga"), "saga needs a FiniteSum"),
        (lambda: fo.solve(forms(PLAIN)[2], "fista"), "exact gradients"),
        (lambda: fo.solve(forms(PLAIN)[1], fo.SGD(sampling="importance")), "no row norms"),
        (lambda: fo.solve(forms(PLAIN)[0], validation=DATA), "with a validation set, problem must be"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()


@pytest.mark.parametrize(
    ("function", "gradient", "start", "penalty", "optimum"),
    [
        (lambda x: (x[0] - 10) ** 2, lambda x: 2 * (x - 10), [0.0], fo.Box(lower=1e-10), [10]),
        (lambda x: np.hypot(1, x - 1e3), lambda x: (x - 1e3) / np.hypot(1, x - 1e3), [1e-4], None, [1e3]),
        (lambda x: 1e12 * x[0] + (x[1] - 5) ** 2, lambda x: [1e12, 2 * (x[1] - 5)], [0, 1], fo.Box(lower=0), [0, 5]),
        (lambda x: math.exp(x[0]) - 2 * x[0], lambda x: math.exp(x[0]) - 2, [-2000.0], None, [math.log(2)]),
    ],
)
def test_awkward_starts_reach_the_optimum(function, gradient, start, penalty, optimum):
    np.testing.assert_allclose(fo.solve(fo.Objective(function, gradient, start, penalty)).x, optimum, atol=1e-2)


@quiet
@pytest.mark.parametrize("convex", [False, True])
@pytest.mark.parametrize("scales", [[1e7, 1], [1e9, 1e5], [1e-7, 1]], ids=str)
def test_badly_scaled_variables_are_not_called_solved(scales, convex):
    rng = np.random.default_rng(0)
    A = np.c_[rng.random((100, 2)), rng.standard_normal(100), np.ones(100)]
    y, X = A @ [1, 1, 3, 5] + rng.normal(0, 0.1, 100), A * [*scales, 1, 1]
    best, penalty = np.linalg.lstsq(A, y, rcond=None)[1][0] / 200, fo.L2(1e-20) if convex else None
    target = fo.Objective(
        lambda w: np.mean((X @ w - y) ** 2) / 2, lambda w: X.T @ (X @ w - y) / 100, np.zeros(4), penalty, convex=convex
    )
    for solver in "gd", "fista":
        result = fo.solve(target, solver, max_epochs=1000)
        assert not result.converged or result.objective < 1.001 * best


def test_a_finite_sums_step_grows_as_its_terms_flatten():
    centres = np.random.default_rng(0).standard_normal(30)
    target = fo.FiniteSum(lambda x, i: (x - centres[i]) ** 4, lambda x, i: 4 * (x - centres[i]) ** 3, 30, 300.0)
    assert fo.solve(target, max_epochs=300).objective == pytest.approx(fo.solve(target, "fista").objective)


def test_a_nan_beyond_a_wall_is_named():
    target = fo.FiniteSum(lambda x, i: (x - 2) ** 2, lambda x, i: 2 * (x - 2) + 0 * np.log(1 - x), 5, 0.0)
    with pytest.warns(fo.ConvergenceWarning, match="returned NaN"):
        assert fo.solve(target).x < 1
