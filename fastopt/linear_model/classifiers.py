"""Logistic regression and the linear SVM."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from fastopt.checks import check_choice, checked_number
from fastopt.data.predictions import by_block
from fastopt.jit import Floats
from fastopt.linear_model.base import Classifier, Solved, Sparsifiable
from fastopt.linear_model.inputs import Labels, total
from fastopt.linear_model.parameters import check_intercept_scaling, check_only, inverse_of, mixed_penalty, our_solver
from fastopt.many import reweighted
from fastopt.penalties import Penalty
from fastopt.problem import Problem


def log_probabilities(scores: Floats) -> Floats:
    return special.log_softmax(scores, axis=1) if scores.ndim == 2 else special.log_expit(np.c_[-scores, scores])


@dataclass(eq=False, repr=False, kw_only=True)
class LogisticModel(Sparsifiable, Classifier, Solved):
    class_weight: Any = None
    dual: bool | str = "auto"
    intercept_scaling: float = 1

    def _problem(self, X: Any, labels: Labels, penalty: Penalty | None = None) -> Problem:
        check_intercept_scaling(self.intercept_scaling)
        loss = "logistic" if labels.classes.size == 2 else "multinomial"
        return Problem(X, labels.codes, loss, penalty, fit_intercept=self.fit_intercept, sample_weight=labels.weights())

    def _shaped(self, coef: Floats, intercept: Floats) -> tuple[Any, Any]:
        """A shift of all the classes' intercepts changes nothing, so they are made to sum to zero."""
        return coef.T, intercept - intercept.mean() * (intercept.size > 1)

    @by_block
    def predict_proba(self, X: Any) -> Floats:
        """The probability of each of `classes_`."""
        scores = self._scores(X)
        return special.softmax(scores, axis=1) if scores.ndim == 2 else special.expit(np.c_[-scores, scores])

    @by_block
    def predict_log_proba(self, X: Any) -> Floats:
        """The logarithm of `predict_proba`, which stays finite where that underflows."""
        return log_probabilities(self._scores(X))


def l1_ratio_under(penalty: Any, l1_ratio: Any, name: str) -> float:
    """The share of L1, where the older parameter `penalty` may have a say."""
    if penalty is not None:
        check_choice(penalty, "penalty, if not None,", ("l1", "l2", "elasticnet", "deprecated"))
    if l1_ratio is None and penalty == "elasticnet":
        raise ValueError(f"penalty='elasticnet' needs {name}")
    share = 0.0 if l1_ratio is None else checked_number(l1_ratio, name, 0, 1)
    if penalty in ("elasticnet", "deprecated"):
        return share
    if share not in (0, penalty == "l1"):
        raise ValueError(f"{name}={l1_ratio} contradicts penalty={penalty!r}; give only {name}")
    return float(penalty == "l1")


@dataclass(eq=False, repr=False)
class LogisticRegression(LogisticModel):
    """Minimise C·Σ sᵢ·log-lossᵢ + l1_ratio·‖w‖₁ + (1 − l1_ratio)·‖w‖²/2, by the multinomial loss beyond two classes.

    The parameters are scikit-learn's, but the fit ends once `gap_`, a bound on its error, is within tol·`objective_`.
    `alpha` is 1/C; give one or the other.
    """

    penalty: str | None = "deprecated"
    _: KW_ONLY
    C: float = 1.0
    alpha: float = 1.0
    l1_ratio: float | None = 0.0
    warm_start: bool = False

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        labels = Labels.of(y, X.shape[0], sample_weight, self.class_weight)
        strength = self._inverse_of_C() / total(labels.weights(), X.shape[0]) * (self.penalty is not None)
        penalty = mixed_penalty(strength, l1_ratio_under(self.penalty, self.l1_ratio, "l1_ratio"))
        solver = our_solver(self.solver, self.dual, penalty.l1 > 0)
        self.classes_ = labels.classes
        self._solve_all(self._problem(X, labels, penalty), solver)

    def _inverse_of_C(self) -> float:
        inverse, alpha = inverse_of(self.C), checked_number(self.alpha, "alpha")
        if 1 not in (inverse, alpha):
            raise ValueError(f"C={self.C} and alpha={self.alpha} both set the penalty's strength; give only one")
        return inverse * alpha

    def _shaped_counts(self, counts: NDArray[Any]) -> Any:
        return counts


@dataclass(eq=False, repr=False)
class LinearSVC(Sparsifiable, Classifier, Solved):
    """Minimise C·Σ sᵢ·lossᵢ + ‖w‖²/2, or + ‖w‖₁, for each class against the rest. The intercept is not penalised.

    The parameters are scikit-learn's, but the fit ends once `gap_`, a bound on its error, is within tol·`objective_`.
    """

    penalty: str = "l2"
    loss: str = "squared_hinge"
    _: KW_ONLY
    C: float = 1.0
    class_weight: Any = None
    dual: bool | str = "auto"
    intercept_scaling: float = 1
    multi_class: str = "ovr"
    warm_start: bool = False

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        check_choice(self.penalty, "penalty", ("l1", "l2"))
        check_choice(self.loss, "loss", ("hinge", "squared_hinge"))
        check_only(self.multi_class, "multi_class", "ovr", "classes are fitted one against the rest")
        check_intercept_scaling(self.intercept_scaling)
        inverse, has_l1 = inverse_of(self.C), self.penalty == "l1"
        labels = Labels.of(y, X.shape[0], sample_weight, self.class_weight)
        first = Problem(
            X, labels.signs(0), self.loss, fit_intercept=self.fit_intercept, sample_weight=labels.weights(0)
        )

        def problem_at(k: int) -> Problem:
            penalty = mixed_penalty(inverse / total(labels.weights(k), first.n_rows), has_l1)
            return against_the_rest(first, labels, k).with_penalty(penalty)

        self.classes_ = labels.classes
        self._solve_all(first, our_solver(self.solver, self.dual, has_l1), labels.n_targets, problem_at)


def against_the_rest(first: Problem, labels: Labels, k: int) -> Problem:
    """The problem for target k, from that for target 0."""
    if not k:
        return first
    problem, weights = first.with_targets(labels.signs(k)), labels.weights(k)
    return problem if labels.class_weight is None or weights is None else reweighted(problem, weights)
