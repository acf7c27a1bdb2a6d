"""What other tools use: the evaluator, stepping, and the method for SciPy."""

import math

import numba
import numpy as np
import pytest
from reference import random_case
from scipy import optimize

import fastopt as fo

CASES = {
    "weighted": ("logistic", {"weighted": True, "l1": 0.01, "l2": 0.1}),
    "no intercept": ("poisson", {"intercept": False, "l2": 0.1}),
    "groups": ("multinomial", {"l1": 0.05, "l2": 0.01, "groups": [0, 1, 0, 1, 5, 5, 5, 2]}),
}


def differences(function, x):
    return np.array([function(x + 1e-6 * unit) - function(x - 1e-6 * unit) for unit in np.eye(x.size)]) / 2e-6


@pytest.mark.parametrize("name", CASES)
def test_values_and_derivatives_match_dense_numpy(name):
    case = random_case(CASES[name][0], **CASES[name][1])
    at = fo.Evaluator(case.problem())
    x = np.random.default_rng(1).normal(0, 0.3, at.size)
    assert at.objective(x) == pytest.approx(case.objective(*at.split(x)), rel=1e-12)
    np.testing.assert_allclose(at.gradient(x), differences(lambda v: case.objective(*at.split(v)), x), atol=1e-8)
    np.testing.assert_allclose(at.hessian(x) @ np.eye(at.size), differences(at.gradient, x), atol=1e-8)
    batches = np.random.default_rng(2).permutation(120).reshape(-1, 4)
    np.testing.assert_allclose(np.mean([at.gradient(x, rows) for rows in batches], axis=0), at.gradient(x), atol=1e-13)
    assert at.gap(x) >= at.objective(x) - case.optimum


def test_points_are_in_the_units_of_shifted_and_scaled_columns():
    case = random_case("logistic")
    case = case.but(X=case.dense * np.arange(1, 9) + 50 * np.eye(8)[0])
    at = fo.Evaluator(fo.Problem(case.X, case.y, "logistic", fo.L2(0.1), standardize=True))
    case, x = case.but(l2=0.1, factors=case.X.var(axis=0)), np.random.default_rng(1).normal(0, 0.02, 9)
    assert at.objective(x) == pytest.approx(case.objective(x[:8], x[8]))
    assert at.objective(x, penalty=False) == pytest.approx(case.but(l2=0).objective(x[:8], x[8]))
    np.testing.assert_allclose(at.gradient(x), differences(lambda v: case.objective(v[:8], v[8]), x), rtol=1e-6)
    np.testing.assert_allclose(at.hessian(x) @ np.eye(9), differences(at.gradient, x), rtol=1e-5, atol=1e-7)


def test_another_solvers_answer_is_certified_tightly_even_at_a_kink():
    case = random_case("hinge", l2=0.05)
    at, (w, b) = fo.Evaluator(case.problem()), case.solution
    for point in (w, b), (1.01 * w, b):
        excess, bounds = case.objective(*point) - case.optimum, at.certify(point)
        assert bounds.least_gap - 1e-10 <= excess <= bounds.gap <= min(excess + 2e-9, at.gap(point))


def test_bad_points_and_rows():
    at = fo.Evaluator(random_case(l2=0.1, lower=0.0, intercept=False).problem())
    assert at.objective(-np.ones(8)) == at.gap(-np.ones(8)) == at.certify(-np.ones(8)).gap == math.inf
    for arguments, message in (
        ((np.ones(9),), r"must have shape \(8,\)"),
        (((np.ones(8), 1.0),), "fits no intercept"),
        ((np.ones(8), [120]), "rows must be from 0 to 119"),
        ((np.ones(8), [0.5]), "rows must be a list of at least one index"),
    ):
        with pytest.raises(ValueError, match=message):
            at.gradient(*arguments)


@pytest.mark.parametrize("solver", ["saga", "newton", "fista"])
def test_interleaved_steps_are_the_same_runs_as_solves(solver):
    problem = random_case("logistic", l2=0.05).problem()
    whole, errors = fo.solve(problem, solver, check_every=1), np.geterr()
    for epoch, (one, other) in enumerate(zip(fo.steps(problem, solver), fo.steps(problem, solver), strict=True), 1):
        assert one.objective == other.objective == whole.history.objective[epoch]
        assert np.geterr() == errors
    np.testing.assert_array_equal(one.coef, whole.coef)
    assert one.converged
    assert [step.status for step in fo.steps(problem, solver, max_epochs=2)] == ["running", "max_epochs"]


