"""gd, fista, subgradient and sgd on data, with their default steps."""

import numpy as np
import pytest
import scipy.sparse as sp
from reference import KINKED, LOSSES, SMOOTH, random_case

import fastopt as fo

quiet = pytest.mark.filterwarnings("ignore::fastopt.ConvergenceWarning")
PENALTIES = {
    "none": {},
    "elastic net": {"l1": 0.01, "l2": 0.03, "factors": np.array([1, 0, 2, np.inf, 1, 0.1, 1, 1]), "lower": -0.2},
    "groups": {"l1": 0.04, "groups": [0, 1, 0, 1, 5, 5, 5, 2]},
    "l2 ball": {"within": fo.L2Ball(0.4)},
    "l1 ball": {"within": fo.L1Ball(0.6)},
}


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("loss", SMOOTH)
def test_gradient_methods_reach_the_optimum(loss, penalty):
    for case in (
        random_case(loss, weighted=True, **PENALTIES[penalty]),
        random_case(loss, intercept=False, **PENALTIES[penalty]),
    ):
        for solver in "gd", "fista", fo.GD("backtracking"), fo.FISTA("backtracking"):
            case.check_solved(case.solve(solver))


@pytest.mark.parametrize("layout", [np.asarray, np.asfortranarray, sp.csc_array])
def test_backtracking_reaches_a_tight_tolerance_on_any_layout(layout):
    case = random_case("logistic", l1=0.01)
    for kind in fo.GD, fo.FISTA:
        case.check_solved(case.but(X=layout(case.dense)).solve(kind("backtracking"), tol=1e-12), 1e-12)


@quiet
@pytest.mark.parametrize("loss", LOSSES)
def test_sgd_and_subgradient_come_close_untuned_and_their_gaps_are_true(loss):
    for penalty in PENALTIES if loss in ("logistic", "hinge") else ("none", "elastic net"):
        case = random_case(loss, weighted=True, **PENALTIES[penalty])
        for solver, epochs in ("sgd", 200), (fo.SGD(batch_size=16), 400), ("subgradient", 1000):
            case.check_claims(result := case.solve(solver, max_epochs=epochs))
            assert result.objective < 1.02 * case.optimum


@pytest.mark.parametrize("loss", KINKED)
def test_the_mean_subgradient_certifies_a_kink(loss):
    case = random_case(loss, l2=0.1)
    case.check_solved(case.solve("subgradient", tol=1e-3), 1e-3)


def test_sgd_stops_at_a_loose_tolerance():
    case = random_case("logistic", (2000, 8), l2=0.01)
    case.check_solved(result := case.solve("sgd", tol=1e-3), 1e-3)
    assert result.history.epochs[-1] < 20


@quiet
@pytest.mark.parametrize("density", [0.05, 1])
@pytest.mark.parametrize("loss", ["squared", "logistic", "hinge", "poisson", "multinomial"])
def test_the_default_step_does_not_mind_units(loss, density):
    case = random_case(loss, (5000, 20), density)
    case = case.but(X=sp.csr_array(case.dense * np.logspace(-6, 6, 20)), y=case.y * (1e5 if loss == "squared" else 1))
    assert case.solve("sgd", max_epochs=10).objective < 1.01 * case.solve(tol=1e-3).objective


@quiet
def test_the_default_step_honours_a_heavy_weight():
    case = random_case("logistic", (40, 5), l2=0.01, weights=np.r_[1000, np.ones(39)])
    assert case.solve("sgd", max_epochs=3000).objective < 1.005 * case.optimum


@quiet
@pytest.mark.parametrize("solver", ["sgd", fo.SGD(batch_size=8), fo.SVRG(batch_size=8), "gd"], ids=str)
def test_a_huge_penalty_gives_the_null_model(solver):
    result = random_case("logistic", (100, 8), y=np.repeat([1.0, -1.0], [90, 10]), l1=1e6).solve(
        solver, warm_start=(np.ones(8), -1.0), max_epochs=1000
    )
    np.testing.assert_allclose(result.coef, 0, atol=1e-6)
    assert result.intercept == pytest.approx(np.log(9), abs=0.1 if result.solver == "sgd" else 0.01)


