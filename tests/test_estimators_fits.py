"""The estimators' answers against scikit-learn's, wherever both minimise the same objective."""

import warnings

import numpy as np
import pytest
import sklearn.linear_model
import sklearn.svm
from numpy.testing import assert_allclose
from reference import random_case
from sklearn.base import clone
from sklearn.model_selection import GroupKFold

import fastopt as fo
from fastopt import linear_model as lm
from fastopt.losses import ModifiedHuber, SquaredEpsilonInsensitive

CASE = random_case()
X = CASE.dense
WEIGHTS = np.random.default_rng(1).uniform(0.2, 3, 120)
TARGETS = {
    "real": CASE.y,
    "column": CASE.y[:, None],
    "outputs": np.c_[CASE.y, CASE.y**2],
    "counts": random_case("poisson").y,
    "two": np.where(random_case("logistic").y > 0, "yes", "no"),
    "three": random_case("multinomial").y.astype(int),
}
NO_INTERCEPT = {"fit_intercept": False}  # LIBLINEAR penalises its own


def fit_both(name, target, parameters, data=X, weights=WEIGHTS):
    kind = getattr(sklearn.linear_model, name, None) or getattr(sklearn.svm, name)
    tight = {key: value for key, value in {"tol": 1e-11, "max_iter": 10**5}.items() if key in kind().get_params()}
    tol = 1e-9 if name == "QuantileRegressor" else 1e-13
    theirs = kind(**parameters | tight).fit(X, TARGETS[target], sample_weight=weights)
    return getattr(lm, name)(**parameters, tol=tol).fit(data, TARGETS[target], sample_weight=weights), theirs


def assert_same(ours, theirs, *names):
    for name in names:
        found, wanted = getattr(ours, name), getattr(theirs, name)
        if isinstance(wanted, dict):
            assert list(found) == list(wanted)
            found, wanted = list(found.values()), list(wanted.values())
        assert np.shape(found) == np.shape(wanted) or (name == "intercept_" and not ours.fit_intercept), name
        assert_allclose(found, wanted, atol=2e-5, rtol=1e-5, err_msg=name)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("data", [X, CASE.X], ids=["dense", "csr"])
@pytest.mark.parametrize(
    ("name", "target", "parameters"),
    [
        ("LogisticRegression", "two", {"C": 0.3, "class_weight": {"yes": 4}}),
        ("LogisticRegression", "two", {"C": np.inf}),
        ("LogisticRegression", "two", {"l1_ratio": 1, "solver": "liblinear", "C": 0.1} | NO_INTERCEPT),
        ("LogisticRegression", "three", {"class_weight": "balanced"}),
        ("LinearSVC", "two", {"loss": "hinge", "C": 0.2, "class_weight": "balanced"} | NO_INTERCEPT),
        ("LinearSVC", "three", {"class_weight": {0: 3, 2: 0.5}, "dual": False} | NO_INTERCEPT),
        ("LinearSVC", "three", {"penalty": "l1", "C": 0.05} | NO_INTERCEPT),
        ("LinearSVR", "real", {"epsilon": 0.3, "C": 0.5} | NO_INTERCEPT),
        ("LinearSVR", "real", {"epsilon": 0.3, "loss": "squared_epsilon_insensitive"} | NO_INTERCEPT),
        ("Ridge", "column", {"alpha": 7}),
        ("Ridge", "outputs", {"alpha": np.array([0, 50])}),
        ("Ridge", "real", {"positive": True}),
        ("Lasso", "column", {"alpha": 0.1, "precompute": False}),
        ("Lasso", "real", {"alpha": 0.05, "positive": True, "precompute": True} | NO_INTERCEPT),
        ("ElasticNet", "outputs", {"alpha": 0.1, "l1_ratio": 0.3}),
        ("PoissonRegressor", "counts", {"alpha": 0.2, "solver": "newton-cholesky"}),
        ("QuantileRegressor", "real", {"alpha": 0.02, "quantile": 0.8, "solver": "highs"}),
    ],
)
@pytest.mark.filterwarnings("ignore:Liblinear failed")
def test_coefficients_and_predictions(name, target, parameters, data):
    ours, theirs = fit_both(name, target, parameters, data)
    assert_same(ours, theirs, "coef_", "intercept_")
    for method in ("decision_function", "predict_proba", "predict_log_proba"):
        if hasattr(theirs, method):
            assert_allclose(getattr(ours, method)(data), getattr(theirs, method)(X), atol=1e-4)
    assert ours.predict(data).shape == theirs.predict(X).shape
    assert ours.score(data, TARGETS[target]) == pytest.approx(theirs.score(X, TARGETS[target]), abs=1e-5)
    assert ours.converged_


