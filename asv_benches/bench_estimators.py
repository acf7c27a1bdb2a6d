"""The estimators against `solve`, and against scikit-learn's own. Each docstring gives the target."""

import functools
import timeit
import warnings

import numpy as np
import sklearn.linear_model
import sklearn.svm

import fastopt as fo
from fastopt import linear_model

from .workloads import WORKLOADS, Workload, dense, fields, text

DATA = {
    "text": lambda: text(50_000),
    "fields": lambda: fields()[:50_000],
    "tall": lambda: dense(20_000, 100),
    "wide": lambda: dense(500, 3000),
    "small": lambda: dense(500, 20),
    "tiny": lambda: dense(30, 5),
}
# The loss of each estimator at its defaults, and its strengths for n rows, as Workload takes them.
PLAIN = {
    "LogisticRegression": ("logistic", lambda n, alpha: {"l2": 1}),
    "LinearSVC": ("squared_hinge", lambda n, alpha: {"l2": 1}),
    "LinearSVR": ("absolute", lambda n, alpha: {"l2": 1}),
    "Ridge": ("squared", lambda n, alpha: {"l2": 1}),
    "Lasso": ("squared", lambda n, alpha: {"l1": n * alpha}),
    "ElasticNet": ("squared", lambda n, alpha: {"l1": n * alpha / 2, "l2": n * alpha / 2}),
    "PoissonRegressor": ("poisson", lambda n, alpha: {"l2": n * alpha}),
    "QuantileRegressor": ("absolute", lambda n, alpha: {"l1": 2 * n * alpha}),
    "SGDClassifier": ("hinge", lambda n, alpha: {"l2": n * alpha}),
    "SGDRegressor": ("squared", lambda n, alpha: {"l2": n * alpha}),
}


def seconds(call, budget=1.0):
    """The best of up to 20 runs."""
    first = timeit.timeit(call, number=1)
    return min([first, *timeit.repeat(call, number=1, repeat=min(19, int(budget / first)))])


@functools.cache
def data(name, loss):
    return Workload(DATA[name], "squared" if loss == "absolute" else loss).data[:2]


def both(name, **parameters):
    theirs = getattr(sklearn.linear_model, name, None) or getattr(sklearn.svm, name)
    return getattr(linear_model, name)(**parameters), theirs(**parameters)


class Overhead:
    params = ("text-logistic", "text-svm", "text-l1-logistic", "text-multinomial", "fields-poisson", "short-rows-ridge")
    param_names = ("workload",)
    unit = "ratio"

    def track_fit_over_solve(self, name):
        """Under 1.1."""
        workload = WORKLOADS[name]
        (X, y, _), strength = workload.data, workload.l1 + workload.l2
        model = {
            "squared": linear_model.Ridge(strength),
            "poisson": linear_model.PoissonRegressor(alpha=strength / y.size),
            "squared_hinge": linear_model.LinearSVC(C=1 / strength),
        }.get(workload.loss, linear_model.LogisticRegression(C=1 / strength, l1_ratio=workload.l1 / strength))
        model.set_params(fit_intercept=workload.intercept).fit(X, y)
        return seconds(lambda: model.fit(X, y)) / seconds(lambda: fo.solve(workload.problem(), tol=model.tol))


class AtDefaults:
    """But for an `alpha` of 1, which would leave nothing to fit: that becomes 3% of the least that zeroes a lasso."""

    params = (tuple(PLAIN), tuple(DATA))
    param_names = ("estimator", "data")
    unit = "ratio"

    def setup(self, name, source):
        warnings.simplefilter("ignore")
        self.X, self.y = X, y = data(source, PLAIN[name][0])
        if name == "QuantileRegressor":  # more would take HiGHS minutes
            self.X, self.y = X, y = X[:2000], y[:2000]
        parameters = {"random_state": 0} if "SGD" in name else {}
        if name in ("Lasso", "ElasticNet", "PoissonRegressor", "QuantileRegressor"):
            parameters["alpha"] = 0.03 * np.abs(X.T @ (y - y.mean())).max() / y.size
        self.ours, self.theirs = both(name, **parameters)
        self.ours.fit(X, y)

    def track_fit_speedup(self, name, source):
        """At least 1."""
        return seconds(lambda: self.theirs.fit(self.X, self.y)) / seconds(lambda: self.ours.fit(self.X, self.y))

    def track_predict_speedup(self, name, source):
        """At least 1."""
        self.theirs.fit(self.X, self.y)
        return seconds(lambda: self.theirs.predict(self.X)) / seconds(lambda: self.ours.predict(self.X))

    def track_objective_over_theirs(self, name, source):
        """At most 1, to within `tol`."""
        return self.objective(name, self.ours) / self.objective(name, self.theirs.fit(self.X, self.y))

    def objective(self, name, model):
        loss, strengths = PLAIN[name]
        strengths, w = strengths(self.y.size, getattr(model, "alpha", None)), model.coef_.ravel()
        if loss != "absolute":
            return Workload(lambda: (self.X, self.y), loss, **strengths).objective(w, model.intercept_)
        penalty = strengths.get("l1", 0) * np.abs(w).sum() + strengths.get("l2", 0) * w @ w / 2
        return (np.abs(model.predict(self.X) - self.y).sum() + penalty) / self.y.size


class CrossValidated:
    params = (("LassoCV", "ElasticNetCV", "LogisticRegressionCV"), tuple(DATA))
    param_names = ("estimator", "data")
    unit, timeout = "ratio", 3600

    def track_speedup(self, name, source):
        """At least 4. scikit-learn gets every core, and the loosest `tol` that makes its folds' fits as good."""
        warnings.simplefilter("ignore")
        is_logistic = name == "LogisticRegressionCV"
        X, y = data(source, "logistic" if is_logistic else "squared")
        X, y = (X[:10_000], y[:10_000]) if source in ("text", "fields") else (X, y)
        grid = {"Cs": np.logspace(-3, 2, 10), "scoring": "neg_log_loss"} if is_logistic else {"eps": 0.01}
        ours, theirs = both(name, n_jobs=-1, max_iter=10_000, **grid)

        def error(model):
            """In the held-out scores, against those of tight fits."""
            return np.abs((model.scores_[1] if is_logistic else model.mse_path_) / exact - 1).max()

        tight = both(name, tol=1e-9, **grid)[0].fit(X, y)
        exact = tight.scores_[1] if is_logistic else tight.mse_path_
        allowed, our_seconds = max(error(ours.fit(X, y)), 1e-3), seconds(lambda: ours.fit(X, y))
        for theirs.tol in np.logspace(-4, -10, 7):
            their_seconds = seconds(lambda: theirs.fit(X, y))
            if error(theirs) <= allowed:
                break
        return their_seconds / our_seconds


class PartialFit:
    params = ((10, 1000), (40_000, 4_000_000))
    param_names = ("rows", "columns")
    unit = "ratio"

    def track_speedup(self, n_rows, n_columns):
        X, y = data("text", "hinge")
        X = X[:2000].copy()
        X.resize(2000, n_columns)
        chunk = X[:n_rows], y[:n_rows]
        ours, theirs = (model.partial_fit(X, y[:2000], [-1, 1]) for model in both("SGDClassifier"))
        return seconds(lambda: theirs.partial_fit(*chunk)) / seconds(lambda: ours.partial_fit(*chunk))
