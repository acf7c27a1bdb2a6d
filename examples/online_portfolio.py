"""An exponentiated-gradient portfolio, rebalanced daily at no cost, on a simulated market."""

import matplotlib.pyplot as plt
import numpy as np

from fastopt.online import OnlineMirrorDescent


def best_constant_portfolio(ratios):
    """In hindsight: mirror descent on the log-wealth of all the days at once."""
    learner = OnlineMirrorDescent(ratios.shape[1])
    for _ in range(2000):
        learner.update(-(1 / (ratios @ learner.weights)) @ ratios)
    return learner.weights


def plot(n_days=2500, n_assets=10):
    rng = np.random.default_rng(0)
    ratios = np.exp(rng.normal(np.linspace(-1e-3, 3e-4, n_assets), 0.04, (n_days, n_assets)))  # price / yesterday's
    investor = OnlineMirrorDescent(n_assets, loss="portfolio")
    trace = investor.run(ratios, keep_weights=True)

    figure, (wealth, holdings) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    wealth.semilogy(np.cumprod(ratios @ best_constant_portfolio(ratios)), label="best constant mix, in hindsight")
    wealth.semilogy(np.exp(-np.cumsum(trace.losses)), label="exponentiated gradient")
    wealth.semilogy(np.cumprod(ratios, axis=0).mean(axis=1), label="buy and hold")
    wealth.set(xlabel="day", ylabel="wealth")
    wealth.legend(fontsize="small")
    holdings.stackplot(range(n_days), trace.weights.T)
    holdings.set(xlabel="day", ylabel="share of each asset", xlim=(0, n_days), ylim=(0, 1))
    return figure


if __name__ == "__main__":
    plot()
    plt.show()
