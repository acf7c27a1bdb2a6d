"""Choose a solver from cheap facts about the problem, and change it if progress is poor.

The second-order solvers, `newton` and `cd`, cope with anything. `sdca`, `pdhg` and `compact.py` go first where they are
usually faster. Away from the CPU every pass has a high fixed cost, and `newton` takes the fewest. docs/solvers.md has
the rules.
"""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np

from fastopt.backends.base import Backend
from fastopt.certificate import Iterate, l1_reach
from fastopt.jit import Floats
from fastopt.losses.protocol import Loss, has_constant_curvature, is_smooth
from fastopt.objectives import FiniteSum, Objective
from fastopt.penalties.protocol import (
    Regulariser,
    is_coupled_set,
    is_opaque,
    is_quadratic,
    is_strongly_convex,
    relaxed,
    ridge,
)
from fastopt.penalties.separable import Separable
from fastopt.solvers.base import CALL_COST, Context, InnerSolver, Run, Solver
from fastopt.solvers.cd import CD
from fastopt.solvers.compact import CompactRun, is_compact
from fastopt.solvers.descent import FISTA
from fastopt.solvers.newton import Newton
from fastopt.solvers.pdhg import PDHG
from fastopt.solvers.preconditioners import Cholesky
from fastopt.solvers.relaxation import RelaxationRun
from fastopt.solvers.relay import Plan, Relay
from fastopt.solvers.sdca import SDCA
from fastopt.solvers.sgd import SGD
from fastopt.solvers.subgradient import Subgradient
from fastopt.solvers.svrg import SVRG

# On shorter rows, a stochastic step's fixed cost outweighs its few epochs.
_LONG_ROW = 20
# Each model of `cd` costs a sweep for every class, and with so many that outweighs its few passes.
_MANY_CLASSES = 30
# The fewest epochs over which a run's rate is measured.
_WINDOW = 6
# Up to so many multiply-adds, a few Newton steps cost less than a few epochs.
_CHEAP_GRAM = 2e7
# About how many direct solves the second-order solvers take over a kink.
_DIRECT_SOLVES = 300
# The passes for which `pdhg` is left alone, since its gap may stand still for a while and then fall fast.
_GRACE = 3000
# The passes in which `cd` gets its first digit, unless it crawls; and what a crawl costs, in passes of `pdhg`.
_BRISK, _CRAWL = 50, 100_000
# The epochs that a solver gets to finish from where a compact run stopped.
_FINISHING_EPOCHS = 5
# The share of its first value below which an objective is mostly rounding error.
_ALL_BUT_EXACT = 1e-11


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
        is_local = context.backend.place == "cpu"
        if is_coupled_set(context.penalty):
            search = RelaxationRun(self, context, iterate)
            return Relay(_in_a_set(search, iterate)) if is_local and not is_smooth(context.backend.loss) else search
        if not is_local and isinstance(context.penalty, Separable):
            return Newton().start(context, iterate)
        if not is_local or is_opaque(context.penalty):
            # No other solver runs inside on such a penalty, so any kind of run will do.
            return cast(Run, (FISTA() if is_smooth(context.backend.loss) else Subgradient()).start(context, iterate))
        is_small = is_compact(context.cpu.matrix, context.backend.loss, context.penalty)
        z = context.backend.scores(iterate.x) if iterate.scores is None else iterate.scores
        iterate = Iterate(iterate.x, z, *iterate[2:])
        if is_small and (_is_tiny(context) or not _suits_dual_ascent(context, z)):
            return Relay(_compact_first(context, iterate, z))
        return Relay(_on_the_data(context, iterate, z))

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
    has_quick_primal = has_constant_curvature(backend.loss) or (smooth and not is_quadratic(context.penalty))
    if backend.n_features >= backend.n_rows and (backend.matrix.is_sparse or not has_quick_primal):
        return True  # the dual is the smaller problem
    if smooth and row_length < _LONG_ROW * backend.threads.lanes / 2:  # whole passes share out among threads
        return False
    # How strongly rows disturb each other, which is about the number of epochs that a digit of accuracy takes.
    mean_norm = backend.mean_row_norm()
    coupling = backend.typical_curvature(z) * mean_norm / (np.min(ridge(context.penalty)) * backend.n_rows)
    if not smooth and _may_suit_pdhg(context):
        return coupling <= 2.5 and row_length >= _LONG_ROW
    return coupling <= (2.5 if smooth else 10 if row_length > _LONG_ROW / 2 else 1.5)


