"""Fixed costs: compiling, starting a process, a tiny solve, and answering Ctrl-C."""

import _thread
import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time

import fastopt as fo

from .workloads import Workload, dense, text

SMALL_DATA = (
    "import numpy as np, scipy.sparse as sp; rng = np.random.default_rng(0); "
    "X = sp.csr_matrix(rng.random((100, 10))); y = rng.integers(2, size=100); "
)
SMALL_SOLVE = SMALL_DATA + "import fastopt as fo; fo.solve(fo.Problem(X, y, 'logistic', fo.L2(0.01)))"


def process_seconds(program, **variables):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", program], env=os.environ | variables, check=True)
    return time.perf_counter() - began


class ColdStart:
    unit = "seconds"

    def track_first_ever_solve(self):
        with tempfile.TemporaryDirectory() as empty_cache:
            return process_seconds(SMALL_SOLVE, NUMBA_CACHE_DIR=empty_cache)

    def track_later_process(self):
        return min(process_seconds(SMALL_SOLVE) for _ in range(5))


class TinySolve:
    params = (("logistic", "squared", "hinge"), ("l2", "l1"))
    param_names = ("loss", "penalty")

    def setup(self, loss, penalty):
        self.workload = Workload(lambda: dense(100, 10), loss, **{penalty: 1})
        self.time_100_by_10(loss, penalty)

    def time_100_by_10(self, loss, penalty):
        fo.solve(self.workload.problem())


class Interrupt:
    params = ("sdca", "saga", "newton", "cd")
    param_names = ("solver",)
    unit = "seconds"

    def track_longest_wait(self, solver):
        problem, waits = Workload(text, "logistic", l2=1e-2).problem(), []
        fo.solve(problem, solver, tol=1e-2)
        for delay in (0.05, 0.2, 0.5, 1.0):
            due = time.perf_counter() + delay
            threading.Timer(delay, _thread.interrupt_main).start()
            with contextlib.suppress(KeyboardInterrupt):
                while True:
                    fo.solve(problem, solver)
            waits.append(time.perf_counter() - due)
        return max(waits)
