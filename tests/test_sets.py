"""The L2 ball, the L1 ball and the simplex."""

import numpy as np
import pytest
import scipy.sparse as sp
from reference import LOSSES, random_case

import fastopt as fo
from fastopt.penalties.protocol import feasible, reach

KINDS = fo.L2Ball, fo.L1Ball, fo.Simplex


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("loss", LOSSES)
def test_auto_solves_with_a_gap_whether_or_not_the_set_binds(loss, kind):
    for size in () if (loss, kind) == ("multinomial", fo.Simplex) else (0.01, 0.5, 50):
        case = random_case(loss, weighted=size < 1, intercept=size > 0.1, within=kind(size))
        case.check_solved(result := case.solve())
        assert result.status == "gap"
        assert result.history.epochs[-1] < 40


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("loss", ["squared", "logistic", "hinge"])
def test_wide_and_unscaled_data(loss, kind):
    narrow = random_case(loss, within=kind(1))
    for case in (
        random_case(loss, (40, 150), within=kind(0.3)),
        narrow.but(X=sp.csr_array(narrow.dense * np.logspace(-3, 3, 8))),
    ):
        case.check_solved(case.solve("cd"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_warm_start_and_constant_targets(kind):
    case = random_case(within=kind(0.5))
    assert case.solve(warm_start=case.solve(tol=1e-9)).history.epochs[-1] == 0
    case.check_solved(case.solve(warm_start=(np.arange(8.0), 3.0)))
    assert case.but(y=np.full(120, 7.0)).solve().converged


@pytest.mark.parametrize("kind", KINDS)
def test_a_projection_is_the_nearest_feasible_point(kind):
    rng = np.random.default_rng(0)
    for size, spread in zip(rng.integers(1, 40, 200), 10.0 ** rng.integers(-3, 4, 200), strict=True):
        bound, v = kind(2).bind(size, 1, None), np.round(rng.standard_normal(size), 1) * spread
        w = feasible(bound, v)
        pull = v - w  # no feasible point lies further along it
        support = 2 * {fo.L2Ball: np.linalg.norm(pull), fo.L1Ball: np.abs(pull).max(), fo.Simplex: pull.max()}[kind]
        assert support <= pull @ w + 1e-12 * max(spread, 1)
        np.testing.assert_allclose(random_case(within=kind(2))._inside(w), w, atol=1e-13)
        vertices = 2 * np.r_[np.eye(size), (kind is fo.Simplex or -1) * np.eye(size)]
        furthest = 2 + np.linalg.norm(w) if kind is fo.L2Ball else np.linalg.norm(vertices - w, axis=1).max()
        assert reach(bound, w) == pytest.approx(furthest, abs=1e-7)


def test_huge_values_lose_no_digits_of_a_projection():
    np.testing.assert_array_equal(feasible(fo.Simplex().bind(3, 1, None), np.array([1e30, 1e30, -1e30])), [0.5, 0.5, 0])


def test_a_ball_bounds_the_standardised_coefficients():
    case = random_case(within=fo.L1Ball(0.3))
    deviations = case.dense.std(axis=0)
    result = fo.solve(case.problem(standardize=True), tol=1e-12)
    np.testing.assert_allclose(result.coef * deviations, case.but(X=case.dense / deviations).solution[0], atol=1e-5)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: fo.L2Ball(0), "radius must be at least"),
        (lambda: fo.Simplex(np.nan), "total must be at least"),
        (lambda: random_case("multinomial", within=fo.Simplex()).problem(), "cannot take the multinomial"),
        (lambda: random_case(within=fo.Simplex()).problem(standardize=True), "cannot take standardize"),
        (lambda: random_case(within=fo.L1Ball(1)).solve("saga"), "saga needs a penalty that is a sum"),
        (lambda: fo.path(random_case(within=fo.L1Ball(1)).problem()), "needs a penalty with a strength"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
