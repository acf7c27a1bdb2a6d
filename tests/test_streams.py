"""SGD over chunks of rows."""

import gzip
import itertools
import pickle
import signal
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from reference import random_case

import fastopt as fo
from fastopt.data.drift import Drift
from fastopt.solvers.stochastic.trajectory import Trajectory

CASE = random_case("logistic", (6000, 30), density=0.2)
SETTINGS = [
    (fo.SGD(), fo.L2(1e-3)),
    (fo.SGD(average="tail", batch_size=7), fo.ElasticNet(l1=1e-3, l2=0.1)),
    (fo.SGD(adagrad=True), fo.L1(1e-3)),
    (fo.SGD(fo.Decay(0.5), "step"), fo.L2Ball(1)),
    (fo.SGD(), fo.Simplex()),
]


def chunks(cuts, case=CASE):
    return ((case.X[start:stop], case.y[start:stop]) for start, stop in itertools.pairwise(cuts))


def fit(cuts, solver="sgd", penalty=None, case=CASE, **options):
    return fo.solve(fo.Stream(chunks(cuts, case), case.loss, penalty), solver, **options)


def bits(result):
    return np.append(result.coef, result.intercept).tobytes()


@pytest.mark.parametrize(("solver", "penalty"), SETTINGS, ids=repr)
def test_neither_chunks_nor_pickling_change_a_bit(solver, penalty):
    whole = fit([0, 6000], solver, penalty)
    assert bits(fit([0, 1, 1, 500, 1030, 1031, 4097, 6000], solver, penalty, check_every=1)) == bits(whole)
    for stop in 10, 1500, 4500:
        stored = pickle.loads(pickle.dumps(fit([0, stop], solver, penalty)))
        for _ in range(2):  # resuming leaves the result as it was
            assert bits(fit([stop, 5000, 6000], solver, penalty, warm_start=stored)) == bits(whole)
    assert bits(fit([10, 20], solver, penalty, warm_start=fit([0, 10], solver, penalty))) == bits(
        fit([0, 20], solver, penalty)
    )


def test_a_shuffled_stream_resumes_to_the_same_bits():
    solver = fo.SGD(sampling="shuffled")
    resumed = fit([2000, 6000], solver, warm_start=fit([0, 2000], solver), seed=5)
    assert bits(resumed) == bits(fit([0, 2000, 6000], solver)) != bits(fit([0, 2000, 6000]))


def test_a_stream_takes_the_steps_of_a_plain_loop():
    x, total = np.zeros(30), np.zeros(30)
    for k, (row, y) in enumerate(zip(CASE.dense, CASE.y, strict=True), 1):
        total, step = total + k * x, 0.3 / k**0.5
        x = (x + step * y * row / (1 + np.exp(y * row @ x))) / (1 + step * 0.01)
    result = fo.solve(
        fo.Stream(chunks(range(0, 6001, 400)), "logistic", fo.L2(0.01), fit_intercept=False), fo.SGD(fo.Decay(0.3))
    )
    np.testing.assert_allclose(result.coef, total / (k * (k + 1) / 2), rtol=0, atol=1e-12)
    assert (result.status, result.history.epochs[-1], result.intercept) == ("exhausted", 15, 0)


def test_an_endless_stream_finds_the_population_optimum_in_constant_memory():
    truth, peaks = np.array([2e-3, -1.0, 300.0]), []

    def endless():
        rng = np.random.default_rng(0)
        while True:
            X = rng.standard_normal((500, 3)) / np.abs(truth)
            yield X, 500 + X @ truth + rng.standard_normal(500)

    for n_chunks in 3, 40, 400:
        tracemalloc.start()
        result = fo.solve(fo.Stream(endless()), max_epochs=n_chunks)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    np.testing.assert_allclose([*result.coef, result.intercept], [*truth, 500], rtol=0.01)
    assert peaks[2] < 1.5 * peaks[1]


def test_weights_offsets_and_classes():
    case = random_case("multinomial", (4000, 8), weighted=True, l2=0.01)
    pieces = [
        (case.X[rows], case.y[rows], case.weights[rows], case.offset[rows])
        for rows in np.split(np.arange(4000), [1, 900])
    ]
    result = fo.solve(fo.Stream(pieces * 5, "multinomial", fo.L2(0.01), n_classes=3))
    assert case.objective(result.coef, result.intercept) < 1.003 * case.solve().objective
    assert result.predict_proba(case.X).shape == (4000, 3)


def test_labels_keep_their_coding():
    ones, minus = (np.ones((2, 1)), [1, 1]), (-np.ones((2, 1)), [-1, -1])
    assert fo.solve(fo.Stream([ones, minus, ones], "logistic")).classes.tolist() == [-1, 1]
    with pytest.raises(ValueError, match="in chunk 1: y has the label 0, but earlier chunks had -1"):
        fo.solve(fo.Stream([minus, (np.ones((1, 1)), [0])], "logistic"))


