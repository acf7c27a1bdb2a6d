"""`fastopt predict`: apply a saved model to a data file."""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastopt.cli.inputs import add_data_options, as_numeric, kind_of, load, reader_of
from fastopt.cli.metrics import classification_metrics, regression_metrics
from fastopt.cli.output import add_command, check_output, label_text, report, say
from fastopt.data.origin import guessed_base
from fastopt.data.validation import canonical_rows
from fastopt.files.atomic import replacing
from fastopt.files.dataset import Dataset, csr_over, drop_beyond
from fastopt.files.reader import Chunks
from fastopt.files.text import compression_of
from fastopt.files.writer import table_text
from fastopt.jit import Floats
from fastopt.losses import loss_name
from fastopt.losses.protocol import has_probabilities
from fastopt.saved import Model, load_model

_ROWS = 1 << 13


def register(commands: Any) -> None:
    example = "model.fo test.svm --give probabilities -o predictions.tsv"
    parser = add_command(commands, "predict", "apply a saved model, and measure how well it does", example, run)
    parser.add_argument("model", metavar="MODEL", help="from `fastopt fit` or `fastopt.save_model`")
    add_data_options(parser, whole=False)
    parser.add_argument("-o", "--output", metavar="FILE", help="where to write a line a row (default: standard output)")
    parser.add_argument(
        "--give", choices=("labels", "probabilities", "scores", "metrics"), default="labels",
        help="labels, or a regression's fitted values (the default); a column for each label, under a heading; "
        "the linear scores; or the metrics alone",
    )  # fmt: skip


def run(arguments: argparse.Namespace) -> int:
    arguments.output = None if arguments.output == "-" else arguments.output
    check_output(arguments.output, arguments.model, arguments.data, arguments.labels)
    if arguments.output and arguments.give == "metrics":
        raise ValueError("--give metrics has no predictions to write to --output")
    model = load_model(arguments.model)
    if arguments.give == "probabilities" and not has_probabilities(loss := model.results[0].loss):
        raise ValueError(f"the {loss_name(loss)} loss gives no probabilities; use --give scores")
    scores, y, n_dropped = _scores(model, arguments)
    if n_dropped:
        say(f"note: {n_dropped:,} entries lie beyond the model's {model.n_features:,} columns, and count for nothing")
    metrics: dict[str, float] = {}
    if y.size and model.classes is not None:
        if not (metrics := classification_metrics(model, scores, y)):
            say("note: none of the data's labels is one of the model's, so there are no metrics")
    elif y.size and scores.ndim == 1:
        metrics = regression_metrics(model.results[0], scores, as_numeric(y, arguments.labels))

    facts = {"rows": len(scores), "classes": model.classes, "dropped_entries": n_dropped, "metrics": metrics}
    lines = {"rows": f"{len(scores):,}"} | {name.replace("_", " "): f"{value:.6g}" for name, value in metrics.items()}
    aside = None
    if arguments.output:
        parts, library = _text(model, scores, arguments.give), compression_of(arguments.output)
        with replacing(arguments.output) as file:
            file.writelines(map(library.compress, parts) if library else parts)
    elif arguments.give != "metrics" and arguments.json:
        facts["predictions"] = _predictions(model, scores, arguments.give)
    elif arguments.give != "metrics":
        sys.stdout.buffer.writelines(_text(model, scores, arguments.give))
        sys.stdout.flush()
        aside = sys.stderr
    report(arguments, facts, lines, aside)
    return 0


def _scores(model: Model, arguments: argparse.Namespace) -> tuple[Floats, NDArray[Any], int]:
    """Each row's scores and label, and how many entries the model has no column for."""
    if kind_of(arguments) == "text":
        _note_other_base(model, arguments.index_base)
        reader = reader_of(arguments, model)
        if not (parts := [(model.predict_scores(X), y) for X, y in Chunks(reader, _ROWS)]):
            raise ValueError(f"{arguments.data} has no rows")
        scores, labels = map(np.concatenate, zip(*parts, strict=True))
        return scores, labels, reader.n_dropped
    data = load(arguments, needs_labels=False)
    if data.index_base is None or model.index_base is None:
        if data.n_features != model.n_features:
            raise ValueError(f"{arguments.data} has {data.n_features:,} columns, but the model {model.n_features:,}")
        return model.predict_scores(data.X), data.y, 0
    base = data.index_base if guessed_base(data.X) is None else model.index_base  # as for the text it came from
    _note_other_base(model, base)
    blocks, counts = zip(*_renumbered_scores(model, data, data.index_base - base), strict=True)
    return np.concatenate(blocks), data.y, sum(counts)


def _note_other_base(model: Model, base: int | None) -> None:
    if {base, model.index_base} == {0, 1}:
        say(
            f"note: the data's index {base} is taken as the training file's index {model.index_base}, and so on; "
            "if the two files number their columns alike, give them the same --index-base"
        )


def _renumbered_scores(model: Model, data: Dataset, shift: int) -> Iterator[tuple[Floats, int]]:
    """A converted file may have settled on another base and width than the training file did."""
    rows = canonical_rows(data.X)
    for first in range(0, rows.shape[0], _ROWS):
        part = rows[first : first + _ROWS]
        X = csr_over(part.data, part.indices + shift, part.indptr, model.n_features)
        if X.indices.min(initial=0) < 0:
            raise ValueError("the data has the index 0, but the model's indices start at 1")
        n_dropped = drop_beyond(X)
        yield model.predict_scores(X), n_dropped


def _predictions(model: Model, scores: Floats, give: str) -> NDArray[Any]:
    if give == "scores":
        return scores
    return model.fit.from_scores(scores) if give == "labels" else model.fit.probabilities(scores)


def _text(model: Model, scores: Floats, give: str) -> Iterator[Any]:
    classes = [] if model.classes is None else model.classes.tolist()
    names = {label: label_text(label) for label in classes}
    if names and (give == "probabilities" or (give == "scores" and scores.ndim == 2)):
        yield ("\t".join(names.values()) + "\n").encode()
    for first in range(0, len(scores), _ROWS):
        part = _predictions(model, scores[first : first + _ROWS], give)
        if names and give == "labels":
            yield ("\n".join(map(names.__getitem__, part.tolist())) + "\n").encode()
        else:
            yield table_text(part.reshape(len(part), -1))
