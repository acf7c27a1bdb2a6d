"""Turn the user's object into a named tuple that kernels can take.

Its methods are copied with everything that they refer to, and the tuple's class is named after a hash of all that.
Numba tells named tuples apart by name alone, so neither it nor the disk cache can run an earlier definition.
"""

import builtins
import collections
import contextlib
import copy
import dis
import functools
import hashlib
import inspect
import math
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fastopt import elementary, jit

_LIBRARIES = ("builtins", "math", "numpy", "scipy", "numba", "operator", "_operator", "fastopt")
_VECTORISED = {
    getattr(module, name): getattr(elementary, name)
    for module in (math, np)
    for name in ("exp", "expm1", "log", "log1p")
}
_lock = threading.Lock()


class Formulas:
    """The base of those tuples. The first field is a hash of the code and of the other fields, its parameters."""

    source: Any  # a copy of the user's object
    stamp: int
    _recipe: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return formulas_of, (self.source, *self._recipe)

    def __repr__(self) -> str:
        return repr(self.source)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formulas) and self.stamp == other.stamp

    def __hash__(self) -> int:
        return self.stamp


def described(source: Any) -> str:
    """A `repr` for the user's classes."""
    settings = (
        f"{name}={f'<{value.size:,} values>' if isinstance(value, np.ndarray) else repr(value)}"
        for name, value in vars(source).items()
        if not name.startswith("_")
    )
    return f"{type(source).__name__}({', '.join(settings)})"


def require_methods(source: Any, wanted: dict[str, str], optional: tuple[str, ...] = ()) -> None:
    """`wanted` maps each method's name to its arguments."""
    for name, arguments in wanted.items():
        function = inspect.getattr_static(source, name, None)
        if function is None and name in optional:
            continue
        if not inspect.isfunction(function) or function.__code__.co_argcount != arguments.count(",") + 2:
            raise TypeError(f"{type(source).__name__} needs a plain method {name}(self, {arguments})")


def formulas_of(source: Any, entries: dict[str, dict[str, Any]], allocates: bool = False) -> Formulas:
    """`entries` maps each method that kernels may call to further attributes that the class gets if it has that one."""
    copier = _Copier(source, allocates)
    attributes: dict[str, Any] = {}
    for name in filter(copier.own.__contains__, entries):
        attributes |= {name: copier.method(name), **entries[name]}
    parameters = dict(sorted(copier.parameters.items()))
    name = f"Formulas_{jit.digest(copier.facts, list(attributes), list(parameters), allocates)}"
    with _lock:
        if name not in globals():  # where pickle finds it, as the disk cache requires
            globals()[name] = copier.new_class(name, attributes, parameters)
    stamp = int(jit.digest(name, [_contents(value) for value in parameters.values()])[:12], 16)
    formulas: Formulas = globals()[name](stamp, *parameters.values())
    formulas.source, formulas._recipe = copy.deepcopy(source), (entries, allocates)
    return formulas


@contextlib.contextmanager
def plain_errors(formulas: Formulas, **calls: tuple[Any, ...]) -> Iterator[None]:
    """If a kernel fails to compile, name the method at fault. `calls` has sample arguments for each."""
    try:
        yield
    except jit.CompileErrors:
        owner, allocates = type(formulas.source).__name__, formulas._recipe[1]
        rules = "numbers, NumPy arrays" if allocates else "numbers, no new arrays"
        for name in filter(dir(formulas).__contains__, calls):
            if cause := jit.why_not_compiled(getattr(type(formulas), name), (formulas, *calls[name]), allocates):
                if cause.startswith("Unknown attribute"):
                    rules = f"attributes that are numbers, arrays or plain methods; {rules}"
                raise TypeError(
                    f"{owner}.{name} cannot be compiled: {cause}. Use {rules}, and the functions that Numba supports"
                ) from None
        wanted = "an array like its argument" if allocates else "one number"
        raise TypeError(f"{owner}'s {' and '.join(calls)} must return {wanted} on every path") from None


