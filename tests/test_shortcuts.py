"""Leaving out empty columns, and starting from a Gram matrix, must not show in the answers."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from reference import random_case

import fastopt as fo
from fastopt import linear_model as lm
from fastopt.cli import main
from fastopt.data.columns import Columns

RNG = np.random.default_rng(0)
DENSE = RNG.standard_normal((100, 3))
Y = DENSE @ [1.0, -2.0, 0.5] + RNG.standard_normal(100)
HASHED = sp.hstack([sp.csr_array((100, 40_000)), sp.csr_array(DENSE)], "csr")


def ridge(targets, strength):
    centred = DENSE - DENSE.mean(axis=0)
    coef = np.linalg.solve(centred.T @ centred / 100 + strength * np.eye(3), centred.T @ targets / 100)
    return coef, targets.mean(axis=0) - DENSE.mean(axis=0) @ coef


def stray_model():
    """The optimum under L2(0.1), but for a coefficient on an empty column that adds 5, and its objective."""
    coef, intercept = ridge(Y, 0.1)
    whole = np.r_[10.0, np.zeros(39_999), coef]
    return whole, intercept, np.mean((DENSE @ coef + intercept - Y) ** 2) / 2 + 0.05 * whole @ whole


def test_a_points_certificate_counts_its_coefficients_on_empty_columns():
    coef, intercept, _ = stray_model()
    bounds = fo.Evaluator(fo.Problem(HASHED, Y, penalty=fo.L2(0.1))).certify(np.append(coef, intercept))
    assert_allclose([bounds.gap, bounds.least_gap], 5)


def test_no_epochs_keep_a_start_on_empty_columns():
    coef, intercept, objective = stray_model()
    with pytest.warns(fo.ConvergenceWarning):
        result = fo.solve(fo.Problem(HASHED, Y, penalty=fo.L2(0.1)), warm_start=(coef, intercept), max_epochs=0)
    assert_array_equal(result.coef, coef)
    assert result.objective == pytest.approx(objective)


def test_a_path_with_empty_columns_goes_on_to_a_strength_of_zero():
    path = fo.path(fo.Problem(HASHED, Y, penalty=fo.L1(1)), strengths=[0.1, 0.01, 0], tol=1e-10)
    assert_allclose(path.coef[-1], np.r_[np.zeros(40_000), ridge(Y, 0)[0]], atol=1e-6)


def test_folds_share_one_copy_of_the_columns_that_are_not_empty(monkeypatch):
    used, fetch = set(), Columns.fetch
    monkeypatch.setattr(Columns, "fetch", lambda self, *given: used.add(self) or fetch(self, *given))
    fo.cross_validate(fo.Problem(HASHED, Y, penalty=fo.L1(1)), "cd", strengths=[0.1], n_threads=1)
    assert len(used) == 1


@pytest.mark.parametrize("model", [lm.Ridge(10), lm.ElasticNet(0.1 + 1e-9, l1_ratio=1e-8, tol=1e-10)])
def test_memory_is_linear_in_the_number_of_targets(model):
    targets = np.random.default_rng(1).standard_normal((100, 1000))
    model.fit(DENSE, targets[:, :2])
    tracemalloc.start()
    model.fit(DENSE, targets)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 1000**2
    coef, intercepts = ridge(targets, 0.1)
    assert_allclose(model.coef_, coef.T, atol=1e-5)
    assert_allclose(model.intercept_, intercepts, atol=1e-5)


def test_the_command_keeps_empty_columns_that_can_take_up_a_simplex(tmp_path):
    case, data, model = random_case("logistic"), str(tmp_path / "wide.svm"), str(tmp_path / "model")
    X = case.X
    fo.write_libsvm(data, sp.csr_array((X.data, X.indices * 5000, X.indptr), (120, 40_000)), case.y)
    assert main(["fit", data, "-o", model, "--penalty", "simplex:50", "--tol", "1e-4"]) == 0
    with_slack = case.but(X=sp.hstack([X, np.zeros((120, 1))], "csr"), within=fo.Simplex(50))
    assert fo.load_model(model).result.objective == pytest.approx(with_slack.optimum, rel=1e-4)
