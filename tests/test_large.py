"""Problems large enough for threads, working sets and `auto`'s choices, judged by sparse NumPy arithmetic."""

import functools
import gc
import multiprocessing
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from reference import LOSSES, random_case
from scipy.special import expit, softmax

import fastopt as fo
from fastopt.data.matrix import Matrix
from fastopt.data.moments import second_moments
from fastopt.threads import Threads

SLOPES = {
    "squared": lambda y, z: z - y,
    "logistic": lambda y, z: -y * expit(-y * z),
    "multinomial": lambda y, z: softmax(z, axis=1) - np.eye(z.shape[1])[y.astype(int)],
}
MATRICES = {
    "tall": lambda: fo.datasets.documents(60_000, 3000, 50),
    "wide": lambda: fo.datasets.documents(3000, 60_000, 150),
    "short rows": lambda: fo.datasets.categories(100_000, [5, 30, 200, 2000]),
    "dense": lambda: np.random.default_rng(0).random((8000, 40)) @ np.random.default_rng(1).random((40, 150)) / 40,
}


@functools.cache
def data(matrix, loss):
    X = MATRICES[matrix]()
    return X, fo.datasets.planted_targets(X, loss, n_classes=3)


def problem_on(matrix, loss="logistic", l1=0.0, l2=1.0):
    X, y = data(matrix, loss)
    return fo.Problem(X, y, loss, fo.ElasticNet(l1=l1 / y.size, l2=l2 / y.size))


@pytest.mark.parametrize("n_threads", [1, 2, 5])
@pytest.mark.parametrize("l1", [0.0, 0.3])
@pytest.mark.parametrize("loss", SLOPES)
@pytest.mark.parametrize("matrix", MATRICES)
def test_the_optimality_conditions_hold(matrix, loss, l1, n_threads):
    X, y = data(matrix, loss)
    result = fo.solve(problem_on(matrix, loss, l1), tol=1e-10, n_threads=n_threads)
    w, z = result.coef, X @ result.coef + result.intercept
    total = LOSSES[loss](y, z).sum() + l1 * np.abs(w).sum() + np.sum(w * w) / 2
    assert result.objective == pytest.approx(total / y.size, rel=1e-11)
    slopes = SLOPES[loss](y, z)
    gradient = X.T @ (slopes - slopes.mean(axis=0)) + w
    least = np.where(w != 0, gradient + l1 * np.sign(w), np.maximum(np.abs(gradient) - l1, 0))
    assert np.sum(least**2) / 2 <= 1e-7 * total  # a bound on the excess, by strong convexity
    assert np.abs(slopes.mean(axis=0)).max() < 1e-5


@pytest.mark.parametrize("n_threads", [1, 2, 4])
@pytest.mark.parametrize(("loss", "l1"), [("logistic", 0.0), ("logistic", 0.1), ("hinge", 0.0)])
def test_threaded_dual_ascent_agrees_with_coordinate_descent(loss, l1, n_threads):
    problem = problem_on("tall", loss, l1, l2=10)
    dual, primal = (fo.solve(problem, solver, tol=1e-5, n_threads=n_threads) for solver in ("sdca", "cd"))
    assert -primal.gap <= dual.objective - primal.objective <= dual.gap


@pytest.mark.parametrize(
    ("matrix", "options", "expected"),
    [
        ("tall", {}, "sdca"),
        ("wide", {"l2": 0.01}, "sdca"),
        ("tall", {"l2": 0.001}, "newton"),
        ("short rows", {}, "newton"),
        ("tall", {"loss": "multinomial"}, "newton"),
        ("wide", {"l1": 0.3, "l2": 0}, "cd"),
    ],
)
def test_auto_follows_its_rules(matrix, options, expected):
    assert fo.solve(problem_on(matrix, **options), n_threads=2).solver == expected


def test_auto_leaves_dual_ascent_when_it_is_slow():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((300, 5)) @ rng.standard_normal((5, 400)) + 0.01 * rng.standard_normal((300, 400))
    problem, names = fo.Problem(X, rng.integers(2, size=300), "logistic", fo.L2(1e-6)), []
    result = fo.solve(problem, callback=lambda so_far: names.append(so_far.solver))
    assert (names[0], result.solver, result.converged) == ("sdca", "newton", True)


def bits(solver):
    problem = problem_on("tall", l1=1.0 if solver == "cd" else 0.0)
    return fo.solve(problem, solver, n_threads=2).coef.tobytes()


def test_solves_in_threads_give_the_serial_bits():
    solvers = ["sdca", "newton", "cd", "saga"]
    serial = list(map(bits, solvers))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(bits, solvers * 2)) == serial * 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork here")
def test_a_forked_child_gives_the_parents_bits():
    solvers = ["sdca", "newton", "cd"]
    in_parent = list(map(bits, solvers))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map_async(bits, solvers).get(120) == in_parent