def bowl(x, centre):
    return np.sum(np.cosh(x - centre)) + (x[0] - x[1]) ** 2


def bowl_slopes(x, centre):
    return np.sinh(x - centre) + 2 * (x[0] - x[1]) * np.array([1.0, -1.0, 0.0])


def minimize(method, fun=bowl, **more):
    return optimize.minimize(fun, np.zeros(3), (np.array([1.0, -2.0, 3.0]),), method, **{"jac": bowl_slopes} | more)


@pytest.mark.parametrize("solver", ["gd", fo.FISTA(restart=False)])
@pytest.mark.parametrize("bounds", [None, [(None, -0.9), (-1, None), (0, 2)], optimize.Bounds(-0.2, 1)])
@pytest.mark.parametrize(
    "how", [{}, {"jac": None}, {"jac": True, "fun": lambda *given: (bowl(*given), bowl_slopes(*given))}]
)
def test_minimize_agrees_with_lbfgs(solver, bounds, how):
    ours, theirs = (
        minimize(fo.ScipyMethod(solver), bounds=bounds, **how),
        minimize("L-BFGS-B", bounds=bounds, tol=1e-14),
    )
    assert ours.success
    assert min(ours.nit, ours.nfev, ours.njev) > ours.status == 0
    np.testing.assert_allclose(ours.x, theirs.x, atol=1e-5)
    np.testing.assert_allclose(ours.jac, theirs.jac, atol=1e-4)


@pytest.mark.parametrize("valley", [optimize.rosen, lambda x: np.expm1(optimize.rosen(x) / 100)])
def test_minimize_reaches_an_optimum_of_zero_by_differences_alone(valley):
    answer = optimize.minimize(valley, [-1.2, 1], method=fo.ScipyMethod())
    assert answer.success
    np.testing.assert_allclose(answer.x, 1, atol=1e-6)


def test_minimize_differences_a_function_in_single_precision():
    answer = optimize.minimize(
        lambda x: float(np.float32(100 + np.sum((x - 1) ** 2) / 100)), [0, 0], method=fo.ScipyMethod()
    )
    assert answer.fun <= 100 * (1 + 1e-6)


@pytest.mark.parametrize("solver", ["auto", "gd", "subgradient"])
def test_minimize_calls_nothing_outside_its_bounds(solver):
    def root(x):
        return 1 + math.sqrt(x[0]) ** 3 + x[0] + 5 * (x[1] - x[0] - 1) ** 2

    how = {"bounds": [(0, None), (None, None)], "options": {"maxiter": 2e3}}
    answer = optimize.minimize(root, [5, -3], method=fo.ScipyMethod(solver), **how)
    assert answer.fun == pytest.approx(1, abs=1e-2 if solver == "subgradient" else 1e-6)


def test_minimize_takes_no_uphill_gradient_for_success():
    answer = minimize(fo.ScipyMethod(), jac=lambda *given: -bowl_slopes(*given), options={"maxiter": 100})
    assert not answer.success


def test_minimize_takes_callbacks_options_and_compiled_functions():
    def stop(intermediate_result):
        if intermediate_result.nit == 3:
            raise StopIteration

    method, points = fo.ScipyMethod("fista"), []
    short, stopped = minimize(method, callback=points.append, options={"maxiter": 3}), minimize(method, callback=stop)
    assert (short.status, stopped.status, short.success, stopped.success, len(points)) == (1, 99, False, False, 3)
    np.testing.assert_array_equal(points[-1], stopped.x)
    options = {"penalty": fo.L2(0.5), "convex": True}
    certified = minimize(method, numba.njit(bowl), jac=numba.njit(bowl_slopes), tol=1e-9, options=options)
    best = minimize("BFGS", lambda x, centre: bowl(x, centre) + x @ x / 4, jac=None).fun
    assert certified.fun - best <= certified.gap <= 1e-9 * certified.fun
    with pytest.raises(ValueError, match="takes no constraints"):
        minimize(method, constraints={"type": "eq", "fun": sum})
    with pytest.raises(TypeError, match="has no option 'gtol'"):
        minimize(method, options={"gtol": 1e-5})
