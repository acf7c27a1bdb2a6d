"""Population risk: SGD over chunks of fresh rows, in constant memory."""

import contextlib
import copy
import dataclasses
import hashlib
import itertools
import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fastopt.assessment import Assessment
from fastopt.backends.oracles import drawn_rows
from fastopt.certificate import penalty_of
from fastopt.checker import LossChecker
from fastopt.checks import checked_count, checked_flag, checked_vector
from fastopt.chunks import Chunk, checked_chunk
from fastopt.data.drift import Drift
from fastopt.data.origin import Origin
from fastopt.data.scaling import centred
from fastopt.early_stopping import EarlyStopping
from fastopt.files.mixing import mixed
from fastopt.files.reader import Chunks
from fastopt.jit import Floats
from fastopt.loop import Loop
from fastopt.losses import Multinomial, loss_name, resolve_loss
from fastopt.losses.protocol import Loss, Targets, targets, width
from fastopt.options import Options
from fastopt.penalties import Box, Penalty, check_penalty
from fastopt.penalties.protocol import feasible
from fastopt.result import Result
from fastopt.solvers import named_solver
from fastopt.solvers.base import BaseContext, BaseRun, Solver
from fastopt.solvers.sgd import SGD
from fastopt.solvers.stochastic.calibration import Calibration
from fastopt.solvers.stochastic.on_data import calibration_for, trajectory_for
from fastopt.solvers.stochastic.trajectory import WEIGHT, Trajectory
from fastopt.status import Status
from fastopt.threads import Threads, interrupt_deferred
from fastopt.user_code import stamped

STATE_VERSION = 1
# The first steps wait for so many rows, which set the starting intercept and the default step.
_OPENING_ROWS = 1024
# In fewer rows than this, any column may seem to lie far from zero.
_ROWS_TO_CENTRE = 32
# The mean of fewer points than this is mostly the start.
_FEW_STEPS = 16
MAX_CLASSES = 1_000_000
_ORDERED = (
    "the stream's rows came sorted or grouped by their targets, so the model leans to the last ones and may be poor; "
    "shuffle the rows as a whole, or solve a Problem, whose data may be a mapped file larger than memory"
)


class Stream:
    """Minimise the expected loss, plus the penalty, over rows that are each seen once.

    Args:
        chunks: Any iterable of (X, y), to which sample weights and offsets may be added. All have the same columns.
        loss, penalty, fit_intercept: As for `Problem`.
        n_classes: For the multinomial loss, since a chunk need not hold every label.
    """

    def __init__(
        self, chunks: Iterable[Any], loss: str | Loss = "squared", penalty: Penalty | None = None, *,
        fit_intercept: bool = True, n_classes: int | None = None,
    ) -> None:  # fmt: skip
        if not isinstance(chunks, Iterable):
            raise TypeError(f"chunks must be an iterable of (X, y), not {type(chunks).__name__}")
        check_penalty(penalty)
        self.chunks, self.loss, self.penalty = chunks, resolve_loss(loss), penalty
        self.fit_intercept = checked_flag(fit_intercept, "fit_intercept")
        if targets(self.loss) is Targets.CLASSES:
            self.loss = Multinomial(checked_count(n_classes, "n_classes", 2, MAX_CLASSES))
        elif n_classes is not None:
            raise ValueError(f"n_classes is for the multinomial loss, not the {loss_name(self.loss)} loss")


