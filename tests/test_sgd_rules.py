"""Each sparse shortcut of SGD and mini-batch SVRG against a plain dense loop of the textbook rule."""

import math

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import brentq
from scipy.special import expit, softmax

import fastopt as fo
from fastopt.solvers.sampling import Sampler
from fastopt.solvers.stochastic import sparse_steps
from fastopt.solvers.stochastic.sparse_steps import SparseSteps

pytestmark = pytest.mark.filterwarnings("ignore::fastopt.ConvergenceWarning")
N_ROWS, N_COLUMNS = 60, 9
AVERAGES = ("last", "uniform", "step", "linear", "tail")
GROUPS = np.arange(N_COLUMNS) // 3
PENALTIES = {
    "none": None,
    "l2": fo.L2(0.05),
    "step times l2 above 1": fo.L2(30.0),
    "l1": fo.L1(0.02),
    "elastic net": fo.ElasticNet(l1=0.01, l2=0.1),
    "factors": fo.ElasticNet(l1=0.01, l2=0.1, factors=[0, 1, 2, 1, np.inf, 0.5, 1, 0, 1]),
    "box": fo.Box(-0.05, 0.1),
    "non-negative l1": fo.L1(0.005, lower=0),
    "bounds that exclude 0": fo.ElasticNet(
        l1=0.01, l2=0.2, lower=np.linspace(-0.5, 0.2, N_COLUMNS), upper=np.linspace(-0.1, 0.4, N_COLUMNS)
    ),
    "l2 ball": fo.L2Ball(0.3),
    "l1 ball": fo.L1Ball(0.5),
    "simplex": fo.Simplex(),
    "groups": fo.GroupLasso(0.02, GROUPS, l2=0.1),
}
SEPARABLE = list(PENALTIES)[:9]


def dense_prox(penalty, v, step):
    """v is columns x scores, and the step one number or one for each."""
    match penalty:
        case None:
            return v
        case fo.L2Ball(radius=size):
            return v * size / max(np.linalg.norm(v), size)
        case fo.L1Ball(radius=size) if np.abs(v).sum() <= size:
            return v
        case fo.L1Ball(radius=size) | fo.Simplex(total=size):
            heights = v if isinstance(penalty, fo.Simplex) else np.abs(v)
            ranked = np.sort(heights.ravel())[::-1]
            level = np.max((np.cumsum(ranked) - size) / np.arange(1, v.size + 1))
            return np.maximum(heights - level, 0) * (1 if isinstance(penalty, fo.Simplex) else np.sign(v))
        case fo.GroupLasso(l1=l1, l2=l2):
            norms = np.sqrt(np.bincount(GROUPS, np.sum(v**2, axis=1)))[GROUPS, None]
            return v * np.maximum(1 - step * l1 / np.maximum(norms, 1e-300), 0) / (1 + step * l2)
    factors, lower, upper = (np.reshape(part, (-1, 1)) for part in (penalty.factors, penalty.lower, penalty.upper))
    held, factors = factors == np.inf, np.where(factors == np.inf, 0, factors)
    shrunk = np.sign(v) * np.maximum(np.abs(v) - step * factors * penalty.l1, 0) / (1 + step * factors * penalty.l2)
    return np.clip(shrunk, lower, upper) * ~held


class Data:
    """Sparse enough that coefficients cross zero between visits, with a column that only one row holds."""

    def __init__(self, loss="logistic", seed=0):
        rng, self.loss, self.width = np.random.default_rng(seed), loss, 3 if loss == "multinomial" else 1
        X = rng.standard_normal((N_ROWS, N_COLUMNS)) * (
            rng.random((N_ROWS, N_COLUMNS)) < np.linspace(0, 0.5, N_COLUMNS)
        )
        X[7, 0] = 1
        self.A, self.weights = np.c_[X, np.ones(N_ROWS)], rng.uniform(0.5, 2, N_ROWS)
        self.y = np.arange(N_ROWS) % 3 if self.width > 1 else rng.choice([-1.0, 1.0], N_ROWS)
        self.offset, self.start = (
            rng.normal(0, 0.3, (N_ROWS, self.width)),
            rng.normal(0, 0.3, (N_COLUMNS + 1, self.width)),
        )

    def gradient(self, i, x):
        z, y = self.A[i] @ x + self.offset[i], self.y[i]
        if self.loss == "multinomial":
            return np.outer(self.A[i], softmax(z) - np.eye(3)[y])
        return np.outer(self.A[i], -y * (expit(-y * z) if self.loss == "logistic" else y * z < 1))

    def feasible_start(self, penalty):
        return np.r_[dense_prox(penalty, self.start[:-1], 0.0), self.start[-1:]]

    def solve(self, solver, penalty, epochs, monkeypatch, layout=sp.csr_array, **options):
        """The model, the draws, and their chances."""
        orders, samplers, draw = [], [], Sampler.draw
        monkeypatch.setattr(Sampler, "draw", lambda *a: samplers.append(a[0]) or orders.append(draw(*a)) or orders[-1])
        flat = np.ravel if self.width == 1 else np.asarray
        problem = fo.Problem(
            layout(self.A[:, :-1]), self.y, self.loss, penalty, sample_weight=self.weights, offset=flat(self.offset)
        )
        start = flat(self.start[:-1]), self.start[-1].squeeze()
        result = fo.solve(problem, solver, tol=0, max_epochs=epochs, warm_start=start, **options)
        monkeypatch.undo()
        assert len(orders) == epochs
        gains = self.weights / self.weights.sum() / samplers[0].probabilities
        return np.append(result.coef, result.intercept).reshape(-1, self.width), orders, gains


