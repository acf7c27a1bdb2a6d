"""Predict on a Dask array lazily, a block at a time."""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import scipy.sparse as sp

from fastopt.checks import is_dask
from fastopt.data.blocks import is_frame, plain_block, row_blocks, stacked
from fastopt.data.origin import guessed_base
from fastopt.remote.parts import in_block

Method = TypeVar("Method", bound=Callable[..., Any])


def by_block(method: Method) -> Method:
    """Let a model's method(X), or method(X, offset), give a lazy Dask array if X is one."""

    @functools.wraps(method)
    def predict(model: Any, X: Any, *args: Any, **named: Any) -> Any:
        if not is_dask(X):
            return method(model, X, *args, **named)
        if len(args) + len(named) > 1 or named.keys() - {"offset"}:
            raise TypeError(f"{method.__name__} takes X and at most an offset")
        # A copy, since the model may be fitted again before the blocks are computed.
        portable = copy.deepcopy(model.without_dual() if hasattr(model, "without_dual") else model)
        return mapped(getattr(portable, method.__name__), X, offset=args[0] if args else named.get("offset"))

    return cast(Method, predict)


def mapped(function: Callable[..., Any], X: Any, **vectors: Any) -> Any:
    """function(block, **its rows of the vectors) for each block, as a Dask array. A row of zeros shows its type."""
    import dask

    blocks, lengths = row_blocks(X, **vectors)
    nothing = function(blank_row(X))[:0]
    shared = dask.delayed(functools.partial(_call, function), traverse=False, pure=False)
    tasks = [dask.delayed(_on_block)(shared, nothing, k, *block) for k, block in enumerate(blocks)]
    return stacked(tasks, lengths, nothing.shape[1:], nothing)


def blank_row(X: Any) -> Any:
    """A row of zeros with the collection's columns, and what it says of them."""
    if not is_frame(X):
        row = sp.csr_array((1, X.shape[1]))
        row.guessed_index_base = guessed_base(X)
        return row
    return X._meta.astype(float).reindex([0], fill_value=0.0)


def _call(function: Callable[..., Any], block: Any, **vectors: Any) -> Any:
    return function(plain_block(block), **vectors)


def _on_block(function: Callable[..., Any], nothing: Any, index: int, block: Any, vectors: dict[str, Any]) -> Any:
    with in_block(index):
        return function(block, **vectors) if block.shape[0] else nothing
