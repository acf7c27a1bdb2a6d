"""SGD's default steps on data, from a sample of the rows.

Columns fall into classes by the size of their values, and by how often they occur. A class steps in inverse proportion
to that size squared, so units hardly matter. Its steps start at about what fits a row outright, and decay as the root
of its own visits, or faster under a penalty. They are implicit, so none can overshoot, whatever the row.
"""

import math
from typing import NamedTuple

import numpy as np

from fastopt.backends.cpu import CpuBackend
from fastopt.backends.spectrum import gram_norm
from fastopt.data.rows import Rows, entry, span
from fastopt.jit import Floats, Integers, formula, kernel
from fastopt.losses.protocol import is_smooth, weighted_quantile
from fastopt.schedules import Schedule

_SAMPLED_ROWS = 2048
# The ratio between classes of size, and how far from the typical size a sparse column must be to leave its class.
_SIZE_RATIO, _ALIKE, _LARGEST_LEVEL = 4.0, 8.0, 30
# Fewer values than this may all be small by chance, and do not earn a column a longer step.
_ENOUGH_VALUES = 8
# The ratio between classes of frequency, and the last of them.
_RARITY_RATIO, _RAREST = 16.0, 3
# The first step over the one that fits a row; the visits that it lasts; and the share of a penalty's 1/k decay.
_BOLDNESS, _PLATEAU, _PENALTY_SHARE = 3.0, 20.0, 0.7
# At a kink or on a boundary the error is of the first order in the step, and a batch is hardly damped by its
# implicit step. Such steps decay faster, as k^(3/4).
_HASTE = 0.1


class Calibration(NamedTuple):
    levels: Integers  # each column's size is about the typical one times the ratio to this power
    rarities: Integers  # and it is in at most one row in the other ratio to this power
    typical: float
    row_norm: float  # the mean square, in those sizes, with the intercept's 1
    curvature: float
    score_scale: float  # how far the scores have to move
    overlap: float  # how nearly parallel the rows are, if that matters; at most 1
    haste: float

    @property
    def distance(self) -> float:
        """The length of the least coefficients that would fit a typical row."""
        return self.score_scale / (self.typical * math.sqrt(self.row_norm))

    def units(self, n_scores: int) -> Floats:
        """That length in each coefficient's own units, and in the intercepts', as a multiple of it."""
        return np.repeat(np.append(_SIZE_RATIO**-self.levels, self.typical), n_scores)

    def cautions(self, rarities: Integers, batch_size: int) -> Floats:
        """For these classes and the intercepts, the share of a batch that pulls along with any one row."""
        return (1 + (batch_size - 1) * self.overlap * _frequencies(rarities)) / batch_size

    def schedule(self, levels: Integers, rarities: Integers, l1: float, l2: Floats, batch_size: int) -> Schedule:
        """The steps of these classes, and last of the intercepts."""
        sizes = _SIZE_RATIO**levels
        stiffness = self.curvature * self.row_norm / _BOLDNESS * np.append((self.typical * sizes) ** 2, 1)[:, None]
        first = self.cautions(rarities, batch_size)[:, None] ** 2
        growth = _frequencies(rarities)[:, None] / (_PLATEAU * batch_size)
        ridge = _PENALTY_SHARE * np.append(l2 + l1 * sizes / self.distance, 0)[:, None]

        classes = np.hstack([stiffness, first, growth, growth * batch_size**2 * self.haste, ridge])

        def steps(k: Floats) -> Floats:
            _fill_steps(k, classes, out := np.empty((len(classes), k.size)))
            return out

        return steps


@kernel
def _fill_steps(k: Floats, classes: Floats, out: Floats) -> None:
    for kind in range(len(classes)):
        stiffness, first, growth = classes[kind, 0], classes[kind, 1], classes[kind, 2]
        late, ridge = classes[kind, 3], classes[kind, 4]
        for t in range(k.size):
            out[kind, t] = _step(k[t], stiffness, first, growth, late, ridge)


@formula
def _step(k: float, stiffness: float, first: float, growth: float, late: float, ridge: float) -> float:
    return 1 / (stiffness * math.sqrt(first + growth * k * (1 + math.sqrt(late * k) if late > 0 else 1.0)) + ridge * k)


def _frequencies(rarities: Integers) -> Floats:
    return _RARITY_RATIO ** -np.append(rarities, 0.0)


@kernel
def _add_moments(rows: Rows, picks: Integers, squares: Floats, counts: Floats) -> None:
    for i in picks:
        start, stop = span(rows, i)
        for position in range(start, stop):
            j, x = entry(rows, position, start)
            squares[j] += x * x
            counts[j] += x != 0


def calibrate(
    backend: CpuBackend, by_column: bool = False, in_batches: bool = False, in_ball: bool = False
) -> Calibration:
    counted = np.flatnonzero(backend.samples.weights)
    picks = counted[np.linspace(0, counted.size - 1, min(counted.size, _SAMPLED_ROWS)).astype(np.intp)]
    squares, counts = np.zeros((2, backend.n_features))
    _add_moments(backend.matrix.by_rows.lines, picks, squares, counts)
    seen, (levels, rarities) = np.flatnonzero(squares), np.zeros((2, backend.n_features), np.int8)
    sizes = np.sqrt(squares[seen] / counts[seen])
    typical = weighted_quantile(sizes, counts[seen], 0.5) if seen.size else 1.0
    if by_column:
        rarities[:] = _RAREST
        rarities[seen] = np.log(picks.size / counts[seen]) // math.log(_RARITY_RATIO)
        powers = np.log(sizes / typical) / math.log(_SIZE_RATIO)
        apart = np.abs(powers) > math.log(_ALIKE, _SIZE_RATIO) * rarities[seen].any()
        apart &= (powers > 0) | (counts[seen] >= _ENOUGH_VALUES)
        levels[seen] = np.clip(np.round(powers * apart), -_LARGEST_LEVEL, _LARGEST_LEVEL)
    row_norm = np.sum(squares[seen] / (typical * _SIZE_RATIO ** levels[seen]) ** 2) / picks.size + backend.fit_intercept
    z = backend.scores(backend.with_best_intercept(backend.zeros()))
    curvature, overlap = backend.typical_curvature(z) * backend.width, 1.0
    score_scale = math.sqrt(2 * backend.value(z) / curvature)
    if in_batches and row_norm and not rarities[seen].any():  # otherwise the columns' frequencies tell more
        overlap = min(gram_norm(backend, np.append(1 / (typical * _SIZE_RATIO**levels), 1)) / row_norm, 1.0)
    score_scale, haste = (
        score_scale if 0 < score_scale < math.inf else 1.0,
        _HASTE * (in_ball or in_batches or not is_smooth(backend.loss)),
    )
    return Calibration(levels, rarities, typical, row_norm or 1.0, curvature, score_scale, overlap, haste)
