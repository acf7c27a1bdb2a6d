"""Online learners and games, against NumPy loops and linear programming."""

import math
import time
import timeit

import numpy as np
import scipy.sparse as sp
from scipy.optimize import linprog

from fastopt.games import solve_game
from fastopt.online import Hedge, OnlineGradientDescent

ETA = 0.1


class NumpyHedge:
    """A careful loop: in log space, in place, and tracking the regret. It checks nothing and keeps no average."""

    def __init__(self, n_experts):
        self.totals, self.weights = np.zeros(n_experts), np.ones(n_experts)
        self.loss, self.best, self.normaliser = 0.0, 0.0, float(n_experts)

    @property
    def regret(self):
        return self.loss - self.best

    def normalise(self, eta):
        np.subtract(self.best, self.totals, out=self.weights)
        self.weights *= eta
        self.normaliser = np.exp(self.weights, out=self.weights).sum()

    def update(self, losses, indices=None):
        if indices is None:
            self.loss += self.weights @ losses / self.normaliser
            self.totals += losses
        else:
            self.loss += self.weights[indices] @ losses / self.normaliser
            self.totals[indices] += losses
        self.best = self.totals.min()
        self.normalise(ETA)

    def run(self, losses):
        if sp.issparse(losses):
            for start, stop in zip(losses.indptr, losses.indptr[1:], strict=False):
                self.update(losses.data[start:stop], indices=losses.indices[start:stop])
        else:
            for row in losses:
                self.update(row)


class NumpyAdaHedge(NumpyHedge):
    gap, eta = 0.0, 1e300

    def update(self, losses):
        loss, best, normaliser = self.weights @ losses / self.normaliser, self.best, self.normaliser
        self.loss += loss
        self.totals += losses
        self.best = self.totals.min()
        self.normalise(self.eta)
        self.gap += max(loss - (self.best - best) + math.log(self.normaliser / normaliser) / self.eta, 0)
        self.eta = math.log(losses.size) / self.gap
        self.normalise(self.eta)


def losses_of(n_experts, n_rounds, nonzeros):
    rng = np.random.default_rng(0)
    if not nonzeros:
        return rng.random((n_rounds, n_experts))
    indices = np.concatenate([np.sort(rng.choice(n_experts, nonzeros, replace=False)) for _ in range(n_rounds)])
    return sp.csr_array((rng.random(indices.size), indices, nonzeros * np.arange(n_rounds + 1)), (n_rounds, n_experts))


def seconds_a_round(play, losses):
    return min(timeit.repeat(lambda: play(losses), number=1, repeat=5)) / losses.shape[0]


# Experts, rounds, and nonzero losses a round if they are sparse.
CASES = {
    "2": (2, 10_000, 0),
    "100": (100, 10_000, 0),
    "10,000": (10_000, 2000, 0),
    "million": (10**6, 64, 0),
    "sparse million": (10**6, 5000, 10),
}


class HedgeRounds:
    """At a fixed rate `run` should be 25 times as fast as NumPy at 100 experts, 3 at a million, and 100 if sparse.

    `update` should never be slower.
    """

    params = (tuple(CASES), ("fixed", "adahedge"))
    param_names = ("experts", "rate")
    unit = "times NumPy's speed"

    def setup(self, case, rate):
        n_experts, _, nonzeros = CASES[case]
        if nonzeros and rate != "fixed":
            raise NotImplementedError  # asv skips it
        self.losses = losses_of(*CASES[case])
        self.hedge = Hedge(n_experts, ETA if rate == "fixed" else None)
        loop, few = (NumpyHedge if rate == "fixed" else NumpyAdaHedge)(n_experts), self.losses[: 2 * 10**7 // n_experts]
        for learner in (self.hedge, loop):
            learner.run(few)
        np.testing.assert_allclose(self.hedge.regret, loop.regret, rtol=1e-6)
        self.numpy_seconds = seconds_a_round(loop.run, few)

    def track_run(self, case, rate):
        return self.numpy_seconds / seconds_a_round(self.hedge.run, self.losses)

    def track_update(self, case, rate):
        return self.numpy_seconds / seconds_a_round(lambda losses: NumpyHedge.run(self.hedge, losses), self.losses)


class Samples:
    """One pass of logistic regression over rows of 50 nonzeros in 100,000 columns."""

    params = ("self-tuning", "strongly convex")
    param_names = ("step",)

    def setup(self, step):
        self.X, self.y = losses_of(100_000, 100_000, 50), np.arange(100_000) % 2
        self.time_run(step)

    def time_run(self, step):
        m = 1e-3 if step == "strongly convex" else None
        OnlineGradientDescent(100_000, strong_convexity=m, loss="logistic").run(self.X, self.y)


class Game:
    """A 2,000 × 2,000 game should reach a gap of 1e-3 five times sooner than `linprog` solves it."""

    params = ("uniform", "gaussian", "sparse")
    param_names = ("payoffs",)
    timeout = 600

    def setup(self, payoffs, size=2000):
        rng = np.random.default_rng(0)
        self.A = rng.standard_normal((size, size)) if payoffs == "gaussian" else rng.uniform(-1, 1, (size, size))
        if payoffs == "sparse":
            self.A = sp.csr_array(self.A * (rng.random((size, size)) < 0.01))
        self.time_to_gap(payoffs)

    def time_to_gap(self, payoffs):
        solve_game(self.A, max_gap=1e-3)

    def linprog_seconds(self, method, limit):
        size = self.A.shape[0]
        beaten, total = sp.hstack([-sp.csr_array(self.A.T), np.ones((size, 1))]), [[1] * size + [0]]
        bounds = [(0, None)] * size + [(None, None)]
        began = time.perf_counter()
        linprog(
            np.r_[np.zeros(size), -1], beaten, np.zeros(size), total, [1], bounds, method, options={"time_limit": limit}
        )
        return time.perf_counter() - began

    def track_times_sooner_than_linprog(self, payoffs):
        """Against the faster of HiGHS's simplex and interior-point methods, each cut off at a minute."""
        ours = min(timeit.repeat(lambda: self.time_to_gap(payoffs), number=1, repeat=3))
        interior = self.linprog_seconds("highs-ipm", 60)
        return min(interior, self.linprog_seconds("highs-ds", interior)) / ours

    track_times_sooner_than_linprog.unit = "ratio"
