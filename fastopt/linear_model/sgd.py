"""Stochastic gradient descent, on all the rows or chunk by chunk."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special
from sklearn.model_selection import train_test_split
from sklearn.utils.metaestimators import available_if

from fastopt.checks import check_choice, checked_count, checked_flag, checked_number, checked_vector
from fastopt.chunks import Chunk, checked_chunk
from fastopt.early_stopping import EarlyStopping
from fastopt.jit import Floats
from fastopt.linear_model.base import Classifier, LinearModel, Model, Regressor, Sparsifiable, start_at
from fastopt.linear_model.classifiers import against_the_rest
from fastopt.linear_model.inputs import Labels, features, real_targets, row_weights
from fastopt.linear_model.online import OVERFLOW, Online
from fastopt.linear_model.parameters import mixed_penalty, seed_of
from fastopt.losses import (
    EpsilonInsensitive,
    Hinge,
    Huber,
    Logistic,
    ModifiedHuber,
    Squared,
    SquaredEpsilonInsensitive,
    SquaredHinge,
)
from fastopt.losses.protocol import Loss
from fastopt.many import Task, reweighted, solve_each
from fastopt.penalties import Penalty
from fastopt.problem import Problem
from fastopt.result import Result
from fastopt.schedules import Decay
from fastopt.solvers.sgd import SGD
from fastopt.status import Status
from fastopt.streams import Stream

_REAL_LOSSES: dict[str, Any] = {
    "squared_error": Squared,
    "huber": Huber,
    "epsilon_insensitive": EpsilonInsensitive,
    "squared_epsilon_insensitive": SquaredEpsilonInsensitive,
}
_LABEL_LOSSES = {"hinge": Hinge, "log_loss": Logistic, "modified_huber": ModifiedHuber, "squared_hinge": SquaredHinge}
# The parameters that shape a step. If one changes between chunks, learning goes on from the model alone.
_STEP_PARAMETERS = (
    "loss", "penalty", "alpha", "l1_ratio", "epsilon", "fit_intercept", "shuffle", "learning_rate", "eta0", "power_t",
    "average",
)  # fmt: skip
_LEAST_ADAPTIVE_STEP = 1e-6


class _Plateau:
    """A callback: end the run once an epoch gains under tol times the first objective, on average over so many.

    Under the "adaptive" rate, it is also the schedule, and first divides the step by 5 at each plateau.
    """

    def __init__(self, tol: float, n_epochs: int, step: float) -> None:
        self._tol, self._n_epochs, self._step, self._since = tol, n_epochs, step, 0.0

    def steps(self, k: Floats) -> Floats:
        return np.full(k.size, self._step)

    def __call__(self, result: Result) -> bool:
        epochs, objectives = result.history.epochs, result.history.objective
        earlier = epochs <= epochs[-1] - self._n_epochs
        if epochs[-1] - self._since < self._n_epochs or not earlier[1:].any():
            return False
        if objectives[earlier][1:].min() - objectives[-1] > self._tol * self._n_epochs * objectives[0]:
            return False
        if self._step <= _LEAST_ADAPTIVE_STEP:
            return True
        self._step, self._since = self._step / 5, epochs[-1]
        return False


@dataclass(eq=False, repr=False)
class _Stochastic(Sparsifiable, LinearModel):
    loss: str = ""
    _: KW_ONLY
    penalty: str | None = "l2"
    alpha: float = 1e-4
    l1_ratio: float | None = 0.15
    epsilon: float = 0.1
    max_iter: int | None = 1000
    tol: Any = 1e-3
    shuffle: bool = True
    learning_rate: str = "optimal"
    eta0: float | None = 0.01
    power_t: float | None = 0.5
    average: bool | str = "auto"
    early_stopping: bool = False
    validation_fraction: float = 0.1
    n_iter_no_change: int = 5
    warm_start: bool = False

    _losses: ClassVar[dict[str, Any]]

    def fit(  # type: ignore[override]
        self, X: Any, y: ArrayLike, coef_init: ArrayLike | None = None, intercept_init: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:  # fmt: skip
        """Fit the model, from these coefficients if there are any. If that fails, the estimator stays as it was."""
        with self._all_or_nothing():
            self._descend(features(self, X, reset=True), y, sample_weight, coef_init, intercept_init)
        return self

    def _problems(self, X: Any, y: Any, sample_weight: Any) -> tuple[int, Callable[[int], Problem], Any]:
        """How many targets there are, each one's problem, and the labels to stratify by."""
        raise NotImplementedError

    def _terms(self) -> tuple[Loss, Penalty]:
        check_choice(self.loss, "loss", self._losses)
        kind, ratios = self._losses[self.loss], {"l2": 0, "l1": 1, "elasticnet": self.l1_ratio}
        epsilon = checked_number(self.epsilon, "epsilon", strict=kind is Huber)
        if self.penalty is not None:
            check_choice(self.penalty, "penalty, if not None,", ratios)
        strength = checked_number(self.alpha, "alpha") * (self.penalty is not None)
        return kind(*[epsilon][: len(kind._fields)]), mixed_penalty(strength, ratios[self.penalty or "l2"])

    def _settings(self, shuffled: str, in_turn: str) -> SGD:
        check_choice(
            rate := self.learning_rate, "learning_rate", ("auto", "optimal", "constant", "invscaling", "adaptive")
        )
        step: Any = None
        if rate != "optimal" and (rate != "auto" or self.eta0 is not None or self.power_t is not None):
            step = checked_number(0.01 if self.eta0 is None else self.eta0, "eta0", strict=True)
            if rate in ("auto", "invscaling"):
                step = Decay(step, checked_number(0.25 if self.power_t is None else self.power_t, "power_t", 0, 1))
        if self.average not in ("auto", True, False):
            raise ValueError(f"average must be True, False or 'auto', and starts at once, but it is {self.average!r}")
        average = ("last" if step else "auto") if self.average == "auto" else "uniform" if self.average else "last"
        return SGD(step, average, shuffled if checked_flag(self.shuffle, "shuffle") else in_turn)

    def _descend(self, X: Any, y: Any, sample_weight: Any, coef_init: Any, intercept_init: Any) -> None:
        settings, seed = self._settings("auto", "cyclic"), seed_of(self.random_state)
        patience = checked_count(self.n_iter_no_change, "n_iter_no_change", 1)
        n_targets, problem_at, strata = self._problems(X, y, sample_weight)
        first = problem_at(0)
        start = self._start(first.n_features, n_targets, coef_init, intercept_init)
        held = self._held_out(first, strata, seed) if checked_flag(self.early_stopping, "early_stopping") else None
        X_held = None if held is None else first.matrix.source[held]

        def task_at(k: int) -> Task:
            problem, solver, callback = problem_at(k), settings, None
            if self.tol is not None:
                is_adaptive = self.learning_rate == "adaptive"
                callback = _Plateau(self.tol, patience, settings.step if is_adaptive else 0.0)  # type: ignore[arg-type]
                solver = dataclasses.replace(settings, step=callback.steps) if is_adaptive else settings
            if held is None:
                return Task(problem, solver, start_at(problem, start, k), callback)
            y, weights = problem.samples
            stopping = EarlyStopping((X_held, y[held], weights[held]), patience, problem, callback)
            return Task(reweighted(problem, weights * ~held), solver, start_at(problem, start, k), stopping)

        every = 1 if held is not None else None if self.tol is None else patience
        options = self._options(tol=0.0 if self.tol is None else self.tol, seed=seed, check_every=every)
        results, complaints = solve_each(first, n_targets, task_at, options)
        if any(result.status is Status.DIVERGED for result in results):
            raise ValueError(OVERFLOW)
        self._forget("_online")
        self._keep(results)
        self.t_ = 1.0 + self.n_iter_ * int(np.count_nonzero(first.samples.weights * (True if held is None else ~held)))
        if self.tol is not None:
            self._warn_of(complaints)

    def _start(self, n_features: int, n_targets: int, coef: Any, intercept: Any) -> Model | None:
        earlier = self._earlier_model(n_features, n_targets)
        if coef is None and intercept is None:
            return earlier
        table, levels = earlier or (np.zeros((n_features, n_targets)), np.zeros(n_targets))
        if coef is not None:
            table = checked_vector(np.atleast_2d(coef), "coef_init", table.T.shape).reshape(n_targets, -1).T
        if intercept is not None:
            levels = checked_vector(np.atleast_1d(intercept), "intercept_init", (n_targets,))
        return table, levels

    def _held_out(self, problem: Problem, strata: Any, seed: int) -> Any:
        share = checked_number(self.validation_fraction, "validation_fraction", 0, 1, strict=True)
        rows, held = np.flatnonzero(problem.samples.weights), np.zeros(problem.n_rows, bool)
        strata = None if strata is None else strata[rows]
        held[train_test_split(rows, test_size=share, random_state=seed % 2**32, stratify=strata)[1]] = True
        return held

    def _learn(
        self, X: Any, y: Any, weights: Floats | None, n_targets: int, for_target: Callable[[Chunk, int], Chunk]
    ) -> None:
        if self.early_stopping:
            raise ValueError("early_stopping needs all the rows, so partial_fit cannot take it")
        chunk, _ = checked_chunk((X, y, weights), "partial_fit", Squared(), None)
        chunk = chunk if chunk.weights.all() else Chunk.of(*chunk.arrays(chunk.weights > 0))
        online = self._learning(X.shape[1], n_targets)
        if chunk.y.size:
            online.learn(lambda k: for_target(chunk, k))
        self._forget("coef_", "intercept_")
        self._online, self.t_, self.n_iter_ = online, getattr(self, "t_", 1.0) + chunk.y.size, 1
        self.objective_, self.gap_, self.converged_, self.solver_ = math.nan, math.inf, False, SGD.name

    def _learning(self, n_features: int, n_targets: int) -> Online:
        """The learners so far, or new ones if there are none, or if the parameters or the model have been changed."""
        online, parameters = vars(self).get("_online"), {name: getattr(self, name) for name in _STEP_PARAMETERS}
        saved = online if isinstance(online, dict) else None  # as it was pickled
        is_same = online is not None and (saved["origin"] if saved else online.origin)["parameters"] == parameters
        stream = Stream((), *self._terms(), fit_intercept=self.fit_intercept)
        if is_same and saved:
            online = Online(stream, self._settings("shuffled", "auto"), saved["origin"])
            online.resume(saved["states"])
        if is_same and online:
            may_differ = online.was_read or vars(self).keys() & {"coef_", "intercept_"}
            if not may_differ or online.holds(self._model()):
                return online
        origin = {"parameters": parameters, "shape": (n_features, n_targets), "seed": seed_of(self.random_state)}
        online = Online(stream, self._settings("shuffled", "auto"), origin | {"steps": getattr(self, "t_", 1.0) - 1})
        if self.__sklearn_is_fitted__():
            coef, intercept = self._model()
            online.start_from((checked_vector(coef, "coef_.T", (n_features, n_targets)).reshape(coef.shape), intercept))
        return online

    def _forget(self, *names: str) -> None:
        for name in vars(self).keys() & names:
            delattr(self, name)

    def __sklearn_is_fitted__(self) -> bool:
        return bool(vars(self).keys() & {"coef_", "_online"})

    def __getattr__(self, name: str) -> Any:
        if name in ("coef_", "intercept_") and isinstance(online := vars(self).get("_online"), Online):
            return self._shaped(*online.model())[name == "intercept_"]
        return object.__getattribute__(self, name)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if isinstance(online := state.get("_online"), Online):
            state |= {"coef_": self.coef_, "intercept_": self.intercept_}
            state["_online"] = {"origin": online.origin, "states": online.states()}
        return state


