"""The one loop: stopping, history, callbacks and progress, for every solver."""

import contextlib
import math
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastopt.backends.cpu import CpuBackend
from fastopt.certificate import Certificate, Iterate
from fastopt.checks import check_type
from fastopt.flatness import further_steps, may_hide_a_gain
from fastopt.jit import frozen
from fastopt.options import Options
from fastopt.penalties.protocol import feasible
from fastopt.problem import Problem
from fastopt.progress import Progress
from fastopt.result import ConvergenceWarning, History, Result, Status
from fastopt.separation import Separation
from fastopt.solvers import resolve_solver
from fastopt.solvers.auto import Auto
from fastopt.solvers.base import Context, Run, Solver
from fastopt.threads import Threads, busy

# However far off a solver believes itself, it is certified after this many epochs, and then at each doubling.
_FIRST_FORCED_CHECK = 32
# How often `auto` may go on from the better point that a closer look found. A named solver must get there itself.
_MAX_RESTARTS = 5


def solve(
    problem: Problem,
    solver: str | Solver = "auto",
    *,
    tol: float = Options.tol,
    seed: int | None = Options.seed,
    max_epochs: int = Options.max_epochs,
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
    check_type(problem, "problem", Problem)
    options = Options(tol, seed, max_epochs, max_seconds, callback, check_every, n_threads, progress)
    driver = Driver(problem, problem.backend(Threads.of(options.n_threads)), options)
    result = driver.solve(solver, None if warm_start is None else _warm_iterate(problem, driver.backend, warm_start))
    warn_of([driver.complaint], "solves")
    return result


def warn_of(complaints: Sequence[str | None], what: str) -> None:
    """One warning, at the user's line, for all the solves that stopped short."""
    if short := [k for k, complaint in enumerate(complaints) if complaint]:
        count = f"{len(short)} of {len(complaints)} {what} did not converge. At index {short[0]}, "
        warnings.warn(f"{count * (len(complaints) > 1)}{complaints[short[0]]}", ConvergenceWarning, stacklevel=3)


def _warm_iterate(problem: Problem, backend: CpuBackend, warm_start: Any) -> Iterate:
    if not isinstance(warm_start, Result):
        if not isinstance(warm_start, tuple) or len(warm_start) != 2:
            raise TypeError("warm_start must be a Result or a tuple (coef, intercept)")
        return Iterate(problem.point_at(warm_start[0], warm_start[1], "warm_start"))
    x = problem.point_at(warm_start.coef, warm_start.intercept, "warm_start")
    z, dual = backend.scores(x), warm_start.dual
    # Another problem's dual may lie outside this one's domain.
    usable = dual is not None and dual.size == z.size == problem.n_rows and math.isfinite(backend.gap_sums(z, dual)[1])
    return Iterate(x, z, dual if usable else None)


class Driver:
    """One solve. It steps a run, and decides when to certify it and when to stop."""

    def __init__(
        self, problem: Problem, backend: CpuBackend, options: Options, cancelled: threading.Event | None = None
    ) -> None:
        self.problem, self.backend, self._options, self._began = problem, backend, options, time.perf_counter()
        deadline = math.inf if options.max_seconds is None else self._began + options.max_seconds
        rng = np.random.default_rng(options.seed)
        self._context = Context(backend, problem.regulariser, options.tol, rng, deadline, cancelled)
        self._separation = Separation(backend, problem.regulariser)
        self._entries: list[tuple[float, ...]] = []
        self._cause: str | None = None
        self._hidden_error = 0.0  # what a closer look found that the certificate had missed
        self._run: Run
        self.latest: Certificate
        self.complaint: str | None = None  # why the solve stopped short, if it did

    def solve(self, solver: str | Solver, start: Iterate | None = None) -> Result:
        self._settings = settings = resolve_solver(solver, self.problem)
        self._restarts_left = _MAX_RESTARTS * isinstance(settings, Auto)
        # Overflow is found from the objective, and reported as a status.
        with busy(), contextlib.closing(Progress(self._options.progress)) as bar, np.errstate(all="ignore"):
            self._run = settings.start(self._context, start or Iterate(self.problem.null_point(self.backend)))
            result = self._result(self._loop(bar))
        if not result.converged and result.status is not Status.CALLBACK:
            error = max(self.latest.error, self._hidden_error)
            reached = f"a relative error of {error:.1e} (tol={self._options.tol:g})"
            cause = f" ({self._cause})" if self._cause else ""
            self.complaint = f"{result.solver} stopped at {reached}: {result.status.message}{cause}"
        return result

    def _loop(self, bar: Progress) -> Status:
        context, max_epochs = self._context, self._options.max_epochs
        check_every = self._options.check_every or (1 if self._options.callback else None)
        epoch, forced_check, calibration = 0, _FIRST_FORCED_CHECK, 1.0
        status = self._check(epoch)
        while status is Status.RUNNING and epoch < max_epochs and not context.out_of_time():
            estimate = (run := self._run).step()
            epoch += 1
            error = estimate * calibration
            likely = not context.tol < error < math.inf or epoch >= forced_check
            if run.stalled or (epoch % check_every == 0 if check_every else likely):
                status = self._check(epoch)
                error, forced_check = self.latest.error, max(2 * epoch, _FIRST_FORCED_CHECK)
                calibration = min(error, 1.0) / estimate if 0 < estimate < math.inf else 1.0
            bar.show(run.name, _digits(error) / max(_digits(context.tol), 1), f"epoch {epoch}, error about {error:.0e}")
        if status is Status.RUNNING and self._entries[-1][0] < epoch:
            status = self._check(epoch)
        if status is Status.RUNNING:
            status = Status.MAX_EPOCHS if epoch == max_epochs else Status.MAX_SECONDS
        if status not in (Status.NO_OPTIMUM, Status.CALLBACK) and (cause := self._separation.by_column()):
            status, self._cause = Status.NO_OPTIMUM, cause
        return status

    def _check(self, epoch: int) -> Status:
        certificate, callback = self._run.certificate(), self._options.callback
        if not math.isfinite(certificate.objective) and self._entries:
            return Status.DIVERGED  # the last finite point stands
        before = self.latest.x if self._entries else certificate.x
        self.latest, self._context.objective = certificate, certificate.objective
        seconds = time.perf_counter() - self._began
        self._entries.append((epoch, self._run.passes, seconds, certificate.objective, certificate.gap))
        self._cause = self._separation.by_travel(before, certificate.x) if epoch else self._separation.by_intercept()
        within = certificate.error <= self._context.tol
        if within and certificate.stationarity and not self._cause:
            within = self._survives_a_closer_look(certificate)
        if self._cause:
            status = Status.NO_OPTIMUM
        elif not math.isfinite(certificate.objective):
            status = Status.DIVERGED
        elif within:
            status = Status.GAP if math.isfinite(certificate.gap) else Status.STATIONARY
        else:
            status = Status.STALLED if self._run.stalled else Status.RUNNING
        if epoch and callback and callback(self._result(status)) and status is Status.RUNNING:
            return Status.CALLBACK
        return status

    def _survives_a_closer_look(self, certificate: Certificate) -> bool:
        """Whether a stationary point is as good as it seems. If not, the run goes on, and must do better."""
        context, tol, x = self._context, self._options.tol, certificate.x
        if not may_hide_a_gain(certificate, tol) and not self._separation.is_possible:
            return True
        gain, size = 0.0, self.backend.n_coefficients
        for gain_so_far, step in further_steps(context, certificate):
            self._cause, gain, x = self._cause or self._separation.by_rays(step), gain_so_far, x + step
        if self._cause or not gain > tol * certificate.objective:
            return True
        self._hidden_error, context.tol = gain / certificate.objective, min(context.tol, certificate.error / 100)
        if self._restarts_left and np.array_equal(feasible(context.penalty, x[:size]), x[:size]):
            passes, context.tol, self._restarts_left = self._run.passes, tol, self._restarts_left - 1
            self._run = self._settings.start(context, Iterate(x))
            self._run.passes += passes
        return False

    def _result(self, status: Status) -> Result:
        problem, latest = self.problem, self.latest
        coef, intercept = problem.model_at(latest.x)
        history = History(*np.array(self._entries).T)
        dual = None if problem.score_shape else frozen(latest.dual)
        return Result(
            coef, intercept, latest.objective, latest.gap, status, self._run.name, history, problem.loss,
            problem.classes, dual,
        )  # fmt: skip


def _digits(error: float) -> float:
    return -math.log10(max(error, 1e-16)) if error < 1 else 0.0
