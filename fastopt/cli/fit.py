"""`fastopt fit`: from a data file to a saved model."""

import argparse
import contextlib
import dataclasses
import time
from typing import Any

import numpy as np

from fastopt.cli.cluster import add_cluster_options, connected, input_files, load_shards
from fastopt.cli.inputs import add_data_options, load
from fastopt.cli.output import NOT_CONVERGED, add_command, check_output, label_text, report, size_of, with_flags
from fastopt.cli.setting import (
    SOLVER_HELP,
    add_problem_options,
    check_penalty_options,
    l1_share,
    parse_solver,
    setting_of,
)
from fastopt.cross_validation import cross_validate
from fastopt.driver import solve
from fastopt.losses import loss_name
from fastopt.many import OneVsRest, solve_many
from fastopt.options import DEVICES, Options
from fastopt.result import Result
from fastopt.saved import Model, save_model


def register(commands: Any) -> None:
    example = "train.svm -o model.fo --penalty l1 --cv 5"
    parser = add_command(commands, "fit", "fit a linear model, and certify it", example, run)
    parser.add_argument("-o", "--output", metavar="MODEL", help="where to save the model")
    add_data_options(parser)
    add_cluster_options(parser)
    add_problem_options(parser).add_argument(
        "--cv", type=int, nargs="?", const=5, metavar="FOLDS", help="choose the strength by cross-validation (5 folds)"
    )
    group = parser.add_argument_group("solving")
    group.add_argument("--solver", type=parse_solver, default="auto", help=f"{SOLVER_HELP} (default: auto)")
    group.add_argument("--tol", type=float, default=Options.tol, help="the relative duality gap (default: %(default)s)")
    group.add_argument(
        "--max-epochs", type=int, metavar="N",
        help="a limit on each solve (default: 10,000; for sgd, a million rows' worth and at least 10, which on large "
        "data needs a looser --tol)",
    )  # fmt: skip
    group.add_argument("--max-seconds", type=float, metavar="S", help="a limit on each solve")
    group.add_argument("--device", choices=DEVICES, default="cpu", help="cuda is an NVIDIA GPU (default: cpu)")
    group.add_argument("--seed", type=int, default=0, help="for the order of the rows, and the folds (default: 0)")
    group.add_argument(
        "--cv-metric", choices=("auto", "loss", "error"), default="auto",
        help="what to minimise on held-out rows (default: the error rate for an SVM, and otherwise the loss)",
    )  # fmt: skip


def run(arguments: argparse.Namespace) -> int:
    check_output(arguments.output, *input_files(arguments), arguments.labels, arguments.weights)
    check_penalty_options(arguments)
    given = vars(arguments) | {"n_threads": arguments.threads}
    names = "tol", "seed", "max_epochs", "max_seconds", "n_threads", "progress", "device"
    options = {name: given[name] for name in names if given[name] is not None}
    Options.of(options, "fit")
    with connected(arguments.scheduler) if arguments.scheduler else contextlib.nullcontext():
        return _fit(arguments, options)


def _fit(arguments: argparse.Namespace, options: dict[str, Any]) -> int:
    began = time.perf_counter()
    data = load_shards(arguments) if arguments.scheduler else load(arguments)
    loaded = time.perf_counter()
    problem, classes, columns, strength, n_entries = setting_of(arguments, data)
    size, size_in_words = size_of(data.X, n_entries)
    facts: dict[str, Any] = size | {"index_base": data.index_base, "classes": classes}
    lines = {"data": f"{size_in_words}, read in {loaded - began:.2f} s"}
    if classes is not None:
        shown = " ".join(map(label_text, classes[:10].tolist())) + f" ... ({classes.size:,})" * (classes.size > 10)
        lines["labels"] = shown + ", one against the rest" * isinstance(problem, OneVsRest)

    fit: Any
    if arguments.cv is not None:
        choice = cross_validate(problem, arguments.solver, folds=arguments.cv, metric=arguments.cv_metric, **options)
        share = l1_share(arguments) or 1.0  # a path's strength is that of the L1 part
        fit, strength = choice.result, choice.strength / share
        facts["cross_validation"] = {
            "folds": arguments.cv, "metric": choice.metric, "strengths": choice.strengths / share, "mean": choice.mean,
            "standard_error": choice.standard_error,
        }  # fmt: skip
        tried = f"the best of {choice.strengths.size} strengths over {arguments.cv} folds"
        lines["held out"] = f"{choice.metric} {np.nanmin(choice.mean):.6g}, {tried}"
    elif isinstance(problem, OneVsRest):
        fit = solve_many(problem, arguments.solver, **options)
    else:
        fit = solve(problem, arguments.solver, **options)
    model = Model(dataclasses.replace(fit, classes=classes), data.n_features, data.index_base, columns=columns)
    seconds = {"read_seconds": loaded - began, "fit_seconds": time.perf_counter() - loaded}

    notes = {"penalty": arguments.penalty, "strength": strength, "l1_ratio": l1_share(arguments)}
    if arguments.output:
        save_model(arguments.output, model, notes=notes)
    loss, n_nonzero = loss_name(arguments.loss), int(np.count_nonzero(fit.coef))
    ending, ending_in_words = outcome(*model.results)
    facts |= {"loss": loss, **notes, **ending, "nonzeros": n_nonzero, **seconds, "model": arguments.output}
    penalty = "no penalty" if arguments.penalty == "none" else f"coefficients in {arguments.penalty}"
    penalty = penalty if strength is None else f"{arguments.penalty} penalty of strength {strength:.6g}"
    lines |= {"problem": f"{loss} loss, {penalty}", **ending_in_words}
    lines["solver"] += f", {seconds['fit_seconds']:.2f} s"
    kept = f"saved to {label_text(arguments.output)}" if arguments.output else "not saved (use -o MODEL)"
    lines["model"] = f"{n_nonzero:,} nonzero coefficients, {kept}"
    report(arguments, facts, lines)
    return 0 if fit.converged else NOT_CONVERGED


def outcome(*results: Result) -> tuple[dict[str, Any], dict[str, str]]:
    """How a fit ended, as facts and in words. Over many targets these are sums, and the status of the worst."""
    worst, solver = min(results, key=lambda result: result.converged), "/".join(sorted({r.solver for r in results}))
    objective, gap, passes = np.sum([(r.objective, r.gap, r.history.passes[-1]) for r in results], axis=0)
    facts = {"solver": solver, "passes": passes, "objective": objective, "gap": gap}
    lines = {"solver": f"{solver}, {passes:.0f} passes", "objective": f"{objective:.9g}"}
    lines["gap"] = f"{gap:.1e} ({with_flags(worst.status.message)})"
    return facts | {"status": worst.status, "converged": worst.converged}, lines