class Learner:
    """SGD's state on a stream. Unless it shuffles, that does not depend on where the chunks begin and end."""

    def __init__(self, stream: Stream, settings: SGD, n_features: int, rng: np.random.Generator) -> None:
        if not isinstance(settings.sampling, str) or settings.sampling not in ("auto", "shuffled"):
            raise ValueError('a stream\'s rows are taken in turn, or with sampling="shuffled" shuffled in each chunk')
        self.stream, self.n_features, self._rng = stream, n_features, rng
        self._batch_size = settings.batch_size or 1
        self._settings = dataclasses.replace(settings, batch_size=self._batch_size)
        self.penalty = (stream.penalty or Box()).bind(n_features, width(stream.loss), None)
        if need := settings.objection(stream.loss, self.penalty):
            raise ValueError(f"sgd needs {need}, so it cannot take penalty={stream.penalty!r}")
        self.n_scores = width(stream.loss)
        self.start: Floats | None = None  # a warm start
        self.classes: Any = None
        self._saw_negative, self._checker = False, LossChecker(stream.loss)
        self._waiting: list[Any] = []  # the opening rows, or those that did not fill a batch
        self._opening: dict[str, Any] = {}  # what the opening rows gave
        self._trajectory: Trajectory | None = None

    @property
    def shuffles(self) -> bool:
        return self._settings.sampling == "shuffled"

    def checked(self, given: Any, name: str) -> Chunk:
        """Refuse a bad chunk before anything changes. Return its rows of positive weight."""
        chunk, classes = checked_chunk(given, name, self.stream.loss, self.n_features)
        self._checker.meet(chunk.y if chunk.weights.all() else chunk.y[chunk.weights > 0])
        if targets(self.stream.loss) is Targets.SIGNS and (chunk.y < 0).any():
            if self._saw_negative and classes is not None and classes[0] != self.classes[0]:
                raise ValueError(f"in {name}: y has the label {classes[0]}, but earlier chunks had {self.classes[0]}")
            self.classes, self._saw_negative = classes, True
        self.classes = classes if self.classes is None else self.classes
        return chunk if chunk.weights.all() else Chunk.of(*chunk.arrays(chunk.weights > 0))

    def learn(self, chunk: Chunk) -> bool:
        """Return whether the steps stayed finite."""
        chunk = chunk.after(self._waiting) if self._waiting else chunk
        if self._trajectory is None and chunk.y.size >= _OPENING_ROWS:
            self._open(Chunk.of(*chunk.arrays(slice(_OPENING_ROWS))))
        n_used = chunk.y.size - chunk.y.size % self._batch_size if self._trajectory else 0
        self._waiting = chunk.arrays(slice(n_used, None)) if n_used < chunk.y.size else []
        return not n_used or self._step_through(chunk, n_used)

    def _open(self, chunk: Chunk) -> None:
        stream, unit_weight, size = self.stream, chunk.weights.mean(), self.n_features * self.n_scores
        may_centre = stream.fit_intercept and chunk.y.size >= _ROWS_TO_CENTRE
        affine = centred(chunk.matrix, chunk.weights, Threads.of(1)).affine if may_centre else None
        shifts = affine.shifts if affine else None
        # Half a row of each kind that has not come yet keeps the intercept and the steps finite.
        chunk = chunk.shifted(shifts).with_blank_rows(_missing_targets(stream.loss, chunk.y), unit_weight / 2)
        backend = chunk.backend(stream.loss, stream.fit_intercept, Threads.of(1))
        x = backend.zeros() if self.start is None else self.start.copy()
        x[:size] = feasible(self.penalty, x[:size])
        calibration = calibration_for(self._settings, backend, self.penalty)
        self._opening = {"unit_weight": unit_weight, "shifts": shifts, "calibration": calibration._asdict()}
        self._begin(backend.with_best_intercept(x) if self.start is None else self._recentred(x, 1))

    def _recentred(self, x: Floats, sign: int) -> Floats:
        """Move a point's intercepts to the centred columns, or with a negative sign back from them."""
        if (shifts := self._opening.get("shifts")) is not None:
            x[-self.n_scores :] += sign * np.einsum("j,jk->k", shifts, x.reshape(-1, self.n_scores)[:-1])
        return x

    def _begin(self, x: Floats) -> None:
        calibration = Calibration(**self._opening["calibration"])
        self._trajectory = trajectory_for(
            self._settings, x, self.n_scores, self.stream.fit_intercept, self.penalty, calibration, None
        )

    def _step_through(self, chunk: Chunk, n_rows: int) -> bool:
        """A last, short batch is filled up with a row that counts for nothing."""
        assert self._trajectory is not None
        order = self._rng.permutation(n_rows) if self.shuffles else np.arange(n_rows)
        if n_lacking := -n_rows % self._batch_size:
            chunk, order = chunk.with_blank_rows(chunk.y[:1], 0.0), np.append(order + 1, np.zeros(n_lacking, np.int64))
        backend = chunk.shifted(self._opening["shifts"]).backend(
            self.stream.loss, self.stream.fit_intercept, Threads.of(1)
        )
        return self._trajectory.advance(drawn_rows(backend, chunk.weights / self._opening["unit_weight"]), order)

    def point(self) -> Floats | None:
        """The model so far, or None if it has overflowed. A copy learns from the rows that are still waiting."""
        size, trial = self.n_features * self.n_scores, self
        if self._waiting:
            trial, chunk = copy.copy(self), Chunk.of(*self._waiting)
            trial._rng, trial._trajectory = copy.deepcopy((self._rng, self._trajectory))
            if self._trajectory is None:
                trial._open(chunk)
            if not trial._step_through(chunk, chunk.y.size):
                return None
        if trial._trajectory is None:
            x = np.zeros(size + self.n_scores) if self.start is None else self.start.copy()
        else:
            # Counted by the weights, since a schedule may go on from the steps of an earlier fit.
            has_few = 2 * trial._trajectory.tally[WEIGHT] <= _FEW_STEPS * trial._trajectory.n_steps
            is_young = self._settings.average == "auto" and has_few
            x = trial._trajectory.sums()[0] if is_young else trial._trajectory.point()
        x[:size] = feasible(self.penalty, x[:size])
        return trial._recentred(x, -1)

    def _terms(self) -> dict[str, Any]:
        """What must not change when a stream is resumed."""
        stream, settings = self.stream, self._settings
        numbers = np.concatenate([np.ravel(part).astype(np.float64) for part in stamped(self.penalty)])
        step = "a function" if callable(settings.step) else settings.step
        return {
            "loss": (loss_name(stream.loss), *stamped(stream.loss)),
            "penalty": hashlib.sha256(numbers.tobytes()).hexdigest(),
            "fit_intercept": stream.fit_intercept, "step": step, "average": settings.average,
            "batch_size": settings.batch_size, "adagrad": settings.adagrad,
        }  # fmt: skip

    def state(self) -> dict[str, Any]:
        """Plain data, which later releases can read."""
        return copy.deepcopy({
            "version": STATE_VERSION, "terms": self._terms(), "start": self.start, "classes": self.classes,
            "saw_negative": self._saw_negative, "waiting": self._waiting, "opening": self._opening,
            "arrays": self._trajectory.state if self._trajectory else {}, "rng": self._rng.bit_generator.state,
        })  # fmt: skip

    def resume(self, state: dict[str, Any]) -> None:
        if state["version"] != STATE_VERSION:
            raise ValueError(f"warm_start's state has version {state['version']}; upgrade fastopt to resume it")
        if changed := [name for name, term in self._terms().items() if state["terms"][name] != term]:
            raise ValueError(
                f"a stream resumes only with the same {changed[0]}; to change it, start afresh "
                "from warm_start=(result.coef, result.intercept)"
            )
        self.start, self.classes, self._saw_negative = state["start"], state["classes"], state["saw_negative"]
        self._waiting, self._opening, self._rng.bit_generator.state = state["waiting"], state["opening"], state["rng"]
        if self._opening:
            self._begin(np.zeros((self.n_features + 1) * self.n_scores))
            assert self._trajectory is not None
            for name, array in self._trajectory.state.items():
                array[...] = state["arrays"][name]


