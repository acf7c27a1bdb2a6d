"""Penalties: formulas in the coefficients, which know nothing of the data."""

from fastopt.penalties.custom import CustomPenalty
from fastopt.penalties.groups import GroupLasso
from fastopt.penalties.protocol import Penalty, check_penalty
from fastopt.penalties.separable import L1, L2, Box, ElasticNet
from fastopt.penalties.sets import L1Ball, L2Ball, Simplex

__all__ = [
    "L1",
    "L2",
    "Box",
    "CustomPenalty",
    "ElasticNet",
    "GroupLasso",
    "L1Ball",
    "L2Ball",
    "Penalty",
    "Simplex",
    "check_penalty",
]
