"""Poisson, quantile and support vector regression."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike
from sklearn.metrics import d2_tweedie_score

from fastopt.checks import check_choice, checked_number, is_dask
from fastopt.data.predictions import by_block
from fastopt.jit import Floats
from fastopt.linear_model.base import Regressor, Solved
from fastopt.linear_model.block_scores import explained, poisson_error
from fastopt.linear_model.inputs import real_targets, row_weights, total
from fastopt.linear_model.parameters import check_intercept_scaling, check_only, inverse_of, mixed_penalty, our_solver
from fastopt.losses import EpsilonInsensitive, Poisson, Quantile, SquaredEpsilonInsensitive
from fastopt.losses.protocol import Loss, mean
from fastopt.penalties import L1, L2, Penalty
from fastopt.problem import Problem


@dataclass(eq=False, repr=False, kw_only=True)
class _OneTarget(Regressor, Solved):
    warm_start: bool = False

    def _terms(self, total_weight: float) -> tuple[Loss, Penalty]:
        raise NotImplementedError

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        y, weights = real_targets(y, X.shape[0]), row_weights(sample_weight, X.shape[0])
        loss, penalty = self._terms(total(weights, X.shape[0]))
        solver = our_solver(self.solver, getattr(self, "dual", "auto"))
        self._solve_all(Problem(X, y, loss, penalty, fit_intercept=self.fit_intercept, sample_weight=weights), solver)


@dataclass(eq=False, repr=False, kw_only=True)
class PoissonRegressor(_OneTarget):
    """Minimise half the mean Poisson deviance of exp(Xw + b), plus alpha times the elastic net of this `l1_ratio`.

    The parameters are scikit-learn's, but the fit ends once `gap_`, a bound on its error, is within tol·`objective_`.
    """

    alpha: float = 1.0
    l1_ratio: float = 0.0

    def _terms(self, total_weight: float) -> tuple[Loss, Penalty]:
        return Poisson(), mixed_penalty(checked_number(self.alpha, "alpha"), self.l1_ratio)

    @by_block
    def predict(self, X: Any) -> Floats:
        """The expected count for each row."""
        return mean(Poisson(), self._scores(X))

    def score(self, X: Any, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """D², the share of the deviance that the model explains."""
        if is_dask(X):
            return explained(poisson_error, self, X, y, sample_weight)
        return d2_tweedie_score(y, self.predict(X), sample_weight=sample_weight, power=1)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = True
        return tags


@dataclass(eq=False, repr=False, kw_only=True)
class QuantileRegressor(_OneTarget):
    """Minimise the mean pinball loss at this `quantile`, plus alpha·‖w‖₁.

    The parameters are scikit-learn's, and the fit ends once `gap_`, a bound on its error, is within tol·`objective_`.
    """

    quantile: float = 0.5
    alpha: float = 1.0
    solver_options: None = None

    def _terms(self, total_weight: float) -> tuple[Loss, Penalty]:
        check_only(self.solver_options, "solver_options", None, "SciPy's linprog is not used (see tol and max_iter)")
        level = checked_number(self.quantile, "quantile", 0, 1, strict=True)
        return Quantile(level), L1(checked_number(self.alpha, "alpha"))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # the default alpha leaves standardised columns no coefficient
        return tags


@dataclass(eq=False, repr=False, kw_only=True)
class LinearSVR(_OneTarget):
    """Minimise C·Σ sᵢ·max(0, |residualᵢ| − epsilon), or its square, + ‖w‖²/2. The intercept is not penalised.

    The parameters are scikit-learn's, but the fit ends once `gap_`, a bound on its error, is within tol·`objective_`.
    """

    epsilon: float = 0.0
    C: float = 1.0
    loss: str = "epsilon_insensitive"
    dual: bool | str = "auto"
    intercept_scaling: float = 1.0

    def _terms(self, total_weight: float) -> tuple[Loss, Penalty]:
        losses = {"epsilon_insensitive": EpsilonInsensitive, "squared_epsilon_insensitive": SquaredEpsilonInsensitive}
        check_choice(self.loss, "loss", losses)
        check_intercept_scaling(self.intercept_scaling)
        return losses[self.loss](checked_number(self.epsilon, "epsilon")), L2(inverse_of(self.C) / total_weight)

    def _shaped(self, coef: Floats, intercept: Floats) -> tuple[Any, Any]:
        return coef[:, 0], intercept
