"""Hedge against plain formulas and its regret bounds, on every path: dense, sparse, in the tree and on threads."""

import _thread
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.special import log_softmax, logsumexp, softmax

from fastopt import theory
from fastopt.online import Hedge, hedge


def played_weights(losses, eta, prior=None):
    """Before each round, and after the last."""
    totals = np.cumsum(np.r_[np.zeros((1, losses.shape[1])), losses], axis=0)
    return softmax(-eta * totals + (0 if prior is None else np.log(prior)), axis=1)


def adahedge_weights(losses):
    """De Rooij, van Erven, Grünwald and Koolen's rule."""
    totals, gap, played = np.zeros(losses.shape[1]), 0.0, []
    for row in [*losses, losses[0]]:
        if gap:
            eta = np.log(row.size) / gap
            logs = log_softmax(-eta * totals)
            weights, mix = np.exp(logs), -logsumexp(logs - eta * row) / eta
        else:
            leaders = totals == totals.min()
            weights, mix = leaders / leaders.sum(), (totals + row).min() - totals.min()
        played.append(weights)
        totals, gap = totals + row, gap + max(weights @ row - mix, 0)
    return np.array(played)


def check(learner, losses, weights, tol=1e-10):
    paid = np.sum(losses * weights[:-1])
    np.testing.assert_allclose(learner.weights, weights[-1], rtol=tol, atol=1e-250)
    np.testing.assert_allclose(learner.average, weights[:-1].mean(0), rtol=tol, atol=1e-250)
    np.testing.assert_allclose(learner.expert_losses, losses.sum(0), atol=tol * np.abs(losses).max())
    assert learner.rounds == len(losses)
    assert (learner.loss, learner.regret) == pytest.approx((paid, paid - losses.sum(0).min()), rel=tol)


def sparse_losses(n_rounds, n_experts, scale=1.0):
    """Three nonzeros a round, unsorted and sometimes repeated, that keep coming back to a few experts."""
    rng = np.random.default_rng(0)
    indices = rng.choice(np.r_[0, n_experts - 1, rng.integers(n_experts, size=10)], 3 * n_rounds)
    values = scale * rng.standard_normal(indices.size)
    return sp.csr_array((values, indices, 3 * np.arange(n_rounds + 1)), (n_rounds, n_experts))


def test_known_values():
    for rounds in ([[1, 0]], [[10_001, 10_000]], [[1, 1]] * 10_000 + [[1, 0]]):
        learner = Hedge(2, eta=1)
        learner.run(rounds)
        np.testing.assert_allclose(learner.weights, [0.269, 0.731], atol=5e-4)


@pytest.mark.parametrize("scale", [1, 40])
@pytest.mark.parametrize("layout", [np.array, np.asfortranarray, sp.csr_array, sp.csc_array, np.float32])
def test_run_and_update_follow_the_formula(layout, scale):
    rng = np.random.default_rng(0)
    losses, prior = scale * rng.integers(-8, 16, (300, 37)) / 8, rng.random(37)
    weights = played_weights(losses, 0.3, prior)
    whole, single = Hedge(37, 0.3, prior=prior), Hedge(37, 0.3, prior=prior)
    trace = whole.run(layout(losses), keep_weights=True)
    np.testing.assert_allclose(trace.weights, weights[:-1], rtol=1e-10, atol=1e-250)
    for paid in (trace.losses, [single.update(row) for row in losses]):
        np.testing.assert_allclose(paid, np.sum(losses * weights[:-1], axis=1), atol=1e-10)
    check(whole, losses, weights)
    check(single, losses, weights)


@pytest.mark.parametrize("layout", [np.array, sp.csr_array])
@pytest.mark.parametrize("scale", [1e-280, 1, 1e306])
def test_adahedge_follows_its_paper_at_any_scale(scale, layout):
    losses = np.random.default_rng(0).standard_normal((200, 9)) * (np.arange(200) > 1)[:, None]
    learner = Hedge(9)
    assert learner.eta == np.inf
    learner.run(layout(losses * scale))
    check(learner, losses * scale, adahedge_weights(losses), tol=1e-9)


@pytest.mark.parametrize("scale", [1, 300])
@pytest.mark.parametrize("n_experts", [700, 993, 1024, 40_000])
def test_tree_follows_the_formula(n_experts, scale, monkeypatch):
    """At the larger scale the leader collapses, and the total of the weights swings by hundreds of powers of ten."""
    losses, prior = sparse_losses(60, n_experts, scale), np.random.default_rng(1).random(n_experts)
    dense = losses.toarray()
    learner, weights = Hedge(n_experts, 0.5, prior=prior), played_weights(dense, 0.5, prior)
    learner.run(dense[:10])
    with monkeypatch.context() as patch:
        patch.setattr(hedge, "_play", None)  # no round may visit every expert
        learner.run(losses[10:30])
        check(learner, dense[:30], weights[:31])
        learner = pickle.loads(pickle.dumps(learner))
        for t in range(30, 40):
            assert learner.update(losses[[t]]) == pytest.approx(dense[t] @ weights[t])
        for t in range(40, 50):
            learner.update(losses.data[3 * t : 3 * t + 3], indices=losses.indices[3 * t : 3 * t + 3])
    learner.run(dense[50:])
    check(learner, dense, weights)


