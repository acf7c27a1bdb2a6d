"""Every solver against cvxpy, on every loss and penalty that it takes."""

import itertools

import numpy as np
import pytest
from reference import KINKED, LOSSES, SOLVERS, random_case, solvers_for

import fastopt as fo

PENALTIES = {
    "none": {},
    "l2": {"l2": 0.05},
    "weak l2": {"l2": 1e-5},
    "l1": {"l1": 0.02},
    "elastic net": {"l1": 0.01, "l2": 0.03},
    "l2 factors": {"l2": 0.05, "factors": np.array([1, 0, 2, 0.5, 1, 0, 3, 1])},
    "l1 factors": {"l1": 0.02, "factors": np.array([1, 0, 2, np.inf, 1, 0.1, np.inf, 1])},
    "non-negative": {"lower": 0.0},
    "non-negative l1": {"l1": 0.01, "lower": 0.0},
    "box": {"lower": -0.1, "upper": 0.2},
    "bounds that exclude 0": {
        "l1": 0.01,
        "l2": 0.01,
        "lower": np.linspace(-1, 0.3, 8),
        "upper": np.linspace(-0.1, 1, 8),
    },
    "groups": {"l1": 0.04, "groups": [0, 1, 0, 1, 5, 5, 5, 2]},
    "groups with factors": {"l1": 0.03, "l2": 0.01, "groups": [0, 1, 0, 1, 5, 5, 5, 2], "factors": [1, 0, np.inf, 2]},
}


@pytest.mark.parametrize("variant", [{"intercept": False}, {"weighted": True}], ids=["bare", "weighted"])
@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("loss", LOSSES)
def test_solvers_reach_the_optimum_or_refuse_by_name(loss, penalty, variant):
    case = random_case(loss, **variant, **PENALTIES[penalty])
    for solver in SOLVERS:
        if not case.suits(solver):
            with pytest.raises(ValueError, match=rf"{solver} needs .*; use solver='auto' or "):
                case.solve(solver)
            continue
        result = case.solve(solver)
        case.check_solved(result)
        assert result.solver == solver or (solver == "auto" and result.solver in SOLVERS[1:])


@pytest.mark.parametrize("penalty", ["l2", "l1", "elastic net"])
@pytest.mark.parametrize("loss", ["squared", "logistic", "hinge", "multinomial"])
def test_more_columns_than_rows(loss, penalty):
    case = random_case(loss, (40, 150), density=0.15, **PENALTIES[penalty])
    for solver in solvers_for(case):
        case.check_solved(case.solve(solver, max_epochs=30_000))  # a lasso this near to interpolating is slow for SAGA


@pytest.mark.parametrize("loss", KINKED)
def test_dual_ascent_settles_on_a_kink_under_a_weak_penalty(loss):
    case = random_case(loss, (1000, 200), density=0.05, l2=1e-4)
    case.check_solved(case.solve("sdca", max_epochs=2000))


SETTINGS = [
    *(
        kind(sampling=sampling)
        for kind in (fo.SAGA, fo.SAG, fo.SVRG)
        for sampling in ("uniform", "shuffled", "importance")
    ),
    fo.SVRG(snapshot="mean"),
    fo.SVRG(snapshot="random"),
    fo.SVRG(inner_steps=500),
    fo.SAGA(step=0.05),
    fo.SDCA(accelerate=False),
    fo.SDCA(shrink=False),
]


@pytest.mark.parametrize("settings", SETTINGS, ids=repr)
def test_every_setting_reaches_the_optimum(settings):
    case = random_case("logistic", weighted=True, l2=0.02, l1=0 if isinstance(settings, fo.SAG) else 0.01)
    case.check_solved(case.solve(settings))


@pytest.mark.parametrize(
    ("solver", "penalty"),
    [
        *itertools.product(["auto", "cd"], ["l1", "non-negative", "groups"]),
        ("newton", "l1"),
        ("newton", "non-negative"),
    ],
)
def test_zeros_are_exact(solver, penalty):
    case = random_case(**PENALTIES[penalty])
    case = case.but(l1=5 * case.l1)
    zeros = np.abs(case.solution[0]) < 1e-7
    assert 0 < zeros.sum() < zeros.size
    np.testing.assert_array_equal(case.solve(solver).coef == 0, zeros)


def test_the_default_groups_drop_a_feature_from_all_classes():
    case = random_case("multinomial", l1=0.05, groups=np.arange(8))
    result = fo.solve(fo.Problem(case.X, case.y, "multinomial", fo.GroupLasso(0.05)))
    case.check_solved(result)
    assert set(np.count_nonzero(result.coef, axis=1)) == {0, 3}


def test_acceleration_saves_passes_under_a_weak_penalty():
    case = random_case("logistic", (400, 30), l2=2e-5)
    fast, plain = (case.solve(fo.SDCA(accelerate=on)).history.passes[-1] for on in (True, False))
    assert fast < plain / 2


def test_shrinking_saves_passes_on_an_svm():
    X = fo.datasets.documents(6000, 2000, 30)
    problem = fo.Problem(X, fo.datasets.planted_targets(X, "hinge"), "hinge", fo.L2(1 / 6000))
    shrunk, plain = (fo.solve(problem, fo.SDCA(shrink=on)).history.passes[-1] for on in (True, False))
    assert shrunk < plain / 1.5
