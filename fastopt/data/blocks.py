"""A Dask array or data frame as checked blocks of rows, which stay on their workers."""

import bisect
import itertools
import math
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from fastopt.checks import is_dask
from fastopt.data.matrix import Matrix
from fastopt.data.origin import Origin
from fastopt.data.rows import Affine, Mapping
from fastopt.data.shuffles import check_same_order
from fastopt.data.validation import checked_matrix
from fastopt.jit import Floats, Integers
from fastopt.remote.parts import CHANGED, Part, in_block
from fastopt.remote.recipes import Remote, Session, reduced, summed
from fastopt.remote.rounds import held, transport_to
from fastopt.remote.vectors import NOT_ON_DASK, RowVector
from fastopt.threads import Threads


def row_blocks(X: Any, **vectors: Any) -> tuple[list[tuple[Any, dict[str, Any]]], tuple[float, ...]]:
    """Each delayed block of X with the same rows of these vectors, and the blocks' lengths, NaN where unknown.

    Where no length is known and all have as many blocks, they are taken to be one table's, and are paired unread.
    """
    if not hasattr(X, "to_delayed") or X.ndim != 2:
        raise ValueError(f"X must be a Dask array or data frame with two dimensions (rows, columns), not {X!r:.200}")
    if math.isnan(X.shape[1]):
        raise ValueError("X must have a known number of columns; call X.compute_chunk_sizes()")
    cuts = {"X": _Cut.of(X)} | {name: _Cut.of(_sized(one, name)) for name, one in vectors.items() if one is not None}
    check_same_order({name: cut.blocks for name, cut in cuts.items()})
    unknown = [name for name, cut in cuts.items() if math.isnan(sum(cut.lengths))]
    if len(unknown) == len(cuts) and len({len(cut.blocks) for cut in cuts.values()}) == 1:
        split = {name: cut.blocks for name, cut in cuts.items()}
    else:
        cuts |= _counted({name: cuts[name] for name in unknown})
        split = {name: cut.like(cuts["X"].lengths, name) for name, cut in cuts.items()}
    blocks = split.pop("X")
    return [(block, {name: split[name][k] for name in split}) for k, block in enumerate(blocks)], cuts["X"].lengths


def is_frame(collection: Any) -> bool:
    """Asked of the class, since a frame's columns are its attributes."""
    return not hasattr(type(collection), "chunks")


def _sized(vector: Any, name: str) -> Any:
    array = vector if is_dask(vector) else np.asanyarray(vector)
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must have an entry for each row of X, but it has {array.ndim} dimensions")
    if array is not vector and array.dtype.kind == "U" and ((boxed := np.array(vector, object)) != boxed).any():
        return boxed  # NumPy has turned a NaN among strings into the label "nan"
    return array


class _Cut(NamedTuple):
    """Rows in delayed blocks, or in one plain array."""

    blocks: list[Any]
    lengths: tuple[Any, ...]

    @classmethod
    def of(cls, rows: Any) -> "_Cut":
        if not is_dask(rows):
            return cls([rows.copy()], (len(rows),))
        if is_frame(rows):  # optimising would undo what X and y share
            return cls(rows.to_delayed(optimize_graph=False), (math.nan,) * rows.npartitions)
        rows = rows.rechunk({1: -1}) if rows.numblocks[1:] > (1,) else rows
        return cls(rows.to_delayed(optimize_graph=False).ravel().tolist(), rows.chunks[0])

    def like(self, lengths: tuple[int, ...], name: str) -> list[Any]:
        """Blocks of these lengths. Dask's `rechunk` would cast each to the type of its first piece."""
        import dask

        if (n_rows := sum(self.lengths)) != sum(lengths):
            raise ValueError(f"{name} must have an entry for each of the {sum(lengths)} rows, but it has {n_rows}")
        if self.lengths == lengths:
            return self.blocks
        spans = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        if not is_dask(self.blocks[0]):
            return [self.blocks[0][start:stop] for start, stop in spans]
        edges, piece, blocks = [0, *itertools.accumulate(self.lengths)], dask.delayed(_piece), []
        for start, stop in spans:
            pieces = [
                piece(self.blocks[k], self.lengths[k], max(start - edges[k], 0), stop - edges[k], name)
                for k in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop))
            ]
            blocks.append(dask.delayed(_joined)(*pieces))
        return blocks


