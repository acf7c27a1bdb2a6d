"""A user's copy of the logistic loss, and of the L1 penalty, against the built-in ones."""

import math
import time
from dataclasses import dataclass

import fastopt as fo

from .workloads import WORKLOADS


class BareLogistic(fo.CustomLoss):
    targets = "signs"

    def value(self, y, z):
        return math.log1p(math.exp(-abs(z))) + max(-y * z, 0.0)

    def derivative(self, y, z):
        return -y / (1 + math.exp(y * z))


class FullLogistic(BareLogistic):
    def curvature(self, y, z):
        miss = 1 / (1 + math.exp(y * z))
        return miss * (1 - miss)

    def conjugate(self, y, u):
        return fo.xlogx(-y * u) + fo.xlogx(1 + y * u) if (y * u >= -1) & (y * u <= 0) else math.inf


@dataclass
class Lasso(fo.SeparablePenalty):
    strength: float

    def value(self, j, w):
        return self.strength * abs(w)

    def prox(self, j, v, step):
        return math.copysign(max(abs(v) - step * self.strength, 0.0), v)


class Custom:
    """The target for the full loss is at most 1.1."""

    params = (
        ("text-logistic auto", "text-logistic newton", "text-logistic saga", "text-l1-logistic auto"),
        ("full loss", "bare loss", "penalty"),
    )
    param_names = ("workload and solver", "custom")
    timeout = 300

    def setup(self, case, custom):
        name, self.solver = case.split()
        self.workload = workload = WORKLOADS[name]
        if custom == "penalty" and not workload.l1:
            raise NotImplementedError  # asv's way to skip
        penalty = workload.problem().penalty
        mine = {"full loss": (FullLogistic(), penalty), "bare loss": (BareLogistic(), penalty)}
        self.sides = mine.get(custom, ("logistic", Lasso(penalty.l1))), ("logistic", penalty)
        for side in self.sides:
            self.seconds(*side)

    def seconds(self, loss, penalty):
        X, y, _ = self.workload.data
        began = time.perf_counter()
        assert fo.solve(fo.Problem(X, y, loss, penalty, fit_intercept=self.workload.intercept), self.solver).converged
        return time.perf_counter() - began

    def track_time_over_built_in(self, case, custom):
        """From the arrays to a certified 1e-6: the best of five, taken in turns."""
        mine, built_in = zip(*([self.seconds(*side) for side in self.sides] for _ in range(5)), strict=True)
        return min(mine) / min(built_in)

    track_time_over_built_in.unit = "ratio"
