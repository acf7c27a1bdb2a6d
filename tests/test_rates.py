"""The textbook update rules of SVRG, SAGA and SAG, and the rates that are proved for them."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.special import expit

import fastopt as fo
from fastopt import theory
from fastopt.solvers.sampling import Sampler

pytestmark = pytest.mark.filterwarnings("ignore::fastopt.ConvergenceWarning")
SEEDS = range(20)


class LeastSquares:
    """Dense and unpenalised, so that L and m are known exactly."""

    def __init__(self, n_rows=200, uneven=False):
        rng = np.random.default_rng(0)
        X = rng.standard_normal((n_rows, 4))
        X /= np.linalg.norm(X, axis=1, keepdims=True)
        X *= rng.uniform(0.3, 3, (n_rows, 1)) if uneven else 1
        self.X, self.y, self.n = X, X @ np.arange(1.0, 5) + rng.standard_normal(n_rows), n_rows
        self.best = np.linalg.lstsq(X, self.y, rcond=None)[0]
        self.norms, self.m = np.sum(X**2, axis=1), np.linalg.eigvalsh(X.T @ X / n_rows)[0]
        self.L = self.norms.max()

    def excess(self, w):
        return np.mean((self.X @ (w - self.best)) ** 2) / 2

    def distance(self, w):
        return np.sum((w - self.best) ** 2)

    def mean_curve(self, solver, measure, n_epochs):
        problem, curves = fo.Problem(self.X, self.y, fit_intercept=False), []
        for seed in SEEDS:
            seen = []
            fo.solve(problem, solver, tol=0, seed=seed, max_epochs=n_epochs, callback=seen.append)
            curve = [measure(result.coef) for result in seen]
            curves.append(curve + curve[-1:] * (n_epochs - len(curve)) if curve else [np.inf] * n_epochs)
        return np.mean(curves, axis=0)


def svrg_meets_its_rate(snapshot, sampling, step_factor):
    data = LeastSquares(uneven=sampling == "importance")
    chances = (1 / data.n + data.norms / data.norms.sum()) / 2 if sampling == "importance" else 1 / data.n
    L = np.max(data.norms / data.n / chances)
    step, T = 1 / (10 * L), int(100 * L / data.m)
    rate = theory.svrg_rate(L, data.m, step, T)
    assert rate == pytest.approx(3 / 8, rel=0.01)
    solver = fo.SVRG(step=step * step_factor, sampling=sampling, snapshot=snapshot, inner_steps=T)
    return np.all(data.mean_curve(solver, data.excess, 8) <= data.excess(0) * rate ** np.arange(1, 9))


def saga_meets_its_rate(step_factor):
    data = LeastSquares()
    rate = theory.saga_rate(data.L, data.m, data.n)
    # The table starts at zero, so the potential's second term is that of the derivatives at the optimum.
    start = data.distance(0) + data.n / (3 * data.L) * np.mean((data.X @ data.best - data.y) ** 2)
    curve = data.mean_curve(fo.SAGA(step=step_factor * theory.saga_step(data.L), sampling="uniform"), data.distance, 30)
    return np.all(curve <= start * rate ** (data.n * np.arange(1, 31)))


def sag_meets_its_rate(step_factor):
    data = LeastSquares()
    rate = theory.sag_rate(data.L, data.m, data.n)
    noise = np.mean(data.norms * (data.X @ data.best - data.y) ** 2)
    start = data.excess(0) + 4 * data.L / data.n * data.distance(0) + noise / (16 * data.L)
    curve = data.mean_curve(fo.SAG(step=step_factor * theory.sag_step(data.L), sampling="uniform"), data.excess, 30)
    return np.all(curve <= start * rate ** (data.n * np.arange(1, 31)))


@pytest.mark.parametrize("sampling", ["uniform", "importance"])
@pytest.mark.parametrize("snapshot", ["random", "mean"])
def test_svrg_rate(snapshot, sampling):
    assert svrg_meets_its_rate(snapshot, sampling, 1)
    assert not svrg_meets_its_rate(snapshot, sampling, 0.02)


@pytest.mark.parametrize("meets_its_rate", [saga_meets_its_rate, sag_meets_its_rate])
def test_table_methods_rates(meets_its_rate):
    assert meets_its_rate(1)
    assert not meets_its_rate(0.002)


def test_svrg_second_moment():
    data, rng = LeastSquares(uneven=True), np.random.default_rng(0)
    shares = []
    for x, snapshot in data.best + rng.standard_normal((50, 2, 4)):
        estimates = data.X * (data.X @ (x - snapshot))[:, None] + data.X.T @ (data.X @ snapshot - data.y) / data.n
        bound = theory.svrg_second_moment(data.L, data.excess(x), data.excess(snapshot))
        shares.append(np.mean(np.sum(estimates**2, axis=1)) / bound)
    assert 0.25 < max(shares) <= 1


def test_known_rates():
    assert theory.svrg_rate(2, 0.5, 1 / 12, 36) == pytest.approx(3 / 2)
    assert theory.svrg_rate(2, 0.5, *theory.svrg_settings(2, 0.5)) == pytest.approx(1 / 2)
    assert theory.svrg_rate(2, 0.5, 0.3, 1000) == np.inf
    assert (theory.saga_rate(1, 0.003, 10), theory.saga_rate(1, 1, 10)) == pytest.approx((0.999, 0.975))
    assert (theory.sag_rate(1, 0.016, 10), theory.sag_rate(1, 1, 10)) == pytest.approx((0.999, 0.9875))


def plain_loop(X, y, solver, l1, l2, orders):
    """Logistic regression by the rule in the manual, one dense row at a time."""
    A = np.c_[X, np.ones(y.size)]
    reach = solver.step / np.mean(A != 0, axis=0)
    penalised = np.arange(A.shape[1]) < X.shape[1]
    x, table = np.zeros(A.shape[1]), np.zeros(y.size)
    for order in orders:
        if isinstance(solver, fo.SVRG):
            table = -y * expit(-y * (A @ x))
        visited = []
        for i in order:
            fresh, mean = -y[i] * expit(-y[i] * (A[i] @ x)), A.T @ table / y.size
            change = (fresh - table[i]) * A[i]
            v = x - reach * mean - (reach / y.size if isinstance(solver, fo.SAG) else solver.step) * change
            prox = np.sign(v) * np.maximum(np.abs(v) - reach * l1 * penalised, 0) / (1 + reach * l2 * penalised)
            visited.append(x := np.where(A[i] != 0, prox, x))
            if not isinstance(solver, fo.SVRG):
                table[i] = fresh
        if getattr(solver, "snapshot", None) == "mean":
            x = np.mean(visited, axis=0)
    return x


@pytest.mark.parametrize("density", [0.3, 1.0])
@pytest.mark.parametrize(
    ("solver", "l1", "l2"),
    [
        (fo.SAGA(0.1, "uniform"), 0.01, 0.01),
        (fo.SAGA(0.1, "uniform"), 0.0, 15.0),
        (fo.SAG(0.02, "uniform"), 0.0, 0.1),
        (fo.SVRG(0.1, "uniform"), 0.01, 0.0),
        (fo.SVRG(0.1, "uniform", snapshot="mean"), 0.01, 15.0),
        (fo.SVRG(0.1, "shuffled", snapshot="random"), 0.01, 0.01),
    ],
    ids=repr,
)
def test_sparse_steps_equal_a_plain_loop(solver, l1, l2, density, monkeypatch):
    rng, orders, draw = np.random.default_rng(1), [], Sampler.draw
    X, y = rng.standard_normal((30, 6)) * (rng.random((30, 6)) < density), rng.choice([-1.0, 1.0], 30)
    if density < 1:
        X[:, 0] = np.arange(30) == 7
    monkeypatch.setattr(Sampler, "draw", lambda *args: orders.append(draw(*args)) or orders[-1])
    problem = fo.Problem(sp.csr_array(X), y, "logistic", fo.ElasticNet(l1=l1, l2=l2))
    result = fo.solve(problem, solver, tol=0, max_epochs=4, warm_start=(np.zeros(6), 0.0))
    assert len(orders) == 4
    np.testing.assert_allclose(
        np.r_[result.coef, result.intercept], plain_loop(X, y, solver, l1, l2, orders), atol=1e-12
    )
