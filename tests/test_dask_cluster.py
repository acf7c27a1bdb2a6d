"""On a cluster of worker processes: the answers, the traffic, lost workers and what is left behind."""

import gc
import json
import os
import pickle
import signal
import time
import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from blocks import by_label, on_dask, split
from distributed import Client, LocalCluster, futures_of, get_task_stream
from reference import random_case

import fastopt as fo
from fastopt.cli import main
from fastopt.linear_model import LogisticRegression
from fastopt.remote import rounds
from fastopt.remote.recipes import summed

CASE = by_label(random_case("logistic", weighted=True, l2=0.01))


@pytest.fixture(scope="module")
def client():
    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None, "memory_limit": None}
    settings["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # its status pages are served regardless
    quiet = {"distributed.worker.profile.enabled": False, "distributed.admin.tick.interval": "1s"}  # saves CPU
    with (
        dask.config.set(quiet),
        LocalCluster(n_workers=3, silence_logs=50, **settings) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture(params=["calls", "tasks"])
def route(request, client, monkeypatch):
    monkeypatch.setattr(rounds, "MOST_CALLED", 8 * (request.param == "calls"))


def stored(client):
    return client.run(lambda dask_worker: set(dask_worker.data))


def becomes_empty(client, between=lambda: None):
    for _ in range(300):
        if not client.cluster.scheduler.tasks:
            return True
        between()
        time.sleep(0.1)
    return False


@pytest.mark.parametrize(
    ("loss", "penalty", "solver"),
    [
        ("logistic", {"l2": 0.01}, "auto"),
        ("logistic", {"l1": 0.02}, "auto"),
        ("logistic", {"l1": 0.02, "l2": 0.05}, "fista"),
        ("squared", {"l1": 0.05, "l2": 0.01}, "newton"),
        ("multinomial", {"l2": 0.01}, "newton"),
        ("hinge", {"l1": 0.02}, "auto"),
    ],
)
def test_the_answer_is_that_of_one_machine(client, loss, penalty, solver):
    case = by_label(random_case(loss, weighted=True, **penalty))
    there, here = on_dask(case).solve(solver, tol=1e-8), case.solve(tol=1e-8)
    case.check_solved(there, 1e-8)
    np.testing.assert_allclose(there.coef, here.coef, atol=1e-3)
    np.testing.assert_array_equal(there.coef == 0, here.coef == 0)
    assert there.dual is None


def test_answers_merge_in_a_tree(client, monkeypatch):
    """Blocks whose place is unknown get a task each, which stands in for many workers."""
    problem = on_dask(CASE).problem()
    transport, merges = problem.matrix.session.transport, []
    transport._strays, transport._groups, transport._calls = transport._futures, {}, False
    monkeypatch.setattr(rounds, "FAN_IN", 2)
    submit = client.submit
    monkeypatch.setattr(client, "submit", lambda f, *args, **named: merges.append(f) or submit(f, *args, **named))
    w = np.linspace(-1, 1, 8)
    assert fo.Evaluator(problem).objective((w, 0.5)) == pytest.approx(CASE.objective(w, 0.5), rel=1e-13)
    assert merges.count(rounds.merged) == 2


def test_problems_and_clients_do_not_share_values(client):
    X, y, other = split(CASE.X), split(CASE.y), CASE.but(weights=None, offset=None)
    with dask.config.set(delayed_pure=True), Client(client.scheduler.address):
        problems = fo.Problem(X, y, "logistic", fo.L2(0.01)), fo.Problem(X, y, "squared", fo.L2(0.01))
        other.but(loss="squared").check_solved(fo.solve(problems[1]))
        other.check_solved(fo.solve(problems[0]))
    with pytest.raises(ConnectionError, match=r"client is closed.*make the problem again"):
        fo.solve(problems[0])
    assert becomes_empty(client)


def test_blocks_that_the_cluster_dropped_are_reported(client, route):
    problem = on_dask(CASE).problem()
    client.cancel(problem.matrix.session.transport._futures)
    assert becomes_empty(client)
    with pytest.raises(ConnectionError, match="no longer on the cluster"):
        fo.solve(problem)
    assert becomes_empty(client)


def test_a_failed_round_leaves_nothing_behind(client):
    """A call that fails is tried again as a task."""
    matrix = on_dask(CASE).problem().matrix
    with pytest.raises(AttributeError, match="no_such"):
        summed(getattr, matrix, "no_such")
    del matrix
    assert becomes_empty(client, gc.collect)  # Dask's exception is in a cycle with its frames


def test_a_scheduler_does_not_look_idle_during_a_solve(client):
    problem = on_dask(CASE).problem()
    problem.matrix.session.transport._last_seen -= rounds.MOST_SECONDS_UNSEEN
    with get_task_stream(client) as stream:
        fo.Evaluator(problem).objective(np.zeros(9))
    assert any(task["key"].startswith("answer") for task in stream.data)


def test_a_bad_block_is_named_and_nothing_is_left(client, route):
    bad_X, bad_y = CASE.dense.copy(), CASE.y.copy()
    bad_X[15, 2], bad_y[70] = np.nan, 3
    with pytest.raises(ValueError, match=r"in block 2: X must be finite .* X\[3, 2\] is nan"):
        on_dask(CASE.but(X=bad_X)).problem()
    with pytest.raises(ValueError, match=r"in block 4: y must hold the labels .* y\[3\] is 3"):
        on_dask(CASE.but(y=bad_y)).problem()
    assert becomes_empty(client)


def test_nothing_stays_pinned_once_the_problem_is_dropped(client, route):
    problem = on_dask(CASE).problem()
    result = fo.solve(problem)
    model = LogisticRegression().fit(split(CASE.X), split(CASE.y))
    assert any(stored(client).values())
    del problem
    assert becomes_empty(client)
    assert result.converged
    assert model.converged_


def tall_block(seed):
    rng = np.random.default_rng(seed)
    X = sp.csr_array(rng.standard_normal((50_000, 5)))
    return X, np.sign(X @ np.arange(5.0) + 5 * rng.logistic(size=50_000))


def test_blocks_stay_put_and_only_the_model_travels(client, monkeypatch):
    pairs = [dask.delayed(tall_block)(seed) for seed in range(6)]
    X = da.concatenate([da.from_delayed(pair[0], (50_000, 5), meta=sp.csr_array((0, 0))) for pair in pairs])
    X, y = dask.persist(X, da.concatenate([da.from_delayed(pair[1], (50_000,), float) for pair in pairs]))
    sizes, ask = [], rounds.OnCluster.ask

    def measured(transport, request):
        sizes.append(len(pickle.dumps((request, answer := ask(transport, request)))))
        return answer

    monkeypatch.setattr(rounds.OnCluster, "ask", measured)
    problem = fo.Problem(X, y, "logistic", fo.L1(1e-3))
    places = client.who_has(futures_of(X) + problem.matrix.session.transport._futures)
    fo.solve(problem, tol=0.01)  # which compiles
    tracemalloc.start()
    result = fo.solve(problem)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.converged
    assert max(sizes) < 10_000
    assert peak < 8 * y.size / 2
    assert client.who_has(futures_of(X) + problem.matrix.session.transport._futures) == places
    lazy = result.predict(X)
    assert lazy.chunks == y.chunks
    assert 0.6 < (lazy == y).mean().compute() < 0.8


def test_the_command_fits_shards_on_a_scheduler(client, tmp_path, capsys):
    X, labels = CASE.X, np.array([3, 5, 9])[random_case("multinomial").y.astype(int)]
    fo.write_libsvm(tmp_path / "whole.svm", X, labels)
    (shards := tmp_path / "shards").mkdir()
    fo.write_libsvm(shards / "part-1.svm", X[:50], labels[:50])
    fo.write_libsvm(shards / "part-2.svm.gz", X[50:], labels[50:])
    wide = sp.csr_array((X.data, X.indices * 10**8, X.indptr), (120, 10**9))
    fo.write_libsvm(tmp_path / "wide.svm", wide, CASE.y)
    remote = ["--scheduler", client.scheduler.address, "--block-bytes", "4000"]
    for here, there, *options in [
        ("whole.svm", "shards", "--class-weights", "balanced", "--standardize"),
        ("whole.svm", "shards/part-*", "--loss", "multinomial", "--penalty", "l1"),
        ("wide.svm", "wide.svm", "--loss", "squared"),
    ]:
        facts, models = [], []
        for data, more in (here, []), (there, remote):
            common = ["--json", "--tol", "1e-9", "-o", str(tmp_path / "model.fo")]
            assert main(["fit", str(tmp_path / data), *common, *options, *more]) == 0
            facts.append(json.loads(capsys.readouterr().out))
            models.append(fo.load_model(tmp_path / "model.fo"))
        for name in "rows", "columns", "entries", "index_base", "classes", "nonzeros":
            assert facts[1][name] == facts[0][name]
        assert facts[1]["objective"] == pytest.approx(facts[0]["objective"], rel=1e-8)
        np.testing.assert_allclose(models[1].fit.coef, models[0].fit.coef, atol=1e-3)
    np.testing.assert_allclose(models[1].predict(split(wide)).compute(), models[1].predict(wide))
    assert main(["fit", str(shards), "--cv", *remote]) == 1
    assert "--cv cannot be given with --scheduler" in capsys.readouterr().err


def test_a_worker_killed_in_mid_solve_changes_nothing_but_the_time(client, route, tmp_path):
    """It is not restarted, which would be slow, and which Dask gives up on if the machine stalls."""
    case = by_label(random_case("hinge" if rounds.MOST_CALLED else "logistic", weighted=True, l2=0.01))
    problem, killed = on_dask(case).problem(), []
    calm, victim = fo.solve(problem, callback=lambda _: False), next(iter(problem.matrix.session.transport._groups))
    np.save(path := tmp_path / "X.npy", CASE.dense)
    with dask.annotate(workers=[victim], allow_other_workers=True):
        changed = fo.Problem(da.from_delayed(dask.delayed(np.load)(path), CASE.X.shape, float), CASE.y, "logistic")
    np.save(path, 2 * CASE.dense)

    def kill(result):
        if result.history.epochs[-1] == 2:
            next(one for one in client.cluster.workers.values() if one.worker_address == victim).close_gracefully()
            killed.append(client.run(os.getpid)[victim])
            os.kill(killed[0], signal.SIGKILL)

    troubled = fo.solve(problem, callback=kill)
    assert killed
    case.check_solved(troubled)
    np.testing.assert_allclose(troubled.history.objective, calm.history.objective, rtol=1e-9)
    np.testing.assert_allclose(troubled.coef, calm.coef, atol=1e-8)
    with pytest.raises(ValueError, match="in block 0: it was lost with its worker, and came back with other data"):
        fo.solve(changed)
