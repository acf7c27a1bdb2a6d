"""The method of multipliers, which lets a solver for smooth losses reach the exact optimum of a kinked one.

Each round minimises the loss's envelope at scores shifted by softness × the last round's dual values. The envelope's
derivatives there are the next dual values. They converge at any softness, and faster at a smaller one.
"""

import dataclasses
import math

from fastopt.certificate import Certificate, Iterate
from fastopt.losses.envelope import Envelope
from fastopt.solvers.base import Context, InnerSolver, Run, StallWatch, settle

_MAX_INNER_STEPS = 30
# How far below the present error each round is solved.
_INNER_ACCURACY = 0.03


class MultipliersRun(Run):
    def __init__(self, smooth_solver: InnerSolver, context: Context, iterate: Iterate) -> None:
        super().__init__(smooth_solver.name, context)
        self._solver, self._watch = smooth_solver, StallWatch()
        z = self.backend.scores(iterate.x)
        self._latest = context.certify(Iterate(iterate.x, z, iterate.dual))
        self._dual = 0.0 * z if iterate.dual is None else iterate.dual
        natural = 1 / self.backend.typical_curvature(z)
        # A good start skips the first rounds, over which the error falls about as the square of the softness.
        share = 1.0 if iterate.dual is None else min(max(3 * math.sqrt(self._latest.error), 0.01), 1.0)
        self._softness, self._least_softness = natural * share, natural * 1e-6

    def step(self) -> float:
        backend, shift = self.backend, self._softness * self._dual
        smoothed = backend.with_loss(Envelope(backend.loss, self._softness), shift)
        tol = _INNER_ACCURACY * max(min(self._latest.error, 0.1), self.context.tol)
        run = self._solver.start(dataclasses.replace(self.context, backend=smoothed, tol=tol), Iterate(self._latest.x))
        solved = settle(run, _MAX_INNER_STEPS)
        self.passes += run.passes
        inner = run.certificate()
        self._latest = self.context.certify(inner.at._replace(scores=None))
        if solved:
            self._dual = inner.dual
            self._softness = max(self._softness / 3, self._least_softness)
        self.stalled = self._watch.sees_no_progress(self._latest.objective, self._latest.error)
        return self._latest.error

    def certificate(self) -> Certificate:
        return self._latest
