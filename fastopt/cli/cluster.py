"""`fastopt fit --scheduler`: the data on a Dask cluster."""

import argparse
import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import CancelledError
from typing import Any

from fastopt.cli.inputs import kind_of, reader_of
from fastopt.data.blocks import BlockMatrix
from fastopt.data.predictions import mapped
from fastopt.files.dataset import Dataset, only_columns
from fastopt.files.shards import BLOCK_BYTES, read_shards, shard_files
from fastopt.jit import Integers


def add_cluster_options(parser: Any) -> None:
    group = parser.add_argument_group("on a Dask cluster")
    group.add_argument(
        "--scheduler", metavar="ADDRESS",
        help="read and fit on this scheduler's workers. DATA may then be a folder of LIBSVM shards or a quoted pattern",
    )  # fmt: skip
    group.add_argument("--block-bytes", type=int, metavar="N", help=f"of text in a block (default: {BLOCK_BYTES:,})")


def input_files(arguments: argparse.Namespace) -> list[str]:
    """Refuse what would need every row in this process."""
    if not arguments.scheduler:
        if arguments.block_bytes is not None:
            raise ValueError("--block-bytes needs --scheduler")
        return [arguments.data]
    for name in "weights", "cv", "threads":
        if getattr(arguments, name) is not None:
            raise ValueError(f"--{name} cannot be given with --scheduler")
    if arguments.data == "-" or kind_of(arguments) != "text":
        raise ValueError(f"--scheduler takes files of LIBSVM text, which {arguments.data} is not")
    return shard_files(arguments.data)


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise ValueError("--scheduler needs dask.distributed, which fastopt's `dask` extra installs") from None
    with Client(address):
        try:
            yield
        except KilledWorker as fault:
            raise OSError(f"workers keep dying, perhaps for want of memory: {fault}") from None
        except CancelledError as fault:
            raise ConnectionError(f"the cluster dropped the data: {fault}") from None


def load_shards(arguments: argparse.Namespace) -> Dataset:
    block_bytes = BLOCK_BYTES if arguments.block_bytes is None else arguments.block_bytes
    data = read_shards(input_files(arguments), reader_of(arguments), block_bytes)
    if not all(data.X.shape):
        raise ValueError(f"{arguments.data} has {'labels but no features' if data.X.shape[0] else 'no rows'}")
    return data


def blocks_on(columns: Integers, data: Dataset) -> tuple[Any, ...]:
    """The matrix with only these columns, and its targets."""
    return BlockMatrix.of(mapped(functools.partial(only_columns, columns=columns), data.X), y=data.y)
