"""The order in which stochastic solvers visit the rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastopt.backends.base import Backend
from fastopt.backends.cpu import CpuBackend
from fastopt.checks import MAX_MAGNITUDE, check_choice, checked_count, per_item, require
from fastopt.data.matrix import Matrix
from fastopt.jit import Floats, Integers, kernel, signed, unsigned
from fastopt.threads import CALL_WORK
from fastopt.vectors import dot

RANDOM_SAMPLINGS = ("auto", "uniform", "shuffled", "importance")
MAX_BATCH = 1 << 24
# What a stochastic step costs for each entry of its row, and besides those, in multiply-adds.
_ENTRY_WORK = 2
_STEP_WORK = 30
# A jump to a far row costs as much as reading this many entries, once the matrix is too large for the caches.
_JUMP_ENTRIES = 512
_CACHED_ENTRIES = 1 << 20
_MAX_BLOCK = 16
_STEPS_ON_A_GPU = 256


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


def block_length(backend: CpuBackend) -> int:
    """In a large matrix, short rows are shuffled in blocks of neighbours, which is far kinder to memory."""
    n_entries = backend.matrix.n_entries
    return min(max(_JUMP_ENTRIES * backend.n_rows // n_entries, 1), _MAX_BLOCK) if n_entries > _CACHED_ENTRIES else 1


def batch_length(given: int | None, backend: Backend) -> int:
    """On a GPU a step costs much the same whatever its batch, so by default an epoch has a fixed number of them."""
    return given or (-(-backend.n_rows // _STEPS_ON_A_GPU) if backend.place == "cuda" else 1)


def checked_batch(batch_size: Any) -> int | None:
    return None if batch_size is None else checked_count(batch_size, "batch_size", 1, MAX_BATCH)


def shuffled(rows: Integers, rng: np.random.Generator, block: int = 1) -> Integers:
    out = np.empty_like(rows)
    _shuffle_blocks(rows, rng.random(rows.size // block), block, int(rng.integers(rows.size)) if block > 1 else 0, out)
    return out


def checked_sampling(sampling: Any, names: tuple[str, ...] = (*RANDOM_SAMPLINGS, "cyclic")) -> str | Floats:
    """A name, or probabilities that need not sum to one."""
    if isinstance(sampling, str) or not np.ndim(sampling):
        check_choice(sampling, "sampling", names)
        return sampling
    chances = per_item(sampling, "sampling", item="row")
    require((chances >= 0) & (chances <= MAX_MAGNITUDE), chances, "sampling", "must be finite and not negative")
    return chances


def is_named(sampling: str | Floats, name: str) -> bool:
    return isinstance(sampling, str) and sampling == name


class Sampler:
    """Draws rows of positive weight, at O(1) a draw over an epoch.

    `probabilities` holds each row's chance at any one step, and `gains` its weight over that.
    """

    def __init__(
        self, sampling: str | Floats, importance: Floats, weights: Floats, rng: np.random.Generator, block: int = 1,
        matrix: Matrix | None = None,
    ) -> None:  # fmt: skip
        self.rows = rows = np.flatnonzero(weights)
        self._sampling, self._rng, self._block = sampling, rng, block
        self._arranged = (lambda order: order) if matrix is None else lambda order: matrix.grouped_for_disk(order, rng)
        self.probabilities = (weights > 0) / rows.size
        if not isinstance(sampling, str):
            chances = per_item(sampling, "sampling", weights.size, "row") * (weights > 0)
            least = chances.max() / MAX_MAGNITUDE
            require(
                (chances > least) | (weights == 0), chances, "sampling", "must be above 0 for every row that counts"
            )
            self.probabilities = chances / chances.sum()
        elif sampling == "importance" and importance.any():
            # Half the draws stay uniform, or the flat rows would never be seen.
            self.probabilities = (self.probabilities + importance / importance.sum()) / 2
        self.gains = np.divide(weights, self.probabilities, out=np.zeros(weights.size), where=weights > 0)

    def draw(self, n_draws: int) -> Integers:
        rows, rng = self.rows, self._rng
        if is_named(self._sampling, "cyclic"):
            return np.resize(rows, n_draws)
        if is_named(self._sampling, "uniform"):
            return self._arranged(rows[rng.integers(rows.size, size=n_draws)])
        if is_named(self._sampling, "shuffled"):
            epochs = [self._arranged(shuffled(rows, rng, self._block)) for _ in range(0, n_draws or 1, rows.size)]
            return np.concatenate(epochs)[:n_draws]
        # Independent draws: how often each row comes up, then in what order.
        return self._arranged(shuffled(np.repeat(rows, rng.multinomial(n_draws, self.probabilities[rows])), rng))


def row_sampler(sampling: str | Floats, backend: CpuBackend, rng: np.random.Generator) -> Sampler:
    """For SGD. "auto" shuffles, unless some weights are so large that their rows should come more often."""
    weights = backend.samples.weights
    if not is_named(sampling, "auto"):
        return Sampler(sampling, weights * backend.matrix.row_norms, weights, rng, matrix=backend.matrix)
    if weights.max() * np.count_nonzero(weights) > 10:
        return Sampler("importance", weights, weights, rng, matrix=backend.matrix)
    # Blocks multiply SGD's noise if neighbours are alike, as in a sorted file. Otherwise they can be longer.
    block, y = block_length(backend), backend.samples.y - backend.samples.y.mean()
    unordered = block > 1 and dot(y[1:], y[:-1]) < 0.03 * dot(y, y)
    block = min(5 * block, 2 * _MAX_BLOCK) if unordered else 1
    return Sampler("shuffled", weights, weights, rng, block, backend.matrix)


def term_sampler(sampling: str | Floats, n_terms: int, rng: np.random.Generator, usual: str = "shuffled") -> Sampler:
    if is_named(sampling, "importance"):
        raise ValueError("a FiniteSum has no row norms to sample by; give each term's probability as `sampling`")
    weights = np.full(n_terms, 1 / n_terms)
    return Sampler(usual if is_named(sampling, "auto") else sampling, weights, weights, rng)


def step_work(backend: CpuBackend) -> float:
    return (_ENTRY_WORK * backend.matrix.n_entries / backend.n_rows + _STEP_WORK) * backend.width


def in_pieces(order: Integers, backend: CpuBackend, batch_size: int = 1) -> Iterator[tuple[int, Integers]]:
    """Split an epoch into calls short enough to interrupt, each with the number of steps before it."""
    length = max(1, int(CALL_WORK / step_work(backend)) // batch_size) * batch_size
    for done in range(0, order.size, length):
        yield done // batch_size, order[done : done + length]
