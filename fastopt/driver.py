"""`solve`, and what the loop needs to know of a problem with data, and of a user's function."""

import dataclasses
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fastopt.assessment import Assessor
from fastopt.backends.base import Backend
from fastopt.backends.cuda import on_gpu
from fastopt.certificate import Certificate, Iterate
from fastopt.checks import check_type
from fastopt.early_stopping import EarlyStopping
from fastopt.flatness import further_steps, may_hide_a_gain
from fastopt.jit import frozen
from fastopt.loop import Loop
from fastopt.narrowing import Narrowing, outward
from fastopt.objectives import Objective, StochasticObjective
from fastopt.options import Options
from fastopt.penalties.protocol import feasible
from fastopt.problem import Problem
from fastopt.result import ConvergenceWarning, Result
from fastopt.separation import Separation
from fastopt.solvers import resolve_solver
from fastopt.solvers.base import BaseRun, Context, FunctionContext, Solver
from fastopt.status import Status
from fastopt.streams import Stream, StreamDriver
from fastopt.threads import Threads


def solve(
    problem: Problem | Stream | Objective,
    solver: str | Solver = "auto",
    *,
    tol: float = Options.tol,
    seed: int | None = Options.seed,
    max_epochs: int | None = None,
    max_seconds: float | None = None,
    warm_start: Any = None,
    callback: Callable[[Result], Any] | None = None,
    check_every: int | None = None,
    n_threads: int | None = None,
    progress: bool | None = None,
    validation: tuple[Any, ...] | None = None,
    patience: int = 5,
    device: str = Options.device,
) -> Result:
    """Minimise a problem's objective F, and certify the answer.

    Args:
        problem: A `Problem`, `Stream`, `Objective`, `FiniteSum` or `StochasticObjective`.
        solver: A name, or settings such as `SVRG(sampling="importance")`.
        tol: Stop once the duality gap is at most tol·F. A run that ends short of that warns.
        seed: The same seed and `n_threads` give the same bits. None draws a fresh one.
        max_epochs: The most epochs, or outer iterations, to run. By default 10,000, but for `sgd` and streams.
        max_seconds: Stop at the end of the epoch during which this time runs out.
        warm_start: An earlier result, a pair (coef, intercept), or for a function a point, to start from.
        callback: Called with the result so far after each check. If it returns True, the run ends.
        check_every: Certify every so many epochs. By default that is every epoch if there is a callback, and otherwise
            only when the tolerance is likely to be met, since a check costs up to two passes.
        n_threads: By default, as many as there are cores that the process may use.
        progress: Whether to show a bar. By default, only on runs of over a second in a terminal or notebook.
        validation: Held-out (X, y), to which sample weights and offsets may be added. The run ends, with its best
            model, once the loss on them has not fallen for `patience` checks.
        patience: See `validation`.
        device: "cpu", or "cuda" for a `Problem` on an NVIDIA GPU.
    """
    check_type(problem, "problem", Problem, Stream, Objective)
    options = Options(tol, seed, max_epochs, max_seconds, callback, check_every, n_threads, progress, device)
    if validation is not None:
        check_type(problem, "with a validation set, problem", Problem, Stream)
        options = dataclasses.replace(options, callback=EarlyStopping(validation, patience, problem, callback))
    driver: Driver | StreamDriver | FunctionDriver
    if isinstance(problem, Stream):
        options.require_cpu("a stream")
        driver = StreamDriver(problem, options)
    else:
        driver, warm_start = _prepared(problem, options, warm_start)
    result = driver.solve(solver, warm_start)
    warn_of([driver.complaint], "solves")
    return options.callback.conclude(result) if isinstance(options.callback, EarlyStopping) else result


