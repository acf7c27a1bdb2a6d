"""Users' penalties, given by value and prox alone, against cvxpy."""

import math
import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
from reference import random_case

import fastopt as fo


@dataclass
class Net(fo.SeparablePenalty):
    """The elastic net about a centre, and a factor that makes its prox wrong."""

    factors: Any
    l1: float = 0.0
    l2: float = 0.0
    lower: float = -math.inf
    centre: float = 0.0
    error: float = 1.0

    def value(self, j, w):
        return self.factors[j] * (self.l1 * abs(w - self.centre) + self.l2 * (w - self.centre) ** 2 / 2)

    def prox(self, j, v, step):
        step *= self.factors[j] * self.error
        size = max(abs(v - self.centre) - step * self.l1, 0) / (1 + step * self.l2)
        return max(self.centre + math.copysign(size, v - self.centre), self.lower)


@dataclass
class Pairs(fo.VectorPenalty):
    """The group lasso on neighbours, or with no strength the projection on a ball."""

    l1: float
    radius: float = math.inf
    error: float = 1.0

    def value(self, w):
        return self.l1 * np.linalg.norm(w.reshape(-1, 2), axis=1).sum()

    def prox(self, v, step):
        norms = np.sqrt(v[::2] ** 2 + v[1::2] ** 2).repeat(2)
        w = v * np.maximum(norms - step * self.l1 * self.error, 0) / np.maximum(norms, 1e-300)
        return w / max(np.sqrt(np.sum(w * w)) / self.radius, 1)


ONES, FACTORS = np.ones(8), np.array([1, 0, 2, 0.5, 1, 0, 3, 1])
SHAPES = [{"l1": 0.02}, {"l2": 0.03}, {"l1": 0.01, "l2": 0.02, "lower": -0.1}, {"l1": 0.02, "factors": FACTORS}]


def problem_of(case, penalty, **options):
    return fo.Problem(case.X, case.y, case.loss, penalty, sample_weight=case.weights, offset=case.offset, **options)


def check_run(case, penalty, solver):
    results = list(fo.steps(problem_of(case, penalty), solver))
    for result in results[:20]:
        case.check_claims(result)
    case.check_solved(results[-1])
    return results[-1]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(
    ("loss", "solver"),
    [("logistic", "auto"), ("logistic", "sdca"), ("logistic", "saga"), ("logistic", "fista")],
)
def test_a_separable_penalty_reaches_the_optimum_with_a_true_gap(loss, solver, shape):
    check_run(random_case(loss, weighted=True, **shape), Net(**{"factors": ONES} | shape), solver)


@pytest.mark.parametrize("solver", [fo.SGD(), fo.SGD(adagrad=True)], ids=["plain", "adagrad"])
def test_sgd_takes_one(solver):
    case = random_case("logistic", l1=0.01, l2=0.05)
    case.check_solved(fo.solve(problem_of(case, Net(ONES, 0.01, 0.05)), solver, tol=0.01), 0.01)


@pytest.mark.parametrize("solver", ["cd", "sdca", "saga"])
def test_a_penalty_centred_elsewhere_is_an_offset_even_on_an_empty_column(solver):
    case = random_case("logistic", l1=0.02)
    case = case.but(X=type(case.X)(case.dense * (np.arange(8) > 0)))
    result = fo.solve(problem_of(case, Net(ONES, 0.02, centre=0.3)), solver, tol=1e-10)
    moved = case.but(offset=case.X @ (0.3 * ONES))
    np.testing.assert_allclose(result.coef - 0.3, moved.solution[0], atol=1e-5)
    assert result.objective - moved.optimum <= result.gap + 1e-13


def test_a_vector_penalty_runs_in_the_proximal_solvers():
    case = random_case("logistic", weighted=True)
    assert check_run(case.but(l1=0.05, groups=np.arange(8) // 2), Pairs(0.05), "auto").solver == "fista"
    check_run(case.but(within=fo.L2Ball(0.4)), Pairs(0.0, 0.4), "gd")
    with pytest.raises(ValueError, match=r"cd needs .* penalty=Pairs.*'fista'"):
        fo.solve(problem_of(case, Pairs(0.05)), "cd")


def test_a_path_multiplies_the_penalty_from_where_it_holds_everything_still():
    case = random_case("logistic")
    problem = pickle.loads(pickle.dumps(problem_of(case, Net(ONES, 0.5))))
    ours, theirs = (fo.path(one, n_points=5) for one in (problem, problem_of(case, fo.L1(1))))
    np.testing.assert_allclose(ours.strengths / 2, theirs.strengths, rtol=1e-3)
    np.testing.assert_allclose(ours.objective, theirs.objective, rtol=1e-3)


@pytest.mark.parametrize(
    ("penalty", "error", "message"),
    [
        (Net(ONES, 0.1, error=1.001), ValueError, "Net.prox does not minimise"),
        (Net(ONES, l2=0.1, error=0.99), ValueError, "Net.prox does not minimise"),
        (Net(ONES, l2=-0.1), ValueError, "Net.value must never be negative"),
        (Net(ONES[:7], 0.1), ValueError, "too few values for 8 features"),
        (Pairs(0.1, error=1.1), ValueError, "Pairs.prox does not minimise"),
        (fo.SeparablePenalty(), TypeError, r"needs a plain method value\(self, j, w\)"),
    ],
)
def test_the_checker_names_the_fault(penalty, error, message):
    with pytest.raises(error, match=message):
        fo.verify_penalty(penalty, 8)


def test_the_classes_of_a_feature_share_its_term():
    case = random_case("multinomial", l1=0.02, l2=0.1, factors=FACTORS)
    ours, theirs = (fo.Evaluator(one) for one in (problem_of(case, Net(FACTORS, 0.02, 0.1)), case.problem()))
    x, v = np.random.default_rng(0).standard_normal((2, ours.size))
    assert ours.objective(x) == pytest.approx(case.objective(*ours.split(x)))
    np.testing.assert_allclose(ours.gradient(x), theirs.gradient(x), atol=1e-9)
    np.testing.assert_allclose(ours.hessian(x) @ v, theirs.hessian(x) @ v, atol=1e-5)


def test_bounds_cannot_be_standardised():
    with pytest.raises(ValueError, match="cannot take standardize=True"):
        problem_of(random_case(), Net(ONES, lower=1.0), standardize=True)


def test_adagrad_leaves_the_intercept_unpenalised():
    X = np.random.default_rng(0).standard_normal((50, 3))
    problem = fo.Problem(X, np.full(50, 7.0) + X[:, 0], penalty=Net(np.ones(3), l1=100.0))
    *_, result = fo.steps(problem, fo.SGD(adagrad=True), max_epochs=50)
    assert result.intercept == pytest.approx(7 + X[:, 0].mean(), abs=0.1)
