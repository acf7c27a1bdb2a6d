"""Passes over all the rows, on an NVIDIA GPU. Numba's CUDA target is imported only when one is asked for."""

import importlib.util

from fastopt.backends.base import Backend
from fastopt.backends.cpu import CpuBackend
from fastopt.losses import loss_name
from fastopt.penalties.protocol import Regulariser
from fastopt.penalties.separable import Separable


def on_gpu(host: Backend, penalty: Regulariser) -> Backend:
    """The same problem on the current GPU, or an error that says why it cannot be."""
    if not isinstance(host, CpuBackend):
        raise ValueError(f"device='cuda' needs data on this machine, but it is on {host.place}")
    if not type(host.loss).__module__.startswith(("fastopt.losses.classification", "fastopt.losses.regression")):
        raise ValueError(f"device='cuda' takes only the built-in losses, not {loss_name(host.loss)}")
    if not isinstance(penalty, Separable):
        raise ValueError("device='cuda' takes only the penalties L1, L2, ElasticNet and Box, or none")
    if importlib.util.find_spec("numba_cuda") is None:
        raise ImportError("device='cuda' needs the numba-cuda package, which fastopt's `cuda` extra installs")
    from fastopt.backends.cuda.backend import CudaBackend

    return CudaBackend(host)