@quiet
def test_sorted_rows_do_not_slow_sgd():
    X = fo.datasets.documents(60_000, 2000, 30)
    y = fo.datasets.planted_targets(X, "logistic")
    problems = [fo.Problem(X[rows], y[rows], "logistic", fo.L2(1e-5)) for rows in (np.arange(y.size), np.argsort(y))]
    usual, ordered = (fo.solve(problem, "sgd", max_epochs=5).objective for problem in problems)
    best = fo.solve(problems[0]).objective
    assert ordered - best < 1.5 * (usual - best) < 0.005 * best


@pytest.mark.parametrize("batch_size", [4, 32])
def test_mini_batch_svrg_reaches_the_optimum(batch_size):
    case = random_case("logistic", weighted=True, l1=0.01, l2=0.02, density=0.3)
    case.check_solved(case.solve(fo.SVRG(batch_size=batch_size)))


def test_validation_stops_early_with_the_best_model():
    case = random_case("logistic", (300, 40))
    held_out, seen = case.but(X=case.X[60:], y=case.y[60:]), []
    result = case.but(X=case.X[:60], y=case.y[:60], l2=1e-9).solve(
        fo.SGD(0.005, "last"), validation=(held_out.X, held_out.y), patience=3, callback=seen.append
    )
    losses = [held_out.objective(so_far.coef, so_far.intercept) for so_far in seen]
    np.testing.assert_allclose(result.validation_losses, losses)
    assert (result.status, result.history.epochs[-1]) == ("validation", np.argmin(losses) + 1 + 3)
    assert np.argmin(losses) > 0
    np.testing.assert_array_equal(result.coef, seen[np.argmin(losses)].coef)


@quiet
def test_validation_returns_the_best_model_at_a_limit_too():
    case = random_case("logistic", (300, 40))
    held_out = case.but(X=case.X[60:], y=case.y[60:])
    result = case.but(X=case.X[:60], y=case.y[:60], l2=1e-9).solve(
        "gd", validation=(held_out.X, held_out.y), patience=99, max_epochs=50
    )
    assert result.status == "max_epochs"
    assert held_out.objective(result.coef, result.intercept) == pytest.approx(result.validation_losses.min())
    assert result.validation_losses.argmin() < 49


@quiet
def test_the_default_step_takes_a_strength_for_each_column():
    case = random_case(shape=(2000, 1000), density=0.01, l2=1e-3, factors=np.linspace(0.5, 2, 1000))
    assert case.solve("sgd", max_epochs=10).objective < 1.03 * case.solve().objective


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: fo.GD("fast"), "must be one of 'backtracking'"),
        (lambda: fo.SGD(-1), "step must be at least"),
        (lambda: fo.SGD(average="mean"), "average must be one of"),
        (lambda: fo.SGD(batch_size=0), "batch_size must be at least 1"),
        (lambda: fo.SGD(fo.Decay(1), adagrad=True), "must be a constant"),
        (lambda: fo.SGD(sampling=[1, np.nan]), r"sampling\[1\] is nan"),
        (lambda: fo.Decay(1, 2), "power must be"),
        (lambda: random_case().solve(fo.SGD(sampling=[1, 2])), r"one for each row \(120\)"),
        (lambda: random_case().solve(fo.SGD(sampling=np.arange(120))), "above 0 for every row that counts"),
        (lambda: random_case().solve(fo.SGD(lambda k: 0.01 * (5 - k))), "step 5 is 0"),
        (lambda: random_case(within=fo.Simplex()).solve(fo.SGD(adagrad=True)), "sgd needs a penalty that is a sum"),
        (lambda: random_case("hinge").solve("fista"), "fista needs a smooth loss"),
        (lambda: random_case().solve("sgd", validation=(np.ones((2, 3)), [1, 2])), "in validation: X must have"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()


def test_a_step_that_is_too_long_is_named_even_if_nothing_overflows():
    with pytest.warns(fo.ConvergenceWarning, match="step that you gave is too long"):
        random_case("logistic").solve(fo.GD(1e9), max_epochs=20)


@quiet
def test_one_tiny_value_does_not_earn_a_rare_column_a_huge_step():
    case = random_case(shape=(20_000, 2000), density=0.002, l2=1e-7)
    assert case.solve("sgd", max_epochs=5).objective < 1.05 * case.solve().objective
