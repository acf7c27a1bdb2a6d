"""Data in the form of an oracle, for the loops that also serve the user's functions."""

from typing import Any, NamedTuple

import numpy as np

from fastopt.backends.base import Backend
from fastopt.backends.cpu import CpuBackend
from fastopt.data.rows import Rows, row_adds, row_dots
from fastopt.jit import Floats, Integers, aligned_table, frozen, kernel, unsigned
from fastopt.losses.protocol import Loss, row_derivative, width
from fastopt.oracles import Oracle, add_to, estimate

# The columns of a row's line. GAIN is its weight over its chance of being drawn, and its offsets start at OFFSET.
TARGET, GAIN, OFFSET = range(3)


class AllRows(NamedTuple):
    """Whole passes, so it runs in Python."""

    backend: Backend

    def value_at(self, x: Floats) -> float:
        return self.backend.value(self.backend.scores(x))

    def gradient_at(self, x: Floats, out: Floats) -> None:
        out += self.backend.sweep(x)[2]

    def evaluate(self, x: Floats, out: Floats) -> float:
        z, _, gradient = self.backend.sweep(x)
        out += gradient
        return self.backend.value(z)


class DrawnRows(NamedTuple):
    rows: Rows
    loss: Loss
    samples: Floats
    fit_intercept: bool
    z: Floats  # scratch
    u: Floats

    def estimate(self, x: Floats, batch: Integers, out: Floats) -> None:
        n_scores = width(self.loss)
        intercepts = x.size - n_scores
        for i in batch:
            if self.samples[unsigned(i), GAIN] == 0:
                continue
            for k in range(n_scores):
                self.z[k] = x[intercepts + k] + self.samples[unsigned(i), OFFSET + k]
            row_dots(self.rows, i, x, n_scores, self.z, 0)
            row_derivative(self.loss, self.samples[unsigned(i), TARGET], self.z, 0, self.u)
            for k in range(n_scores):
                self.u[k] *= self.samples[unsigned(i), GAIN] / batch.size
                out[intercepts + k] += self.u[k] * self.fit_intercept
            row_adds(self.rows, i, self.u, 0, out, n_scores)

    def batch_gradients(self, x: Floats, batches: Integers) -> Floats:
        own_scratch = self._replace(z=np.empty_like(self.z), u=np.empty_like(self.u))
        _estimate_each(own_scratch, frozen(x), frozen(batches), out := np.zeros((len(batches), x.size)))
        return out


@kernel
def _estimate_each(rows: DrawnRows, x: Floats, batches: Integers, out: Floats) -> None:
    for k in range(len(batches)):
        estimate(rows, x, batches[k], out[k])


def drawn_rows(backend: CpuBackend, gains: Floats) -> DrawnRows:
    table = aligned_table(backend.n_rows, OFFSET + backend.width)
    table[:, TARGET], table[:, GAIN] = backend.samples.y, gains
    if backend.offset is not None:
        table[:, OFFSET:] = backend.offset.reshape(backend.n_rows, -1)
    rows = backend.matrix.by_rows.lines
    return DrawnRows(rows, backend.loss, table, backend.fit_intercept, *np.empty((2, backend.width)))


class DrawnOnDevice(NamedTuple):
    """With `past` derivatives, the estimate is of the change since then, plus their gradient."""

    backend: Any
    gains: Floats
    past: Floats | None = None
    past_gradient: Floats | None = None
    intercept_scale: float = 1.0

    def estimate(self, x: Floats, batch: Integers, out: Floats) -> None:
        self.backend.add_batch_gradients(x, batch, self.gains, out, self.past, self.intercept_scale)
        if self.past_gradient is not None:
            add_to(out, 1.0, self.past_gradient)

    def batch_gradients(self, x: Floats, batches: Integers) -> Floats:
        point = self.backend.from_host(x)
        self.estimate(
            point, self.backend.from_host(batches.ravel()), out := np.zeros((len(batches), x.size), like=point)
        )
        return self.backend.to_host(out)


def row_oracle(backend: Backend, gains: Floats) -> Oracle:
    """Its batches are the back end's vectors too."""
    if isinstance(backend, CpuBackend):
        return drawn_rows(backend, gains)
    if backend.place == "dask":
        raise TypeError("single rows cannot be drawn from a problem on Dask")
    return DrawnOnDevice(backend, backend.from_host(gains))