def _has_probabilities(estimator: Any) -> bool:
    if estimator.loss not in ("log_loss", "modified_huber"):
        raise AttributeError(f"loss={estimator.loss!r} gives no probabilities; use 'log_loss' or 'modified_huber'")
    return True


@dataclass(eq=False, repr=False)
class SGDClassifier(_Stochastic, Classifier):
    """Minimise the mean loss plus alpha times the penalty by SGD, for each class against the rest.

    The parameters are scikit-learn's. The "optimal" learning rate is fastopt's own, which needs no scaled columns.
    """

    loss: str = "hinge"
    _: KW_ONLY
    class_weight: Any = None

    _losses: ClassVar[dict[str, Any]] = _LABEL_LOSSES | _REAL_LOSSES

    def _problems(self, X: Any, y: Any, sample_weight: Any) -> tuple[int, Callable[[int], Problem], Any]:
        labels = Labels.of(y, X.shape[0], sample_weight, self.class_weight)
        first = Problem(
            X, labels.signs(0), *self._terms(), fit_intercept=self.fit_intercept, sample_weight=labels.weights(0)
        )
        if not np.array_equal(getattr(self, "classes_", labels.classes), labels.classes):
            self._forget("coef_", "_online")  # a model of other labels is no start
        self.classes_ = labels.classes
        return labels.n_targets, lambda k: against_the_rest(first, labels, k), labels.codes

    def partial_fit(
        self, X: Any, y: ArrayLike, classes: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """One step for each row. The first call must list all the `classes`. A bad chunk changes nothing."""
        with self._all_or_nothing():
            if is_first := not self.__sklearn_is_fitted__():
                if classes is None:
                    raise ValueError("classes must be passed on the first call to partial_fit")
                self.classes_ = np.unique(classes)
            elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
                raise ValueError(f"classes={classes} is not the same as on the first call, {self.classes_}")
            X = features(self, X, reset=is_first)
            labels = Labels.among(self.classes_, y, X.shape[0], sample_weight, self.class_weight)
            weights = labels.weights()
            counted = slice(None) if weights is None else weights > 0

            def for_target(chunk: Chunk, k: int) -> Chunk:
                own = labels.weights(k)
                return chunk._replace(
                    y=labels.signs(k)[counted], weights=chunk.weights if own is None else own[counted]
                )

            self._learn(X, labels.codes, weights, labels.n_targets, for_target)
        return self

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> Floats:
        """Each class's probability against the rest, scaled so that they sum to one."""
        scores = self._scores(X)
        scores = scores if scores.ndim == 2 else np.c_[-scores, scores]
        if self.loss == "log_loss":
            return special.softmax(special.log_expit(scores), axis=1)
        chances = scores.clip(-1, 1) + 1
        chances[~chances.any(axis=1)] = 1
        return chances / chances.sum(axis=1, keepdims=True)

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> Floats:
        """The logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))


@dataclass(eq=False, repr=False)
class SGDRegressor(_Stochastic, Regressor):
    """Minimise the mean loss plus alpha times the penalty by SGD.

    The parameters are scikit-learn's. The default learning rate is "invscaling" if `eta0` or `power_t` is given, and
    otherwise "optimal": fastopt's own, which needs no scaled columns.
    """

    loss: str = "squared_error"
    _: KW_ONLY
    learning_rate: str = "auto"
    eta0: float | None = None
    power_t: float | None = None

    _losses: ClassVar[dict[str, Any]] = _REAL_LOSSES

    def _problems(self, X: Any, y: Any, sample_weight: Any) -> tuple[int, Callable[[int], Problem], Any]:
        y, weights = real_targets(y, X.shape[0]), row_weights(sample_weight, X.shape[0])
        problem = Problem(X, y, *self._terms(), fit_intercept=self.fit_intercept, sample_weight=weights)
        return 1, lambda _: problem, None

    def partial_fit(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """One step for each row. A bad chunk changes nothing."""
        with self._all_or_nothing():
            X = features(self, X, reset=not self.__sklearn_is_fitted__())
            self._learn(X, real_targets(y, X.shape[0]), row_weights(sample_weight, X.shape[0]), 1, lambda c, _: c)
        return self

    def _shaped(self, coef: Floats, intercept: Floats) -> tuple[Any, Any]:
        return coef[:, 0], intercept
