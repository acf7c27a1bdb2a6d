"""Fast, certified solvers for large sparse empirical risk minimisation."""

from fastopt import datasets
from fastopt.driver import solve
from fastopt.losses import EpsilonInsensitive, Huber, Quantile
from fastopt.many import ManyResults, MultiOutput, OneVsRest, solve_many
from fastopt.objectives import FiniteSum, Objective, StochasticObjective
from fastopt.paths import Path, path
from fastopt.penalties import L1, L2, Box, ElasticNet, GroupLasso, L1Ball, L2Ball, Simplex
from fastopt.problem import Problem
from fastopt.result import ConvergenceWarning, History, Result, Status
from fastopt.schedules import Decay, FixedHorizon, StronglyConvex
from fastopt.solvers import CD, FISTA, GD, SAG, SAGA, SDCA, SGD, SVRG, Newton, Subgradient
from fastopt.streams import Stream

__version__ = "0.1.0"

__all__ = [
    "CD",
    "FISTA",
    "GD",
    "L1",
    "L2",
    "SAG",
    "SAGA",
    "SDCA",
    "SGD",
    "SVRG",
    "Box",
    "ConvergenceWarning",
    "Decay",
    "ElasticNet",
    "EpsilonInsensitive",
    "FiniteSum",
    "FixedHorizon",
    "GroupLasso",
    "History",
    "Huber",
    "L1Ball",
    "L2Ball",
    "ManyResults",
    "MultiOutput",
    "Newton",
    "Objective",
    "OneVsRest",
    "Path",
    "Problem",
    "Quantile",
    "Result",
    "Simplex",
    "Status",
    "StochasticObjective",
    "Stream",
    "StronglyConvex",
    "Subgradient",
    "datasets",
    "path",
    "solve",
    "solve_many",
]
