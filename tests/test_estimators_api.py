"""The estimators as parts of scikit-learn: its own checks, its tools, and bad parameters."""

import inspect
import pickle
import pickletools
import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn.exceptions
import sklearn.linear_model
import sklearn.svm
from reference import random_case
from sklearn.base import clone, is_classifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks
from threadpoolctl import threadpool_limits

import fastopt as fo
from fastopt import linear_model as lm

KINDS = [getattr(lm, name) for name in lm.__all__ if name != "ConvergenceWarning"]
X = random_case().dense
Y = random_case("multinomial").y


def quick(kind, **parameters):
    """Few candidates, and a penalty that leaves something to fit."""
    few = {"Cs": [0.1, 1.0], "cv": 3, "random_state": 0}
    few |= {} if "Logistic" in kind.__name__ else {"alphas": 4, "alpha": 0.01}
    return kind(**{name: few[name] for name in few.keys() & kind().get_params()} | parameters)


def expected_failures(estimator):
    names = [f"check_sample_weight_equivalence_on_{form}_data" for form in ("dense", "sparse")]
    return dict.fromkeys(names, "repeated rows take other steps") if "SGD" in type(estimator).__name__ else {}


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks(
    [quick(kind, **{} if "SGD" in kind.__name__ else {"tol": 1e-15}) for kind in KINDS],
    expected_failed_checks=expected_failures,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", KINDS)
def test_every_parameter_of_scikit_learns_is_taken_and_column_names_are_checked(kind):
    theirs = getattr(sklearn.linear_model, kind.__name__, None) or getattr(sklearn.svm, kind.__name__)
    assert theirs().get_params().keys() <= kind().get_params().keys()
    positional = [
        [name for name, p in inspect.signature(one).parameters.items() if p.kind is not p.KEYWORD_ONLY]
        for one in (kind, theirs)
    ]
    assert positional[0] == positional[1] or positional == [["penalty"], []]  # 1.10 has dropped it
    check_dataframe_column_names_consistency(kind.__name__, quick(kind))


@pytest.mark.parametrize("backend", ["threading", "loky"])
@threadpool_limits.wrap(1, "blas")  # as in the workers, since the last bits of BLAS can depend on its threads
def test_a_parallel_search_over_pipelines_equals_the_serial_one(backend):
    pipeline = make_pipeline(StandardScaler(), lm.Ridge())
    for kind in KINDS:
        pipeline.steps[-1] = "model", quick(kind)
        grid = {"model__fit_intercept": [True, False]}
        serial = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(X, Y)
        with joblib.parallel_config(backend, **{"inner_max_num_threads": 1} if backend == "loky" else {}):
            parallel = clone(serial).set_params(n_jobs=2).fit(X, Y)
        np.testing.assert_array_equal(*(search.cv_results_["mean_test_score"] for search in (serial, parallel)))
        np.testing.assert_array_equal(serial.predict(X), parallel.predict(X))


@pytest.mark.parametrize(
    ("kind", "added"),
    [(lm.LogisticRegression, "alpha"), (lm.LogisticRegressionCV, "alphas"), (lm.PoissonRegressor, "l1_ratio")],
)
def test_a_pickle_that_lacks_a_parameter_takes_its_default(kind, added):
    model = quick(kind).fit(X, Y)
    delattr(model, added)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).fit(X, Y).coef_, model.coef_)
    assert model.get_params() == quick(kind).get_params()


@pytest.mark.parametrize("kind", KINDS)
def test_a_pickle_holds_no_class_of_ours_but_the_estimators(kind):
    model = quick(kind).fit(X, Y)
    if hasattr(model, "partial_fit"):
        model.partial_fit(np.tile(X, (9, 1)), np.tile(Y, 9))
    saved = pickle.dumps(model)
    ours = {text for _, text, _ in pickletools.genops(saved) if isinstance(text, str) and "fastopt" in text}
    assert ours == {kind.__module__}
    np.testing.assert_array_equal(pickle.loads(saved).predict(X), model.predict(X))


@pytest.mark.parametrize("kind", KINDS)
def test_a_failed_fit_changes_nothing(kind):
    frame = pd.DataFrame(X, columns=list("abcdefgh"))
    model = quick(kind).fit(frame, Y)
    before, spoilt = pickle.dumps(model), X[:, :3].copy()
    spoilt[5, 2] = np.nan
    with pytest.raises(ValueError, match=r"X\[5, 2\] is nan"):
        model.fit(spoilt, Y + 1)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("kind", [kind for kind in KINDS if is_classifier(kind())])
