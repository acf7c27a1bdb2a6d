"""`pdhg` where its block shrinks, is shared among threads, and takes over from or hands over to other solvers."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
from reference import KINKED, Case, noisy_targets
from scipy.optimize import linprog, nnls

import fastopt as fo
from fastopt.data.columns import block_of
from fastopt.data.matrix import Matrix
from fastopt.data.rows import Affine
from fastopt.threads import Threads


def on_text(loss, n_rows=1500, n_columns=600, seed=0, **settings):
    X = fo.datasets.documents(n_rows, n_columns, 12, seed=seed)
    return Case(X, fo.datasets.planted_targets(X, loss, seed=seed), loss, **settings)


def solvers_in_turn(problem, **options):
    names = []
    result = fo.solve(problem, callback=lambda so_far: names.append(so_far.solver), **options)
    return result, [name for name, _ in itertools.groupby(names)]


@pytest.mark.parametrize("loss", KINKED)
@pytest.mark.parametrize("penalty", [{"l1": 2e-4}, {"l2": 2e-5}, {"l1": 1e-4, "lower": 0.0, "upper": 2.0}], ids=str)
def test_auto_turns_to_it_where_many_coefficients_are_free(loss, penalty):
    case = on_text(loss, **penalty)
    result, names = solvers_in_turn(case.problem())
    case.check_solved(result)
    assert "pdhg" in names


def test_auto_stays_with_cd_where_few_are():
    assert solvers_in_turn(on_text("quantile", l1=3e-3).problem())[1] == ["cd"]


def test_auto_hands_collinear_columns_back_to_newton():
    rng = np.random.default_rng(0)
    base = rng.random((600, 80)) * (rng.random((600, 80)) < 0.1)
    X = np.c_[base, base * (1 + 1e-4 * rng.standard_normal(base.shape))]
    case = Case(sp.csr_array(X), noisy_targets(X, "quantile", rng), "quantile", l2=1e-12)
    result, names = solvers_in_turn(case.problem())
    assert (names, result.converged) == (["pdhg", "newton"], True)
    assert case.objective(result.coef, result.intercept) <= case.objective(*case.solution[:2]) * (1 + 1e-6)


def test_auto_hands_back_by_its_rate_where_a_direct_solve_is_dear():
    case, rng = on_text("hinge", 3000, 2000, l2=1e-4), np.random.default_rng(0)
    before = rng.uniform(2e4, 8e4, 3000)
    case = case.but(X=sp.hstack([case.X, np.c_[before, before + rng.normal(10 * case.y, 20)]], format="csr"))
    result, names = solvers_in_turn(case.problem(), max_epochs=150)
    assert (names[-2:], result.converged) == (["pdhg", "newton"], True)


@pytest.mark.parametrize(("shape", "solver"), [((300, 100), "pdhg"), ((40, 200), "pdhg"), ((70_000, 20), "cd")])
def test_auto_starts_with_it_on_a_dense_linear_programme_unless_the_rows_are_short(shape, solver):
    X = (rng := np.random.default_rng(0)).standard_normal(shape)
    case = Case(X, noisy_targets(X, "quantile", rng), "quantile", l1=1e-3)
    result, names = solvers_in_turn(case.problem())
    assert (names, result.converged) == ([solver], True)
    if solver == "pdhg":
        case.check_solved(result)


@pytest.mark.parametrize(("loss", "names"), [("squared_hinge", ["cd", "pdhg"]), ("logistic", ["cd"])])
def test_auto_turns_to_it_where_cd_crawls_towards_an_exact_fit(loss, names):
    X = (rng := np.random.default_rng(0)).standard_normal((60, 400))
    case = Case(X, noisy_targets(X, loss, rng), loss, l2=1e-3, lower=0.0)
    result, found = solvers_in_turn(case.problem(), max_epochs=100)
    case.check_solved(result)
    assert found == names


def test_auto_turns_to_it_where_least_squares_has_more_free_coefficients_than_rows():
    rng = np.random.default_rng(0)
    case = Case(rng.standard_normal((100, 600)), rng.standard_normal(100), l2=1e-3, lower=0.0, intercept=False)
    result, names = solvers_in_turn(case.problem())
    best = nnls(np.r_[case.X, np.sqrt(100 * case.l2) * np.eye(600)], np.r_[case.y, np.zeros(600)])[0]
    assert 0 <= case.objective(result.coef, 0) - case.objective(best, 0) <= result.gap <= 1e-6 * result.objective
    assert names == ["cd", "pdhg"]


def test_zeros_are_those_of_the_linear_programmes_vertex():
    case = on_text("quantile", 800, 300, l1=4e-4, intercept=False)
    X, (n_rows, n_columns), eye = case.X, case.X.shape, sp.eye_array(800)
    costs = np.r_[np.full(2 * n_columns, case.l1), np.repeat([0.3, 0.7], n_rows) / n_rows]
    vertex = linprog(costs, A_eq=sp.hstack([X, -X, eye, -eye]), b_eq=case.y).x
    expected, result = vertex[:n_columns] - vertex[n_columns : 2 * n_columns], case.solve("pdhg", tol=1e-10)
    np.testing.assert_array_equal(result.coef != 0, expected != 0)
    np.testing.assert_allclose(result.coef, expected, atol=1e-5)


def test_threads_reach_the_same_optimum_with_the_same_bits_each_time():
    X = fo.datasets.documents(12_000, 2000, 40)
    problem = fo.Problem(X, fo.datasets.planted_targets(X, "hinge"), "hinge", fo.L2(1e-4))
    shared, again, ascent = (fo.solve(problem, solver, n_threads=3) for solver in ("pdhg", "pdhg", "sdca"))
    assert shared.coef.tobytes() == again.coef.tobytes()
    assert -shared.gap <= ascent.objective - shared.objective <= ascent.gap


@pytest.mark.parametrize("layout", [sp.csr_array, sp.csc_array, np.array, np.asfortranarray])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_block_reads_as_that_part_of_the_matrix(layout, scaled):
    rng = np.random.default_rng(1)
    X, factors = rng.random((30, 20)) * (rng.random((30, 20)) < 0.3), rng.random(20)
    matrix = Matrix.over(layout(X))
    if scaled:
        matrix, X = matrix.transformed(Affine(np.zeros(20), factors)), X * factors
    for _ in range(20):
        rows, columns = (np.sort(rng.choice(size, rng.integers(1, size + 1), replace=False)) for size in X.shape)
        w = rng.standard_normal(columns.size)
        np.testing.assert_allclose(block_of(matrix, rows, columns).times(w, Threads.of(1)), X[rows][:, columns] @ w)
