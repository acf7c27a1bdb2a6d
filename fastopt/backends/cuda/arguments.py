"""How vectors get into a kernel, and numbers out of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastopt.jit import UNTAUGHT, method, thinned


class View(NamedTuple):
    """A run of a buffer. Slicing in the kernel is far quicker than on the host."""

    buffer: Any
    start: int
    size: int

    def _thinned_alone(self, first: int, stride: int) -> tuple[Any]:
        return (self.buffer[self.start + first : self.start + self.size : stride],)


def resident(value: Any, upload: Callable[[NDArray[Any]], Any]) -> Any:
    """A kernel's argument, with any NumPy arrays in it uploaded and any vectors as views."""
    if type(value) in (int, float, View):
        return value
    if isinstance(value, np.ndarray):
        return upload(value)
    if isinstance(value, tuple):
        parts = [resident(part, upload) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return value.item() if isinstance(value, np.generic) else getattr(value, "kernel_view", value)


def kind_of(value: Any) -> Any:
    """Something that differs wherever the types of two resident arguments do."""
    kind = type(value)
    if kind in (int, float, View):
        return kind
    if isinstance(value, tuple):
        return kind, *map(kind_of, value)
    return kind if kind is bool else (value.dtype, value.ndim)


@method
def _thinned_alone(owner: Any, first: int, stride: int) -> tuple[Any]:
    """A device function may return a new view of an array only inside a tuple."""
    return (thinned(owner, first, stride),)


def thinned_each(args: tuple[Any, ...], first: int, stride: int) -> tuple[Any, ...]:
    return tuple(_thinned_alone(arg, first, stride)[0] for arg in args)


def _choose_thinned_each(args: Any, first: Any, stride: Any) -> Callable[..., Any]:
    if len(args) == 1:
        return lambda args, first, stride: _thinned_alone(args[0], first, stride)
    return lambda args, first, stride: _thinned_alone(args[0], first, stride) + thinned_each(args[1:], first, stride)


def three(results: Any) -> tuple[float, ...]:
    """None, a number or a tuple of them, padded with zeros."""
    return (*np.atleast_1d(0.0 if results is None else results), 0.0, 0.0)[:3]


def _choose_three(results: Any) -> Callable[..., Any]:
    if hasattr(results, "count"):
        return lambda results: (*results, 0.0)[:3]
    return (lambda results: (0.0, 0.0, 0.0)) if results.name == "none" else lambda results: (results, 0.0, 0.0)


UNTAUGHT.extend([(thinned_each, _choose_thinned_each), (three, _choose_three)])
