"""The problem and the solvers that a command line describes."""

import argparse
import dataclasses
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastopt.checks import MAX_MAGNITUDE, checked_number, checked_vector, is_dask, normalised_weights
from fastopt.cli.cluster import blocks_on
from fastopt.cli.inputs import as_numeric, classes_in, read_column, value_of
from fastopt.cli.output import label_text
from fastopt.data.blocks import BlockMatrix
from fastopt.data.validation import canonical_rows
from fastopt.files.dataset import Dataset, only_columns
from fastopt.jit import Floats, Integers
from fastopt.losses import LOSSES, loss_name, resolve_loss
from fastopt.losses.protocol import Loss, Targets, targets
from fastopt.many import OneVsRest, coded_labels
from fastopt.narrowing import columns_worth_keeping
from fastopt.penalties import L1, L2, Box, ElasticNet, L1Ball, L2Ball, Penalty, Simplex
from fastopt.problem import Problem
from fastopt.remote.recipes import is_remote
from fastopt.remote.vectors import looked_up, masses_of
from fastopt.solvers import SOLVERS
from fastopt.solvers.base import Solver

_WITH_STRENGTH = ("l2", "l1", "elasticnet")
_SETS = {"l1ball": L1Ball, "l2ball": L2Ball, "simplex": Simplex}
SOLVER_HELP = f"{', '.join(SOLVERS)}; with settings as in svrg:step=0.1,sampling=importance"


class Setting(NamedTuple):
    problem: Problem | OneVsRest
    classes: NDArray[Any] | None  # the labels as the data has them
    columns: Integers | None  # those that the problem has, if not all
    strength: float | None
    n_entries: int


def add_problem_options(parser: Any) -> Any:
    """Return the group of options that set the strength, of which only one may be given."""
    group = parser.add_argument_group("problem", "minimise the weighted mean loss plus the penalty")
    group.add_argument(
        "--loss", type=parse_loss, default="logistic",
        help=f"{', '.join(LOSSES)}; with a parameter as in quantile:0.9. A two-class loss fits more labels one against "
        "the rest (default: %(default)s)",
    )  # fmt: skip
    group.add_argument(
        "--penalty", type=parse_penalty, default="l2",
        help="l2, l1, elasticnet, none, or a constraint: l1ball:RADIUS, l2ball:RADIUS, simplex[:TOTAL] (default: l2)",
    )  # fmt: skip
    strength = group.add_mutually_exclusive_group()
    strength.add_argument("--strength", type=float, metavar="A", help="A|w|^2/2, or A|w|_1 (default: that of -C 1)")
    strength.add_argument("-C", type=float, help="as in LIBLINEAR: a strength of 1/(C * the sum of the weights)")
    group.add_argument("--l1-ratio", type=float, metavar="R", help="L1's share of an elastic net's strength (0.5)")
    group.add_argument("--non-negative", action="store_true", help="keep every coefficient at 0 or above")
    group.add_argument("--no-intercept", action="store_true", help="by default there is one, and it is not penalised")
    group.add_argument("--standardize", action="store_true", help="penalise as if each column had unit variance")
    group.add_argument("--weights", metavar="FILE", help="a weight for each row: one a line, or a .npy file")
    group.add_argument("--class-weights", metavar="W", help="'balanced', or pairs label=weight as in 1=5,-1=0.5")
    return strength


def _parse(text: str, known: dict[str, Any], what: str) -> tuple[Any, list[str]]:
    name, _, settings = text.partition(":")
    if name not in known:
        raise argparse.ArgumentTypeError(f"there is no {what} {name!r}; choose from {', '.join(known)}")
    return known[name], settings.split(",") if settings else []


def _value(text: str) -> Any:
    return {"true": True, "false": False, "none": None}.get(text.lower(), value_of(text))


def parse_loss(text: str) -> Loss:
    kind, parameters = _parse(text, LOSSES, "loss")
    if len(parameters) > len(kind._fields):
        raise argparse.ArgumentTypeError(f"{text!r} has more parameters than that loss takes")
    try:
        return resolve_loss(kind(*map(_value, parameters)))
    except (TypeError, ValueError) as fault:
        raise argparse.ArgumentTypeError(str(fault)) from None


def parse_penalty(text: str) -> str:
    _constraint(text)
    return text


def _constraint(text: str) -> Penalty | None:
    """The set that this names, or None for another penalty."""
    kind, sizes = _parse(text, dict.fromkeys((*_WITH_STRENGTH, "none")) | _SETS, "penalty")
    if kind is None and ":" in text:
        raise argparse.ArgumentTypeError(f"{text!r} has a parameter, which only a constraint takes; see --strength")
    if kind and len(sizes) != 1 and (sizes or kind is not Simplex):
        raise argparse.ArgumentTypeError(f"{text!r} needs one size, as in {text.partition(':')[0]}:2.5")
    try:
        return kind and kind(*map(_value, sizes))
    except (TypeError, ValueError) as fault:
        raise argparse.ArgumentTypeError(str(fault)) from None


def parse_solver(text: str) -> Solver:
    solver, pairs = _parse(text, SOLVERS, "solver")
    settings = {name: _value(value) for name, _, value in (pair.partition("=") for pair in pairs)}
    names = [field.name for field in dataclasses.fields(solver)]
    try:
        if unknown := settings.keys() - names:
            raise ValueError(f"{solver.name} has no setting {min(unknown)!r}; it takes {', '.join(names) or 'none'}")
        return dataclasses.replace(solver, **settings)
    except (TypeError, ValueError) as fault:
        raise argparse.ArgumentTypeError(str(fault)) from None


