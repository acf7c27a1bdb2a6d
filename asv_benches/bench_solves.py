"""The cost of an epoch, the time to a certified 1e-6, and memory."""

import statistics
import timeit
import tracemalloc
import warnings

import numpy as np

import fastopt as fo
from fastopt.solvers import SOLVERS

from .workloads import WORKLOADS, Workload, text


class Epoch:
    params = ("sdca", "saga", "sag", "svrg")
    param_names = ("solver",)

    def setup(self, solver):
        warnings.simplefilter("ignore", fo.ConvergenceWarning)
        self.problem = Workload(text, "logistic", l2=1).problem()
        self.solver = fo.SDCA(accelerate=False, shrink=False) if solver == "sdca" else solver

    def track_seconds(self, solver):
        """On one thread: what 4 more epochs add to a run of one."""

        def seconds(epochs):
            return fo.solve(self.problem, self.solver, tol=0, max_epochs=epochs, n_threads=1).history.seconds[-1]

        return statistics.median((seconds(5) - seconds(1)) / 4 for _ in range(5))

    track_seconds.unit = "seconds"

    def track_scipy_products(self, solver):
        X, w = text(), np.ones(text().shape[1])
        return self.track_seconds(solver) / statistics.median(timeit.repeat(lambda: X @ w, number=1, repeat=15))

    track_scipy_products.unit = "X @ w"


class ToTolerance:
    params = tuple(name for name in WORKLOADS if not name.startswith(("imdb", "adult")))  # nothing to download
    param_names = ("workload",)
    rounds, number, repeat, warmup_time = 1, 1, 3, 0

    def setup(self, name):
        self.time_auto(name)

    def time_auto(self, name):
        fo.solve(WORKLOADS[name].problem())


class Scaling:
    """Ten times the rows should cost at most about ten times as much."""

    params = (("sdca", "saga", "newton", "cd"), (40_000, 400_000))
    param_names = ("solver", "rows")

    def setup(self, solver, rows):
        strength = {"l1": rows * 1e-5} if solver == "cd" else {"l2": rows * 1e-5}
        self.workload = Workload(lambda: text(rows), "logistic", **strength)
        fo.solve(self.workload.problem(), solver)

    def track_seconds_a_pass(self, solver, rows):
        histories = [fo.solve(self.workload.problem(), solver).history for _ in range(3)]
        return min(history.seconds[-1] / history.passes[-1] for history in histories)

    track_seconds_a_pass.unit = "seconds"

    def track_peak_extra_memory(self, solver, rows):
        """Kernels allocate nothing, so NumPy's arrays are all that there is."""
        tracemalloc.start()
        fo.solve(self.workload.problem(), solver)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    track_peak_extra_memory.unit = "bytes"


class Auto:
    params = ToTolerance.params
    param_names = ("workload",)

    def track_time_over_best_named_solver(self, name):
        warnings.simplefilter("ignore", fo.ConvergenceWarning)
        problem = WORKLOADS[name].problem()

        def seconds(solver, limit=None):
            runs = [fo.solve(problem, solver, max_seconds=limit) for _ in range(3)]
            return min((run.history.seconds[-1] for run in runs if run.converged), default=np.inf)

        auto = seconds("auto")
        able = [key for key, solver in SOLVERS.items() if not solver.objection(problem.loss, problem.regulariser)]
        return auto / min(auto, *(seconds(solver, auto) for solver in able if solver != "auto"))

    track_time_over_best_named_solver.unit = "ratio"