def _second_order(backend: Backend, penalty: Regulariser) -> InnerSolver:
    has_many_classes = backend.width >= _MANY_CLASSES and backend.n_features <= backend.n_rows
    return Newton() if is_quadratic(penalty) or (has_many_classes and isinstance(penalty, Separable)) else CD()


def _may_suit_pdhg(context: Context) -> bool:
    """With a kink, the second-order solvers depend on direct solves, which are dear beside a sparse pass."""
    backend = context.cpu
    if is_smooth(backend.loss) or not backend.matrix.is_sparse or PDHG().objection(backend.loss, context.penalty):
        return False
    return _is_dear(context, backend.n_features)


def _is_dear(context: Context, n_free: int) -> bool:
    return _direct_passes(context, n_free) > 0.3


def _direct_passes(context: Context, n_free: int) -> float:
    """What a direct solve for so many coefficients costs."""
    return Cholesky.cost(n_free) / (context.backend.n_entries + 10 * CALL_COST)


def _n_free(run: Run) -> int:
    return int(np.count_nonzero(run.certificate().x))


def _in_a_set(run: RelaxationRun, iterate: Iterate) -> Plan:
    """Over a kink, the quicker solvers can stall in the search, or stop a few roundings short of an exact fit.

    The second-order solver's smoothed rounds overshoot to one, but only from some way off.
    """
    context, all_but_exact = run.context, _ALL_BUT_EXACT * run.certificate().objective
    while not run.stalled and run.certificate().objective >= all_but_exact:
        yield run
    start = run.certificate().at if run.certificate().objective >= all_but_exact else iterate
    run.stalled = True
    return RelaxationRun(_second_order(context.backend, relaxed(context.penalty, 1.0)), context, start)


def _compact_first(context: Context, iterate: Iterate, z: Floats) -> Plan:
    """From where rounding has stopped it, another solver finishes at once or seldom, so the last starts afresh."""
    run: Run = CompactRun(context, iterate)
    while not run.stalled:
        yield run
    reached = run.certificate().at._replace(gradient=None)
    run = _second_order(context.backend, context.penalty).start(context, reached)
    for _ in range(_FINISHING_EPOCHS):
        if not run.stalled:
            yield run
    run.stalled = True
    return (yield from _on_the_data(context, iterate, z))


def _on_the_data(context: Context, iterate: Iterate, z: Floats) -> Plan:
    if not _suits_dual_ascent(context, z):
        return _whole_passes(context, iterate)
    if not is_quadratic(context.penalty):
        iterate = (opening := context.certify(iterate)).at
        if l1_reach(context.penalty, opening.gradient[:-1]) > 0.01:  # few columns will matter
            return _whole_passes(context, iterate)
    return _dual_ascent_first(context, iterate)


def _whole_passes(context: Context, iterate: Iterate) -> Plan:
    """The second-order solver, but `pdhg` from when many coefficients are free and for as long as it gets on."""
    backend, penalty = context.cpu, context.penalty
    if is_quadratic(penalty) and _may_suit_pdhg(context):
        return (yield from _pdhg_first(context, iterate))
    if is_quadratic(penalty) or PDHG().objection(backend.loss, penalty):
        return _second_order(backend, penalty).start(context, iterate)
    if not is_smooth(backend.loss) and _is_too_much_for_cd(context, iterate.x):
        return (yield from _pdhg_first(context, iterate))
    run = CD().start(context, iterate)
    while not run.stalled:
        if _crawls(run) if is_smooth(backend.loss) else _is_too_much_for_cd(context, run.certificate().x):
            return (yield from _pdhg_first(context, run.certificate().at))
        yield run
    return run


