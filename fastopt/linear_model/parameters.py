"""scikit-learn's parameters, in the engine's terms."""

import math
import numbers
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from fastopt.checks import check_choice, checked_count, checked_flag, checked_number
from fastopt.penalties import ElasticNet
from fastopt.solvers import SOLVERS
from fastopt.solvers.base import Solver
from fastopt.threads import MAX_THREADS, Threads

# All of scikit-learn's solvers seek the same optimum, so each name stands for the nearest of ours.
_NEAREST = {
    **dict.fromkeys(["newton-cg", "newton-cholesky"], "newton"),
    **dict.fromkeys(["newton-cd", "newton-cd-gram"], "cd"),
    **dict.fromkeys(["lbfgs", "liblinear", "cholesky", "svd", "lsqr", "sparse_cg"], "auto"),
    **dict.fromkeys(["highs", "highs-ds", "highs-ipm", "interior-point", "revised simplex"], "auto"),
}


def our_solver(solver: Any, dual: Any = "auto", has_l1: bool = False) -> str | Solver:
    if not isinstance(solver, Solver):
        check_choice(solver, "solver", [*SOLVERS, *_NEAREST])
        solver = _NEAREST.get(solver, solver)
    if dual == "auto":
        return solver
    dual, name = checked_flag(dual, "dual, if not 'auto',"), getattr(solver, "name", solver)
    if name == "auto":
        return "sdca" if dual else "cd" if has_l1 else "newton"
    if dual != (name == "sdca"):
        raise ValueError(f"dual={dual} contradicts the solver {name!r}; leave dual='auto'")
    return solver


def seed_of(random_state: Any) -> int:
    if isinstance(random_state, numbers.Integral):
        return checked_count(random_state, "random_state")
    if not (random_state is None or isinstance(random_state, np.random.RandomState)):
        raise TypeError(f"random_state must be an integer, a RandomState or None, not {random_state!r}")
    return int(check_random_state(random_state).randint(2**31 - 1))


def threads_of(n_jobs: Any) -> int | None:
    """As in joblib, −1 is all the cores and −2 all but one."""
    if n_jobs is None or checked_count(n_jobs, "n_jobs", -MAX_THREADS, MAX_THREADS) == -1:
        return None
    if not n_jobs:
        raise ValueError("n_jobs must not be 0")
    return n_jobs if n_jobs > 0 else max(1, Threads.of(None).lanes + 1 + n_jobs)


def inverse_of(C: Any, name: str = "C") -> float:
    return 0.0 if isinstance(C, float) and math.inf == C else 1 / checked_number(C, name, strict=True)


def mixed_penalty(strength: float, l1_ratio: Any, positive: Any = False) -> ElasticNet:
    share = checked_number(l1_ratio, "l1_ratio", 0, 1)
    lower = 0.0 if checked_flag(positive, "positive") else -math.inf
    return ElasticNet(l1=strength * share, l2=strength * (1 - share), lower=lower)


def check_only(value: Any, name: str, only: Any, reason: str) -> None:
    """Refuse a parameter's other values, which we could not honour."""
    if not (value is only or (np.isscalar(value) and value == only)):
        raise ValueError(f"{name}={value!r} is not supported, because {reason}; leave {name}={only!r}")


def check_intercept_scaling(value: Any) -> None:
    check_only(value, "intercept_scaling", 1, "the intercept is never penalised")