@pytest.mark.parametrize("shape", [(40, 300), (9000, 30)])
@pytest.mark.parametrize("model", [lm.Ridge([1, 1, 30]), lm.ElasticNet(0.1, precompute=True, tol=1e-12)])
def test_a_gram_matrix_gives_the_answer_outright(model, shape):
    rng = np.random.default_rng(2)
    data, Y, weights = rng.normal(5, 1, shape), rng.normal(9, 1, (shape[0], 3)), rng.integers(3, size=shape[0])
    data[:, 0], data[:, 1], Y[:, 0] = 3, data[:, 2], Y[:, 0] + data[:, 2]
    direct = clone(model).set_params(max_iter=0 if isinstance(model, lm.Ridge) else None).fit(data, Y, weights)
    wanted = getattr(sklearn.linear_model, type(model).__name__)(model.alpha, tol=1e-12).fit(data, Y, weights)
    assert_same(direct, wanted, "coef_", "intercept_")
    assert np.max(direct.n_iter_) == 1


def test_the_gap_bounds_the_error():
    rough = lm.LogisticRegression(C=3, l1_ratio=0.4, tol=0.1).fit(X, y := TARGETS["two"])
    case = CASE.but(y=np.where(y == "yes", 1, -1), loss="logistic", l1=0.4 / 360, l2=0.6 / 360)
    assert rough.objective_ == pytest.approx(case.objective(rough.coef_[0], rough.intercept_[0]))
    assert 0 < rough.objective_ - case.optimum <= rough.gap_ <= 0.1 * rough.objective_


@pytest.mark.parametrize("precompute", [True, False])
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("LassoCV", {"alphas": 12}),
        ("LassoCV", {"alphas": [0.01, 1, 0.1], "positive": True} | NO_INTERCEPT),
        ("ElasticNetCV", {"alphas": 6, "eps": 0.01, "l1_ratio": [0.2, 0.9], "cv": 3, "positive": True}),
    ],
)
def test_least_squares_cross_validation(name, parameters, precompute):
    ours, theirs = fit_both(name, "real", parameters | {"precompute": precompute}, CASE.X)
    assert_same(ours, theirs, "alphas_", "mse_path_", "alpha_", "coef_", "intercept_", *["l1_ratio_"] * ("Net" in name))


