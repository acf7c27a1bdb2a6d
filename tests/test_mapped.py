"""Mapped files, and solving from data that memory cannot hold."""

import io
import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp

import fastopt as fo
from fastopt.data import on_disk
from fastopt.solvers.sampling import row_sampler
from fastopt.threads import Threads

X = fo.datasets.documents(6000, 800, 30)
y = fo.datasets.planted_targets(X, "logistic")
X, y = X[np.argsort(y)], np.sort(y)  # as real files often are


@pytest.fixture
def too_large(tmp_path, monkeypatch):
    monkeypatch.setattr(on_disk, "memory_limit", lambda: X.nnz * 12 // 4)
    return fo.write_mapped(tmp_path / "data.csr", [(X[:100], y[:100]), (X[100:].tocoo(), y[100:])])


@pytest.mark.parametrize(("base", "dtype"), [(0, np.float32), (1, np.float64)])
def test_a_converted_file_holds_the_same_data(tmp_path, base, dtype):
    fo.write_libsvm(tmp_path / "data.svm", X, y, index_base=base)
    data = fo.convert_libsvm(tmp_path / "data.svm", tmp_path / "data.csr", dtype=dtype)
    assert (data.index_base, data.X.dtype, (X.astype(dtype) != data.X).nnz) == (base, dtype, 0)
    np.testing.assert_array_equal(data.y, y)
    assert np.shares_memory(fo.Problem(*data).matrix.lines.indices, data.X.indices)
    assert sorted(os.listdir(tmp_path)) == ["data.csr", "data.svm"]


@pytest.mark.parametrize(("text", "shape"), [(b"", (0, 0)), (b"1\n2", (2, 0)), (b"1 3:1", (1, 3))])
def test_the_smallest_files_convert(tmp_path, text, shape):
    assert fo.convert_libsvm(io.BytesIO(text), tmp_path / "data.csr").X.shape == shape


def test_a_test_file_converts_like_its_training_file(tmp_path):
    data = fo.convert_libsvm(
        io.BytesIO(b"1 1:7 5:1"), tmp_path / "test.csr", like=fo.read_libsvm(io.BytesIO(b"1 0:1 2:1"))
    )
    assert (data.X.toarray().tolist(), data.index_base) == ([[0, 7, 0]], 0)


def test_a_failed_conversion_changes_nothing(tmp_path):
    (source := tmp_path / "data.svm").write_bytes(b"1 1:1\nbad")
    (target := tmp_path / "data.csr").write_bytes(b"old")
    with pytest.raises(ValueError, match="line 2"):
        fo.convert_libsvm(source, target)
    with pytest.raises(ValueError, match="is an input"):
        fo.convert_libsvm(source, source)
    with pytest.raises(ValueError, match="chunk 1 has 3 columns"):
        fo.write_mapped(target, [(np.eye(2), [1, 2]), (np.eye(3), [1, 2, 3])])
    assert (len(os.listdir(tmp_path)), target.read_bytes(), source.read_bytes()) == (2, b"old", b"1 1:1\nbad")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda whole: whole[:-1], "cut short"),
        (lambda whole: whole[1:], "not a mapped data set"),
        (lambda whole: whole.replace(b'"rows"', b'"rowz"'), "damaged header"),
        (lambda whole: whole.replace(b'"version": 1', b'"version": 9'), "from a newer fastopt"),
        (lambda whole: whole.replace(b'"columns": 3', b'"columns": 2'), "must lie in 0 to 1"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, change, message):
    fo.write_mapped(path := tmp_path / "data.csr", [(np.eye(3), [1, 2, 3])])
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        fo.Problem(*fo.read_mapped(path))


@pytest.mark.parametrize(
    ("solver", "penalty"), [("sdca", fo.L2(1e-3)), ("saga", fo.L2(1e-3)), ("cd", fo.L1(1e-4))], ids=str
)
def test_the_answer_from_disk_is_that_from_memory(too_large, solver, penalty):
    problem = fo.Problem(*too_large, "logistic", penalty)
    assert problem.matrix.is_on_disk
    result, expected = fo.solve(problem, solver), fo.solve(fo.Problem(X, y, "logistic", penalty), solver)
    assert result.objective == pytest.approx(expected.objective, rel=1e-6)
    assert result.history.passes[-1] <= 1.5 * expected.history.passes[-1] + 2


@pytest.mark.parametrize("dense", [False, True])
def test_columns_copied_to_disk_are_the_matrixs(tmp_path, too_large, dense):
    np.save(tmp_path / "dense.npy", X.toarray())
    source = np.load(tmp_path / "dense.npy", mmap_mode="r") if dense else too_large.X
    columns = fo.Problem(source, y, fit_intercept=False).backend(Threads.of(3)).columns()
    for wanted in (np.array([5, 2, 5]), np.arange(800)[::-1]):
        lines, slots = columns.fetch(wanted, wanted.copy)
        assert on_disk._mapping_of(lines.values) is not None
        held = (
            lines.values.reshape(-1, 6000) if dense else sp.csr_array(tuple(lines), (slots.max() + 1, 6000)).toarray()
        )
        np.testing.assert_array_equal(held[slots], X.toarray().T[wanted])
    assert sorted(os.listdir(tmp_path)) == ["data.csr", "dense.npy"]


@pytest.mark.parametrize("sampling", ["uniform", "shuffled", "importance"])
def test_an_epoch_keeps_to_a_part_of_the_file_at_a_time(too_large, monkeypatch, sampling):
    monkeypatch.setattr(on_disk, "_STRETCHES", 8)
    backend = fo.Problem(*too_large).backend(Threads.of(1))
    order = row_sampler(sampling, backend, np.random.default_rng(0)).draw(6000)
    pages = X.indptr[order] * 1000 // X.nnz
    # Each sixteenth of the epoch touches under a sixth of the file, where a plain shuffle would touch a third.
    assert max(np.unique(part).size for part in np.split(pages, 16)) < 1000 / 6
    assert sampling != "shuffled" or sorted(order) == list(range(6000))


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_the_process_limit_counts_as_the_size_of_memory():
    program = """
import resource, fastopt.data.on_disk as on_disk
resource.setrlimit(resource.RLIMIT_DATA, (123_456_789, resource.getrlimit(resource.RLIMIT_DATA)[1]))
assert on_disk.memory_limit() == 123_456_789
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
