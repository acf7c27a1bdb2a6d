"""Each mirror map's step, divergence and radius."""

import cvxpy as cp
import numba
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import fastopt as fo
from fastopt import theory
from fastopt.mirror_maps import CustomMap, Entropy, Euclidean
from fastopt.mirror_maps.protocol import mirror_step
from fastopt.online import OnlineMirrorDescent

N = 6
SCALES = np.linspace(2, 5, N)


def weighted_box(compile=lambda function: function):
    """Σ sᵢxᵢ²/2 on [−1, 1]ⁿ."""
    return CustomMap(
        lambda x: SCALES @ x**2 / 2,
        compile(lambda x: SCALES * x),
        compile(lambda theta: np.minimum(np.maximum(theta / SCALES, -1.0), 1.0)),
        strong_convexity=2,
        span=SCALES.sum() / 2,
        support=lambda theta: np.abs(theta).sum(),
    )


# A map, the order of its norm, its potential and its constraints.
MAPS = {
    "entropy": (Entropy(), 1, lambda x: -cp.sum(cp.entr(x)), lambda x: [cp.sum(x) == 1]),
    "ball": (Euclidean(fo.L2Ball(2)), 2, lambda x: cp.sum_squares(x) / 2, lambda x: [cp.norm(x) <= 2]),
    "l1 ball": (Euclidean(fo.L1Ball(2)), 2, lambda x: cp.sum_squares(x) / 2, lambda x: [cp.norm1(x) <= 2]),
    "simplex": (Euclidean(fo.Simplex()), 2, lambda x: cp.sum_squares(x) / 2, lambda x: [x >= 0, cp.sum(x) == 1]),
    "box": (Euclidean(fo.Box(0.5, 2)), 2, lambda x: cp.sum_squares(x) / 2, lambda x: [x >= 0.5, x <= 2]),
    "custom": (weighted_box(), 2, lambda x: SCALES @ cp.square(x) / 2, lambda x: [cp.abs(x) <= 1]),
}
each_map = pytest.mark.parametrize("name", MAPS)


def points(mirror_map, count, spread=3):
    rng = np.random.default_rng(0)
    return [mirror_map.step(mirror_map.start(N), rng.standard_normal(N), rng.uniform(0, spread)) for _ in range(count)]


@each_map
def test_strong_convexity_and_three_point_identity(name):
    mirror_map, order = MAPS[name][:2]
    D, tightness = mirror_map.divergence, []
    for x, y, z in np.reshape(points(mirror_map, 150), (50, 3, N)):
        floor = mirror_map.strong_convexity / 2 * np.linalg.norm(x - y, order) ** 2
        assert D(x, y) >= floor - 1e-12
        tightness.append(D(x, y) < 2 * floor)
        left = (mirror_map.to_dual(z) - mirror_map.to_dual(y)) @ (x - z)
        assert left == pytest.approx(D(x, y) - D(x, z) - D(z, y), abs=1e-11)
        assert mirror_map.dual_norm(z - x) == pytest.approx(np.linalg.norm(z - x, np.inf if order == 1 else 2))
    assert any(tightness)  # twice the constant would be too much


@each_map
def test_step_and_lowest_solve_their_problems(name):
    mirror_map, _, potential, constraints = MAPS[name]
    x, g, u = points(mirror_map, 1)[0], np.random.default_rng(1).standard_normal(N), cp.Variable(N)
    cp.Problem(cp.Minimize((1.5 * g - mirror_map.to_dual(x)) @ u + potential(u)), constraints(u)).solve(cp.CLARABEL)
    np.testing.assert_allclose(mirror_map.step(x, g, 1.5), u.value, atol=2e-4)
    lowest = cp.Problem(cp.Minimize(g @ u), [*constraints(u), *potential(u).domain]).solve(cp.CLARABEL)
    assert mirror_map.lowest(g) == pytest.approx(lowest, abs=1e-6)


@each_map
def test_radius_bounds_the_divergence(name):
    mirror_map = MAPS[name][0]
    far = points(mirror_map, 300, spread=300)
    for start in (points(mirror_map, 1)[0], mirror_map.start(N)):
        furthest = max(mirror_map.divergence(x, start) for x in far)
        assert furthest <= mirror_map.radius(start) ** 2 + 1e-12
    assert furthest >= 0.8 * mirror_map.radius(start) ** 2


