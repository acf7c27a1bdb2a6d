"""What the commands print, and how they end."""

import argparse
import json
import re
import sys
from collections.abc import Callable
from typing import Any

from fastopt.files.atomic import check_apart, check_writable
from fastopt.files.json_text import as_text, to_json

FAILED, MISUSED, NOT_CONVERGED, INTERRUPTED = 1, 2, 3, 130
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_FLAGS = {
    "max_epochs": "--max-epochs", "max_seconds": "--max-seconds", "(tol=": "(--tol ", "loosen tol": "loosen --tol",
    "standardize=True": "--standardize", ", or go on with warm_start=result": "",
}  # fmt: skip


def add_command(commands: Any, name: str, summary: str, example: str, run: Callable[[Any], int]) -> Any:
    parser = commands.add_parser(name, help=summary, description=summary, epilog=f"example: fastopt {name} {example}")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")
    parser.add_argument(
        "-q", "--quiet", dest="progress", action="store_const", const=False, help="show no progress bar on a terminal"
    )
    parser.set_defaults(run=run)
    return parser


def say(message: str) -> None:
    """One line on standard error."""
    print("fastopt:", _CONTROL.sub(lambda found: ascii(found[0])[1:-1], message), file=sys.stderr)


def with_flags(advice: str) -> str:
    """The library's advice on a fit, in terms of the command's options."""
    for keyword, flag in _FLAGS.items():
        advice = advice.replace(keyword, flag)
    return advice


def report(arguments: argparse.Namespace, facts: dict[str, Any], lines: dict[str, str], file: Any = None) -> None:
    """The facts as JSON, or else the lines that put them in words."""
    width = max(10, *map(len, lines))
    text = to_json(facts) if arguments.json else "\n".join(f"{name:<{width}} {line}" for name, line in lines.items())
    print(text, file=file)


def label_text(label: Any) -> str:
    """A whole number has no point, and text that would break a line or a column is quoted."""
    text = repr(float(label)).removesuffix(".0") if isinstance(label, float) else as_text(label)
    return json.dumps(text) if _CONTROL.search(text) else text


def size_of(X: Any, n_entries: int | None = None) -> tuple[dict[str, int], str]:
    size = {"rows": X.shape[0], "columns": X.shape[1], "entries": X.nnz if n_entries is None else n_entries}
    return size, ", ".join(f"{count:,} {name}" for name, count in size.items())


def check_output(path: str | None, *inputs: Any) -> None:
    """Find out before the work, and not after it, that its result could not be kept."""
    if path is None:
        return
    if path == "-":
        raise ValueError("only predictions can go to standard output as -; name a file")
    check_apart(path, *(sys.stdin if source == "-" else source for source in inputs))
    check_writable(path)
