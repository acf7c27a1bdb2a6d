"""`fastopt convert`: make a file that can be solved from without fitting in memory."""

import argparse
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastopt.cli.inputs import add_data_options, as_numeric, classes_in, kind_of, load, reader_of
from fastopt.cli.output import add_command, check_output, label_text, report, size_of
from fastopt.files.mapped import converted, write_mapped
from fastopt.files.text import COMPRESSIONS
from fastopt.jit import Floats


def register(commands: Any) -> None:
    summary = "write data as a memory-mapped file, which opens at once and may be larger than memory"
    parser = add_command(commands, "convert", summary, "train.svm.gz train.csr", run)
    add_data_options(parser)
    parser.add_argument("output", metavar="OUTPUT", help="the file to write, which the other commands take as DATA")


def run(arguments: argparse.Namespace) -> int:
    path = arguments.output
    check_output(path, arguments.data, arguments.labels)
    if (suffix := os.path.splitext(path)[1].lower()) in (".npz", ".svm", ".libsvm", ".txt", ".csv", *COMPRESSIONS):
        raise ValueError(f"convert writes a mapped file, not {suffix}; end its name in .csr, for example")
    if (kind := kind_of(arguments)) == "mapped":
        raise ValueError(f"{arguments.data} is already a mapped file")
    if kind == "text":
        data = converted(reader_of(arguments), path)
    else:
        X, y = load(arguments)
        data = write_mapped(path, [(X, _as_doubles(y, arguments.labels))])
    (size, size_in_words), n_bytes = size_of(data.X), os.path.getsize(path)
    facts = size | {"index_base": data.index_base, "bytes": n_bytes, "output": path}
    report(arguments, facts, {"data": size_in_words, "written": f"{n_bytes:,} bytes to {label_text(path)}"})
    return 0


def _as_doubles(labels: NDArray[Any], path: str) -> Floats:
    """A mapped file holds nothing else. Labels that `fit` would tell apart must stay apart."""
    numbers, codes = as_numeric(labels, path).astype(np.float64), classes_in(labels)[1]
    _, firsts, places = np.unique(numbers, return_index=True, return_inverse=True)
    if (is_merged := codes != codes[firsts[places]]).any():
        rows = firsts[places[is_merged.argmax()]], is_merged.argmax()
        pair = " and ".join(f"{labels[row]} (line {row + 1})" for row in rows)
        raise ValueError(
            f"{path}: the labels {pair} would become one number in a mapped file; "
            "write them alike if they are the same, and otherwise number the classes"
        )
    return numbers
