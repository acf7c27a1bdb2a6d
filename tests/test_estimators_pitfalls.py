"""Faults that users of other solvers have met, through the estimators."""

import _thread
import gc
import multiprocessing
import pickle
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from reference import random_case
from sklearn.base import clone, is_classifier
from test_estimators_api import KINDS, X, Y, quick

import fastopt as fo
from fastopt import linear_model as lm

CSR = sp.csr_array(X)
EXACT = [kind for kind in KINDS if "SGD" not in kind.__name__]
PLAIN = [kind for kind in EXACT if "CV" not in kind.__name__]
SQUARED = [lm.Ridge, lm.Lasso, lm.ElasticNet, lm.LassoCV, lm.ElasticNetCV]
LABELS = np.repeat([1, 0], [90, 10])


def tight(kind):
    """A loss with a kink cannot be certified as finely, and SGD keeps its own rule."""
    tol = 1e-8 if kind in (lm.LinearSVR, lm.QuantileRegressor) else 1e-13
    return quick(kind, tol=tol) if kind in EXACT else quick(kind)


def assert_same_model(one, other, atol=1e-5):
    assert_allclose(one.coef_, other.coef_, atol=atol, rtol=0)
    assert_allclose(one.intercept_, other.intercept_, atol=atol, rtol=0)


@pytest.mark.parametrize(
    "model", [lm.LogisticRegression(tol=1e-12), lm.SGDClassifier("log_loss", alpha=0.01, tol=None)]
)
def test_one_huge_weight_is_that_row_repeated(model):
    weights, y = np.r_[1000, np.ones(39, int)], Y[:40] > 0
    model = clone(model).set_params(random_state=0, max_iter=300)
    repeated = clone(model).fit(X[:40].repeat(weights, axis=0), y.repeat(weights))
    assert model.fit(X[:40], y, sample_weight=weights).objective_ == pytest.approx(repeated.objective_, rel=0.02)


def test_weights_reach_the_hinge():
    model = lm.LinearSVC(loss="hinge", C=0.25, fit_intercept=False, tol=1e-12).fit([[1], [1]], [1, -1], [3, 1])
    assert_allclose(model.coef_, 0.5)


@pytest.mark.parametrize("kind", [lm.LogisticRegression, lm.LinearSVC])
@pytest.mark.parametrize("weight", [5, 0])
def test_balanced_class_weights_count_sample_weights(kind, weight):
    y = np.repeat(["a", "b", "c", "d"], 10)
    weights = np.where(y == "b", weight, 1)
    model = kind(class_weight="balanced", tol=1e-13)
    repeated = clone(model).fit(X[:40].repeat(weights, axis=0), y.repeat(weights))
    assert_same_model(model.fit(X[:40], y, weights), repeated)
    assert_array_equal(model.classes_, repeated.classes_)
    if not weight:
        assert_same_model(kind(class_weight={"b": 0}, tol=1e-13).fit(X[:40], y), repeated)


@pytest.mark.parametrize("positive", [False, True])
def test_the_grid_starts_at_the_top_of_the_path(positive):
    weights, y = np.arange(120.0) ** 2, X[:, 0] - 3 * X[:, 1]
    top = lm.LassoCV(alphas=3, positive=positive).fit(CSR, y, weights).alphas_[0]
    assert not lm.Lasso(1.001 * top, positive=positive).fit(CSR, y, weights).coef_.any()
    assert lm.Lasso(0.99 * top, positive=positive).fit(CSR, y, weights).coef_.any()


@pytest.mark.parametrize("kind", [*SQUARED, lm.LinearSVR, lm.QuantileRegressor, lm.SGDRegressor])
def test_a_shift_of_the_targets_moves_only_the_intercept(kind):
    centred, y, model = X - X.mean(axis=0), 500 + random_case().y, tight(kind)
    dense, shifted = clone(model).fit(centred, y), model.fit(sp.csr_array(centred), y + 100)
    shifted.intercept_ -= 100
    assert_same_model(dense, shifted, 1e-4)


