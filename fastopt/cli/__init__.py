"""The `fastopt` command."""

import argparse
import sys
from collections.abc import Sequence

from fastopt import __version__
from fastopt.cli import demo


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fastopt", description="Fast, certified solvers for sparse linear models.")
    parser.add_argument("--version", action="version", version=f"fastopt {__version__}")
    demo.register(parser.add_subparsers(required=True, metavar="COMMAND"))
    parsed = parser.parse_args(arguments)
    try:
        return parsed.run(parsed)
    except (ValueError, MemoryError) as fault:
        print(f"fastopt: {fault}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
