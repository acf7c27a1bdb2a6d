"""Every way of storing the data gives the same fit, untouched; and bad data gets an error that names the place."""

import numpy as np
import pytest
import scipy.sparse as sp
from reference import random_case

import fastopt as fo

# Small integers, so that every type holds the same numbers.
BASE = random_case("logistic", l1=0.01, l2=0.01, weighted=True)
BASE = BASE.but(X=sp.csr_array(np.round(2 * BASE.dense)))


def with_indices(X, kind):
    X = X.copy()
    X.indices, X.indptr = X.indices.astype(kind), X.indptr.astype(kind)
    return X


def reversed_rows(X):
    order = np.concatenate([np.arange(X.indptr[i], X.indptr[i + 1])[::-1] for i in range(X.shape[0])])
    return sp.csr_array((X.data[order], X.indices[order], X.indptr), X.shape)


def split_entries(X):
    parts = np.stack([X.data - 1, np.ones(X.nnz)], axis=1).ravel()
    return sp.csr_array((parts, X.indices.repeat(2), 2 * X.indptr), X.shape)


def explicit_zeros(X):
    full = sp.csr_array(np.ones(X.shape))
    full.data = X.toarray().ravel()
    return full


LAYOUTS = {
    **{kind.__name__: kind for kind in (sp.csr_matrix, sp.csc_array, sp.coo_array, sp.bsr_array, sp.lil_matrix)},
    "dok": sp.dok_array,
    "int64 indices": lambda X: with_indices(X, np.int64),
    "int16 indices": lambda X: with_indices(X, np.int16),
    "float32": lambda X: X.astype(np.float32),
    "int8": lambda X: X.astype(np.int8),
    "unsorted": reversed_rows,
    "unsorted csc": lambda X: reversed_rows(sp.csr_array(X.T)).T,
    "repeated": split_entries,
    "explicit zeros": explicit_zeros,
    "dense": lambda X: X.toarray(),
    "dense float32": lambda X: X.toarray().astype(np.float32),
    "fortran": lambda X: X.toarray(order="F"),
    "strided": lambda X: X.toarray().repeat(2, axis=1)[:, ::2],
    "big-endian": lambda X: X.toarray().astype(">f8"),
    "lists": lambda X: X.toarray().tolist(),
}


