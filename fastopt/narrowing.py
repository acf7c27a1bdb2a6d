"""Leave empty columns out of a solve, so that hashed features cost what their entries do, whatever their width."""

import copy
from typing import Any, NamedTuple

import numpy as np

from fastopt.backends.base import Backend
from fastopt.backends.cpu import CpuBackend
from fastopt.certificate import Iterate
from fastopt.data.matrix import FEW_COLUMNS, Matrix
from fastopt.data.validation import canonical_rows
from fastopt.jit import Floats, Integers
from fastopt.penalties.protocol import Penalty, Regulariser, is_coupled_set, is_equality
from fastopt.penalties.separable import Box, Separable
from fastopt.problem import Problem
from fastopt.remote.recipes import is_remote, reduced


def leaves_empty_columns_at_zero(penalty: Regulariser) -> bool:
    """Whether 0 is a best coefficient for an empty column, under a penalty that treats all columns alike."""
    if isinstance(penalty, Separable):
        return not penalty.table.size and penalty.lower <= 0 <= penalty.upper
    return is_coupled_set(penalty) and not is_equality(penalty)  # an empty column could take up a simplex's slack


def columns_worth_keeping(X: Any, penalty: Penalty | None) -> Integers | None:
    """Those with entries, where the rest should go before there is a `Problem`; otherwise None.

    That is where the columns outnumber the entries. Unlike a `Narrowing`, whose solve ends in a coefficient for every
    column, this takes no memory in proportion to the width. X is sparse, or in blocks.
    """
    if X.shape[1] <= max(X.n_entries if is_remote(X) else X.nnz, FEW_COLUMNS):
        return None
    if not leaves_empty_columns_at_zero((penalty or Box()).bind(X.shape[1], 1, None)):
        return None
    return reduced(np.union1d, _columns_in, X)


def _columns_in(X: Any) -> Integers:
    return np.unique(canonical_rows(X.source if isinstance(X, Matrix) else X).indices)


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
        pulls = isinstance(penalty, Separable) and penalty.l1 + penalty.l2 > 0
        if not (pulls and leaves_empty_columns_at_zero(penalty)):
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


def outward(start: Iterate, backend: Backend) -> Iterate:
    """A start for the whole problem. It may be from a narrowed solve, as where a path goes on to a strength of 0."""
    if start.x.size == backend.n_coefficients + backend.width:
        return start
    assert isinstance(backend, CpuBackend)
    x, held = backend.zeros(), backend.matrix.without_empty_columns
    assert held is not None
    x.reshape(-1, backend.width)[np.append(held[1], -1)] = start.x.reshape(-1, backend.width)
    return Iterate(x, start.scores, start.dual)
