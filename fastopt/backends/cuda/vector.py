"""A float64 array on the GPU, with the part of NumPy's interface that the solvers use.

Truth is 1 and falsehood 0. An operand may be a number, a NumPy array, or a row that repeats. Nothing is downloaded
unless `to_host` or `tolist` asks for it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fastopt.backends.cuda.arguments import View
from fastopt.backends.cuda.device import Device, Lease, blocks_for
from fastopt.backends.cuda.runtime import device_function, thread
from fastopt.elementary import clip
from fastopt.jit import Floats
from fastopt.vectors import inner

COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, ABSOLUTE, SIGN, ROOT, BELOW, AT_MOST, EQUAL, UNEQUAL, WHERE, CLIP = range(14)
# How many rows a thread adds up, in a sum down the columns.
_FOLD = 64


class _Operand(NamedTuple):
    view: View  # empty for a constant
    constant: float


@device_function
def _read(operand: _Operand, i: int) -> float:
    buffer, start, size = operand.view
    return operand.constant if size == 0 else buffer[start + (i if i < size else i % size)]


@device_function
def _operate(operation: int, a: float, b: float, c: float) -> float:
    if operation <= DIVIDE:
        if operation <= SUBTRACT:
            return a if operation == COPY else a + b if operation == ADD else a - b
        return a * b if operation == MULTIPLY else a / b
    if operation <= ROOT:
        sign = 1.0 if a > 0 else -1.0 if a < 0 else a
        return abs(a) if operation == ABSOLUTE else sign if operation == SIGN else math.sqrt(abs(a))
    if operation <= AT_MOST:
        return 1.0 if a < b or (operation == AT_MOST and a == b) else 0.0
    if operation <= UNEQUAL:
        return 1.0 if (a == b) == (operation == EQUAL) else 0.0
    if operation == WHERE:
        return b if a != 0 else c
    return clip(a, b, c) if b == b and c == c else math.nan


def _apply(operation: int, a: _Operand, b: _Operand, c: _Operand, out: View) -> None:
    """Memory is the limit, so one kernel serves every operation."""
    first, stride = thread()
    for i in range(first, out.size, stride):
        out.buffer[out.start + i] = _operate(operation, _read(a, i), _read(b, i), _read(c, i))


def _fold(source: View, out: View) -> None:
    first, stride = thread()
    for i in range(first, out.size, stride):
        total = 0.0
        for position in range(source.start + i, source.start + source.size, out.size):
            total += source.buffer[position]
        out.buffer[out.start + i] = total


def _sum(vector: Floats) -> float:
    total = 0.0
    for j in range(vector.size):
        total += vector[j]
    return total


def _least(vector: Floats, sign: float) -> float:
    least = math.inf
    for j in range(vector.size):
        least = least if least <= sign * vector[j] or least != least else sign * vector[j]
    return least


# Each of NumPy's functions as an operation and its operands.
_RECIPES: dict[Any, Callable[..., tuple[Any, ...]]] = {
    np.add: lambda a, b: (ADD, a, b),
    np.subtract: lambda a, b: (SUBTRACT, a, b),
    np.multiply: lambda a, b: (MULTIPLY, a, b),
    np.divide: lambda a, b: (DIVIDE, a, b),
    np.negative: lambda a: (MULTIPLY, a, -1),
    np.absolute: lambda a: (ABSOLUTE, a),
    np.sign: lambda a: (SIGN, a),
    np.sqrt: lambda a: (ROOT, a),
    np.maximum: lambda a, b: (CLIP, a, b, math.inf),
    np.minimum: lambda a, b: (CLIP, a, -math.inf, b),
    np.less: lambda a, b: (BELOW, a, b),
    np.greater: lambda a, b: (BELOW, b, a),
    np.less_equal: lambda a, b: (AT_MOST, a, b),
    np.greater_equal: lambda a, b: (AT_MOST, b, a),
    np.equal: lambda a, b: (EQUAL, a, b),
    np.not_equal: lambda a, b: (UNEQUAL, a, b),
    np.bitwise_and: lambda a, b: (WHERE, a, b, 0),
    np.bitwise_or: lambda a, b: (WHERE, a, 1, b),
    np.invert: lambda a: (EQUAL, a, 0),
    np.where: lambda a, b, c: (WHERE, a, b, c),
    np.clip: lambda a, b, c: (CLIP, a, b, c),
}


class Vector(NDArrayOperatorsMixin):
    def __init__(self, device: Device, shape: tuple[int, ...], lease: Lease | None = None, start: int = 0) -> None:
        """Its values are not set."""
        self.device, self.shape, self.size, self.ndim = device, shape, math.prod(shape), len(shape)
        self._lease = lease or device.lease(self.size)
        self.kernel_view = View(self._lease.buffer, start, self.size)

    @classmethod
    def zeros(cls, device: Device, shape: int | tuple[int, ...]) -> "Vector":
        return cls(device, shape if isinstance(shape, tuple) else (shape,))._filled(COPY, 0.0)

    @classmethod
    def from_host(cls, device: Device, array: Any) -> "Vector":
        vector = cls(device, array.shape)
        if vector.size:
            vector._lease.buffer.copy_to_device(np.ascontiguousarray(array, np.float64).ravel())
        return vector

    def to_host(self) -> Floats:
        whole = self if self.size == self._lease.buffer.size else self.copy()
        return whole._lease.buffer.copy_to_host()[: self.size].reshape(self.shape)

    def tolist(self) -> list[Any]:
        return self.to_host().tolist()

    def __array__(self, *args: Any, **options: Any) -> Floats:
        raise TypeError("a vector on the GPU was used where a NumPy array is needed")

    def __bool__(self) -> bool:
        raise TypeError("a vector on the GPU is neither true nor false")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: int | slice) -> "Vector":
        """A view of one row, or of a run of rows or elements."""
        rows, rest = range(len(self))[key], self.shape[1:]
        if isinstance(rows, range) and rows.step != 1:
            raise IndexError("a vector on the GPU takes no step")
        first, shape = (rows.start, (len(rows), *rest)) if isinstance(rows, range) else (rows, rest)
        return Vector(self.device, shape, self._lease, self.kernel_view.start + first * math.prod(rest))

    def __setitem__(self, key: int | slice, value: Any) -> None:
        self[key]._filled(COPY, value)

    def reshape(self, *shape: int) -> "Vector":
        missing = self.size // max(-math.prod(shape), 1)
        shape = tuple(missing if length == -1 else length for length in shape)
        return Vector(self.device, shape, self._lease, self.kernel_view.start)

    def ravel(self) -> "Vector":
        return self.reshape(self.size)

    def copy(self) -> "Vector":
        return Vector(self.device, self.shape)._filled(COPY, self)

    def dot(self, other: Any) -> float:
        return inner(cast(Any, self), other)

    def sum(self, axis: int | None = None) -> Any:
        if axis is None:
            return self.device.elementwise(_sum, False, self.size, (self,))
        assert axis == 0
        out = Vector(self.device, (math.ceil(len(self) / _FOLD) or 1, *self.shape[1:]))
        self.device.launch(_fold, blocks_for(out.size), self, out)
        return out[0] if len(out) == 1 else out.sum(axis=0)

    def min(self) -> float:
        return self.device.elementwise(_least, True, self.size, (self, 1.0))

    def max(self) -> float:
        return -self.device.elementwise(_least, True, self.size, (self, -1.0))

    def any(self) -> bool:
        return (self != 0).sum() > 0

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, out: Any = (None,), **options: Any) -> Any:
        if ufunc not in _RECIPES or method != "__call__" or options or isinstance(out[0], np.ndarray):
            return NotImplemented
        shape = np.broadcast_shapes(*(getattr(operand, "shape", ()) for operand in operands))
        return (Vector(self.device, shape) if out[0] is None else out[0])._filled(*_RECIPES[ufunc](*operands))

    def __array_function__(self, function: Any, types: Any, args: Any, options: dict[str, Any]) -> Any:
        if function in (np.zeros, np.zeros_like):
            return Vector.zeros(self.device, args[0] if function is np.zeros else self.shape)
        return self.__array_ufunc__(function, "__call__", *args, **options)

    def _filled(self, operation: int, *operands: Any) -> "Vector":
        # Uploads are held until the launch, or the next one would take the same buffer.
        held = [
            Vector.from_host(self.device, one) if isinstance(one, np.ndarray) and one.ndim else one for one in operands
        ]
        parts = [self._operand(one) for one in (*held, 0, 0)[:3]]
        if self.size:
            self.device.launch(_apply, blocks_for(self.size), operation, *parts, self)
        return self

    def _operand(self, value: Any) -> _Operand:
        if not isinstance(value, Vector):
            return _Operand(self.device.nothing, float(value))
        if value.shape != self.shape[self.ndim - value.ndim :]:
            raise ValueError(f"an operand of shape {value.shape} does not repeat to fill {self.shape}")
        return _Operand(value.kernel_view, 0.0)
