"""Losses: formulas in a row's target and score, which know nothing of the data's layout."""

import math
from typing import Any

from fastopt.checks import check_choice, checked_number
from fastopt.losses.classification import Hinge, Logistic, ModifiedHuber, Multinomial, SquaredHinge
from fastopt.losses.custom import Adapted, CustomLoss, adapted
from fastopt.losses.protocol import Loss, check_parameters
from fastopt.losses.regression import EpsilonInsensitive, Huber, Poisson, Quantile, Squared, SquaredEpsilonInsensitive

LOSSES: dict[str, Any] = {
    "squared": Squared,
    "logistic": Logistic,
    "hinge": Hinge,
    "squared_hinge": SquaredHinge,
    "huber": Huber,
    "poisson": Poisson,
    "quantile": Quantile,
    "epsilon_insensitive": EpsilonInsensitive,
    "multinomial": Multinomial,
    "modified_huber": ModifiedHuber,
    "squared_epsilon_insensitive": SquaredEpsilonInsensitive,
}


def resolve_loss(loss: str | Loss) -> Loss:
    """The loss with this name or these parameters, which become floats so that they all share one compilation."""
    if isinstance(loss, CustomLoss | Adapted):
        return adapted(loss) if isinstance(loss, CustomLoss) else loss
    if CustomLoss in getattr(loss, "__mro__", ()):
        raise TypeError("loss must be an instance, such as MyLoss(), not the class")
    if hasattr(type(loss), "derivative") and type(loss) not in LOSSES.values():
        raise TypeError(f"a loss of your own must subclass fastopt.CustomLoss, but {type(loss).__name__} does not")
    if isinstance(loss, str) or type(loss) not in LOSSES.values():
        check_choice(loss, "loss", LOSSES)
        return LOSSES[loss]()
    parameters = loss._asdict().items()
    checked = type(loss)(*(checked_number(number, name, -math.inf) for name, number in parameters))
    check_parameters(checked)
    return checked


def loss_name(loss: Loss) -> str:
    if isinstance(loss, Adapted):
        return type(loss.formulas.source).__name__
    return next(name for name, kind in LOSSES.items() if type(loss) is kind)
