"""The one file that knows Numba's options and internals."""

import contextlib
import functools
import gc
import hashlib
import math
import os
import pickle
import re
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import caching, cgutils, config, errors, serialize, types
from numba.core.typing import templates
from numba.extending import intrinsic, overload, overload_method
from numpy.typing import NDArray

Function = TypeVar("Function", bound=Callable[..., Any])
Floats = NDArray[np.float64]
Integers = NDArray[np.integer]

# Kernels never allocate, so they run without Numba's reference counting, whose atomics would sit in every row's step.
_COMMON = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
# Sums may be reordered. NaN and infinity keep their meaning, which `fastmath=True` would take away.
_LOOPS = _COMMON | {"fastmath": {"reassoc", "contract", "nsz"}}
# A formula is evaluated in the order written, which is how it avoids cancellation.
_FORMULAS = _COMMON | {"fastmath": {"contract"}}
_USERS = {"_nrt": True, "fastmath": False, "error_model": "python"}
_CACHE_LINE = 64
CompileErrors = errors.NumbaError, getattr(errors, "UnsupportedBytecodeError", errors.NumbaError)

# In kernels, `int` and `float` keep their argument's type. An unsigned index spares the test for negative ones.
unsigned: Callable[[Any], int] = cast(Any, np.uint64)
signed: Callable[[Any], int] = cast(Any, np.int64)
double: Callable[[Any], float] = cast(Any, np.float64)


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """The compiler makes objects by the million, and collecting them as it goes takes a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _ForAnyCaller(dict[Any, Any]):
    """An overload's compiled bodies. Numba's key ends in the caller's flags, which ours do not inherit."""

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key[:3])

    def __setitem__(self, key: Any, body: Any) -> None:
        super().__setitem__(key[:3], body)


