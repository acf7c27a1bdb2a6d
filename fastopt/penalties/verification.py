"""Check a user's prox against the value.

If w is the prox of v, then (v − w)/step is a subgradient at w. So its line must stay below the penalty at the prox of a
neighbour of v, which also shows that the penalty is convex.
"""

from typing import Any

import numpy as np

from fastopt.jit import Floats

_SAMPLED_FEATURES = 16
_STEPS = (1e-3, 0.7, 1e3)
_OUTWARD = np.geomspace(1.1e-6, 1e6, 49)
_INPUTS = np.sort(np.outer([-1.001, -1, 1, 1.001], _OUTWARD).ravel())


def _refuse_faults(penalty: Any, v: Floats, w: Floats, values: Floats, step: float, places: list[str]) -> None:
    """The axes of v and w are: sequences of neighbours, those neighbours, and coefficients."""
    name, size = type(penalty.formulas.source).__name__, np.abs(v) + np.abs(w)
    moves, slopes, rises = np.diff(w, axis=1), (v - w) / step, np.diff(values)
    spans = np.abs(moves) + 1e-3 * size[:, 1:]
    slack = 1e-9 * (values[:, 1:] + values[:, :-1]) + 1e-14 * (1 + np.abs(values[:, 1:]))
    slack += np.sum(spans * (1e-12 * (size[:, 1:] + size[:, :-1]) / step + 1e-9 * np.abs(slopes[:, 1:])), axis=2)
    under, over = (np.sum(ends * moves, axis=2) for ends in (slopes[:, :-1], slopes[:, 1:]))
    for faults, rule in (
        (~np.isfinite(w).all(axis=2), "prox must be finite"),
        (~np.isfinite(values) & (size.max(axis=2) < 30), "value must be finite wherever prox may land"),
        (values < -1e-14, "value must never be negative, so add a constant"),
        (under > over + slack, "value must be convex, but its prox says otherwise"),
        ((rises < under - slack) | (rises > over + slack), "prox does not minimise step·value(w) + (w - v)²/2"),
    ):
        if faults.any():
            distances = np.where(faults, np.abs(np.log(size.max(axis=2)))[:, : faults.shape[1]], np.inf)
            k, t = np.unravel_index(np.argmin(distances), faults.shape)
            given, found = (np.array2string(part[k, t].squeeze(), precision=6, threshold=6) for part in (v, w))
            raise ValueError(f"{name}.{rule}; see {places[k]}v={given}, step={step:g}, prox={found}")


def check_terms(penalty: Any, n_features: int) -> None:
    features = np.unique(np.linspace(0, n_features - 1, min(n_features, _SAMPLED_FEATURES)).astype(np.int64))
    j, v, shape = features.repeat(_INPUTS.size), np.tile(_INPUTS, features.size), (features.size, _INPUTS.size, 1)
    with np.errstate(all="ignore"):
        for step in _STEPS:
            w = penalty.proxes(j, v, step)
            values = penalty.terms(j, w).reshape(shape[:2])
            _refuse_faults(penalty, v.reshape(shape), w.reshape(shape), values, step, [f"j={k}, " for k in features])


def check_vector(penalty: Any, size: int) -> None:
    start, nudge = np.random.default_rng(0).standard_normal((2, size))
    penalty.nearest(0, start, 1.0)
    # Python, unlike compiled code, checks indices.
    if (shape := np.shape(penalty.formulas.source.prox(start.copy(), 1.0))) != start.shape:
        raise ValueError(f"{penalty.formulas!r}.prox must return the shape {start.shape}, not {shape}")
    with np.errstate(all="ignore"):
        for step in _STEPS:
            for scale in (1e-2, 1.0, 1e2):
                v = scale * np.array([start, start + 1e-3 * nudge, 1.01 * start])
                w = np.array([penalty.nearest(0, point, step) for point in v])
                values = np.array([penalty.term(0, point) for point in w])
                _refuse_faults(penalty, v[None], w[None], values[None], step, [""])