@pytest.mark.parametrize("noise", [1, 0.01])
def test_folds_on_a_gram_matrix_score_as_on_the_rows_however_collinear(noise):
    data, model = X[:, :1] + noise * X, lm.ElasticNetCV(l1_ratio=[0.7, 1], alphas=8, eps=1e-5, tol=1e-9)
    on_gram, on_rows = (clone(model).set_params(precompute=flag).fit(data, CASE.y) for flag in (True, False))
    assert_allclose(on_gram.mse_path_, on_rows.mse_path_, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("is_legacy", [True, False])
@pytest.mark.parametrize(
    ("target", "parameters"),
    [
        ("two", {"scoring": "roc_auc", "refit": False}),
        ("two", {"l1_ratios": [0.1, 0.8], "solver": "saga", "scoring": "neg_log_loss"} | NO_INTERCEPT),
        ("three", {"class_weight": "balanced", "l1_ratios": [0]}),
    ],
)
def test_logistic_cross_validation(target, parameters, is_legacy):
    parameters = parameters | {"Cs": [0.02, 5, 0.3], "cv": 4, "use_legacy_attributes": is_legacy}
    weights = None if "solver" in parameters else WEIGHTS  # their weighted SAGA is no reference
    if "alphas" in sklearn.linear_model.LogisticRegressionCV().get_params():
        # From 1.10, their default has an axis for its one ratio, and class weights count in the held-out scores.
        parameters = {"l1_ratios": [0]} | parameters | {"class_weight": None}
    ours, theirs = fit_both("LogisticRegressionCV", target, parameters, weights=weights)
    assert_same(ours, theirs, "Cs_", "scores_", "coefs_paths_", "C_", "coef_", "intercept_")
    assert ours.n_iter_.shape == theirs.n_iter_.shape
    assert ours.score(X, TARGETS[target]) == pytest.approx(theirs.score(X, TARGETS[target]), abs=1e-5)


@pytest.mark.parametrize("alpha", [0, 7.0])
def test_alpha_is_the_inverse_of_C(alpha):
    ours = lm.LogisticRegression(alpha=alpha, tol=1e-13).fit(X, TARGETS["two"], WEIGHTS)
    theirs = sklearn.linear_model.LogisticRegression(tol=1e-11, solver="newton-cholesky")
    with warnings.catch_warnings(action="ignore"):  # each version has its own doubts about C
        theirs.set_params(C=1 / alpha if alpha else np.inf).fit(X, TARGETS["two"], WEIGHTS)
    assert_same(ours, theirs, "coef_", "intercept_")


@pytest.mark.parametrize(("alphas", "Cs"), [(4, 4), ([50, 0, 4], [0.02, np.inf, 0.25])])
def test_alphas_are_the_inverses_of_Cs(alphas, Cs):
    ours, wanted = (lm.LogisticRegressionCV(**grid).fit(X, TARGETS["two"]) for grid in ({"alphas": alphas}, {"Cs": Cs}))
    assert_same(ours, wanted, "Cs_", "alphas_", "C_", "alpha_", "scores_", "coef_")
    assert_allclose(ours.alphas_, np.logspace(4, -4, 4) if alphas == 4 else alphas)
    assert ours.alpha_ == pytest.approx(1 / ours.C_[0])


def test_without_a_refit_the_folds_alphas_are_averaged():
    model = lm.LogisticRegressionCV(alphas=[30, 3, 0.1], refit=False, scoring="neg_log_loss").fit(X, TARGETS["two"])
    chosen = model.alphas_[model.scores_["yes"].argmax(axis=1)]
    assert np.ptp(chosen) > 0
    assert (model.alpha_, model.C_[0]) == pytest.approx((chosen.mean(), 1 / chosen.mean()))


@pytest.mark.parametrize("model", [lm.LogisticRegression(C=2, alpha=3), lm.LogisticRegressionCV(Cs=[1, 2], alphas=3)])
def test_a_strength_given_twice_is_refused(model):
    with pytest.raises(ValueError, match="give only one"):
        model.fit(X, TARGETS["two"])


@pytest.mark.parametrize("solver", ["auto", "newton-cd"])
def test_poisson_regression_takes_an_elastic_net(solver):
    case = random_case("poisson", l1=0.15, l2=0.05)
    model = lm.PoissonRegressor(alpha=0.2, l1_ratio=0.75, solver=solver, tol=1e-12).fit(case.X, case.y)
    assert_allclose(model.coef_, case.solution[0], atol=1e-5)
    assert not model.coef_.all()


def test_a_fold_may_lack_a_class_and_folds_may_go_by_groups():
    y, groups = np.r_[3, TARGETS["three"][1:]], np.arange(120) // 40
    model = lm.LogisticRegressionCV(Cs=[1.0], cv=GroupKFold(3), tol=1e-10).fit(X, y, groups=groups)
    for (train, test), score in zip(GroupKFold(3).split(X, y, groups), model.scores_[0][:, 0], strict=True):
        assert score == lm.LogisticRegression(tol=1e-10).fit(X[train], y[train]).score(X[test], y[test])


@pytest.mark.parametrize("loss", [ModifiedHuber(), SquaredEpsilonInsensitive(0.3)], ids=repr)
def test_the_added_losses_have_consistent_formulas(loss):
    rng = np.random.default_rng(0)
    for y, z, q in zip(rng.choice([-1.0, 1.0], 200), rng.normal(0, 2, 200), rng.uniform(0.1, 3, 200), strict=True):
        u = loss.derivative(y, z)
        assert u == pytest.approx((loss.value(y, z + 1e-7) - loss.value(y, z)) / 1e-7, abs=1e-5)
        assert loss.curvature(y, z) == pytest.approx((loss.derivative(y, z + 1e-7) - u) / 1e-7, abs=1e-5)
        assert loss.value(y, z) + loss.conjugate(y, u) == pytest.approx(u * z)
        step = loss.dual_step(y, z, u / 2, q)
        assert step == pytest.approx(loss.derivative(y, z - q * (step - u / 2)))


@pytest.mark.parametrize(
    ("name", "target", "parameters"),
    [
        ("SGDRegressor", "real", {"learning_rate": "invscaling", "eta0": 0.05, "power_t": 0.4}),
        ("SGDRegressor", "real", {"eta0": 0.05, "loss": "huber", "epsilon": 0.5}),
        ("SGDClassifier", "three", {"learning_rate": "constant", "loss": "log_loss"}),
        ("SGDClassifier", "three", {"learning_rate": "invscaling", "loss": "modified_huber", "eta0": 0.1}),
    ],
)
def test_sgd_in_order_with_a_given_rate_takes_the_same_steps(name, target, parameters):
    parameters = parameters | {"penalty": None, "shuffle": False, "tol": None, "max_iter": 3}
    ours, theirs = (getattr(one, name)(**parameters) for one in (lm, sklearn.linear_model))
    for model in (ours, theirs):
        model.fit(X, TARGETS[target], intercept_init=np.zeros(3 if target == "three" else 1))
    assert_same(ours, theirs, "coef_", "intercept_", "t_", "n_iter_")
    for model in (ours, theirs):
        model.partial_fit(X[:50], TARGETS[target][:50])
    assert_same(ours, theirs, "coef_", "intercept_", "t_")
    if hasattr(theirs, "predict_proba"):
        assert_allclose(ours.predict_proba(3 * X), theirs.predict_proba(3 * X))


@pytest.mark.parametrize("options", [{}, {"learning_rate": "adaptive", "eta0": 0.05}, {"early_stopping": True}])
def test_sgd_stops_near_the_optimum(options):
    case = random_case(shape=(3000, 8), l1=0.005, l2=0.005)
    model = lm.SGDRegressor(penalty="elasticnet", alpha=0.01, l1_ratio=0.5, random_state=0, **options)
    model.fit(case.X, case.y)
    assert model.n_iter_ < 100
    assert case.objective(model.coef_, model.intercept_[0]) < 1.005 * fo.solve(case.problem()).objective


@pytest.mark.parametrize("labels", [["no", "yes"], [1, 2]])
def test_a_named_score_takes_the_second_class_for_positive(labels):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((200, 4))
    codes = (X[:, 0] + rng.logistic(size=200) > 1).astype(int)
    coded, named = (lm.LogisticRegressionCV(Cs=4, scoring="f1").fit(X, y) for y in (codes, np.array(labels)[codes]))
    np.testing.assert_array_equal(named.scores_[labels[1]], coded.scores_[1])


@pytest.mark.parametrize("rate", [{}, {"learning_rate": "constant", "eta0": 0.02}], ids=["default", "constant"])
def test_partial_fit_learns_from_single_rows_while_its_parameters_change(rate):
    rng, model = np.random.default_rng(0), lm.SGDRegressor(**rate)
    X = rng.standard_normal((300, 6))
    y = 3 + X @ np.arange(6) + rng.standard_normal(300)
    for i in range(300):
        model.partial_fit(X[[i]], y[[i]]).set_params(alpha=1e-4 * 0.999**i)
    assert model.score(X, y) > 0.9


def test_the_smallest_c_is_scored_on_a_fitted_model():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((400, 10)) / 20
    y = 40 * X[:, 0] + rng.logistic(size=400) > 0
    assert lm.LogisticRegressionCV(Cs=[1e-4, 1], scoring="roc_auc").fit(X, y).scores_[True][:, 0].mean() > 0.75
