"""Data in the form of an oracle, for the loops that also serve the user's functions."""

from typing import NamedTuple

import numpy as np

from fastopt.backends.base import Backend
from fastopt.backends.cpu import CpuBackend
from fastopt.data.rows import Rows, row_adds, row_dots
from fastopt.jit import Floats, Integers, aligned_table, unsigned
from fastopt.losses.protocol import Loss, row_derivative, width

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
            for k in range(n_scores):
                self.z[k] = x[intercepts + k] + self.samples[unsigned(i), OFFSET + k]
            row_dots(self.rows, i, x, n_scores, self.z, 0)
            row_derivative(self.loss, self.samples[unsigned(i), TARGET], self.z, 0, self.u)
            for k in range(n_scores):
                self.u[k] *= self.samples[unsigned(i), GAIN] / batch.size
                out[intercepts + k] += self.u[k] * self.fit_intercept
            row_adds(self.rows, i, self.u, 0, out, n_scores)


def drawn_rows(backend: CpuBackend, gains: Floats) -> DrawnRows:
    table = aligned_table(backend.n_rows, OFFSET + backend.width)
    table[:, TARGET], table[:, GAIN] = backend.samples.y, gains
    if backend.offset is not None:
        table[:, OFFSET:] = backend.offset.reshape(backend.n_rows, -1)
    rows = backend.matrix.by_rows.lines
    return DrawnRows(rows, backend.loss, table, backend.fit_intercept, *np.empty((2, backend.width)))