def test_a_huge_penalty_gives_the_null_model():
    for model in (lm.LogisticRegression(C=1e-12), lm.LogisticRegressionCV(Cs=[1e-12])):
        assert_allclose(np.append(model.fit(X[:100], LABELS).coef_, model.intercept_), [0] * 8 + [np.log(9)], atol=1e-6)
    streamed = lm.SGDRegressor(alpha=1e12, random_state=0).partial_fit(np.tile(X, (20, 1)), np.tile(Y, 20))
    assert_allclose(streamed.coef_, 0, atol=1e-9)
    assert_allclose(streamed.intercept_, Y.mean(), atol=0.05)


@pytest.mark.parametrize("solver", ["auto", "saga"])
def test_standing_still_is_not_convergence(solver):
    for seed in range(200):
        model = lm.ElasticNet(0.4, solver=solver, random_state=seed).fit([[-2.0], [0], [0], [2]], [-1, 0, 0, 1])
        assert_allclose(model.coef_, 4 / 11, atol=1e-3)


@pytest.mark.parametrize("model", [lm.Lasso(0.05), lm.SGDRegressor(penalty="l1", alpha=0.05, random_state=0)])
def test_the_tolerance_has_no_units(model):
    small = clone(model).set_params(alpha=0.05e-6).fit(X, Y * 1e-6)
    assert_allclose(small.coef_, clone(model).fit(X, Y).coef_ * 1e-6, rtol=1e-5)


@pytest.mark.parametrize("kind", PLAIN)
def test_the_error_follows_tol(kind):
    best = tight(kind).fit(X, Y)
    for tol in np.geomspace(1e-4, best.tol, 3):
        assert np.all(quick(kind, tol=tol).fit(X, Y).objective_ <= best.objective_ * (1 + tol))


@pytest.mark.parametrize("kind", [*SQUARED, lm.LinearSVR, lm.QuantileRegressor, lm.SGDRegressor])
@pytest.mark.parametrize(("data", "level"), [(X, 0), (X, 7), (sp.csr_array(X.shape), 7)])
def test_an_exact_fit_converges(kind, data, level):
    model = quick(kind).fit(data, np.full(120, level))
    assert model.converged_
    assert not model.coef_.any()
    assert model.intercept_ == level


def test_no_penalty():
    y = random_case().y
    wanted = np.linalg.lstsq(np.c_[X, np.ones(120)], y, rcond=None)[0][:-1]
    for model in (lm.Ridge(0), lm.Lasso(0)):
        assert model.fit(CSR, y).converged_
        assert_allclose(model.coef_, wanted, atol=1e-5)
    assert_allclose(lm.SGDRegressor(penalty=None, tol=None, random_state=0).fit(CSR, y).coef_, wanted, atol=0.02)