def stamped(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    """A loss's or a penalty's fields as plain data."""
    return tuple(part.stamp if isinstance(part, Formulas) else part for part in parts)


def _contents(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    return value


@functools.lru_cache(256)
def _names_in(code: types.CodeType, are_globals: bool) -> list[str]:
    """The globals that it reads, or else the attributes."""
    steps = (step for step in dis.get_instructions(code) if step.opcode in dis.hasname)
    inner = (_names_in(constant, are_globals) for constant in code.co_consts if inspect.iscode(constant))
    own = [step.argval for step in steps if (step.opname == "LOAD_GLOBAL") == are_globals]
    return own + [name for names in inner for name in names]


class _Copier:
    def __init__(self, source: Any, allocates: bool) -> None:
        self._source, self._allocates = source, allocates
        self.facts: list[Any] = []  # all that the machine code depends on
        self.parameters: dict[str, Any] = {}
        self._can_be_cached = not allocates  # loading a kernel does not start Numba's allocator
        self._copies: dict[Any, Any] = {}
        self._aliases: dict[str, Any] = {}  # the methods that others call
        self._kept: list[Any] = []
        self.own = {
            name: member
            for kind in reversed(type(source).__mro__)
            for name, member in vars(kind).items()
            if inspect.isfunction(member) and not name.startswith("__")
        }

    def method(self, name: str) -> Callable[..., Any]:
        return self._function(self.own[name])

    def new_class(self, name: str, attributes: dict[str, Any], parameters: dict[str, Any]) -> type:
        for function in self._copies.values():
            function.__qualname__ += f"_{name}"  # the linker, too, goes by name
            (jit.calls_user if self._allocates else jit.formula)(function)
        for alias, function in self._aliases.items():
            jit.allow_method(alias, function, self._allocates)
        fields = collections.namedtuple(name, ["stamp", *map(self._alias, parameters)])  # type: ignore[misc]
        home = {"__module__": __name__ if self._can_be_cached else "uncached", "_kept": self._kept}
        return type(name, (Formulas, fields), attributes | self._aliases | home)

    def _alias(self, name: str) -> str:
        """What the copies call an attribute. A method's must differ from every field of every named tuple."""
        if name in self.own:
            return f"{name}_{jit.digest(str(inspect.signature(self.own[name])), self._allocates)}"
        return f"own{name}" if name.startswith("_") or name == "stamp" else name

    def _function(self, original: Any) -> Any:
        if original in self._copies:
            self.facts.append(list(self._copies).index(original))
            return self._copies[original]
        names, cells = _names_in(original.__code__, False), tuple(types.CellType() for _ in original.__closure__ or ())
        scope: dict[str, Any] = {"__name__": __name__, "__builtins__": builtins}
        self._copies[original] = made = types.FunctionType(self._code(original.__code__), scope, closure=cells)
        made.__defaults__ = self._value(original.__defaults__, names)
        for cell, given in zip(cells, original.__closure__ or (), strict=True):
            cell.cell_contents = self._value(given.cell_contents, names)
        space = collections.ChainMap(original.__globals__, vars(builtins))
        scope |= self._members(space, _names_in(original.__code__, True), names)
        for name in names:
            if name in self.own:
                self._aliases[self._alias(name)] = self.method(name)
            else:
                self._take_parameter(name)
        return made

    def _take_parameter(self, name: str) -> None:
        value = getattr(self._source, name, None)
        if isinstance(value, int | float | list | tuple | np.generic | np.ndarray):
            array = np.array(value, order="C")
            if wide := {"b": bool, "i": np.int64, "u": np.int64, "f": np.float64}.get(array.dtype.kind):
                self.parameters[name] = jit.frozen(array.astype(wide)) if array.ndim else array.astype(wide).item()

    def _code(self, code: types.CodeType) -> types.CodeType:
        constants = tuple(self._code(part) if inspect.iscode(part) else part for part in code.co_consts)
        literals = [part for part in constants if not inspect.iscode(part)]
        self.facts.append((code.co_code, literals, code.co_names, code.co_varnames, code.co_argcount))
        return code.replace(co_consts=constants, co_names=tuple(map(self._alias, code.co_names)))

    def _members(self, space: Mapping[str, Any], wanted: list[str], names: list[str]) -> dict[str, Any]:
        present = [name for name in wanted if name in space]
        self.facts.append(present)
        return {self._alias(name): self._value(space[name], names) for name in present}

    def _value(self, value: Any, names: list[str]) -> Any:
        """A frozen copy of something that code with these attribute names refers to."""
        value = value.py_func if jit.is_compiled(value) else value
        if inspect.ismodule(value):
            stand_in = types.ModuleType(value.__name__)
            for name in names:  # modules may refer to each other
                vars(stand_in).update(self._members(vars(value), [name], [other for other in names if other != name]))
            return stand_in
        if isinstance(value, tuple):
            self.facts.append((len(value), getattr(value, "_fields", None)))
            return getattr(type(value), "_make", tuple)([self._value(part, names) for part in value])
        if value is None or isinstance(value, int | float | complex | str | np.generic | np.ndarray):
            self.facts.append(_contents(value))
            return value.copy() if isinstance(value, np.ndarray) else value
        home = "numpy" if isinstance(value, np.ufunc) else getattr(value, "__module__", None) or ""
        if home.partition(".")[0] in _LIBRARIES and hasattr(value, "__name__"):
            self.facts.append((home, value.__name__))
            return value if self._allocates else _VECTORISED.get(value, value)
        if inspect.isfunction(value):
            return self._function(value)
        self.facts.append(id(value))
        self._kept.append(value)
        self._can_be_cached = False
        return value
