"""Why a run ended."""

import enum


class Status(enum.StrEnum):
    """Which test ended a run. Each equals its lower-case name."""

    GAP = enum.auto()
    STATIONARY = enum.auto()
    RUNNING = enum.auto()
    CALLBACK = enum.auto()
    VALIDATION = enum.auto()
    EXHAUSTED = enum.auto()
    MAX_EPOCHS = enum.auto()
    MAX_SECONDS = enum.auto()
    STALLED = enum.auto()
    DIVERGED = enum.auto()
    NOT_A_NUMBER = enum.auto()
    NO_OPTIMUM = enum.auto()

    @property
    def message(self) -> str:
        """The cause, and the remedy if one is needed."""
        return {
            Status.GAP: "the duality gap is within the tolerance",
            Status.STATIONARY: "the gradient is within the tolerance; this problem has no duality gap",
            Status.RUNNING: "the run has not ended",
            Status.CALLBACK: "the callback ended the run",
            Status.VALIDATION: "the loss on the validation set stopped falling",
            Status.EXHAUSTED: "the stream has no more chunks",
            Status.MAX_EPOCHS: "max_epochs ran out; raise it, loosen tol, or try standardize=True or another solver",
            Status.MAX_SECONDS: "max_seconds ran out; raise it, or go on with warm_start=result",
            Status.STALLED: "rounding error prevents further progress; loosen tol or strengthen the penalty",
            Status.DIVERGED: "the objective overflowed; use a smaller step, or rescale X, y or the offset",
            Status.NOT_A_NUMBER: "your function or its gradient returned NaN; mend it, or bound x to its domain",
            Status.NO_OPTIMUM: "there is no finite optimum; add a penalty, or check the targets",
        }[self]
