"""Each kernel against the CPU."""

import gc
import operator
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from samples import SHAPE, SIMULATED, assert_close, problem

import fastopt as fo
from fastopt.backends.cuda import backend as cuda_backend
from fastopt.backends.cuda import runtime
from fastopt.backends.cuda.device import Device
from fastopt.backends.cuda.vector import Vector
from fastopt.losses import LOSSES
from fastopt.threads import Threads


def with_long_indices(X):
    X = sp.csr_array(X.astype(np.float32))
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


FORMS = {
    "csr": sp.csr_array,
    "csr float32": lambda X: sp.csr_array(X.astype(np.float32)),
    "csr int64": with_long_indices,
    "csc": sp.csc_array,
    "dense": np.asarray,
    "dense float32": lambda X: X.astype(np.float32),
    "dense far from zero": lambda X: X + 1000.0,
    "no entries": lambda X: sp.csr_array(X.shape),
}


def both(task):
    gpu = cuda_backend.CudaBackend(task.backend(Threads.of(None)))
    x = np.random.default_rng(1).standard_normal(gpu.zeros().size) / gpu.n_features**0.5
    x[gpu.n_coefficients :] *= task.fit_intercept
    return gpu.host, gpu, x


def check_passes(task):
    cpu, gpu, x = both(task)
    on_cpu, on_gpu = cpu.sweep(x), gpu.sweep(gpu.from_host(x))
    for actual, expected in zip(on_gpu, on_cpu, strict=True):
        assert_close(actual.to_host(), expected)
    assert_close(gpu.scores(gpu.from_host(x)).to_host(), on_cpu[0])
    assert_close(gpu.gradient(on_gpu[1]).to_host(), on_cpu[2])
    actual, expected = gpu.hessian(on_gpu[0]), cpu.hessian(on_cpu[0])
    assert_close(actual.product(gpu.from_host(x)).to_host(), expected.product(x))
    assert_close(actual.diagonal().to_host(), expected.diagonal())
    return cpu, gpu, on_cpu[1], on_gpu[1]


@pytest.mark.parametrize("form", FORMS)
def test_passes_over_each_layout(form):
    check_passes(problem(form=FORMS[form], shape=(SHAPE[0], 3 * SHAPE[1])))


@pytest.mark.parametrize("n_classes", [2, 5] if SIMULATED else [2, 3, 5, 32, 70])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_passes_with_classes(n_classes, fit_intercept):
    cpu, gpu, u, u_on_gpu = check_passes(problem("multinomial", n_classes=n_classes, fit_intercept=fit_intercept))
    assert_close(gpu.balanced(u_on_gpu).to_host(), cpu.balanced(u))


def test_tall_data_is_added_into_several_copies():
    cpu, gpu, x = both(problem(form=np.asarray, shape=(70 if SIMULATED else 300_000, 2), standardize=True))
    assert_close(gpu.sweep(gpu.from_host(x))[2].to_host(), cpu.sweep(x)[2])
    assert_close(gpu.spreads(), cpu.spreads())
    assert_close(gpu.gram_product(x), cpu.gram_product(x))


@pytest.mark.parametrize("loss", LOSSES)
def test_each_loss(loss):
    cpu, gpu, x = both(problem(loss))
    z, u, _ = cpu.sweep(x)
    z_on_gpu, u_on_gpu = gpu.from_host(z), gpu.from_host(u / 2)
    assert_close(gpu.derivatives(z_on_gpu).to_host(), u)
    assert_close(gpu.curvatures(z_on_gpu).to_host(), cpu.curvatures(z))
    assert_close(gpu.gap_sums(z_on_gpu, u_on_gpu), cpu.gap_sums(z, u / 2))
    assert_close([gpu.value(z_on_gpu), gpu.blur(z_on_gpu, 0.1)], [cpu.value(z), cpu.blur(z, 0.1)])


@pytest.mark.parametrize("loss", ["logistic", "multinomial"])
def test_many_batches_in_one_launch(loss, monkeypatch):
    task = problem(loss, fo.L2(0.1))
    cpu, gpu = fo.Evaluator(task), fo.Evaluator(task, device="cuda")
    rng = np.random.default_rng(2)
    x, batches = rng.standard_normal(cpu.size) / 3, rng.integers(task.n_rows, size=(4, task.n_rows // 3))
    kernels, launch = [], runtime.launch
    monkeypatch.setattr(
        runtime, "launch", lambda kernel, *args: kernels.append(kernel.__name__) or launch(kernel, *args)
    )
    assert_close(gpu.gradient(x, batches), [cpu.gradient(x, batch) for batch in batches])
    assert kernels.count("_visit") == 1


def test_evaluator():
    task = problem(penalty=fo.ElasticNet(l1=0.01, l2=0.1, factors=np.arange(SHAPE[1]) + 1.0), standardize=True)
    cpu, gpu = fo.Evaluator(task), fo.Evaluator(task, device="cuda")
    x = np.random.default_rng(2).standard_normal(cpu.size) / 30
    for measure in (fo.Evaluator.objective, fo.Evaluator.gradient, fo.Evaluator.gap, lambda one, x: one.hessian(x) @ x):
        assert_close(measure(gpu, x), measure(cpu, x))


def test_vectors_follow_numpy():
    special = np.array([0.0, 1.0, -2.0, np.inf, np.nan])
    a, b, device = *(table.ravel() for table in np.meshgrid(special, special)), Device()
    left, right = Vector.from_host(device, a), Vector.from_host(device, b)
    operations = [
        *(getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "eq", "ne")),
        np.maximum, np.minimum, lambda p, q: -np.sqrt(np.abs(p)) * np.sign(q), lambda p, q: np.clip(p, -1.0, b * b),
        lambda p, q: np.where((p > 0) & ~(q > 0) | (q == -2), 2 - p, b), lambda p, q: p.reshape(-1, 5)[1:3] * q[4:9],
    ]  # fmt: skip
    with np.errstate(all="ignore"):
        for operation in operations:
            np.testing.assert_array_equal(operation(left, right).to_host(), operation(a, b))
    assert np.isnan([left.max(), left.sum()]).all()
    table = np.random.default_rng(0).standard_normal((SHAPE[0] * 6, 3))
    vector = Vector.from_host(device, table)
    assert_close(vector.sum(axis=0).to_host(), table.sum(axis=0))
    assert (vector.ravel().min(), vector[1].max(), vector[:0].any()) == (table.min(), table[1].max(), False)
    with pytest.raises(TypeError, match="on the GPU"):
        np.asarray(vector)


def test_a_matrix_is_uploaded_once_and_dropped_with_its_problem():
    gc.collect()
    task, before = problem(), len(cuda_backend._uploaded)
    assert both(task)[1].matrix is both(task.with_penalty(fo.L1(1)))[1].matrix
    del task
    gc.collect()
    assert len(cuda_backend._uploaded) == before


def test_vectors_of_ever_new_sizes_are_not_all_kept():
    device = Device()
    buffers = [weakref.ref(Vector(device, (size,)).kernel_view.buffer) for size in range(1, 200)]
    gc.collect()
    assert 0 < sum(buffer() is not None for buffer in buffers) < 50


def test_threads_that_share_a_device_get_their_own_sums(monkeypatch):
    device, launch = Device(), runtime.launch
    first, second = (Vector.from_host(device, np.full(5, value)) for value in (1.0, 2.0))

    def launch_and_let_another_in(*args):
        launch(*args)
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(second.sum).result() == 10

    monkeypatch.setattr(runtime, "launch", launch_and_let_another_in)
    assert first.sum() == 5
