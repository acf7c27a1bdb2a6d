"""`fastopt compare`: race solvers on a data file."""

import argparse
import contextlib
import importlib.util
import os
from typing import Any

from fastopt.cli.inputs import add_data_options, load
from fastopt.cli.output import add_command, check_output
from fastopt.cli.setting import SOLVER_HELP, add_problem_options, check_penalty_options, parse_solver, setting_of
from fastopt.comparison import compare
from fastopt.files.atomic import replacing
from fastopt.many import OneVsRest
from fastopt.solvers import SOLVERS

_PICTURES = (".png", ".svg", ".pdf")


def register(commands: Any) -> None:
    summary = "measure the time and passes that solvers take to reach each accuracy"
    parser = add_command(commands, "compare", summary, "train.svm --solvers saga svrg sdca --plot race.png", run)
    parser.add_argument("-o", "--output", metavar="FILE", help="write every run, the versions and the hardware as JSON")
    parser.add_argument("--plot", metavar="FILE", help=f"draw error against time and passes ({', '.join(_PICTURES)})")
    add_data_options(parser)
    add_problem_options(parser)
    group = parser.add_argument_group("race")
    group.add_argument(
        "--solvers", type=parse_solver, nargs="+", metavar="SOLVER",
        help=f"{SOLVER_HELP} (default: all that can take the problem)",
    )  # fmt: skip
    group.add_argument("--seeds", type=int, default=3, metavar="N", help="runs of each solver (default: %(default)s)")
    group.add_argument(
        "--accuracies", type=float, nargs="+", default=[1e-2, 1e-4, 1e-6], metavar="E",
        help="relative errors in the objective (default: 1e-2 1e-4 1e-6)",
    )  # fmt: skip
    group.add_argument("--max-seconds", type=float, metavar="S", help="a run's limit (default: 10 times auto's time)")
    group.add_argument("--max-epochs", type=int, metavar="N", help="another limit on each run")


def run(arguments: argparse.Namespace) -> int:
    for path in arguments.output, arguments.plot:
        check_output(path, arguments.data, arguments.labels, arguments.weights)
    check_penalty_options(arguments)
    if arguments.plot:
        if not arguments.plot.lower().endswith(_PICTURES):
            raise ValueError(f"the name of the plot must end in one of {', '.join(_PICTURES)}")
        if arguments.output and os.path.realpath(arguments.output) == os.path.realpath(arguments.plot):
            raise ValueError("--plot and --output must be different files")
        if importlib.util.find_spec("matplotlib") is None:
            raise ValueError("--plot needs Matplotlib: pip install matplotlib")
    problem = setting_of(arguments, load(arguments)).problem
    if isinstance(problem, OneVsRest):
        raise ValueError(f"compare takes one problem, but there are {len(problem)} labels; give --loss multinomial")
    able = [name for name, solver in SOLVERS.items() if not solver.objection(problem.loss, problem.regulariser)]
    options = {name: getattr(arguments, name) for name in ("seeds", "accuracies", "max_seconds", "max_epochs")}
    race = compare(
        problem, arguments.solvers or able, n_threads=arguments.threads, progress=arguments.progress, **options
    )
    with contextlib.ExitStack() as stack:  # so that a failure in either file changes neither
        if arguments.plot:
            from matplotlib.figure import Figure  # pyplot would look for a display

            figure = Figure(figsize=(10, 4), layout="constrained")
            race.plot(figure.subplots(1, 2, sharey=True))
            figure.savefig(file := stack.enter_context(replacing(arguments.plot)), format=arguments.plot[-3:].lower())
            file.flush()
        text = race.to_json(arguments.output)
    heading = f"{race.problem}\noptimum {race.optimum:.9g}; medians of {arguments.seeds} runs"
    print(text if arguments.json else f"{heading}\n{race}")
    return 0
