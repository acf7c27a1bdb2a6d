"""Choose and build SGD's trajectory on data: sparse steps wherever the penalty allows them."""

from typing import Any, NamedTuple

import numpy as np

from fastopt.backends.cpu import CpuBackend
from fastopt.jit import Floats, Integers
from fastopt.penalties.protocol import Regulariser, is_separable, ridge, strength
from fastopt.penalties.separable import Separable
from fastopt.penalties.sets import Ball
from fastopt.schedules import schedule_of
from fastopt.solvers.stochastic.calibration import Calibration, calibrate
from fastopt.solvers.stochastic.sparse_steps import Rule, SparseSteps, adagrad_store, lazy_store
from fastopt.solvers.stochastic.trajectory import Trajectory
from fastopt.solvers.stochastic.walk import AdaGrad, Proximal, Walk, first_distance

_MAX_CLASSES = 255


class _Classes(NamedTuple):
    """Each class's size, rarity and L2 strength, and each column's class unless there is only one."""

    levels: Integers
    rarities: Integers
    l2: Floats
    of_column: Integers

    @classmethod
    def of(cls, calibration: Calibration, l2: Floats) -> "_Classes":
        codes = (calibration.levels.astype(np.int32) - calibration.levels.min()) * 4 + calibration.rarities
        if np.ptp(l2):
            codes = np.unique(l2, return_inverse=True)[1] * (codes.max() + 1) + codes
        member = np.full(codes.max() + 1, -1)
        member[codes] = np.arange(codes.size)
        of_column, member = (np.cumsum(member >= 0) - 1).astype(np.uint8)[codes], member[member >= 0]
        strengths = np.broadcast_to(l2, codes.size)[member]
        return cls(
            calibration.levels[member],
            calibration.rarities[member],
            strengths,
            of_column[: codes.size * (member.size > 1)],
        )


def _has_sparse_steps(penalty: Regulariser) -> bool:
    return isinstance(penalty, Separable | Ball)


def calibration_for(settings: Any, backend: CpuBackend, penalty: Regulariser, on_device: bool = False) -> Calibration:
    default = settings.step is None and not settings.adagrad and _has_sparse_steps(penalty)
    in_batches = default and settings.batch_size > 1 and not on_device
    return calibrate(backend, default and is_separable(penalty), in_batches, isinstance(penalty, Ball))


def trajectory_for(
    settings: Any, x: Floats, n_scores: int, fit_intercept: bool, penalty: Regulariser, calibration: Calibration,
    horizon: int | None,
) -> Trajectory:  # fmt: skip
    """Its source is the back end's `row_oracle`."""
    size, batch_size, average = x.size - n_scores, settings.batch_size, settings.average
    on_device = not isinstance(x, np.ndarray)
    if on_device and settings.step is None and not settings.adagrad:  # no step there is implicit
        mover = AdaGrad(penalty, size, calibration.units(n_scores))
        return Walk(x, mover, schedule_of(calibration.distance, horizon), average, batch_size, None)
    classes = _Classes.of(calibration, np.atleast_1d(ridge(penalty))[::n_scores])
    has_many = classes.l2.size > _MAX_CLASSES and is_separable(penalty)
    is_dense = on_device or not _has_sparse_steps(penalty)
    adagrad = settings.adagrad or (has_many and settings.step is None)  # which needs no classes
    step = settings.step or (calibration.distance if adagrad else None)
    given = None if step is None else schedule_of(step, horizon)
    rule = Rule(batch_size, fit_intercept, adagrad, implicit=given is None)
    if given and adagrad:
        if is_dense:
            return Walk(x, AdaGrad(penalty, size), given, average, batch_size, None)
        store = adagrad_store(penalty, size, average, given(np.ones(1))[0])
        return SparseSteps(x, n_scores, store, rule, given, np.ones(2), average)
    if has_many or is_dense:
        first = 1.0 if given else first_distance(penalty, x[:size], calibration.distance)
        return Walk(x, Proximal(penalty, size), given, average, batch_size, None, first)
    store = lazy_store(penalty, size, classes.of_column, classes.l2, average != "last")
    schedule = given or calibration.schedule(
        *classes[:2], penalty.l1 if strength(penalty) else 0, classes.l2, batch_size
    )
    return SparseSteps(x, n_scores, store, rule, schedule, calibration.cautions(classes.rarities, batch_size), average)
