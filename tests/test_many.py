"""Many targets on one matrix."""

import numpy as np
import pytest
from reference import noisy_targets, random_case
from scipy.special import expit

import fastopt as fo


@pytest.mark.parametrize("n_threads", [1, 3])
def test_each_output_is_its_own_fit(n_threads):
    case, rng = random_case(l1=0.02, weighted=True), np.random.default_rng(0)
    Y = np.stack([noisy_targets(case.X, "squared", rng) for _ in range(5)], axis=1)
    problems = fo.MultiOutput(case.X, Y, "squared", fo.L1(0.02), sample_weight=case.weights, offset=case.offset)
    assert problems[0].matrix is problems[4].matrix
    fit = fo.solve_many(problems, n_threads=n_threads)
    for y, result in zip(Y.T, fit.results, strict=True):
        case.but(y=y).check_solved(result)
    assert fit.converged
    np.testing.assert_allclose(
        fit.predict(case.X, case.offset), case.dense @ fit.coef + fit.intercept + case.offset[:, None]
    )


def test_one_against_the_rest_takes_any_labels():
    case = random_case("multinomial", l2=0.01)
    labels = np.array(["pear", "apple", "fig"])[case.y.astype(int)]
    fit = fo.solve_many(fo.OneVsRest(case.X, labels, "logistic", fo.L2(0.01)))
    assert fit.classes.tolist() == ["apple", "fig", "pear"]
    for label, result in zip(fit.classes, fit.results, strict=True):
        case.but(loss="logistic", y=np.where(labels == label, 1.0, -1.0)).check_solved(result)
    chances = expit(case.dense @ fit.coef + fit.intercept)
    np.testing.assert_allclose(fit.predict_proba(case.X), chances / chances.sum(axis=1, keepdims=True))
    np.testing.assert_array_equal(fit.predict(case.X), fit.classes[chances.argmax(axis=1)])


def test_a_class_of_zero_weight_is_left_out():
    case = random_case("multinomial")
    fit = fo.solve_many(fo.OneVsRest(case.X, case.y, penalty=fo.L2(0.01), sample_weight=case.y != 1))
    assert fit.classes.tolist() == [0, 2]
    assert fit.predict_proba(case.X).shape == (120, 2)


@pytest.mark.parametrize("penalty", [fo.L1(2e-4), fo.L2(1e-4)], ids=repr)
def test_targets_that_share_columns_across_threads_are_reproducible(penalty):
    X = fo.datasets.documents(4000, 3000, 40)
    problems = fo.OneVsRest(X, fo.datasets.planted_targets(X, "multinomial", n_classes=8), "logistic", penalty)
    serial = np.stack([fo.solve(problem, n_threads=1).coef for problem in problems], axis=1)
    for _ in range(3):
        np.testing.assert_array_equal(fo.solve_many(problems, n_threads=4).coef, serial)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda X: fo.MultiOutput(X, np.ones(4)), "a column for each target"),
        (lambda X: fo.MultiOutput(X, [[0, 0], [0, 1], [1, np.nan], [1, 1]]), r"Y\[2, 1\] is nan"),
        (lambda X: fo.MultiOutput(X, [[0, 0], [0, 1], [1, 2], [1, 1]], "logistic"), r"column 1 of Y: .*y\[2\] is 2"),
        (lambda X: fo.MultiOutput(X, np.eye(4), "multinomial"), "already fits all classes"),
        (lambda X: fo.OneVsRest(X, [1, 2, 3, 1], "squared"), "a loss on two classes"),
        (lambda X: fo.OneVsRest(X, ["a"] * 4), "at least two labels"),
        (lambda X: fo.OneVsRest(X, ["a", None, "b", "a"]), r"y\[1\] is None"),
        (lambda X: fo.OneVsRest(X, ["a", "b", np.nan, "a"]), r"y\[2\] is nan"),
        (lambda X: fo.OneVsRest(X, [1, 2, np.nan, 1]), r"y\[2\] is nan"),
    ],
)
def test_bad_targets_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make(np.eye(4))
