"""JSON that any parser accepts."""

import datetime
import json
import math
from typing import Any

import numpy as np


def to_json(content: Any, indent: int | None = None) -> str:
    """NumPy's arrays and numbers become plain ones, bytes and dates become text, and infinity and NaN become null."""
    return json.dumps(_plain(content), indent=indent, allow_nan=False)


def as_text(label: Any) -> str:
    return label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)


def _plain(content: Any) -> Any:
    if isinstance(content, np.ndarray | np.generic):
        content = content.tolist()
    if isinstance(content, bytes | datetime.date | datetime.timedelta):
        return as_text(content)
    if isinstance(content, dict):
        return {name: _plain(value) for name, value in content.items()}
    if isinstance(content, list | tuple):
        return [_plain(value) for value in content]
    return None if isinstance(content, float) and not math.isfinite(content) else content
