"""The problems that are timed, and their objective in plain NumPy."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

import fastopt as fo

from . import public_data


@dataclass(frozen=True, eq=False)
class Workload:
    """Minimise (Σ weight·loss + l1·‖w‖₁ + l2·‖w‖²/2) / rows, where the weights average one."""

    source: Callable[[], Any]  # gives X, or X and y
    loss: str
    l1: float = 0.0
    l2: float = 0.0
    intercept: bool = True
    weighted: bool = False

    @property
    def accuracy(self) -> float:
        """The relative error in the objective that counts as solved."""
        return 1e-4 if self.loss == "hinge" else 1e-6

    @functools.cached_property
    def data(self) -> tuple[Any, Any, Any]:
        made = self.source()
        X, y = made if isinstance(made, tuple) else (made, fo.datasets.planted_targets(made, self.loss))
        weights = np.random.default_rng(0).gamma(2, size=y.size)
        return X, y, weights / weights.mean() if self.weighted else None

    def problem(self) -> fo.Problem:
        X, y, weights = self.data
        penalty = fo.ElasticNet(l1=self.l1 / y.size, l2=self.l2 / y.size)
        return fo.Problem(X, y, self.loss, penalty, fit_intercept=self.intercept, sample_weight=weights)

    def objective(self, coef: Any, intercept: Any) -> float:
        X, y, weights = self.data
        w = np.asarray(coef, np.float64)
        z = X @ w + np.ravel(intercept) * self.intercept
        match self.loss:
            case "squared":
                losses = np.square(y - z) / 2
            case "logistic":
                losses = -special.log_expit(y * z)
            case "hinge" | "squared_hinge":
                losses = np.clip(1 - y * z, 0, None) ** (1 if self.loss == "hinge" else 2)
            case "poisson":
                losses = special.kl_div(y, np.exp(z))
            case _:
                losses = -np.take_along_axis(special.log_softmax(z, axis=1), y.astype(int)[:, None], axis=1).ravel()
        return np.average(losses, weights=weights) + np.sum(self.l1 * np.abs(w) + self.l2 * w * w / 2) / y.size


@functools.cache
def text(n_rows: int = 200_000, counts: bool = False) -> Any:
    return fo.datasets.documents(n_rows, 40_000, 90, counts=counts, seed=11)


def fields() -> Any:
    return fo.datasets.categories(200_000, [int(3 * 1.6**k) for k in range(20)], seed=12)


def short_rows() -> Any:
    return fo.datasets.categories(500_000, [12, 300, 5000, 20_000], seed=13)


def dense(n_rows: int, n_columns: int, decades: float = 0.0) -> Any:
    """Correlated columns, whose scales span so many decades."""
    rng = np.random.default_rng(14)
    X = rng.standard_normal((n_rows, 20)) @ rng.standard_normal((20, n_columns)) / 5
    return (X + rng.standard_normal(X.shape) + 1) * np.logspace(0, decades, n_columns)


WORKLOADS = {
    "imdb-logistic": Workload(public_data.imdb, "logistic", l2=0.01, intercept=False),
    "imdb-hinge": Workload(public_data.imdb, "hinge", l2=1, intercept=False),
    "imdb-lasso": Workload(public_data.imdb, "squared", l1=1),
    "adult-logistic": Workload(public_data.adult, "logistic", l2=1),
    "text-logistic": Workload(text, "logistic", l2=1),
    "text-logistic-weak": Workload(text, "logistic", l2=0.1),
    "text-logistic-strong": Workload(text, "logistic", l2=10),
    "text-logistic-float32": Workload(lambda: text().astype(np.float32), "logistic", l2=1),
    "text-logistic-weighted": Workload(text, "logistic", l2=1, weighted=True),
    "text-svm": Workload(text, "squared_hinge", l2=1, intercept=False),
    "text-l1-logistic": Workload(text, "logistic", l1=2, intercept=False),
    "text-multinomial": Workload(lambda: text(30_000), "multinomial", l2=0.3),
    "counts-logistic": Workload(lambda: text(60_000, counts=True), "logistic", l2=10),
    "fields-elastic-net": Workload(fields, "logistic", l1=5, l2=5),
    "fields-poisson": Workload(fields, "poisson", l2=30),
    "short-rows-ridge": Workload(short_rows, "squared", l2=3),
    "unscaled-dense-logistic": Workload(lambda: dense(100_000, 200, decades=3), "logistic", l2=1),
    "wide-dense-lasso": Workload(lambda: dense(1000, 10_000), "squared", l1=15),
}
