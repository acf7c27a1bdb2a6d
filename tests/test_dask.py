"""Dask arrays under the local scheduler, against the reference and against the same data in one piece."""

import gzip
import pickle
import subprocess
import sys
import warnings

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from blocks import by_label, on_dask, split
from reference import LOSSES, Case, random_case
from sklearn.base import clone
from test_custom_losses import Pinball

import fastopt as fo
from fastopt import linear_model as lm
from fastopt.data.blocks import _opened, row_blocks
from fastopt.remote.rounds import InProcess

CASE = by_label(random_case("logistic", weighted=True, l2=0.01))
PENALTIES = {
    "none": {},
    "l2": {"l2": 0.01},
    "l1 factors": {"l1": 0.02, "factors": np.array([1, 0, 2, np.inf, 1, 0.1, 1, 1])},
    "bounded elastic net": {"l1": 0.01, "l2": 0.01, "lower": -0.1},
}


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("loss", LOSSES)
def test_every_loss_reaches_the_optimum(loss, penalty):
    case = by_label(random_case(loss, weighted=True, **PENALTIES[penalty]))
    case.check_solved(result := on_dask(case).solve())
    assert result.solver == "newton"


@pytest.mark.parametrize(
    "changes",
    [
        {"l1": 0.04, "groups": [0, 1, 0, 1, 5, 5, 5, 2]},
        {"within": fo.L1Ball(0.5)},
        {"within": fo.Simplex()},
        {"l1": 0.01, "intercept": False},
        {"l1": 1e6},
    ],
    ids=str,
)
def test_other_penalties(changes):
    case = CASE.but(l2=0, **changes)
    case.check_solved(on_dask(case).solve())


def test_a_loss_of_your_own():
    case = random_case("quantile", l2=0.05)
    case.check_solved(fo.solve(fo.Problem(split(case.X), split(case.y), Pinball(0.3), fo.L2(0.05))))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("loss", ["logistic", "quantile"])
def test_blocks_may_forget_everything_at_any_round(loss, seed, monkeypatch):
    problem = on_dask(random_case(loss, weighted=True, l1=0.01 * (seed % 2), l2=0.01)).problem(standardize=True)
    calm, rng, ask, losses = fo.solve(problem), np.random.default_rng(seed), InProcess.ask, [False]

    def forgetful(transport, request):
        losses.append(not losses[-1] and rng.random() < 0.2)
        if losses[-1]:
            k = rng.integers(transport.n_parts)
            transport._parts = [*transport._parts[:k], *transport._parts[k + 1 :], moved(transport._parts[k])]
        return ask(transport, request)

    monkeypatch.setattr(InProcess, "ask", forgetful)
    troubled = fo.solve(problem)
    assert sum(losses) > 2
    assert troubled.converged
    assert abs(troubled.objective - calm.objective) <= max(troubled.gap, calm.gap)


def moved(part):
    return pickle.loads(pickle.dumps(part))


@pytest.mark.parametrize("y", [CASE.y[::-1], np.r_[CASE.y[:-1], np.nan], "refused"], ids=["order", "nan", "refused"])
def test_a_block_that_came_back_changed_is_refused_every_time(y):
    problem = fo.Problem(da.from_array(CASE.dense, -1), CASE.y, "logistic")
    fo.solve(problem)
    new = _opened(0, 7, CASE.dense, {}) if isinstance(y, str) else _opened(0, 8, CASE.dense, {"y": y})
    problem.matrix.session.transport._parts = [new]
    for _ in range(2):
        with pytest.raises(ValueError, match=r"in block 0: .*came back with other data"):
            fo.solve(problem)


def test_a_block_may_come_back_with_its_rows_in_another_order():
    """As after a shuffle."""
    case = random_case(l2=0.01).but(offset=None, weights=None)
    case = case.but(y=case.y - case.y.mean())
    problem = fo.Problem(da.from_array(case.dense, -1), case.y, penalty=fo.L2(0.01))
    problem.matrix.session.transport._parts = [_opened(0, 8, case.dense[::-1], {"y": case.y[::-1]})]
    case.check_solved(fo.solve(problem))