def test_a_workers_share_of_the_cores_is_respected(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = Threads.of(None)
    assert set(threads.run(lambda *_: threading.get_ident(), [[0]] * 8)) == {threading.get_ident()}


def peak_bytes(job):
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@functools.cache
def long_rows():
    X = fo.datasets.documents(10_000, 10_000, 1000).astype(np.float32)
    return X, fo.datasets.planted_targets(X, "logistic")


@pytest.mark.parametrize("solver", ["sdca", "saga", "svrg", "newton"])
def test_row_solvers_need_only_a_few_vectors(solver):
    X, y = long_rows()

    def job():
        fo.solve(fo.Problem(X, y, "logistic", fo.L2(1e-4)), solver, n_threads=2)

    job()
    assert peak_bytes(job) < 20 * 8 * sum(X.shape) < X.data.nbytes / 5


@pytest.mark.parametrize(("layout", "copies"), [(sp.csr_array, 1), (sp.csc_array, 0)])
def test_the_column_solver_holds_at_most_one_copy(layout, copies):
    X, y = layout(long_rows()[0]), long_rows()[1]

    def job():
        fo.solve(fo.Problem(X, y, "logistic", fo.L1(2e-5)), "cd", n_threads=2)

    job()
    assert peak_bytes(job) < copies * (X.data.nbytes + X.indices.nbytes) + 60 * 8 * sum(X.shape)


def test_auto_does_not_convert_csc_on_its_way_to_the_column_solver():
    X, y = data("tall", "logistic")
    problem = fo.Problem(sp.csc_array(X), y, "logistic", fo.ElasticNet(l1=1e-4, l2=1e-5))
    assert fo.solve(problem, n_threads=2).solver == "cd"
    assert "_converted" not in vars(problem.matrix)


def test_repeated_fits_leave_nothing_behind():
    case = random_case(l1=0.01, l2=0.01)

    def objects_after(count):
        for _ in range(count):
            case.solve("cd"), case.solve("sdca")
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    objects_after(1)
    tracemalloc.start()
    try:
        settled = objects_after(600)  # the interpreter's free lists fill first
        assert objects_after(600) - settled < 20_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("loss", "layout", "standardize"),
    [("logistic", "csr", False), ("squared", "csc", False), ("multinomial", "csr", True)],
)
def test_empty_columns_change_nothing_and_take_little_memory(loss, layout, standardize):
    X = fo.datasets.documents(300, 60, 10)
    y, places = fo.datasets.planted_targets(X, loss, n_classes=3), 7 + 5000 * np.arange(60, dtype=np.int32)
    hashed = sp.csr_array((X.data, places[X.indices], X.indptr), (300, 300_000)).asformat(layout)
    plain, wide = (
        fo.Problem(A, y, loss, fo.ElasticNet(l1=3e-3, l2=1e-3), standardize=standardize) for A in (X, hashed)
    )
    expected, first = fo.solve(plain, tol=1e-12), fo.solve(wide, tol=1e-12)
    assert first.objective == pytest.approx(expected.objective, rel=1e-11)
    assert np.allclose(first.coef[places], expected.coef, atol=1e-4)
    assert np.count_nonzero(first.coef) == np.count_nonzero(expected.coef)
    assert fo.solve(wide, warm_start=first).history.epochs[-1] == 0
    paths = (fo.path(problem, n_points=4, min_ratio=0.01) for problem in (wide, plain))
    assert np.allclose(*(path.objective for path in paths), rtol=1e-5)
    tracemalloc.start()
    fo.solve(wide)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * first.coef.nbytes


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("shape", "width"), [((1, 1), 2), ((7, 5), 3), ((10, 33), 4), ((3001, 203), 9)])
def test_dense_products_with_several_vectors_are_numpys(order, shape, width):
    rng = np.random.default_rng(0)
    X, V, U = (rng.standard_normal(size) for size in (shape, (shape[1], width), (shape[0], width)))
    matrix, threads = Matrix.over(X.copy(order)), Threads.of(3)
    assert np.allclose(matrix.times(V.ravel(), threads, out=U.flatten()), (U + X @ V).ravel())
    assert np.allclose(matrix.transposed_times(U.ravel(), threads, out=V.flatten()), (V + X.T @ U).ravel())


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, sp.csr_array])
@pytest.mark.parametrize("shape", [(5, 3), (9001, 13), (3000, 62), (1500, 410)])
def test_second_moments_are_numpys(layout, shape):
    rng = np.random.default_rng(0)
    X, more, pivot = rng.random(shape).clip(0.5) - 0.5, rng.random((shape[0], 2)), rng.random(shape[1])
    weights, rows = rng.integers(4, size=shape[0]) / 3, np.hstack([X - pivot, more])
    found = second_moments(Matrix.over(layout(X)), weights, pivot, more, Threads.of(3))
    assert np.allclose(found, rows.T * weights @ rows, rtol=1e-11)
