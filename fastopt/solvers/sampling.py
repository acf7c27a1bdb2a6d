"""The order in which stochastic solvers visit the rows."""

from collections.abc import Iterator

import numpy as np

from fastopt.backends.cpu import CpuBackend
from fastopt.jit import Floats, Integers, kernel, unsigned
from fastopt.threads import CALL_WORK

SAMPLINGS = ("uniform", "shuffled", "importance")
# What a stochastic step costs for each entry of its row, and besides those, in multiply-adds.
_ENTRY_WORK = 2
_STEP_WORK = 30


@kernel
def _swap(order: Integers, uniforms: Floats) -> None:
    for k in range(1, order.size):
        other = unsigned(uniforms[k] * (k + 1))
        order[k], order[other] = order[other], order[k]


def shuffle(order: Integers, rng: np.random.Generator) -> Integers:
    """Fisher-Yates in place, several times as fast as NumPy's."""
    _swap(order, rng.random(order.size))
    return order


class Sampler:
    """Draws rows of positive weight. `probabilities` holds each row's chance at any one step."""

    def __init__(self, sampling: str, smoothness: Floats, counted: Integers, rng: np.random.Generator) -> None:
        """`smoothness` is that of each row's term in the objective, and `counted` lists the rows to draw from."""
        self._sampling, self._rows, self._rng = sampling, counted, rng
        self.probabilities = np.zeros(smoothness.size)
        self.probabilities[counted] = 1 / counted.size
        if sampling == "importance" and smoothness.any():
            # Half the draws stay uniform, or the flat rows would never be seen.
            self.probabilities = (self.probabilities + smoothness / smoothness.sum()) / 2

    def draw(self, n_steps: int) -> Integers:
        rows, rng = self._rows, self._rng
        if self._sampling == "uniform":
            return rows[rng.integers(rows.size, size=n_steps)]
        if self._sampling == "importance":  # independent draws: how often each row comes up, then in what order
            return shuffle(np.repeat(rows, rng.multinomial(n_steps, self.probabilities[rows])), rng)
        return np.concatenate([shuffle(rows, rng).copy() for _ in range(0, n_steps or 1, rows.size)])[:n_steps]


def in_pieces(order: Integers, backend: CpuBackend) -> Iterator[tuple[int, Integers]]:
    """Split an epoch into calls short enough to interrupt, each with the number of steps before it."""
    step_work = (_ENTRY_WORK * backend.matrix.n_entries / backend.n_rows + _STEP_WORK) * backend.width
    length = max(1, int(CALL_WORK / step_work))
    for done in range(0, order.size, length):
        yield done, order[done : done + length]
