"""The objective in dense NumPy and in cvxpy. Neither shares any arithmetic with the package."""

import functools
import warnings
from dataclasses import dataclass, replace
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from scipy.special import logsumexp, xlogy

import fastopt as fo

DELTA, LEVEL, EPSILON = 0.7, 0.3, 0.2
WITH_PARAMETERS = {
    "huber": fo.Huber(DELTA),
    "quantile": fo.Quantile(LEVEL),
    "epsilon_insensitive": fo.EpsilonInsensitive(EPSILON),
}
LOSSES = {
    "squared": lambda y, z: (z - y) ** 2 / 2,
    "logistic": lambda y, z: np.logaddexp(0, -y * z),
    "hinge": lambda y, z: np.maximum(0, 1 - y * z),
    "squared_hinge": lambda y, z: np.maximum(0, 1 - y * z) ** 2,
    "huber": lambda y, z: np.where(abs(z - y) <= DELTA, (z - y) ** 2 / 2, DELTA * (abs(z - y) - DELTA / 2)),
    "poisson": lambda y, z: np.exp(z) - y * z + xlogy(y, y) - y,
    "quantile": lambda y, z: np.maximum(LEVEL * (y - z), (1 - LEVEL) * (z - y)),
    "epsilon_insensitive": lambda y, z: np.maximum(0, abs(z - y) - EPSILON),
    "multinomial": lambda y, z: logsumexp(z, axis=1) - z[np.arange(y.size), y.astype(int)],
}
_CONIC_LOSSES = {
    "squared": lambda y, z: cp.square(z - y) / 2,
    "logistic": lambda y, z: cp.logistic(-cp.multiply(y, z)),
    "hinge": lambda y, z: cp.pos(1 - cp.multiply(y, z)),
    "squared_hinge": lambda y, z: cp.square(cp.pos(1 - cp.multiply(y, z))),
    "huber": lambda y, z: cp.huber(z - y, DELTA) / 2,
    "poisson": lambda y, z: cp.exp(z) - cp.multiply(y, z),
    "quantile": lambda y, z: cp.maximum(LEVEL * (y - z), (1 - LEVEL) * (z - y)),
    "epsilon_insensitive": lambda y, z: cp.pos(cp.abs(z - y) - EPSILON),
    "multinomial": lambda y, z: cp.log_sum_exp(z, axis=1) - z[np.arange(y.size), y.astype(int)],
}
KINKED = ("hinge", "quantile", "epsilon_insensitive")
SMOOTH = tuple(name for name in LOSSES if name not in KINKED)
SOLVERS = ("auto", "newton", "cd", "sdca", "pdhg", "saga", "sag", "svrg")


