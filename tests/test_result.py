"""Predictions."""

import pickle

import numpy as np
import pytest
from reference import random_case
from scipy.special import expit, softmax

import fastopt as fo

NEW = random_case(shape=(30, 8), seed=1)


def scores_of(result):
    return NEW.dense @ result.coef + result.intercept


@pytest.mark.parametrize("labels", [[-1.0, 1.0], [0, 1], [False, True]])
def test_two_classes_come_back_as_they_were_coded(labels):
    case = random_case("logistic", l2=0.01)
    result = case.but(y=np.array(labels)[(case.y > 0) * 1]).solve()
    case.check_solved(result)
    expected = np.array(labels)[(scores_of(result) > 0) * 1]
    np.testing.assert_array_equal(result.predict(NEW.X), expected, strict=True)
    np.testing.assert_allclose(result.predict_proba(NEW.X), expit(np.outer(scores_of(result), [-1, 1])))


def test_many_classes():
    result = random_case("multinomial", l2=0.01).solve()
    assert result.coef.shape == (8, 3)
    np.testing.assert_array_equal(result.predict(NEW.X), scores_of(result).argmax(axis=1))
    np.testing.assert_allclose(result.predict_proba(NEW.X), softmax(scores_of(result), axis=1))
    np.testing.assert_allclose(result.predict_proba(NEW.X * 1e6).sum(axis=1), 1)


@pytest.mark.parametrize(("loss", "link"), [("squared", np.array), ("quantile", np.array), ("poisson", np.exp)])
def test_regressions_predict_on_the_scale_of_the_target(loss, link):
    result, offset = random_case(loss, l2=0.01).solve(), np.linspace(-1, 1, 30)
    np.testing.assert_allclose(result.predict(NEW.X, offset), link(scores_of(result) + offset))
    assert result.predict(np.empty((0, 8))).shape == (0,)


def test_problems_and_results_pickle():
    problem = random_case("logistic", l1=0.01, weighted=True).problem()
    result = fo.solve(problem)
    np.testing.assert_array_equal(fo.solve(pickle.loads(pickle.dumps(problem))).coef, result.coef)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)).predict(NEW.X), result.predict(NEW.X))