def _is_too_much_for_cd(context: Context, x: Floats) -> bool:
    """Over a kink. On dense rows, a step of `pdhg` costs far less than a sweep."""
    if not context.cpu.matrix.is_sparse:
        return context.backend.n_features > _LONG_ROW
    return _is_dear(context, int(np.count_nonzero(x)))


def _crawls(run: Run) -> bool:
    """With about as many free coefficients as rows, the loss hardly curves along some mixtures of them."""
    backend = run.context.cpu
    if run.passes > _BRISK:
        return run.certificate().error > 0.1 and _n_free(run) > backend.n_rows / 2
    # One epoch of dense least squares can take that many passes, so an earlier sign is heeded.
    is_hasty = has_constant_curvature(backend.loss) and not backend.matrix.is_sparse
    return is_hasty and run.certificate().error >= 0.95 and _n_free(run) >= 1.5 * backend.n_rows


def _pdhg_first(context: Context, iterate: Iterate) -> Plan:
    """Until it has cost more than the second-order solver would, or its rate says that it will."""
    run, pace = PDHG().start(context, iterate), _Pace(context.tol)
    while not run.stalled:
        error = yield run
        reached = run.certificate()
        pace.note(run.passes, error, max(reached.partial_gap, reached.stationarity * reached.objective))
        n_free = _n_free(run)
        crowding = 0 if is_quadratic(context.penalty) else min(n_free / context.backend.n_rows, 1)
        if run.passes > _GRACE + _CRAWL * crowding**2:
            patience = _DIRECT_SOLVES * _direct_passes(context, n_free)
            if run.passes > patience or pace.is_slow(patience):
                break
    return _second_order(context.backend, context.penalty).start(context, run.certificate().at)


def _dual_ascent_first(context: Context, iterate: Iterate) -> Plan:
    """Until its rate says that it would take longer than starting another solver from there."""
    is_quick = is_smooth(context.backend.loss) or _is_tiny(context)
    patience = 100 if is_quick else 200 if _may_suit_pdhg(context) else 1000
    run, effort, pace = SDCA().start(context, iterate), 0.0, _Pace(context.tol)
    while effort < patience / 8 or not pace.is_slow(patience):
        passes = run.passes
        error = yield run
        effort += min(run.passes - passes, 2)  # an epoch has more passes only where they cost next to nothing
        pace.note(effort, error, run.rough_gap)
    reached, start = run.certificate(), context.certify(iterate)
    better = reached if reached.objective < start.objective else start
    return (yield from _whole_passes(context, Iterate(better.x, better.scores, reached.dual)))


class _Pace:
    """How fast a run gets on. Near an exact fit the error stays at 1 while the objective falls, so the gap tells."""

    def __init__(self, tol: float) -> None:
        self._tol, self._error, self._gap = max(tol, 1e-16), math.inf, math.inf
        self._trail: list[tuple[float, float]] = []

    def note(self, effort: float, error: float, gap: float) -> None:
        self._error, self._gap = min(self._error, error), min(self._gap, gap)
        self._trail.append((effort, self._gap))

    def is_slow(self, patience: float) -> bool:
        """Whether, at the rate of its latter half, the run needs more than so much further effort."""
        if len(self._trail) < 2 * _WINDOW:
            return False
        (earlier, was), (now, gap) = self._trail[len(self._trail) // 2], self._trail[-1]
        digits_left, digits_gained = np.log10([self._error / self._tol, np.divide(was, gap)])
        return not max(digits_left, 1) * (now - earlier) < patience * digits_gained
