"""A Dask array or data frame as checked blocks of rows, which stay on their workers."""

import math
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from fastopt.checks import is_dask
from fastopt.data.matrix import Matrix
from fastopt.data.rows import Affine, Mapping
from fastopt.data.validation import checked_matrix
from fastopt.jit import Floats, Integers
from fastopt.remote.parts import Part, in_block
from fastopt.remote.recipes import Remote, Session, reduced, summed
from fastopt.remote.rounds import held, transport_to
from fastopt.remote.vectors import NOT_ON_DASK, RowVector
from fastopt.threads import Threads


def row_blocks(X: Any, **vectors: Any) -> tuple[list[tuple[Any, dict[str, Any]]], tuple[float, ...]]:
    """Each delayed block of X with the same rows of these vectors, and the blocks' lengths, NaN where unknown."""
    if not hasattr(X, "to_delayed") or X.ndim != 2:
        raise ValueError(f"X must be a Dask array or data frame with two dimensions (rows, columns), not {X!r:.200}")
    if math.isnan(X.shape[1]):
        raise ValueError("X must have a known number of columns; call X.compute_chunk_sizes()")
    vectors = {name: _sized(vector, name) for name, vector in vectors.items() if vector is not None}
    lengths = _lengths(X)
    if math.isnan(sum(lengths)) and any(not is_dask(v) or len(_lengths(v)) != len(lengths) for v in vectors.values()):
        lengths = _counted(X := X.persist())
    split = {name: _split(vector, name, lengths) for name, vector in vectors.items()}
    return [(block, {name: split[name][k] for name in split}) for k, block in enumerate(_delayed(X))], lengths


def _sized(vector: Any, name: str) -> Any:
    vector = vector if is_dask(vector) else np.asanyarray(vector)
    if vector.ndim not in (1, 2):
        raise ValueError(f"{name} must have an entry for each row of X, but it has {vector.ndim} dimensions")
    return vector


def _lengths(collection: Any) -> tuple[float, ...]:
    return collection.chunks[0] if hasattr(collection, "chunks") else (math.nan,) * collection.npartitions


def _counted(collection: Any) -> tuple[int, ...]:
    import dask

    return dask.compute(*(block.shape[0] for block in _delayed(collection)))


def _delayed(collection: Any) -> list[Any]:
    if hasattr(collection, "chunks") and collection.numblocks[1:] > (1,):
        collection = collection.rechunk({1: -1})
    blocks = collection.to_delayed(optimize_graph=False)  # which would undo what X and y share
    return blocks.ravel().tolist() if isinstance(blocks, np.ndarray) else blocks


def _split(vector: Any, name: str, lengths: tuple[float, ...]) -> list[Any]:
    import dask.array as da

    if not is_dask(vector):
        vector = da.from_array(vector, chunks=-1, name=False)
    own = _lengths(vector)
    if len(own) == len(lengths) and math.isnan(sum(own) + sum(lengths)):
        return _delayed(vector)  # each block's length is checked when it arrives
    if math.isnan(sum(own)):
        vector = vector[:].compute_chunk_sizes() if hasattr(vector, "chunks") else vector.to_dask_array(lengths=True)
    if vector.shape[0] != sum(lengths):
        raise ValueError(f"{name} must have an entry for each of the {sum(lengths)} rows, but it has {vector.shape[0]}")
    return _delayed(vector.rechunk({0: lengths}))


def stacked(blocks: Sequence[Any], lengths: Sequence[float], rest: tuple[int, ...], meta: Any) -> Any:
    """Delayed blocks of rows as a Dask array. `concatenate` would leave out the empty ones."""
    import dask.array as da
    from dask.highlevelgraph import HighLevelGraph

    name = f"rows-{uuid.uuid4().hex}"
    layer: dict[Any, Any] = {(name, k, *[0] * len(rest)): block.key for k, block in enumerate(blocks)}
    graph = HighLevelGraph.from_collections(name, layer, dependencies=blocks)
    return da.Array(graph, name, (tuple(lengths), *((size,) for size in rest)), meta=meta)


def plain_block(block: Any) -> Any:
    """The `sparse` package's arrays as SciPy's."""
    return block.to_scipy_sparse() if hasattr(block, "to_scipy_sparse") else block


class Block(NamedTuple):
    """The vectors are as the user gave them."""

    matrix: Matrix
    vectors: dict[str, NDArray[Any]]

    def __reduce__(self) -> tuple[Any, ...]:
        """A matrix has two views of its storage, which pickle would copy twice."""
        return _restored, (self.matrix.source, self.matrix.line_norms, self.vectors)

    @property
    def nbytes(self) -> int:
        lists = self.matrix.line_norms, *self.vectors.values()
        return self.matrix.n_entries * self.matrix.entry_bytes + sum(one.nbytes for one in lists)


def _restored(source: Any, norms: Floats, vectors: dict[str, NDArray[Any]]) -> Block:
    matrix = Matrix.over(source)
    matrix.line_norms[:] = norms
    return Block(matrix, vectors)