def test_a_long_solve_holds_few_vectors_and_takes_few_rounds():
    problem = on_dask(CASE).problem()
    session, counts = problem.matrix.session, []
    fo.solve(problem, tol=1e-12)
    assert session.n_rounds < 50
    fo.solve(problem, "gd", tol=1e-12, callback=lambda _: counts.append(len(session.transport._parts[0].values)))
    assert len(counts) > 30
    assert max(counts) < 20


def test_any_layout_of_blocks():
    kinds = [sp.csc_array, sp.coo_matrix, lambda b: b.toarray("F"), sp.csr_matrix, lambda b: b.toarray()]
    mixed, tiled = split(CASE.X, convert=lambda k, block: kinds[k](block)), da.from_array(CASE.dense, (50, 3))
    keep = da.from_array(np.ones(120, bool), 50)  # a mask leaves the blocks' lengths unknown
    frame = da.from_array(CASE.y, 50)[keep]
    for X, y in (mixed, CASE.y.tolist()), (tiled, split(CASE.y)), (tiled[keep], frame), (mixed, frame):
        CASE.check_solved(CASE.but(X=X, y=y, weights=da.from_array(CASE.weights, 7)).solve())


@pytest.mark.parametrize("seed", range(12))
def test_vectors_are_cut_like_the_rows(seed):
    rng, rows = np.random.default_rng(seed), np.arange(20.0)

    def cut(whole, is_known):
        lengths = tuple(np.diff([0, *np.sort(rng.integers(21, size=3)), 20]).tolist())
        array = da.from_array(whole, (lengths, *whole.shape[1:]))
        return array if is_known else array.map_blocks(np.copy, chunks=((np.nan,) * 4, *whole.shape[1:]))

    X, y = cut(rows[:, None], seed % 3), cut(rows, seed % 3 != 1)
    blocks, _ = row_blocks(X, y=y, **{"offset": np.c_[rows, rows]} if seed % 2 else {})
    for block, vectors in dask.compute(*blocks):
        for vector in vectors.values():
            assert len(vector) == len(block)
            assert np.all(vector.T == block.T)


def test_joining_a_vectors_blocks_loses_nothing():
    X = da.from_array(CASE.dense, -1)
    y = split(np.r_[np.ones(12), np.full(108, 0.5)], lambda k, block: block if k else block.astype(int))
    assert dask.compute(row_blocks(X, y=y)[0])[0][0][1]["y"].sum() == 66
    with pytest.raises(ValueError, match="y has masked entries"):
        fo.Problem(X, split(np.ma.masked_array(CASE.y, CASE.y > 0)))
    with pytest.raises(ValueError, match="y has a block of 11 rows, where its chunks say 12"):
        fo.Problem(X, split(CASE.y, lambda k, block: block if k else block[1:]))
    with pytest.raises(ValueError, match=r"no missing labels, but y\[119\] is nan"):
        lm.LogisticRegression().fit(X, ["a"] * 60 + ["b"] * 59 + [np.nan])


def test_rows_are_computed_once_though_they_must_be_counted():
    draws = iter(range(9))
    shuffled = split(CASE.dense).map_blocks(
        lambda block: np.random.default_rng(next(draws)).permutation(block), chunks=((np.nan,) * 5, 8), meta=CASE.dense
    )
    blocks, _ = row_blocks(shuffled, y=shuffled[:, 0], sample_weight=np.ones(120))
    for block, vectors in dask.compute(*blocks):
        np.testing.assert_array_equal(vectors["y"], block[:, 0])