@pytest.mark.parametrize("eta", [None, 1.5, 50])
def test_threads_follow_the_formula(eta):
    losses = np.random.default_rng(0).random((50, 100_001))
    learner = Hedge(100_001, eta, n_threads=3)
    learner.run(losses)
    check(learner, losses, played_weights(losses, eta) if eta else adahedge_weights(losses))


@pytest.mark.parametrize("n_threads", [1, 2])
def test_ctrl_c_keeps_the_rounds_played_so_far(n_threads, monkeypatch):
    losses, play = np.random.default_rng(0).random((50, 100_001)), hedge._play

    def interrupted(experts, *rest):
        if getattr(experts, "first", 0) == 0:
            _thread.interrupt_main()
        play(experts, *rest)

    learner = Hedge(100_001, 0.5, n_threads=n_threads)
    with monkeypatch.context() as patch:
        patch.setattr("fastopt.threads.CALL_WORK", 200_000)
        patch.setattr(hedge, "_play", interrupted)
        with pytest.raises(KeyboardInterrupt):
            learner.run(losses)
    assert learner.rounds < 50
    learner.run(losses[learner.rounds :])
    check(learner, losses, played_weights(losses, 0.5))


@pytest.mark.parametrize("n_experts", [2, 5000])
def test_a_weight_of_1e_minus_5000_recovers(n_experts):
    learner, fall = Hedge(n_experts, 1), 5000 * np.log(10)
    learner.update([fall], indices=[0])
    assert learner.weights[0] == 0
    assert learner.log_weights[0] == pytest.approx(-fall - np.log(n_experts - 1))
    learner.update([-fall], indices=[0])
    np.testing.assert_allclose(learner.weights, 1 / n_experts, rtol=1e-11)


@pytest.mark.parametrize("eta", [None, 1e-3, 1, 1e300])
def test_extreme_losses(eta):
    shared, plain = Hedge(3, eta, prior=[1, 2, 3]), Hedge(3, eta, prior=[1, 2, 3])
    for common in (1e20, 1.7e308, 1.7e308, -1e300):
        shared.update([common] * 3)
        for learner in (shared, plain):
            learner.update([1, 0, 0.5])
    np.testing.assert_allclose(shared.weights, plain.weights, rtol=1e-12)
    assert shared.regret == pytest.approx(plain.regret)
    swing = np.array([[1.7e308, -1.7e308, 0]] * 5)
    plain.run(swing)
    assert plain.weights.argmax() == 1
    plain.run(-np.r_[swing, swing])
    assert plain.weights.argmax() == 0
    assert (plain.weights.sum(), plain.average.sum()) == pytest.approx((1, 1))


@pytest.mark.parametrize("n_experts", [3, 5000])
def test_zero_and_tiny_priors(n_experts):
    learner = Hedge(n_experts, 1, prior=np.r_[1, 1e-250, np.zeros(n_experts - 2)])
    learner.update([1000, -1e6], indices=[0, n_experts - 1])
    np.testing.assert_allclose(learner.weights[:3], [0, 1, 0], atol=1e-15)
    assert learner.log_weights[0] == pytest.approx(250 * np.log(10) - 1000)
    np.testing.assert_allclose(learner.average[:3], [1, 1e-250, 0], rtol=1e-10)
    assert learner.regret == pytest.approx(1000)


def worst_regret(make, n=8, t=1500):
    """Over random signs, a steady winner, a late switch, and an adversary who always hits the heavier half."""
    rng, first = np.random.default_rng(0), np.where(np.arange(n) == 0, -1.0, 1.0)
    learners = [make() for _ in range(4)]
    learners[0].run(rng.choice([-1.0, 1.0], (t, n)))
    learners[1].run([first] * t)
    learners[2].run([first] * (t // 3) + [-first] * (t - t // 3))
    for _ in range(t):
        learners[3].update(np.where(np.argsort(np.argsort(learners[3].weights)) >= n // 2, 1.0, -1.0))
    return max(learner.regret for learner in learners)


def test_regret_bounds():
    tuned, self_tuned = theory.hedge_regret(8, 1, 1500), theory.adahedge_regret(8, 1, 1500)
    assert tuned == pytest.approx(np.sqrt(2 * 1500 * np.log(8)))
    assert tuned / 2 < worst_regret(lambda: Hedge(8, horizon=1500)) <= tuned
    assert worst_regret(lambda: Hedge(8)) <= self_tuned
    for wrong_bound in (0.1, 10):
        assert worst_regret(lambda: Hedge(8, horizon=1500, loss_bound=wrong_bound)) > self_tuned > tuned  # noqa: B023


def test_online_to_batch():
    risks, excesses, regrets = np.linspace(0.3, 0.6, 10), [], []
    for seed in range(100):
        learner = Hedge(10, horizon=400)
        learner.run(np.random.default_rng(seed).random((400, 10)) < risks)
        excesses.append(learner.average @ risks - risks.min())
        regrets.append(learner.regret)
    bound = theory.online_to_batch_error(np.mean(regrets), 400)
    assert np.mean(excesses) <= bound + 3 * np.std(regrets) / 400 / 10 < risks.mean() - risks.min()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_experts": 0}, "n_experts"),
        ({"eta": 0}, "eta"),
        ({"eta": 1, "horizon": 5}, "not both"),
        ({"horizon": 0}, "horizon"),
        ({"prior": [1, -1]}, "prior must not be negative"),
        ({"prior": [1]}, "prior must have shape"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        Hedge(**{"n_experts": 2} | options)
