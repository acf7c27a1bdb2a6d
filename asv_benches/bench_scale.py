"""200 million nonzeros in memory, and over 2³¹ of them in a mapped file."""

import os
import time
import tracemalloc

import numpy as np
import scipy.sparse as sp

import fastopt as fo

COLUMNS, BLOCK_ROWS, N_BLOCKS = 1_000_000, 100_000, 25


class TwoHundredMillion:
    """Logistic regression on generated text, from the arrays to a certified 1e-6. It needs 4 GB of memory."""

    params = ("l2", "l1")
    param_names = ("penalty",)
    timeout = 900

    def setup_cache(self):
        blocks = (fo.datasets.documents(BLOCK_ROWS, COLUMNS, 83, seed=k) for k in range(N_BLOCKS))
        X = fo.write_mapped("text.csr", ((block, np.zeros(BLOCK_ROWS)) for block in blocks)).X
        assert X.nnz >= 200_000_000
        np.save("labels.npy", fo.datasets.planted_targets(X, "logistic"))

    def setup(self, penalty):
        self.X, self.y = fo.read_mapped("text.csr").X.copy(), np.load("labels.npy")
        self.penalty = fo.L2(1 / self.y.size) if penalty == "l2" else fo.L1(5 / self.y.size)
        self.solve(slice(BLOCK_ROWS))  # compiles

    def solve(self, rows=None):
        X, y = (self.X, self.y) if rows is None else (self.X[rows], self.y[rows])
        result = fo.solve(fo.Problem(X, y, "logistic", self.penalty))
        assert result.status == "gap"
        return result

    def track_seconds(self, penalty):
        began = time.perf_counter()
        self.solve()
        return time.perf_counter() - began

    track_seconds.unit = "seconds"

    def track_peak_extra_memory(self, penalty):
        """Kernels allocate nothing, so NumPy's arrays are all that there is."""
        tracemalloc.start()
        self.solve()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    track_peak_extra_memory.unit = "bytes"


class BeyondInt32:
    """It writes 35 GB, so it runs only if FASTOPT_HUGE is set.

    The file is one block many times over and then another, which lies wholly past entry 2³¹. So the optimum is that of
    the two blocks, weighted.
    """

    timeout = 3600

    def setup(self):
        if "FASTOPT_HUGE" not in os.environ:
            raise NotImplementedError  # how asv is told to skip
        common, last = (fo.datasets.documents(10_000, 20_000, 500, seed=k).astype(np.float32) for k in range(2))
        blocks = [(X, fo.datasets.planted_targets(X) + shift) for X, shift in ((common, 0), (last, 10))]
        repeats, self.penalty = 2**31 // common.nnz + 1, fo.L2(1.0)
        both = sp.vstack([common, last]), np.concatenate([y for _, y in blocks])
        weights = np.repeat([repeats, 1], 10_000)
        self.reference = fo.solve(fo.Problem(*both, penalty=self.penalty, sample_weight=weights), tol=1e-12)
        self.data = fo.write_mapped("huge.csr", [blocks[0]] * repeats + [blocks[1]])

    def teardown(self):
        os.remove("huge.csr")

    def track_passes(self):
        result = fo.solve(fo.Problem(*self.data, penalty=self.penalty))
        assert result.status == "gap"
        assert abs(result.objective - self.reference.objective) <= result.gap + 1e-11 * result.objective
        return result.history.passes[-1]

    track_passes.unit = "passes"