def test_a_data_frame():
    dd = pytest.importorskip("dask.dataframe")  # it needs pyarrow
    table = pd.DataFrame(CASE.dense, columns=[*"abcdefg", "chunks"]).assign(y=np.where(CASE.y > 0, "yes", "no"))
    frame = dd.from_pandas(table, npartitions=3)
    here, there = (lm.LogisticRegression().fit(one.drop(columns="y"), one.y) for one in (table, frame))
    np.testing.assert_allclose(there.coef_, here.coef_, atol=1e-3)
    np.testing.assert_array_equal(there.predict(frame.drop(columns="y")).compute(), here.predict(table.iloc[:, :8]))
    with pytest.raises(ValueError, match="feature names should match"):
        there.predict(frame[[*"bacdefg", "chunks"]])


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("dense", [False, True])
def test_columns_are_centred_and_scaled_as_in_one_piece(dense, standardize):
    X = CASE.dense * np.logspace(-3, 3, 8)
    X[:, 0] = 1e9 + 50 * np.random.default_rng(0).random(120)
    X[:, 1] = 2000.0 * (np.arange(120) != 2)  # far in most rows, and in all but one block
    case = CASE.but(X=X if dense else sp.csr_array(X), l1=0.001)
    here, there = case.problem(standardize=standardize), on_dask(case).problem(standardize=standardize)
    np.testing.assert_allclose(there.matrix.affine, here.matrix.affine, rtol=1e-10)
    assert fo.solve(there).objective == pytest.approx(fo.solve(here).objective, rel=2e-6)


def verdict(problem):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = fo.solve(problem)
    return result.status, [str(one.message).rpartition("(")[2] for one in caught], result.objective


def test_the_global_checks_give_the_same_verdicts():
    rng, plain = np.random.default_rng(0), CASE.but(l2=0, weights=None, offset=None)
    x, times = rng.standard_normal((120, 1)), rng.uniform(0, 1e9, 120)
    rare = np.c_[plain.dense, np.arange(120) > 115]
    cases = {
        "separable": Case(np.sort(x, axis=0), np.sort(np.sign(x[:, 0])), "logistic"),
        "one label": plain.but(y=np.ones(120), l2=0.1),
        "no counts": plain.but(y=np.zeros(120), loss="poisson"),
        "a level with one label": plain.but(X=rare),
        "sorted, and so separable block by block": plain,
        "only a difference matters": Case(np.c_[times, times + 100 * x[:, 0]], x[:, 0] + rng.normal(size=120)),
    }
    for name, case in cases.items():
        here, there = verdict(case.problem()), verdict(on_dask(case).problem())
        assert there[:2] == here[:2], name
        assert there[0] == "no_optimum" or there[2] == pytest.approx(here[2], rel=1e-6)


@pytest.mark.parametrize("loss", ["squared", "logistic", "squared_hinge", "poisson", "multinomial"])
def test_the_null_model_is_that_of_one_piece(loss):
    case = by_label(random_case(loss, weighted=True, l1=1e3))
    case = case.but(weights=case.weights * (np.arange(120) >= 12))  # a whole block counts for nothing
    here, there = (one.solve().history.objective[0] for one in (case, on_dask(case)))
    assert there == pytest.approx(here, rel=1e-12)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": np.where(np.arange(120) < 12, -1, np.arange(120) % 2)}, r"in block 2: y must hold the labels -1 and 1"),
        ({"y": np.arange(120) % 2 * 2, "loss": "multinomial", "offset": None}, "no row .* has the label 1"),
        ({"weights": np.zeros(120)}, "sample_weight is zero for every row"),
        ({"weights": 1.0 - 2 * (np.arange(120) == 66)}, r"in block 3: sample_weight must not be negative"),
        ({"offset": np.where(np.arange(120) == 119, np.inf, 0)}, r"in block 4: offset must be finite"),
        ({"offset": np.zeros((120, 2))}, r"in block 0: offset must have shape \(12,\)"),
        ({"y": np.ones(119)}, "y must have an entry for each of the 120 rows, but it has 119"),
        ({"X": CASE.X[:0], "y": np.ones(0), "weights": None, "offset": None}, "at least one row"),
    ],
)
def test_bad_data_is_refused_when_the_problem_is_made(changes, message):
    with pytest.raises(ValueError, match=message):
        on_dask(CASE.but(**changes)).problem()


def test_a_block_that_belies_its_array_is_named():
    narrow = split(CASE.X).map_blocks(lambda b: b[:, :7] if b.shape[0] == 1 else b, meta=CASE.X[:0])
    with pytest.raises(ValueError, match="in block 3: X must have 8 columns in every block, but it has 7"):
        fo.Problem(narrow, CASE.y)


