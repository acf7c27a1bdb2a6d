"""Cross-validation, against separate fits to copies of each fold's rows."""

import numpy as np
import pytest
from reference import LOSSES, random_case

import fastopt as fo

STRENGTHS = [0.003, 0.3, 0.03]
ROWS = np.arange(120)
FOLDS = [(ROWS[k != ROWS % 3], ROWS[k == ROWS % 3]) for k in range(3)]


@pytest.mark.parametrize(
    ("loss", "part", "standardize"), [("logistic", "l1", False), ("logistic", "l2", True), ("multinomial", "l2", False)]
)
def test_scores_are_those_of_fits_to_each_folds_rows(loss, part, standardize):
    case = random_case(loss, weighted=True, **{part: 1.0})
    problem = case.problem(standardize=standardize)
    losses, errors = (
        fo.cross_validate(problem, folds=FOLDS, strengths=STRENGTHS, metric=metric, tol=1e-12)
        for metric in ("auto", "error")
    )
    for k, strength in enumerate(STRENGTHS):
        for f, (train, test) in enumerate(FOLDS):
            rows = {name: getattr(case, name)[train] for name in ("X", "y", "weights", "offset")}
            fit = fo.solve(case.but(**rows, **{part: strength}).problem(standardize=standardize), tol=1e-12)
            z, y, weights = (
                case.dense[test] @ fit.coef + fit.intercept + case.offset[test],
                case.y[test],
                case.weights[test],
            )
            assert losses.scores[k, f] == pytest.approx(np.average(LOSSES[loss](y, z), weights=weights), rel=1e-4)
            assert errors.scores[k, f] == pytest.approx(np.average(fit.from_scores(z) != y, weights=weights))
    mean = np.average(losses.scores, axis=1, weights=[case.weights[test].sum() for _, test in FOLDS])
    np.testing.assert_allclose(losses.mean, mean)
    assert losses.strength == STRENGTHS[mean.argmin()]
    best = fo.solve(case.but(**{part: losses.strength}).problem(standardize=standardize), tol=1e-12)
    assert losses.result.objective == pytest.approx(best.objective)


def test_one_against_the_rest_shares_a_strength():
    case = random_case("multinomial")
    labels = np.array(["c", "a", "b"])[case.y.astype(int)]
    problems = fo.OneVsRest(case.X, labels, penalty=fo.L2(1))
    choice = fo.cross_validate(problems, folds=FOLDS * 3, strengths=STRENGTHS, metric="error", tol=1e-10)
    for k, strength in enumerate(STRENGTHS):
        train, test = FOLDS[k]
        fit = fo.solve_many(fo.OneVsRest(case.X[train], labels[train], penalty=fo.L2(strength)), tol=1e-10)
        assert choice.scores[k, k] == pytest.approx(np.mean(fit.predict(case.X[test]) != labels[test]))
    assert choice.result.classes.tolist() == ["a", "b", "c"]


def test_folds_are_stratified_and_leave_out_lone_and_weightless_rows():
    y, held = np.repeat([0, 1, 2, 0], [95, 10, 1, 14]), []
    problem = fo.Problem(random_case().X, y, "multinomial", fo.L2(1), sample_weight=ROWS < 106)
    fo.cross_validate(problem, strengths=[0.1], metric=lambda fit, rows: held.append(rows) or 0.0)
    assert [np.bincount(y[rows]).tolist() for rows in held] == [[19, 2]] * 5
    assert sorted(np.concatenate(held)) == list(range(105))


@pytest.mark.parametrize("penalty", [fo.L1(1), fo.L2(1)], ids=repr)
def test_the_default_grid_stops_past_its_best_whatever_the_threads(penalty):
    X = fo.datasets.documents(1500, 600, 30)
    problem = fo.Problem(X, fo.datasets.planted_targets(X, "logistic"), "logistic", penalty)
    choice, threaded = (fo.cross_validate(problem, n_threads=count) for count in (1, 4))
    assert 0 < choice.mean.argmin() == choice.strengths.size - 5
    np.testing.assert_array_equal(choice.scores, threaded.scores)
    assert (
        fo.cross_validate(problem, strengths=choice.strengths[0] * np.geomspace(1, 1e-3, 7)).mean.min()
        > 0.99 * choice.mean.min()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "folds must be at least 2"),
        ({"folds": 121}, "only 120"),
        ({"folds": []}, "no pair"),
        ({"folds": [([0, 120], [1])]}, "from 0 to 119"),
        ({"folds": [(ROWS, [])]}, "rows of positive weight"),
        ({"folds": [([0, 1], [2])]}, "no row of positive weight has the label 2"),
        ({"metric": "auc"}, "metric must be one of"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fo.cross_validate(fo.Problem(random_case().X, ROWS % 3, "multinomial", fo.L2(1)), strengths=[1], **options)