@pytest.mark.parametrize("mirror_map", [Entropy(), Euclidean(fo.L1(0.1))], ids=repr)
def test_bregman_proximal_gradient_rate(mirror_map):
    """On ‖x − target‖²/2, which is 1-smooth in the L1 and L2 norms."""
    target, is_entropy = np.r_[0.9, 0.1, np.zeros(N - 2)], mirror_map == Entropy()
    best, l1 = (target, 0) if is_entropy else (np.maximum(target - 0.1, 0), 0.1)

    def error(eta):
        x = mirror_map.start(N)
        for _ in range(50):
            x = mirror_map.step(x, x - target, eta)
        return np.sum((x - target) ** 2 - (best - target) ** 2) / 2 + l1 * np.sum(np.abs(x) - best)

    R = np.sqrt(mirror_map.divergence(best, mirror_map.start(N)))
    assert error(1) <= theory.bregman_proximal_gradient_error(1, R, 50) < error(0.01)


def test_penalties_and_unbounded_sets():
    lasso = Euclidean(fo.L1(1))
    np.testing.assert_allclose(lasso.step([3, 0.2], [1, 0], 0.5), [2, 0])
    assert (lasso.lowest([0.5, -1]), lasso.lowest([0.5, -2]), lasso.radius([0, 0])) == (0, -np.inf, np.inf)
    assert Euclidean(fo.L2(2)).lowest([2, 4]) == pytest.approx(-5)
    positive = Euclidean(fo.Box(lower=1))
    assert (positive.lowest([2, 0]), positive.lowest([2, -1]), Euclidean().lowest([1])) == (2, -np.inf, -np.inf)
    for scale in (1e-300, 1e300):
        assert Euclidean().dual_norm([3 * scale, 4 * scale]) / scale == pytest.approx(5)


@pytest.mark.parametrize("costs", [(1, 0), (10_001, 10_000)])
def test_known_entropy_step(costs):
    np.testing.assert_allclose(Entropy().step([0.5, 0.5], costs, 1), [0.269, 0.731], atol=5e-4)


def test_entropy_step_is_accurate_over_the_whole_range():
    costs = np.random.default_rng(0).uniform(0, 690, 100_000)
    np.testing.assert_allclose(Entropy().step(np.ones(costs.size), costs, 1), softmax(-costs), rtol=1e-12)
    np.testing.assert_allclose(Entropy().step([0.3, 0.7, 0], [1e308, 1e308, -1e308], 1e10), [0.3, 0.7, 0], rtol=1e-15)


def test_hidden_logarithms_outlive_underflow():
    geometry, x, gradient = Entropy().bind(2), np.array([0.3, 0.7]), np.array([20_000.0, 0])
    hidden = Entropy().hidden_at(x)
    mirror_step(geometry, x, hidden, gradient, 1.0)
    assert x[0] == 0
    np.testing.assert_allclose(hidden, log_softmax(np.log([0.3, 0.7]) - gradient))
    mirror_step(geometry, x, hidden, -gradient, 1.0)
    np.testing.assert_allclose(x, [0.3, 0.7], rtol=1e-11)


@pytest.mark.parametrize("compile", [lambda function: function, numba.njit], ids=["python", "compiled"])
def test_own_map_in_a_learner(compile):
    gradients, x, played = np.random.default_rng(0).standard_normal((50, N)), np.zeros(N), []
    for g in gradients:
        played.append(x)
        x = np.clip(x - 0.7 * g / SCALES, -1, 1)
    mirror_map = weighted_box(compile)
    learner = OnlineMirrorDescent(N, mirror_map, 0.7)
    np.testing.assert_allclose(learner.run(gradients, keep_weights=True).weights, played, atol=1e-13)
    assert learner.regret == pytest.approx(np.sum(gradients * played) + np.abs(gradients.sum(0)).sum())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Entropy().step([1, -1], [0, 0], 1), ValueError, r"x\[1\] is -1"),
        (lambda: Entropy().step([0, 0], [0, 0], 1), ValueError, "all zero"),
        (lambda: Entropy().step([1, 1], [0], 1), ValueError, r"gradient must have shape \(2,\)"),
        (lambda: Euclidean().step([1], [np.inf], 1), ValueError, "gradient must be finite"),
        (lambda: Euclidean().step([1], [1], 0), ValueError, "eta"),
        (lambda: Euclidean("ball"), TypeError, "penalty"),
        (lambda: CustomMap(sum, None, abs), TypeError, "gradient must be a function"),
        (lambda: CustomMap(sum, abs, lambda t: t[:1]).step([1, 2], [1, 2], 1), ValueError, "inverse must return"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
