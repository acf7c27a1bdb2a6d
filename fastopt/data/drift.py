"""Tell, in constant memory, whether rows arrive sorted or grouped by their targets."""

import dataclasses

import numpy as np

from fastopt.jit import Floats

_STRETCHES = 32


@dataclasses.dataclass
class Drift:
    """Sums of the targets over equal stretches of rows, which double in length as more rows come."""

    n_rows: int = 0
    length: int = 16
    sums: Floats = dataclasses.field(default_factory=lambda: np.zeros(_STRETCHES))
    first: float = 0.0  # taken from each target, so that a large mean hides no variance
    last: float = 0.0
    squares: float = 0.0
    jumps: float = 0.0  # the squared differences of neighbours

    @np.errstate(all="ignore")
    def meet(self, targets: Floats) -> None:
        if not targets.size:
            return
        self.first = self.first if self.n_rows else float(targets[0])
        y, start = targets - self.first, self.n_rows
        self.n_rows += y.size
        while self.n_rows > self.length * _STRETCHES:
            self.sums = np.append(self.sums[::2] + self.sums[1::2], np.zeros(_STRETCHES // 2))
            self.length *= 2
        self.sums = self.sums + np.bincount(np.arange(start, self.n_rows) // self.length, y, _STRETCHES)
        self.squares += float(np.square(y).sum())
        self.jumps += float(np.square(y[1:] - y[:-1]).sum() + (y[0] - self.last) ** 2)
        self.last = float(y[-1])

    @property
    @np.errstate(all="ignore")
    def is_strong(self) -> bool:
        """Whether the stretches differ far more than by chance, and by much beside the noise from row to row.

        In random order the jumps come to twice the squares about the mean. In sorted order they are next to nothing,
        which shows even a rare label.
        """
        if not self.n_rows:
            return False
        counts = (self.n_rows - self.length * np.arange(_STRETCHES)).clip(0, self.length)
        of_mean = self.sums.sum() ** 2 / self.n_rows
        between, whole = (self.sums**2 / counts.clip(min=1)).sum() - of_mean, self.squares - of_mean
        by_chance = whole * np.count_nonzero(counts) / self.n_rows
        return bool(between > max(8 * by_chance, self.jumps / 8))