def test_poisson_does_not_overflow_even_from_a_warm_start():
    column, y = np.repeat([[0.0], [2000]], 2, axis=0), [1, 3, 5, 7]
    model = lm.PoissonRegressor(alpha=0, warm_start=True).fit(column / 2000, y)
    assert_allclose(model.fit(column, y).predict(column), [2, 2, 6, 6], rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_extreme_values_give_a_finite_answer_or_an_error(kind):
    lone = np.zeros_like(X)
    lone[0, 0] = 1e-200
    assert np.isfinite(quick(kind).fit(lone, Y).coef_).all()
    lone[0, 0] = 1e120
    with pytest.raises(ValueError, match="at most 1e"):
        quick(kind).fit(lone, Y)


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("model", [lm.Ridge(1e-8), lm.Lasso(1e-7, precompute=True), lm.LassoCV(alphas=[1e-7, 1])])
def test_offset_and_unscaled_columns(model, form):
    data = np.c_[1e9 + np.linspace(0, 50, 120), X[:, 0] * 1e-3, X[:, 1] * 1e3]
    y = (data - [1e9, 0, 0]) @ [3, 1e3, 1e-3] + X[:, 2] / 10
    assert_allclose(clone(model).fit(form(data), y).coef_, [3, 1e3, 1e-3], rtol=0.03)


def test_float32_sums_do_not_drift():
    rng = np.random.default_rng(0)
    column = (rng.random((2_000_000, 1)) < 0.999).astype(np.float32)
    y = 2 * column[:, 0] + rng.standard_normal(len(column), np.float32)
    assert_same_model(lm.Ridge().fit(column, y), lm.Ridge().fit(column.astype(float), y.astype(float)), 1e-9)


@pytest.mark.parametrize(("bad", "rate"), [(np.nan, "optimal"), (1e300, "optimal"), (1e99, "constant")])
@pytest.mark.parametrize("copies", [1, 10])
def test_a_bad_chunk_leaves_the_stream_as_it_was(bad, rate, copies):
    model, spoilt = lm.SGDRegressor(learning_rate=rate, random_state=0), X.copy()
    spoilt[60:] = bad
    unharmed = clone(model)
    for one in (model, unharmed):
        one.partial_fit(np.tile(X, (copies, 1)), np.tile(Y, copies))
    with pytest.raises(ValueError, match=r"must be finite|overflowed"):
        model.partial_fit(spoilt, Y)
    assert_same_model(model.partial_fit(X, Y), unharmed.partial_fit(X, Y), 0)


@pytest.mark.parametrize(("n_rows", "shuffle"), [(20, True), (3000, False)])
def test_resuming_from_a_pickle_is_one_run(n_rows, shuffle):
    case, half = random_case("multinomial", (n_rows, 8)), n_rows // 2
    model = lm.SGDClassifier(shuffle=shuffle, class_weight={0: 2}, random_state=0)
    whole = clone(model).partial_fit(case.X, case.y, [0, 1, 2])
    model.partial_fit(case.X[:half], case.y[:half], [0, 1, 2]).predict(X)
    assert_same_model(pickle.loads(pickle.dumps(model)).partial_fit(case.X[half:], case.y[half:]), whole, 0)


def test_a_stream_follows_edits_to_its_model_and_parameters():
    model = lm.SGDRegressor(learning_rate="constant", eta0=1e-9).partial_fit(X, Y)
    model.coef_[:] = 5
    assert_allclose(model.partial_fit(X, Y).coef_, 5, rtol=1e-4)
    model.coef_ = np.full(8, 7.0)
    assert_allclose(model.partial_fit(X, Y).coef_, 7, rtol=1e-4)
    assert_allclose(model.set_params(alpha=1e12).partial_fit(X, Y).coef_, 0, atol=1e-6)


def test_no_finite_optimum_is_named():
    with pytest.warns(lm.ConvergenceWarning, match="no finite optimum"):
        lm.LogisticRegression(C=np.inf).fit(X, X[:, 0] > 0)
    with pytest.warns(lm.ConvergenceWarning, match="no finite optimum"):
        lm.PoissonRegressor().fit(X, np.zeros(120))


@pytest.mark.parametrize("kind", KINDS)
def test_untidy_read_only_input_is_the_dense_equivalent_and_is_left_alone(kind):
    columns = np.tile(np.arange(8, dtype=np.int64)[::-1], 240)  # each entry twice, zeros too, in falling order
    untidy = sp.csr_array((np.tile(X[:, ::-1] / 2, 2).ravel(), columns, np.arange(121) * 16), X.shape)
    y, weights = Y.copy(), np.linspace(1, 2, 120)
    for array in (untidy.data, untidy.indices, untidy.indptr, y, weights):
        array.flags.writeable = False
    model = tight(kind)
    model.set_params(**{"class_weight": "balanced"} if is_classifier(model) else {})
    dense = clone(model).fit(X, y, sample_weight=weights)
    assert_same_model(model.fit(untidy, y, sample_weight=weights), dense, 1e-4)
    assert_allclose(model.predict(untidy), model.predict(X), atol=1e-12)
    assert untidy.nnz == 1920


@pytest.mark.parametrize("kind", KINDS)
def test_malformed_csr_is_refused(kind):
    model = quick(kind).fit(X, Y)
    for name, place, value in [("indices", 3, 8), ("indices", 3, -1), ("indptr", 5, 0), ("indptr", -1, 10**6)]:
        broken = CSR.astype(int)
        getattr(broken, name)[place] = value
        for call in (model.fit, getattr(model, "partial_fit", model.fit), lambda data, _: model.predict(data)):
            with pytest.raises(ValueError, match=f"X.{name} must"):
                call(broken, Y)


def test_no_hidden_copy_and_no_leak():
    data = fo.datasets.documents(10_000, 3000, 400).astype(np.float32)
    y, model = fo.datasets.planted_targets(data, "logistic"), lm.LogisticRegression(n_jobs=1)
    model.fit(data, y).predict(data)
    tracemalloc.start()
    model.fit(data, y).predict(data)
    peak, sizes = tracemalloc.get_traced_memory()[1], []
    for _ in range(2):
        for _ in range(100):
            model.fit(X, Y > 0)
        # The interpreter keeps a few thousand attribute names.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert peak < data.data.nbytes / 2
    assert sizes[1] < sizes[0] + 3000


@pytest.mark.parametrize(
    "model", [lm.LogisticRegression(), lm.LogisticRegression(None), lm.LinearSVC(), lm.Lasso(0.01), lm.Ridge(0)]
)
def test_a_warm_start_ends_at_the_cold_fit(model):
    warm = clone(model).set_params(warm_start=True, tol=1e-13).fit(X, Y)
    assert np.max(warm.fit(X, Y).n_iter_) == 1
    for data, y in [(X * (np.arange(8) > 0), Y), (np.c_[X[:, :-1], np.ones(120)], Y), (X, Y > 0), (X[:, :3], Y > 0)]:
        assert_same_model(warm.fit(data, y), clone(warm).fit(data, y))


def seeded_fit(_=None):
    return [quick(kind).fit(CSR, Y).coef_.tobytes() for kind in (lm.LinearSVC, lm.SGDClassifier, lm.LassoCV)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_seed_gives_the_same_bits_in_threads_and_after_a_fork():
    serial = seeded_fit()
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(seeded_fit, range(8))) == [serial] * 8
    if "fork" in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context("fork").Pool(1) as children:
            assert children.apply(seeded_fit) == serial


def test_rows_sorted_by_label():
    case = random_case("logistic", (100_000, 8))
    order = np.argsort(case.y)
    model = lm.SGDClassifier("log_loss", random_state=0).fit(case.X[order], case.y[order])
    assert model.objective_ < 1.001 * lm.LogisticRegression(C=0.1).fit(case.X[order], case.y[order]).objective_


def test_an_interrupted_fit_leaves_the_estimator_usable():
    model = lm.SGDClassifier(random_state=0).fit(X, Y)
    before = model.coef_
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        model.set_params(tol=None, max_iter=10**9, penalty=None).fit(X, Y)
    assert model.coef_ is before
    assert_array_equal(model.set_params(tol=1e-3, max_iter=1000, penalty="l2").fit(X, Y).coef_, before)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_brier_score_on_held_out_rows_that_lack_a_class(n_classes):
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((30, 3)), np.arange(30) % n_classes
    test = np.flatnonzero(y)[:6]
    train = np.setdiff1d(np.arange(30), test)
    options = {"cv": [(train, test)], "scoring": "neg_brier_score", "use_legacy_attributes": False}
    misses = lm.LogisticRegression().fit(X[train], y[train]).predict_proba(X[test]) - np.eye(n_classes)[y[test]]
    expected = -np.sum(misses**2) / test.size / (2 if n_classes == 2 else 1)
    assert lm.LogisticRegressionCV(Cs=[1.0], **options).fit(X, y).scores_.item() == pytest.approx(expected, abs=1e-3)
