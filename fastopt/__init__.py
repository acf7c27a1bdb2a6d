"""Fast, certified solvers for large sparse empirical risk minimisation."""

from fastopt import datasets
from fastopt.driver import solve
from fastopt.losses import EpsilonInsensitive, Huber, Quantile
from fastopt.many import ManyResults, MultiOutput, OneVsRest, solve_many
from fastopt.paths import Path, path
from fastopt.penalties import L1, L2, Box, ElasticNet, GroupLasso, L1Ball, L2Ball, Simplex
from fastopt.problem import Problem
from fastopt.result import ConvergenceWarning, History, Result, Status
from fastopt.solvers import CD, SAG, SAGA, SDCA, SVRG, Newton

__version__ = "0.1.0"

__all__ = [
    "CD",
    "L1",
    "L2",
    "SAG",
    "SAGA",
    "SDCA",
    "SVRG",
    "Box",
    "ConvergenceWarning",
    "ElasticNet",
    "EpsilonInsensitive",
    "GroupLasso",
    "History",
    "Huber",
    "L1Ball",
    "L2Ball",
    "ManyResults",
    "MultiOutput",
    "Newton",
    "OneVsRest",
    "Path",
    "Problem",
    "Quantile",
    "Result",
    "Simplex",
    "Status",
    "datasets",
    "path",
    "solve",
    "solve_many",
]
