"""Fast, certified solvers for large sparse empirical risk minimisation."""

from fastopt import datasets, online, theory
from fastopt.checker import verify_loss
from fastopt.comparison import Comparison, compare
from fastopt.cross_validation import CrossValidation, cross_validate
from fastopt.driver import solve, steps
from fastopt.elementary import xlogx
from fastopt.evaluation import Evaluator
from fastopt.files.dataset import Dataset
from fastopt.files.mapped import convert_libsvm, read_mapped, write_mapped
from fastopt.files.reader import read_libsvm, read_libsvm_chunks
from fastopt.files.shards import read_libsvm_dask
from fastopt.files.writer import write_libsvm
from fastopt.games import GameResult, solve_game
from fastopt.losses import CustomLoss, EpsilonInsensitive, Huber, Quantile, SquaredEpsilonInsensitive
from fastopt.many import ManyResults, MultiOutput, OneVsRest, solve_many
from fastopt.mirror_maps import CustomMap, Entropy, Euclidean, MirrorMap
from fastopt.objectives import FiniteSum, Objective, StochasticObjective
from fastopt.paths import Path, path
from fastopt.penalties import L1, L2, Box, ElasticNet, GroupLasso, L1Ball, L2Ball, Simplex
from fastopt.penalties.custom import SeparablePenalty, VectorPenalty, verify_penalty
from fastopt.problem import Problem
from fastopt.result import ConvergenceWarning, History, Result, Status
from fastopt.saved import Model, load_model, save_model
from fastopt.schedules import Decay, FixedHorizon, StronglyConvex
from fastopt.scipy_method import ScipyMethod
from fastopt.solvers import CD, FISTA, GD, PDHG, SAG, SAGA, SDCA, SGD, SVRG, Mirror, Newton, Subgradient
from fastopt.streams import Stream

__version__ = "0.1.0"

__all__ = [
    "CD",
    "FISTA",
    "GD",
    "L1",
    "L2",
    "PDHG",
    "SAG",
    "SAGA",
    "SDCA",
    "SGD",
    "SVRG",
    "Box",
    "Comparison",
    "ConvergenceWarning",
    "CrossValidation",
    "CustomLoss",
    "CustomMap",
    "Dataset",
    "Decay",
    "ElasticNet",
    "Entropy",
    "EpsilonInsensitive",
    "Euclidean",
    "Evaluator",
    "FiniteSum",
    "FixedHorizon",
    "GameResult",
    "GroupLasso",
    "History",
    "Huber",
    "L1Ball",
    "L2Ball",
    "ManyResults",
    "Mirror",
    "MirrorMap",
    "Model",
    "MultiOutput",
    "Newton",
    "Objective",
    "OneVsRest",
    "Path",
    "Problem",
    "Quantile",
    "Result",
    "ScipyMethod",
    "SeparablePenalty",
    "Simplex",
    "SquaredEpsilonInsensitive",
    "Status",
    "StochasticObjective",
    "Stream",
    "StronglyConvex",
    "Subgradient",
    "VectorPenalty",
    "compare",
    "convert_libsvm",
    "cross_validate",
    "datasets",
    "load_model",
    "online",
    "path",
    "read_libsvm",
    "read_libsvm_chunks",
    "read_libsvm_dask",
    "read_mapped",
    "save_model",
    "solve",
    "solve_game",
    "solve_many",
    "steps",
    "theory",
    "verify_loss",
    "verify_penalty",
    "write_libsvm",
    "write_mapped",
    "xlogx",
]
