"""Matrix games: values against linear programming, the certificate, and mirror-prox's rate."""

import itertools

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import linprog
from scipy.special import softmax

import fastopt as fo
from fastopt import theory
from fastopt.games import solve_game


def blotto(soldiers, against, fields=3):
    ours, theirs = (
        np.array([split for split in itertools.product(range(n + 1), repeat=fields) if sum(split) == n])
        for n in (soldiers, against)
    )
    return np.sign(ours[:, None] - theirs[None]).sum(axis=2)


RNG = np.random.default_rng(0)
GAMES = {
    "gaussian": RNG.standard_normal((30, 20)),
    "sparse": RNG.standard_normal((25, 40)) * (RNG.random((25, 40)) < 0.3),
    "positive": RNG.random((8, 9)) + 5,
    "blotto": blotto(6, 5),
    "diagonal": np.diag(RNG.uniform(0.1, 1, 15)),
    "saddle": np.array([[3, 5], [1, 9]]),
    "one row": np.array([[2.0, -1.0, 4.0]]),
}


def exact_value(A):
    p, q = A.shape
    return -linprog(
        np.r_[np.zeros(p), -1],
        np.c_[-A.T, np.ones(q)],
        np.zeros(q),
        [[1] * p + [0]],
        [1],
        [(0, 1)] * p + [(None, None)],
    ).fun


def check_certificate(A, result):
    for strategy in (result.row_strategy, result.column_strategy):
        assert strategy.min() >= 0
        assert strategy.sum() == pytest.approx(1, abs=1e-14)
    won, paid = (result.row_strategy @ A).min(), (A @ result.column_strategy).max()
    assert result.lower <= won <= paid + 1e-15 * abs(paid)
    assert paid <= result.upper
    assert result.gap == pytest.approx(paid - won, rel=0, abs=1e-11 * abs(A).max())


@pytest.mark.parametrize("layout", [np.array, np.asfortranarray, sp.csr_array, sp.csc_matrix])
@pytest.mark.parametrize("name", GAMES)
def test_value_matches_linear_programming(name, layout):
    A = GAMES[name]
    result = solve_game(layout(A), max_gap=1e-6)
    check_certificate(A, result)
    assert result.converged
    assert result.gap <= 1e-6
    assert abs(result.value - exact_value(A)) <= result.gap / 2 + 1e-9


def test_weighted_rock_paper_scissors():
    result = solve_game([[0, -1, 2], [1, 0, -3], [-2, 3, 0]], tol=0)
    np.testing.assert_allclose([result.row_strategy, result.column_strategy], [[1 / 2, 1 / 3, 1 / 6]] * 2, atol=1e-12)


@pytest.mark.parametrize("layout", [np.array, np.asfortranarray, sp.csr_array])
def test_large_game_on_threads(layout):
    A = np.random.default_rng(1).uniform(-1, 1, (1000, 1100))
    result = solve_game(layout(A), max_gap=5e-3, n_threads=3)
    check_certificate(A, result)
    assert result.gap <= 5e-3


@pytest.mark.parametrize(("scale", "shift"), [(1e-200, 0), (1e90, 0), (1, 1e6)])
def test_tolerance_has_no_units(scale, shift):
    A = GAMES["gaussian"]
    result = solve_game(A * scale + shift)
    check_certificate(A * scale + shift, result)
    assert result.gap <= 1e-4 * np.ptp(A) * scale
    assert result.epochs <= 2 * solve_game(A).epochs


@pytest.mark.parametrize("A", [np.full((3, 2), 7.0), np.zeros((1, 1)), sp.csr_array((4, 5))])
def test_constant_game_ends_at_once(A):
    result = solve_game(A)
    assert (result.converged, result.epochs) == (True, 0)
    assert result.value == pytest.approx(A.max())


def stopped_early(A, **options):
    with pytest.warns(fo.ConvergenceWarning, match="ran out at a gap of"):
        result = solve_game(A, tol=0, **options)
    check_certificate(A, result)
    assert not result.converged
    return result


@pytest.mark.parametrize("name", ["gaussian", "sparse", "blotto", "diagonal"])
def test_mirror_prox_rate(name):
    A = GAMES[name]
    largest = np.abs(A).max()
    eta = theory.mirror_prox_step(largest)
    for t in (10, 100, 3000):
        bound = theory.mirror_prox_gap(largest, *A.shape, t)
        assert stopped_early(A, eta=eta, max_epochs=t).gap <= bound
    assert stopped_early(A, eta=eta / 1000, max_epochs=t).gap > bound


def test_fixed_step_is_the_textbook_method():
    A, eta, trials = GAMES["gaussian"], 0.15, []
    u, v = np.zeros(30), np.zeros(20)
    for _ in range(200):
        trials.append(trial := (softmax(u + eta * A @ softmax(v)), softmax(v - eta * softmax(u) @ A)))
        u, v = u + eta * A @ trial[1], v - eta * trial[0] @ A
    xs, ys = (np.r_[points, np.cumsum(points, 0) / np.arange(1, 201)[:, None]] for points in zip(*trials, strict=True))
    result = stopped_early(A, eta=eta, max_epochs=200)
    assert (result.lower, result.upper) == pytest.approx(((xs @ A).min(1).max(), (ys @ A.T).max(1).min()), abs=1e-11)


def test_time_limit():
    assert stopped_early(GAMES["gaussian"], max_seconds=0).status == "max_seconds"


@pytest.mark.parametrize(
    ("payoffs", "options", "message"),
    [
        ([[1, np.nan]], {}, r"payoffs\[0, 1\] is nan"),
        ([1, 2], {}, "two dimensions"),
        (np.empty((0, 2)), {}, "at least one row"),
        ([[1]], {"tol": -1}, "tol"),
        ([[1]], {"max_gap": np.nan}, "max_gap"),
        ([[1]], {"eta": 0}, "eta"),
    ],
)
def test_bad_input(payoffs, options, message):
    with pytest.raises(ValueError, match=message):
        solve_game(payoffs, **options)
