"""A file's rows in random order, in bounded memory."""

import tempfile
from collections.abc import Generator
from pathlib import Path

import numpy as np

from fastopt.files.dataset import Dataset
from fastopt.files.mapped import write_mapped
from fastopt.files.reader import Chunks

# A chunk is made of about so many stretches of rows, spread evenly over the file.
_STRETCHES = 256


def mixed(chunks: Chunks, rng: np.random.Generator) -> Generator[Dataset, None, None]:
    """As many chunks, each a fair sample of the whole. The rows wait in a temporary mapped file."""
    with tempfile.TemporaryDirectory(prefix="fastopt-") as folder:
        X, y = write_mapped(Path(folder) / "rows.csr", chunks)
        n_rows, size = y.size, min(chunks.rows, y.size)
        length, n_chunks = max(size // _STRETCHES, 1), -(-n_rows // size)
        try:
            for k in rng.permutation(n_chunks):
                rows = (np.arange(k * length, n_rows, n_chunks * length)[:, None] + np.arange(length)).ravel()
                rows = rows[rows < n_rows]
                order = rng.permutation(rows.size)  # after the disk has been read in its own order
                yield Dataset.of(X[rows][order], y[rows][order], chunks.index_base, chunks.reader.guesses)
        finally:
            del X, y  # Windows cannot delete a file that is mapped