def steps(
    problem: Problem | Objective, solver: str | Solver = "auto", *, warm_start: Any = None, **options: Any
) -> Iterator[Result]:
    """Solve an epoch at a time: yield the certified result after each, up to the one that `solve` would return.

    The options are those of `solve`, but for `validation`. With `check_every`, a step is so many epochs. Nothing runs
    between steps, and that time is not counted. Stopping short gives no warning; see the last result's `status`.
    """
    check_type(problem, "problem", Problem, Objective)
    settings = Options.of(options, "steps")
    settings = dataclasses.replace(settings, check_every=settings.check_every or 1, progress=bool(settings.progress))
    driver, start = _prepared(problem, settings, warm_start)
    return driver.stepped(*driver.plan(solver, start))


def _prepared(problem: Problem | Objective, options: Options, warm_start: Any) -> tuple["Driver | FunctionDriver", Any]:
    if isinstance(problem, Objective):
        options.require_cpu("your own function")
        return FunctionDriver(problem, options), warm_start
    driver = Driver(problem, problem.backend(Threads.of(options.n_threads)), options)
    return driver, None if warm_start is None else _warm_iterate(problem, driver.backend, warm_start)


def warn_of(complaints: Sequence[str | None], what: str) -> None:
    """One warning, at the user's line, for all the solves that stopped short."""
    if short := [k for k, complaint in enumerate(complaints) if complaint]:
        count = f"{len(short)} of {len(complaints)} {what} did not converge. At index {short[0]}, "
        warnings.warn(f"{count * (len(complaints) > 1)}{complaints[short[0]]}", ConvergenceWarning, stacklevel=3)


def _warm_iterate(problem: Problem, backend: Backend, warm_start: Any) -> Iterate:
    if not isinstance(warm_start, Result):
        if not isinstance(warm_start, tuple) or len(warm_start) != 2:
            raise TypeError("warm_start must be a Result or a tuple (coef, intercept)")
        return Iterate(problem.point_at(warm_start[0], warm_start[1], "warm_start"))
    x = problem.point_at(warm_start.coef, warm_start.intercept, "warm_start")
    has_dual = warm_start.dual is not None and backend.place != "dask"
    z, dual = backend.scores(x), warm_start.dual if has_dual else None
    # Another problem's dual may lie outside this one's domain.
    usable = dual is not None and dual.size == z.size == problem.n_rows and math.isfinite(backend.gap_sums(z, dual)[1])
    return Iterate(x, z, dual if usable else None)


