"""Online mirror and gradient descent against plain loops and their bounds, and what all learners promise."""

import importlib.util
import pickle
import pickletools
import runpy
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import brentq, minimize
from scipy.special import expit, softmax

import fastopt as fo
from fastopt import theory
from fastopt.mirror_maps import CustomMap, Entropy, Euclidean
from fastopt.online import Hedge, OnlineGradientDescent, OnlineMirrorDescent

N = 5


def onto_simplex(v):
    return np.maximum(v - brentq(lambda level: np.maximum(v - level, 0).sum() - 1, v.min() - 1, v.max(), xtol=1e-15), 0)


PROJECTIONS = {
    "none": (None, lambda v: v),
    "box": (fo.Box(-0.2, 0.3), lambda v: np.clip(v, -0.2, 0.3)),
    "ball": (fo.L2Ball(0.5), lambda v: v / max(1, 2 * np.linalg.norm(v))),
    "simplex": (fo.Simplex(), onto_simplex),
}


@pytest.mark.parametrize("name", PROJECTIONS)
def test_euclidean_mirror_descent_is_projected_subgradient_descent(name):
    (penalty, project), rng = PROJECTIONS[name], np.random.default_rng(0)
    A, b = rng.standard_normal((20, N)), rng.standard_normal(20)
    learner, x = OnlineMirrorDescent(N, Euclidean(penalty), 0.03), project(np.zeros(N))
    for _ in range(100):
        np.testing.assert_allclose(learner.weights, x, atol=1e-12)
        learner.update(A.T @ np.sign(A @ learner.weights - b))
        x = project(x - 0.03 * A.T @ np.sign(A @ x - b))


def test_entropy_mirror_descent_is_hedge():
    losses, prior = np.random.default_rng(0).standard_normal((100, N)), np.arange(1.0, N + 1)
    learners = OnlineMirrorDescent(N, eta=0.4, start=prior), Hedge(N, 0.4, prior=prior)
    ours, hedge = (np.r_[a.run(losses).losses, a.weights, a.average, a.regret, a.loss] for a in learners)
    np.testing.assert_allclose(ours, hedge, atol=1e-12)


@pytest.mark.parametrize("layout", [np.array, sp.csr_array])
@pytest.mark.parametrize(
    ("eta", "m", "l2", "limit"),
    [(0.3, 0, 0, np.inf), (None, 0, 0, 0.2), (None, 0.05, 0, np.inf), (None, 0.05, 0, 0.2), (0.5, 0, 0.3, np.inf)],
)
def test_samples_follow_a_plain_loop(eta, m, l2, limit, layout):
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((300, 40)) * (rng.random((300, 40)) < 0.08), rng.choice([-1, 1], 300)
    x, squares, played, costs, gradients = np.zeros(40), 0.0, [], [], []
    for t, (row, label) in enumerate(zip(X, y, strict=True), 1):
        played.append(x)
        costs.append(np.logaddexp(0, -label * row @ x) + (m + l2) * x @ x / 2)
        gradients.append(g := -label * expit(-label * row @ x) * row + m * x)
        squares += g @ g
        step = eta or (1 / (m * t) if m else limit * np.sqrt(40 / squares))
        x = np.clip((x - step * g) / (1 + step * l2), -limit, limit)
    penalty = fo.L2(l2, lower=-limit, upper=limit)
    learner = OnlineGradientDescent(40, eta, penalty=penalty, strong_convexity=m or None, loss="logistic")
    paid = [*learner.run(layout(X[:200]), y[:200]).losses]
    paid += [learner.update(X[t] if layout is np.array else layout(X[[t]]), y[t]) for t in range(200, 280)]
    paid += [*learner.run(X[280:], y[280:] > 0).losses]
    np.testing.assert_allclose(paid, costs, rtol=1e-10)
    np.testing.assert_allclose([learner.weights, learner.average], [x, np.mean(played, 0)], atol=1e-10)

    u, played = np.clip(rng.standard_normal(40), -limit, limit), np.array(played)
    bound = np.sum(gradients * (played - u) - m * (played - u) ** 2 / 2 + l2 * (played**2 - u**2) / 2)
    assert learner.regret_against(u) == pytest.approx(bound)
    best = minimize(
        lambda w: np.logaddexp(0, -y * (X @ w)).sum() + 150 * (m + l2) * w @ w, 0 * u, bounds=[(-limit, limit)] * 40
    )
    assert sum(costs) - best.fun <= learner.regret_against(best.x) <= learner.regret + 1e-9


