"""Reading and writing LIBSVM text, against Python's own `float`, `repr` and `split`."""

import bz2
import decimal
import gzip
import io
import lzma
import os
import pickle
import re
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp

import fastopt as fo
from fastopt.files import text as text_module
from fastopt.files import writer

CLEAN = b"1 1:0.5 3:-2\n-1 2:1000\n1\n"
CLEAN_X, CLEAN_Y = [[0.5, 0, -2], [0, 1000, 0], [0, 0, 0]], [1, -1, 1]


def read(text, **options):
    return fo.read_libsvm(io.BytesIO(text), **options)


def written(X, y, **options):
    fo.write_libsvm(file := io.BytesIO(), X, y, **options)
    return file.getvalue()


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual).view(np.int64), np.asarray(expected, np.float64).view(np.int64))


def awkward_doubles(rng, size):
    powers = np.r_[2.0 ** np.arange(-1074, 1024), 10.0 ** np.arange(-323, 309)]
    anything = rng.integers(-(2**63), 2**63 - 1, size).view(np.float64)
    ordinary = rng.standard_normal(size) * 10.0 ** rng.integers(-7, 19, size)
    subnormal = np.r_[np.arange(100), rng.integers(2**52, size=size // 10)].view(np.float64)
    edges = [-0.0, np.inf, -np.inf, np.finfo(float).max, 2.0**53 + 2, 1e23, 9007199254740993.0]
    near_powers = np.nextafter(powers, 0), powers, np.nextafter(powers, np.inf)
    return np.concatenate([*near_powers, anything[~np.isnan(anything)], ordinary, ordinary.round(2), subnormal, edges])


def random_data(seed, n_rows=300, n_columns=40):
    rng = np.random.default_rng(seed)
    X = sp.csr_array((rng.random((n_rows, n_columns)) < rng.random((n_rows, 1)) ** 3) * 1.0)
    X.data = rng.choice(awkward_doubles(rng, 1000), X.nnz)
    return X, rng.standard_normal(n_rows)


def test_numbers_equal_pythons_float():
    rng, words = np.random.default_rng(0), []
    doubles = awkward_doubles(rng, 10_000).tolist()
    for layout in ("{!r}", "{:.16g}", "{:.18e}", "{:.6f}", "{:+.25E}"):
        words += map(layout.format, doubles)
    for length, point, exponent in rng.integers([1, 0, -360], [45, 45, 330], (20_000, 3)):
        digits = "".join(map(str, rng.integers(10, size=length)))
        words += [digits, f"{digits[:point]}.{digits[point:]}", f"-{digits[:point]}.{digits[point:]}e{exponent}"]
    with decimal.localcontext(prec=1200):  # at, and a hair either side of, the point halfway between two doubles
        for x in rng.choice([x for x in doubles if abs(x) < 1e308], 3000):
            halfway = (decimal.Decimal(x) + decimal.Decimal(np.nextafter(x, np.inf))) / 2
            words += [str(halfway), str(halfway.next_plus()), str(halfway.next_minus()), f"{halfway:.18e}"]
    words += [str(2**53 + k) for k in range(9)] + [f"{2**52 + k}.5" for k in range(9)]
    words += [
        "1e" + "9" * 30,
        "1e-" + "9" * 30,
        "0e999",
        "1e" + "0" * 30 + "2",
        "0." + "0" * 400 + "1e400",
        "-Infinity",
    ]
    X, y = read("".join(f"{word} 1:{word}\n" for word in words).encode())
    assert_same_bits(y, expected := [float(word) for word in words])
    assert_same_bits(X.data, expected)


def test_numbers_are_written_as_repr_writes_them():
    doubles = np.append(awkward_doubles(np.random.default_rng(1), 50_000), np.nan)
    words = written(np.empty((doubles.size, 0)), doubles).decode().split()
    assert words == [repr(x).removesuffix(".0") for x in doubles.tolist()]


@pytest.mark.parametrize("name", ["a.svm", "a.gz", "a.bz2", "a.XZ"])
@pytest.mark.parametrize("base", [0, 1])
def test_write_then_read_is_the_identity(tmp_path, monkeypatch, name, base):
    monkeypatch.setattr(writer, "_BLOCK_NUMBERS", 500)
    X, y = random_data(base)
    fo.write_libsvm(tmp_path / name, X, y, index_base=base)
    data = fo.read_libsvm(tmp_path / name)
    assert (data.index_base, data.X.shape, os.listdir(tmp_path)) == (base, X.shape, [name])
    np.testing.assert_array_equal(data.X.indptr, X.indptr)
    np.testing.assert_array_equal(data.X.indices, X.indices)
    assert_same_bits(data.X.data, X.data)
    assert_same_bits(data.y, y)


@pytest.mark.parametrize("base", [0, 1])
@pytest.mark.parametrize("dense", [[[0, 2, 0], [0, 3, 0]], [[0]], [[0, 0]], [[0, 0], [1, 0]]])
def test_empty_end_columns_survive_the_trip(base, dense):
    np.testing.assert_array_equal(read(written(dense, np.ones(len(dense)), index_base=base)).X.toarray(), dense)


def test_no_rows_survive_the_trip(tmp_path):
    fo.write_libsvm(tmp_path / "empty.xz", np.empty((0, 3)), [])
    assert fo.read_libsvm(tmp_path / "empty.xz", n_features=3).X.shape == (0, 3)


def test_the_writer_takes_any_storage_and_changes_none():
    untidy = sp.csr_array(([-2, 0.25, 0.25, 1000], [2, 0, 0, 1], [0, 3, 4, 4]), (3, 3))
    for X in (untidy, untidy.tocoo(), sp.csc_matrix(CLEAN_X), np.array(CLEAN_X, np.float32), CLEAN_X):
        assert written(X, CLEAN_Y) == CLEAN
    assert untidy.indices.tolist() == [2, 0, 0, 1]
    fo.write_libsvm(file := io.StringIO(), CLEAN_X, CLEAN_Y)
    assert file.getvalue() == CLEAN.decode()
    untidy.indices[0] = 3
    with pytest.raises(ValueError, match="must lie in 0 to 2"):
        written(untidy, CLEAN_Y)
    with pytest.raises(ValueError, match=r"y must have shape \(3,\)"):
        written(CLEAN_X, [1, 2])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"\n", b"\r"),
        b"\xef\xbb\xbf" + CLEAN,
        CLEAN.replace(b" ", b" \t  ").replace(b"\n", b" \n\t"),
        b"\n\n" + CLEAN.replace(b"\n", b"\n \n"),
        b"# caf\xe9: 1 2:3\n" + CLEAN.replace(b"\n", b"#4:5\n"),
        b"+1 qid:7 1:.5 3:-2.\n-1.0 qid:7 2:1E+3\n1e0 qid:8",
        b"1 3:-2 01:5e-1\n-1 2:1000\n1",
    ],
)
def test_files_as_people_save_them(text):
    for source in (io.BytesIO(text), io.StringIO(text.decode(errors="replace"))):
        X, y = fo.read_libsvm(source)
        assert (X.toarray().tolist(), y.tolist(), X.indices.tolist()) == (CLEAN_X, CLEAN_Y, [0, 2, 1])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"1 2:1 2:3", "index 2 is repeated"),
        (b"1 2:1 5:1 2:3", "index 2 is repeated"),
        (b"1 2:0,5", "'0,5' is not a number; write a decimal point"),
        (b"1,0.5,3", "CSV"),
        (b"label;x;y", "CSV"),
        (b"1 0.5 3", "expected index:value, but found '0.5'"),
        (b"2:1 3:1", "must start with its label"),
        (b"spam 1:1", "label 'spam' is not a number"),
        (b"1 2:", "no value"),
        (b"1 2: 3", "no value"),
        (b"1 2:1_0", "'1_0' is not a number"),
        (b"1 2:1e", "'1e' is not a number"),
        (b"1 2:3:4", "'3:4' is not a number"),
        (b"1 -2:3", "not a whole number of 0 or more"),
        (b"1 qid:x 2:3", "query"),
        (b"1 %d:1" % (2**31 + 5), "above the limit"),
        (b"1 %d:1" % (2**64 + 1), "above the limit"),
        ("1 2:3".encode("utf-16"), "not plain text"),
        (gzip.compress(CLEAN, mtime=0), "not plain text"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(tmp_path, monkeypatch, line, cause):
    monkeypatch.setattr(text_module, "BLOCK_BYTES", 50)
    (path := tmp_path / "bad.svm").write_bytes(CLEAN * 20 + b"\r\n#\n" + line + b"\nalso bad\n" + CLEAN * 20)
    with pytest.raises(ValueError, match=f"bad.svm, line 63: .*{re.escape(cause)}"):
        fo.read_libsvm(path, n_threads=3)


@pytest.mark.parametrize(("suffix", "library"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_a_cut_or_damaged_archive_is_refused(tmp_path, suffix, library):
    packed, path = library.compress(written(*random_data(0))), tmp_path / f"data{suffix}"
    for content in (packed[: len(packed) // 2], packed[:-1], CLEAN):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"data\{suffix}, line \d+: the file is cut short or damaged"):
            fo.read_libsvm(path)


def test_a_line_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(text_module, "BLOCK_BYTES", 100)
    monkeypatch.setattr(text_module, "MAX_LINE_BYTES", 1000)
    with pytest.raises(ValueError, match="line 4: it is longer than the limit"):
        read(CLEAN + b"1" * 2000)


@pytest.mark.parametrize(("block", "n_threads", "rows"), [(1, 1, 1), (7, 2, 300), (64, 5, 7), (3000, 3, 1000)])
def test_block_thread_and_chunk_boundaries_change_nothing(monkeypatch, block, n_threads, rows):
    X, y = random_data(2)
    text = written(X, y).replace(b"\n", b" # c\r\n\r\n")
    monkeypatch.setattr(text_module, "BLOCK_BYTES", block)
    chunks = fo.read_libsvm_chunks(io.BytesIO(text), rows, n_threads=n_threads)
    assert [chunk.X.shape for chunk in chunks] == [(min(rows, 300 - k), 40) for k in range(0, 300, rows)]
    parts, labels = zip(*chunks, strict=True)
    for Z, u in (read(text, n_threads=n_threads), (sp.vstack(parts), np.concatenate(labels))):
        np.testing.assert_array_equal(Z.toarray(), X.toarray())
        np.testing.assert_array_equal(u, y)


def test_chunks_feed_streaming_sgd():
    X = fo.datasets.documents(500, 50, 10)
    y = fo.datasets.planted_targets(X, "logistic")
    sources = fo.read_libsvm_chunks(io.BytesIO(written(X, y)), 300), [(X[:300], y[:300]), (X[300:], y[300:])]
    from_file, from_memory = (fo.solve(fo.Stream(chunks, "logistic", fo.L2(0.01))).coef for chunks in sources)
    assert from_memory.any()
    np.testing.assert_array_equal(from_file, from_memory)


def test_a_pipe_is_read_in_chunks_once_if_its_numbering_is_given():
    output, feed = os.pipe()
    os.write(feed, CLEAN)
    os.close(feed)
    with open(output, "rb") as pipe:
        with pytest.raises(ValueError, match="give its index base and number of columns"):
            fo.read_libsvm_chunks(pipe)
        chunks = fo.read_libsvm_chunks(pipe, 2, index_base=1, n_features=4)
        assert [X.shape for X, _ in chunks] == [(2, 4), (1, 4)]
        with pytest.raises(ValueError, match="only once"):
            list(chunks)


def test_a_test_file_is_never_shifted_by_a_column():
    train, test = pickle.loads(pickle.dumps(read(b"1 0:1 4:1"))), b"1 1:7 3:8 9:9\n2 9:1\n3 4:1"
    assert read(test, like=train).X.toarray().tolist() == [[0, 7, 0, 8, 0], [0] * 5, [0, 0, 0, 0, 1]]
    assert read(b"1 1:7 5:1", n_features=5).X.toarray().tolist() == [[7, 0, 0, 0, 1]]
    for text, options, message in [
        (b"1 1:7 3:8", {"n_features": 5}, "from 0 or from 1"),
        (b"1 0:7 5:8", {"n_features": 5}, "cannot both hold"),
        (b"1 5:8", {"n_features": 5, "index_base": 0}, "line 1: the index 5 is beyond the last column"),
        (b"1 1:1\n1 0:7", {"like": read(CLEAN)}, "line 2: it has the index 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(text, **options)


def test_float32_is_rounded_or_refused():
    assert read(b"1 1:0.1", dtype=np.float32).X.data.tolist() == [float(np.float32(0.1))]
    with pytest.raises(ValueError, match="line 1: the value '1e39' must be finite"):
        read(b"1 1:1e39", dtype=np.float32)


def test_the_greatest_index_takes_no_memory():
    read(CLEAN)
    tracemalloc.start()
    X = read(b"1 2147483646:1 0:2").X
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (X.shape, X.indices.tolist()) == ((1, 2**31 - 1), [0, 2**31 - 2])
    assert peak < 4 << 20


def reference_rows(text):
    """A list of (label, sorted entries), or else the number of the first bad line."""
    number, rows = rb"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)", []
    for count, line in enumerate(text.splitlines(), 1):
        if tokens := re.findall(rb"[^ \t]+", line.removeprefix(b"\xef\xbb\xbf").partition(b"#")[0]):
            pairs = [token for token in tokens[1:] if not re.fullmatch(rb"qid:\d+", token)]
            patterns = [number] + [rb"\d{1,18}:" + number] * len(pairs)
            if not all(re.fullmatch(*given, re.I) for given in zip(patterns, [tokens[0], *pairs], strict=True)):
                return count
            entries = {int(index): float(value) for index, value in (pair.split(b":") for pair in pairs)}
            if len(entries) < len(pairs) or max(entries, default=0) > 2**31 - 2:
                return count
            rows.append((float(tokens[0]), sorted(entries.items())))
    return rows


def check_mutations(seed, count):
    """For a long run with bounds checks, call this under NUMBA_BOUNDSCHECK=1."""
    rng = np.random.default_rng(seed)
    inserts = [bytes([c]) for c in b"0123456789 \t\r\n#:.eE+-,\x00\xff"] + [b"qid:", b"nan", b"9" * 20, b"\xef\xbb\xbf"]
    for _ in range(count):
        text = bytearray(b"+1 qid:3 7:0.12345678901234567 21:1e-5 # c\r\n-1 3:4 2:.5\n2\n")
        for at, cut, insert in rng.integers([len(text), 3, len(inserts)], size=(rng.integers(4), 3)):
            text[at : at + cut] = inserts[insert]
        expected = reference_rows(text := bytes(text[: rng.integers(2 * len(text))]))
        if isinstance(expected, int):
            with pytest.raises(ValueError, match=f"line {expected}: "):
                read(text, index_base=0)
            continue
        X, y = read(text, index_base=0)
        entries = list(zip(X.indices.tolist(), X.data.tolist(), strict=True))
        assert repr([(label, entries[X.indptr[i] : X.indptr[i + 1]]) for i, label in enumerate(y.tolist())]) == repr(
            expected
        )


def test_mutated_text_is_read_or_refused_as_a_plain_parser_would():
    check_mutations(0, 4000)


@pytest.mark.parametrize(
    "labels", [np.array([2**53, 2**53 + 1]), np.array([0, 2**64 - 1], np.uint64), [0.5, -(2**53) - 1], [1, 10**30]]
)
def test_a_label_that_a_double_cannot_hold_is_refused(tmp_path, labels):
    for write in (
        lambda *data: fo.write_libsvm(tmp_path / "a", *data),
        lambda *data: fo.write_mapped(tmp_path / "a", [data]),
    ):
        with pytest.raises(ValueError, match=rf"y\[1\] is {labels[1]}, which a double cannot hold"):
            write(np.eye(2), labels)
    assert not list(tmp_path.iterdir())
    fo.write_libsvm(tmp_path / "a", np.eye(2), np.array([2**53, 2**60]))
    assert fo.read_libsvm(tmp_path / "a").y.tolist() == [2**53, 2**60]
