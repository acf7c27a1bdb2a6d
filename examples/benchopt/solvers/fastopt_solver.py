"""fastopt as a benchopt solver. Copy it into a benchmark's `solvers`, and match `set_objective` to its objective."""

import numpy as np
from benchopt import BaseSolver

import fastopt as fo


class Solver(BaseSolver):
    name = "fastopt"
    parameters = {"solver": ["auto", "newton", "sdca", "saga"]}  # noqa: RUF012
    sampling_strategy = "iteration"

    def set_objective(self, X, y, lmbd, fit_intercept=False):
        self.X, self.y, self.fit_intercept = X, y, fit_intercept
        self.penalty = fo.L2(lmbd / X.shape[0])  # fastopt's loss is a mean

    def warm_up(self):
        self.run(100)  # long enough to compile all that a run may need

    def run(self, n_epochs):
        # Checking the data is timed too. One step of all the epochs is certified only at its ends.
        problem = fo.Problem(self.X, self.y, "logistic", self.penalty, fit_intercept=self.fit_intercept)
        (self.result,) = fo.steps(problem, self.solver, tol=0, max_epochs=n_epochs, check_every=max(n_epochs, 1))

    def get_result(self):
        return {"beta": np.append(self.result.coef, self.result.intercept) if self.fit_intercept else self.result.coef}
