"""The one loop: stopping, history, callbacks and progress, for every solver."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastopt.certificate import Certificate, Iterate
from fastopt.checks import checked_count, checked_flag, checked_number
from fastopt.problem import Problem
from fastopt.progress import Progress
from fastopt.result import ConvergenceWarning, History, Result, Status
from fastopt.separation import Separation
from fastopt.solvers import resolve_solver
from fastopt.solvers.base import Context, Run, Solver
from fastopt.threads import MAX_THREADS, Threads, busy

# However far off a solver believes itself, it is certified after this many epochs, and then at each doubling.
_FIRST_FORCED_CHECK = 32


def solve(
    problem: Problem,
    solver: str | Solver = "auto",
    *,
    tol: float = 1e-6,
    seed: int | None = 0,
    max_epochs: int = 10_000,
    max_seconds: float | None = None,
    warm_start: Result | tuple[ArrayLike, ArrayLike] | None = None,
    callback: Callable[[Result], Any] | None = None,
    check_every: int | None = None,
    n_threads: int | None = None,
    progress: bool | None = None,
) -> Result:
    """Minimise a problem's objective F, and certify the answer.

    Args:
        problem: What to minimise.
        solver: A name, or settings such as `SVRG(sampling="importance")`.
        tol: Stop once the duality gap is at most tol·F. A run that ends short of that warns.
        seed: The same seed and `n_threads` give the same bits. None draws a fresh one.
        max_epochs: The most epochs, or outer iterations, to run.
        max_seconds: Stop at the end of the epoch during which this time runs out.
        warm_start: An earlier result, or a pair (coef, intercept), to start from.
        callback: Called with the result so far after each check. If it returns True, the run ends.
        check_every: Certify every so many epochs. By default that is every epoch if there is a callback, and otherwise
            only when the tolerance is likely to be met, since a check costs up to two passes.
        n_threads: By default, as many as there are cores that the process may use.
        progress: Whether to show a bar. By default, only on runs of over a second in a terminal or notebook.
    """
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a fastopt.Problem, not {type(problem).__name__}")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function, not {callback!r}")
    settings = resolve_solver(solver, problem)
    max_epochs = checked_count(max_epochs, "max_epochs")
    check_every = (1 if callback else None) if check_every is None else checked_count(check_every, "check_every", 1)
    threads = Threads.of(None if n_threads is None else checked_count(n_threads, "n_threads", 1, MAX_THREADS))
    began = time.perf_counter()
    context = Context(
        problem.backend(threads),
        problem.regulariser,
        checked_number(tol, "tol"),
        np.random.default_rng(None if seed is None else checked_count(seed, "seed")),
        math.inf if max_seconds is None else began + checked_number(max_seconds, "max_seconds"),
    )
    bar = Progress(None if progress is None else checked_flag(progress, "progress"), context.tol)
    # Overflow is found from the objective, and reported as a status.
    with busy(), contextlib.closing(bar), np.errstate(all="ignore"):
        run = settings.start(context, _starting_point(problem, context, warm_start))
        monitor = _Monitor(problem, context, run, began, callback)
        status = monitor.drive(max_epochs, check_every, bar)
    result = monitor.result(status)
    if not result.converged and status is not Status.CALLBACK:
        cause = f" ({monitor.cause})" if monitor.cause else ""
        reached = f"a relative error of {monitor.latest.error:.1e} (tol={tol:g})"
        warnings.warn(f"{result.solver} stopped at {reached}: {status.message}{cause}", ConvergenceWarning, stacklevel=2)
    return result


def _starting_point(problem: Problem, context: Context, warm_start: Any) -> Iterate:
    if warm_start is None:
        return Iterate(problem.null_point(context.backend))
    if isinstance(warm_start, Result):
        x = problem.point_at(warm_start.coef, warm_start.intercept, "warm_start")
        iterate = Iterate(x, context.backend.scores(x))
        dual = warm_start.dual
        # Another problem's dual may lie outside this one's domain.
        if dual is not None and dual.size == problem.n_rows == iterate.scores.size:  # type: ignore[union-attr]
            if math.isfinite(context.backend.gap_sums(iterate.scores, dual)[1]):  # type: ignore[arg-type]
                iterate = iterate._replace(dual=dual)
        return iterate
    if not isinstance(warm_start, tuple) or len(warm_start) != 2:
        raise TypeError("warm_start must be a Result or a tuple (coef, intercept)")
    return Iterate(problem.point_at(*warm_start, "warm_start"))


class _Monitor:
    """Steps a run, and decides when to certify it and when to stop."""

    def __init__(
        self, problem: Problem, context: Context, run: Run, began: float, callback: Callable[[Result], Any] | None
    ) -> None:
        self._problem, self._context, self._run, self._began, self._callback = problem, context, run, began, callback
        self._separation = Separation(context.backend, context.penalty)
        self._entries: list[tuple[float, ...]] = []
        self.cause: str | None = None
        self.latest: Certificate

    def drive(self, max_epochs: int, check_every: int | None, bar: Progress) -> Status:
        context, run = self._context, self._run
        epoch, forced_check, calibration = 0, _FIRST_FORCED_CHECK, 1.0
        status = self._check(epoch)
        while status is Status.RUNNING and epoch < max_epochs and not context.out_of_time():
            estimate = run.step()
            epoch += 1
            likely = not estimate * calibration > context.tol or epoch >= forced_check or estimate == math.inf
            due = likely if check_every is None else epoch % check_every == 0
            if due or run.stalled or epoch == max_epochs or context.out_of_time():
                status = self._check(epoch)
                forced_check = max(2 * epoch, _FIRST_FORCED_CHECK)
                calibration = min(self.latest.error, 1.0) / estimate if 0 < estimate < math.inf else 1.0
            error = estimate * calibration if self._entries[-1][0] < epoch else self.latest.error
            bar.show(run.name, epoch, time.perf_counter() - self._began, error)
        if status is Status.RUNNING:
            if self._entries[-1][0] < epoch:  # time ran out just after the last look at the clock
                status = self._check(epoch)
        if status is Status.RUNNING:
            status = Status.MAX_EPOCHS if epoch == max_epochs else Status.MAX_SECONDS
        if status not in (Status.NO_OPTIMUM, Status.CALLBACK) and (cause := self._separation.by_column()):
            status, self.cause = Status.NO_OPTIMUM, cause
        return status

    def _check(self, epoch: int) -> Status:
        certificate = self._run.certificate()
        if not math.isfinite(certificate.objective) and self._entries:
            return Status.DIVERGED  # the last finite point stands
        self.latest, self._context.objective = certificate, certificate.objective
        seconds = time.perf_counter() - self._began
        self._entries.append((epoch, self._run.passes, seconds, certificate.objective, certificate.gap))
        self.cause = self._separation.by_point(certificate.at.x) if epoch else self._separation.by_intercept()
        if self.cause:
            status = Status.NO_OPTIMUM
        elif not math.isfinite(certificate.objective):
            status = Status.DIVERGED
        elif certificate.error <= self._context.tol:
            status = Status.GAP if math.isfinite(certificate.gap) else Status.STATIONARY
        else:
            status = Status.STALLED if self._run.stalled else Status.RUNNING
        if epoch and self._callback and self._callback(self.result(status)) and status is Status.RUNNING:
            return Status.CALLBACK
        return status

    def result(self, status: Status) -> Result:
        problem, latest = self._problem, self.latest
        coef, intercept = problem.model_at(latest.at.x)
        history = History(*np.array(self._entries).T)
        dual = None if problem.score_shape else latest.at.dual
        return Result(
            coef, intercept, latest.objective, latest.gap, status, self._run.name, history, problem.loss,
            problem.classes, dual,
        )  # fmt: skip
