"""What all the estimators share: options, solving, fitted attributes and prediction."""

import contextlib
import inspect
import itertools
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
import sklearn.exceptions
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

import fastopt.result
from fastopt.certificate import Iterate, penalty_of
from fastopt.checks import checked_count, checked_flag, is_dask
from fastopt.data.predictions import by_block
from fastopt.jit import Floats
from fastopt.linear_model.block_scores import accuracy, explained, squared_error
from fastopt.linear_model.inputs import features, on_blocks
from fastopt.linear_model.parameters import our_solver, seed_of, threads_of
from fastopt.linear_model.scores import scores_of
from fastopt.many import Task, solve_each
from fastopt.options import Options
from fastopt.problem import Problem
from fastopt.result import Result
from fastopt.solvers.base import Solver
from fastopt.threads import Threads

Model = tuple[Floats, Floats]  # coefficients with a column for each score, and their intercepts


class ConvergenceWarning(fastopt.result.ConvergenceWarning, sklearn.exceptions.ConvergenceWarning):
    """A fit stopped short of its tolerance. A filter for either library's warning catches it."""


@dataclass(eq=False, repr=False, kw_only=True)
class LinearModel(BaseEstimator):
    """The fields of an estimator are its parameters. Its fitted attributes are plain arrays, numbers and strings."""

    fit_intercept: bool = True
    tol: float = 1e-6
    max_iter: int | None = None
    random_state: Any = None
    verbose: int = 0
    n_jobs: int | None = None

    def fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model. If that fails or is interrupted, the estimator stays as it was."""
        with self._all_or_nothing():
            if is_dask(X):
                self._fit(*on_blocks(self, X, y, sample_weight))
            else:
                self._fit(features(self, X, reset=True), y, sample_weight)
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        raise NotImplementedError

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        before = vars(self).copy()
        try:
            yield
        except BaseException as fault:
            self.__dict__ = before
            _advise_on_nan(fault)
            raise

    def _options(self, **changes: Any) -> Options:
        max_iter = None if self.max_iter is None else checked_count(self.max_iter, "max_iter")
        progress = checked_count(self.verbose, "verbose") > 0
        seed = 0 if self.random_state is None else seed_of(self.random_state)
        given: dict[str, Any] = {"tol": self.tol, "seed": seed, "max_epochs": max_iter} | changes
        return Options(**given, n_threads=threads_of(self.n_jobs), progress=progress)

    def _solve(self, first: Problem, n_tasks: int, task_at: Callable[[int], Task], **changes: Any) -> None:
        """Solve a problem for each target, and set the fitted attributes."""
        results, complaints = solve_each(first, n_tasks, task_at, self._options(**changes))
        self._keep(results)
        self._warn_of(complaints)

    def _keep(self, results: Sequence[Result]) -> None:
        def each(values: list[Any]) -> Any:
            return np.array(values) if len(values) > 1 else values[0]

        coef = np.concatenate([result.coef.reshape(result.n_features, -1) for result in results], axis=1)
        self._set_model((coef, np.array([result.intercept for result in results]).ravel()))
        self.objective_ = each([float(result.objective) for result in results])
        self.gap_ = each([float(result.gap) for result in results])
        self.converged_ = all(result.converged for result in results)
        self.solver_ = ", ".join(sorted({result.solver for result in results}))
        self.n_iter_ = self._shaped_counts(np.array([max(1, int(result.history.epochs[-1])) for result in results]))

    def _set_model(self, model: Model) -> None:
        self.coef_, self.intercept_ = self._shaped(*model)

    def _shaped(self, coef: Floats, intercept: Floats) -> tuple[Any, Any]:
        """`coef_` and `intercept_`. The transpose is a view, so that predicting needs no copy."""
        return coef.T, intercept

    def _shaped_counts(self, counts: NDArray[Any]) -> Any:
        return int(counts.max())

    def _warn_of(self, complaints: Sequence[str | None]) -> None:
        if short := [complaint for complaint in complaints if complaint]:
            cause = short[0].replace("max_epochs", "max_iter").replace("standardize=True", "scaling the columns")
            count = f" in {len(short)} of {len(complaints)} solves" * (len(complaints) > 1)
            warnings.warn(f"{type(self).__name__} did not converge{count}: {cause}", ConvergenceWarning, _users_level())

    def _model(self) -> Model:
        coef = coef.toarray() if sp.issparse(coef := self.coef_) else np.asarray(coef)
        return coef.reshape(-1, 1) if coef.ndim < 2 else coef.T, np.array(self.intercept_, ndmin=1)

    def _earlier_model(self, n_features: int, n_scores: int) -> Model | None:
        """The last fit, if it is wanted as a start and has the right shape."""
        if not checked_flag(getattr(self, "warm_start", False), "warm_start") or not hasattr(self, "coef_"):
            return None
        coef, intercept = self._model()
        return (coef, np.broadcast_to(intercept, n_scores)) if coef.shape == (n_features, n_scores) else None

    def _scores(self, X: Any) -> Floats:
        """A vector if there is one score a row."""
        if not self.__sklearn_is_fitted__():
            raise sklearn.exceptions.NotFittedError(f"This {type(self).__name__} is not fitted yet; call fit first")
        try:
            return scores_of(features(self, X, reset=False), *self._model())
        except ValueError as fault:
            _advise_on_nan(fault)
            raise


def _users_level() -> int:
    """The caller's `stacklevel` for the first frame outside this package."""
    packages = (frame.f_globals.get("__package__") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return sum(1 for _ in itertools.takewhile(lambda package: package == __package__, packages))


def _advise_on_nan(fault: BaseException) -> None:
    if isinstance(fault, ValueError) and str(fault).endswith("] is nan"):
        raise ValueError(f"{fault}; drop the rows that have NaN, or fill them in with an imputer") from None


def start_at(problem: Problem, model: Model | None, k: int) -> Iterate | None:
    """The point for target k of a model, or for all of a multinomial one."""
    if model is None:
        return None
    scores = slice(None) if problem.score_shape else k
    return Iterate(problem.point_at(model[0][:, scores], model[1][scores], "the starting model"))


@dataclass(eq=False, repr=False, kw_only=True)
class Solved(LinearModel):
    """An estimator that any of the solvers can take to its optimum."""

    solver: str | Solver = "auto"
    device: str = "cpu"

    def _options(self, **changes: Any) -> Options:
        return super()._options(device=self.device, **changes)

    def _solve_all(
        self, first: Problem, solver: str | Solver, n_targets: int = 1,
        problem_at: Callable[[int], Problem] | None = None, start: Model | None = None, **changes: Any,
    ) -> None:  # fmt: skip
        earlier = self._earlier_model(first.n_features, first.score_shape[0] if first.score_shape else n_targets)
        if (first.place, self.device) != ("cpu", "cpu") and our_solver(self.solver) == "auto":
            solver = "auto"  # `dual` chooses among solvers that need single rows or columns

        def task_at(k: int) -> Task:
            problem = problem_at(k) if problem_at else first
            warm = start_at(problem, start or earlier, k)
            return Task(problem, solver, warm if start or not warm else self._if_it_helps(problem, warm))

        self._solve(first, n_targets, task_at, **changes)

    def _if_it_helps(self, problem: Problem, start: Iterate) -> Iterate | None:
        """A model of other data may overflow on these, or have coefficients that nothing would now pull back."""
        backend = problem.backend(Threads.of(threads_of(self.n_jobs)))
        size = backend.n_coefficients
        if not (problem.penalty and (problem.penalty.l1 or problem.penalty.l2)) and not backend.spreads().all():
            return None
        with np.errstate(all="ignore"):
            scores = backend.scores(start.x)
            objective = backend.value(scores) + penalty_of(problem.regulariser, start.x[:size])
        is_better = objective < backend.value(backend.scores(problem.null_point(backend)))
        return start._replace(scores=scores) if is_better else None


class Regressor(RegressorMixin, LinearModel):
    def _shaped(self, coef: Floats, intercept: Floats) -> tuple[Any, Any]:
        return (coef[:, 0], float(intercept[0])) if intercept.size == 1 else (coef.T, intercept)

    @by_block
    def predict(self, X: Any) -> Floats:
        """The fitted value for each row."""
        return self._scores(X)

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """R², averaged over the targets."""
        if is_dask(X):
            return explained(squared_error, self, X, y, sample_weight)
        return super().score(X, y, sample_weight)


class Classifier(ClassifierMixin, LinearModel):
    classes_: NDArray[Any]

    @by_block
    def decision_function(self, X: Any) -> Floats:
        """Each class's score; or with two classes, that of `classes_[1]`."""
        return self._scores(X)

    @by_block
    def predict(self, X: Any) -> NDArray[Any]:
        """The label with the highest score."""
        codes = likeliest(self._scores(X))
        return self.classes_[codes]

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy."""
        return accuracy(self, X, y, sample_weight) if is_dask(X) else super().score(X, y, sample_weight)


def likeliest(scores: Floats) -> NDArray[np.intp]:
    return scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0).astype(np.intp)


class Sparsifiable:
    coef_: Any

    def sparsify(self) -> Self:
        """Store `coef_` as CSR, which is smaller if most of it is zero."""
        check_is_fitted(self)
        self.coef_ = sp.csr_matrix(self.coef_)
        return self

    def densify(self) -> Self:
        """Undo `sparsify`."""
        check_is_fitted(self)
        self.coef_ = self.coef_.toarray() if sp.issparse(self.coef_) else self.coef_
        return self
