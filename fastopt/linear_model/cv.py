"""Estimators that choose their penalty by cross-validation, on warm-started paths with the folds in parallel."""

import numbers
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike, NDArray
from sklearn import metrics
from sklearn.model_selection import check_cv

from fastopt.checks import checked_count, checked_flag, checked_number, per_item
from fastopt.gram.condensed import Condensed
from fastopt.gram.lasso import gram_path
from fastopt.jit import Floats, Integers
from fastopt.linear_model.base import Solved, likeliest, start_at
from fastopt.linear_model.classifiers import LogisticModel, LogisticRegression, l1_ratio_under, log_probabilities
from fastopt.linear_model.inputs import Labels, features, real_targets, row_weights, total
from fastopt.linear_model.least_squares import LeastSquares
from fastopt.linear_model.parameters import inverse_of, mixed_penalty, our_solver
from fastopt.linear_model.scores import scores_of
from fastopt.many import Task, backend_beside, in_parallel, reweighted, share_of, solve_each
from fastopt.options import Options
from fastopt.paths import MAX_POINTS, Path, Walk, walk_down
from fastopt.penalties import ElasticNet, Penalty
from fastopt.problem import Problem
from fastopt.strengths import held_back, largest_strength
from fastopt.threads import Threads

# path_of(problem, penalty, strengths), where a strength multiplies the penalty.
PathOf = Callable[[Problem, Penalty, Floats], Path]

_SCORED_AT_ONCE = 4096  # rows
_MOST_DEEPENINGS = 3
# The intercept of a class that a fold never saw: its probability is at rounding level.
_UNSEEN = -36.0
# Scores of probabilities whose metric must be told of a class that the held-out rows lack.
_TOLD_THE_LABELS = {"neg_brier_score": "brier_score_loss", "top_k_accuracy": "top_k_accuracy_score"} | {
    name: name for name in ("d2_brier_score", "d2_log_loss_score")
}


class _Fold(NamedTuple):
    weights: Floats  # of every row in training; zero for those held out
    test: Integers


