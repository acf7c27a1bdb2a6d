"""From a 500 MB LIBSVM file to a model, against scikit-learn and LIBLINEAR, and from data larger than memory.

A comparison whose peer is not installed is skipped. Memory is measured on Linux, in a process of its own.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
import timeit
from functools import partial

import numpy as np

import fastopt as fo

from .workloads import Workload

ROWS = 234_000
PEAK = """
import re, fastopt as fo
def resident(kind):
    return 1024 * int(re.search(kind + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
fo.read_libsvm("small.svm")
before = resident("VmRSS")
"""


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def fastopt(*arguments, **options):
    return json.loads(output_of(sys.executable, "-m", "fastopt", *arguments, "--json", **options))


def best_seconds(function, repeat=3):
    return min(timeit.repeat(function, number=1, repeat=repeat))


def needs(available):
    if not available:
        raise NotImplementedError  # how asv is told to skip


class _LargeFile:
    timeout = 900

    def setup_cache(self):
        X = fo.datasets.documents(ROWS, 60_000, 88, seed=21)
        y = fo.datasets.planted_targets(X, "logistic")
        fo.write_libsvm("large.svm", X, y)
        fo.write_libsvm("small.svm", X[:100], y[:100])
        fo.read_libsvm("small.svm")


class Text(_LargeFile):
    def track_read_seconds(self):
        fo.read_libsvm("small.svm")
        return best_seconds(lambda: fo.read_libsvm("large.svm"))

    def track_write_seconds(self):
        X, y = fo.read_libsvm("large.svm")
        return best_seconds(lambda: fo.write_libsvm(os.devnull, X, y))

    track_read_seconds.unit = track_write_seconds.unit = "seconds"

    def track_read_peak_over_matrix(self):
        program = "X = fo.read_libsvm('large.svm').X; size = X.data.nbytes + X.indices.nbytes + X.indptr.nbytes"
        return float(output_of(sys.executable, "-c", f"{PEAK}{program}; print((resident('VmHWM') - before) / size)"))

    track_read_peak_over_matrix.unit = "ratio"

    def track_convert_peak(self):
        program = "fo.convert_libsvm('large.svm', 'large.csr'); print(resident('VmHWM') - before)"
        return int(output_of(sys.executable, "-c", PEAK + program))

    track_convert_peak.unit = "bytes"


class AgainstScikitLearn(_LargeFile):
    def setup(self):
        needs(importlib.util.find_spec("sklearn"))

    def track_read_speedup(self):
        from sklearn.datasets import load_svmlight_file

        began = time.perf_counter()
        theirs, their_labels = load_svmlight_file("large.svm")
        seconds = time.perf_counter() - began
        X, y = fo.read_libsvm("large.svm")
        pairs = [(getattr(X, part), getattr(theirs, part)) for part in ("shape", "indptr", "indices", "data")]
        assert all(np.array_equal(*pair) for pair in [*pairs, (y, their_labels)])
        return seconds / best_seconds(lambda: fo.read_libsvm("large.svm"))

    track_read_speedup.unit = "ratio"


class AgainstLiblinear(_LargeFile):
    """Whole processes, on L2 logistic regression with C = 1 and no intercept, to a relative error of 1e-6."""

    params = ("primal", "dual")
    param_names = ("liblinear's solver",)

    def setup(self, kind):
        needs(shutil.which("liblinear-train"))

    def track_fit_speedup(self, kind):
        workload = Workload(lambda: tuple(fo.read_libsvm("large.svm")), "logistic", l2=1, intercept=False)
        goal = fo.solve(workload.problem(), tol=1e-9).objective * (1 + workload.accuracy)

        def ours():
            fastopt("fit", "large.svm", "--no-intercept", "-o", "ours.fo")

        def theirs(tol):
            output_of("liblinear-train", "-q", "-s", solver, "-e", str(tol), "large.svm", "theirs.txt")

        solver, loosest = {"primal": ("0", 0.01), "dual": ("7", 1.0)}[kind]
        for tol in loosest * 10 ** -np.arange(0, 6, 0.5):  # the loosest that gets there
            seconds = best_seconds(partial(theirs, tol), 1)
            if workload.objective(np.loadtxt("theirs.txt", skiprows=6), 0) <= goal:
                break
        else:
            raise AssertionError("LIBLINEAR did not reach the objective")
        ours()
        assert workload.objective(fo.load_model("ours.fo").coef, 0) <= goal
        return min(seconds, best_seconds(partial(theirs, tol), 2)) / best_seconds(ours)

    track_fit_speedup.unit = "ratio"


class LargerThanMemory:
    """`fastopt fit` on a mapped file, in a process that may allocate a quarter of its size."""

    params = ("l2", "l1")
    param_names = ("penalty",)
    timeout = 900

    def setup_cache(self):
        part = fo.datasets.documents(100_000, 60_000, 280, seed=22)
        rng, labels = np.random.default_rng(0), fo.datasets.planted_targets(part, "logistic")

        def chunks():  # sorted by label, the worst case for an order that stays near its place in the file
            for label in np.repeat([-1.0, 1.0], 9):
                X = part[labels == label]
                X.data *= rng.uniform(0.5, 1.5, X.nnz)
                yield X, np.full(X.shape[0], label)

        fo.write_mapped("huge.csr", chunks())

    def setup(self, penalty):
        needs(sys.platform == "linux")

    def track_time_over_unlimited(self, penalty):
        import resource

        def limit():
            resource.setrlimit(resource.RLIMIT_DATA, (os.path.getsize("huge.csr") // 4,) * 2)

        command = "fit", "huge.csr", "--penalty", penalty, "-C", "1" if penalty == "l2" else "0.05"
        fastopt(*command)
        free, limited = fastopt(*command), fastopt(*command, preexec_fn=limit)
        assert abs(free["objective"] - limited["objective"]) <= max(free["gap"], limited["gap"])
        return limited["fit_seconds"] / free["fit_seconds"]

    track_time_over_unlimited.unit = "ratio"
