"""A solve on two Dask workers, against the same solver on two threads and against dask-glm.

`python -m asv_benches.bench_dask` prints every figure once. It needs the `dask` extra, and for the last dask-glm.
"""

import contextlib
import pickle
import statistics
import time
import warnings
from unittest import mock

import numpy as np
import scipy.sparse as sp

import fastopt as fo

from .workloads import Workload

N_WORKERS = 2
PENALTIES = {"l2": {"l2": 1}, "l1": {"l1": 1, "intercept": False}}


def tall():
    return fo.datasets.documents(300_000, 50_000, 73, seed=15)


@contextlib.contextmanager
def local_cluster():
    from distributed import Client, LocalCluster

    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None, "memory_limit": None}
    settings["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # its status pages are served regardless
    with LocalCluster(n_workers=N_WORKERS, **settings) as cluster, Client(cluster) as client:
        yield client


def on_workers(client, whole, convert=lambda block: block, blocks_each=1):
    """A Dask array with as many rows on each worker."""
    import dask
    import dask.array as da

    addresses, ends = sorted(client.nthreads()), np.linspace(0, whole.shape[0], N_WORKERS * blocks_each + 1, dtype=int)
    pieces = []
    for k in range(ends.size - 1):
        block = convert(whole[ends[k] : ends[k + 1]])
        future = client.scatter([block], workers=addresses[k // blocks_each], hash=False)[0]
        pieces.append(da.from_delayed(dask.delayed(future), block.shape, meta=block[:0]))
    return da.concatenate(pieces).persist()


def solve(workload, X, y):
    """Checking the data is part of the time."""
    penalty = fo.ElasticNet(l1=workload.l1 / y.size, l2=workload.l2 / y.size)
    problem = fo.Problem(X, y, workload.loss, penalty, fit_intercept=workload.intercept)
    result = fo.solve(problem, "newton", n_threads=N_WORKERS)
    assert result.converged
    return result


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def against_threads(client, workload, repeats=5, blocks_each=1):
    """The median seconds on the cluster and on threads, taking turns."""
    X, y, _ = workload.data
    forms = (on_workers(client, X, blocks_each=blocks_each), on_workers(client, y, blocks_each=blocks_each)), (X, y)
    turns = [[seconds(lambda form=form: solve(workload, *form)) for form in forms] for _ in range(repeats + 1)]
    return np.median(turns[1:], axis=0)


def traffic(client, workload):
    """For each round of a solve, the bytes to one worker and from it."""
    from fastopt.remote.rounds import OnCluster

    sizes, ask = [], OnCluster.ask

    def measured(transport, request):
        answer = ask(transport, request)
        sizes.append((len(pickle.dumps(request)), len(pickle.dumps(answer))))
        return answer

    with mock.patch.object(OnCluster, "ask", measured):
        solve(workload, *(on_workers(client, part) for part in workload.data[:2]))
    return np.array(sizes)


def round_seconds(client, n_features, by_tasks):
    """A Hessian product on next to no data."""
    X = on_workers(client, sp.eye_array(N_WORKERS, n_features, format="csr"))
    with mock.patch("fastopt.remote.rounds.MOST_CALLED", 0 if by_tasks else N_WORKERS):
        evaluator = fo.Evaluator(fo.Problem(X, np.zeros(N_WORKERS), fit_intercept=False))
    hessian = evaluator.hessian(v := np.ones(n_features))
    return statistics.median(seconds(lambda: hessian @ v) for _ in range(21))


class _Enough(Exception):
    pass


def dask_glm_run(client, workload, optimum, form="COO", patience=300):
    """The seconds, evaluations and relative error at which its L-BFGS came within 1e-6, or patience ran out.

    It penalises every column, so the problem has no intercept, and its `normalize` would change the problem. It fails
    on SciPy's blocks, but for the form "CSR" its products are replaced by SciPy's, which leaves only its algorithm.
    """
    import sparse
    from dask_glm import algorithms, families

    X, y, _ = workload.data
    assert not workload.intercept
    convert = sp.csr_array if form == "CSR" else getattr(sparse, form).from_scipy_sparse
    family, trail, minimise = _OnCsr if form == "CSR" else families.Logistic, [], algorithms.fmin_l_bfgs_b

    def watched(function, start, **options):
        def evaluate(*args):
            value, gradient = function(*args)
            trail.append((time.perf_counter(), value / y.size / optimum - 1))
            if trail[-1][1] <= 1e-6 or trail[-1][0] - trail[0][0] > patience:
                raise _Enough
            return value, gradient

        return minimise(evaluate, start, **options)

    data = on_workers(client, X, convert), on_workers(client, 1.0 * (y > 0))
    with mock.patch.object(algorithms, "fmin_l_bfgs_b", watched), contextlib.suppress(_Enough):
        warnings.simplefilter("ignore", FutureWarning)
        algorithms.lbfgs(*data, "l2", workload.l2, max_iter=1000, tol=0, family=family, normalize=False)
    return trail[-1][0] - trail[0][0], len(trail) - 1, trail[-1][1]  # the first evaluation compiles, and is free


class _OnCsr:
    @staticmethod
    def pointwise_loss(coef, X, y):
        z = _scores(coef, X)
        return (np.logaddexp(0, z) - y * z).sum()

    @staticmethod
    def pointwise_gradient(coef, X, y):
        import dask.array as da

        slopes = 1 / (1 + np.exp(-_scores(coef, X))) - y
        return da.blockwise(_pull, "ij", X, "ij", slopes, "i", adjust_chunks={"i": 1}, meta=np.empty((0, 0))).sum(0)


def _scores(coef, X):
    import dask.array as da

    return da.blockwise(_times, "i", X, "ij", coef, "j", meta=np.empty(0))


def _times(blocks, coefs):
    return blocks[0] @ coefs[0]


def _pull(block, slopes):
    return (block.T @ slopes)[None]


class _OnTwoWorkers:
    timeout = 900

    def setup(self, penalty="l2"):
        self._stack = contextlib.ExitStack()
        self.client = self._stack.enter_context(local_cluster())
        self.workload = Workload(tall, "logistic", **PENALTIES[penalty])

    def teardown(self, *_):
        self._stack.close()


class Solve(_OnTwoWorkers):
    params = tuple(PENALTIES)
    param_names = ("penalty",)

    def track_time_over_two_threads(self, penalty):
        """The target is at most 2."""
        return np.divide(*against_threads(self.client, self.workload))

    track_time_over_two_threads.unit = "ratio"

    def track_rounds(self, penalty):
        return len(traffic(self.client, self.workload))

    track_rounds.unit = "rounds"

    def track_bytes_a_round_and_worker(self, penalty):
        return traffic(self.client, self.workload).sum(axis=1).mean()

    track_bytes_a_round_and_worker.unit = "bytes"


class DaskGlm(_OnTwoWorkers):
    def track_speedup(self):
        """The target is at least 5. If dask-glm runs out of time, this is a lower bound."""
        workload = Workload(tall, "logistic", l2=1, intercept=False)
        optimum = fo.solve(workload.problem(), tol=1e-10).objective
        return dask_glm_run(self.client, workload, optimum)[0] / against_threads(self.client, workload)[0]

    track_speedup.unit = "ratio"


def print_solves(client, source):
    for name, settings in PENALTIES.items():
        workload = Workload(source, "logistic", **settings)
        (cluster, threads), sizes = against_threads(client, workload, 3), traffic(client, workload)
        print(f"{name}: {cluster:.2f} s on workers and {threads:.2f} s on threads; {len(sizes)} rounds")
        print(f"    bytes to and from a worker: mean {sizes.mean(axis=0).round()}, most {sizes.max(axis=0)}")
    for by_tasks in False, True:
        times = [f"{1000 * round_seconds(client, width, by_tasks):.1f} ms" for width in (10, 50_000)]
        print(f"a round by {'tasks' if by_tasks else 'calls'}, with 10 and 50,000 coefficients: {times}", flush=True)


def print_dask_glm(client, source, patience=60):
    workload = Workload(source, "logistic", l2=1, intercept=False)
    optimum = fo.solve(workload.problem(), tol=1e-10).objective
    print(f"no intercept: {against_threads(client, workload, 3)[0]:.2f} s", flush=True)
    for form in "CSR", "COO":
        spent, n_evaluations, error = dask_glm_run(client, workload, optimum, form, patience)
        print(f"    dask-glm on {form}: {spent:.1f} s, {n_evaluations} evaluations, error {error:.1e}", flush=True)


if __name__ == "__main__":
    with local_cluster() as started:
        print_solves(started, tall)
        print_dask_glm(started, tall)
