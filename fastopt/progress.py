"""A progress bar that appears only once a run has proved long."""

import math
import sys
import time
from typing import Any, cast

_DELAY_SECONDS = 1.0


class Progress:
    """`wanted=None` means wherever a person is watching."""

    def __init__(self, wanted: bool | None) -> None:
        self._wanted, self._bar = wanted, cast(Any, None)
        self._appears = time.perf_counter() + (0.0 if wanted else _DELAY_SECONDS if wanted is None else math.inf)

    def is_due(self) -> bool:
        if time.perf_counter() < self._appears:
            return False
        if self._wanted is None:
            self._wanted = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        return self._wanted

    def show(self, label: str, share: float, note: str) -> None:
        if not self.is_due():
            return
        if self._bar is None:
            from tqdm import tqdm  # the plain bar works in notebooks too, with no widgets to install

            layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
            self._bar = tqdm(total=1.0, desc=label, bar_format=layout, leave=False, miniters=0)
        self._bar.set_description_str(label, refresh=False)
        self._bar.set_postfix_str(note, refresh=False)
        self._bar.n = min(share, 1.0)
        self._bar.update(0)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
