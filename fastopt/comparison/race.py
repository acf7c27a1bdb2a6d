"""Run each solver under a clock that leaves out compilation and monitoring."""

import contextlib
import dataclasses
import inspect
import math
import numbers
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from fastopt.checks import MAX_MAGNITUDE, as_numbers, checked_count, checked_number
from fastopt.comparison.report import Comparison, Trace, environment
from fastopt.driver import solve
from fastopt.elementary import EPSILON
from fastopt.progress import Progress
from fastopt.result import ConvergenceWarning, Result
from fastopt.solvers.base import Solver

Entrant = str | Solver | Callable[..., Any]

MAX_SEEDS = 10_000
# The optimum is found this much more accurately than anything that is timed.
_SHARPER = 1e-3
# By default, a run may take this many times as long as finding the optimum did.
_PATIENCE = 10
_TOLERANCES = [10.0**-k for k in range(1, 15)]


def compare(
    problem: Any,
    solvers: Iterable[Entrant] | Mapping[str, Entrant],
    *,
    seeds: int | Iterable[int] = 3,
    accuracies: Iterable[float] = (1e-2, 1e-4, 1e-6),
    optimum: float | None = None,
    max_seconds: float | None = None,
    max_epochs: int | None = None,
    n_threads: int | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Measure the time and the passes that each solver takes to bring (F − F*)/F* down to each accuracy.

    Args:
        problem: Anything that `solve` takes.
        solvers: Names, settings or functions; or a dict of them by label. A function is called with the problem, and
            returns `coef` or `(coef, intercept)`. It is also given any of these that it has a parameter for: `seed`;
            `report(coef, intercept, passes=None)`, to call as it goes, off the clock, until that returns True; or
            `tol`, in which case it is run afresh at 0.1, 0.01 and so on.
        seeds: How many runs of each, or their seeds.
        accuracies: Relative errors. A run ends at the least.
        optimum: F*, if it is known. By default `auto` finds it, a thousand times more accurately.
        max_seconds: The limit on each run. By default, ten times what finding F* took, and at least a second.
        max_epochs: Another limit on the runs of fastopt's solvers.
        n_threads: As for `solve`.
        progress: As for `solve`.
    """
    entrants = _labelled(solvers)
    if isinstance(seeds, numbers.Integral):
        seeds = range(checked_count(seeds, "seeds", 1, MAX_SEEDS))
    seeds = [checked_count(seed, "each seed") for seed in np.ravel(list(seeds))]  # type: ignore[arg-type]
    levels = [accuracies] if isinstance(accuracies, numbers.Real) else accuracies
    goals = sorted({checked_number(level, "each accuracy", 0, 1, strict=True) for level in levels}, reverse=True)
    if not (entrants and seeds and goals):
        raise ValueError("compare needs at least one solver, one seed and one accuracy")
    limits = {} if max_epochs is None else {"max_epochs": max_epochs}
    traces: dict[str, list[Trace]] = {label: [] for label in entrants}
    with contextlib.closing(Progress(progress)) as bar:
        race = _Race(problem, goals[-1], n_threads, limits)
        for entrant in entrants.values():  # a solver that cannot take the problem says so before the wait
            if not _is_outside(entrant):
                race.solve(entrant, max_epochs=2, max_seconds=max_seconds)
        race.find_optimum(optimum, max_seconds)
        # The first round compiles, and is thrown away. Taking turns spreads any drift in the machine's speed.
        turns = [(label, seed) for seed in [seeds[0], *seeds] for label in entrants]
        for turn, (label, seed) in enumerate(turns):
            bar.show("comparing", turn / len(turns), f"{label}, seed {seed}")
            trace = race.run(entrants[label], seed)
            if turn >= len(entrants):
                traces[label].append(trace)
    if optimum is None:
        race.optimum = min(race.optimum, *(run.objective.min() for runs in traces.values() for run in runs))
    return Comparison(repr(problem), tuple(goals), race.optimum, race.scale, traces, environment(n_threads))


def _is_outside(entrant: Any) -> bool:
    return callable(entrant) and not isinstance(entrant, Solver)


def _labelled(solvers: Any) -> dict[str, Any]:
    if isinstance(solvers, Mapping):
        return {str(label): entrant for label, entrant in solvers.items()}
    entrants: dict[str, Any] = {}
    for entrant in [solvers] if isinstance(solvers, str) or not isinstance(solvers, Iterable) else solvers:
        if isinstance(entrant, type) and issubclass(entrant, Solver):
            raise TypeError(f"solvers must hold settings such as {entrant.__name__}(), not their class")
        label = name = _name_of(entrant)
        for copy in range(2, len(entrants) + 2):
            label = f"{name} #{copy}" if label in entrants else label
        entrants[label] = entrant
    return entrants


def _name_of(entrant: Any) -> str:
    if isinstance(entrant, Solver) and dataclasses.is_dataclass(entrant):
        settings = [(field, getattr(entrant, field.name)) for field in dataclasses.fields(entrant)]
        changed = ", ".join(f"{field.name}={value}" for field, value in settings if np.any(value != field.default))
        return f"{entrant.name}({changed})" if changed else entrant.name
    function = getattr(entrant, "func", entrant)  # of a partial
    return entrant if isinstance(entrant, str) else getattr(function, "__name__", type(entrant).__name__)


class _Race:
    def __init__(self, problem: Any, goal: float, n_threads: int | None, limits: dict[str, Any]) -> None:
        self._problem, self._goal, self._n_threads, self._limits = problem, goal, n_threads, limits
        self.optimum = self.scale = self._max_seconds = self._tol = math.nan
        self._floor = -math.inf  # an objective below this disproves the optimum that was given

    def solve(self, solver: Any = "auto", **options: Any) -> Result:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            return solve(self._problem, solver, n_threads=self._n_threads, progress=False, **options)

    def find_optimum(self, known: float | None, max_seconds: float | None) -> None:
        best, tol = self.solve(max_epochs=2), max(self._goal * _SHARPER, 1e-14)
        if not math.isfinite(best.objective):
            raise ValueError(f"compare needs the objective's value, but it is {best.objective}")
        if known is None or max_seconds is None:
            best = self.solve(tol=tol)
        self.optimum = best.objective if known is None else checked_number(known, "optimum", -math.inf)
        start = abs(best.history.objective[0])
        is_exact_fit = abs(self.optimum) <= EPSILON * start
        self.scale = (start or 1.0) if is_exact_fit else abs(self.optimum)
        if known is not None:
            self._floor = self.optimum - max(self._goal, 1e-12) * self.scale
            self._is_there(best.objective)
        if known is None and not best.converged and not best.gap <= self._goal * self.scale / 10:
            message = f"errors are measured from a point that may not be the optimum: {best.status.message}"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        # A gap bounds the error, so a run cannot certify the goal before reaching it. Other tests can.
        self._tol = self._goal if math.isfinite(best.gap) else tol
        patient = max(_PATIENCE * best.history.seconds[-1], 1.0)
        self._max_seconds = patient if max_seconds is None else checked_number(max_seconds, "max_seconds")

    def _is_there(self, objective: float) -> bool:
        if objective < self._floor:
            raise ValueError(f"optimum={self.optimum} is not the least objective, since a solver reached {objective}")
        return bool(objective - self.optimum <= self._goal * self.scale)

    def run(self, entrant: Any, seed: int) -> Trace:
        if _is_outside(entrant):
            return self._run_outside(entrant, seed)
        result = self.solve(
            entrant, seed=seed, tol=self._tol, max_seconds=self._max_seconds, **self._limits,
            callback=lambda so_far: self._is_there(so_far.objective),
        )  # fmt: skip
        history, ending = result.history, "reached" if self._is_there(result.objective) else result.status.value
        return Trace(seed, ending, history.net_seconds, history.passes, history.objective)

    def _objective(self, model: Any) -> float:
        if isinstance(model, Result):
            model = model.coef, model.intercept
        coef, intercept = model if isinstance(model, tuple) and len(model) == 2 else (model, None)
        for part in coef, 0 if intercept is None else intercept:
            if not (np.abs(as_numbers(part, "a solver's coef or (coef, intercept)")) <= MAX_MAGNITUDE).all():
                return math.inf  # it diverged, which need not end the others' runs
        if (shape := getattr(self._problem, "score_shape", None)) is None:  # not a linear model
            return self.solve(warm_start=coef, max_epochs=0).objective
        intercept = np.zeros(shape) if intercept is None else intercept
        if not shape:  # as scikit-learn holds them
            coef, intercept = np.ravel(coef), np.squeeze(intercept)
        self._problem.point_at(coef, intercept, "an outside solver")  # for the name in its errors
        return self.solve(warm_start=(coef, intercept), max_epochs=0).objective

    def _run_outside(self, function: Callable[..., Any], seed: int) -> Trace:
        points: list[tuple[float, float, float]] = []
        began = 0.0

        def report(coef: Any, intercept: Any = None, passes: float | None = None) -> bool:
            nonlocal began
            seconds = time.perf_counter() - began
            objective = self._objective(coef if intercept is None else (coef, intercept))
            points.append((seconds, math.nan if passes is None else passes, objective))
            began = time.perf_counter() - seconds
            return self._is_there(objective) or seconds >= self._max_seconds

        wanted = inspect.signature(function).parameters
        for tol in _TOLERANCES if "tol" in wanted and "report" not in wanted else [self._goal * _SHARPER]:
            offered = {"seed": seed, "tol": tol, "report": report}
            arguments = {name: value for name, value in offered.items() if name in wanted}
            began = time.perf_counter()
            model = function(self._problem, **arguments)
            if model is not None and report(model):
                break
        if not points:
            raise TypeError(f"{_name_of(function)} must return coef or (coef, intercept), or call report")
        seconds, passes, objective = np.array(points).T
        late = "max_seconds" if seconds[-1] >= self._max_seconds else "returned"
        return Trace(seed, "reached" if self._is_there(objective.min()) else late, seconds, passes, objective)