@dataclass(eq=False, repr=False, kw_only=True)
class _CrossValidated(Solved):
    cv: Any = None
    tol: float = 1e-4

    def fit(
        self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None, *, groups: ArrayLike | None = None
    ) -> Self:
        """Choose the penalty and fit the model. `groups` goes to the splitter `cv`."""
        with self._all_or_nothing():
            self._choose(features(self, X, reset=True), y, sample_weight, groups)
        return self

    def _choose(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        raise NotImplementedError

    @property
    def _final_tol(self) -> float:
        """The folds only rank the penalties, but the final fit is as accurate as a plain estimator's."""
        return min(self.tol, Solved.tol)

    def _folds(self, whole: Problem, y: NDArray[Any], weights: Floats | None, groups: Any) -> list[_Fold]:
        splitter, rows, folds = check_cv(self.cv, y, classifier=whole.classes is not None), np.arange(len(y)), []
        for train, test in splitter.split(whole.matrix.source, y, groups):
            counts = np.bincount(rows[train], minlength=len(y)).astype(np.float64)  # a bootstrap repeats rows
            folds.append(_Fold(counts if weights is None else counts * weights, rows[test]))
            if not folds[-1].weights.any() or not whole.samples.weights[test].any():
                raise ValueError("each fold of cv must have rows of positive weight both to train on and to hold out")
        if not folds:
            raise ValueError("cv gave no folds; a generator can be used only once")
        return folds

    def _over_folds(self, whole: Problem, folds: list[_Fold], job: Callable[[_Fold, PathOf], Any]) -> list[Any]:
        settings = self._options()
        shared = whole.backend(share_of(settings, len(folds)))
        complaints: list[str | None] = []

        def run(k: int, options: Options, cancelled: threading.Event) -> Any:
            def path_of(problem: Problem, penalty: Penalty, strengths: Floats) -> Path:
                solver = our_solver(self.solver, getattr(self, "dual", "auto"), penalty.l1 > 0)
                walk, backend = Walk(solver, options, None, cancelled), backend_beside(shared, problem)
                grid = strengths * (penalty.l1 or penalty.l2)
                path, short = walk_down(walk, problem.with_penalty(penalty), backend, grid)
                complaints.extend(short)
                return path

            return job(folds[k], path_of)

        outputs = in_parallel(run, len(folds), settings, "folds")
        self._warn_of(complaints)
        return outputs


def _fold_scorer(scoring: Any, n_classes: int) -> Any:
    if not (isinstance(scoring, str) and scoring in _TOLD_THE_LABELS):
        return metrics.get_scorer(scoring)
    metric, is_gain = getattr(metrics, _TOLD_THE_LABELS[scoring]), not scoring.startswith("neg_")
    return metrics.make_scorer(
        metric, response_method="predict_proba", greater_is_better=is_gain, labels=np.arange(n_classes)
    )


def _listed(values: Any, name: str) -> Floats:
    listed = np.atleast_1d(per_item(values, name, item="candidate"))
    checked_count(listed.size, f"the length of {name}", 1, MAX_POINTS)
    return listed


@np.errstate(divide="ignore")
def _reciprocal(values: Any) -> Any:
    return np.divide(1.0, values)


@dataclass(eq=False, repr=False, kw_only=True)
class _LeastSquaresCV(_CrossValidated, LeastSquares):
    alphas: ArrayLike = 100
    eps: float = 1e-3
    precompute: bool | str = "auto"
    selection: str = "cyclic"

    def _choose(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        weights = row_weights(sample_weight, X.shape[0])
        whole = self._problem(X, real_targets(y, X.shape[0]), weights)
        ratios, Y = _listed(self.l1_ratio, "l1_ratio"), whole.samples.y[:, None]
        for ratio in ratios:
            mixed_penalty(1.0, ratio)  # refuses a bad one before a grid is made of it
        grids, folds = self._grids(whole, ratios), self._folds(whole, Y[:, 0], weights, groups)
        self._search(whole, ratios, grids, folds)
        is_default = isinstance(self.alphas, numbers.Integral) and self.eps == _LeastSquaresCV.eps
        # A column in larger units may set the top so high that the grid ends before the others are fitted.
        for _ in range(_MOST_DEEPENINGS * (is_default and grids.shape[1] > 1)):
            pull, ends = self._pull_of_small_columns(whole), grids[:, -1]
            if not pull or (pull >= ends[0] * ratios[0] and self.alpha_ not in ends):
                break
            grids = np.geomspace(grids[:, 0], np.minimum(pull / ratios, ends) * self.eps, grids.shape[1], axis=1)
            self._search(whole, ratios, grids, folds)

    def _pull_of_small_columns(self, whole: Problem) -> float:
        """The largest gradient of a column that the fit holds back, among those under a tenth of the largest's size."""
        backend = whole.backend(Threads.of(self._options(seed=0).n_threads))
        if not (is_small := backend.spreads() < backend.spreads().max() / 10).any():
            return 0.0
        slopes = backend.derivatives(backend.scores(whole.point_at(self.coef_, self.intercept_, "the fit")))
        lasso = whole.with_penalty(mixed_penalty(1.0, 1, self.positive))
        return float(held_back(lasso, self.coef_, backend.threads, slopes * whole.samples.weights)[is_small].max())

    def _search(self, whole: Problem, ratios: Floats, grids: Floats, folds: list[_Fold]) -> None:
        Y, condenses = whole.samples.y[:, None], self._condenses(whole, grids.size)
        shapes = [mixed_penalty(1.0, ratio, self.positive) for ratio in ratios]

        def errors_in(fold: _Fold, path_of: PathOf) -> list[Floats]:
            problem = reweighted(whole, fold.weights)
            small = Condensed.of(problem, Y, share_of(self._options(seed=0), len(folds))) if condenses else None
            paths = (self._path(problem, small, *pair, path_of) for pair in zip(shapes, grids, strict=True))
            return [_squared_errors(whole, fold.test, *path) for path in paths]

        errors = np.stack(self._over_folds(whole, folds, errors_in), axis=-1)
        best = np.unravel_index(errors.mean(axis=-1).argmin(), grids.shape)
        self.alpha_, self.mse_path_ = float(grids[best]), errors.squeeze()
        self.alphas_ = grids if len(grids) > 1 and isinstance(self.alphas, numbers.Integral) else grids[0]
        if isinstance(self, ElasticNetCV):
            self.l1_ratio_ = float(ratios[best[0]])
        penalty = mixed_penalty(self.alpha_, ratios[best[0]], self.positive)
        self._solve_targets(whole, Y, [penalty], tol=self._final_tol)
        self.dual_gap_ = self.gap_

    def _path(
        self, problem: Problem, small: Condensed | None, shape: ElasticNet, grid: Floats, path_of: PathOf
    ) -> tuple[Any, Floats]:
        """The coefficients, as CSR with a row for each point, and the intercepts."""
        if small is None:
            path = path_of(problem, shape, grid)
            return path.sparse_coef, path.intercept
        terms = np.outer(grid if our_solver(self.solver) == "auto" else grid[:0], [shape.l1, shape.l2])
        options = self._options(seed=0)
        coef = gram_path(small, terms, self._lower, options.tol, options.max_epochs)
        if len(coef) < grid.size:
            X, Y = small.rows()
            coef = np.vstack([coef, path_of(Problem(X, Y[:, 0], fit_intercept=False), shape, grid[len(coef) :]).coef])
        return sp.csr_array(coef), small.intercepts(coef)

    def _grids(self, whole: Problem, ratios: Floats) -> Floats:
        """Falling alphas for each ratio."""
        eps = checked_number(self.eps, "eps", 0, 1, strict=True)
        if not isinstance(self.alphas, numbers.Integral):
            alphas = [checked_number(alpha, "each of alphas") for alpha in _listed(self.alphas, "alphas")]
            return np.tile(sorted(alphas, reverse=True), (ratios.size, 1))
        if not ratios.all():
            raise ValueError("at l1_ratio=0 no alpha zeroes the coefficients, so there is no grid; list the alphas")
        options, lasso = self._options(), whole.with_penalty(mixed_penalty(1.0, 1, self.positive))
        top, _ = largest_strength(lasso, lasso.backend(Threads.of(options.n_threads)), options)
        return np.outer(top / ratios, np.geomspace(1, eps, checked_count(self.alphas, "alphas", 1, MAX_POINTS)))


def _squared_errors(whole: Problem, test: Integers, path: Any, intercepts: Floats) -> Floats:
    """The mean at each point of the path, by one product over the columns that it uses."""
    X, (y, weights) = whole.matrix.by_rows.source, whole.samples
    used = np.unique(path.indices)
    coef, sums = path[:, used].T.toarray(order="C"), np.zeros(intercepts.size)
    for rows in np.array_split(test, -(-test.size // _SCORED_AT_ONCE)):
        residuals = (X[rows] if used.size == X.shape[1] else X[rows][:, used]) @ coef
        residuals += intercepts
        residuals -= y[rows, None]
        sums += weights[rows] @ np.square(residuals, out=residuals)
    return sums / weights[test].sum()


@dataclass(eq=False, repr=False, kw_only=True)
class ElasticNetCV(_LeastSquaresCV):
    """`ElasticNet` at the `alpha_` and `l1_ratio_` of least held-out squared error, with scikit-learn's parameters."""

    l1_ratio: ArrayLike = 0.5


@dataclass(eq=False, repr=False, kw_only=True)
class LassoCV(_LeastSquaresCV):
    """`Lasso` at the `alpha_` of least held-out squared error, with scikit-learn's parameters."""

    l1_ratio: ClassVar[float] = 1.0


@dataclass(eq=False, repr=False, kw_only=True)
class LogisticRegressionCV(_CrossValidated, LogisticModel):
    """`LogisticRegression` at the `C_` and `l1_ratio_` of best held-out score, with scikit-learn's parameters."""

    Cs: ArrayLike = 10
    alphas: ArrayLike | None = None
    tol: float = 1e-6  # at 1e-4 the null model passes at a small C, and ranks no rows
    l1_ratios: Any = None
    penalty: str = "deprecated"
    scoring: Any = None
    refit: bool = True
    use_legacy_attributes: bool = True

    def _choose(self, X: Any, y: Any, sample_weight: Any, groups: Any) -> None:
        labels = Labels.of(y, X.shape[0], sample_weight, self.class_weight)
        whole, ratios, self.classes_ = self._problem(X, labels), self._ratios(), labels.classes
        self.Cs_, inverses = self._grid()
        self.alphas_ = inverses
        refit, scorer = checked_flag(self.refit, "refit"), _fold_scorer(self.scoring, labels.classes.size)
        is_legacy = checked_flag(self.use_legacy_attributes, "use_legacy_attributes")

        def paths_in(fold: _Fold, path_of: PathOf) -> tuple[Floats, Floats, Floats]:
            problem, seen = self._on_fold(whole, labels, fold)
            tables = np.zeros((ratios.size, inverses.size, seen.size, whole.n_features + 1))
            epochs = np.zeros(tables.shape[:2], int)
            for ratio, table, counts in zip(ratios, tables, epochs, strict=True):
                path = path_of(problem, mixed_penalty(1.0, ratio), inverses / fold.weights.sum())
                table[:, seen, :-1] = path.coef.reshape(len(path), whole.n_features, -1).swapaxes(1, 2)
                table[:, seen, -1], counts[:] = path.intercept.reshape(len(path), -1), path.epochs.clip(min=1)
                table[:, ~seen, -1] = table[:, seen, -1].min() + _UNSEEN
            tables[..., -1] -= tables[..., -1].mean(axis=-1, keepdims=True) * (seen.size > 1)
            held_out = whole.matrix.by_rows.source[fold.test]
            scores = [[self._held_out(t, held_out, labels, fold.test, scorer) for t in row] for row in tables]
            return tables, np.array(scores), epochs

        folds = self._folds(whole, labels.codes, labels.weights(), groups)
        tables, scores, epochs = map(np.array, zip(*self._over_folds(whole, folds, paths_in), strict=True))
        # Each fold's choice, or that of them all. Of equals, the first C.
        ranked = (np.broadcast_to(scores.sum(axis=0), scores.shape) if refit else scores).swapaxes(1, 2)
        if np.isnan(ranked).all(axis=(1, 2)).any():
            raise ValueError(f"scoring={self.scoring!r} gave NaN for every C")
        at_C, at_ratio = np.divmod(np.nanargmax(ranked.reshape(len(folds), -1), axis=1), ratios.size)
        n_choices = 1 if refit else len(folds)
        chosen, ratio = at_C[:n_choices], float(ratios[at_ratio[:n_choices]].mean())
        if self.alphas is None:  # the mean is of whichever was given
            self.alpha_ = inverse_of(C := float(self.Cs_[chosen].mean()))
        else:
            self.alpha_ = float(inverses[chosen].mean())
            C = float(_reciprocal(self.alpha_))
        mean = tables[np.arange(len(folds)), at_ratio, at_C].mean(axis=0)
        final = whole.with_penalty(mixed_penalty(self.alpha_ / total(labels.weights(), whole.n_rows), ratio))
        solver, start = our_solver(self.solver, self.dual, ratio > 0), (mean[:, :-1].T, mean[:, -1])
        if refit:
            self._solve_all(final, solver, start=start, tol=self._final_tol)
        else:
            self._certify(final, start)
        self._describe(C, ratio, tables[..., : whole.n_features + self.fit_intercept], scores, epochs, is_legacy)

    def _grid(self) -> tuple[Floats, Floats]:
        """The values of C, and of its inverse alpha."""
        name, given = ("Cs", self.Cs) if self.alphas is None else ("alphas", self.alphas)
        if name == "alphas" and not np.array_equal(self.Cs, LogisticRegressionCV.Cs):
            raise ValueError("Cs and alphas both set the penalty's strengths; give only one")
        if isinstance(given, numbers.Integral):
            Cs = np.logspace(-4, 4, checked_count(given, name, 1, MAX_POINTS))
        elif name == "Cs":
            Cs = _listed(given, name).copy()
        else:
            alphas = np.array([checked_number(alpha, "each of alphas") for alpha in _listed(given, name)])
            return _reciprocal(alphas), alphas
        return Cs, np.array([inverse_of(C, "each of Cs") for C in Cs])

    def _ratios(self) -> Floats:
        if self.penalty is None:
            raise ValueError("penalty=None leaves nothing to choose; use LogisticRegression")
        given = [None] if self.l1_ratios is None else _listed(self.l1_ratios, "l1_ratios")
        self.l1_ratios_ = np.array(given)
        return np.array([l1_ratio_under(self.penalty, ratio, "l1_ratios") for ratio in given])

    def _on_fold(self, whole: Problem, labels: Labels, fold: _Fold) -> tuple[Problem, NDArray[np.bool_]]:
        """Its problem, and which of the scores that has: an unseen class's intercept would have no optimum."""
        seen = np.bincount(labels.codes, fold.weights, labels.classes.size) > 0
        if seen.sum() < 2:
            raise ValueError(f"a fold of cv has only the class {labels.classes[seen][0]} to train on")
        if seen.all() or not self.fit_intercept:
            return reweighted(whole, fold.weights), np.ones(labels.n_targets, bool)
        codes = (np.cumsum(seen) - 1).clip(min=0)[labels.codes]
        return Problem(whole.matrix.source, codes, "multinomial", sample_weight=fold.weights), seen

    def _held_out(self, table: Floats, X: Any, labels: Labels, rows: Integers, scorer: Any) -> float:
        codes, weights = labels.codes[rows], None if labels.sample_weight is None else labels.sample_weight[rows]
        if self.scoring in (None, "accuracy", "neg_log_loss"):
            scores = scores_of(X, table[:, :-1].T, table[:, -1])
            if self.scoring == "neg_log_loss":
                return np.average(log_probabilities(scores)[np.arange(rows.size), codes], weights=weights)
            return np.average(likeliest(scores) == codes, weights=weights)
        model = LogisticRegression()
        # A named score, such as F1, takes the label 1 for the positive one, and that is the second class.
        classes = np.arange(labels.classes.size) if isinstance(self.scoring, str) else labels.classes
        model.classes_, model.coef_, model.intercept_ = classes, table[:, :-1], table[:, -1]
        return scorer(model, X, classes[codes], **{} if weights is None else {"sample_weight": weights})

    def _certify(self, problem: Problem, model: Any) -> None:
        """Keep the folds' mean as it is, with its true gap."""
        task = Task(problem, "auto", start_at(problem, model, 0))
        self._keep(solve_each(problem, 1, lambda _: task, self._options(max_epochs=0))[0])

    def _describe(self, C: float, ratio: float, tables: Floats, scores: Floats, epochs: Any, is_legacy: bool) -> None:
        """The arrays come with the axes (fold, ratio, C, ...)."""
        self.C_: Any = C
        self.l1_ratio_: Any = ratio
        self.coefs_paths_: Any = tables
        self.scores_: Any = scores
        self.n_iter_ = epochs
        if is_legacy:
            keys = self.classes_[-tables.shape[3] :].tolist()
            tables, scores, epochs = (
                array[:, 0] if self.l1_ratios is None else array.swapaxes(1, 2) for array in (tables, scores, epochs)
            )
            self.C_, self.l1_ratio_, self.n_iter_ = np.full(len(keys), C), np.full(len(keys), ratio), epochs[None]
            self.coefs_paths_ = {key: tables[..., k, :] for k, key in enumerate(keys)}
            self.scores_ = dict.fromkeys(keys, scores)

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The score that `scoring` names; by default the accuracy."""
        weights = {} if sample_weight is None else {"sample_weight": sample_weight}
        return metrics.get_scorer("accuracy" if self.scoring is None else self.scoring)(self, X, y, **weights)