def test_nothing_gathers_the_rows():
    X, y, problem = split(CASE.X), split(CASE.y), on_dask(CASE).problem()
    for refused in [
        lambda: fo.Problem(CASE.X, y),
        lambda: fo.OneVsRest(CASE.X, y),
        lambda: fo.cross_validate(problem),
        lambda: fo.theory.constants(problem),
        lambda: fo.Evaluator(problem).gradient(np.zeros(9), rows=[0]),
        lambda: fo.solve(problem, validation=(X, y)),
        lambda: fo.solve(fo.Stream([(X, y)], "logistic")),
        lambda: problem.with_targets(y),
        lambda: pickle.dumps(problem),
        lambda: lm.LassoCV().fit(X, y),
        lambda: lm.SGDClassifier().fit(X, y),
        lambda: lm.Ridge().fit(CASE.X, y),
    ]:
        with pytest.raises(TypeError, match="Dask"):
            refused()
    with pytest.raises(ValueError, match=r"saga needs to run on cpu, not dask.*'auto' or 'newton' or 'gd' or 'fista'"):
        fo.solve(problem, "saga")
    with pytest.raises(ValueError, match="auto needs data in this process for a loss with a kink"):
        on_dask(CASE.but(loss="hinge", l1=0.1, groups=np.arange(8))).solve()


def test_paths_steps_warm_starts_and_the_evaluator():
    case = CASE.but(l1=0.01, l2=0, loss="squared")
    here, there = case.problem(), on_dask(case).problem()
    paths = [fo.path(problem, n_points=8) for problem in (here, there)]
    np.testing.assert_allclose(paths[1].strengths, paths[0].strengths, rtol=1e-9)
    np.testing.assert_allclose(paths[1].objective, paths[0].objective, rtol=2e-6)
    assert fo.compare(there, ["newton"], seeds=1, accuracies=1e-3).optimum == pytest.approx(case.optimum, rel=1e-4)
    *_, last = fo.steps(there)
    case.check_solved(last)
    assert fo.solve(there, warm_start=fo.solve(here, tol=1e-9)).history.epochs[-1] == 0
    for method in "objective", "gradient", "gap":
        values = [getattr(fo.Evaluator(problem), method)(np.linspace(-1, 1, 9)) for problem in (here, there)]
        np.testing.assert_allclose(*values, rtol=1e-10)


WORDS = np.array(["a", "bb", "ccc"])[np.sort(random_case("multinomial").y).astype(int)]
REAL = random_case().y


def test_many_targets_and_their_lazy_predictions():
    options = {"penalty": fo.L2(0.01), "sample_weight": CASE.weights}
    for kind, y in (fo.OneVsRest, WORDS), (fo.MultiOutput, np.c_[REAL, -(REAL**2)]):
        here, there = (fo.solve_many(kind(form(CASE.X), form(y), **options)) for form in (lambda same: same, split))
        np.testing.assert_allclose(there.objective, here.objective, rtol=2e-6)
        np.testing.assert_array_equal(there.predict(split(CASE.X)).compute(), there.predict(CASE.X))


