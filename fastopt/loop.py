"""The one loop: stopping, history, callbacks and progress, for every solver and every kind of problem."""

import abc
import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastopt.jit import Floats
from fastopt.options import Options, asks_to_stop
from fastopt.penalties.protocol import Regulariser
from fastopt.progress import Progress
from fastopt.result import History, Result
from fastopt.solvers.base import BaseContext, BaseRun, Randomness
from fastopt.status import Status
from fastopt.threads import busy

# However far off a solver believes itself, it is certified after this many epochs, and then at each doubling.
_FIRST_FORCED_CHECK = 32
_AS_ASKED = (Status.CALLBACK, Status.EXHAUSTED)


class Loop(abc.ABC):
    """One solve. It steps a run, and decides when to certify it and when to stop."""

    _context: BaseContext
    _run: BaseRun

    def __init__(self, options: Options) -> None:
        self._options, self._began = options, time.perf_counter()
        self._entries: list[tuple[float, ...]] = []
        self._cause: str | None = None
        self._checking_seconds = 0.0
        self._hidden_error = 0.0  # what was found that the certificate had missed
        self._has_goal = True  # whether tol could ever be met
        self.latest: Any = None  # the last certificate
        self.complaint: str | None = None  # why the solve stopped short, if it did

    @abc.abstractmethod
    def _result(self, status: Status) -> Result:
        """The result at the latest certificate."""

    def _verdict(self, epoch: int, earlier: Any) -> Status:
        """What the latest certificate says, which followed this one."""
        if not self.latest.error <= self._context.tol:
            return Status.RUNNING
        return Status.GAP if math.isfinite(self.latest.gap) else Status.STATIONARY

    def _last_word(self, status: Status) -> Status:
        return status

    def _shared(self, penalty: Regulariser) -> dict[str, Any]:
        """What every kind of context holds."""
        seconds, randomness = self._options.max_seconds, Randomness(self._options.seed)
        deadline = math.inf if seconds is None else self._began + seconds
        return {"penalty": penalty, "tol": self._options.tol, "randomness": randomness, "deadline": deadline}

    def _result_of(self, status: Status, coef: Floats, intercept: Any, **more: Any) -> Result:
        latest, history = self.latest, History(*np.array(self._entries).T)
        return Result(coef, intercept, latest.objective, latest.gap, status, self._run.name, history, **more)

    def _drive(self, begin: Callable[[], BaseRun], default_epochs: int) -> Result:
        with _working(), contextlib.closing(Progress(self._options.progress)) as bar:
            *_, status = self._loop(begin, default_epochs, bar)
            return self._conclude(status)

    def stepped(self, begin: Callable[[], BaseRun], default_epochs: int) -> Iterator[Result]:
        """The result at each check after the first epoch, or else the last. The clock stops between them."""
        with contextlib.closing(Progress(self._options.progress)) as bar:
            checks, status = self._loop(begin, default_epochs, bar), Status.RUNNING
            while status is Status.RUNNING:
                with _working():
                    status = next(checks)
                    result = self._result(status) if status is Status.RUNNING else self._conclude(status)
                paused = time.perf_counter()
                yield result
                pause = time.perf_counter() - paused
                self._began, self._context.deadline = self._began + pause, self._context.deadline + pause

    def _conclude(self, status: Status) -> Result:
        result = self._result(self._last_word(status))
        at_limit = result.status in (Status.MAX_EPOCHS, Status.MAX_SECONDS)
        if not (result.converged or result.status in _AS_ASKED or (at_limit and not self._has_goal)):
            error = max(self.latest.error, self._hidden_error)
            reached = f" at a relative error of {error:.1e} (tol={self._options.tol:g})" * self._has_goal
            if at_limit and self.latest.objective > self._entries[0][3] + abs(self._entries[0][3]):
                self._cause = "but the objective is far above where it began, so any step that you gave is too long"
            cause = f" ({self._cause})" if self._cause else ""
            self.complaint = f"{result.solver} stopped{reached}: {result.status.message}{cause}"
        return result

    def _loop(self, begin: Callable[[], BaseRun], default_epochs: int, bar: Progress) -> Iterator[Status]:
        """The status at each check that the run goes on from, but for the opening one, and last why it ended."""
        context, limit = self._context, self._options.max_epochs
        context.max_epochs = max_epochs = default_epochs if limit is None else limit
        self._run = begin()
        check_every = self._options.check_every or (1 if self._options.callback else None)
        epoch, forced_check, calibration, checked = 0, _FIRST_FORCED_CHECK, 1.0, True
        status = self._check(epoch)
        while status is Status.RUNNING and epoch < max_epochs and not context.out_of_time():
            due = epoch + check_every - epoch % check_every if check_every else forced_check
            goal = 0.0 if check_every else context.tol / calibration
            n_epochs, estimate = (run := self._run).leap(min(due, max_epochs) - epoch, goal)
            epoch += n_epochs
            error = estimate * calibration
            likely = not check_every and not (goal < estimate and error < math.inf)
            if checked := run.stalled or run.ending is not None or epoch >= due or likely:
                status = self._check(epoch)
                error, forced_check = self.latest.error, max(2 * epoch, _FIRST_FORCED_CHECK)
                calibration = (min(error, 1.0) / estimate if 0 < estimate < math.inf else 1.0) or 1.0
            if bar.is_due():
                share = max(_digits(error) / max(_digits(context.tol), 1), epoch / max_epochs)
                bar.show(run.name, share, f"epoch {epoch}" + f", error about {error:.0e}" * self._has_goal)
            if checked and status is Status.RUNNING and epoch < max_epochs and not context.out_of_time():
                yield status
        if status is Status.RUNNING and not checked:
            status = self._check(epoch)
        if status is Status.RUNNING:
            status = Status.MAX_EPOCHS if epoch == max_epochs else Status.MAX_SECONDS
        yield status

    def _check(self, epoch: int) -> Status:
        began = time.perf_counter()
        status = self._judge(epoch, began - self._began - self._checking_seconds)
        self._checking_seconds += time.perf_counter() - began
        return status

    def _judge(self, epoch: int, net_seconds: float) -> Status:
        run, callback, earlier = self._run, self._options.callback, self.latest
        certificate = run.certificate()
        if certificate.fault and self._entries:
            # The last finite point stands.
            return run.ending if run.ending is Status.NOT_A_NUMBER else certificate.fault
        self.latest, self._context.objective = certificate, certificate.objective
        self._entries.append(
            (epoch, run.passes, time.perf_counter() - self._began, certificate.objective, certificate.gap, net_seconds)
        )
        status = self._verdict(epoch, earlier if self._entries[:-1] else certificate)
        if status is Status.RUNNING:
            status = certificate.fault or self._run.ending or (Status.STALLED if self._run.stalled else status)
        if epoch and callback and asks_to_stop(callback(self._result(status))) and status is Status.RUNNING:
            return Status.CALLBACK
        return status


@contextlib.contextmanager
def _working() -> Iterator[None]:
    with busy(), np.errstate(all="ignore"):  # overflow is found from the objective, and reported as a status
        yield


def _digits(error: float) -> float:
    return -math.log10(max(error, 1e-16)) if error < 1 else 0.0
