"""These tests need a GPU, or the simulator, under which `tests/test_cuda.py` runs them to record their launches."""

import inspect
import os
import pickle
import sys
import warnings

import numpy as np
import pytest

from fastopt.backends.cuda import runtime


def on_host(value):
    if isinstance(value, tuple):
        parts = map(on_host, value)
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return np.empty((1,) * value.ndim, value.dtype) if hasattr(value, "copy_to_host") else value


@pytest.fixture(autouse=True, scope="session")
def recorded_launches():
    launches, launch = [], runtime.launch

    def record(kernel, n_blocks, *args):
        least = inspect.getclosurevars(kernel).nonlocals.get("least")
        launches.append(pickle.dumps((kernel.__module__, kernel.__name__, least, on_host(args))))
        launch(kernel, n_blocks, *args)

    with pytest.MonkeyPatch.context() as patch:
        if path := os.environ.get("FASTOPT_LAUNCHES"):
            patch.setattr(runtime, "launch", record)
        yield
    if path:
        with open(path, "wb") as file:
            pickle.dump(launches, file)


@pytest.fixture(autouse=True)
def simulated_threads():
    if runtime.SIMULATED:  # whose threads take turns, and do not inherit NumPy's error state
        sys.setswitchinterval(1e-5)
        warnings.simplefilter("ignore", RuntimeWarning)


@pytest.fixture
def one_thread_a_block(monkeypatch):
    """A solve is too many launches for the simulator's barriers. The passes are tested with them."""
    if runtime.SIMULATED:
        monkeypatch.setattr(runtime, "WARP", 1)
        monkeypatch.setattr(runtime, "BLOCK", 1)
        # A lone thread waits for nobody, and need not be polled.
        thread = "numba.cuda.simulator.kernel.BlockThread"
        monkeypatch.setattr(f"{thread}.syncthreads", lambda self: None)
        monkeypatch.setattr(f"{thread}.is_alive", lambda self: self.join())