def _opened(index: int, width: int, rows: Any, vectors: dict[str, Any]) -> Part | Exception:
    try:
        with in_block(index):
            matrix = checked_matrix(plain_block(rows), Threads.of(1)).by_rows
            if matrix.shape[1] != width:
                raise ValueError(f"X must have {width} columns in every block, but it has {matrix.shape[1]}")
            return Part(index, Block(matrix, _fitted(vectors, matrix)))
    except (TypeError, ValueError) as fault:  # the user's mistake, which a worker need not log
        return fault.with_traceback(None)


def _fitted(vectors: dict[str, Any], matrix: Matrix) -> dict[str, NDArray[Any]]:
    arrays, n_rows = {name: np.asanyarray(vector) for name, vector in vectors.items()}, matrix.shape[0]
    for name, array in arrays.items():
        if array.shape[:1] != (n_rows,):
            raise ValueError(f"{name} must have an entry for each of the {n_rows} rows, but its shape is {array.shape}")
    return arrays


def _summary(part: Part | Exception) -> Any:
    """The rows, the entries and the largest norm, and sums that would change with the data."""
    if isinstance(part, Exception):
        return part
    matrix, vectors = part.data
    with np.errstate(all="ignore"):
        sums = [np.sum(one, dtype=float) for one in (matrix.line_norms, *vectors.values()) if one.dtype.kind in "biuf"]
    return [matrix.shape[0], matrix.n_entries, matrix.largest_norm, *sums]


def _check_unchanged(part: Part, summaries: dict[int, Any]) -> bool:
    if not np.allclose(_summary(part), summaries[part.index], rtol=1e-9, atol=0, equal_nan=True):
        raise ValueError("it was lost with its worker, and came back with other data; its source must not change")
    return True


def _stored(part: Part, name: str | None = None) -> Any:
    return part.data.matrix if name is None else part.data.vectors[name]


def _ones(matrix: Matrix) -> Floats:
    return np.ones(matrix.shape[0])


class BlockMatrix(Remote):
    """What a `Problem` asks of a `Matrix`. Each block has its own."""

    def __init__(
        self, shape: tuple[int, int], n_entries: int, largest_norm: float, affine: Affine | None, *recipe: Any
    ) -> None:
        self.shape, self.n_entries, self.largest_norm, self.affine = shape, n_entries, largest_norm, affine
        super().__init__(*recipe)

    @classmethod
    def of(cls, X: Any, **vectors: Any) -> tuple[Any, ...]:
        """The matrix, and each of these vectors beside it, or None for None. Nothing is computed twice."""
        import dask

        blocks, _ = row_blocks(X, **vectors)
        parts, found = held([dask.delayed(_opened)(k, X.shape[1], *block) for k, block in enumerate(blocks)], _summary)
        if faults := [(type(one), str(one)) for one in found if isinstance(one, Exception)]:
            raise faults[0][0](faults[0][1])
        if not (summaries := {k: summary for k, summary in enumerate(found) if summary[0]}):
            raise ValueError(f"X must have at least one row, but its shape is (0, {X.shape[1]})")
        session = Session(transport_to([parts[k] for k in summaries]))
        session.on_replay = _check_unchanged, summaries
        lengths, entries, norms = zip(*(summary[:3] for summary in found), strict=True)
        n_rows, part = sum(lengths), session.part
        return cls((n_rows, X.shape[1]), sum(entries), max(norms), None, _stored, part), *(
            None if vector is None else RowVector((n_rows, *_trailing(vector)), _stored, part, name)
            for name, vector in vectors.items()
        )

    def ones(self) -> RowVector:
        return RowVector(self.shape[:1], _ones, self)

    def transposed_times(self, vector: Any, threads: Threads, mapping: Mapping | None = None) -> Floats:
        return summed(Matrix.transposed_times, self, vector, self.threads_for(threads), mapping)

    def transformed(self, affine: Affine) -> "BlockMatrix":
        other = BlockMatrix(self.shape, self.n_entries, 0.0, affine, Matrix.transformed, self, affine)
        other.largest_norm = reduced(max, getattr, other, "largest_norm")
        return other

    def only(self, columns: Integers) -> "BlockMatrix":
        """Its count of entries and its norm are bounds."""
        affine = self.affine and Affine(*(array[columns] for array in self.affine))
        shape = self.shape[0], columns.size
        return BlockMatrix(shape, self.n_entries, self.largest_norm, affine, Matrix.only, self, columns)

    def threads_for(self, threads: Threads) -> Threads:
        """A worker's own, or else those that were asked for."""
        return self.session.transport.threads or threads

    @property
    def source(self) -> NoReturn:
        raise TypeError(NOT_ON_DASK)


def _trailing(vector: Any) -> tuple[int, ...]:
    return vector.shape[1:] if is_dask(vector) else np.shape(vector)[1:]