def buffers(X):
    names = [name for name in ("data", "indices", "indptr", "row", "col") if hasattr(X, name)]
    return [getattr(X, name) for name in names] if sp.issparse(X) else [np.asarray(X)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_fit_and_is_left_alone(layout):
    case = BASE.but(X=LAYOUTS[layout](BASE.X))
    before = [array.tobytes() for array in (*buffers(case.X), case.y, case.weights, case.offset)]
    for solver in ("cd", "sdca", "saga"):
        BASE.check_solved(result := case.solve(solver))
    BASE.but(l1=0).check_solved(case.but(l1=0).solve("newton"))
    np.testing.assert_allclose(result.predict_scores(case.X), BASE.dense @ result.coef + result.intercept, atol=1e-13)
    assert before == [array.tobytes() for array in (*buffers(case.X), case.y, case.weights, case.offset)]


def test_read_only_memory_maps_are_used_in_place(tmp_path):
    def mapped(name, array):
        np.save(tmp_path / name, array)
        return np.load(tmp_path / f"{name}.npy", mmap_mode="r")

    X = reversed_rows(BASE.X)
    X.data, X.indices, X.indptr = (mapped(name, getattr(X, name)) for name in ("data", "indices", "indptr"))
    for source, values in (X, X.data), (dense := mapped("dense", BASE.dense), dense):
        case = BASE.but(X=source, **{name: mapped(name, getattr(BASE, name)) for name in ("y", "weights", "offset")})
        assert np.shares_memory(case.problem().matrix.lines.values, values)
        for solver in ("cd", "sdca", "saga"):
            BASE.check_solved(case.solve(solver))


def test_changing_the_vectors_afterwards_does_not_change_the_problem():
    case = BASE.but(y=BASE.y.copy(), weights=BASE.weights.copy(), offset=BASE.offset.copy(), factors=np.ones(8))
    problem = case.problem()
    for vector in (case.y, case.weights, case.offset, case.factors):
        vector[:] = np.nan
    BASE.check_solved(fo.solve(problem))


def damaged(name, position, value, layout=sp.csr_array):
    X = layout(np.arange(1.0, 13).reshape(4, 3))
    getattr(X, name)[position] = value
    return X


def shortened(name):
    X = sp.csr_array(np.ones((4, 3)))
    setattr(X, name, getattr(X, name)[:-1])
    return X


BAD_MATRICES = [
    (damaged("data", 7, np.nan), r"X\[2, 1\] is nan"),
    (damaged("data", 7, np.inf, sp.csc_array), r"X\[3, 1\] is inf"),
    (damaged("data", 0, 1e120), r"X\[0, 0\] is 1e\+120"),
    (np.where(np.arange(12).reshape(4, 3) == 5, -np.inf, 1), r"X\[1, 2\] is -inf"),
    (damaged("indices", 4, 3), r"X.indices\[4\], in row 1, is 3"),
    (damaged("indices", 11, -1), r"X.indices\[11\], in row 3, is -1"),
    (damaged("indices", 5, 4, sp.csc_array), r"X.indices\[5\], in column 1, is 4"),
    (damaged("indices", 1, 99, sp.bsr_array), r"X.indices\[1\] is 99"),
    (damaged("col", 2, 10**6, sp.coo_array), r"X.col\[2\] is 1000000"),
    (damaged("indptr", 2, 1), r"X.indptr must never fall, but X.indptr\[2\] is 1"),
    (damaged("indptr", 4, 10**6), "runs from 0 to 1000000"),
    (damaged("indptr", 0, -3), "runs from -3 to 12"),
    (shortened("indptr"), "X.indptr must have 5 entries"),
    (shortened("data"), r"X.data \(11\)"),
    (np.ones(4), "X must have two dimensions"),
    (np.ones((4, 0)), "X must have between 1 and"),
    (sp.csr_array((4, 2**40)), "X must have between 1 and"),
    (np.ones((4, 3), complex), "X must hold real numbers"),
    ([["a"] * 3] * 4, "X must hold real numbers"),
    ([[1, 2, 3], [1]], "X must be an array of numbers"),
    (np.ma.masked_equal(np.eye(4, 3), 1), "X has masked entries"),
]


@pytest.mark.parametrize(("X", "message"), BAD_MATRICES, ids=[message for _, message in BAD_MATRICES])
def test_a_bad_matrix_is_refused_in_fitting_and_predicting(X, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fo.Problem(X, np.ones(4))
    with pytest.raises((ValueError, TypeError), match=message):
        fo.solve(fo.Problem(np.eye(4, 3), np.arange(4))).predict(X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": [1, 2, 3]}, r"y must have shape \(4,\), but its shape is \(3,\)"),
        ({"y": np.ones((4, 1))}, r"y must have shape \(4,\)"),
        ({"y": [1, np.nan, 0, 1]}, r"y\[1\] is nan"),
        ({"y": np.array(["a", "b" * 999] * 2, object), "loss": "logistic"}, "words, pass y == the_positive_one"),
        ({"y": np.array(["b" * 999] * 4, object), "loss": "multinomial"}, r"^.{1,300}return_inverse"),
        ({"y": [0, 1, 2, 1], "loss": "logistic"}, r"labels -1 and 1, or 0 and 1, but y\[2\] is 2"),
        ({"y": [0, 1, -1, 1], "loss": "hinge"}, r"y\[0\] is 0"),
        ({"y": [0, 1, -1, 1], "loss": "poisson"}, r"must not be negative .* y\[2\] is -1"),
        ({"y": [0, 1, 1.5, 1], "loss": "multinomial"}, r"y\[2\] is 1.5"),
        ({"y": [0, 1, 1e15, 1], "loss": "multinomial"}, r"y\[2\] is 1"),
        ({"y": [0, 2, 2, 0], "loss": "multinomial"}, "has the label 1"),
        ({"sample_weight": [1, 1, -1, 1]}, r"sample_weight\[2\] is -1"),
        ({"sample_weight": [0, 0, 0, 0]}, "sample_weight is zero for every row"),
        ({"sample_weight": [1, np.inf, 1, 1]}, r"sample_weight\[1\] is inf"),
        ({"offset": [0, 0, 0, np.nan]}, r"offset\[3\] is nan"),
        ({"offset": [0, 0]}, r"offset must have shape \(4,\)"),
        ({"X": np.ones((0, 3)), "y": []}, "at least one row"),
        ({"loss": "log"}, "loss must be one of 'squared', 'logistic'"),
        ({"loss": fo.Quantile(1.0)}, "level must be above 0 and below 1"),
        ({"loss": fo.Huber(0)}, "delta must be above 0"),
        ({"loss": fo.EpsilonInsensitive(-1)}, "epsilon must be at least 0"),
        ({"penalty": "l2"}, "penalty must be a penalty such as"),
        ({"penalty": fo.L1(1, factors=[1, 2])}, r"factors must be one number or one for each feature \(3\)"),
        ({"penalty": fo.Box([0, 2, 0], 1)}, r"lower\[1\] is 2"),
        ({"penalty": fo.GroupLasso(1, [0, 1])}, r"a label for each feature \(3\)"),
        ({"fit_intercept": "no"}, "fit_intercept must be True or False"),
    ],
)
def test_a_bad_problem_is_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fo.Problem(**{"X": np.eye(4, 3), "y": np.ones(4)} | arguments)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fo.L1(-1), "l1 strength must be at least 0"),
        (lambda: fo.L2(np.nan), "l2 strength must be"),
        (lambda: fo.L2("1"), "l2 strength must be a number"),
        (lambda: fo.L1(1, factors=[1, -1]), r"factors\[1\] is -1"),
        (lambda: fo.Box(lower=np.nan), "lower must be a number or -inf"),
        (lambda: fo.GroupLasso(1, [0.5]), "integer label"),
        (lambda: fo.SAGA(step=0), "step must be above 0"),
        (lambda: fo.SAG(sampling="cyclic"), "sampling must be one of"),
        (lambda: fo.SVRG(snapshot="first"), "snapshot must be one of"),
        (lambda: fo.SVRG(inner_steps=0), "inner_steps must be at least 1"),
        (lambda: fo.solve(np.eye(2)), "problem must be a fastopt.Problem"),
        (lambda: BASE.solve("lbfgs"), "solver must be one of 'auto'"),
        (lambda: BASE.solve(tol=-1), "tol must be at least 0"),
        (lambda: BASE.solve(max_epochs=2.5), "max_epochs must be an integer"),
        (lambda: BASE.solve(n_threads=0), "n_threads must be at least 1"),
        (lambda: BASE.solve(n_threads=10**6), "at most 1,024"),
        (lambda: BASE.solve(callback=3), "callback must be a function"),
        (lambda: BASE.solve(warm_start=np.zeros(8)), r"a Result or a tuple \(coef, intercept\)"),
        (lambda: BASE.solve(warm_start=(np.full(8, np.nan), 0)), r"warm_start's coef\[0\] is nan"),
        (lambda: BASE.solve().predict(np.ones((2, 7))), "the model's 8 columns, but it has 7"),
        (lambda: BASE.but(loss="hinge").solve().predict_proba(BASE.X), "hinge loss gives no probabilities"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
