"""Online mirror descent, and online gradient descent as its Euclidean case."""

import math
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from fastopt.checker import LossChecker
from fastopt.checks import MAX_MAGNITUDE, check_choice, check_type, checked_count, checked_number
from fastopt.data.rows import CsrRows
from fastopt.data.targets import coded_targets
from fastopt.jit import Floats, frozen
from fastopt.losses import LOSSES, resolve_loss
from fastopt.losses.protocol import Loss, targets
from fastopt.mirror_maps import Entropy, Euclidean, MirrorMap
from fastopt.mirror_maps.protocol import finite_vector, is_interpreted, penalty_at
from fastopt.online import steps
from fastopt.online.learner import NO_POINTS, Learner, Trace, fixed_rate
from fastopt.online.rounds import Rounds, many_rounds, one_round
from fastopt.online.saving import described, rebuilt
from fastopt.online.steps import HIDDEN, HIDDEN_START, PLAYED, SLOPES, START, TALLY, VECTORS, Rule, X
from fastopt.penalties.protocol import Penalty, Regulariser, everywhere, is_quadratic
from fastopt.penalties.separable import Separable, uniform
from fastopt.theory.mirror import mirror_descent_step
from fastopt.vectors import dot

_LOSS_NAMES = ["portfolio", *(name for name in LOSSES if name != "multinomial")]
_NO_TARGET = frozen(np.zeros(1))