def check_penalty_options(arguments: argparse.Namespace) -> None:
    given = [arguments.strength, arguments.C, getattr(arguments, "cv", None)]
    if arguments.penalty not in _WITH_STRENGTH and any(option is not None for option in given):
        raise ValueError(f"--penalty {arguments.penalty} has no strength to set or choose")
    if arguments.non_negative and isinstance(_constraint(arguments.penalty), L1Ball | L2Ball):
        raise ValueError(f"--non-negative cannot be combined with --penalty {arguments.penalty}")
    if arguments.penalty != "elasticnet" and arguments.l1_ratio is not None:
        raise ValueError("--l1-ratio needs --penalty elasticnet")


def setting_of(arguments: argparse.Namespace, data: Dataset) -> Setting:
    y: NDArray[Any]
    (X, y), loss, classes = data, arguments.loss, None
    if is_dask(X):
        X, y = BlockMatrix.of(X, y=y)
    if not (n_entries := X.n_entries if is_remote(X) else X.nnz):
        raise ValueError(f"{arguments.data} has labels but no features")
    if (columns := columns_worth_keeping(X, _penalty(arguments, 1.0))) is not None:  # as of hashed features
        X, y = blocks_on(columns, data) if is_remote(X) else (only_columns(canonical_rows(X), columns), y)
    weights = X.ones() if is_remote(X) else np.ones(y.size)
    if arguments.weights:
        column = as_numeric(read_column(arguments.weights, y.size), arguments.weights)
        weights = checked_vector(column, "--weights", y.shape)
        normalised_weights(weights, y.size)
    if targets(loss) in (Targets.SIGNS, Targets.CLASSES):
        classes, y, weights = _coded(y, weights, arguments.class_weights, loss)
    elif arguments.class_weights:
        raise ValueError(f"--class-weights needs a loss on labels, not the {loss_name(loss)} loss")
    elif not is_remote(y):
        y = as_numeric(y, arguments.labels)
    strength = arguments.strength
    if strength is None:
        strength = 1 / checked_number(1 if arguments.C is None else arguments.C, "C", strict=True) / weights.sum()
    options = {"fit_intercept": not arguments.no_intercept, "standardize": arguments.standardize}
    kind = OneVsRest if targets(loss) is Targets.SIGNS and len(classes) > 2 else Problem  # type: ignore[arg-type]
    problem = kind(X, y, loss, _penalty(arguments, strength), sample_weight=weights, **options)
    strength = float(strength) if arguments.penalty in _WITH_STRENGTH else None
    return Setting(problem, classes, columns, strength, n_entries)


def l1_share(arguments: argparse.Namespace) -> float:
    ratio = checked_number(0.5 if arguments.l1_ratio is None else arguments.l1_ratio, "--l1-ratio", 0, 1)
    return {"elasticnet": ratio, "l1": 1.0}.get(arguments.penalty, 0.0)


def _penalty(arguments: argparse.Namespace, strength: float) -> Penalty | None:
    bounds = {"lower": 0.0} if arguments.non_negative else {}
    if arguments.penalty not in _WITH_STRENGTH:
        return _constraint(arguments.penalty) or (Box(**bounds) if bounds else None)
    strength, share = checked_number(strength, "--strength", 0, MAX_MAGNITUDE), l1_share(arguments)
    if 0 < share < 1:
        return ElasticNet(l1=strength * share, l2=strength * (1 - share), **bounds)
    return (L1 if share else L2)(strength, **bounds)


def _coded(y: NDArray[Any], weights: Floats, wanted: str | None, loss: Loss) -> tuple[NDArray[Any], Integers, Floats]:
    """The labels that have any weight, each row's place among them, and each row's weight times its class's."""
    labels, codes = coded_labels(y) if is_remote(y) else classes_in(y)
    is_fractional = labels.dtype.kind == "f" and (labels != np.round(labels)).any()
    if labels.size > 2 and (is_fractional or labels.size > max(y.size / 2, 20)):
        raise ValueError(
            f"the {loss_name(loss)} loss takes classes, but the {labels.size:,} different labels look like "
            "measurements; for a regression, give --loss squared or another such loss"
        )
    masses, factors = masses_of(codes, weights, labels.size), np.ones(labels.size)
    if wanted == "balanced":
        np.divide(masses.sum() / np.count_nonzero(masses), masses, out=factors, where=masses > 0)
    elif wanted:
        places = {label_text(label): k for k, label in enumerate(labels.tolist())}
        for label, _, factor in (pair.strip().rpartition("=") for pair in wanted.split(",")):
            if (k := places.get(label, places.get(label_text(_value(label))))) is None:
                known = ", ".join(list(places)[:10]) + ", ..." * (len(places) > 10)
                raise ValueError(f"--class-weights must be 'balanced' or label=weight for the labels {known}")
            factors[k] = checked_number(_value(factor), f"the weight of class {label}", 0, MAX_MAGNITUDE)
    if np.count_nonzero(kept := masses * factors > 0) < 2:
        raise ValueError(f"the {loss_name(loss)} loss needs at least two labels on rows of positive weight")
    return labels[kept], looked_up(np.where(kept, np.cumsum(kept) - 1, 0), codes), weights * looked_up(factors, codes)
