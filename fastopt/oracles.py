"""What first-order methods ask of an objective, and the user's functions in that form.

An oracle is a named tuple. The same loops run over it in Python, or compiled if the user's functions are.
"""

from typing import Any, NamedTuple

import numpy as np

from fastopt.jit import Floats, Integers, calls_user, elementwise, inline, kernel, method

Oracle = Any


@method
def value_at(oracle: Oracle, x: Floats) -> float:
    """The objective, less its penalty."""
    raise NotImplementedError


@method
def gradient_at(oracle: Oracle, x: Floats, out: Floats) -> None:
    """Add its gradient, or a subgradient, to `out`."""
    raise NotImplementedError


@method
def evaluate(oracle: Oracle, x: Floats, out: Floats) -> float:
    """Both."""
    gradient_at(oracle, x, out)
    return value_at(oracle, x)


@method
def estimate(oracle: Oracle, x: Floats, batch: Integers, out: Floats) -> None:
    """Add to `out` an estimate of the gradient from these draws."""
    gradient_at(oracle, x, out)


@elementwise
def add_to(target: Floats, scale: float, source: Floats) -> None:
    for j in range(target.size):
        target[j] += scale * source[j]


@elementwise
def assign(target: Floats, scale: float, source: Floats) -> None:
    for j in range(target.size):
        target[j] = scale * source[j]


@elementwise
def clear(target: Floats) -> None:
    for j in range(target.size):
        target[j] = 0.0


# The user gets a copy of the point, and may keep or change it.


@calls_user
def _call_value(function: Any, x: Floats, shape: tuple[int, ...], args: tuple[Any, ...]) -> float:
    value = np.asarray(function(x.copy().reshape(shape), *args), np.float64)
    if value.size != 1:
        raise ValueError("the function must return one number")
    return value.item()


@calls_user
def _call_gradient(
    function: Any, x: Floats, shape: tuple[int, ...], args: tuple[Any, ...], scale: float, out: Floats
) -> None:
    gradient = np.asarray(function(x.copy().reshape(shape), *args), np.float64)
    if gradient.size != out.size:
        raise ValueError("the gradient must be an array with the shape of x0")
    out += scale * gradient.ravel()


class Whole(NamedTuple):
    function: Any
    gradient: Any
    shape: tuple[int, ...]
    args: tuple[Any, ...]

    def value_at(self, x: Floats) -> float:
        return _call_value(self.function, x, self.shape, self.args)

    def gradient_at(self, x: Floats, out: Floats) -> None:
        _call_gradient(self.gradient, x, self.shape, self.args, 1.0, out)


class Noisy(NamedTuple):
    """The first of `args` is the random generator."""

    gradient: Any
    shape: tuple[int, ...]
    args: tuple[Any, ...]

    def estimate(self, x: Floats, batch: Integers, out: Floats) -> None:
        for _ in range(batch.size):
            _call_gradient(self.gradient, x, self.shape, self.args, 1 / batch.size, out)


class Terms(NamedTuple):
    """The mean of `gains.size` terms. A term's gain makes up for its chance of being drawn."""

    function: Any
    gradient: Any
    shape: tuple[int, ...]
    args: tuple[Any, ...]
    gains: Floats

    def value_at(self, x: Floats) -> float:
        total = 0.0
        for i in range(self.gains.size):
            total += _call_value(self.function, x, self.shape, (i, *self.args))
        return total / self.gains.size

    def gradient_at(self, x: Floats, out: Floats) -> None:
        for i in range(self.gains.size):
            add_term(self, x, i, 1 / self.gains.size, out)

    def estimate(self, x: Floats, batch: Integers, out: Floats) -> None:
        for i in batch:
            add_term(self, x, i, self.gains[i] / batch.size, out)


@inline
def add_term(terms: Terms, x: Floats, i: int, scale: float, out: Floats) -> None:
    """out += scale · the gradient of term i."""
    _call_gradient(terms.gradient, x, terms.shape, (i, *terms.args), scale, out)


@kernel
def evaluation(oracle: Oracle, x: Floats, out: Floats) -> float:
    return evaluate(oracle, x, out)