@pytest.mark.parametrize("dtype", ["str", "category", object, "Int64"])
def test_any_labels_give_the_same_model(kind, dtype):
    names = np.array([-5, 2, 70] if dtype == "Int64" else ["ant", "bee", "cat"])
    labels = pd.Series(names[Y.astype(int)], dtype=dtype)
    model, plain = quick(kind).fit(X, labels), quick(kind).fit(X, Y)
    np.testing.assert_array_equal(model.predict(X), names[plain.predict(X).astype(int)])
    assert model.score(X, labels) == plain.score(X, Y)
    with pytest.raises(ValueError, match=r"missing labels, but y\[3\]"):
        model.fit(X, labels.mask(labels.index == 3))


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (lm.LogisticRegression(C=0), "C must be above 0"),
        (lm.LogisticRegression("l2", l1_ratio=0.5), "contradicts"),
        (lm.LogisticRegression("elasticnet", l1_ratio=None), "needs l1_ratio"),
        (lm.LogisticRegression(solver="saga", dual=True), "contradicts"),
        (lm.LogisticRegression(solver="bfgs"), "solver must be one of"),
        (lm.LogisticRegression(class_weight={"0": 2}), "key '0'"),
        (lm.LogisticRegression(class_weight={0: -1}), r"class_weight\[0.0\] must be at least 0"),
        (lm.LogisticRegression(n_jobs=0), "n_jobs"),
        (lm.LinearSVC(intercept_scaling=10), "never penalised"),
        (lm.LinearSVC(multi_class="crammer_singer"), "not supported"),
        (lm.Ridge([1, 2]), "one for each target"),
        (lm.Lasso(selection="random"), "not supported"),
        (lm.Lasso(precompute=np.eye(8)), "Gram matrix"),
        (lm.ElasticNet(l1_ratio=2), "l1_ratio must be"),
        (lm.ElasticNetCV(l1_ratio=0), "list the alphas"),
        (lm.LassoCV(cv=[]), "no folds"),
        (lm.QuantileRegressor(solver_options={"maxiter": 1}), "not supported"),
        (lm.SGDClassifier("perceptron"), "loss must be one of"),
        (lm.SGDClassifier(learning_rate="pa1"), "learning_rate must be one of"),
        (lm.SGDRegressor(average=10), "average must be"),
    ],
)
def test_what_cannot_be_honoured_is_refused(estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(X, Y)


@pytest.mark.parametrize(
    ("parameters", "ran"),
    [
        ({"solver": "lbfgs"}, "newton"),
        ({"solver": "newton-cholesky"}, "newton"),
        ({"solver": "liblinear", "penalty": "l1"}, "newton"),
        ({"solver": "liblinear", "penalty": "l1", "dual": False}, "cd"),
        ({"solver": "liblinear", "dual": True}, "sdca"),
        ({"solver": "saga", "l1_ratio": 0.5}, "saga"),
    ],
)
def test_scikit_learns_solver_names_run(parameters, ran):
    model = lm.LogisticRegression(**parameters).fit(X, Y > 0)
    assert model.solver_ == ran
    assert model.gap_ <= 1e-6 * model.objective_


@pytest.mark.parametrize("category", [fo.ConvergenceWarning, sklearn.exceptions.ConvergenceWarning])
def test_stopping_short_warns_at_the_callers_line(category):
    for model in (
        lm.LogisticRegression(),
        lm.Lasso(1e-3),
        lm.LassoCV(alphas=[1e-3]),
        lm.LogisticRegressionCV(),
        lm.SGDRegressor(),
    ):
        with pytest.warns(category, match="max_iter ran out") as caught:
            model.set_params(max_iter=0).fit(X, Y)
        assert not model.converged_
        assert {warning.filename for warning in caught} == {__file__}


def test_scikit_learn_is_imported_only_on_demand_and_its_absence_is_explained():
    program = "import sys, fastopt; assert 'sklearn' not in sys.modules; sys.modules['sklearn'] = None\n"
    run = subprocess.run(
        [sys.executable, "-c", program + "import fastopt.linear_model"], capture_output=True, text=True
    )
    assert run.stderr.endswith('pip install "scikit-learn>=1.9"\n')
