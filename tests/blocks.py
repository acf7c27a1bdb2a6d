"""The reference's cases as Dask arrays."""

import dask.array as da
import numpy as np

# Uneven, with an empty block and one of a single row.
SHARES = (0, 0.1, 0.1, 0.55, 0.559, 1)


def split(whole, convert=None):
    if whole is None:
        return None
    lengths = tuple(np.diff([int(share * whole.shape[0]) for share in SHARES]).tolist())
    array = da.from_array(whole, (lengths, *whole.shape[1:]), asarray=False, name=False)
    return array.map_blocks(lambda block, block_id: convert(block_id[0], block), meta=whole[:0]) if convert else array


def by_label(case):
    order = np.argsort(case.y, kind="stable")
    parts = {name: getattr(case, name) for name in ("X", "y", "weights", "offset")}
    return case.but(**{name: part[order] for name, part in parts.items() if part is not None})


def on_dask(case):
    """Only its `problem` and `solve` are of use."""
    return case.but(**{name: split(getattr(case, name)) for name in ("X", "y", "weights", "offset")})
