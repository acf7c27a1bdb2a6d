"""The quadratic model of the loss on a working set, and coordinate descent on it.

The intercept is eliminated: the model is that of columns centred under the curvature, though none is densified.
"""

from typing import NamedTuple, cast

import numpy as np

from fastopt.backends.cpu import CpuBackend
from fastopt.backends.hessian import BLAS_SPEEDUP
from fastopt.data.columns import on_rows
from fastopt.data.rows import DenseRows, Rows, entry, is_dense, prefetch_entries, prefetch_span, span
from fastopt.elementary import CANCELLED, TINY
from fastopt.jit import Floats, Integers, frozen, inline, kernel, signed, unsigned, unvectorised
from fastopt.penalties.protocol import Regulariser, group_minimiser, minimiser
from fastopt.solvers.base import CALL_COST
from fastopt.threads import CALL_WORK
from fastopt.vectors import dot

# The columns of a row's line, for each score: its change so far, and its weighted curvature.
CHANGE, CURVATURE = range(2)
# With several scores a row's Hessian is weight·(diag(p) − p pᵀ). Its coupling line holds p·change and 1/weight.
MEAN_CHANGE, INVERSE_WEIGHT = range(2)
# The most entries of dense columns that are copied for BLAS.
_MAX_PANEL = 1 << 21
# If at most this share of the rows have curvature, as near a kink, sweeps run on a copy without the others.
_FEW_CURVED = 0.5
_PREFETCHED = 128


class WorkingSet(NamedTuple):
    """For each working coefficient, its line among the columns and the score that it feeds."""

    columns: Rows
    lines: Integers
    scores: Integers


class Model(NamedTuple):
    start: Floats  # the working coefficients at which the model was made
    w: Floats
    gradient: Floats  # at the start
    diagonal: Floats
    damping: Floats
    sums: Floats  # each coefficient's Hessian entries against the intercepts
    means: Floats  # the same, times the inverse of the intercepts' own Hessian
    intercept_slopes: Floats  # how the moves so far have changed the intercepts' gradient
    rows: Floats
    coupling: Floats


