"""Leave empty columns out of a solve, so that hashed features cost what their entries do, whatever their width."""

import copy
from typing import NamedTuple

import numpy as np

from fastopt.backends.base import Backend
from fastopt.backends.cpu import CpuBackend
from fastopt.certificate import Iterate
from fastopt.jit import Floats, Integers
from fastopt.penalties.separable import Separable
from fastopt.problem import Problem


class Narrowing(NamedTuple):
    """A problem on just the columns that have entries. The others' coefficients are 0, and add nothing to the gap."""

    problem: Problem
    backend: CpuBackend
    columns: Integers
    n_features: int  # of the whole

    @classmethod
    def of(cls, whole: Problem, backend: Backend) -> "Narrowing | None":
        """None unless most columns are empty, and one penalty pulls every coefficient to 0."""
        penalty = whole.regulariser
        is_uniform = isinstance(penalty, Separable) and not penalty.table.size
        if not (is_uniform and penalty.l1 + penalty.l2 > 0 and penalty.lower <= 0 <= penalty.upper):
            return None
        if not isinstance(backend, CpuBackend) or (held := backend.matrix.without_empty_columns) is None:
            return None
        problem, (matrix, columns) = copy.copy(whole), held
        problem.matrix, problem.n_features = matrix, columns.size
        return cls(problem, backend.on_part(matrix), columns, whole.n_features)

    def inward(self, start: Iterate) -> Iterate:
        """A start for the whole problem, or one from an earlier narrowed solve, which is left as it is."""
        if start.x.size == self.backend.n_coefficients + self.backend.width:
            return start
        x = start.x.reshape(self.n_features + 1, -1)[np.append(self.columns, -1)].ravel()
        return Iterate(x, start.scores, start.dual)

    def widened(self, coef: Floats) -> Floats:
        whole = np.zeros((self.n_features, *coef.shape[1:]))
        whole[self.columns] = coef
        return whole
