"""Ridge, the lasso and the elastic net, for one target or many."""

import contextlib
import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike, NDArray

from fastopt.checks import MAX_MAGNITUDE, checked_flag, checked_number, per_item
from fastopt.gram.condensed import Condensed, groups_of_targets, is_cheap, is_tall, joined, repays, ridge_solution
from fastopt.gram.lasso import gram_path
from fastopt.jit import Floats
from fastopt.linear_model.base import Model, Regressor, Solved
from fastopt.linear_model.inputs import real_targets, row_weights, total
from fastopt.linear_model.parameters import check_only, mixed_penalty, our_solver, threads_of
from fastopt.many import Task, solve_each
from fastopt.options import Options
from fastopt.penalties import Penalty
from fastopt.problem import Problem
from fastopt.solvers.compact import is_compact
from fastopt.threads import Threads

# About how many passes a solve takes with an L1 penalty, and with only an L2 penalty, to which every column matters.
_L1_PASSES, _L2_PASSES = 15, 60
# On fewer entries, a solve's fixed costs are most of it, and a second solve cannot repay them.
_FEW_ENTRIES = 200_000


@dataclass(eq=False, repr=False, kw_only=True)
class LeastSquares(Regressor, Solved):
    copy_X: bool = True
    positive: bool = False

    @property
    def _lower(self) -> float:
        return 0.0 if self.positive else -math.inf

    @property
    def _may_choose(self) -> bool:
        """Whether the user has left open how and where the work is done."""
        return our_solver(self.solver) == "auto" and self.device == "cpu"

    def _problem(self, X: Any, y: Floats, weights: Floats | None, penalty: Penalty | None = None) -> Problem:
        checked_flag(self.copy_X, "copy_X")  # False allows X to be overwritten, which it never is
        check_only(getattr(self, "selection", "cyclic"), "selection", "cyclic", "working sets are swept in order")
        return Problem(X, y, penalty=penalty, fit_intercept=self.fit_intercept, sample_weight=weights)

    def _condenses(self, problem: Problem, n_solves: int, has_l1: bool = False) -> bool:
        precompute = getattr(self, "precompute", "auto")
        if isinstance(precompute, str) and precompute == "auto":
            matrix, n_passes = problem.matrix, _L1_PASSES * n_solves
            suits = is_tall(matrix) and repays(matrix, problem.n_features, n_passes)
            return (suits or (has_l1 and is_cheap(matrix))) and self._may_choose
        if np.ndim(precompute):
            raise ValueError("precompute cannot be a Gram matrix of your own; use True, False or 'auto'")
        return checked_flag(precompute, "precompute, if not 'auto',")

    def _solve_targets(self, first: Problem, Y: Floats, penalties: list[Penalty], **changes: Any) -> None:
        def problem_at(k: int) -> Problem:
            problem = first.with_targets(Y[:, k]) if k else first
            return problem if problem.penalty is penalties[k] else problem.with_penalty(penalties[k])

        is_warm = self._earlier_model(first.n_features, len(penalties)) is not None
        start = None if is_warm or first.place == "dask" else self._from_gram(first, Y, penalties, **changes)
        self._solve_all(first, our_solver(self.solver), len(penalties), problem_at, start, **changes)

    def _from_gram(self, whole: Problem, Y: Floats, penalties: list[Penalty], **changes: Any) -> Model | None:
        """Only a start: the answer is certified on the data, and improved there if rounding has spoilt it."""
        if not self._condenses(whole, len(penalties), all(penalty.l1 for penalty in penalties)):
            return None
        options, models = self._options(**changes), []
        for some in groups_of_targets(whole, len(penalties)):
            if (model := self._from_one_gram(whole, Y[:, some], penalties[some], options, len(penalties))) is None:
                return None
            models.append(model)
        return joined(models)

    def _from_one_gram(
        self, whole: Problem, Y: Floats, penalties: list[Penalty], options: Options, n_solves: int
    ) -> Model | None:
        solver, small = our_solver(self.solver), Condensed.of(whole, Y, Threads.of(options.n_threads))
        if solver == "auto" and all(penalty.l1 for penalty in penalties):
            limits = self._lower, options.tol / 100, options.max_epochs  # these sweeps cost next to nothing
            terms = np.array([[(penalty.l1, penalty.l2)] for penalty in penalties])
            paths = [gram_path(small.of_target(k), row, *limits) for k, row in enumerate(terms)]
            if len(coef := np.concatenate(paths)) == len(penalties):
                return coef.T, small.intercepts(coef)
        if whole.matrix.n_entries * n_solves < _FEW_ENTRIES:
            return None
        X, targets = small.rows()
        first = Problem(X, targets[:, 0], fit_intercept=False)

        def task_at(k: int) -> Task:
            return Task(first.with_targets(targets[:, k]).with_penalty(penalties[k]), solver)

        results, _ = solve_each(first, len(penalties), task_at, options)
        coef = np.array([result.coef for result in results])
        return coef.T, small.intercepts(coef)