class Driver(Loop):
    """A solve on data. It takes the host's back end and start, and moves them to the options' device."""

    _context: Context

    def __init__(
        self, problem: Problem, backend: Backend, options: Options, cancelled: threading.Event | None = None
    ) -> None:
        super().__init__(options)
        self._context = Context(backend=backend, cancelled=cancelled, **self._shared(problem.regulariser))
        self._narrowing: Narrowing | None = None
        self._work_on(problem, backend)

    def _work_on(self, problem: Problem, backend: Backend) -> None:
        self.problem, self.backend, self._context.backend = problem, backend, backend
        self._separation = Separation(backend.host, problem.regulariser)

    def solve(self, solver: str | Solver, start: Iterate | None = None, narrow: bool = True) -> Result:
        return self._drive(*self.plan(solver, start, narrow))

    def plan(
        self, solver: str | Solver, start: Iterate | None, narrow: bool = True
    ) -> tuple[Callable[[], BaseRun], int]:
        """How to begin, and the default number of epochs. If `narrow`, then `reached` may lack the empty columns."""
        on_device = self._options.device == "cuda"
        self._settings = settings = resolve_solver(solver, self.problem, "cuda" if on_device else self.backend.place)
        # No epochs must leave the start as it is.
        narrow = narrow and not settings.tells_columns_apart and self._options.max_epochs != 0
        if narrow and (narrowing := Narrowing.of(self.problem, self.backend)):
            self._narrowing, start = narrowing, narrowing.inward(start) if start else None
            self._work_on(narrowing.problem, narrowing.backend)
        elif start:
            start = outward(start, self.backend)
        if on_device:
            self._work_on(self.problem, on_gpu(self.backend, self.problem.regulariser))
            start = start and Iterate._make(part if part is None else self.backend.from_host(part) for part in start)
        self._restarts_left = settings.restarts
        return (
            lambda: settings.start(self._context, start or Iterate(self.problem.null_point(self.backend))),
            settings.default_epochs(self.problem.n_rows),
        )

    @property
    def reached(self) -> Certificate:
        """The latest certificate, with the host's vectors."""
        return Certificate._make((*map(self.backend.to_host, self.latest[:4]), *self.latest[4:]))

    def _verdict(self, epoch: int, earlier: Certificate) -> Status:
        latest, status = self.latest, super()._verdict(epoch, earlier)
        self._cause = None if epoch else self._separation.by_intercept()
        if epoch and self._separation.is_possible:
            self._cause = self._separation.by_travel(*map(self.backend.to_host, (earlier.x, latest.x)))
        if status is not Status.RUNNING and latest.stationarity and not self._cause:
            status = status if self._survives_a_closer_look() else Status.RUNNING
        return Status.NO_OPTIMUM if self._cause else status

    def _last_word(self, status: Status) -> Status:
        if status not in (Status.NO_OPTIMUM, Status.CALLBACK) and (cause := self._separation.by_column()):
            status, self._cause = Status.NO_OPTIMUM, cause
        return status

    def _survives_a_closer_look(self) -> bool:
        """Whether a stationary point is as good as it seems. If not, the run goes on, and must do better."""
        context, tol, backend = self._context, self._options.tol, self.backend
        if not may_hide_a_gain(self.latest, tol) and not self._separation.is_possible:
            return True
        certificate = self.reached
        gain, size, x = 0.0, backend.n_coefficients, certificate.x
        for gain_so_far, step in further_steps(dataclasses.replace(context, backend=backend.host), certificate):
            self._cause, gain, x = self._cause or self._separation.by_rays(step), gain_so_far, x + step
        if self._cause or not gain > tol * certificate.objective:
            return True
        self._hidden_error, context.tol = gain / certificate.objective, min(context.tol, certificate.error / 100)
        if self._restarts_left and np.array_equal(feasible(context.penalty, x[:size]), x[:size]):
            passes, context.tol, self._restarts_left = self._run.passes, tol, self._restarts_left - 1
            self._run = self._settings.start(context, Iterate(backend.from_host(x)))
            self._run.passes += passes
        return False

    def _result(self, status: Status) -> Result:
        problem, latest = self.problem, self.latest
        coef, intercept = problem.model_at(self.backend.to_host(latest.x))
        coef = self._narrowing.widened(coef) if self._narrowing else coef
        has_dual = not problem.score_shape and self.backend.place != "dask"
        dual = frozen(self.backend.to_host(latest.dual)) if has_dual else None
        return self._result_of(
            status, coef, intercept, loss=problem.loss, classes=problem.classes, dual=dual, origin=problem.origin
        )


class FunctionDriver(Loop):
    """A solve on a user's function."""

    _context: FunctionContext

    def __init__(self, target: Objective, options: Options) -> None:
        super().__init__(options)
        shared = self._shared(target.regulariser)
        oracle = target.oracle(shared["randomness"].generator)
        self._context = FunctionContext(
            target=target, oracle=oracle, assessor=Assessor(target, oracle, options.tol), **shared
        )
        self._has_goal = not isinstance(target, StochasticObjective)

    def solve(self, solver: str | Solver, warm_start: Any) -> Result:
        return self._drive(*self.plan(solver, warm_start))

    def plan(self, solver: str | Solver, warm_start: Any) -> tuple[Callable[[], BaseRun], int]:
        target, x = self._context.target, self._context.target.x0
        settings = resolve_solver(solver, target)
        if warm_start is not None:
            x = target.point_at(warm_start.x if isinstance(warm_start, Result) else warm_start, "warm_start")
        return lambda: settings.start_on(self._context, x), settings.default_epochs(target.n_terms)

    def _result(self, status: Status) -> Result:
        return self._result_of(status, self.latest.x.reshape(self._context.target.shape).copy(), 0.0)
