"""Threads that share a sweep give the same bits, however many of them get to run."""

import itertools
import time

import numpy as np
import pytest
import scipy.sparse as sp

import fastopt as fo
from fastopt.solvers import shared_sweeps
from fastopt.threads import Threads

X = fo.datasets.documents(40_000, 1500, 40)


def bits(matrix=X, loss="logistic"):
    problem = fo.Problem(matrix, fo.datasets.planted_targets(X, loss, n_classes=3), loss, fo.L1(2e-5))
    return fo.solve(problem, "cd", n_threads=3).coef.tobytes()


@pytest.fixture
def calls(monkeypatch):
    """The parts that each call of the kernel was given. Set `calls.hook` to run something before each."""

    class Calls(list):
        hook = staticmethod(lambda arguments: arguments)

    seen, kernel = Calls(), shared_sweeps._sweep_parts
    monkeypatch.setattr(shared_sweeps, "_sweep_parts", lambda *a: seen.append(a[5:7]) or kernel(*seen.hook(a)))
    return seen


@pytest.mark.parametrize("loss", ["logistic", "multinomial"])
def test_one_thread_can_do_all_the_parts(loss, calls, monkeypatch):
    together = bits(loss=loss)
    assert {(0, 1), (1, 2), (2, 3)} <= set(calls)
    calls.clear()
    monkeypatch.setattr(Threads, "together", lambda self, task, most: [task(0, 1)])
    assert bits(loss=loss) == together
    assert all(first == 0 for first, _ in calls)


def test_a_team_whose_member_loses_its_core_disbands(calls):
    expected, count = bits(), itertools.count()

    def falter(arguments):
        *rest, first, last, mail, start, stop = arguments
        if first > 0 and next(count) % 2:
            time.sleep(0.05)
        return *rest, first, last, mail, start, min(stop, start + 100) if first > 0 else stop

    calls.clear()
    calls.hook = falter
    assert bits() == expected
    assert (0, 3) in calls


def test_columns_whose_rows_are_out_of_order_are_not_cut(calls):
    flipped = sp.csc_array(X[::-1])
    flipped.indices = X.shape[0] - 1 - flipped.indices
    coef = np.frombuffer(bits(flipped))
    assert not calls
    np.testing.assert_allclose(coef, np.frombuffer(bits()), atol=1e-3)