def plain_sgd(data, solver, penalty, orders, gains):
    batches = np.concatenate(orders).reshape(-1, solver.batch_size or 1)
    k = np.arange(1, len(batches) + 1)
    match solver.step:
        case fo.Decay(scale=scale, power=power):
            steps = scale / k**power
        case fo.StronglyConvex(m=m):
            steps = 2 / (m * (k + 1))
        case fo.FixedHorizon(scale=scale):
            steps = np.full(k.size, scale / math.sqrt(k.size))
        case step:
            steps = np.array([step(int(number)) if callable(step) else step for number in k])
    x, squares, points = data.feasible_start(penalty), 0.0, []
    for step, batch in zip(steps, batches, strict=True):
        points.append(x)
        gradient = np.mean([gains[i] * data.gradient(i, x) for i in batch], axis=0)
        squares = squares + gradient**2
        step = step / np.sqrt(np.where(squares > 0, squares, np.inf)) if solver.adagrad else np.full(x.shape, step)
        x = x - step * gradient
        x[:-1] = dense_prox(penalty, x[:-1], step[:-1])
    if solver.average == "last":
        return x
    tail = k > 2 ** (k.size.bit_length() - 2)
    return np.average(points, 0, {"uniform": None, "step": steps, "linear": k, "tail": tail}[solver.average])


def check(solver, penalty, monkeypatch, data=None, epochs=5, **options):
    data = data or Data()
    x, orders, gains = data.solve(solver, PENALTIES[penalty], epochs, monkeypatch, **options)
    np.testing.assert_allclose(x, plain_sgd(data, solver, PENALTIES[penalty], orders, gains), rtol=0, atol=1e-12)


@pytest.mark.parametrize("penalty", PENALTIES)
def test_every_average_and_batch_size(penalty, monkeypatch):
    for average in AVERAGES:
        for batch_size in 1, 7:
            check(fo.SGD(fo.Decay(0.8), average, batch_size=batch_size), penalty, monkeypatch)


@pytest.mark.parametrize("penalty", SEPARABLE)
def test_adagrad(penalty, monkeypatch):
    for average in AVERAGES:
        for batch_size in 1, 7:
            check(fo.SGD(0.2, average, "uniform", batch_size, adagrad=True), penalty, monkeypatch)


@pytest.mark.parametrize(
    "step",
    [0.1, fo.Decay(1, 0.75), fo.FixedHorizon(2), fo.StronglyConvex(0.5), lambda k: 0.3 / math.log(k + 2)],
    ids=["constant", "power", "horizon", "strongly convex", "own"],
)
@pytest.mark.parametrize("sampling", ["uniform", "shuffled", "importance", np.arange(1.0, N_ROWS + 1) + 20], ids=len)
def test_every_schedule_and_sampling(step, sampling, monkeypatch):
    check(fo.SGD(step, "step", sampling), "elastic net", monkeypatch)


@pytest.mark.parametrize("penalty", ["l2", "elastic net", "l2 ball", "groups"])
@pytest.mark.parametrize("loss", ["hinge", "multinomial"])
def test_other_losses(loss, penalty, monkeypatch):
    for batch_size in 1, 4:
        check(fo.SGD(fo.Decay(0.5), "linear", batch_size=batch_size), penalty, monkeypatch, Data(loss, seed=1))


@pytest.mark.parametrize("penalty", ["l2", "l1", "bounds that exclude 0", "l2 ball"])
def test_a_long_run_with_checks_on_the_way(penalty, monkeypatch):
    check(fo.SGD(0.02, "uniform"), penalty, monkeypatch, epochs=80, check_every=7)


def test_dense_rows(monkeypatch):
    check(fo.SGD(0.2, "linear", adagrad=True), "elastic net", monkeypatch, layout=np.array)
    check(fo.SGD(fo.Decay(0.5), "linear"), "elastic net", monkeypatch, layout=np.array)


