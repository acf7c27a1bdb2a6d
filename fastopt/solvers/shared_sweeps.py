"""Exact coordinate descent on several threads, each of which keeps its own share of the rows in its own cache."""

import numpy as np

from fastopt.backends.cpu import CpuBackend
from fastopt.data.rows import entry, prefetch_entries, span
from fastopt.jit import Integers, aligned_table, kernel, signed, unsigned
from fastopt.penalties.protocol import Regulariser
from fastopt.solvers.coordinate_model import (
    Model,
    QuadraticModel,
    WorkingSet,
    best_value,
    move_part,
    own_response,
    row_response,
)
from fastopt.teams import MAX_PARTS, Team, collect, post
from fastopt.threads import LANE_WORK

# The fewest entries of a column, on average, that repay a thread for waiting on the others.
_LEAST_SPARSE, _LEAST_DENSE = 50, 2000
_PREFETCHED = 64


@kernel
def _sweep_parts(
    working: WorkingSet, model: Model, penalty: Regulariser, order: Integers, cuts: Integers, first: int, last: int,
    mail: Integers, start: int, stop: int,
) -> int:  # fmt: skip
    """One team member's share of a sweep: the rows between cuts[c, first] and cuts[c, last] of each column."""
    for step in range(start, stop):
        c = order[step]
        for part in range(first, last):
            post(mail, part, step, row_response(working, model, c, cuts[c, part], cuts[c, part + 1]))
        if step + 1 < stop:  # something to do while the mail comes
            later = signed(cuts[order[step + 1], first])
            prefetch_entries(working.columns, later, min(later + _PREFETCHED, signed(cuts[order[step + 1], last])))
        arrived, response = collect(mail, step)
        if not arrived:
            return step
        new = best_value(model, penalty, c, response + own_response(model, c))
        move_part(working, model, c, new, cuts[c, first], cuts[c, last])
    return stop


@kernel
def _find_cuts(working: WorkingSet, n_rows: int, cuts: Integers) -> None:
    """The positions at which each column, if its rows are in order, passes into another equal share of them."""
    n_parts = cuts.shape[1] - 1
    for c in range(len(cuts)):
        start, stop = span(working.columns, working.lines[c])
        cuts[c, 0], cuts[c, n_parts] = start, stop
        for part in range(1, n_parts):
            low, high = signed(cuts[c, part - 1]), signed(stop)
            while low < high:
                middle = (low + high) // 2
                below = signed(entry(working.columns, unsigned(middle), start)[0]) < n_rows * part // n_parts
                low, high = (middle + 1, high) if below else (low, middle)
            cuts[c, part] = low


class SharedSweeps:
    def __init__(self, backend: CpuBackend, model: QuadraticModel, penalty: Regulariser, n_parts: int) -> None:
        self._model, self._penalty, self._team = model, penalty, Team(backend.threads, n_parts)
        self._cuts: Integers = np.empty((model.lengths.size, n_parts + 1), np.uint64)
        _find_cuts(model.working, model.n_rows, self._cuts)

    @classmethod
    def if_worthwhile(cls, backend: CpuBackend, model: QuadraticModel, penalty: Regulariser) -> "SharedSweeps | None":
        matrix = backend.matrix
        least = max(LANE_WORK, (_LEAST_SPARSE if matrix.is_sparse else _LEAST_DENSE) * model.lengths.size)
        n_parts = min(backend.threads.lanes, MAX_PARTS, int(model.lengths.sum()) // least)
        can_cut = matrix.is_ordered or not matrix.by_columns
        return cls(backend, model, penalty, n_parts) if n_parts > 1 and can_cut else None

    def sweep(self, order: Integers) -> None:
        working, state = self._model.working, self._model.state
        # Written at every step, so each member's lie on cache lines of their own.
        width = state.intercept_slopes.size
        slopes = aligned_table(self._team.n_parts, width + 16)[:, :width]
        slopes[:] = state.intercept_slopes
        states = [
            state._replace(w=state.w.copy() if rank else state.w, intercept_slopes=own)
            for rank, own in enumerate(slopes)
        ]
        self._team.run(
            lambda rank, *share: _sweep_parts(working, states[rank], self._penalty, order, self._cuts, *share),
            order.size,
        )
        state.intercept_slopes[:] = slopes[0]
