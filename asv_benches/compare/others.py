"""Comparisons that are not one large solve. Each yields (name, fastopt's seconds, the peer, its seconds)."""

import statistics
import timeit

import numpy as np

import fastopt as fo

from ..bench_latency import SMALL_DATA, SMALL_SOLVE, process_seconds
from ..workloads import Workload, dense
from .contest import stopwatch
from .peers import column_major


def lasso_paths():
    """100 strengths. Every point of a peer's path must be within 1e-6, as fastopt certifies that its own are."""
    sources = {"text": lambda: fo.datasets.documents(10_000, 30_000, seed=15), "dense": lambda: dense(300, 5000)}
    for name, source in sources.items():
        job = Workload(source, "squared", l1=1, intercept=False)
        ours = fo.path(job.problem())
        seconds = min(stopwatch(lambda job=job: fo.path(job.problem()))[0] for _ in range(2))
        peer_seconds, peer = min(_peer_paths(job, ours))
        yield f"100-point lasso path, {name}", seconds, peer, peer_seconds


def _peer_paths(job, ours):
    import celer
    import skglm

    X, y = column_major(job.data[0]), job.data[1]
    tracers = {
        "celer": lambda alphas, tol: celer.celer_path(X, y, "lasso", alphas=alphas, tol=tol, max_iter=200)[1],
        "skglm": lambda alphas, tol: skglm.Lasso(fit_intercept=False, tol=tol / 100, max_iter=200).path(X, y, alphas)[
            1
        ],
    }
    for peer, trace in tracers.items():
        trace(ours.strengths[:3], 1e-2)
        for tol in np.logspace(-3, -10, 15):
            seconds, coefs = stopwatch(trace, ours.strengths, tol)
            values = np.mean((X @ coefs - y[:, None]) ** 2, axis=0) / 2 + ours.strengths * np.abs(coefs).sum(axis=0)
            if np.all(values <= ours.objective * (1 + 1e-6)):
                yield seconds, peer
                break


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
