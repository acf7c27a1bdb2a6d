"""What only a fresh interpreter can show: the compile cache, imports, Ctrl-C and the command."""

import gc
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numba.core.event
import pytest

import fastopt as fo
from fastopt import jit
from fastopt.cli import main

PACKAGE = Path(fo.__file__).parent
SOLVE = """
import numba.core.event, fastopt as fo
with numba.core.event.install_recorder("numba:compile") as events:
    result = fo.solve(fo.Problem([[-1.0], [1.0]], [-3.0, 3.0], penalty=fo.L2(1), fit_intercept=False), "sdca")
print(len(events.buffer) > 0, result.history.objective[0])
"""


def output_of(program, folder, **variables):
    """With no bytecode files, which go stale themselves when an edit keeps a file's size and time."""
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | variables
    command = [sys.executable, "-B", "-W", "error", "-c", program]
    return subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture
def install(tmp_path):
    return shutil.copytree(PACKAGE, tmp_path / "fastopt", ignore=shutil.ignore_patterns("__pycache__"))


def test_the_cache_is_used_again_but_never_when_stale_or_damaged(install):
    assert output_of(SOLVE, install.parent).split() == ["True", "4.5"]
    assert output_of(SOLVE, install.parent).split() == ["False", "4.5"]

    cached = next(install.rglob("*.gaps-*.nbc"))
    cached.write_bytes(cached.read_bytes()[:1000])
    assert output_of(SOLVE, install.parent).split() == ["True", "4.5"]

    # The edit is to a file that holds no kernel, and keeps its size and its time.
    formulas = install / "losses" / "regression.py"
    times = formulas.stat()
    formulas.write_bytes(formulas.read_bytes().replace(b"(z - y) * (z - y) / 2", b"(z - y) * (z - y) / 3"))
    os.utime(formulas, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert output_of(SOLVE.replace('"sdca"', '"sdca", tol=1'), install.parent).split() == ["True", "3.0"]


def test_an_install_with_nowhere_to_write_works(install):
    # A file in the place of each cache folder stops even root.
    for folder in {path.parent for path in install.rglob("*.py")}:
        (folder / "__pycache__").touch()
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(install / "__pycache__"))
    assert output_of(SOLVE, install.parent, **nowhere).split() == ["True", "4.5"]
    assert not list(install.parent.rglob("*.nbc"))


@pytest.mark.parametrize("is_collecting", [False, True])
def test_a_body_compiles_once_for_all_its_callers_and_the_collector_is_left_as_it_was(is_collecting):
    @jit.formula
    def half(x):
        return x / 2

    @jit.inline
    def quarter(x):
        return half(half(x))

    eighth = jit.over_user_code(jit.kernel(lambda x: half(quarter(x))), True)
    gc.enable() if is_collecting else gc.disable()
    try:
        with numba.core.event.install_recorder("numba:compile") as events:
            assert eighth(8.0) == 1
        assert gc.isenabled() == is_collecting
    finally:
        gc.enable()
    assert sum(event.is_start for _, event in events.buffer) == 3


def test_a_solve_imports_no_extra():
    program = SOLVE + "import sys; print({'sklearn', 'matplotlib', 'tqdm', 'pandas', 'cvxpy'} & set(sys.modules))"
    assert output_of(program, PACKAGE.parent).splitlines()[-1] == "set()"


ENDLESS = """
import warnings, numpy as np, fastopt as fo
warnings.simplefilter("ignore")
X = fo.datasets.documents(30_000, 5000)
y = fo.datasets.planted_targets(X, "logistic")
problems = fo.MultiOutput(X, np.stack([y, -y], axis=1), "logistic", fo.L2(1e-9))
def job(epochs):
    return {call}.coef
before = job(1)
try:
    print("running", flush=True)
    job(10**9)
except KeyboardInterrupt:
    print("interrupted", flush=True)
print((job(1) == before).all())
"""


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
@pytest.mark.parametrize(
    "call",
    [
        "fo.solve(problems[0], fo.SAGA(step=1e-9), max_epochs=epochs)",
        "fo.solve(problems[0], fo.SDCA(accelerate=False), max_epochs=epochs, n_threads=2)",
        "fo.solve_many(problems, fo.SAGA(step=1e-9), max_epochs=epochs, n_threads=2)",
    ],
)
def test_ctrl_c_ends_a_run_that_would_not_end_and_the_problem_is_reusable(call):
    program = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + ENDLESS.format(call=call)
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "running\n"
            time.sleep(0.3)
            child.send_signal(signal.SIGINT)
            assert child.wait(60) == 0
            assert child.stdout.read().split() == ["interrupted", "True"]
        finally:
            child.kill()


def test_the_demo_prints_a_certified_answer(capsys):
    assert main(["demo", "--rows", "2000", "--columns", "500"]) == 0
    printed = dict(re.findall(r"^(time|objective|gap) +(\S+)", capsys.readouterr().out, re.MULTILINE))
    assert float(printed["time"]) >= 0
    assert 0 <= float(printed["gap"]) <= 1.05e-6 * float(printed["objective"])


def test_the_demo_refuses_a_bad_size_in_one_line(capsys):
    assert main(["demo", "--rows", "0"]) == 1
    assert capsys.readouterr().err.startswith("fastopt: the number of rows must be at least 1")