def _missing_targets(loss: Loss, y: Floats) -> Floats:
    if targets(loss) is Targets.COUNTS:
        return np.ones(int(not y.any()))
    every = {Targets.SIGNS: [-1.0, 1.0], Targets.CLASSES: range(width(loss))}.get(targets(loss), [])
    return np.setdiff1d(np.array(every, np.float64), y)


class _StreamRun(BaseRun):
    def __init__(self, learner: Learner, chunks: Any, options: Options, origin: Origin, drift: Drift) -> None:
        super().__init__(SGD.name)
        self._learner, self._chunks, self._threads = learner, chunks, Threads.of(options.n_threads)
        self._callback, self.drift = options.callback, drift
        self._last: Chunk | None = None
        self.is_between_chunks, self.origin = True, origin

    def leap(self, most: int, goal: float) -> tuple[int, float]:
        if (given := next(self._chunks, self)) is self:
            self.ending = Status.EXHAUSTED
            return 0, 1.0
        with interrupt_deferred():
            self.origin.check(X := given[0] if isinstance(given, tuple | list) and given else None)
            chunk = self._learner.checked(given, f"chunk {self.passes:.0f}")
            if isinstance(self._callback, EarlyStopping):
                self._callback.check_offset(chunk.offset)
            # The learner's own order within a chunk is as good as any other that is random.
            self.drift.meet(np.random.default_rng(0).permutation(chunk.y) if self._learner.shuffles else chunk.y)
            self.origin = Origin.of(X) if self.origin == Origin() else self.origin
            self.is_between_chunks, self.passes = False, self.passes + 1
            if chunk.y.size:
                self._last, self.ending = chunk, None if self._learner.learn(chunk) else Status.DIVERGED
            self.is_between_chunks = True
        return 1, 1.0

    def certificate(self) -> Assessment:
        """The objective is the model's on the last chunk."""
        learner, stream, x = self._learner, self._learner.stream, self._learner.point()
        if x is None or not np.isfinite(x).all():
            return Assessment(np.empty(0), math.inf, fault=Status.DIVERGED)
        if self._last is None:
            return Assessment(x, math.inf)
        backend = self._last.backend(stream.loss, stream.fit_intercept, self._threads)
        objective = backend.value(backend.scores(x)) + penalty_of(learner.penalty, x[: backend.n_coefficients])
        return Assessment(x, objective, fault=None if math.isfinite(objective) else Status.DIVERGED)


