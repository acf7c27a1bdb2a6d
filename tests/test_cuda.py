"""The GPU back end on a machine with no GPU. On one with a GPU, run `pytest tests/gpu`."""

import importlib.util
import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastopt as fo
from fastopt import linear_model
from fastopt.cli import main

GPU_TESTS = Path(__file__).parent / "gpu"
needs_numba_cuda = pytest.mark.skipif(
    sys.platform != "linux" or sys.version_info >= (3, 15), reason="the test extra has no numba-cuda here"
)
X, Y = np.array([[1.0, 0], [2, 1], [0, 3]]), np.array([1.0, 2, 4])


def run(*args, **environment):
    done = subprocess.run([sys.executable, *args], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done.stdout


@needs_numba_cuda
def test_kernels_match_the_cpu_in_the_simulator_and_compile(tmp_path):
    record = str(tmp_path / "launches")
    run("-m", "pytest", "-qx", "-pno:cacheprovider", GPU_TESTS, NUMBA_ENABLE_CUDASIM="1", FASTOPT_LAUNCHES=record)
    compiled = json.loads(run(GPU_TESTS / "compile_launches.py", record))
    assert all("sm_90" in found for found in compiled.values())

    sources = "\n".join(path.read_text() for path in Path(fo.__file__).parent.rglob("*.py"))
    kernels = {*re.findall(r"(?m)^@.*elementwise.*\ndef (\w+)", sources), "_apply", "_fold", "_sum", "_least", "_visit"}
    assert kernels <= {key.partition("(")[0] for key in compiled}
    for layout in ("CsrRows", "DenseRows"):
        for bits in (32, 64):
            pattern = re.compile(rf"{layout}\(array\(float{bits}.*_Slopes", re.IGNORECASE)
            passes = [found for key, found in compiled.items() if pattern.search(key)]
            assert passes
            for found in passes:
                assert {"shfl", f"ld.global.f{bits}"} <= set(found)
                assert [name[-3:] for name in found if "add" in name] == ["f64"]  # float32 sums would drift


@needs_numba_cuda
def test_the_error_says_what_is_missing():
    script = """
import pytest, fastopt as fo
from types import SimpleNamespace as Stub
from fastopt.backends.cuda.runtime import cuda
from numba.cuda.cudadrv.driver import CudaAPIError, CudaSupportError

def failing(error):
    def call(*args):
        raise error
    return call

def check(kind, message):
    with pytest.raises(kind, match=message):
        fo.solve(fo.Problem([[1.0], [2.0]], [1, 2]), device="cuda")

check(RuntimeError, "found no (GPU|working NVIDIA driver)")
cuda.current_context = failing(CudaSupportError("Error at driver init: Call to cuInit results in CUDA_ERROR_NO_DEVICE"))
check(RuntimeError, "found no GPU")
cuda.current_context = lambda: Stub(device=Stub(id=0), get_memory_info=lambda: (0, 8e9))
cuda.device_array = failing(CudaAPIError(2, "CUDA_ERROR_OUT_OF_MEMORY"))
check(MemoryError, "too little GPU memory.* 0 of 8,000 MB is free")
"""
    run("-c", script, CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize(
    "call",
    [
        lambda task: fo.solve(task, device="cuda"),
        lambda task: fo.path(task, strengths=[1e9], device="cuda"),
        lambda task: fo.cross_validate(task, folds=3, device="cuda"),
        lambda task: fo.solve_many(fo.MultiOutput(X, np.c_[Y, Y]), device="cuda"),
        lambda task: fo.Evaluator(task, device="cuda"),
        *(
            lambda task, name=name: getattr(linear_model, name)(device="cuda").fit(np.tile(X, (50, 1)), np.tile(Y, 50))
            for name in linear_model.__all__
            if "device" in inspect.signature(getattr(linear_model, name).__init__).parameters
        ),
    ],
)
def test_every_interface_asks_for_the_gpu_and_names_a_missing_package(call, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="numba-cuda"):
        call(fo.Problem(X, Y, penalty=fo.L1(1)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fo.solve(fo.Problem(X, Y), device="gpu"), "device must be"),
        (lambda: fo.solve(fo.Problem(X, Y), "cd", device="cuda"), "cd needs to run on cpu, not cuda.*'newton'"),
        (lambda: fo.solve(fo.Problem(X, Y, penalty=fo.Simplex()), device="cuda"), "only the penalties"),
        (lambda: fo.solve(fo.Objective(np.sum, np.ones_like, np.zeros(2)), device="cuda"), "only on the CPU"),
        (lambda: fo.solve(fo.Stream([(X, Y)]), device="cuda"), "only on the CPU"),
    ],
)
def test_nothing_falls_back_to_the_cpu(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_importing_fastopt_leaves_cuda_alone():
    assert run("-c", "import sys, fastopt; print('numba.cuda' in sys.modules)").strip() == "False"


def test_the_command_says_what_is_missing_in_one_line(tmp_path, monkeypatch, capsys):
    def no_driver(*_):
        raise RuntimeError("device='cuda' found no working NVIDIA driver")

    fo.write_libsvm(tmp_path / "data", X, Y)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    for cause in "needs the numba-cuda package", "found no working NVIDIA driver":
        assert main(["fit", str(tmp_path / "data"), "--loss", "squared", "--device", "cuda"]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line
        monkeypatch.setattr("fastopt.driver.on_gpu", no_driver)
