"""Comparisons that are not one large solve. Each yields (name, fastopt's seconds, the peer, its seconds)."""

import statistics
import timeit
from functools import partial

import numpy as np

import fastopt as fo

from ..bench_latency import SMALL_DATA, SMALL_SOLVE, process_seconds
from ..workloads import Workload, dense
from .contest import stopwatch
from .peers import column_major


def lasso_paths():
    """100 strengths, at the loosest tolerance that brings every point within 1e-6; and with fastopt certifying that."""
    sources = {"text": lambda: fo.datasets.documents(10_000, 30_000, seed=15), "dense": lambda: dense(300, 5000)}
    for name, source in sources.items():
        times = _path_seconds(Workload(source, "squared", l1=1, intercept=False))
        peer = min(("celer", "skglm"), key=lambda peer: times.get(peer, np.inf))
        yield f"100-point lasso path, {name}", times["fastopt"], peer, times[peer]
        yield f"100-point lasso path, {name}, certified", times["certified"], peer, times[peer]


def _path_seconds(job):
    import celer
    import skglm

    X, y, reference = column_major(job.data[0]), job.data[1], fo.path(job.problem(), tol=1e-8)
    lasso = partial(skglm.Lasso, fit_intercept=False, max_iter=200)
    tracers = {
        "fastopt": lambda alphas, tol: fo.path(job.problem(), strengths=alphas, tol=tol).coef.T,
        "certified": lambda alphas, _: fo.path(job.problem(), strengths=alphas).coef.T,
        "celer": lambda alphas, tol: celer.celer_path(X, y, "lasso", alphas=alphas, tol=tol, max_iter=200)[1],
        "skglm": lambda alphas, tol: lasso(tol=tol / 100).path(X, y, alphas)[1],
    }
    times, alphas = {}, reference.strengths
    for name, trace in tracers.items():
        trace(alphas[:3], 1e-2)
        for tol in np.logspace(-2, -10, 17):
            coefs = trace(alphas, tol)
            values = np.mean((X @ coefs - y[:, None]) ** 2, axis=0) / 2 + alphas * np.abs(coefs).sum(axis=0)
            if np.all(values <= reference.objective * (1 + 1e-6)):
                times[name] = statistics.median(stopwatch(trace, alphas, tol)[0] for _ in range(3))
                break
    return times


def tiny_solves():
    """100 × 10, with every library at its default tolerance."""
    from sklearn.linear_model import Lasso, LogisticRegression, Ridge
    from sklearn.svm import LinearSVC

    rivals = {
        "logistic": (LogisticRegression(), "logistic", {"l2": 1}),
        "ridge": (Ridge(), "squared", {"l2": 1}),
        "lasso": (Lasso(0.05), "squared", {"l1": 5}),
        "squared hinge": (LinearSVC(), "squared_hinge", {"l2": 1}),
        "hinge": (LinearSVC(loss="hinge"), "hinge", {"l2": 1}),
    }
    for name, (model, loss, penalty) in rivals.items():
        job = Workload(lambda: dense(100, 10), loss, **penalty)
        calls = lambda job=job: fo.solve(job.problem()), lambda job=job, model=model: model.fit(*job.data[:2])
        ours, theirs = (statistics.median(timeit.repeat(call, number=1, repeat=300)) for call in calls)
        yield f"100 × 10 {name}", ours, "scikit-learn", theirs


def start_up():
    rival = SMALL_DATA + "from sklearn.linear_model import LogisticRegression; LogisticRegression().fit(X, y)"
    ours, theirs = np.median([[process_seconds(SMALL_SOLVE), process_seconds(rival)] for _ in range(7)], axis=0)
    yield "new process, import and small solve", ours, "scikit-learn", theirs


OTHERS = {"paths": lasso_paths, "tiny": tiny_solves, "start-up": start_up}
