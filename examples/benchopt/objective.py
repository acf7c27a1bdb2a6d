"""A small benchmark: the summed logistic loss plus lmbd·‖w‖²/2."""

import numpy as np
from benchopt import BaseObjective


class Objective(BaseObjective):
    name = "L2 logistic regression"
    parameters = {"lmbd": [1.0], "fit_intercept": [False, True]}  # noqa: RUF012

    def set_data(self, X, y):
        self.X, self.y = X, y

    def get_objective(self):
        return {"X": self.X, "y": self.y, "lmbd": self.lmbd, "fit_intercept": self.fit_intercept}

    def evaluate_result(self, beta):
        w, intercept = np.split(beta, [self.X.shape[1]])
        return np.logaddexp(0, -self.y * (self.X @ w + intercept.sum())).sum() + self.lmbd * w @ w / 2

    def get_one_result(self):
        return {"beta": np.zeros(self.X.shape[1] + self.fit_intercept)}
