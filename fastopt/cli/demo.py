"""`fastopt demo`: solve a large generated problem."""

import argparse
import time
from typing import Any

from fastopt import L2, Problem, datasets, solve
from fastopt.solvers import SOLVERS


def register(commands: Any) -> None:
    summary = "solve a large generated sparse logistic regression"
    parser = commands.add_parser("demo", help=summary, description=summary)
    parser.add_argument("--rows", type=int, default=300_000, help="default: %(default)s")
    parser.add_argument("--columns", type=int, default=50_000, help="default: %(default)s")
    parser.add_argument("--solver", choices=SOLVERS, default="auto", help="default: %(default)s")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    X = datasets.documents(arguments.rows, arguments.columns)
    y = datasets.planted_targets(X, "logistic")
    print(f"problem    L2 logistic regression, {X.shape[0]:,} x {X.shape[1]:,}, {X.nnz:,} nonzeros", flush=True)
    for label, note in ("first run", " (compiles the kernels, or loads them from disk)"), ("time", ""):
        began = time.perf_counter()
        result = solve(Problem(X, y, "logistic", L2(1 / y.size)), arguments.solver)
        print(f"{label:<10} {time.perf_counter() - began:.2f} s{note}", flush=True)
    print(f"solver     {result.solver}, {result.history.passes[-1]:.0f} passes")
    print(f"objective  {result.objective:.9f}")
    print(f"gap        {result.gap:.1e} ({result.status.message})")
    return 0 if result.converged else 3
