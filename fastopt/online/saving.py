"""Settings as a name and plain values, so that a pickle names no class but the learner's."""

import dataclasses
from typing import Any

from fastopt import mirror_maps, penalties
from fastopt.losses import LOSSES

_KINDS: dict[str, Any] = {
    **{name: getattr(module, name) for module in (mirror_maps, penalties) for name in module.__all__},
    **LOSSES,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


def described(setting: Any) -> Any:
    """A dictionary for a map, a penalty or a loss. Anything else is left as it is."""
    if type(setting) not in _NAMES:
        return setting
    kind = penalties.ElasticNet if isinstance(setting, penalties.ElasticNet) else type(setting)
    names = setting._fields if hasattr(setting, "_fields") else [field.name for field in dataclasses.fields(setting)]
    return {"kind": _NAMES[kind], "settings": {name: described(getattr(setting, name)) for name in names}}


def rebuilt(description: Any) -> Any:
    if not isinstance(description, dict):
        return description
    return _KINDS[description["kind"]](**{name: rebuilt(value) for name, value in description["settings"].items()})
