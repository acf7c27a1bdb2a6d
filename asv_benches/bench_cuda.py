"""The GPU against its bandwidth, CuPy and the CPU. `python -m asv_benches.bench_cuda` prints every figure."""

import functools
import timeit

import numpy as np

import fastopt as fo
from fastopt.data.validation import checked_matrix
from fastopt.threads import Threads

ROWS, COLUMNS, ROW_LENGTH = 1_300_000, 100_000, 100
N_BATCHES, BATCH = 256, 4096


@functools.cache
def data(dtype):
    """Over 100 million nonzeros, with some columns in nearly every row."""
    X = fo.datasets.documents(ROWS, COLUMNS, ROW_LENGTH, seed=31).astype(dtype)
    return X, fo.datasets.planted_targets(X, "logistic")


def seconds(function, number=10):
    from fastopt.backends.cuda.runtime import cuda

    def run():
        for _ in range(number):
            function()
        cuda.synchronize()

    run()
    return min(timeit.repeat(run, number=1, repeat=3)) / number


class OnGpu:
    params = ("float32", "float64")
    param_names = ("dtype",)
    unit = "ratio"
    timeout = 900

    def setup(self, dtype):
        try:
            fo.Evaluator(fo.Problem([[1.0]], [1.0]), device="cuda")
        except (ImportError, RuntimeError) as lack:
            raise NotImplementedError(str(lack)) from lack  # how asv is told to skip
        from fastopt.backends.cuda.backend import CudaBackend

        self.X, self.y = data(dtype)
        self.backend = CudaBackend(self.problem().backend(Threads.of(None)))
        self.x = np.random.default_rng(0).standard_normal(COLUMNS + 1)
        self.point = self.backend.from_host(self.x)

    def problem(self):
        return fo.Problem(self.X, self.y, "logistic", fo.L2(1 / ROWS))

    def track_share_of_bandwidth(self, dtype):
        """The matrix's bytes a second in a gradient pass, over those read and written in a copy. Target: 0.5."""
        from fastopt.backends.cuda.runtime import allocate

        n_bytes = self.X.data.nbytes + self.X.indices.nbytes
        source, target = (allocate((n_bytes // 8,), np.float64) for _ in range(2))
        return seconds(lambda: target.copy_to_device(source)) / 2 / seconds(lambda: self.backend.sweep(self.point))

    def track_atomics_against_a_column_copy(self, dtype):
        """The speed of the transposed product over that of reading a resident copy by columns."""
        from fastopt.backends.cuda.matrix import DeviceMatrix

        columns = DeviceMatrix(checked_matrix(self.X.T.tocsr(), self.backend.host.threads))
        u = self.backend.from_host(np.append(self.y, 0.0))
        return seconds(lambda: columns.scores(u)) / seconds(lambda: self.backend.column_sums(u[:-1]))

    def track_batch_gradients_against_cupy(self, dtype):
        """The same gradients, by the quicker of two ways of asking CuPy for them. Target: 2."""
        import cupy
        from cupyx.scipy import sparse

        order = np.random.default_rng(1).integers(ROWS, size=N_BATCHES * BATCH)
        X, y, w = sparse.csr_matrix(self.X), cupy.asarray(self.y, dtype), cupy.asarray(self.x, dtype)
        picks, starts = cupy.asarray(order), cupy.arange(0, order.size + 1, BATCH, dtype=np.int32)

        def pulls(chosen):
            rows, labels = X[chosen], y[chosen]
            return rows, -labels / (1 + cupy.exp(labels * (rows @ w[:-1] + w[-1]))) / BATCH

        def in_turn():
            return cupy.stack([rows.T @ u for rows, u in map(pulls, picks.reshape(N_BATCHES, BATCH))])

        def at_once():
            rows, u = pulls(picks)
            return (sparse.csr_matrix((u, cupy.arange(u.size, dtype=np.int32), starts)) @ rows).toarray()

        draws, gains = self.backend.from_host(order), self.backend.from_host(np.ones(ROWS))

        def ours():
            out = np.zeros((N_BATCHES, self.x.size), like=self.point)
            self.backend.add_batch_gradients(self.point, draws, gains, out)
            return out

        np.testing.assert_allclose(ours().to_host()[:, :-1], at_once().get(), atol=1e-4)
        return min(seconds(in_turn, 1), seconds(at_once, 1)) / seconds(ours)

    def track_solve_against_the_cpu(self, dtype):
        """From the arrays to the certified result, upload included, against all of this machine's cores. Target: 1."""
        on_cpu, on_gpu = (seconds(lambda d=device: fo.solve(self.problem(), device=d), 1) for device in ("cpu", "cuda"))
        return on_cpu / on_gpu


if __name__ == "__main__":
    for dtype in OnGpu.params:
        (bench := OnGpu()).setup(dtype)
        print(f"{dtype}, {bench.X.nnz:,} nonzeros")
        for name in (name for name in vars(OnGpu) if name.startswith("track_")):
            print(f"  {name.removeprefix('track_').replace('_', ' ')}: {getattr(bench, name)(dtype):.2f}", flush=True)