@pytest.mark.parametrize("loss", ["hinge", "multinomial"])
@pytest.mark.parametrize("penalty", [fo.L2(1e-3), fo.ElasticNet(l1=1e-3, l2=0.1)], ids=["weak l2", "elastic net"])
def test_rows_longer_than_the_bench_in_a_model_wide_enough_to_prefetch(loss, penalty, monkeypatch):
    data, rng, n_columns = Data(loss), np.random.default_rng(2), 400
    X = rng.normal(0, 0.1, (N_ROWS, n_columns)) * (rng.random((N_ROWS, n_columns)) < np.linspace(0, 1, N_ROWS)[:, None])
    data.A, data.start = np.c_[X, np.ones(N_ROWS)], rng.normal(0, 0.1, (n_columns + 1, data.width))
    monkeypatch.setitem(PENALTIES, "own", penalty)
    for solver in *(fo.SGD(0.05, "linear", batch_size=size, adagrad=True) for size in (1, 4)), fo.SGD(0.3, "linear"):
        with pytest.MonkeyPatch.context() as limits, pytest.MonkeyPatch.context() as draws:
            limits.setattr(sparse_steps, "CACHED_NUMBERS", 100)
            limits.setattr(sparse_steps, "_FEW_COEFFICIENTS", 100)
            check(solver, "own", draws, data, epochs=2)


def test_a_coefficient_comes_to_rest_at_the_right_step_of_an_erratic_schedule(monkeypatch):
    steps = np.random.default_rng(3).lognormal(-4, 2, 10_000).clip(max=1)
    for penalty in "l1", "bounds that exclude 0":
        check(fo.SGD(lambda k: steps[int(k)], "linear"), penalty, monkeypatch, epochs=20)


def test_the_default_rule_is_implicit_with_a_step_for_each_scale_of_column(monkeypatch):
    data, penalty, seen, take = Data(), PENALTIES["elastic net"], [], SparseSteps._take
    data.loss, data.A = "hinge", data.A * np.r_[1, 1, 1, 1e3, 1, 1e-3, 1, 1, 1, 1]
    data.start[3] /= 1e3

    def record(self, source, order, steps, weights):
        seen.append(steps[np.append(self._store.classes.of_column, -1)].T)
        return take(self, source, order, steps, weights)

    monkeypatch.setattr(SparseSteps, "_take", record)
    result, orders, gains = data.solve(fo.SGD(average="last"), penalty, 3, monkeypatch)
    x, steps = data.start, np.concatenate(seen)[:, :, None]
    assert 1e4 * steps[0, 3] < steps[0, 4] < steps[0, 5]
    for i, step in zip(np.concatenate(orders), steps, strict=True):
        direction = gains[i] * data.y[i] * step * data.A[i][:, None]

        def margin(share, i=i, x=x, direction=direction):
            return (data.y[i] * (data.A[i] @ (x + share * direction) + data.offset[i]) - 1).item()

        x = x + direction * (0 if margin(0) >= 0 else 1 if margin(1) <= 0 else brentq(margin, 0, 1, xtol=1e-16))
        x[:-1] = dense_prox(penalty, x[:-1], step[:-1])
    np.testing.assert_allclose(result, x, rtol=0, atol=1e-12)


@pytest.mark.parametrize("snapshot", ["last", "mean"])
@pytest.mark.parametrize("full", [False, True], ids=["sparse", "full"])
@pytest.mark.parametrize("loss", ["logistic", "multinomial"])
def test_mini_batch_svrg(loss, full, snapshot, monkeypatch):
    """On full rows each column's share is 1, which leaves the textbook rule."""
    data, penalty, step = Data(loss), PENALTIES["elastic net"], 0.2
    data.A[:, :-1] += full * np.random.default_rng(0).normal(0, 0.1, (N_ROWS, N_COLUMNS))
    result, orders, gains = data.solve(fo.SVRG(step, "uniform", snapshot, batch_size=8), penalty, 3, monkeypatch)
    x, holds = data.start, data.A != 0
    for order in orders:
        start, points = x, []
        mean = np.average([data.gradient(i, start) for i in range(N_ROWS)], 0, data.weights)
        for batch in order.reshape(-1, 8):
            change = np.mean([gains[i] * (data.gradient(i, x) - data.gradient(i, start)) for i in batch], axis=0)
            share = (holds[batch].mean(axis=0) / holds.mean(axis=0))[:, None]
            x = x - step * (change + share * mean)
            x[:-1] = dense_prox(penalty, x[:-1], step * share[:-1])
            points.append(x)
        x = np.mean(points, axis=0) if snapshot == "mean" else x
    np.testing.assert_allclose(result, x, rtol=0, atol=1e-12)