def test_a_huge_penalty_gives_the_null_model():
    result = fit([0, 6000], penalty=fo.L1(1e6))
    assert not result.coef.any()
    assert result.intercept == pytest.approx(np.log(np.mean(CASE.y > 0) / np.mean(CASE.y < 0)), abs=0.06)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ((np.full((2, 30), np.nan), [1, 1]), r"in chunk 2: X must be finite"),
        ((np.full((2, 30), 1e300), [1, 1]), r"X\[0, 0\] is 1e\+300"),
        ((np.ones((2, 29)), [1, 1]), "the model's 30 columns"),
        ((np.ones((2, 30)), [1, 2]), "y must hold the labels"),
        ((np.ones((2, 30)), [1, 1], [1, -1]), "sample_weight must not be negative"),
        (np.ones((2, 30)), r"chunk 2 must be a tuple \(X, y\)"),
    ],
)
def test_a_bad_chunk_loses_nothing(bad, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        fo.solve(fo.Stream(itertools.chain(chunks([0, 1000, 3000]), [bad]), "logistic"))
    assert bits(fit([3000, 6000], warm_start=caught.value.result)) == bits(fit([0, 6000]))


def test_one_huge_row_does_not_wreck_the_default_step():
    case = random_case(shape=(6000, 8))
    X = case.dense.copy()
    X[3000] *= 1e50
    result = fit([0, 6000], case=case.but(X=sp.csr_array(X)))
    assert case.objective(result.coef, result.intercept) < 1.05 * case.solve().objective


@pytest.mark.parametrize("n_rows", [900, 6000])
def test_divergence_is_named(n_rows):
    with pytest.warns(fo.ConvergenceWarning, match="use a smaller step"):
        result = fit([0, n_rows], fo.SGD(50.0), case=random_case(shape=(6000, 8)))
    assert result.status == "diverged"
    assert np.isfinite(result.coef).all()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: fit([0]), "no chunks"),
        (lambda: fit([0, 9], "saga"), "cannot take a Stream"),
        (lambda: fit([0, 9], fo.SGD(fo.FixedHorizon(1))), "no horizon"),
        (lambda: fit([0, 9], fo.SGD(sampling="importance")), "taken in turn"),
        (lambda: fit([9, 20], penalty=fo.L2(1), warm_start=fit([0, 9])), "only with the same penalty"),
        (lambda: fit([9, 20], fo.SGD(0.1), warm_start=fit([0, 9])), "only with the same step"),
        (lambda: fo.Stream([], "multinomial"), "n_classes must be an integer"),
        (lambda: fo.Stream(7), "chunks must be an iterable"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()


def stored_states():
    """The settings of `models/version-1-streams.pickle.gz`, on rows that no random generator decides."""
    table = np.sin(np.arange(1500 * 5.0) ** 2).reshape(1500, 5)
    X, y = sp.csr_array(table * (table > 0.3)), np.sign(table[:, 0] + table[:, 4])
    for solver, penalty in SETTINGS:
        yield (
            solver,
            [fo.Stream([(X[rows], y[rows])], "logistic", penalty) for rows in np.split(np.arange(1500), [1100])],
        )


def test_states_of_version_1_resume():
    stored = pickle.loads(
        gzip.decompress((Path(__file__).parent / "models" / "version-1-streams.pickle.gz").read_bytes())
    )
    for (solver, (_, rest)), (result, expected) in zip(stored_states(), stored, strict=True):
        np.testing.assert_allclose(fo.solve(rest, solver, warm_start=result).coef, expected, atol=1e-9)


@pytest.mark.parametrize("loss", ["logistic", "poisson", "multinomial"])
def test_a_target_that_the_opening_rows_lack_is_still_learnt(loss):
    case = random_case(loss, (30_000, 8))
    if loss == "poisson":  # counts so rare that a thousand zeros are no surprise
        case.y[:] = np.random.default_rng(0).poisson(2e-3 * np.exp(case.dense[:, 0]))
    case.y[:1100] = -1 if loss == "logistic" else 0
    result = fo.solve(fo.Stream(chunks([0, 2, 30_000], case), loss, n_classes=3 if loss == "multinomial" else None))
    population = case.but(X=case.X[1100:], y=case.y[1100:])
    best, n_parameters = population.solve().objective, result.coef.size + np.size(result.intercept)
    # The exact fit beats even the true model on its own rows, by about parameters/(2·rows).
    assert population.objective(result.coef, result.intercept) - best < max(best / 100, 4 * n_parameters / (2 * 28_900))


@pytest.mark.parametrize("layout", [np.asarray, sp.csr_array])
def test_a_column_far_from_zero(layout):
    case = random_case(shape=(6000, 8))
    case = case.but(X=layout(case.dense + np.eye(8)[0] * 1.7e9))
    result = fit([0, 700, 6000], case=case)
    assert case.objective(result.coef, result.intercept) < 1.01 * case.solve().objective
    again = fit([0, 6000], case=case, warm_start=(result.coef, result.intercept))
    assert case.objective(again.coef, again.intercept) < 1.01 * case.solve().objective


def test_rows_that_do_not_fill_a_batch_count():
    case = random_case(shape=(1500, 8), intercept=False)
    stream = fo.Stream(chunks([0, 1500], case), fit_intercept=False)
    np.testing.assert_allclose(fo.solve(stream, fo.SGD(0.5, batch_size=2000)).coef, 0.5 * case.X.T @ case.y / 2000)


def test_ctrl_c_waits_for_the_chunk_and_loses_nothing(monkeypatch):
    advance = Trajectory.advance
    monkeypatch.setattr(Trajectory, "advance", lambda *args: signal.raise_signal(signal.SIGINT) or advance(*args))
    with pytest.raises(KeyboardInterrupt) as caught:
        fit([0, 3000, 6000])
    monkeypatch.undo()
    assert bits(fit([3000, 6000], warm_start=caught.value.result)) == bits(fit([0, 6000]))


@pytest.mark.parametrize("n_rows", [1, 2, 5])
def test_a_very_short_stream_takes_the_textbook_steps(n_rows):
    case, x = random_case(shape=(5, 8), density=1), np.zeros(9)
    for row, y in zip(np.c_[case.dense, np.ones(5)][:n_rows], case.y, strict=False):
        x = x - 0.1 * (row @ x - y) * row
    result = fit([0, n_rows], fo.SGD(0.1, "last"), case=case, warm_start=(np.zeros(8), 0.0))
    np.testing.assert_allclose(np.append(result.coef, result.intercept), x, rtol=0, atol=1e-14)


def in_order(case):
    order = np.argsort(case.y, kind="stable")
    return case.but(X=case.X[order], y=case.y[order])


@pytest.mark.parametrize("options", [{}, {"rows": 100}, {"rows": 700, "index_base": 1, "n_features": 30}], ids=str)
def test_a_file_sorted_by_label_is_mixed(tmp_path, monkeypatch, options):
    case, file = in_order(CASE).but(l2=1e-3), tmp_path / "rows.svm.gz"
    fo.write_libsvm(file, case.X, case.y)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    stream = fo.Stream(fo.read_libsvm_chunks(file, **options), "logistic", fo.L2(1e-3))
    result = fo.solve(stream)
    assert case.objective(result.coef, result.intercept) < 1.02 * case.solve().objective
    assert (result.state["drift"]["n_rows"], result.index_base, bits(result)) == (6000, 1, bits(fo.solve(stream)))
    assert list(tmp_path.iterdir()) == [file]


def test_any_other_file_is_taken_in_order(tmp_path):
    fo.write_libsvm(tmp_path / "rows", CASE.X, CASE.y)
    assert bits(fo.solve(fo.Stream(fo.read_libsvm_chunks(tmp_path / "rows", 700), "logistic"))) == bits(fit([0, 6000]))


@pytest.mark.parametrize("case", [CASE, CASE.but(y=np.sign(np.arange(6000) - 19.5)), random_case(shape=(6000, 8))])
def test_your_own_sorted_chunks_are_reported(case):
    case = in_order(case)
    with pytest.warns(fo.ConvergenceWarning, match="sorted or grouped by their targets"):
        fit(range(0, 6001, 500), case=case)
    fit([0, 6000], fo.SGD(sampling="shuffled"), case=case)  # which leaves no order to warn of


def test_the_order_is_seen_across_a_resumed_stream():
    case = in_order(CASE)
    first = fit([0, edge := np.count_nonzero(case.y < 0)], case=case)
    with pytest.warns(fo.ConvergenceWarning, match="sorted or grouped"):
        fit([edge, 6000], case=case, warm_start=pickle.loads(pickle.dumps(first)))


@pytest.mark.parametrize("n_rows", [20, 300, 5000])
def test_random_order_is_never_taken_for_sorted(n_rows):
    rng = np.random.default_rng(n_rows)
    for _ in range(100):
        for y in rng.random(n_rows) < 0.01, rng.standard_cauchy(n_rows), 1e12 + rng.random(n_rows):
            drift = Drift()
            for part in np.array_split(y.astype(float), 3):
                drift.meet(part)
            assert not drift.is_strong