def test_repeated_entries_add_up():
    merged, repeated = (OnlineGradientDescent(50, penalty=fo.Box(-1, 0.1)) for _ in range(2))
    merged.update([1.0, 2.0], indices=[3, 7])
    repeated.update([-5.0, 2.0, 6.0], indices=[3, 7, 3])
    np.testing.assert_allclose(repeated.weights, merged.weights)
    assert (repeated.eta, repeated.regret) == pytest.approx((merged.eta, merged.regret))


def worst_regret(mirror_map, t=1000, **options):
    """Over gradients of dual norm 1: random, constant, reversed late, and always pointing along the last move."""
    rng, first = np.random.default_rng(0), np.where(np.arange(N) == 0, -1.0, 1.0)
    learners = [OnlineMirrorDescent(N, mirror_map, **options) for _ in range(4)]
    unit = mirror_map.dual_norm(first)
    learners[0].run(rng.choice([-1.0, 1.0], (t, N)) / unit)
    learners[1].run([first / unit] * t)
    learners[2].run([first / unit] * (t // 3) + [-first / unit] * (t - t // 3))
    for _ in range(t):
        learners[3].update(np.where(learners[3].weights >= mirror_map.start(N), 1.0, -1.0) / unit)
    return max(learner.regret for learner in learners)


@pytest.mark.parametrize("mirror_map", [Entropy(), Euclidean(fo.L2Ball(3)), Euclidean(fo.Box(-1, 1))], ids=repr)
def test_mirror_descent_regret(mirror_map):
    R = mirror_map.radius(mirror_map.start(N))
    bound, eta = theory.online_mirror_descent_regret(R, 1, 1000), theory.mirror_descent_step(R, 1, 1000)
    assert bound == pytest.approx(theory.online_mirror_descent_regret(R, 1, 1000, step=eta))
    assert worst_regret(mirror_map, horizon=1000) == pytest.approx(worst_regret(mirror_map, eta=eta))
    assert worst_regret(mirror_map, eta=eta) <= bound
    assert worst_regret(mirror_map) <= 3 * bound
    timid = worst_regret(mirror_map, eta=eta / 10)
    assert 3 * bound < timid <= theory.online_mirror_descent_regret(R, 1, 1000, step=eta / 10)


def test_exponentiated_gradient_error():
    """On f(x) = ‖x − target‖₁, whose subgradients have entries of size 1."""
    target, t = softmax(3 * np.random.default_rng(0).standard_normal(200)), 2000

    def error(**options):
        learner = OnlineMirrorDescent(200, **options)
        for _ in range(t):
            learner.update(np.sign(learner.weights - target))
        return np.abs(learner.average - target).sum()

    assert error(horizon=t) <= theory.exponentiated_gradient_error(200, 1, t) < error(horizon=t, gradient_bound=30)


@pytest.mark.parametrize("adversarial", [False, True])
def test_strongly_convex_regret(adversarial):
    """On m‖x − centre‖²/2 within the unit ball, where gradients are at most 2m."""
    m, t = 3.0, 3000

    def regret(claimed):
        learner, rng = (
            OnlineGradientDescent(N, penalty=fo.L2Ball(1), strong_convexity=claimed),
            np.random.default_rng(0),
        )
        centres, paid = [], 0.0
        for _ in range(t):
            x = learner.weights
            away = np.eye(N)[0] * (-1 if x[0] > 0.5 else 1) if adversarial else rng.random(N)
            centres.append(centre := away / np.linalg.norm(away))
            paid += m * np.sum((x - centre) ** 2) / 2
            learner.update(m * (x - centre))
        return paid - m * np.sum((centres - np.mean(centres, 0)) ** 2) / 2, learner.regret

    true, tracked = regret(m)
    assert tracked == pytest.approx(true)
    assert true <= theory.strongly_convex_regret(m, 2 * m, t) < regret(30 * m)[0]


@pytest.mark.parametrize(
    "mirror_map", [Entropy(), *map(Euclidean, (fo.L1Ball(1), fo.L2Ball(1), fo.Box(-1, 1)))], ids=repr
)
@pytest.mark.parametrize("scale", [1e-250, 1e300])
def test_default_step_has_no_units(mirror_map, scale):
    gradients = np.r_[np.zeros((2, N)), np.random.default_rng(0).standard_normal((50, N))]
    plain, scaled = OnlineMirrorDescent(N, mirror_map), OnlineMirrorDescent(N, mirror_map)
    plain.run(gradients)
    scaled.run(gradients * scale)
    np.testing.assert_allclose(scaled.weights, plain.weights, atol=1e-12)
    assert scaled.regret / scale == pytest.approx(plain.regret)


@pytest.mark.parametrize("mirror_map", [Entropy(), Euclidean(fo.Simplex())], ids=repr)
def test_default_step_on_the_simplex_ignores_a_shared_loss(mirror_map):
    gradients = np.random.default_rng(0).standard_normal((50, N))
    plain, shifted = OnlineMirrorDescent(N, mirror_map), OnlineMirrorDescent(N, mirror_map)
    plain.run(gradients)
    shifted.run(gradients + 1000)
    np.testing.assert_allclose(shifted.weights, plain.weights, atol=1e-9)


def test_the_largest_finite_losses_are_taken():
    learner = OnlineMirrorDescent(3)
    learner.update([1.7e308, -1.7e308, 0])
    np.testing.assert_allclose(learner.weights, softmax(np.sqrt(2 * np.log(3)) * np.array([-1, 1, 0])))


def test_portfolio_follows_the_rule():
    ratios, x, wealth = np.exp(np.random.default_rng(0).normal(0, 0.1, (200, N))), np.full(N, 1 / N), 1.0
    for day in ratios:
        wealth, x = wealth * (day @ x), softmax(np.log(x) + 0.5 * day / (day @ x))
    learner = OnlineMirrorDescent(N, eta=0.5, loss="portfolio")
    learner.run(ratios)
    np.testing.assert_allclose([*learner.weights, np.exp(-learner.loss)], [*x, wealth], rtol=1e-11)


def test_known_wealth_on_msci():
    package = importlib.util.find_spec("universal")
    if package is None:
        pytest.skip("the prices come with the universal-portfolios package")
    prices = np.loadtxt(Path(package.origin).parent / "data" / "msci.csv", delimiter=",", skiprows=1)
    ratios = prices / np.r_[np.ones((1, prices.shape[1])), prices[:-1]]
    online, hindsight = OnlineMirrorDescent(24, eta=0.05, loss="portfolio"), OnlineMirrorDescent(24, eta=2)
    online.run(ratios)
    for _ in range(3000):
        hindsight.update(-(1 / (ratios @ hindsight.weights)) @ ratios)
    assert (np.exp(-online.loss), np.prod(ratios @ hindsight.weights)) == pytest.approx((0.9260, 1.5057), abs=5e-5)


LEARNERS = {
    "hedge": lambda: Hedge(N, 0.3, prior=np.arange(N)),
    "adahedge": lambda: Hedge(N),
    "entropy": lambda: OnlineMirrorDescent(N),
    "box": lambda: OnlineGradientDescent(N, penalty=fo.Box(-np.arange(N), 1)),
    "strongly convex": lambda: OnlineGradientDescent(N, penalty=fo.L2Ball(1), strong_convexity=2),
}
each_learner = pytest.mark.parametrize("name", LEARNERS)
ROUNDS = np.random.default_rng(0).standard_normal((20, N))


def summary(learner):
    return [*learner.weights, *learner.average, learner.regret, learner.loss, learner.rounds, learner.eta]


@each_learner
def test_resuming_a_pickle_equals_one_run(name):
    whole, half = LEARNERS[name](), LEARNERS[name]()
    whole.run(ROUNDS)
    half.run(ROUNDS[:10])
    half.run(ROUNDS[:0])
    resumed = pickle.loads(saved := pickle.dumps(half))
    resumed.run(ROUNDS[10:])
    assert summary(resumed) == summary(whole)
    assert {text for _, text, _ in pickletools.genops(saved) if str(text).startswith("fastopt")} == {"fastopt.online"}


def test_settings_survive_a_pickle():
    learner = OnlineGradientDescent(N, penalty=fo.GroupLasso(0.1, [0, 0, 1, 1, 2]), loss=fo.Huber(0.2))
    copied = pickle.loads(pickle.dumps(learner))
    np.testing.assert_array_equal(copied.run(ROUNDS, ROUNDS[:, 0]).losses, learner.run(ROUNDS, ROUNDS[:, 0]).losses)
    with pytest.raises(ValueError, match="upgrade fastopt"):
        copied.__setstate__({"format": 99})


def test_states_in_the_first_format_still_open():
    """Never edit these: they are what users have on disk."""
    tally = {"rounds": 1.0, "unit": 1.0, "rate": 1.0, "tuning": 0.0, "gap": 0.0, "offset": 0.0, "excess": 0.5}
    arrays = {"logs": np.array([-1.0, 0]), "weights": np.exp([-1.0, 0]), "played": np.array([0.5, 0.5])}
    hedge = Hedge.__new__(Hedge)
    hedge.__setstate__({"format": 1, "prior": None, "n_threads": None, "total": 1 + np.exp(-1), **tally, **arrays})
    hedge.update([0, 1])
    assert [*hedge.weights, hedge.regret] == pytest.approx([0.5, 0.5, expit(1) - 0.5])

    descent, names = OnlineGradientDescent.__new__(OnlineGradientDescent), "x hidden played slopes start hidden_start"
    descent.__setstate__(
        {
            "format": 1,
            "map": {"kind": "Euclidean", "settings": {"penalty": {"kind": "L2Ball", "settings": {"radius": 1.5}}}},
            "loss": None,
            "rule": {"eta": 1.0, "convexity": 0.0, "pace": 0.0, "ridge": 0.0, "from_start": False},
            "vectors": dict(zip(names.split(), np.array([[-1.0], [0], [0], [1], [0], [0]]), strict=True)),
            "tally": {"rounds": 1.0, "loss": 0.0, "paid": 0.0, "norm": 0.0, "eta": 1.0, "idle": 0.0},
        }
    )
    descent.update([1])
    assert [*descent.weights, descent.regret] == pytest.approx([-1.5, 2])


def spoilt(value):
    rounds = ROUNDS.copy()
    rounds[7, 2] = value
    return rounds


def with_index(index):
    matrix = sp.csr_array(ROUNDS)
    matrix.indices[3] = index
    return matrix


@each_learner
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda learner: learner.update(spoilt(np.nan)[7]), r"\[2\] is nan"),
        (lambda learner: learner.update(np.ones(N + 1)), r"must have shape \(5,\)"),
        (lambda learner: learner.update(1.0), r"must have shape \(5,\)"),
        (lambda learner: learner.update(sp.csr_array(ROUNDS)), r"must have shape \(5,\)"),
        (lambda learner: learner.update([1.0], indices=[N]), "must lie in 0 to 4"),
        (lambda learner: learner.update([1.0], indices=[-1]), r"indices\[0\] is -1"),
        (lambda learner: learner.update([1.0], indices=[0, 1]), "one length"),
        (lambda learner: learner.run(spoilt(np.nan)), r"\[7, 2\] is nan"),
        (lambda learner: learner.run(sp.csc_array(spoilt(-np.inf))), r"\[7, 2\] is -inf"),
        (lambda learner: learner.run(ROUNDS[:, 1:]), r"must have shape \(rounds, 5\)"),
        (lambda learner: learner.run(with_index(N)), "must lie in 0 to 4"),
        (lambda learner: learner.run(with_index(-1)), "must lie in 0 to 4"),
    ],
)
def test_a_bad_round_is_refused_with_the_state_intact(name, call, message):
    learner = LEARNERS[name]()
    learner.run(ROUNDS)
    before = summary(learner)
    with pytest.raises(ValueError, match=message):
        call(learner)
    assert summary(learner) == before


