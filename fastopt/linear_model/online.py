"""What `partial_fit` keeps between calls: one learner for each target."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from fastopt.chunks import Chunk
from fastopt.jit import Floats
from fastopt.linear_model.base import Model
from fastopt.solvers.sgd import SGD
from fastopt.solvers.stochastic.trajectory import TAKEN
from fastopt.streams import Learner, Stream

OVERFLOW = "the steps overflowed; scale the columns, lower eta0, or use learning_rate='optimal'"


class _Continuing(Learner):
    """Its schedule goes on from earlier steps, since the long first ones would undo a fitted model."""

    steps_before = 0.0

    def _begin(self, x: Floats) -> None:
        super()._begin(x)
        assert self._trajectory is not None
        self._trajectory.tally[TAKEN] = self.steps_before


class Online:
    """A call costs its chunk's entries, so the model is read out only when it is asked for."""

    def __init__(self, stream: Stream, settings: SGD, origin: dict[str, Any]) -> None:
        """`origin` is plain data: the estimator's parameters, the model's shape, the seed and the steps so far."""
        self.origin, self._has_own_steps = origin, settings.step is None
        n_features, n_targets = origin["shape"]
        self._learners = [
            _Continuing(stream, settings, n_features, np.random.default_rng(origin["seed"])) for _ in range(n_targets)
        ]
        for learner in self._learners:
            learner.steps_before = origin["steps"]
        self._model: Model | None = None
        self._copy: Model | None = None

    def start_from(self, model: Model) -> None:
        for learner, coef, intercept in zip(self._learners, model[0].T, model[1], strict=True):
            learner.start = np.append(coef, intercept * learner.stream.fit_intercept)

    def learn(self, chunk_at: Callable[[int], Chunk]) -> None:
        # The default steps are implicit, and cannot overflow. The user's own can, and must then be undone.
        before = None if self._has_own_steps else self.states()
        try:
            self._model = self._copy = None
            if not all(learner.learn(chunk_at(k)) for k, learner in enumerate(self._learners)):
                raise ValueError(OVERFLOW)
            if before:
                self.model()
        except BaseException:
            if before:
                self.resume(before)
            raise

    def model(self) -> Model:
        if self._model is None:
            points: list[Any] = [learner.point() for learner in self._learners]
            if any(x is None or not np.isfinite(x).all() for x in points):
                raise ValueError(OVERFLOW)
            table = np.column_stack(points)
            self._copy = copy.deepcopy(model := (table[:-1], table[-1]))
            self._model = model
        return self._model

    @property
    def was_read(self) -> bool:
        return self._model is not None

    def holds(self, model: Model) -> bool:
        """Whether this is the model as it was learnt, which the user may have edited since."""
        self.model()
        return all(map(np.array_equal, model, self._copy or ()))

    def states(self) -> list[dict[str, Any]]:
        return [learner.state() for learner in self._learners]

    def resume(self, states: list[dict[str, Any]]) -> None:
        self._model = self._copy = None
        for learner, state in zip(self._learners, states, strict=True):
            learner._trajectory = None
            learner.resume(copy.deepcopy(state))