def test_prediction_is_lazy_and_by_block():
    result, X = CASE.solve(), split(CASE.X)
    for method in result.predict, result.predict_proba, result.predict_scores:
        lazy, expected = method(X, offset=CASE.offset), method(CASE.X, CASE.offset)
        assert (lazy.shape, lazy.dtype, lazy.chunks[0]) == (expected.shape, expected.dtype, X.chunks[0])
        np.testing.assert_array_equal(lazy.compute(), expected)
    lazy = result.predict(split(np.where(np.arange(120)[:, None] == 66, np.nan, CASE.dense)))
    with pytest.raises(ValueError, match=r"in block 3: X must be finite"):
        lazy.compute()
    with pytest.raises(ValueError, match="X must have the model's 8 columns, but it has 7"):
        result.predict(split(CASE.X[:, :7]))


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (lm.LogisticRegression(class_weight="balanced"), WORDS),
        (lm.LogisticRegression(l1_ratio=1, class_weight={"a": 0, "bb": 2}, warm_start=True), WORDS.astype(object)),
        (lm.LinearSVC("l1", dual=False, class_weight={"a": 3}), WORDS),
        (lm.Ridge([1, 10]), np.c_[REAL, REAL**2]),
        (lm.Lasso(0.05, positive=True, warm_start=True), REAL),
        (lm.PoissonRegressor(alpha=0.1), np.sort(random_case("poisson").y)),
        (lm.QuantileRegressor(alpha=0.01), REAL),
        (lm.LinearSVR(), REAL),
    ],
    ids=lambda value: type(value).__name__,
)
def test_estimators_fit_predict_and_score_as_in_one_piece(estimator, y):
    X, weights = CASE.X, CASE.weights
    here = clone(estimator).set_params(tol=1e-9).fit(X, y, weights)
    there = clone(here).fit(split(X), split(y), 2.0).fit(split(X), split(y), split(weights))
    np.testing.assert_allclose(there.objective_, here.objective_, rtol=1e-8)
    np.testing.assert_allclose(there.coef_, here.coef_, atol=1e-3)
    np.testing.assert_array_equal(getattr(there, "classes_", 0), getattr(here, "classes_", 0))
    assert there.score(split(X), split(y), weights) == pytest.approx(there.score(X, y, weights), rel=1e-12)
    methods = [name for name in ("predict", "predict_proba", "decision_function") if hasattr(there, name)]
    outputs = [(getattr(there, name)(split(X)), getattr(there, name)(X)) for name in methods]
    there.coef_ *= 0
    for lazy, expected in outputs:
        np.testing.assert_array_equal(lazy.compute(), expected)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.r_[np.nan, np.ones(119)], r"in block 0: y must be finite .* y\[0\] is nan"),
        (np.r_[np.ones(119), -1], "in block 4: y must not be negative"),
        (np.ones((120, 2)), r"in block \d: y must have shape"),
        (None, "y is None"),
    ],
)
def test_a_score_refuses_bad_targets(y, message):
    with pytest.raises(ValueError, match=message):
        lm.PoissonRegressor().fit(CASE.X, CASE.y + 1).score(split(CASE.X), y)


@pytest.mark.parametrize("block_bytes", [9, 1000])
def test_shards_share_one_index_base_and_width(tmp_path, block_bytes):
    texts = ["1 1:1 2:2\n\n# note\n-1 3:4\r\n1 2:0.5", "", "-1 0:7\n1 9:1\n"]
    (tmp_path / "part-2").write_bytes(texts[0].encode())
    (tmp_path / "part-9").write_bytes(texts[1].encode())
    (tmp_path / "part-10.gz").write_bytes(gzip.compress(texts[2].encode()))
    (tmp_path / "_whole").write_bytes("\n".join(texts).encode())
    whole, data = fo.read_libsvm(tmp_path / "_whole"), fo.read_libsvm_dask(tmp_path, block_bytes=block_bytes)
    assert (data.index_base, data.X.shape) == (0, (5, 10))
    np.testing.assert_array_equal(data.X.compute().toarray(), whole.X.toarray())
    np.testing.assert_array_equal(data.y.compute(), whole.y)
    test = fo.read_libsvm_dask(tmp_path / "part-2", like=data, block_bytes=block_bytes)
    np.testing.assert_array_equal(test.X.compute().toarray(), whole.X[:3].toarray())
    assert fo.read_libsvm_dask([tmp_path / "part-2"]).X.shape == (3, 3)

    (tmp_path / "part-9").write_text("1 1:1\n" * 9 + "\n1 1:x\n")
    with pytest.raises(ValueError, match=r"part-9, line 11: "):
        fo.read_libsvm_dask(tmp_path / "part-*", block_bytes=block_bytes)
    with pytest.raises(FileNotFoundError, match="nothing"):
        fo.read_libsvm_dask(tmp_path / "nothing-*")


def test_importing_fastopt_does_not_import_dask():
    code = "import sys, fastopt.cli; sys.exit('dask' in sys.modules or 'distributed' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