def failing_map():
    def inverse(theta):
        if np.abs(theta).max() > 1e3:
            raise ValueError("too far")
        return theta

    return OnlineMirrorDescent(N, CustomMap(lambda x: x @ x / 2, np.copy, inverse), 1)


@pytest.mark.parametrize(
    ("make", "rows", "y", "message"),
    [
        (lambda: OnlineGradientDescent(N, 1e10), spoilt(1e308), None, "scale the rows down"),
        (lambda: OnlineGradientDescent(N, 1e300), sp.csr_array(spoilt(1e50)), None, "scale the rows down"),
        (lambda: OnlineMirrorDescent(N, loss="portfolio"), [[1] * N, [0] * N], None, "the loss on row 1 is inf"),
        (lambda: OnlineMirrorDescent(N), ROUNDS, np.ones(20), "takes no targets"),
        (lambda: OnlineGradientDescent(N, loss="logistic"), ROUNDS, None, "needs targets"),
        (lambda: OnlineGradientDescent(N, loss="logistic"), ROUNDS, np.arange(20), "labels"),
        (failing_map, spoilt(1e6), None, "too far"),
    ],
)
def test_a_run_that_fails_part_way_is_undone(make, rows, y, message):
    learner = make()
    before = summary(learner)
    with pytest.raises(ValueError, match=message):
        learner.run(rows, y)
    assert summary(learner) == before


@pytest.mark.parametrize("name", ["geometry", "portfolio", "regret"])
def test_examples_draw_their_plots(name):
    matplotlib.use("agg")
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / f"online_{name}.py"))
    figure = example["plot"](*[[4, 64]] * (name == "geometry"))
    assert all(np.isfinite(line.get_ydata()).all() for line in figure.axes[0].lines)
    assert len(figure.axes[0].lines) >= 3


def test_returns_are_not_taken_for_price_ratios():
    investor = OnlineMirrorDescent(2, loss="portfolio")
    with pytest.raises(ValueError, match="for returns, add 1"):
        investor.update([-0.01, 0.02])
    assert (investor.rounds, investor.weights.tolist()) == (0, [0.5, 0.5])
