"""Fast, certified solvers for large sparse empirical risk minimisation."""

from fastopt import datasets
from fastopt.driver import solve
from fastopt.losses import EpsilonInsensitive, Huber, Quantile
from fastopt.many import ManyResults, MultiOutput, OneVsRest, solve_many
from fastopt.paths import Path, path
from fastopt.penalties import L1, L2, Box, ElasticNet, GroupLasso
from fastopt.problem import Problem
from fastopt.result import ConvergenceWarning, History, Result, Status
from fastopt.solvers import CD, Newton, SAG, SAGA, SDCA, SVRG

__version__ = "0.1.0"

__all__ = [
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
    "CD",
    "Newton",
    "GroupLasso",
    "History",
    "Huber",
    "Problem",
    "Quantile",
    "Result",
    "Status",
    "solve", "solve_many", "ManyResults", "MultiOutput", "OneVsRest", "Path", "path", "datasets",
]
