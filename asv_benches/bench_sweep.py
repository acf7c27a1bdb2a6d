"""Every feature through every interface, on inputs that nothing was tuned on.

Each case changes one thing in a plain problem. Its time is given in SciPy products `X @ w` on the same entries, so that
a slow corner stands out from the rest. `python -m asv_benches.bench_sweep [PATTERN]` prints the table.
"""

import functools
import re
import sys
import timeit
import warnings

import numpy as np
import scipy.sparse as sp

import fastopt as fo

from .workloads import dense


def _with_long_row(X):
    return sp.vstack([X, sp.csr_array(np.full((1, X.shape[1]), X.shape[1] ** -0.5))], format="csr")


def _hashed(X, width):
    columns = np.sort(np.random.default_rng(0).choice(width, X.shape[1], replace=False)).astype(np.int32)
    return sp.csr_array((X.data, columns[X.indices], X.indptr), (X.shape[0], width))


def _with_int64(X):
    return sp.csr_array((X.data, X.indices.astype(np.int64), X.indptr.astype(np.int64)), X.shape)


@functools.cache
def _text():
    return fo.datasets.documents(40_000, 20_000, 50, seed=21)


DATA = {
    "text": _text,
    "fields": lambda: fo.datasets.categories(60_000, [4, 9, 30, 70, 200, 600, 2000, 7000], seed=22),
    "dense": lambda: dense(15_000, 120),
    "wide": lambda: dense(400, 4000),
    "tiny": lambda: dense(200, 15),
    "float32": lambda: _text().astype(np.float32),
    "int64": lambda: _with_int64(_text()),
    "csc": lambda: _text().tocsc(),
    "coo": lambda: _text().tocoo(),
    "fortran": lambda: np.asfortranarray(dense(15_000, 120)),
    "hashed": lambda: _hashed(_text(), 10_000_000),
    "long row": lambda: _with_long_row(fo.datasets.documents(20_000, 1_000_000, 50, seed=23)),
}
# From the least L1 strength that zeroes every coefficient, the number of rows, and the number of columns.
PENALTIES = {
    "l2": lambda top, n, d: fo.L2(1 / n),
    "l1": lambda top, n, d: fo.L1(top / 30),
    "none": lambda top, n, d: None,
    "elastic net": lambda top, n, d: fo.ElasticNet(l1=top / 100, l2=1 / n),
    "positive": lambda top, n, d: fo.L2(1 / n, lower=0),
    "groups": lambda top, n, d: fo.GroupLasso(top / 20, np.arange(d) // 5),
    "l1 ball": lambda top, n, d: fo.L1Ball(0.2 / top),
    "l2 ball": lambda top, n, d: fo.L2Ball(0.1 / top),
    "simplex": lambda top, n, d: fo.Simplex(),
}
SHAPES = ("text", "fields", "dense", "wide", "tiny")
SMOOTH = ("squared", "huber", "poisson", "squared_hinge", "multinomial")


def _solve(solver="auto", **options):
    return lambda problem: fo.solve(problem(), solver, **options)


def _online(problem):
    given = problem.keywords
    fo.online.OnlineGradientDescent(given["X"].shape[1], loss=given["loss"]).run(given["X"], given["y"])


JOBS = {
    "auto": _solve(),
    **{solver: _solve(solver) for solver in ("newton", "cd", "sdca", "pdhg", "saga", "sag", "svrg")},
    "100 steps of fista": _solve("fista", max_epochs=100),
    "5 epochs of sgd": _solve("sgd", max_epochs=5),
    "5 epochs of adagrad": _solve(fo.SGD(adagrad=True), max_epochs=5),
    "weights": lambda problem: fo.solve(problem(sample_weight=1.0 + np.arange(problem.keywords["y"].size) % 7)),
    "standardize": lambda problem: fo.solve(problem(standardize=True)),
    "path": lambda problem: fo.path(problem()),
    "cross_validate": lambda problem: fo.cross_validate(problem()),
    "online": _online,
}
# Each row is crossed: data, losses, penalties, jobs.
_TABLE = [
    (DATA, ["logistic"], ["l2", "l1"], ["auto"]),
    (SHAPES, [*SMOOTH, "hinge", "quantile"], ["l2", "l1"], ["auto"]),
    (["text", "dense"], ["100 classes"], ["l2", "l1"], ["auto"]),
    (SHAPES, ["squared"], list(PENALTIES)[3:], ["auto"]),
    (["dense", "tiny"], ["logistic", "squared"], ["none"], ["auto"]),
    (["text", "dense", "hashed"], ["logistic"], ["l2"], [job for job in JOBS if job not in ("path", "cross_validate")]),
    (SHAPES, ["logistic", "squared"], ["l1"], ["path"]),
    (["fields", "tiny"], ["logistic"], ["l2"], ["cross_validate"]),
]
CASES = list(
    dict.fromkeys(
        ", ".join((data, loss, penalty, job))
        for sources, losses, penalties, jobs in _TABLE
        for data in sources
        for loss in losses
        for penalty in penalties
        for job in jobs
    )
)


@functools.cache
def _matrix(data):
    return DATA[data]()


def prepared(case):
    """The call to time, and the seconds of one SciPy product on as many entries."""
    data, loss, penalty, job = case.split(", ")
    X, (loss, n_classes) = _matrix(data), ("multinomial", 100) if loss == "100 classes" else (loss, 5)
    y = fo.datasets.planted_targets(X, loss, n_classes=n_classes, seed=24)
    make = functools.partial(fo.Problem, X=X, y=y, loss=loss)
    smooth = {"hinge": "logistic", "quantile": "huber"}.get(loss, loss)  # at a kink, the top takes a search
    top = fo.path(make(loss=smooth, penalty=fo.L1(1)), n_points=1).strengths[0]
    problem = functools.partial(make, penalty=PENALTIES[penalty](top, *X.shape))
    rows = sp.csr_array(X)
    rows, w = sp.csr_array((rows.data, rows.indices % 4096, rows.indptr), (y.size, 4096)), np.ones(4096)
    return lambda: JOBS[job](problem), min(timeit.repeat(lambda: rows @ w, number=1, repeat=5))


def best_seconds(call, budget=0.3):
    warnings.simplefilter("ignore")
    call()  # compiles
    first = timeit.timeit(call, number=1)
    return min([first, *timeit.repeat(call, number=1, repeat=min(20, int(budget / first)))])


class Sweep:
    params, param_names = (CASES,), ("case",)
    unit, timeout = "products", 600

    def track_scipy_products(self, case):
        call, product = prepared(case)
        return best_seconds(call) / product


if __name__ == "__main__":
    for name in filter(re.compile("".join(sys.argv[1:])).search, CASES):
        run, unit = prepared(name)
        seconds = best_seconds(run)
        print(f"{name:60}{seconds * 1000:10.2f} ms{seconds / unit:10.0f} products", flush=True)
