"""Choose a solver from cheap facts about the problem, and change it if progress is poor.

The second-order solvers, `newton` and `cd`, cope with anything. Dual ascent is tried first where it is usually faster.
On small data, `compact.py` runs before them. Away from the CPU every pass has a high fixed cost, and `newton` takes
the fewest. docs/solvers.md has the rules.
"""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np

from fastopt.certificate import Certificate, Iterate, l1_reach
from fastopt.jit import Floats
from fastopt.losses.protocol import Loss, has_constant_curvature, is_smooth
from fastopt.objectives import FiniteSum, Objective
from fastopt.penalties.protocol import Regulariser, is_coupled_set, is_opaque, is_quadratic, is_strongly_convex, ridge
from fastopt.penalties.separable import Separable
from fastopt.solvers.base import CALL_COST, Context, InnerSolver, Run, Solver
from fastopt.solvers.cd import CD
from fastopt.solvers.compact import CompactRun, is_compact
from fastopt.solvers.descent import FISTA
from fastopt.solvers.newton import Newton
from fastopt.solvers.relaxation import RelaxationRun
from fastopt.solvers.sdca import SDCA
from fastopt.solvers.sgd import SGD
from fastopt.solvers.subgradient import Subgradient
from fastopt.solvers.svrg import SVRG

# On shorter rows, a stochastic step's fixed cost outweighs its few epochs.
_LONG_ROW = 20
# The epochs over which dual ascent's rate is measured.
_WINDOW = 6
# Up to so many multiply-adds, a few Newton steps cost less than a few epochs.
_CHEAP_GRAM = 2e7


@dataclass(frozen=True)
class Auto(InnerSolver):
    name = "auto"
    places = ("cpu", "cuda", "dask")
    restarts = 5

    def objection(self, loss: Loss, penalty: Regulariser) -> str | None:
        return None

    def objection_elsewhere(self, loss: Loss, penalty: Regulariser) -> str | None:
        if is_smooth(loss) or isinstance(penalty, Separable) or is_coupled_set(penalty):
            return None
        return "data in this process for a loss with a kink under such a penalty"

    def start(self, context: Context, iterate: Iterate) -> Run:
        if is_coupled_set(context.penalty):
            return RelaxationRun(self, context, iterate)
        is_local = context.backend.place == "cpu"
        if not is_local and isinstance(context.penalty, Separable):
            return Newton().start(context, iterate)
        if not is_local or is_opaque(context.penalty):
            # No other solver runs inside on such a penalty, so any kind of run will do.
            return cast(Run, (FISTA() if is_smooth(context.backend.loss) else Subgradient()).start(context, iterate))
        second_order = Newton() if is_quadratic(context.penalty) else CD()
        is_small = is_compact(context.cpu.matrix, context.backend.loss, context.penalty)
        z = context.backend.scores(iterate.x) if iterate.scores is None else iterate.scores
        iterate = Iterate(iterate.x, z, *iterate[2:])
        if (is_small and _is_tiny(context)) or not _suits_dual_ascent(context, z):
            if is_small:
                return _BackedRun(CompactRun(context, iterate), second_order)
            return second_order.start(context, iterate)
        if not is_quadratic(context.penalty):
            iterate = (opening := context.certify(iterate)).at
            if l1_reach(context.penalty, opening.gradient[:-1]) > 0.01:  # few columns will matter
                return second_order.start(context, iterate)
        return _WatchedRun(context, iterate, second_order)

    def objection_to(self, target: Objective) -> str | None:
        return None

    def for_function(self, target: Objective) -> Solver:
        if isinstance(target, FiniteSum) and target.smooth:
            return SVRG()
        return FISTA() if target.smooth else Subgradient() if type(target) is Objective else SGD()


def _is_tiny(context: Context) -> bool:
    """Whether the interpreter takes more time than the passes."""
    return context.backend.n_entries < 2 * CALL_COST


def _has_cheap_gram(context: Context) -> bool:
    return context.backend.n_rows * context.backend.n_features**2 < _CHEAP_GRAM