@dataclass(frozen=True, eq=False)
class Case:
    """A problem, described apart from fastopt's own classes."""

    X: Any
    y: Any
    loss: str = "squared"
    l1: float = 0.0
    l2: float = 0.0
    factors: Any = 1.0
    lower: Any = -np.inf
    upper: Any = np.inf
    groups: Any = None
    within: Any = None  # a constraint set
    intercept: bool = True
    weights: Any = None
    offset: Any = None

    def but(self, **changes):
        return replace(self, **changes)

    def problem(self, **options):
        if self.within:
            penalty = self.within
        elif self.groups is None:
            penalty = fo.ElasticNet(l1=self.l1, l2=self.l2, factors=self.factors, lower=self.lower, upper=self.upper)
        else:
            penalty = fo.GroupLasso(self.l1, self.groups, l2=self.l2, factors=self.factors)
        options |= {"fit_intercept": self.intercept, "sample_weight": self.weights, "offset": self.offset}
        return fo.Problem(self.X, self.y, WITH_PARAMETERS.get(self.loss, self.loss), penalty, **options)

    def solve(self, solver="auto", **options):
        return fo.solve(self.problem(), solver, **options)

    def suits(self, solver):
        """What the manual says that each solver takes."""
        separable, smooth = self.groups is None and not self.within, self.loss not in KINKED
        unbounded = np.all(np.isinf(self.lower) & np.isinf(self.upper) & np.isfinite(self.factors))
        quadratic = separable and not self.l1 and unbounded
        needs = {
            "newton": separable,
            "sdca": separable and self.loss != "multinomial",
            "pdhg": separable and self.loss != "multinomial",
            "saga": separable and smooth,
            "svrg": separable and smooth,
            "sag": quadratic and smooth,
        }
        return needs.get(solver, True)

    @functools.cached_property
    def dense(self):
        return np.asarray(self.X.toarray() if sp.issparse(self.X) else self.X, np.float64)

    @property
    def shares(self):
        weights = np.ones(len(self.y)) if self.weights is None else np.asarray(self.weights, np.float64)
        return weights / weights.sum()

    def _blocks(self):
        """Each penalised set of features, with its factor."""
        labels = np.arange(self.X.shape[1]) if self.groups is None else np.asarray(self.groups)
        members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
        return zip(members, np.broadcast_to(self.factors, len(members)), strict=True)

    def objective(self, w, b):
        z = self.dense @ w + b + (0 if self.offset is None else self.offset)
        total = self.shares @ LOSSES[self.loss](self.y, z)
        for members, factor in self._blocks():
            if w[members].any():
                size = np.abs(w[members]).sum() if self.groups is None else np.linalg.norm(w[members])
                total += factor * (self.l1 * size + self.l2 * np.sum(w[members] ** 2) / 2)
        return total

    @functools.cached_property
    def solution(self):
        n_rows, n_features = self.X.shape
        scores = (int(self.y.max()) + 1,) if self.loss == "multinomial" else ()
        w, b = cp.Variable((n_features, *scores)), cp.Variable((1, *scores))
        z = self.dense @ w + np.full((n_rows, 1), float(self.intercept)) @ b
        total = self.shares @ _CONIC_LOSSES[self.loss](self.y, z if self.offset is None else z + self.offset)
        lower, upper = (np.broadcast_to(end, n_features).copy() for end in (self.lower, self.upper))
        for members, factor in self._blocks():
            block = cp.vec(w[members], order="C")
            if factor == np.inf:
                lower[members] = upper[members] = 0
                continue
            if factor * self.l1:
                total += factor * self.l1 * cp.norm(block, 1 if self.groups is None else 2)
            if factor * self.l2:
                total += factor * self.l2 * cp.sum_squares(block) / 2
        bounds = [w[j] >= lower[j] for j in np.flatnonzero(np.isfinite(lower))]
        bounds += [w[j] <= upper[j] for j in np.flatnonzero(np.isfinite(upper))]
        flat = cp.vec(w, order="C")
        match self.within:
            case fo.Simplex(total=size):
                bounds += [flat >= 0, cp.sum(flat) == size]
            case fo.L1Ball(radius=size) | fo.L2Ball(radius=size):
                bounds += [cp.norm(flat, 1 if isinstance(self.within, fo.L1Ball) else 2) <= size]
        tight = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), 1e-11)
        with warnings.catch_warnings():  # it may stop short of these; `check_solved` demands agreement from both sides
            warnings.filterwarnings("ignore", "Solution may be inaccurate")
            cp.Problem(cp.Minimize(total), bounds).solve("CLARABEL", **tight)
        return self._inside(np.clip(w.value.T, lower, upper).T), b.value[0] * self.intercept

    def _inside(self, w):
        """Scaled into the constraint set."""
        match self.within:
            case fo.Simplex(total=size):
                return np.maximum(w, 0) * size / np.maximum(w, 0).sum()
            case fo.L1Ball(radius=size) | fo.L2Ball(radius=size):
                return w * size / max(np.linalg.norm(w.ravel(), 1 if isinstance(self.within, fo.L1Ball) else 2), size)
        return w

    @property
    def optimum(self):
        """The objective at cvxpy's answer, made feasible, so never below the true optimum."""
        return self.objective(*self.solution)

    def check_claims(self, result):
        """Whatever state a run ended in, its point is feasible, and its objective and gap are true."""
        value = self.objective(result.coef, result.intercept)
        np.testing.assert_allclose(result.objective, value, rtol=1e-10)
        assert np.all((self.lower <= result.coef.T) & (self.upper >= result.coef.T))
        np.testing.assert_allclose(self._inside(result.coef), result.coef, rtol=1e-13)
        assert self.intercept or not np.any(result.intercept)
        assert result.gap >= value - self.optimum - 1e-13 * value

    def check_solved(self, result, tol=1e-6):
        self.check_claims(result)
        assert result.converged
        assert result.gap <= tol * result.objective * 1.001 + 1e-14 or result.status == "stationary"
        assert -1e-7 <= result.objective / self.optimum - 1 <= tol + 1e-13


def noisy_targets(X, loss, rng):
    """Targets that no linear model fits exactly or separates."""
    shape = (X.shape[1], 3) if loss == "multinomial" else X.shape[1]
    z = X @ rng.standard_normal(shape)
    z = (z - z.mean(axis=0)) / (z.std() or 1)
    if loss == "multinomial":
        return np.argmax(z + rng.gumbel(size=z.shape), axis=1).astype(float)
    if loss == "poisson":
        return rng.poisson(np.exp(0.5 + z / 2)).astype(float)
    if loss in ("logistic", "hinge", "squared_hinge"):
        return np.where(z + rng.logistic(size=z.size) > 0.3, 1.0, -1.0)
    return 1 + z + rng.standard_normal(z.size)


def random_case(loss="squared", shape=(120, 8), density=0.6, seed=0, weighted=False, **changes):
    """CSR data. A weighted case has offsets too, and some rows of weight 0."""
    rng = np.random.default_rng(seed)
    X = sp.csr_array(rng.normal(0.3, 1, shape) * (rng.random(shape) < density))
    case = Case(X, noisy_targets(X, loss, rng), loss)
    if weighted:
        weights = rng.uniform(0.2, 3, shape[0]) * (rng.random(shape[0]) > 0.1)
        case = case.but(
            weights=weights, offset=rng.normal(0, 0.3, (shape[0], 3) if loss == "multinomial" else shape[0])
        )
    return case.but(**changes)


def solvers_for(case):
    return [solver for solver in SOLVERS if case.suits(solver)]
