"""Other libraries' solvers, each set up to minimise a workload's objective.

An entry takes a workload and gives a function from a tolerance to (coef, intercept), or None if it has no such solver.
Only that function is timed, so converting the data to the library's own layout is free.
"""

import importlib
from functools import partial

import numpy as np
import scipy.sparse as sp

UNLIMITED = 10**6


def column_major(X):
    return sp.csc_matrix(X) if sp.issparse(X) else np.asfortranarray(X)


def row_major(X):
    return sp.csr_matrix(X) if sp.issparse(X) else X


def _mean_form(job):
    """scikit-learn's alpha and l1_ratio."""
    return (job.l1 + job.l2) / job.data[1].size, job.l1 / (job.l1 + job.l2)


def _fitter(job, make, X, y=None):
    """For estimators that follow scikit-learn's conventions; `make` takes the tolerance."""
    _, targets, weights = job.data

    def fit(tol):
        model = make(tol).fit(X, targets if y is None else y, **({"sample_weight": weights} if job.weighted else {}))
        coef = np.squeeze(model.coef_)
        return coef if len(coef) == X.shape[1] else coef.T, model.intercept_ if job.intercept else 0.0

    return fit


def scikit_learn(method, job):
    from sklearn import linear_model

    X, (alpha, l1_ratio) = row_major(job.data[0]), _mean_form(job)
    classify = partial(linear_model.LogisticRegression, C=1 / (job.l1 + job.l2), l1_ratio=l1_ratio, solver=method)
    match job.loss, method, bool(job.l1):
        case _, "newton-cholesky", _ if X.shape[1] > 4000:
            return None
        case ("logistic" | "multinomial", "lbfgs" | "newton-cg" | "newton-cholesky", False) | ("logistic", "saga", _):
            model = classify
        case "poisson", "lbfgs" | "newton-cholesky", False:
            model = partial(linear_model.PoissonRegressor, alpha=alpha, solver=method)
        case "squared", "lsqr" | "sparse_cg", False:
            model = partial(linear_model.Ridge, job.l2, solver=method)
        case "squared", "cd", True:
            model, X = partial(linear_model.ElasticNet, alpha, l1_ratio=l1_ratio), column_major(X)
        case _:
            return None
    return _fitter(job, lambda tol: model(tol=tol, max_iter=UNLIMITED, fit_intercept=job.intercept), X)


def liblinear(dual, threads, job):
    from liblinear import liblinearutil

    if dual:
        kinds = {"logistic": 7, "squared": 12} if threads == 1 else {}
        kinds = {} if job.l1 else kinds | {"squared_hinge": 1, "hinge": 3}
    else:
        kinds = {"logistic": 6, "squared_hinge": 5} if job.l1 else {"logistic": 0, "squared_hinge": 2, "squared": 11}
    if job.loss not in kinds or (job.l1 and job.l2) or job.weighted:
        return None
    X, y, _ = job.data
    rows, bias = liblinearutil.problem(y, sp.csr_matrix(X, dtype=np.float64)), 1 if job.intercept else -1
    rows.set_bias(bias)
    flags = ["-q", "-p", 0, "-s", kinds[job.loss], "-B", bias]
    flags += ["-c", 1 / (job.l1 + job.l2) / (2 if job.loss == "squared" else 1)]
    flags += ["-R"] if job.intercept and not dual else []  # only the primal solvers can spare the intercept
    flags += ["-m", threads] if threads > 1 else []

    def fit(tol):
        model = liblinearutil.train(rows, " ".join(map(str, [*flags, "-e", tol])))
        sign = 1 if job.loss == "squared" else model.label[0]
        x = sign * np.ctypeslib.as_array(model.w, [model.nr_feature + job.intercept])
        return np.pad(x[: model.nr_feature], (0, X.shape[1] - model.nr_feature)), x[-1]

    return fit


def snap_ml(threads, job):
    import snapml

    penalty = {"penalty": "l1", "dual": False} if job.l1 else {"penalty": "l2", "dual": True}
    models = {
        "logistic": partial(snapml.LogisticRegression, **penalty),
        "squared": partial(snapml.LinearRegression, **penalty),
    }
    if not job.l1:
        models |= {loss: partial(snapml.SupportVectorMachine, loss=loss) for loss in ("hinge", "squared_hinge")}
    if job.loss not in models or (job.l1 and job.l2) or job.weighted:
        return None
    model = partial(models[job.loss], regularizer=job.l1 + job.l2, fit_intercept=job.intercept, n_jobs=threads)
    X = (column_major if job.l1 else row_major)(job.data[0]).astype(np.float32)
    return _fitter(job, lambda tol: model(tol=tol, max_iter=UNLIMITED), X)


