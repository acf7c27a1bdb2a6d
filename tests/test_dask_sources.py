"""What a Dask collection's source says of the order of its rows, and of its columns."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest

import fastopt as fo
from fastopt import linear_model as lm
from fastopt.data.blocks import row_blocks

dd = pytest.importorskip("dask.dataframe")  # it needs pyarrow

TABLE = pd.DataFrame({"a": np.arange(200.0), "b": 1.0, "y": np.arange(200.0), "k": np.arange(200) % 7})
KEYS = pd.DataFrame({"k": range(7), "c": 1.0})
REORDERINGS = {
    "shuffle": lambda frame: frame.shuffle("k"),
    "sort": lambda frame: frame.sort_values("k"),
    "index": lambda frame: frame.set_index("k").repartition(npartitions=2),
    "merge": lambda frame: frame.merge(dd.from_pandas(KEYS, npartitions=2), on="k"),
}


def check_paired(X, y):
    pairs = dask.compute(*row_blocks(X, y=y)[0])
    assert sum(len(block) for block, _ in pairs) > 100
    for block, vectors in pairs:
        np.testing.assert_array_equal(np.asarray(block)[:, 0], vectors["y"])


@pytest.mark.parametrize("method", ["disk", "tasks", "p2p"])
@pytest.mark.parametrize("reorder", REORDERINGS)
def test_rows_from_two_runs_of_a_shuffle_are_refused(reorder, method):
    with dask.config.set({"dataframe.shuffle.method": method}):
        frame = REORDERINGS[reorder](dd.from_pandas(TABLE, npartitions=4))
        X, y = frame[["a", "b"]], frame.y
        for pair in (X.values, y.values), (X, y.values), (X.values * 2, y), (X, TABLE.y.to_numpy()):
            with pytest.raises(ValueError, match=r"X and y do not come from the same run.*frame.persist"):
                fo.Problem(*pair)
        if method == "p2p":  # which runs only on a cluster
            return
        with pytest.raises(ValueError, match="X and sample_weight do not"):
            fo.Problem(X, y, sample_weight=frame.b.to_dask_array(lengths=True))
        whole, kept = frame[["a", "b", "y"]].values, frame.persist()
        for pair in (X, y), (whole[:, :2], whole[:, 2]), (kept[["a", "b"]].values, kept.y.values):
            check_paired(*pair)


def test_rows_in_a_fixed_order_are_paired():
    frame, order = dd.from_pandas(TABLE, npartitions=4), np.random.default_rng(0).permutation(200)
    for part in frame, frame[frame.k > 0], frame.assign(b=frame.b / frame.shuffle("k").b.sum()):
        check_paired(part[["a", "b"]].values, part.y.values)
    check_paired(da.from_array(TABLE.to_numpy(), (50, -1))[order], TABLE.y.to_numpy()[order])


def test_a_fit_keeps_the_index_base_of_its_shards(tmp_path):
    train, test = tmp_path / "train", tmp_path / "test"
    train.write_text("1 0:1 2:1\n2 1:1\n3 2:2\n1 0:3 1:1\n")
    test.write_text("1 1:1 3:1\n")
    X, y = fo.read_libsvm_dask(train)
    fits = fo.solve(fo.Problem(X, y, penalty=fo.L2(0.1))), fo.solve_many(fo.OneVsRest(X, y, penalty=fo.L2(0.1)))
    for fit in *fits, lm.Ridge().fit(X, y):
        for read in fo.read_libsvm, fo.read_libsvm_dask:
            with pytest.raises(ValueError, match="guessed to be 1, but the model has the base 0"):
                fit.predict(read(test).X)
    for fit in fits:
        assert fo.read_libsvm(test, like=fit).X.toarray().tolist() == [[0, 1, 0]]


def test_many_targets_keep_a_frames_names():
    frame = dd.from_pandas(TABLE, npartitions=2)
    fit = fo.solve_many(fo.MultiOutput(frame[["a", "b"]], frame[["y", "k"]], penalty=fo.L2(0.1)))
    with pytest.raises(ValueError, match="column 1 is 'k', not 'b'"):
        fit.predict(frame[["a", "k"]])
