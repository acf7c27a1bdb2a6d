"""Regularisation paths."""

import matplotlib.figure
import numpy as np
import pytest
from reference import LOSSES, random_case

import fastopt as fo

SHAPES = {
    "plain": {},
    "no intercept": {"intercept": False},
    "weighted": {"weighted": True},
    "non-negative": {"weighted": True, "lower": 0.0},
    "factors": {"factors": np.array([0, 2, 1, 0.5, np.inf, 1, 0, 3])},
    "elastic net": {"l2": 2.0},
    "groups": {"groups": np.arange(8) // 3},
}


def at(case, strength):
    return case.but(l1=strength, l2=case.l2 / case.l1 * strength) if case.l1 else case.but(l2=strength)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("loss", LOSSES)
def test_the_path_starts_exactly_where_coefficients_leave_zero(loss, shape):
    case = random_case(loss, l1=1.0, **SHAPES[shape])
    path, penalised = fo.path(case.problem(), n_points=1), np.broadcast_to(case.factors, 8) > 0
    assert not path.coef[0][penalised].any()
    top = path.strengths[0]
    assert np.abs(at(case, 1.001 * top).solution[0][penalised]).max() < 1e-6
    assert np.abs(at(case, 0.99 * top).solution[0][penalised]).max() > 1e-5


@pytest.mark.parametrize(
    ("loss", "penalty", "solver"),
    [
        ("squared", {"l1": 1.0}, "auto"),
        ("squared", {"l1": 1.0}, "saga"),
        ("logistic", {"l1": 1.0, "l2": 0.5}, "auto"),
        ("logistic", {"l2": 1.0}, "auto"),
        ("logistic", {"l2": 1.0}, "sdca"),
        ("hinge", {"l2": 1.0}, "auto"),
        ("quantile", {"l1": 1.0}, "auto"),
        ("multinomial", {"l1": 1.0, "groups": np.arange(8)}, "auto"),
    ],
)
def test_every_point_is_certified(loss, penalty, solver):
    case = random_case(loss, weighted=True, **penalty)
    path = fo.path(case.problem(), solver, n_points=6)
    assert path.converged
    assert (np.diff(path.strengths) < 0).all()
    for k, result in enumerate(path):
        at(case, path.strengths[k]).check_solved(result)
        np.testing.assert_array_equal(path.coef[k], result.coef)
        np.testing.assert_array_equal(path.intercept[k], result.intercept)
        assert (path.objective[k], path.gap[k]) == (result.objective, result.gap)


def test_an_l2_path_starts_near_the_null_model():
    case = random_case(l2=1.0)
    assert 0.985 < fo.path(case.problem(), n_points=1).objective[0] / (case.y.var() / 2) < 0.999


def test_given_strengths_keep_their_order():
    case, strengths = random_case(l1=1.0), [0.01, 0.3, 0.0, 0.1]
    path = fo.path(case.problem(), strengths=strengths)
    assert path.strengths.tolist() == strengths
    for strength, result in zip(strengths, path, strict=True):
        case.but(l1=strength).check_solved(result)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_long_lasso_path_keeps_true_certificates(shape):
    case = random_case(l1=1.0, **SHAPES[shape])
    path = fo.path(case.problem(), n_points=400)
    for k in range(32, 400, 34):
        at(case, path.strengths[k]).check_solved(path[k])


def test_a_slice_is_a_path():
    path = fo.path(random_case(l1=1.0).problem(), n_points=5)
    np.testing.assert_array_equal(path[1:3].coef, path.coef[1:3])
    assert path[::-1][0].objective == path[-1].objective


def test_a_warm_start_is_not_an_option():
    with pytest.raises(TypeError, match="path has no option 'warm_start'"):
        fo.path(random_case(l1=1.0).problem(), warm_start=None)


def test_warm_starts_save_passes():
    case = random_case(shape=(300, 2000), density=0.05, l1=1.0)
    path = fo.path(case.problem(), n_points=30)
    cold = [at(case, strength).solve() for strength in path.strengths]
    assert sum(result.history.passes[-1] for result in path) < sum(result.history.passes[-1] for result in cold)


def test_points_that_stop_short_give_one_warning():
    with pytest.warns(fo.ConvergenceWarning, match="4 of 5 points did not converge") as caught:
        path = fo.path(random_case(l1=1.0).problem(), n_points=5, max_epochs=0)
    assert (len(caught), path.converged) == (1, False)


def test_the_plot_has_a_line_for_each_coefficient_that_moves():
    path = fo.path(random_case(l1=1.0).problem(), n_points=10, min_ratio=0.3)
    lines = path.plot(matplotlib.figure.Figure().subplots()).get_lines()
    assert {tuple(line.get_ydata()) for line in lines} == {tuple(w) for w in path.coef.T if w.any()}


@pytest.mark.parametrize(
    ("penalty", "options", "message"),
    [
        ({}, {}, "a path needs a penalty with a strength"),
        ({"l1": 1}, {"strengths": [1, -1]}, r"strengths\[1\] is -1"),
        ({"l1": 1}, {"strengths": []}, "number of strengths must be at least 1"),
        ({"l1": 1}, {"n_points": 10**9}, "n_points must be"),
        ({"l1": 1}, {"min_ratio": 2}, "min_ratio must be"),
    ],
)
def test_bad_paths_are_refused(penalty, options, message):
    with pytest.raises(ValueError, match=message):
        fo.path(random_case(**penalty).problem(), **options)


@pytest.mark.parametrize(
    ("terms", "options"),
    [({}, {}), ({"lower": 0}, {}), ({"l2": 2}, {"standardize": True}), ({}, {"fit_intercept": False})],
)
def test_tall_least_squares_takes_no_epochs_on_the_data(terms, options):
    rng, far = np.random.default_rng(0), 50 * options.get("fit_intercept", True)
    X, (weights, offset) = rng.standard_normal((300, 6)) * [1, 2, 1, 5, 1, 1], rng.random((2, 300))
    X[:, 2] += far
    y, penalty = X @ rng.standard_normal(6) + rng.random(300), fo.ElasticNet(**{"l1": 1, "l2": 0} | terms)
    problem = fo.Problem(X, y, "squared", penalty, sample_weight=weights, offset=offset, **options)
    path, exact = fo.path(problem, n_points=11), fo.path(problem, "cd", n_points=11, tol=1e-12)
    assert path.converged
    assert not path.epochs.any()
    assert (path.objective - path.gap <= exact.objective * (1 + 1e-12)).all()
    assert np.allclose(path.objective, exact.objective, rtol=1e-6)
    ours, best = ((y - offset - p.coef @ X.T - p.intercept[:, None]) ** 2 @ weights for p in (path, exact))
    assert np.allclose(ours, best, rtol=1e-2)
