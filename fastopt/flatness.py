"""A closer look at a point that has no duality gap, and whose gradient is small.

Each unpenalised column may be all but orthogonal to the loss's derivatives while a combination of nearly collinear ones
is not. Newton steps on those columns alone find such a direction, and also one that separates the labels.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastopt.backends.cpu import Samples
from fastopt.certificate import Certificate, Iterate
from fastopt.checks import MAX_MAGNITUDE
from fastopt.jit import Floats, frozen
from fastopt.losses import Squared
from fastopt.losses.protocol import is_smooth
from fastopt.penalties import L2
from fastopt.penalties.protocol import costs_nothing, feasible, open_directions
from fastopt.remote.vectors import per_row
from fastopt.solvers import Newton
from fastopt.solvers.base import Context

# The least eigenvalue of a correlation matrix that float64 can tell from zero.
_FLATTEST = 1e-14
_STEPS = 2
_STEP_ACCURACY = 1e-3


def may_hide_a_gain(certificate: Certificate, tol: float) -> bool:
    return certificate.stationarity**2 > tol * _FLATTEST and certificate.objective > certificate.floor


def further_steps(context: Context, certificate: Certificate) -> Iterator[tuple[float, Floats]]:
    """Each step's total gain so far in the objective, beyond rounding, and the step itself."""
    backend: Any = context.backend  # on the CPU or on Dask
    w = certificate.x[: backend.n_coefficients]
    directions = open_directions(context.penalty, w.size)
    assert directions is not None
    free = (directions[0] | directions[1]) & costs_nothing(context.penalty, w)
    for end in (-math.inf, math.inf):
        free = free & (feasible(context.penalty, np.nextafter(w, end)) != w)
    free = free.reshape(backend.n_features, -1)
    if not (features := np.flatnonzero(free.any(axis=1))).size:
        return
    if is_smooth(backend.loss):
        samples, offset, loss = backend.samples, certificate.scores, backend.loss
    else:  # a kink has no curvature, so ask what share of the dual the columns explain
        scale = math.sqrt(2 * certificate.objective / backend.mean_square(certificate.dual))
        samples = Samples(per_row(frozen, -scale * certificate.dual), backend.samples.weights)
        offset, loss = None, Squared()
    probe = type(backend)(backend.matrix.only(features), samples, offset, loss, backend.fit_intercept, backend.threads)
    held = ~free[features].ravel()  # where only some of a feature's classes are free
    penalty = L2(MAX_MAGNITUDE, factors=held).bind(held.size, 1, None)
    context = dataclasses.replace(context, backend=probe, penalty=penalty, tol=_STEP_ACCURACY)
    run, x = Newton().start(context, Iterate(probe.zeros())), probe.zeros()
    before = probe.value(probe.scores(x))
    for _ in range(_STEPS):
        context.tol = _STEP_ACCURACY * run.step()
        reached, step = run.certificate(), backend.zeros()
        step.reshape(-1, backend.width)[np.append(features, -1)] = (reached.x - x).reshape(-1, backend.width)
        yield before - reached.objective - certificate.floor, step
        x = reached.x
