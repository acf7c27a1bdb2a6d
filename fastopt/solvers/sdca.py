"""Proximal stochastic dual coordinate ascent.

Each step maximises the dual of  mean loss + penalty(w) + Σ stiffnessⱼ·(wⱼ − centreⱼ)²/2  in one row's dual value. The
added term is a proximal-point outer loop. It supplies the strong convexity that the dual needs where the penalty has
none, as for the intercept, and with momentum on its centre it accelerates a weakly regularised problem (Catalyst).
"""

import math
from dataclasses import dataclass

import numpy as np

from fastopt.certificate import Certificate, Iterate, penalty_of
from fastopt.checks import checked_flag
from fastopt.losses.protocol import Loss, is_smooth, width
from fastopt.penalties.protocol import Regulariser, is_separable, is_strongly_convex, ridge
from fastopt.solvers.base import CALL_COST, Context, CpuRun, Solver
from fastopt.solvers.dual_ascent import DUAL, GAP_SAMPLE, Dual
from fastopt.solvers.sampling import step_work
from fastopt.vectors import dot

# The most epochs spent on one proximal subproblem.
_INNER_EPOCHS = 10


@dataclass(frozen=True)
class SDCA(Solver):
    """For any loss with one score a row, smooth or not, and any separable penalty. It has no step to choose.

    Args:
        accelerate: If the penalty is weak and progress is slow, add a proximal term, with momentum for a smooth loss.
        shrink: After each sweep over all rows, sweep again over just those that still matter.
    """

    name = "sdca"
    accelerate: bool = True
    shrink: bool = True

    def __post_init__(self) -> None:
        checked_flag(self.accelerate, "accelerate")
        checked_flag(self.shrink, "shrink")

    def objection(self, loss: Loss, penalty: Regulariser) -> str | None:
        if width(loss) > 1:
            return "a loss with one score a row"
        return None if is_separable(penalty) else "a penalty that is a sum over coefficients"

    def start(self, context: Context, iterate: Iterate) -> "SdcaRun":
        return SdcaRun(self, context, iterate)


class SdcaRun(CpuRun):
    def __init__(self, settings: SDCA, context: Context, iterate: Iterate) -> None:
        super().__init__(settings.name, context)
        backend, self._settings = self.backend, settings
        self._rows = np.flatnonzero(backend.samples.weights)
        z = backend.scores(iterate.x) if iterate.scores is None else iterate.scores
        cold = iterate.dual is None and not iterate.x[:-1].any()
        self._dual = dual = Dual(context, iterate.x, backend.typical_curvature(z))
        self._in_outer_loop = not is_strongly_convex(self.penalty)
        dual.couple(dual.natural_stiffness() if self._in_outer_loop else 0.0)
        self._previous, self._momentum_age, self._inner_epochs, self._settled = iterate.x, 0, 0, False
        self._estimates: list[float] = []
        self._gains: list[float] = []
        self.rough_gap = math.inf  # of the last epoch, in the objective's units

        self._opening: Certificate | None
        if cold and dual.is_linear and backend.matrix.n_entries:  # the zero dual's gradient takes no pass
            self._opening = context.certify(Iterate(iterate.x, z, np.zeros_like(z), backend.zeros()))
            return
        self._opening = opening = context.certify(iterate._replace(scores=z))
        if not cold and (self._in_outer_loop or opening.partial_gap < opening.objective):
            dual.samples[:, DUAL] = opening.dual
            dual.place(iterate.x, opening.gradient)
        else:
            dual.place(iterate.x, backend.zeros())

    def step(self) -> float:
        if self._opening is None:
            self._recentre()
        self._opening, dual = None, self._dual
        mean_loss, gap = dual.sweep(self._rows)
        self._gains.append(dual.gains.sum())
        self.passes += 1
        if self._settings.shrink:
            self._revisit()
        travel = 0.0
        if self._in_outer_loop:
            move = dual.x[:-1] - dual.centre
            travel = dot(move * dual.stiffness, move) / 2
            self._settled = self._gains[-1] <= travel * (1.0 if is_smooth(self.backend.loss) else 0.1)
        self.rough_gap = gap + travel
        self._estimates.append(np.divide(self.rough_gap, mean_loss + penalty_of(self.penalty, dual.x[:-1])))
        # The rows were met a sweep after their last step, so their gap is that of an epoch ago.
        rate = self._estimates[-1] / self._estimates[-2] if len(self._estimates) > 1 else 1.0
        return self._estimates[-1] * min(rate, 1.0)

    def _revisit(self) -> None:
        """While a few rows hold most of the gain, as those off their bounds do in an SVM, sweep just those again."""
        if repeats := int(CALL_COST / (step_work(self.backend) * self._rows.size)):  # choosing would cost more
            self._dual.sweep(np.tile(self._rows, repeats))
            self.passes += repeats
            return
        rows, gains = self._rows, self._dual.gains[self._rows]
        n_rows, average, budget = rows.size, gains.mean(), float(rows.size)
        while budget > 0:
            sample = np.sort(gains[:: rows.size // GAP_SAMPLE + 1])
            top_third = gains > sample[2 * sample.size // 3]
            if dot(gains, top_third.astype(np.float64)) > 0.9 * gains.sum() and rows.size >= min(n_rows, 1000):
                rows = rows.compress(top_third)
            elif rows is self._rows:
                return
            self._dual.sweep(rows)
            gains = self._dual.gains[rows]
            self.passes += rows.size / n_rows
            budget -= max(rows.size, n_rows / 20)
            if not gains.mean() > average / 3:  # a full sweep would now do as well
                return

    def _is_slow(self) -> bool:
        # With more columns than rows the dual may be well conditioned however weak the penalty, and momentum hurts.
        window = 4 if self.backend.n_features < self.backend.n_rows else 10
        return len(self._gains) >= 2 * window and self._gains[-1] > self._gains[-1 - window] / 5

    def _recentre(self) -> None:
        dual = self._dual
        if self._in_outer_loop:
            self._inner_epochs += 1
            if self._settled or self._inner_epochs >= _INNER_EPOCHS:
                point, self._inner_epochs = dual.x.copy(), 0
                advance = point - self._previous
                uphill = dot((dual.centre - point[:-1]) * dual.stiffness, advance[:-1]) > 0
                # At a kink, momentum would amplify the subproblems' errors until the run circled the optimum.
                coasts = self._settings.accelerate and is_smooth(self.backend.loss) and not uphill
                self._momentum_age = self._momentum_age + 1 if coasts else 0
                dual.place(point + self._momentum_age / (self._momentum_age + 3) * advance, dual.gradient())
                self._previous = point
        elif self._settings.accelerate and self._is_slow():
            gradient, self._previous, self._in_outer_loop = dual.gradient(), dual.x.copy(), True
            dual.couple(dual.natural_stiffness())
            dual.place(self._previous, gradient)
        else:
            dual.recentre_intercept()

    def certificate(self) -> Certificate:
        if self._opening is not None:
            return self._opening
        x = self._dual.x.copy()
        known = self._dual.is_linear and not self._in_outer_loop and not self.backend.fit_intercept
        gradient = -ridge(self.penalty) * x if known else None
        return self.context.certify(Iterate(x, None, self._dual.samples[:, DUAL].copy(), gradient))
