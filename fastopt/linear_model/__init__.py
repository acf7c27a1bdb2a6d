"""scikit-learn's linear models, solved and certified by fastopt. docs/scikit-learn.md lists every difference."""

try:
    from sklearn.utils.validation import validate_data  # noqa: F401
except ImportError as fault:
    raise ImportError('fastopt.linear_model needs the sklearn extra: pip install "scikit-learn>=1.9"') from fault

from fastopt.linear_model.base import ConvergenceWarning
from fastopt.linear_model.classifiers import LinearSVC, LogisticRegression
from fastopt.linear_model.cv import ElasticNetCV, LassoCV, LogisticRegressionCV
from fastopt.linear_model.least_squares import ElasticNet, Lasso, Ridge
from fastopt.linear_model.regressors import LinearSVR, PoissonRegressor, QuantileRegressor
from fastopt.linear_model.sgd import SGDClassifier, SGDRegressor

__all__ = [
    "ConvergenceWarning",
    "ElasticNet",
    "ElasticNetCV",
    "Lasso",
    "LassoCV",
    "LinearSVC",
    "LinearSVR",
    "LogisticRegression",
    "LogisticRegressionCV",
    "PoissonRegressor",
    "QuantileRegressor",
    "Ridge",
    "SGDClassifier",
    "SGDRegressor",
]
