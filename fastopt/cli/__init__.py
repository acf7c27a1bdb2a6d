"""The `fastopt` command."""

import argparse
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from fastopt import __version__
from fastopt.cli import compare, convert, demo, fit, predict
from fastopt.cli.output import FAILED, INTERRUPTED, MISUSED, NOT_CONVERGED, say, with_flags
from fastopt.result import ConvergenceWarning

_EPILOG = (
    f"`fastopt COMMAND --help` lists a command's options. The exit code is 0 for success, {FAILED} for a failure, "
    f"{MISUSED} for wrong usage, and {NOT_CONVERGED} for a fit that did not converge."
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # "-1=5" and "-1e-3" are values, not options

    def error(self, message: str) -> NoReturn:
        say(f"{message} (see `{self.prog} --help`)")
        self.exit(MISUSED)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="fastopt", description="Fast, certified solvers for sparse linear models.", epilog=_EPILOG)
    parser.add_argument("--version", action="version", version=f"fastopt {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in fit, predict, compare, convert, demo:
        command.register(commands)
    parsed = parser.parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", ConvergenceWarning)
            warnings.showwarning = lambda message, *_, **__: say(with_flags(f"warning: {message}"))
            code = parsed.run(parsed)
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # as under `head`. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as fault:
        say(f"{fault.filename}: {fault.strerror}" if fault.filename else str(fault))
    except MemoryError as fault:
        say(f"out of memory ({fault}); data that `fastopt convert` has mapped need not fit in it")
    except (ValueError, TypeError, ImportError, RuntimeError) as fault:  # the last two, for a missing package or GPU
        say(str(fault))
    except KeyboardInterrupt:
        return INTERRUPTED
    return FAILED
