"""How SAGA, SAG and SVRG sample the rows, and how far they step."""

import math
from typing import Any

import numpy as np

from fastopt.backends.spectrum import gram_norm
from fastopt.certificate import Iterate, penalty_of
from fastopt.jit import Floats
from fastopt.losses.protocol import largest_curvature
from fastopt.solvers.base import Context
from fastopt.solvers.sampling import Sampler, block_length, is_named


class Stepping:
    def __init__(self, settings: Any, context: Context, iterate: Iterate, batch_size: int) -> None:
        self._context, backend = context, context.cpu
        weights, row_norms = backend.samples.weights, backend.matrix.by_rows.line_norms
        # The intercept steps as the coefficient of a constant column on the scale of the others. Every row of a
        # batch pulls on it alike, so there it is smaller, or it would hold the step down.
        self.intercept_scale = backend.fit_intercept * (backend.mean_row_norm() / 4 or 1.0) / min(batch_size, 10)
        if settings.step is not None:
            self.intercept_scale = float(backend.fit_intercept)
        curvatures = self._curvatures(iterate)
        self._mean_curvature = float(np.mean(curvatures))
        smoothness = weights * curvatures * (row_norms + self.intercept_scale)
        sampling = settings.sampling
        if is_named(sampling, "auto"):
            uneven = smoothness.max() > 3 * smoothness.sum() / np.count_nonzero(weights)
            sampling = "importance" if uneven else settings.usual_sampling
        self.sampler = Sampler(sampling, smoothness, weights, context.rng, block_length(backend), backend.matrix)
        steepest = np.max(smoothness[self.sampler.rows] / self.sampler.probabilities[self.sampler.rows])
        if batch_size > 1 and settings.step is None:  # a batch's smoothness lies between a row's and the whole's
            scales = np.append(np.ones(backend.n_features), self.intercept_scale**0.5)
            whole = self._mean_curvature * gram_norm(context.backend, scales)
            steepest = (steepest + (batch_size - 1) * min(whole, steepest)) / batch_size
        self.step = float(settings.step or settings.relative_step / (steepest or 1.0))
        self.backs_off = settings.step is None and largest_curvature(backend.loss) == math.inf

    def _curvatures(self, iterate: Iterate) -> float | Floats:
        """A bound on the loss's curvature or, where there is none, a guess for each row."""
        backend = self._context.cpu
        if (bound := largest_curvature(backend.loss)) < math.inf:
            return bound
        z = backend.scores(self._context.backend.to_host(iterate.x))
        # An exponential's curvature moves with its derivative, which is heading for about zero.
        here = backend.curvatures(z)
        return np.maximum(here, here - backend.derivatives(z))

    def has_overshot(self, x: Floats) -> bool:
        """Whether a step that rests on a guess must be halved. That takes a pass if it `backs_off`."""
        if not self.backs_off:
            return False
        context, backend = self._context, self._context.backend
        objective = backend.value(backend.scores(x)) + penalty_of(context.penalty, x[: backend.n_coefficients])
        return not objective <= 2 * context.objective

    def error_from(self, changes: float) -> float:
        """The mean squared change of derivative measures the error of an epoch ago, some ten times the error now."""
        return float(np.divide(changes, 20 * self._mean_curvature * self._context.objective))