@inline
def _slots(columns: Rows, rows: Floats, i: int) -> tuple[int, int]:
    """Where row i's change and curvature lie: in one cache line, or for dense columns in two vectorisable runs."""
    if is_dense(columns):
        return i, i + unsigned(rows.size // 2)
    first = unvectorised(i + i)
    return first, first + unsigned(1)


@kernel
def _measure(working: WorkingSet, first: int, last: int, shares: Floats, weights: Floats, model: Model) -> None:
    """Fill in the gradient, diagonal and sums, and leave each column's mean square in `damping`.

    The rows hold their slopes in the place of their changes. If all weigh the same, `weights` is just one number.
    """
    width = model.sums.shape[1]
    for c in range(first, last):
        start, stop = span(working.columns, working.lines[c])
        k = working.scores[c]
        rows, gradient, total, diagonal, squares = model.rows[k], 0.0, 0.0, 0.0, 0.0
        for position in range(start, stop):
            i, x = entry(working.columns, position, start)
            slope, curvature = _slots(working.columns, rows, i)
            gradient += x * rows[slope]
            total += x * rows[curvature]
            diagonal += x * x * rows[curvature]
            squares += x * x * (weights[i] if weights.size > 1 else weights[0])
        for position in range(start, stop if width > 1 else start):
            i, x = entry(working.columns, position, start)
            row, scale = i * unsigned(width), x * rows[_slots(working.columns, rows, i)[1]]
            diagonal -= scale * x * shares[row + unsigned(k)]
            for other in range(width):
                model.sums[c, other] -= scale * shares[row + unsigned(other)]
        model.gradient[c], model.diagonal[c], model.damping[c] = gradient, diagonal, squares
        model.sums[c, k] += total


@inline
def row_response(working: WorkingSet, model: Model, c: int, first: int, last: int) -> float:
    """What the rows at these positions of coefficient c's column add to its response."""
    start, rows, total = span(working.columns, working.lines[c])[0], model.rows[working.scores[c]], 0.0
    for position in range(first, last):
        i, x = entry(working.columns, position, start)
        change, curvature = _slots(working.columns, rows, i)
        total += x * rows[curvature] * (rows[change] - (model.coupling[i, MEAN_CHANGE] if model.coupling.size else 0.0))
    return total


@inline
def own_response(model: Model, c: int) -> float:
    total = model.damping[c] * (model.w[c] - model.start[c])
    for k in range(model.means.shape[1]):
        total -= model.means[c, k] * model.intercept_slopes[k]
    return total


@inline
def _response(working: WorkingSet, model: Model, c: int) -> float:
    """How the moves so far have changed the slope in coefficient c."""
    start, stop = span(working.columns, working.lines[c])
    return row_response(working, model, c, start, stop) + own_response(model, c)


@inline
def move_part(working: WorkingSet, model: Model, c: int, new: float, first: int, last: int) -> None:
    step = new - model.w[c]
    if step == 0:
        return
    model.w[c] = new
    start, rows = span(working.columns, working.lines[c])[0], model.rows[working.scores[c]]
    for position in range(first, last):
        i, x = entry(working.columns, position, start)
        change, curvature = _slots(working.columns, rows, i)
        rows[change] += step * x
        if model.coupling.size:
            share = rows[curvature] * model.coupling[i, INVERSE_WEIGHT]
            model.coupling[i, MEAN_CHANGE] += step * x * share
    for k in range(model.sums.shape[1]):
        model.intercept_slopes[k] += step * model.sums[c, k]


@inline
def _move(working: WorkingSet, model: Model, c: int, new: float) -> None:
    start, stop = span(working.columns, working.lines[c])
    move_part(working, model, c, new, start, stop)


@inline
def best_value(model: Model, penalty: Regulariser, c: int, response: float) -> float:
    return minimiser(penalty, c, model.diagonal[c] * model.w[c] - model.gradient[c] - response, model.diagonal[c])


@inline
def _prefetch_later(working: WorkingSet, order: Integers, step: int) -> None:
    if step + 4 < order.size:
        prefetch_span(working.columns, working.lines[order[step + 4]])
        start, stop = span(working.columns, working.lines[order[step + 2]])
        prefetch_entries(working.columns, signed(start), min(signed(stop), signed(start) + _PREFETCHED) + 15)


@kernel
def sweep(working: WorkingSet, model: Model, penalty: Regulariser, order: Integers, repeats: int, goal: float) -> float:
    """Minimise exactly in each of these coefficients in turn, and return the last repeat's Σ curvature·step²."""
    progress = 0.0
    for _ in range(repeats):
        progress = 0.0
        for step, c in enumerate(order):
            _prefetch_later(working, order, step)
            new = best_value(model, penalty, c, _response(working, model, c))
            progress += model.diagonal[c] * (new - model.w[c]) ** 2
            _move(working, model, c, new)
        if progress <= goal:
            break
    return progress


@kernel
def sweep_groups(
    working: WorkingSet, model: Model, penalty: Regulariser, order: Integers, stretches: Floats, scratch: Floats
) -> float:
    """A proximal step in each group, in the metric of the diagonal, stretched until it covers the step's curvature."""
    old, slopes, stiffness, pulls, new = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4]
    progress = 0.0
    for g in order:
        first, last = penalty.starts[g], penalty.starts[g + 1]
        for c in range(first, last):
            old[c], slopes[c] = model.w[c], _response(working, model, c)
        for _ in range(30):
            for c in range(first, last):
                stiffness[c] = stretches[g] * model.diagonal[c]
                pulls[c] = stiffness[c] * old[c] - model.gradient[c] - slopes[c]
            group_minimiser(penalty, g, pulls, stiffness, new)
            assumed = actual = 0.0
            for c in range(first, last):
                _move(working, model, c, new[c])
                assumed += stiffness[c] * (new[c] - old[c]) ** 2
            # The diagonal times the group's size always covers the curvature.
            for c in range(first, last if assumed > 0 and stretches[g] < last - first else first):
                actual += (new[c] - old[c]) * (_response(working, model, c) - slopes[c])
            if not actual > 1.5 * assumed:
                progress += assumed
                break
            stretches[g] = min(stretches[g] * actual / assumed, last - first)
    return progress