class StreamDriver(Loop):
    """A solve on a stream. An epoch is a chunk."""

    _run: _StreamRun

    def __init__(self, stream: Stream, options: Options) -> None:
        super().__init__(options)
        self._stream, self._context, self._has_goal = stream, BaseContext(**self._shared(None)), False

    def solve(self, solver: str | Solver, warm_start: Any) -> Result:
        chunks, options = self._stream.chunks, self._options
        # A run with a limit may need only the start of a file, and must not wait for all of it to be read.
        is_whole = options.max_epochs is None and options.max_seconds is None
        if is_whole and isinstance(chunks, Chunks) and chunks.can_and_must_be_mixed():
            with contextlib.closing(mixed(chunks, self._context.rng)) as in_random_order:
                return self._solve(in_random_order, solver, warm_start)
        return self._solve(iter(chunks), solver, warm_start)

    def _conclude(self, status: Status) -> Result:
        result = super()._conclude(status)
        self.complaint = self.complaint or (_ORDERED if self._run.drift.is_strong else None)
        return result

    def _solve(self, chunks: Iterator[Any], solver: str | Solver, warm_start: Any) -> Result:
        stream, settings = self._stream, named_solver("sgd" if solver == "auto" else solver)
        if not isinstance(settings, SGD):
            raise ValueError(
                f"{settings.name} needs all the rows at once, so it cannot take a Stream; use solver='sgd'"
            )
        origin = getattr(warm_start, "origin", Origin())
        if isinstance(warm_start, Result):
            state, warm_start = warm_start.state, (warm_start.coef, warm_start.intercept)
        elif warm_start is None or (isinstance(warm_start, tuple) and len(warm_start) == 2):
            state = None
        else:
            raise TypeError("warm_start must be a Result or a tuple (coef, intercept)")
        if warm_start is not None:
            n_features = len(warm_start[0])
        elif first := list(itertools.islice(chunks, 1)):
            n_features = checked_chunk(first[0], "chunk 0", stream.loss, None)[0].matrix.shape[1]
            chunks = itertools.chain((first.pop() for _ in range(1)), chunks)  # lets go of it once it is used
        else:
            raise ValueError("the stream has no chunks; a generator can be used only once")
        self._learner = learner = Learner(stream, settings, n_features, self._context.rng)
        self._score_shape = (learner.n_scores,) * (learner.n_scores > 1)
        if state is not None:
            learner.resume(state)
        elif warm_start is not None:
            coef = checked_vector(warm_start[0], "warm_start's coef", (n_features, *self._score_shape))
            intercept = checked_vector(warm_start[1], "warm_start's intercept", self._score_shape)
            learner.start = np.append(coef, intercept * stream.fit_intercept)
        run = _StreamRun(learner, chunks, self._options, origin, Drift(**(state or {}).get("drift", {})))
        try:
            return self._drive(lambda: run, sys.maxsize)
        except BaseException as fault:  # a stream cannot be replayed, so what it has taught must not be lost
            if run.is_between_chunks and run.passes and not (latest := run.certificate()).fault:
                self.latest = latest
                fault.result = self._result(Status.RUNNING)  # type: ignore[attr-defined]
                fault.add_note(f"This error's `result` holds the model from the first {run.passes:.0f} chunks.")
            raise

    def _result(self, status: Status) -> Result:
        learner, table = self._learner, self.latest.x.reshape(-1, *self._score_shape).copy()
        intercept = table[-1] if self._score_shape else float(table[-1])
        state = None if status is Status.DIVERGED else learner.state() | {"drift": dataclasses.asdict(self._run.drift)}
        return self._result_of(
            status, table[:-1], intercept, loss=self._stream.loss, classes=learner.classes, state=state,
            origin=self._run.origin,
        )  # fmt: skip