def _entry_point(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    dispatcher = numba.njit(function, nogil=True, **options)
    dispatcher.compile = _uncollected()(dispatcher.compile)
    return dispatcher


def kernel(function: Function) -> Function:
    """Compile an entry point that Python calls: it releases the GIL and is cached on disk."""
    dispatcher = _entry_point(function, _LOOPS)
    dispatcher._cache = DiskCache(function)
    return cast(Function, dispatcher)


def elementwise(function: Function, least: bool = False) -> Function:
    """A kernel that may as well run on interleaved parts of its vectors, as it does where they are on a GPU.

    The parts' results are added up, or the least is taken. Arguments that are not vectors go through `thinned`.
    """
    dispatcher = kernel(function)
    position = list(function.__annotations__.values()).index(Floats)

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        if isinstance(vector := args[position], np.ndarray):
            return dispatcher(*args)
        if not hasattr(vector, "kernel_view"):  # one kernel calls another, in the GPU's simulator
            return function(*args)
        return vector.device.elementwise(function, least, vector.size, args)

    _compile_as(run, lambda *_: function, _LOOPS)
    return cast(Function, run)


def inline(function: Function) -> Function:
    """Let kernels call a loop at no cost."""
    _compile_as(function, lambda *_: function, _LOOPS)
    return function


def formula(function: Function) -> Function:
    """Let kernels call a formula at no cost, with its arithmetic in the order written."""
    _compile_as(function, lambda *_: function, _FORMULAS)
    return function


def calls_user(function: Function) -> Function:
    """Let kernels call a wrapper around a user's compiled function, which may allocate and expects Numba's defaults."""
    overload(function, jit_options=_USERS, strict=False)(lambda *_: function)
    return function


_allowed_methods: set[str] = set()


def allow_method(name: str, like: Callable[..., Any], allocates: bool) -> None:
    """Let compiled code call `owner.name(...)`, with these arguments, on a named tuple that has fields."""
    if name not in _allowed_methods:
        _allowed_methods.add(name)
        choose = functools.wraps(like)(lambda owner, *_, **__: getattr(owner.instance_class, name, None))
        options = _USERS if allocates else _FORMULAS | {"forceinline": True}
        overload_method(types.BaseNamedTuple, name, jit_options=options, strict=False)(choose)


def why_not_compiled(function: Callable[..., Any], args: tuple[Any, ...], allocates: bool) -> str | None:
    """The gist of Numba's trace, if the function does not compile for these arguments."""
    try:
        numba.njit(function, **_USERS if allocates else _FORMULAS).compile(tuple(map(numba.typeof, args)))
    except CompileErrors as fault:
        trace = re.sub(r"\x1b\[[\d;]*m", "", str(fault))
        gist = next(line for line in trace.splitlines() if line.strip() and not line.startswith("Failed in"))
        place = "".join(f" ({found})" for found in re.findall(r'File ".*", line \d+', trace)[:1])
        return re.sub(r" of type Formulas_.*|: Cannot determine.*", "", gist).strip(" .:") + place
    return None


@functools.cache
def over_user_code(loop: Function, compiled: bool) -> Function:
    """A kernel's loop in the form that can call the user's functions: compiled afresh with them, or interpreted."""
    source = cast(Any, loop).py_func
    return _entry_point(source, _LOOPS | {"_nrt": True}) if compiled else source


def is_compiled(function: Any) -> bool:
    """Whether it is decorated with `numba.njit`."""
    return numba.extending.is_jitted(function)


def replaces(python_function: Callable[[float], float]) -> Callable[[Function], Function]:
    """Use the decorated formula in the CPU's kernels, `math`'s on a GPU, and `python_function` outside kernels."""

    def decorate(compiled: Function) -> Function:
        @functools.wraps(compiled)
        def interpreted(x: float) -> float:
            return python_function(x)

        native = getattr(math, compiled.__name__)
        _compile_as(interpreted, lambda *_: compiled, _FORMULAS, lambda *_: lambda x: native(x))
        return cast(Function, interpreted)

    return decorate


def method(default: Function, allocates: bool = False) -> Function:
    """Declare an operation on named tuples, for Python and kernels alike.

    It runs the first argument's method of the same name, or the decorated body if there is no such method.
    """

    name, options = default.__name__, _USERS if allocates else _FORMULAS

    @functools.wraps(default)
    def dispatch(owner: Any, *args: Any) -> Any:
        return getattr(type(owner), name, default)(owner, *args)

    _compile_as(dispatch, lambda *args: getattr(getattr(args[0], "instance_class", None), name, default), options)
    return cast(Function, dispatch)


# Each function that kernels may call, and what picks its body, until the CUDA target has been told of it.
UNTAUGHT: list[tuple[Callable[..., Any], Callable[..., Any]]] = []


def _compile_as(
    function: Callable[..., Any], choose: Callable[..., Any], options: dict[str, Any],
    choose_on_gpu: Callable[..., Any] | None = None,
) -> None:  # fmt: skip
    overload(function, jit_options=options | {"forceinline": True}, strict=False, target="cpu")(choose)
    templates.builtin_registry.functions[-1]._impl_cache = _ForAnyCaller()
    UNTAUGHT.append((function, choose_on_gpu or choose))


@method
def thinned(owner: Any, first: int, stride: int) -> Any:
    """An argument of an `elementwise` kernel, as it is for the elements first, first + stride, ..."""
    return owner


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    """A read-only view. Writable and read-only arrays would each compile their own kernel."""
    if not isinstance(array, np.ndarray):
        return array  # a back end's own vector
    view = array.view(np.ndarray)
    view.setflags(False)  # type: ignore[call-arg]  # the keyword takes twice as long
    return view


def aligned_table(n_rows: int, n_columns: int) -> Floats:
    """Zeros that start on a cache line, so that a short row does not straddle two."""
    spare = _CACHE_LINE // 8
    block = np.zeros(n_rows * n_columns + spare)
    skip = -block.ctypes.data % _CACHE_LINE // 8
    return block[skip : skip + n_rows * n_columns].reshape(n_rows, n_columns)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, args[0]).data, [args[1]])


def _prefetcher(locality: int) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t)
        int32 = cgutils.int32_t
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        for_reading, data_cache = int32(0), int32(1)
        builder.call(function, [address, for_reading, int32(locality), data_cache])
        return context.get_dummy_value()

    return intrinsic(lambda typing_context, array, position: (types.void(array, types.intp), generate))


# Start loading the element at a flat position of a C-ordered array. Harmless out of bounds.
prefetch: Callable[[NDArray[Any], int], None] = _prefetcher(3)
# The same, but only as far as the second cache, which can wait for several times as many lines at once as the first.
prefetch_bulk: Callable[[NDArray[Any], int], None] = _prefetcher(2)


def _bit_cast(source: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(target))

    return intrinsic(lambda typing_context, value: (target(source), generate))


bits_of: Callable[[float], int] = _bit_cast(types.float64, types.int64)
from_bits: Callable[[int], float] = _bit_cast(types.int64, types.float64)


