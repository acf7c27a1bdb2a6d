"""Whole solves against the CPU's."""

import re
from pathlib import Path

import numpy as np
import pytest
from samples import SHAPE, SIMULATED, assert_close, problem

import fastopt as fo
from fastopt.backends.cuda.vector import Vector
from fastopt.cli import main
from fastopt.linear_model import LinearSVC, Ridge

pytestmark = pytest.mark.usefixtures("one_thread_a_block")
BATCH = SHAPE[0] // 3
FACTORS = np.arange(SHAPE[1]) % 3 + 0.5
NET = fo.ElasticNet(l1=0.01, l2=0.3)


def check_certified(task, solver="auto", tol=1e-6 if SIMULATED else 1e-9, **options):
    result, best = fo.solve(task, solver, tol=tol, device="cuda", **options), fo.solve(task, tol=1e-12)
    assert result.status is best.status
    assert_close(result.objective, fo.Evaluator(task).objective(result))
    assert -1e-12 <= result.objective - best.objective <= min(result.gap, tol * result.objective) + 1e-15
    return result, best


@pytest.mark.parametrize(
    ("loss", "penalty"),
    [
        ("logistic", fo.L2(0.1)),
        ("multinomial", fo.L2(0.1, factors=FACTORS)),
        ("squared", fo.L1(0.05, factors=FACTORS)),
        ("logistic", fo.ElasticNet(l1=0.02, l2=0.1, lower=0)),
        ("squared", None),
    ],
)
def test_auto(loss, penalty):
    result, best = check_certified(problem(loss, penalty))
    assert result.solver == "newton"
    np.testing.assert_array_equal(result.coef == 0, best.coef == 0)


def test_a_kinked_loss():
    check_certified(problem("hinge", fo.L2(1.0)), tol=1e-2 if SIMULATED else 1e-6)


@pytest.mark.parametrize("solver", ["gd", "fista", fo.SVRG(batch_size=BATCH), fo.SVRG(snapshot="mean")], ids=str)
def test_first_order_solvers(solver):
    assert check_certified(problem("squared", fo.ElasticNet(l1=0.01, l2=1)), solver, 1e-3 if SIMULATED else 1e-7)


@pytest.mark.parametrize(
    ("loss", "solver"),
    [
        ("logistic", fo.GD("backtracking")),
        ("poisson", fo.FISTA()),
        ("logistic", fo.SGD(0.3, "tail", batch_size=BATCH)),
        ("multinomial", fo.SGD(fo.Decay(0.3), "linear", "importance", BATCH)),
        ("logistic", fo.SVRG(0.3, batch_size=BATCH, snapshot="mean")),
    ],
    ids=str,
)
def test_the_same_steps_give_the_same_point(loss, solver):
    task = problem(loss, NET, np.asarray)
    on_gpu, on_cpu = (list(fo.steps(task, solver, max_epochs=2, device=device))[-1] for device in ("cuda", "cpu"))
    assert_close(on_gpu.coef, on_cpu.coef, 1e-9)
    assert_close(on_gpu.intercept, on_cpu.intercept, 1e-9)
    assert_close(on_gpu.gap, on_cpu.gap, 1e-7)


def test_sgd_needs_no_settings():
    check_certified(problem("logistic", fo.L2(0.3), extras=False), "sgd", 0.05 if SIMULATED else 1e-3)


def test_sgd_is_not_thrown_by_the_columns_units():
    task = problem("squared", form=lambda X: (X + 0.1) * np.geomspace(1e-3, 1e3, X.shape[1]), extras=False)
    first, last = list(fo.steps(task, "sgd", max_epochs=5, device="cuda"))[-1].history.objective[[0, -1]]
    best = fo.solve(task).objective
    assert last - best < (first - best) / 4


@pytest.mark.parametrize("solver", ["newton", "fista", fo.SGD(batch_size=BATCH), fo.SVRG(batch_size=BATCH)], ids=str)
def test_a_huge_penalty_brings_a_warm_start_to_the_null_model(solver):
    task = problem("squared", fo.L1(1e6), extras=False)
    start = np.ones(task.n_features), task.samples.y.mean()
    result = list(fo.steps(task, solver, warm_start=start, max_epochs=2, device="cuda"))[-1]
    assert not result.coef.any()


@pytest.mark.parametrize("solver", ["newton", "fista", fo.SGD(batch_size=BATCH), fo.SVRG(batch_size=BATCH)], ids=str)
def test_only_scalars_come_back_during_a_run(solver, monkeypatch):
    sizes, to_host = [], Vector.to_host
    monkeypatch.setattr(Vector, "to_host", lambda vector: sizes.append(vector.size) or to_host(vector))
    task, counts = problem(penalty=fo.L2(0.01)), []
    for n_epochs in (1, 2):
        with pytest.warns(fo.ConvergenceWarning):
            fo.solve(task, solver, tol=0, max_epochs=n_epochs, check_every=1, device="cuda")
        counts.append(sum(size > 1 for size in sizes))
        sizes.clear()
    assert counts[0] == counts[1]


def test_a_warm_start_from_the_cpu_is_certified_at_once():
    task = problem(penalty=fo.L2(0.1))
    result, _ = check_certified(task, warm_start=fo.solve(task, tol=1e-12))
    assert result.history.epochs[-1] == 0


def test_separable_labels_are_reported():
    with pytest.warns(fo.ConvergenceWarning, match="separate"):
        result = fo.solve(fo.Problem([[-2.0], [-1.0], [1.0], [3.0]], [0, 0, 1, 1], "logistic"), device="cuda")
    assert result.status is fo.Status.NO_OPTIMUM


def test_the_manuals_example(monkeypatch):
    if SIMULATED:
        documents = fo.datasets.documents
        monkeypatch.setattr(fo.datasets, "documents", lambda *_: documents(30, 4, 3))
    page = (Path(__file__).parents[2] / "docs" / "gpu.md").read_text("utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := {})
    assert names["result"].converged
    assert len(names["gradients"]) == 2


def test_a_path():
    task = problem("squared", fo.L1(1), extras=False)
    on_gpu, on_cpu = (fo.path(task, n_points=3, min_ratio=0.5, device=device) for device in ("cuda", "cpu"))
    assert_close(on_gpu.strengths, on_cpu.strengths, 1e-9)
    assert_close(on_gpu.coef, on_cpu.coef, 1e-4)


@pytest.mark.parametrize("estimator", [Ridge(alpha=3), LinearSVC(C=0.1, dual=True)], ids=str)
def test_estimators(estimator):
    task = problem("multinomial", extras=False)
    X, y = task.matrix.source, task.samples.y
    expected = estimator.set_params(n_jobs=1 if SIMULATED else None).fit(X, y).objective_
    assert_close(estimator.set_params(device="cuda").fit(X, y).objective_, expected, 2e-6)
    assert estimator.solver_ == "newton"


def test_the_command(tmp_path):
    task, data = problem(extras=False), str(tmp_path / "train.svm")
    fo.write_libsvm(data, task.matrix.source, task.samples.y)
    for device in ("cuda", "cpu"):
        assert main(["fit", data, "--device", device, "-o", str(tmp_path / device)]) == 0
    assert_close(*(fo.load_model(tmp_path / device).result.objective for device in ("cuda", "cpu")), 2e-6)
