"""Cross-validation, against separate fits to copies of each fold's rows."""

import numpy as np
import pytest
from reference import LOSSES, random_case

import fastopt as fo
from fastopt import linear_model as lm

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


def in_mixed_units(scale, n_large=1, large_effect=0.0, noise=1.0):
    """Five useful columns beside some in larger units. The true model's squared loss is noise²/2."""
    rng = np.random.default_rng(0)
    small, large = rng.standard_normal((1000, 5)), rng.standard_normal((1000, n_large))
    y = small @ [1, 2, 3, 4, 5] + large_effect * large[:, 0] + noise * rng.standard_normal(1000)
    return np.c_[small, scale * large], y


@pytest.mark.parametrize("penalty", [fo.L1(1), fo.L2(1)], ids=repr)
@pytest.mark.parametrize("units", [(100,), (1e4,), (1e7,), (1e4, 1, 20), (1e4, 60)], ids=str)
def test_columns_in_large_units_do_not_end_the_search(penalty, units):
    choice = fo.cross_validate(fo.Problem(*in_mixed_units(*units), penalty=penalty))
    np.testing.assert_allclose(choice.result.coef[:5], [1, 2, 3, 4, 5], atol=0.1)
    assert choice.mean.min() < 0.6


def test_columns_in_large_units_do_not_hide_the_labels():
    X, z = in_mixed_units(1e4)
    labels = np.digitize(z, [-3, 3])
    for problem in fo.OneVsRest(X, labels, penalty=fo.L2(1)), fo.Problem(X, labels, "multinomial", fo.L2(1)):
        assert np.mean(fo.cross_validate(problem).result.predict(X) == labels) > 0.8


@pytest.mark.parametrize("kind", [lm.LassoCV, lm.ElasticNetCV])
@pytest.mark.parametrize("scale", [1e4, 1e7])
def test_an_estimators_default_grid_reaches_the_small_columns(kind, scale):
    X, y = in_mixed_units(scale)
    model, given = kind().fit(X, y), kind(eps=0.01).fit(X, y)
    np.testing.assert_allclose(model.coef_[:5], [1, 2, 3, 4, 5], atol=0.1)
    assert (model.mse_path_.shape, given.alphas_[-1] / given.alphas_[0]) == ((100, 5), pytest.approx(0.01))


def test_only_a_default_grid_goes_on_and_not_for_ever():
    problem = fo.Problem(*in_mixed_units(1, noise=0), penalty=fo.L1(1))
    choice = fo.cross_validate(problem)
    assert 33 < choice.strengths.size < 60
    np.testing.assert_allclose(np.diff(np.log10(choice.strengths)), -1 / 8)
    np.testing.assert_allclose(choice.result.coef, [1, 2, 3, 4, 5, 0], atol=2e-5)
    np.testing.assert_array_equal(fo.cross_validate(problem, min_ratio=1e-4).strengths, choice.strengths[:33])
    # A column that its bound keeps out is no reason to go on.
    bounded = fo.Problem(*in_mixed_units(1, large_effect=-5), penalty=fo.L1(1, lower=0))
    assert fo.cross_validate(bounded).strengths.size <= 33