def _piece(block: Any, length: int, start: int, stop: int, name: str) -> NDArray[Any]:
    if len(block) != length:
        raise ValueError(f"{name} has a block of {len(block)} rows, where its chunks say {length}")
    return np.asanyarray(block)[start:stop]


def _joined(*pieces: NDArray[Any]) -> NDArray[Any]:
    filled = [piece for piece in pieces if len(piece)] or [np.empty(0)]
    return (np.ma if any(map(np.ma.is_masked, filled)) else np).concatenate(filled)


def _counted(cuts: dict[str, _Cut]) -> dict[str, _Cut]:
    """They are computed once and together, since a shuffle may give its rows in another order each time."""
    kept, lengths = map(iter, held([block for cut in cuts.values() for block in cut.blocks], _n_rows))
    return {
        name: _Cut([next(kept) for _ in cut.blocks], tuple(next(lengths) for _ in cut.blocks))
        for name, cut in cuts.items()
    }


def _n_rows(block: Any) -> int:
    return block.shape[0]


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
            return Part(index, Block(matrix, fitted_to(matrix.shape[0], vectors)))
    except (TypeError, ValueError) as fault:  # the user's mistake, which a worker need not log
        return fault.with_traceback(None)


def fitted_to(n_rows: int, vectors: dict[str, Any]) -> dict[str, NDArray[Any]]:
    arrays = {name: np.asanyarray(vector) for name, vector in vectors.items()}
    for name, array in arrays.items():
        if array.shape[:1] != (n_rows,):
            raise ValueError(f"{name} must have an entry for each of the {n_rows} rows, but its shape is {array.shape}")
    return arrays


def _summary(part: Part | Exception) -> Any:
    """The rows, the entries and the largest norm, and sums that would change with the data but not with its order."""
    if isinstance(part, Exception):
        return part
    matrix, vectors = part.data
    norms = matrix.line_norms
    numbers = [one.reshape(norms.size, -1) for one in vectors.values() if one.dtype.kind in "biuf" and one.size]
    with np.errstate(all="ignore"):  # the signs are kept apart, or a centred vector's sum would be all rounding
        halves = (clip(one, 0, dtype=float).sum(axis=1) for one in numbers for clip in (np.maximum, np.minimum))
        sums = [total for half in halves for total in (half.sum(), (half * norms).sum())]
    return [matrix.shape[0], matrix.n_entries, matrix.largest_norm, norms.sum(), *sums]


def _unchanged(part: Part, summaries: dict[int, Any]) -> Block:
    """Every recipe starts here, so a block that was computed again is always checked."""
    now, before = _summary(part), summaries[part.index]
    if len(now) != len(before) or not np.allclose(now, before, rtol=1e-9, atol=0, equal_nan=True):
        raise ValueError(CHANGED)
    return part.data


def _stored(block: Block, name: str | None = None) -> Any:
    return block.matrix if name is None else block.vectors[name]


def _ones(matrix: Matrix) -> Floats:
    return np.ones(matrix.shape[0])


class BlockMatrix(Remote):
    """What a `Problem` asks of a `Matrix`. Each block has its own."""

    origin = Origin()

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
        opened = dask.delayed(_opened, pure=False)  # whatever Dask's settings, problems must not share their parts
        parts, found = held([opened(k, X.shape[1], *block) for k, block in enumerate(blocks)], _summary)
        if faults := [(type(one), str(one)) for one in found if isinstance(one, Exception)]:
            raise faults[0][0](faults[0][1])
        if not (summaries := {k: summary for k, summary in enumerate(found) if summary[0]}):
            raise ValueError(f"X must have at least one row, but its shape is (0, {X.shape[1]})")
        data = Remote(_unchanged, Session(transport_to([parts[k] for k in summaries])).part, summaries)
        lengths, entries, norms = zip(*(summary[:3] for summary in found), strict=True)
        n_rows = sum(lengths)
        matrix = cls((n_rows, X.shape[1]), sum(entries), max(norms), None, _stored, data)
        matrix.origin = Origin.of(X)
        return matrix, *(
            None if vector is None else RowVector((n_rows, *_trailing(vector)), _stored, data, name)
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