class OnlineMirrorDescent(Learner):
    """After each round, a mirror step along the gradient of that round's loss.

    Args:
        size: The length of the weights.
        mirror_map: By default, entropy on the simplex.
        eta: A fixed step. By default the step shrinks as the gradients add up, and needs no tuning.
        horizon: Use the best fixed step for so many rounds of gradients whose dual norm is at most `gradient_bound`.
        radius: R² bounds the divergence of the best point from the start. By default the map's, or 1 if it has none.
        start: The first point to play; by default the map's.
        loss: By default each row is a gradient. With a loss of `Problem`, it is a sample with a target y. With
            "portfolio" it holds price ratios, and the loss is −log(row·weights).
    """

    __module__ = "fastopt.online"  # the name that pickles keep

    def __init__(
        self,
        size: int,
        mirror_map: MirrorMap | None = None,
        eta: float | None = None,
        *,
        horizon: int | None = None,
        gradient_bound: float = 1.0,
        radius: float | None = None,
        start: ArrayLike | None = None,
        loss: str | Loss | None = None,
    ) -> None:
        size, mirror_map = checked_count(size, "size", 1), Entropy() if mirror_map is None else mirror_map
        check_type(mirror_map, "mirror_map", MirrorMap)
        self._allocate(size, mirror_map, loss)
        x = mirror_map.start(size) if start is None else mirror_map.checked_start(start, size)
        self._table[X] = self._table[START] = x
        self._table[HIDDEN] = self._table[HIDDEN_START] = mirror_map.hidden_at(x)
        if radius is None and not 0 < (radius := mirror_map.radius(x)) < math.inf:
            radius = 1.0
        radius, bound = (
            checked_number(radius, "radius", strict=True),
            checked_number(gradient_bound, "gradient_bound", strict=True),
        )
        pace = mirror_descent_step(radius, 1.0, 1, mirror_map.strong_convexity)
        if step := fixed_rate(eta, horizon, pace / bound):
            self._rule = Rule(step, 0.0, 0.0, 0.0, False)
        else:  # with a shrinking step, the plain update has no bound on its regret unless the divergence is bounded
            self._rule = Rule(0.0, 0.0, pace, 0.0, not isinstance(mirror_map, Euclidean))

    def _allocate(self, size: int, mirror_map: MirrorMap, loss: str | Loss | None) -> None:
        if isinstance(loss, str) or type(loss) is LOSSES["multinomial"]:
            check_choice(loss, "loss", _LOSS_NAMES)
        self.size, self.mirror_map, self._given_loss = size, mirror_map, loss
        self._has_targets = loss not in (None, "portfolio")
        self._loss = resolve_loss(loss) if self._has_targets else steps.LogWealth() if loss else steps.Linear()
        self._geometry, self._sparse_form, self._checker = mirror_map.bind(size), None, LossChecker(self._loss)
        if isinstance(mirror_map, Euclidean):
            self._sparse_form = _box_and_l2(self._geometry.penalty)
        self._table, self._tally = np.zeros((len(VECTORS) + 1, size)), np.zeros(len(TALLY))

    def update(self, row: Any, y: float | None = None, *, indices: ArrayLike | None = None) -> float:
        """Play one round, and return its loss. `row` is a vector, a sparse row, or the values at `indices`."""
        rounds, losses = one_round(row, indices, self.size, "row"), np.empty(1)
        self._advance(rounds, y if y is None else np.ravel(y), losses, NO_POINTS)
        return losses.item()

    def run(self, rows: Any, y: ArrayLike | None = None, *, keep_weights: bool = False) -> Trace:
        """Play a round for each row of a dense or sparse matrix."""
        rounds = many_rounds(rows, self.size, "rows")
        trace = Trace.empty(rounds.length, self.size, keep_weights)
        self._advance(rounds, y, trace.losses, NO_POINTS if trace.weights is None else trace.weights)
        return trace

    def _targets(self, y: ArrayLike | None, n_rounds: int) -> Floats:
        if self._has_targets != (y is not None):
            raise ValueError(f"loss={self._given_loss!r} {'needs' if self._has_targets else 'takes no'} targets y")
        if y is None:
            return _NO_TARGET if n_rounds == 1 else frozen(np.zeros(n_rounds))
        self._checker.meet(coded := coded_targets(y, targets(self._loss), np.empty(n_rounds))[0])
        return frozen(coded)

    def _advance(self, rounds: Rounds, y: ArrayLike | None, losses: Floats, points: Floats) -> None:
        """Play all the rounds or none."""
        rows, table, tally = rounds.rows, self._table, self._tally
        given = self._loss, self._rule, table, tally, rows, self._targets(y, rounds.length)
        if isinstance(self._loss, steps.LogWealth) and (least := rows.values.min(initial=0)) < 0:
            raise ValueError(f"a price ratio cannot be negative, but one is {least}; for returns, add 1 to each")
        form = None if points.size else self._sparse_form_for(rounds)
        few = form and not form[1] + self._rule.ridge and 8 * rows.values.size < self.size
        changed = np.s_[:START, rows.indices] if few else np.s_[:START]
        saved, saved_tally = table[changed].copy(), tally.copy()
        try:
            if form:
                for piece in rounds.pieces(20, 4):
                    cast(Any, steps.play_sparse)(*form, *given, *piece, losses)
            else:
                play: Any = steps.play
                for piece in rounds.pieces(10 * self.size + 100, 2):
                    (play.py_func if is_interpreted(self._geometry) else play)(
                        self._geometry, *given, *piece, losses, points
                    )
            if not steps.is_sound(np.ascontiguousarray(table[changed]), tally):
                raise ValueError(_overflow(losses))
        except BaseException:
            table[changed], tally[:] = saved, saved_tally
            raise

    def _sparse_form_for(self, rounds: Rounds) -> tuple[Regulariser, float] | None:
        form, rule = self._sparse_form, self._rule
        if form is None or not isinstance(rounds.rows, CsrRows) or rule.convexity != rule.ridge:
            return None
        has_squares = rounds.largest == 0 or 1e-100 < rounds.largest < 1e100
        return form if has_squares and (not rule.ridge or is_quadratic(form[0])) else None

    @property
    def weights(self) -> Floats:
        return self._table[X].copy()

    @property
    def average(self) -> Floats:
        played = self._table[PLAYED] + self._tally[steps.IDLE] * self._table[X]
        return played / self.rounds if self.rounds else self.weights

    @property
    def rounds(self) -> int:
        return int(self._tally[steps.ROUNDS])

    @property
    def eta(self) -> float:
        """The last step taken, or 0 if there has been none."""
        return float(self._tally[steps.ETA])

    @property
    def loss(self) -> float:
        return float(self._tally[steps.LOSS])

    @property
    def regret(self) -> float:
        """Exact for linear losses, and an upper bound for convex ones. It can be infinite on an unbounded set."""
        if not self.rounds:
            return 0.0
        slope, m = self._table[SLOPES] / self.rounds, self._rule.convexity
        if m:
            return self.regret_against(self.mirror_map.step(np.zeros(self.size), slope, 1 / m))
        return float(self._tally[steps.PAID]) - self.rounds * self.mirror_map.lowest(slope)

    def regret_against(self, point: ArrayLike) -> float:
        """The same against one feasible point, in place of the best."""
        u = finite_vector(point, "point", self.size)
        each_round = penalty_at(self._geometry, u) + self._rule.convexity * dot(u, u) / 2
        return float(self._tally[steps.PAID]) - dot(self._table[SLOPES], u) - self.rounds * each_round

    def _saved(self) -> dict[str, Any]:
        return {
            "map": described(self.mirror_map),
            "loss": described(self._given_loss),
            "rule": self._rule._asdict(),
            "vectors": dict(zip(VECTORS, self._table, strict=False)),
            "tally": dict(zip(TALLY, self._tally.tolist(), strict=True)),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self._allocate(state["vectors"]["x"].size, rebuilt(state["map"]), rebuilt(state["loss"]))
        self._rule = Rule(**state["rule"])
        self._table[: len(VECTORS)] = [state["vectors"][name] for name in VECTORS]
        self._tally[:] = [state["tally"][name] for name in TALLY]


class OnlineGradientDescent(OnlineMirrorDescent):
    """Online mirror descent with the map `Euclidean(penalty)`, whose other options it takes.

    With `strong_convexity` m, the step in round t is 1/(mt). Rows that are gradients must then come from m-strongly
    convex losses. With a `loss`, m‖weights‖²/2 is added to it to make it so.
    """

    __module__ = "fastopt.online"

    def __init__(
        self,
        size: int,
        eta: float | None = None,
        *,
        penalty: Penalty | None = None,
        strong_convexity: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(size, Euclidean(penalty), eta, **options)
        if strong_convexity is not None:
            if self._rule.eta:
                raise ValueError("strong_convexity sets the step, so it cannot be given with eta or horizon")
            m = checked_number(strong_convexity, "strong_convexity", 1 / MAX_MAGNITUDE)
            self._rule = Rule(0.0, m, 0.0, 0.0 if self._given_loss is None else m, False)


def _box_and_l2(penalty: Regulariser) -> tuple[Separable, float] | None:
    """The penalty as `play_sparse` takes it, if it is bounds alone or one L2 strength alone."""
    if not isinstance(penalty, Separable):
        return None
    l1, l2, _, _ = penalty.columns()
    if everywhere(l1 + l2 == 0):
        return penalty, 0.0
    return (uniform(), l2) if is_quadratic(penalty) and not np.ndim(l2) else None


def _overflow(losses: Floats) -> str:
    if np.isfinite(losses).all():
        return (
            "the weights or the totals are not finite; scale the rows down, shorten the step, or check the mirror map"
        )
    t = np.argmin(np.isfinite(losses))
    return (
        f"the loss on row {t} is {losses[t]}; scale the rows down, shorten the step, "
        "or check that the loss and the mirror map are defined there"
    )
