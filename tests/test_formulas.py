"""The compiled formulas against their definitions, at seeded random points."""

import math

import numba
import numpy as np
import pytest
from reference import KINKED, LOSSES, WITH_PARAMETERS
from scipy.special import softmax, xlogy

import fastopt as fo
from fastopt import elementary
from fastopt.certificate import gap_of, penalty_of
from fastopt.losses import protocol, resolve_loss
from fastopt.losses.envelope import Envelope
from fastopt.penalties.protocol import group_minimiser, minimiser, simplest

SCALAR = [name for name in LOSSES if name != "multinomial"]


def compiled(function):
    return numba.njit(lambda *args: function(*args), error_model="numpy")


value, derivative, curvature, conjugate, dual_step = map(
    compiled, (protocol.value, protocol.derivative, protocol.curvature, protocol.conjugate, protocol.dual_step)
)


def points(name, count=100):
    """The loss, with random targets, scores and second scores."""
    rng = np.random.default_rng(0)
    loss = resolve_loss(WITH_PARAMETERS.get(name, name))
    y = {"SIGNS": rng.choice([-1.0, 1.0], count), "COUNTS": rng.poisson(1.5, count) * 1.0}
    y = y.get(protocol.targets(loss).name, rng.normal(0, 2, count))
    return loss, zip(y, rng.normal(0, 2, count), rng.normal(0, 2, count), strict=True)


def lowest_point(function, low, high):
    """Ternary search, which needs only convexity."""
    for _ in range(120):
        left, right = (2 * low + high) / 3, (low + 2 * high) / 3
        low, high = (low, right) if function(left) < function(right) else (left, high)
    return (low + high) / 2


@pytest.mark.parametrize(
    ("ours", "numpy"),
    [
        (elementary.exp, np.exp),
        (elementary.expm1, np.expm1),
        (elementary.log, np.log),
        (elementary.log1p, np.log1p),
    ],
)
def test_elementary_functions_are_right_to_the_last_bits(ours, numpy):
    rng = np.random.default_rng(0)
    edges = [0.0, 1.0, -1.0, 5e-324, 709.78, 710.0, -745.0, -800.0, np.inf, -np.inf, np.nan]
    x = np.r_[edges, rng.uniform(-750, 750, 3000), rng.normal(size=3000), 10 ** rng.uniform(-320, 308, 3000)]
    with np.errstate(all="ignore"):
        expected = numpy(x)
    np.testing.assert_allclose(list(map(compiled(ours), x)), expected, rtol=1e-15, atol=1e-323)


@pytest.mark.parametrize("name", SCALAR)
def test_value_derivative_and_curvature(name):
    loss, samples = points(name)
    for y, z, _ in samples:
        below, here, above = (LOSSES[name](y, z + step) for step in (-1e-4, 0, 1e-4))
        assert value(loss, y, z) == pytest.approx(here, rel=1e-11, abs=1e-14)
        assert derivative(loss, y, z) == pytest.approx((above - below) / 2e-4, rel=1e-6, abs=1e-8)
        assert curvature(loss, y, z) == pytest.approx((above - 2 * here + below) / 1e-8, rel=1e-4, abs=1e-5)
        assert curvature(loss, y, z) <= protocol.largest_curvature(loss)


@pytest.mark.parametrize("name", SCALAR)
def test_the_conjugate_is_the_supremum(name):
    loss, samples = points(name)
    for y, z, other in samples:
        u = (derivative(loss, y, z) + 2 * derivative(loss, y, other)) / 3
        best = lowest_point(lambda t, y=y, u=u: LOSSES[name](y, t) - u * t, -30, 30)
        assert conjugate(loss, y, u) == pytest.approx(u * best - LOSSES[name](y, best), rel=1e-9, abs=1e-10)


@pytest.mark.parametrize("name", [name for name in SCALAR if name != "squared"])
def test_the_conjugate_is_infinite_where_the_supremum_is(name):
    loss, samples = points(name)
    far = np.array([-1e7, 1e7])
    for y, u, _ in samples:
        with np.errstate(over="ignore"):
            unbounded = np.max(u * far - LOSSES[name](y, far)) > 1e3
        assert math.isinf(conjugate(loss, y, u)) == unbounded


@pytest.mark.parametrize("q", [1e-3, 1.0, 1e3])
@pytest.mark.parametrize("name", SCALAR)
def test_a_dual_step_is_the_prox_of_the_conjugate(name, q):
    loss, samples = points(name, 40)
    for y, z, other in samples:
        u = derivative(loss, y, other)
        # Moreau's identity gives the conjugate's prox from the loss's own.
        with np.errstate(over="ignore"):
            t = lowest_point(lambda t, y=y, c=z + q * u: LOSSES[name](y, t) + (t - c) ** 2 / (2 * q), -1e6, 1e6)
        new = dual_step(loss, y, z, u, q)
        assert new == pytest.approx(u + (z - t) / q, rel=1e-3, abs=2e-4)
        assert math.isfinite(conjugate(loss, y, new))