@intrinsic
def unvectorised(typing_context: Any, index: Any) -> Any:
    """The same index, but its loop stays scalar. Several vector gathers for each entry cost more than plain loads."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        identity = builder.asm(ir.FunctionType(args[0].type, [args[0].type]), "", "=r,0", args, False)
        identity.attributes.add("readnone")
        return identity

    return index(index), generate


@intrinsic
def promise_no_overlap(typing_context: Any) -> Any:
    """Called in a kernel: no array that it writes shares memory with another argument, so loads can leave loops."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        for argument in builder.function.args:
            if isinstance(argument.type, ir.PointerType):
                argument.add_attribute("noalias")
        return context.get_dummy_value()

    return types.void(), generate


@intrinsic
def load_shared(typing_context: Any, array: Any, position: Any) -> Any:
    """Read the int64 at a flat position afresh, since another thread may write it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_address(context, builder, signature, args), "monotonic", 8)

    return types.int64(array, types.intp), generate


@intrinsic
def store_shared(typing_context: Any, array: Any, position: Any, value: Any) -> Any:
    """Write the int64 at a flat position at once, since another thread may be waiting for it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store_atomic(args[2], _address(context, builder, signature, args), "monotonic", 8)
        return context.get_dummy_value()

    return types.void(array, types.intp, types.int64), generate


@intrinsic
def high_product(typing_context: Any, left: Any, right: Any) -> Any:
    """The upper half of the 128-bit product of two unsigned integers."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(factor, wide) for factor in args))
        return builder.trunc(builder.lshr(product, wide(64)), args[0].type)

    return types.uint64(types.uint64, types.uint64), generate


def _zero_counter(instruction: str) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(args[0], cgutils.false_bit)

    return intrinsic(lambda typing_context, bits: (types.int64(types.uint64), generate))


leading_zeros: Callable[[int], int] = _zero_counter("ctlz")
trailing_zeros: Callable[[int], int] = _zero_counter("cttz")


@intrinsic
def count_ones(typing_context: Any, bits: Any) -> Any:
    return types.int64(types.uint64), lambda context, builder, signature, args: builder.ctpop(args[0])


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


# Taken at import, so that it describes the code that this process runs even if a file is edited later.
_SOURCE_STAMP = digest([hashlib.sha256(p.read_bytes()).digest() for p in sorted(Path(__file__).parent.rglob("*.py"))])


def _is_ours(numba_type: Any) -> bool:
    """Whether the source stamp covers every method that an argument of this type brings into a kernel."""
    if isinstance(numba_type, types.BaseNamedTuple) and not numba_type.instance_class.__module__.startswith("fastopt."):
        return False
    if isinstance(numba_type, types.BaseTuple):
        return all(map(_is_ours, numba_type))
    return isinstance(numba_type, types.Array | types.Number | types.Boolean | types.NoneType)


class DiskCache(caching.NullCache):
    """One file for each compiled signature, named after everything that its machine code depends on.

    Numba's own cache misses edits to a callee's file and changes of flags, fails at import when no folder is
    writable, and shares an index between concurrent writers.
    """

    def __init__(
        self, function: Callable[..., Any], kind: Any = caching.CompileResultCacheImpl, target_version: str = ""
    ) -> None:
        self._function, self._kind, self._target_version = function, kind, target_version
        self._name = f"{function.__module__}.{function.__name__}"

    @functools.cached_property
    def _format(self) -> Any:
        try:
            return self._kind(self._function)
        except RuntimeError:  # no folder is writable
            return None

    def _path(self, signature: Any, codegen: Any) -> Path | None:
        if self._format is None or not all(map(_is_ours, signature)):
            return None
        versions = sys.version, numba.__version__, np.__version__, self._target_version
        variant = digest(signature, codegen.magic_tuple(), versions, config.BOUNDSCHECK, config.OPT)
        return Path(self._format.locator.get_cache_path(), f"{self._name}-{_SOURCE_STAMP}-{variant}.nbc")

    def load_overload(self, signature: Any, context: Any) -> Any:
        path = self._path(signature, context.codegen())
        if path is None:
            return None
        try:
            payload = pickle.loads(path.read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            return None
        return self._format.rebuild(context, payload)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        path = self._path(signature, compiled.codegen)
        if path is None or not self._format.check_cachable(compiled):
            return
        partial = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        with contextlib.suppress(OSError):  # a full disk only costs the next process a compilation
            for other in path.parent.glob(f"{self._name}-*"):
                if _SOURCE_STAMP not in other.name:
                    other.unlink(missing_ok=True)
            partial.write_bytes(serialize.dumps(self._format.reduce(compiled)))
            os.replace(partial, path)
