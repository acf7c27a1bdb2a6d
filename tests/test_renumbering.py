"""Columns are renumbered as NumPy would."""

import numpy as np
import pytest

from fastopt.data import renumbering


@pytest.mark.parametrize("n_columns", [1, 63, 64, 65, 5000])
def test_places_among_the_held_columns(n_columns, monkeypatch):
    monkeypatch.setattr(renumbering, "CALL_WORK", 37)
    indices = np.append(np.random.default_rng(n_columns).integers(n_columns, size=100), n_columns - 1).astype(np.int32)
    columns, places = np.unique(indices, return_inverse=True)
    np.testing.assert_equal(renumbering.renumbered(indices, n_columns, columns.size), (places, columns))
    assert renumbering.renumbered(indices, n_columns, columns.size - 1) is None
