"""The checked options of a solve."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastopt.checks import check_choice, checked_count, checked_flag, checked_number
from fastopt.result import Result
from fastopt.threads import MAX_THREADS

DEVICES = ("cpu", "cuda")


def asks_to_stop(answer: Any) -> bool:
    """Only a boolean does, since a callback may end in a call, such as `write`, that happens to return something."""
    return answer is True or answer is np.True_


@dataclass(frozen=True)
class Options:
    """See `solve`. `path` and `solve_many` take the same."""

    tol: float = 1e-6
    seed: int | None = 0
    max_epochs: int | None = None
    max_seconds: float | None = None
    callback: Callable[[Result], Any] | None = None
    check_every: int | None = None
    n_threads: int | None = None
    progress: bool | None = None
    device: str = "cpu"

    @classmethod
    def of(cls, given: dict[str, Any], function: str) -> "Options":
        if unknown := given.keys() - cls.__annotations__.keys():
            raise TypeError(f"{function} has no option {min(unknown)!r}; it takes {', '.join(cls.__annotations__)}")
        return cls(**given)

    def __post_init__(self) -> None:
        self.__dict__["tol"] = checked_number(self.tol, "tol")
        if self.max_epochs is not None:
            checked_count(self.max_epochs, "max_epochs")
        if self.seed is not None:
            checked_count(self.seed, "seed")
        if self.max_seconds is not None:
            self.__dict__["max_seconds"] = checked_number(self.max_seconds, "max_seconds")
        if self.callback is not None and not callable(self.callback):
            raise TypeError(f"callback must be a function, not {self.callback!r}")
        if self.check_every is not None:
            checked_count(self.check_every, "check_every", 1)
        if self.n_threads is not None:
            self.__dict__["n_threads"] = checked_count(self.n_threads, "n_threads", 1, MAX_THREADS)
        if self.progress is not None:
            checked_flag(self.progress, "progress")
        check_choice(self.device, "device", DEVICES)

    def require_cpu(self, what: str) -> None:
        if self.device != "cpu":
            raise ValueError(f"{what} runs only on the CPU, so it cannot take device={self.device!r}")