def cyanure(threads, job):
    from cyanure.estimators import Classifier, Regression

    models = {
        "squared": Regression,
        "logistic": partial(Classifier, loss="logistic"),
        "squared_hinge": partial(Classifier, loss="sqhinge"),
        "multinomial": partial(Classifier, loss="multiclass-logistic"),
    }
    if job.loss not in models or job.weighted:
        return None
    X, y, _ = job.data
    scale = y.size * (2 if job.loss == "squared_hinge" else 1)  # its squared hinge is half of ours
    parts = {name: strength / scale for name, strength in (("l1", job.l1), ("l2", job.l2)) if strength}
    options = dict(zip(("lambda_1", "lambda_2"), parts.values(), strict=False))
    options |= {"penalty": "elasticnet" if len(parts) == 2 else next(iter(parts)), "fit_intercept": job.intercept}
    options |= {"n_threads": threads, "max_iter": UNLIMITED, "duality_gap_interval": 3, "verbose": False}
    return _fitter(job, lambda tol: models[job.loss](tol=tol, **options), row_major(X), y.astype(X.dtype))


def skglm(job):
    import skglm

    pairs = {
        "squared": (skglm.datafits.Quadratic, skglm.solvers.AndersonCD),
        "logistic": (skglm.datafits.Logistic, skglm.solvers.ProxNewton),
    }
    if job.loss not in pairs or not job.l1 or job.weighted:
        return None
    datafit, solver = pairs[job.loss]

    def make(tol):
        # Its tolerance is on the gradient of the mean loss, which is small on many rows.
        method = solver(tol=tol / 1000, max_iter=1000, fit_intercept=job.intercept)
        return skglm.GeneralizedLinearEstimator(datafit(), skglm.penalties.L1_plus_L2(*_mean_form(job)), method)

    X, y = column_major(job.data[0]), job.data[1]
    make(1e-3).fit(X[:, :200], y)  # compiles
    return _fitter(job, make, X)


def celer(job):
    from celer import Lasso

    if job.loss != "squared" or job.l2 or job.weighted:
        return None
    model = partial(Lasso, _mean_form(job)[0], fit_intercept=job.intercept, max_iter=1000)
    return _fitter(job, lambda tol: model(tol=tol), column_major(job.data[0]))


def glum(job):
    from glum import GeneralizedLinearRegressor

    X, y, _ = job.data
    families = {"logistic": "binomial", "poisson": "poisson", "squared": "gaussian"}
    if job.loss not in families or X.shape[1] > 10_000:  # it forms the Hessian
        return None
    alpha, l1_ratio = _mean_form(job)
    options = {"family": families[job.loss], "alpha": alpha, "l1_ratio": l1_ratio, "fit_intercept": job.intercept}
    targets = (y > 0) * 1.0 if job.loss == "logistic" else y
    return _fitter(job, lambda tol: GeneralizedLinearRegressor(gradient_tol=tol, **options), column_major(X), targets)


def entries(cores):
    """The likely winners come first, since the best time so far is the limit for the rest."""
    for library in ("celer", "cyanure.estimators", "glum", "liblinear.liblinearutil", "skglm", "snapml"):
        importlib.import_module(library)  # once, and not in every forked process
    return {
        "LIBLINEAR primal": partial(liblinear, False, cores),
        "Cyanure": partial(cyanure, cores),
        "Snap ML": partial(snap_ml, cores),
        "LIBLINEAR dual": partial(liblinear, True, cores),
        "LIBLINEAR dual, 1 thread": partial(liblinear, True, 1),
        "Snap ML, 1 thread": partial(snap_ml, 1),
        "celer": celer,
        "skglm": skglm,
        **{
            f"scikit-learn {method}": partial(scikit_learn, method)
            for method in ("newton-cholesky", "newton-cg", "lbfgs", "cd", "lsqr", "sparse_cg", "saga")
        },
        "glum": glum,
    }