@dataclass(eq=False, repr=False, kw_only=True)
class _ManyTargets(LeastSquares):
    warm_start: bool = False

    def _penalties(self, n_targets: int, total_weight: float) -> list[Penalty]:
        raise NotImplementedError

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        y, weights = real_targets(y, X.shape[0], may_be_many=True), row_weights(sample_weight, X.shape[0])
        Y = y if y.ndim == 2 else y[:, None]
        penalties = self._penalties(Y.shape[1], total(weights, X.shape[0]))
        self._solve_targets(self._problem(X, Y[:, 0], weights, penalties[0]), Y, penalties)
        if y.ndim == 2:
            self.intercept_ = np.atleast_1d(self.intercept_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


@dataclass(eq=False, repr=False)
class Ridge(_ManyTargets):
    """Minimise Σ sᵢ·residualᵢ² + alpha·‖w‖², with one `alpha` or one for each target.

    The parameters are scikit-learn's, but the fit ends once `gap_`, a bound on its error, is within tol·`objective_`.
    """

    alpha: ArrayLike = 1.0
    _: KW_ONLY
    tol: float = 1e-8

    def _penalties(self, n_targets: int, total_weight: float) -> list[Penalty]:
        alphas = np.full(n_targets, per_item(np.squeeze(self.alpha), "alpha", n_targets, "target")).tolist()
        return [mixed_penalty(checked_number(alpha, "alpha") / total_weight, 0, self.positive) for alpha in alphas]

    def _from_gram(self, whole: Problem, Y: Floats, penalties: list[Penalty], **changes: Any) -> Model | None:
        if len(penalties) == 1 and is_compact(whole.matrix, whole.loss, whole.regulariser):
            return None  # the whole solve costs less
        matrix, strengths = whole.matrix, np.array([penalty.l2 for penalty in penalties])
        is_open = not self.positive and strengths.all() and self._may_choose
        side = whole.n_features if matrix.is_sparse else min(matrix.shape)
        if is_open and repays(matrix, side, _L2_PASSES * strengths.size):
            with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
                model = ridge_solution(whole, Y, strengths, Threads.of(threads_of(self.n_jobs)))
                return model if all((np.abs(part) <= MAX_MAGNITUDE).all() for part in model) else None
        return super()._from_gram(whole, Y, penalties, **changes)

    def _shaped_counts(self, counts: NDArray[Any]) -> Any:
        return counts


@dataclass(eq=False, repr=False)
class _Sparse(_ManyTargets):
    alpha: float = 1.0
    _: KW_ONLY
    precompute: bool | str = "auto"
    selection: str = "cyclic"

    def _penalties(self, n_targets: int, total_weight: float) -> list[Penalty]:
        return [mixed_penalty(checked_number(self.alpha, "alpha"), self.l1_ratio, self.positive)] * n_targets

    def _shaped_counts(self, counts: NDArray[Any]) -> Any:
        return counts.tolist() if counts.size > 1 else int(counts[0])

    @property
    def dual_gap_(self) -> Any:
        """`gap_`, by scikit-learn's name."""
        return self.gap_

    @property
    def sparse_coef_(self) -> Any:
        """`coef_` as CSR."""
        return sp.csr_matrix(self.coef_)


@dataclass(eq=False, repr=False, kw_only=True)
class ElasticNet(_Sparse):
    """Minimise half the mean squared error, plus alpha·(l1_ratio·‖w‖₁ + (1 − l1_ratio)·‖w‖²/2).

    The parameters are scikit-learn's, but the fit ends once `gap_`, a bound on its error, is within tol·`objective_`.
    """

    l1_ratio: float = 0.5


@dataclass(eq=False, repr=False)
class Lasso(_Sparse):
    """Minimise half the mean squared error, plus alpha·‖w‖₁.

    The parameters are scikit-learn's, but the fit ends once `gap_`, a bound on its error, is within tol·`objective_`.
    """

    l1_ratio: ClassVar[float] = 1.0
