"""Comparing solvers. Where the clock matters it is a false one, which only the test moves."""

import io
import json
import time

import numpy as np
import pytest
from matplotlib.figure import Figure
from reference import random_case
from scipy.optimize import minimize

import fastopt as fo
from fastopt.driver import Driver

CASE = random_case("logistic", l2=0.01)


def bfgs(problem, tol):
    x = minimize(lambda x: CASE.objective(x[:-1], x[-1]), np.zeros(problem.n_features + 1), tol=tol).x
    return x[None, :-1], x[-1:]  # in scikit-learn's shapes


@pytest.fixture(scope="module")
def race():
    return fo.compare(CASE.problem(), ["saga", fo.SAGA(step=1e-5), "saga", bfgs], seeds=[4, 5, 6], max_epochs=300)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return (now := [0.0])


def test_the_table_has_the_passes_that_separate_solves_need(race):
    best = CASE.solve(tol=1e-12).objective
    assert race.optimum == pytest.approx(best, rel=1e-9)
    assert list(race.traces) == ["saga", "saga(step=1e-05)", "saga #2", "bfgs"]
    histories = [CASE.solve("saga", seed=seed, check_every=1, tol=1e-8).history for seed in (4, 5, 6)]
    for entry in race.table[:3]:
        passes = [history.passes[history.objective <= best * (1 + entry.accuracy)][0] for history in histories]
        assert (entry.passes, entry.n_reached) == (np.median(passes), 3)
        assert 0 < entry.fastest <= entry.seconds <= entry.slowest
    assert [(entry.seconds, entry.n_reached) for entry in race.table[3:6]] == [(np.inf, 0)] * 3
    assert "3 of 3: max_epochs" in str(race).splitlines()[2]
    assert (race.table[-1].n_reached, np.isnan(race.table[-1].passes)) == (3, True)


def test_the_json_is_strict_and_says_where_it_ran(race, tmp_path):
    race.to_json(tmp_path / "race.json")
    content = json.loads((tmp_path / "race.json").read_text(), parse_constant=pytest.fail)
    assert content["environment"]["versions"]["numpy"] == np.__version__
    assert content["table"][3]["seconds"] is None
    assert content["traces"]["saga"][1]["objective"] == race.traces["saga"][1].objective.tolist()


def test_monitoring_and_the_first_run_are_off_the_clock(clock, monkeypatch):
    def slow_result(*arguments, original=Driver._result):
        clock[0] += 100
        return original(*arguments)

    def outside(problem, report, seed):
        clock[0] += 50 * (not seeds)  # as if compiling
        seeds.append(seed)
        for passes, share in enumerate([0.5, 0.9, 1.0, 7.0], 1):
            clock[0] += 1
            if report(share * best.coef, share * best.intercept, passes):
                return

    seeds, best = [], CASE.solve(tol=1e-12)
    monkeypatch.setattr(Driver, "_result", slow_result)
    race = fo.compare(CASE.problem(), ["saga", outside], seeds=2, max_seconds=1e9)
    assert [run.seconds.tolist() for run in race.traces["outside"]] == [[1, 2, 3]] * 2
    assert race.traces["outside"][0].objective[0] == pytest.approx(CASE.objective(best.coef / 2, best.intercept / 2))
    assert (seeds, race.table[-1].passes, race.table[2].seconds) == ([0, 0, 1], 3, 0)


def test_labels_stay_text_in_the_plot_and_the_notebook():
    labels = [r"_$\bad{$", "<b>&"]
    race = fo.compare(CASE.problem(), dict.fromkeys(labels, "newton"), seeds=1)
    by_time, by_passes = race.plot((figure := Figure()).subplots(1, 2))
    figure.savefig(io.BytesIO())
    assert [text.get_text() for text in by_time.get_legend().get_texts()] == labels
    np.testing.assert_array_equal(by_passes.lines[0].get_xdata(), race.traces[labels[0]][0].passes)
    assert "&lt;b&gt;&amp;" in race._repr_html_()


def test_a_users_function_can_be_raced():
    bowl = fo.Objective(lambda x: 1 + np.sum((x - 2) ** 2), lambda x: 2 * (x - 2), np.zeros((2, 3)))
    race = fo.compare(bowl, {"gd": "gd", "guess": lambda _: np.full((2, 3), 2.01)}, seeds=1)
    assert (race.optimum, [entry.n_reached for entry in race.table]) == (pytest.approx(1), [1, 1, 1, 1, 0, 0])


def test_an_exact_fit_and_a_solver_that_diverges():
    problem = fo.Problem(CASE.X, CASE.dense.sum(axis=1))
    race = fo.compare(problem, {"newton": "newton", "nan": lambda _: np.full(problem.n_features, np.nan)}, seeds=1)
    assert [entry.n_reached for entry in race.table] == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("solvers", "options", "message"),
    [
        (["sago"], {}, "solver must be one of"),
        ([fo.SAGA], {}, "not their class"),
        ([], {}, "at least one solver"),
        ([lambda problem: None], {}, "must return coef"),
        (["saga"], {"accuracies": [0]}, "each accuracy must be above 0"),
        (["saga"], {"seeds": 0}, "seeds must be at least 1"),
    ],
)
def test_bad_arguments_are_refused(solvers, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fo.compare(CASE.problem(), solvers, **options)


def test_an_outside_solver_that_blows_up_only_loses():
    race = fo.compare(CASE.problem(), {"wild": lambda p: np.full(p.n_features, 1e200), "newton": "newton"}, seeds=1)
    assert [entry.n_reached for entry in race.table] == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("answer", [np.zeros(1), [np.zeros(3), 0.0], {"x": 1}])
def test_a_wrong_answer_is_blamed_on_the_outside_solver(answer):
    with pytest.raises(ValueError, match="solver's coef"):
        fo.compare(CASE.problem(), [lambda _: answer], seeds=1)


def test_a_false_optimum_gives_no_false_times():
    with pytest.raises(ValueError, match="is not the least objective"):
        fo.compare(CASE.problem(), ["newton"], optimum=1.01 * CASE.solve().objective)
