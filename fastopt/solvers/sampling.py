"""The order in which stochastic solvers visit the rows."""

from collections.abc import Iterator

import numpy as np

from fastopt.backends.cpu import CpuBackend
from fastopt.jit import Floats, Integers, kernel, signed, unsigned
from fastopt.threads import CALL_WORK

SAMPLINGS = ("uniform", "shuffled", "importance")
# What a stochastic step costs for each entry of its row, and besides those, in multiply-adds.
_ENTRY_WORK = 2
_STEP_WORK = 30
# A jump to a far row costs as much as reading this many entries, once the matrix is too large for the caches.
_JUMP_ENTRIES = 512
_CACHED_ENTRIES = 1 << 20
_MAX_BLOCK = 16


@kernel
def _shuffle_blocks(rows: Integers, uniforms: Floats, block: int, turn: int, out: Integers) -> None:
    """Fisher-Yates on blocks of neighbours, in a list that is first rotated by `turn`."""
    for k in range(rows.size):
        out[k] = rows[k + turn if k + turn < rows.size else k + turn - rows.size]
    for k in range(1, uniforms.size):
        other = signed(uniforms[k] * (k + 1))
        for offset in range(block):
            here, there = unsigned(k * block + offset), unsigned(other * block + offset)
            out[here], out[there] = out[there], out[here]


def shuffled(rows: Integers, backend: CpuBackend, rng: np.random.Generator, blocks: bool = True) -> Integers:
    """A random order. In a large matrix, short rows move in blocks of neighbours, which is far kinder to memory."""
    n_entries, out = backend.matrix.n_entries, np.empty_like(rows)
    fitting = _JUMP_ENTRIES * backend.n_rows // n_entries if blocks and n_entries > _CACHED_ENTRIES else 1
    block = min(max(fitting, 1), _MAX_BLOCK)
    _shuffle_blocks(rows, rng.random(rows.size // block), block, int(rng.integers(rows.size)) if block > 1 else 0, out)
    return out


class Sampler:
    """Draws rows of positive weight. `probabilities` holds each row's chance at any one step."""

    def __init__(self, sampling: str, smoothness: Floats, backend: CpuBackend, rng: np.random.Generator) -> None:
        """`smoothness` is that of each row's term in the objective."""
        counted = np.flatnonzero(backend.samples.weights)
        self._sampling, self._rows, self._backend, self._rng = sampling, counted, backend, rng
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
            return shuffled(
                np.repeat(rows, rng.multinomial(n_steps, self.probabilities[rows])), self._backend, rng, blocks=False
            )
        return np.concatenate([shuffled(rows, self._backend, rng) for _ in range(0, n_steps or 1, rows.size)])[:n_steps]


def step_work(backend: CpuBackend) -> float:
    return (_ENTRY_WORK * backend.matrix.n_entries / backend.n_rows + _STEP_WORK) * backend.width


def in_pieces(order: Integers, backend: CpuBackend) -> Iterator[tuple[int, Integers]]:
    """Split an epoch into calls short enough to interrupt, each with the number of steps before it."""
    length = max(1, int(CALL_WORK / step_work(backend)))
    for done in range(0, order.size, length):
        yield done, order[done : done + length]
