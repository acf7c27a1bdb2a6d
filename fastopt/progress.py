"""A progress bar that appears only once a run has proved long."""

import math
import sys
from typing import Any

_DELAY_SECONDS = 1.0


class Progress:
    """Shows the share of the digits of accuracy that the run has gained. `wanted=None` means wherever a person is."""

    def __init__(self, wanted: bool | None, tol: float) -> None:
        watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        self._delay = 0.0 if wanted else _DELAY_SECONDS if wanted is None and watched else math.inf
        self._digits = max(-math.log10(max(tol, 1e-16)), 1.0)
        self._bar: Any = None

    def show(self, solver: str, epoch: int, seconds: float, error: float) -> None:
        if seconds < self._delay:
            return
        if self._bar is None:
            from tqdm import tqdm  # the plain bar works in notebooks too, with no widgets to install

            layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
            self._bar = tqdm(total=1.0, desc=solver, bar_format=layout, leave=False, miniters=0)
        self._bar.set_description_str(solver, refresh=False)
        self._bar.set_postfix_str(f"epoch {epoch}, error about {error:.0e}", refresh=False)
        share = -math.log10(max(error, 1e-16)) / self._digits if error < 1 else 0.0
        self._bar.n = min(share, 1.0)
        self._bar.update(0)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