def _suits_dual_ascent(context: Context, z: Floats) -> bool:
    backend = context.cpu
    n_entries, smooth = backend.n_entries, is_smooth(backend.loss)
    if (smooth and (_is_tiny(context) or _has_cheap_gram(context))) or not is_strongly_convex(context.penalty):
        return False
    if SDCA().objection(backend.loss, context.penalty):
        return False
    row_length = n_entries / backend.n_rows
    if smooth and row_length < _LONG_ROW:
        return False
    dense_quadratic = has_constant_curvature(backend.loss) and not backend.matrix.is_sparse
    if backend.n_features >= backend.n_rows and not dense_quadratic:  # the dual is the smaller problem
        return True
    if smooth and row_length < _LONG_ROW * backend.threads.lanes / 2:  # whole passes share out among threads
        return False
    # How strongly rows disturb each other, which is about the number of epochs that a digit of accuracy takes.
    mean_norm = backend.mean_row_norm()
    coupling = backend.typical_curvature(z) * mean_norm / (np.min(ridge(context.penalty)) * backend.n_rows)
    return coupling <= (2.5 if smooth else 10 if row_length > _LONG_ROW / 2 else 1.5)


class _BackedRun(Run):
    """A run, and if that stalls, another solver from where it got to."""

    def __init__(self, first: Run, fallback: InnerSolver) -> None:
        super().__init__(first.name, first.context)
        self._run = self._first = first
        self._fallback, self.passes = fallback, first.passes

    def step(self) -> float:
        return self.leap(1, 0.0)[1]

    def leap(self, most: int, goal: float) -> tuple[int, float]:
        if self._run is self._first and self._first.stalled:
            self._run = self._fallback.start(self.context, self._first.certificate().at._replace(gradient=None))
            self._run.passes += self._first.passes
        n_epochs, estimate = (run := self._run).leap(most, goal)
        self.name, self.passes, self.stalled = run.name, run.passes, run.stalled and run is not self._first
        return n_epochs, estimate

    def certificate(self) -> Certificate:
        return self._run.certificate()


class _WatchedRun(Run):
    """Dual ascent, until its rate says that it would take longer than starting a second-order solver from there."""

    def __init__(self, context: Context, iterate: Iterate, fallback: InnerSolver) -> None:
        self._ascent = SDCA().start(context, iterate)
        self._run: Run = self._ascent
        super().__init__(self._run.name, context)
        self._start, self._fallback = iterate, fallback
        self._trail: list[tuple[float, float]] | None = []
        self._passes_before = self._effort = 0.0
        self._least_error = math.inf

    def step(self) -> float:
        if self._trail is not None and self._is_slow(self._trail):
            reached, start = self._run.certificate(), self.context.certify(self._start)
            better = reached if reached.objective < start.objective else start
            self._passes_before, self._trail = self._run.passes, None
            self._run = self._fallback.start(self.context, Iterate(better.x, better.scores, reached.dual))
        estimate = self._run.step()
        passes = self._passes_before + self._run.passes
        self._effort += min(passes - self.passes, 2)  # an epoch has more passes only where they cost next to nothing
        self.name, self.stalled, self.passes = self._run.name, self._run.stalled, passes
        if self._trail is not None:
            # Near an exact fit the relative gap stays at 1 while the objective falls, so the rate is the gap's own.
            least_gap = min(self._ascent.rough_gap, self._trail[-1][1] if self._trail else math.inf)
            self._trail.append((self._effort, least_gap))
            self._least_error = min(estimate, self._least_error)
        return estimate

    def _is_slow(self, trail: list[tuple[float, float]]) -> bool:
        """Judged on the latter half of the run, against what the fallback typically takes."""
        patience = 100 if is_smooth(self.backend.loss) or _is_tiny(self.context) else 1000
        if len(trail) < 2 * _WINDOW or self._effort < patience / 8:
            return False
        (earlier, was), (now, gap) = trail[len(trail) // 2], trail[-1]
        digits_left, digits_gained = np.log10([self._least_error / max(self.context.tol, 1e-16), np.divide(was, gap)])
        return not max(digits_left, 1) * (now - earlier) < patience * digits_gained

    def certificate(self) -> Certificate:
        return self._run.certificate()
