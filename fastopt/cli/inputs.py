"""The data that a command is given: LIBSVM text, a mapped file, or a SciPy matrix with a file of labels."""

import argparse
import contextlib
import os
import re
import sys
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray

from fastopt.checks import MAX_MAGNITUDE
from fastopt.data.validation import canonical_rows
from fastopt.files.dataset import Dataset
from fastopt.files.mapped import MAGIC, read_mapped
from fastopt.files.reader import Reader

_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null"}
_NUMBER = re.compile(r"(?!0\d+$)[+-]?(\d++\.?+\d*+|\.\d++)(e[+-]?\d++)?", re.ASCII | re.IGNORECASE)  # 007 is a code


def add_data_options(parser: Any, whole: bool = True) -> None:
    parser.add_argument(
        "data", metavar="DATA",
        help="LIBSVM text (which may be .gz, .bz2 or .xz, or - for standard input), a SciPy .npz matrix, "
        "or a file from `fastopt convert`",
    )  # fmt: skip
    group = parser.add_argument_group("data")
    group.add_argument("--labels", metavar="FILE", help="the labels of a .npz matrix: one a line, or a .npy file")
    default = "1, unless the file has an index 0" if whole else "the model's"
    group.add_argument("--index-base", type=int, choices=(0, 1), help=f"the first column's index (default: {default})")
    if whole:
        group.add_argument("--columns", type=int, metavar="N", help="how many (default: up to the greatest index)")
        group.add_argument("--float32", action="store_true", default=None, help="hold the values in half the space")
        group.add_argument("--threads", type=int, metavar="N", help="default: one for each core")


def kind_of(arguments: argparse.Namespace) -> str:
    """Which of "npz", "mapped" and "text" the data is."""
    path, kind = arguments.data, "text"
    if path.lower().endswith(".npz"):
        kind = "npz"
    elif path != "-" and os.path.isfile(path):
        with open(path, "rb") as file:
            kind = "mapped" if file.read(len(MAGIC)) == MAGIC else "text"
    if arguments.labels and kind != "npz":
        raise ValueError(f"--labels goes with a .npz matrix from scipy.sparse.save_npz, which {path} is not")
    for name in "index_base", "columns", "float32":
        if kind != "text" and getattr(arguments, name, None) is not None:
            raise ValueError(f"--{name.replace('_', '-')} is for LIBSVM text, which {path} is not")
    return kind


def reader_of(arguments: argparse.Namespace, like: Any = None) -> Reader:
    given = vars(arguments)
    return Reader(
        sys.stdin.buffer if arguments.data == "-" else arguments.data, like, arguments.index_base, given.get("columns"),
        np.float32 if given.get("float32") else np.float64, given.get("threads"), arguments.progress, MAX_MAGNITUDE,
    )  # fmt: skip


def load(arguments: argparse.Namespace, needs_labels: bool = True) -> Dataset:
    """All the data, as CSR with sound indices. Without labels, y is empty."""
    path, kind = arguments.data, kind_of(arguments)
    if kind == "npz" and needs_labels and not arguments.labels:
        raise ValueError(f"{path} holds only a matrix; name its labels with --labels")
    if kind == "npz":
        X = _read_npz(path)
        data = Dataset.of(X, read_column(arguments.labels, X.shape[0]) if arguments.labels else np.empty(0), None)
    else:
        data = read_mapped(path) if kind == "mapped" else reader_of(arguments).whole()
    if not data.X.shape[0]:
        raise ValueError(f"{path} has no rows")
    if data.y.dtype.kind == "f" and not (is_finite := np.isfinite(data.y)).all():
        raise ValueError(f"{arguments.labels or path}, row {is_finite.argmin() + 1}: the label is not finite")
    return data


def _read_npz(path: str) -> Any:
    with open(path, "rb") as file:
        try:
            return canonical_rows(sp.load_npz(file))
        except (ValueError, TypeError, LookupError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as fault:
            cause = fault if zipfile.is_zipfile(file) else "it is not a whole ZIP archive"
            raise ValueError(f"{path} is not a sound matrix from scipy.sparse.save_npz: {cause}") from None


def read_column(path: str, n_rows: int) -> NDArray[Any]:
    """One value for each row. Those of a text file are words."""
    if path.lower().endswith(".npy"):
        try:
            with open(path, "rb") as file:
                column = np.lib.format.read_array(file, allow_pickle=False)
            if column.dtype.kind in "cV":
                raise ValueError
        except (ValueError, EOFError):
            raise ValueError(f"{path} is not a whole .npy array of real numbers or strings") from None
        column = column[:, 0] if column.shape[1:] == (1,) else column
        missing = column != column
    else:
        try:
            words = [line.strip() for line in Path(path).read_text("utf-8-sig").rstrip().split("\n")]
            words = words if any(words) else []
        except UnicodeError as fault:
            raise ValueError(f"{path} is not UTF-8 text ({fault})") from None
        missing = np.array([word.lower() in _MISSING for word in words])
        column = np.array(words, object)
    if column.shape != (n_rows,):
        hint = "; is its first line a heading?" * (column.shape == (n_rows + 1,))
        count = f"{column.size:,}" if column.ndim == 1 else f"the shape {column.shape}"
        raise ValueError(f"{path} must have one value for each of the {n_rows:,} rows, but it has {count}{hint}")
    if missing.any():
        raise ValueError(f"{path}, line {missing.argmax() + 1}: the value is missing")
    return column


def distinct(labels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """The different labels in order, and each row's place among them. Hashing words is far quicker than sorting."""
    if labels.dtype != object:
        return np.unique(labels, return_inverse=True)
    places = {label: k for k, label in enumerate(sorted(set(labels)))}
    return np.array(list(places), object), np.fromiter(map(places.__getitem__, labels), np.intp, labels.size)


def classes_in(column: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """As `distinct`, but words become numbers unless that could merge two classes, such as 1.1 and 1.10."""
    labels, codes = distinct(column)
    if labels.dtype != object or not all(map(_NUMBER.fullmatch, labels)):
        return labels, codes
    try:
        values = labels.astype(np.int64)
    except (ValueError, OverflowError):
        values = labels.astype(np.float64)
        is_whole = (values == np.round(values)).all()  # then 1 and 1.0 are one class
        if np.abs(values).max() >= 2**53 or (not is_whole and np.unique(values).size < values.size):
            return labels, codes
    values, places = np.unique(values, return_inverse=True)
    return values, places[codes]


def value_of(text: str) -> Any:
    """The number that this spells, or else itself."""
    for kind in () if "_" in text else (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def as_numeric(column: NDArray[Any], path: str) -> NDArray[Any]:
    if column.dtype.kind in "biuf":
        return column
    words = list(map(str, column.tolist()))
    with contextlib.suppress(ValueError):
        if "_" not in "".join(words):  # which Python would skip over
            return np.fromiter(map(float, words), np.float64, len(words))
    line = next(k for k, word in enumerate(words) if isinstance(value_of(word), str))
    raise ValueError(f"{path}, line {line + 1}: {words[line]!r:.60} is not a number")