@kernel
def move_to(working: WorkingSet, model: Model, w: Floats, order: Integers) -> None:
    for c in order:
        _move(working, model, c, w[c])


@kernel
def responses(working: WorkingSet, model: Model, order: Integers, out: Floats) -> None:
    for k in range(order.size):
        out[k] = _response(working, model, order[k])


@kernel
def _probe(working: WorkingSet, model: Model, order: Integers, out: Floats) -> None:
    """The responses to a unit move of the last of these coefficients, in a model that is left at zero."""
    _move(working, model, order[-1], 1.0)
    for k in range(order.size):
        out[k] = _response(working, model, order[k])
    _move(working, model, order[-1], 0.0)


@kernel
def _row_curvature(columns: Rows, table: Floats, coupling: Floats) -> float:
    total = 0.0
    for k in range(len(table)):
        rows = table[k]
        for i in range(unsigned(0), unsigned(rows.size // 2)):
            change, curvature = _slots(columns, rows, i)
            total += (
                rows[curvature] * rows[change] * (rows[change] - (coupling[i, MEAN_CHANGE] if coupling.size else 0.0))
            )
    return total


class QuadraticModel:
    def __init__(
        self, backend: CpuBackend, working: WorkingSet, lengths: Integers, w: Floats, z: Floats, damping: float
    ) -> None:
        self.working, self.lengths, self.n_rows, self._backend = working, lengths, backend.n_rows, backend
        n_rows, width, size = backend.n_rows, backend.width, w.size
        slopes, shares = backend.weighted(backend.derivatives(z)), backend.curvatures(z)
        curvatures = backend.weighted(shares)
        rows, coupling = np.zeros((width, 2 * n_rows)), np.zeros((n_rows if width > 1 else 0, 2))
        table = self._table(rows)
        table[CHANGE], table[CURVATURE] = slopes.reshape(n_rows, width).T, curvatures.reshape(n_rows, width).T
        gradient, diagonal, dampings = np.empty((3, size))
        sums, means = np.zeros((2, size, width))
        self.state = model = Model(
            w, w.copy(), gradient, diagonal, dampings, sums, means, np.zeros(width), rows, coupling
        )
        weights = backend.samples.weights[: None if backend.is_weighted else 1]
        ends = np.cumsum(lengths) * (2 * width)
        lanes = backend.threads.deal(size, lambda c: int(ends[c - 1]) if c else 0)
        backend.threads.run(lambda _, piece: _measure(working, *piece, frozen(shares), weights, model), lanes)
        table[CHANGE] = 0

        self._inverse, self._intercept_gradient = np.zeros((width, width)), slopes.reshape(n_rows, width).sum(axis=0)
        if width > 1:
            np.divide(1, backend.samples.weights, out=coupling[:, INVERSE_WEIGHT], where=backend.samples.weights > 0)
        if backend.fit_intercept and width == 1:
            self._inverse += 1 / (curvatures.sum() + damping)
        elif backend.fit_intercept:
            flows = np.einsum("ik,il->kl", curvatures.reshape(n_rows, width), shares.reshape(n_rows, width))
            # Adding a constant to every score changes nothing; the last term pins that direction.
            own = np.diag(flows.sum(axis=0) + damping) - flows
            self._inverse = np.linalg.inv(own + own.trace() / width**2)
        np.einsum("ck,kl->cl", model.sums, self._inverse, out=model.means)
        model.gradient[:] -= np.einsum("ck,k->c", model.means, self._intercept_gradient)
        model.damping[:] = model.damping * damping + TINY
        centred = model.diagonal - np.einsum("ck,ck->c", model.means, model.sums)
        model.diagonal[:] = np.maximum(centred, CANCELLED * np.abs(model.diagonal)) + model.damping
        self._whole, self._n_entries = (working, model), int(ends[-1]) // 2 if size else 0
        if width == 1 and self._n_entries > CALL_COST and not backend.matrix.is_on_disk:
            self._drop_flat_rows(curvatures)

    def _drop_flat_rows(self, curvatures: Floats) -> None:
        """A row with no curvature enters the model only through the gradient, which is known by now."""
        curved, working = np.flatnonzero(curvatures), self.working
        if not 0 < curved.size <= _FEW_CURVED * self.n_rows:
            return
        columns, self.lengths = on_rows(working.columns, working.lines, self.lengths, curved, self.n_rows)
        self.working, self.n_rows = WorkingSet(columns, np.arange(working.lines.size), working.scores), curved.size
        self.state = self.state._replace(rows=np.zeros((1, 2 * curved.size)))
        self._table(self.state.rows)[CURVATURE] = curvatures[curved]

    def _table(self, rows: Floats) -> Floats:
        """A view of the rows' changes and curvatures, each with a line for every score."""
        if is_dense(self.working.columns):
            return rows.reshape(len(rows), 2, -1).transpose(1, 0, 2)
        return rows.reshape(len(rows), -1, 2).transpose(2, 0, 1)

    def position(self) -> list[Floats]:
        """A copy of all that moves change. It is linear in the coefficients, which come first."""
        return [part.copy() for part in self._moving()]

    def place(self, position: list[Floats]) -> None:
        for part, values in zip(self._moving(), position, strict=True):
            part[...] = values

    def _moving(self) -> list[Floats]:
        return [self.state.w, self.state.intercept_slopes, self.state.rows, self.state.coupling]

    def value(self) -> float:
        """The model's change in the loss, but for a constant."""
        model, step = self.state, self.state.w - self.state.start
        centring = float(model.intercept_slopes @ self._inverse @ model.intercept_slopes)
        return (
            dot(step, model.gradient + model.damping * step / 2)
            + (_row_curvature(self.working.columns, model.rows, model.coupling) - centring) / 2
        )

    def outcome(self) -> tuple[Floats, Floats]:
        """The change in the intercepts, and in the scores."""
        model = self.state
        intercepts = -self._inverse @ (self._intercept_gradient + model.intercept_slopes)
        if model is not self._whole[1]:  # the flat rows have yet to move
            working, whole = self._whole
            moved = np.flatnonzero(model.w != model.start)
            model = whole._replace(w=model.start.copy(), intercept_slopes=np.zeros(1))
            for piece in np.array_split(moved, 1 + self._n_entries // CALL_WORK):
                move_to(working, model, self.state.w, piece)
        return intercepts, np.add(self._table(model.rows)[CHANGE].T, intercepts, order="C").ravel()

    def _suits_blas(self, chosen: Integers) -> bool:
        small = chosen.size * self.n_rows <= _MAX_PANEL
        return small and is_dense(self.working.columns) and self._backend.width == 1

    def hessian_cost(self, chosen: Integers) -> float:
        pairs = chosen.size * self.lengths[chosen].sum() / 2
        return pairs / BLAS_SPEEDUP + 2 * CALL_COST if self._suits_blas(chosen) else pairs + chosen.size * CALL_COST / 4

    def hessian(self, chosen: Integers) -> Floats:
        """The model's Hessian in these coefficients, off its diagonal: the response to a unit move of each."""
        model = self.state
        if self._suits_blas(chosen):
            values, n_rows = cast(DenseRows, self.working.columns).values, self.n_rows
            panel = values[: values.size // n_rows * n_rows].reshape(-1, n_rows)[self.working.lines[chosen]]
            panel = (panel - model.means[chosen]) * np.sqrt(self._table(model.rows)[CURVATURE])
            return panel @ panel.T
        zeroed = {name: np.zeros_like(getattr(model, name)) for name in ("start", "w", "intercept_slopes")}
        probe = model._replace(rows=model.rows.copy(), coupling=model.coupling.copy(), **zeroed)
        self._table(probe.rows)[CHANGE] = probe.coupling[:, MEAN_CHANGE] = 0
        half = np.zeros((chosen.size, chosen.size))
        for k in range(chosen.size):
            _probe(self.working, probe, chosen[: k + 1], half[k])
        return half + np.tril(half, -1).T