@pytest.mark.parametrize("name", KINKED)
def test_the_envelope_is_the_smoothed_loss(name):
    loss, samples = points(name, 40)
    for y, z, _ in samples:
        t = lowest_point(lambda t, y=y, z=z: LOSSES[name](y, t) + (t - z) ** 2, -30, 30)
        assert value(Envelope(loss, 0.5), y, z) == pytest.approx(LOSSES[name](y, t) + (t - z) ** 2, abs=1e-10)
        assert derivative(Envelope(loss, 0.5), y, z) == pytest.approx(2 * (z - t), abs=1e-6)


@pytest.mark.parametrize("scale", [1, 30, 1000])
def test_multinomial_formulas(scale):
    rng = np.random.default_rng(scale)
    y, z = np.arange(60.0) % 4, rng.normal(0, scale, (60, 4))
    backend = fo.Problem(np.ones((60, 1)), y, "multinomial").backend(fo.threads.Threads.of(1))
    shares = softmax(z, axis=1)
    u = shares - np.eye(4)[y.astype(int)]
    assert backend.value(z.ravel()) == pytest.approx(LOSSES["multinomial"](y, z).mean(), rel=1e-13)
    np.testing.assert_allclose(backend.derivatives(z.ravel()), u.ravel(), atol=1e-14)
    at_zero = np.log(4) + xlogy(shares, shares).sum(axis=1).mean()
    assert backend.gap_sums(np.zeros(z.size), u.ravel())[1] == pytest.approx(at_zero, abs=1e-13)


@pytest.mark.parametrize("seed", range(20))
def test_separable_prox_and_conjugate(seed):
    rng = np.random.default_rng(seed)
    l1, l2 = rng.random() * (seed % 2), rng.random() + 0.1
    factors = rng.uniform(0.3, 2, 6) if seed % 3 else np.ones(6)
    lower, upper = np.sort(rng.normal(size=(2, 6)), axis=0) if seed % 3 == 1 else np.repeat([[-np.inf], [np.inf]], 6, 1)
    options = {"factors": factors, "lower": lower, "upper": upper} if seed % 3 else {}
    penalty = fo.ElasticNet(l1=l1, l2=l2, **options).bind(6, 1, None)
    w, pulls, stiffness = np.clip(rng.normal(size=6), lower, upper), rng.normal(size=6), rng.random()
    total = gap = 0.0
    for j in range(6):

        def tilted(t, stiffness=0.0, j=j):
            return factors[j] * (l1 * abs(t) + l2 * t * t / 2) + stiffness * t * t / 2 - pulls[j] * t

        ends = max(lower[j], -1e3), min(upper[j], 1e3)
        prox = lowest_point(lambda t: tilted(t, stiffness), *ends)
        assert compiled_minimiser(simplest(penalty), j, pulls[j], stiffness) == pytest.approx(prox, abs=1e-6)
        total += tilted(w[j]) + pulls[j] * w[j]
        gap += tilted(w[j]) - tilted(lowest_point(tilted, *ends))
    assert penalty_of(penalty, w) == pytest.approx(total, rel=1e-12)
    assert gap_of(penalty, w, -pulls) == pytest.approx(gap, rel=1e-9)


compiled_minimiser, compiled_group_minimiser = compiled(minimiser), compiled(group_minimiser)


@pytest.mark.parametrize("seed", range(20))
def test_group_prox_and_conjugate(seed):
    rng = np.random.default_rng(seed)
    l1, l2, pulls, stiffness = 3 * rng.random(), rng.random(), rng.normal(size=4), 10 ** rng.uniform(-3, 3, 4)
    penalty, w = fo.GroupLasso(l1, [0] * 4, l2=l2).bind(4, 1, None), np.empty(4)
    compiled_group_minimiser(penalty, 0, pulls, stiffness, w)
    if np.linalg.norm(pulls) <= l1:
        assert not w.any()
    else:
        np.testing.assert_allclose((stiffness + l2 + l1 / np.linalg.norm(w)) * w, pulls, rtol=1e-10)

    def tilted(w):
        return l1 * np.linalg.norm(w) + l2 * w @ w / 2 - pulls @ w

    w, best = rng.normal(size=4), lowest_point(lambda t: tilted(t * pulls), 0, 1e4) * pulls
    assert gap_of(penalty, w, -pulls) == pytest.approx(tilted(w) - tilted(best), rel=1e-9)
