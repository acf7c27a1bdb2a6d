"""Objectives that the user gives as functions. Each is minimised together with its penalty."""

import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastopt.checks import as_numbers, checked_count, checked_flag, checked_vector
from fastopt.jit import Floats, is_compiled
from fastopt.oracles import Noisy, Oracle, Terms, Whole
from fastopt.penalties import Box, Penalty, check_penalty
from fastopt.penalties.protocol import feasible

Function = Callable[..., Any]


def _overflowing(function: Function, shape: tuple[int, ...]) -> Function:
    """Python's arithmetic raises where NumPy's gives infinity, which tells a solver that its step was too long."""

    def guarded(*args: Any) -> Any:
        try:
            return function(*args)
        except (OverflowError, ZeroDivisionError):
            return np.full(shape, np.inf)

    return guarded


class Objective:
    """Minimise function(x) + penalty(x). If both callables are `numba.njit` functions, the whole loop is compiled.

    Args:
        function: Called as function(x, *args). It need not be convex.
        gradient: Called likewise. It returns the gradient, or a subgradient, in the shape of x.
        x0: Where to start: an array of any shape, which is first moved inside the penalty's constraints.
        penalty: Any penalty or constraint set. It sees x flattened.
        args: Further arguments.
        smooth: False if the function has kinks.
        convex: A promise, which gives the result a gap wherever the penalty allows one.
    """

    n_terms = 1

    def __init__(
        self, function: Function, gradient: Function, x0: ArrayLike, penalty: Penalty | None = None, *,
        args: tuple[Any, ...] = (), smooth: bool = True, convex: bool = False,
    ) -> None:  # fmt: skip
        for name, given in ("function", function), ("gradient", gradient):
            if not callable(given):
                raise TypeError(f"{name} must be callable, not {given!r}")
        if not isinstance(args, tuple):
            raise TypeError(f"args must be a tuple, not {type(args).__name__}")
        start = np.atleast_1d(as_numbers(x0, "x0"))
        if not start.size:
            raise ValueError(f"x0 must hold at least one number, but its shape is {start.shape}")
        check_penalty(penalty)
        self.function, self.gradient, self.args, self.shape, self.penalty = (
            function,
            gradient,
            args,
            start.shape,
            penalty,
        )
        self.smooth, self.convex = checked_flag(smooth, "smooth"), checked_flag(convex, "convex")
        self.regulariser = (penalty or Box()).bind(start.size, 1, None)
        self.x0 = self.point_at(start, "x0")
        self.is_compiled = is_compiled(function) and is_compiled(gradient)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of shape {self.shape}, penalty={self.penalty!r}>"

    def point_at(self, x: ArrayLike, name: str) -> Floats:
        """The nearest feasible point, flattened."""
        return feasible(self.regulariser, checked_vector(np.atleast_1d(x), name, self.shape))

    def _guarded(self) -> tuple[Function, Function]:
        if self.is_compiled:
            return self.function, self.gradient
        return _overflowing(self.function, ()), _overflowing(self.gradient, self.shape)

    def check_outputs(self) -> None:
        """Compiled loops can check only sizes, so the functions are first called once from Python."""
        self._check_outputs(self.args, self.args)

    def _check_outputs(self, value_args: tuple[Any, ...] | None, gradient_args: tuple[Any, ...]) -> None:
        value = 0.0 if value_args is None else self.function(self.x0.reshape(self.shape).copy(), *value_args)
        if value is None or as_numbers(value, "the function's value").size != 1:
            raise ValueError(f"the function must return one number, not {reprlib.repr(value)}")
        slopes = self.gradient(self.x0.reshape(self.shape).copy(), *gradient_args)
        if slopes is None or np.atleast_1d(as_numbers(slopes, "the gradient")).shape != self.shape:
            raise ValueError(
                f"the gradient must have the shape of x0, {self.shape}, but its shape is {np.shape(slopes)}"
            )

    def oracle(self, rng: np.random.Generator) -> Oracle:
        return Whole(*self._guarded(), self.shape, self.args)


class FiniteSum(Objective):
    """Minimise the mean over i < n_terms of function(x, i, *args), plus the penalty.

    gradient(x, i, *args) is the gradient of one term. The other arguments are those of `Objective`.
    """

    def __init__(
        self, function: Function, gradient: Function, n_terms: int, x0: ArrayLike, penalty: Penalty | None = None,
        **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(function, gradient, x0, penalty, **options)
        self.n_terms = checked_count(n_terms, "n_terms", 1)

    def check_outputs(self) -> None:
        self._check_outputs((0, *self.args), (0, *self.args))

    def oracle(self, rng: np.random.Generator) -> Oracle:
        return Terms(*self._guarded(), self.shape, self.args, np.ones(self.n_terms))


class StochasticObjective(Objective):
    """Minimise an expectation that is known only by noisy gradients, plus the penalty.

    Args:
        gradient: Called as gradient(x, rng, *args), with a NumPy generator that follows the solve's seed.
        x0, penalty, args: As for `Objective`.
        function: The expectation, or an estimate of it, as function(x, *args). It only fills in the result's objective,
            which is otherwise infinite.
        epoch_length: How many gradients make an epoch.
    """

    def __init__(
        self, gradient: Function, x0: ArrayLike, penalty: Penalty | None = None, *, args: tuple[Any, ...] = (),
        function: Function | None = None, epoch_length: int = 1000,
    ) -> None:  # fmt: skip
        super().__init__(gradient if function is None else function, gradient, x0, penalty, args=args, smooth=False)
        self.has_values, self.is_compiled = function is not None, is_compiled(gradient)
        self.n_terms = checked_count(epoch_length, "epoch_length", 1)

    def check_outputs(self) -> None:
        self._check_outputs(self.args if self.has_values else None, (np.random.default_rng(0), *self.args))

    def oracle(self, rng: np.random.Generator) -> Oracle:
        return Noisy(self._guarded()[1], self.shape, (rng, *self.args))
