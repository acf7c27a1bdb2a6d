"""`fastopt demo`: solve a large generated problem."""

import argparse
import time
from typing import Any

from fastopt import datasets
from fastopt.cli.fit import outcome
from fastopt.cli.output import NOT_CONVERGED, add_command, report, size_of
from fastopt.cli.setting import SOLVER_HELP, parse_solver
from fastopt.driver import solve
from fastopt.penalties import L2
from fastopt.problem import Problem


def register(commands: Any) -> None:
    summary = "solve a large generated sparse logistic regression"
    parser = add_command(commands, "demo", summary, "--rows 100000 --solver saga", run)
    parser.add_argument("--rows", type=int, default=300_000, help="default: %(default)s")
    parser.add_argument("--columns", type=int, default=50_000, help="default: %(default)s")
    parser.add_argument("--solver", type=parse_solver, default="auto", help=f"{SOLVER_HELP} (default: auto)")


def run(arguments: argparse.Namespace) -> int:
    X = datasets.documents(arguments.rows, arguments.columns)
    y, (size, size_in_words), seconds = datasets.planted_targets(X, "logistic"), size_of(X), {}
    if not arguments.json:
        print(f"problem    L2 logistic regression, {size_in_words}", flush=True)
    for name in "first_seconds", "seconds":
        began = time.perf_counter()
        result = solve(Problem(X, y, "logistic", L2(1 / y.size)), arguments.solver, progress=arguments.progress)
        seconds[name] = time.perf_counter() - began
    facts, lines = outcome(result)
    first = f"{seconds['first_seconds']:.2f} s (compiles the kernels, or loads them from disk)"
    report(arguments, size | seconds | facts, {"first run": first, "time": f"{seconds['seconds']:.2f} s"} | lines)
    return 0 if result.converged else NOT_CONVERGED
