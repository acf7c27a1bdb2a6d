"""Limits, callbacks, warm starts, history and progress."""

import io
import sys

import numpy as np
import pytest
from reference import SOLVERS, random_case

import fastopt as fo
from fastopt import progress

CASE = random_case("logistic", l2=1e-3)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("limit", "epochs"), [({"max_epochs": 1}, 1), ({"max_seconds": 0}, 0)])
def test_a_limit_ends_the_run_with_a_true_gap_and_a_warning(solver, limit, epochs):
    (name,) = limit
    with pytest.warns(fo.ConvergenceWarning, match=f"relative error of .*{name} ran out; raise it") as caught:
        result = fo.solve(CASE.problem(), solver, tol=1e-14, **limit)
    assert (result.status, result.converged, result.history.epochs[-1]) == (name, False, epochs)
    assert caught[0].filename == __file__
    CASE.check_claims(result)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_callback_sees_each_epoch_and_can_end_the_run(solver):
    seen = []
    result = CASE.solve(solver, callback=seen.append)
    assert [so_far.history.epochs[-1] for so_far in seen] == list(range(1, int(result.history.epochs[-1]) + 1))
    for so_far in seen:
        CASE.check_claims(so_far)
    stopped = CASE.solve(solver, tol=0, callback=lambda _: True)
    assert (stopped.status, stopped.history.epochs[-1]) == ("callback", 1)


@pytest.mark.parametrize("solver", SOLVERS)
def test_history_ends_at_the_result(solver):
    result = CASE.solve(solver, check_every=1)
    history = result.history
    np.testing.assert_array_equal(history.epochs, np.arange(history.epochs.size))
    assert (np.diff(history.passes) > 0).all()
    assert (np.diff(history.seconds) >= 0).all()
    assert (history.gap >= history.objective - CASE.optimum).all()
    assert (history.objective[-1], history.gap[-1]) == (result.objective, result.gap)


def test_svrg_counts_its_snapshots_as_passes():
    passes = CASE.solve(fo.SVRG(inner_steps=360), check_every=1).history.passes
    np.testing.assert_allclose(np.diff(passes)[1:], 4)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_warm_start_at_the_answer_takes_no_epoch(solver):
    first = CASE.solve(solver, tol=1e-9)
    coef = first.coef.copy()
    again = CASE.solve(solver, warm_start=first)
    assert again.history.epochs[-1] == 0
    again.coef[:] = 0
    np.testing.assert_array_equal(first.coef, coef)


@pytest.mark.parametrize("solver", ["sdca", "saga", "sag", "svrg"])
def test_the_seed_decides_the_bits(solver):
    first, same, other = (CASE.solve(solver, seed=seed).coef.tobytes() for seed in (1, 1, 2))
    assert first == same != other


@pytest.mark.parametrize("kind", [fo.SAGA, fo.SAG, fo.SVRG])
def test_a_wild_step_is_reported_with_a_finite_point(kind):
    with pytest.warns(fo.ConvergenceWarning, match="use a smaller step"):
        result = random_case().solve(kind(step=50.0))
    assert result.status == "diverged"
    assert np.isfinite(result.coef).all()


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "wanted", "delay", "shown"),
    [
        (Terminal, None, 0, True),
        (Terminal, None, 1e6, False),
        (Terminal, False, 0, False),
        (io.StringIO, None, 0, False),
        (io.StringIO, True, 1e6, True),
    ],
)
def test_the_bar_appears_on_long_runs_that_are_watched(stream, wanted, delay, shown, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "_DELAY_SECONDS", delay)
    CASE.solve("saga", progress=wanted)
    assert ("saga" in sys.stderr.getvalue()) == shown


@pytest.mark.parametrize("validation", [None, (CASE.X, CASE.y, None, CASE.offset)], ids=["plain", "validated"])
@pytest.mark.parametrize("answer", [True, np.True_, 1, "text", np.ones(2), False, None], ids=repr)
def test_only_a_boolean_from_a_callback_ends_the_run(answer, validation):
    result = fo.solve(CASE.problem(), "newton", callback=lambda _: answer, validation=validation, patience=99)
    assert result.status == ("callback" if answer is True or answer is np.True_ else "gap")


def test_a_validation_set_needs_an_offset_if_the_fitted_rows_have_one():
    case = random_case("logistic", weighted=True, l2=1e-3)
    for problem in case.problem(), fo.Stream([(case.X, case.y, None, case.offset)], "logistic"):
        for rest in (), (case.weights,), (None, None):
            with pytest.raises(ValueError, match="validation needs its own"):
                fo.solve(problem, validation=(case.X, case.y, *rest))
        result = fo.solve(problem, validation=(case.X, case.y, None, case.offset), patience=99)
        margins = case.y * result.predict_scores(case.X, case.offset)
        assert result.validation_losses[-1] == pytest.approx(np.logaddexp(0, -margins).mean())
