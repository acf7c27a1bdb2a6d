"""Runs that take over from one another."""

from collections.abc import Generator

from fastopt.certificate import Certificate
from fastopt.solvers.base import Run

# Yields the run for each next epoch, and is sent that epoch's guess at the error. It returns the run that is to finish.
Plan = Generator[Run, float, Run]


class Relay(Run):
    """Follows a plan, which must move on from a run that has stalled. That run's point stands until it is bettered."""

    def __init__(self, plan: Plan) -> None:
        self._plan: Plan | None = plan
        self._estimate: float | None = None
        self._run = self._next(plan)
        super().__init__(self._run.name, self._run.context)
        self.passes = self._counted = self._run.passes
        self._left_at: Certificate | None = None  # by a run that stalled

    def _next(self, plan: Plan) -> Run:
        try:
            return next(plan) if self._estimate is None else plan.send(self._estimate)
        except StopIteration as end:
            self._plan = None
            return end.value

    def step(self) -> float:
        return self.leap(1, 0.0)[1]

    def leap(self, most: int, goal: float) -> tuple[int, float]:
        if self._plan and self._estimate is not None and (run := self._next(self._plan)) is not self._run:
            self._left_at = self.certificate() if self._run.stalled else self._left_at
            self._run, self._counted = run, 0.0
        n_epochs, self._estimate = self._run.leap(most, goal)
        self.passes += self._run.passes - self._counted
        self.name, self._counted = self._run.name, self._run.passes
        self.stalled = self._run.stalled and not self._plan
        return n_epochs, self._estimate

    def certificate(self) -> Certificate:
        reached, left = self._run.certificate(), self._left_at
        return left if left and left.gap < reached.gap and left.error <= reached.error else reached
