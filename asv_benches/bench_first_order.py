"""SGD against scikit-learn's `SGDClassifier`, and gd and fista against SciPy's products."""

import functools
import statistics
import time
import timeit
import warnings

import numpy as np
from scipy.special import expit

import fastopt as fo

from .workloads import Workload


@functools.cache
def tall():
    return fo.datasets.documents(300_000, 50_000, 75, seed=21)


@functools.cache
def clicks():
    return fo.datasets.categories(500_000, list(np.geomspace(4, 200_000, 30).astype(int)), seed=22)


# Each matrix, and its penalty's strength times its rows.
DATA = {"tall": (tall, 1.0), "clicks": (clicks, 10.0)}
# The loss, the L1 part's share of the strength, and whether the points are averaged.
KINDS = {
    "logistic l2": ("logistic", 0.0, False),
    "logistic l2 averaged": ("logistic", 0.0, True),
    "hinge l2": ("hinge", 0.0, False),
    "logistic l1": ("logistic", 1.0, False),
    "logistic elastic net averaged": ("logistic", 0.15, True),
}


def seconds(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


class AgainstScikitLearn:
    params = (tuple(DATA), tuple(KINDS))
    param_names = ("data", "kind")

    def setup(self, data, kind):
        from sklearn.linear_model import SGDClassifier

        warnings.simplefilter("ignore")
        (source, strength), (loss, share, averaged) = DATA[data], KINDS[kind]
        self.workload = Workload(source, loss, l1=share * strength, l2=(1 - share) * strength)
        self.problem, (X, y, _) = self.workload.problem(), self.workload.data
        self.average = "uniform" if averaged else "last"
        peer = functools.partial(
            SGDClassifier, {"logistic": "log_loss"}.get(loss, loss), alpha=strength / y.size, l1_ratio=share,
            penalty={0: "l2", 1: "l1"}.get(share, "elasticnet"), average=averaged, tol=None, random_state=0,
        )  # fmt: skip
        self.theirs = lambda epochs: peer(max_iter=epochs).fit(X, y)

    def _epoch_speedup(self, step):
        """From what four more epochs add to a run of one, which leaves out each side's set-up."""

        def ours(epochs):
            return fo.solve(self.problem, fo.SGD(step, self.average), tol=0, max_epochs=epochs)

        def four_epochs(fit):
            return seconds(lambda: fit(5)) - seconds(lambda: fit(1))

        ours(1)
        return statistics.median(four_epochs(self.theirs) / four_epochs(ours) for _ in range(3))

    def track_epoch_speedup_default_step(self, data, kind):
        return self._epoch_speedup(None)

    def track_epoch_speedup_given_step(self, data, kind):
        return self._epoch_speedup(fo.Decay(30))

    def track_error_over_theirs_after_five_epochs(self, data, kind):
        best, model = fo.solve(self.problem, tol=1e-5).objective, self.theirs(5)
        theirs = self.workload.objective(model.coef_[0], model.intercept_)
        return (fo.solve(self.problem, "sgd", max_epochs=5).objective - best) / (theirs - best)

    track_epoch_speedup_default_step.unit = track_epoch_speedup_given_step.unit = "ratio"
    track_error_over_theirs_after_five_epochs.unit = "ratio"


class AgainstScipy:
    params = (tuple(DATA), ("gd", "fista"))
    param_names = ("data", "solver")

    def track_iteration_speedup(self, data, solver):
        warnings.simplefilter("ignore")
        workload = Workload(DATA[data][0], "logistic", l2=DATA[data][1])
        problem, (X, y, _), w = workload.problem(), workload.data, np.full(workload.data[0].shape[1], 0.01)
        settings = (fo.GD if solver == "gd" else fo.FISTA)(step=0.1)

        def ratio():
            ours = np.diff(fo.solve(problem, settings, max_epochs=20, check_every=20).history.net_seconds)[0] / 20
            return timeit.timeit(lambda: X.T @ (-y * expit(-y * (X @ w))), number=10) / 10 / ours

        return statistics.median(ratio() for _ in range(3))

    track_iteration_speedup.unit = "ratio"
