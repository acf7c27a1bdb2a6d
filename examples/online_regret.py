"""Hedge's regret stays under its bound, against an adversary and against chance."""

import matplotlib.pyplot as plt
import numpy as np

from fastopt import theory
from fastopt.online import Hedge

N_EXPERTS, HORIZON = 50, 5000


def adversary(weights, rng):
    """Punishes the half of the experts that the learner trusts most."""
    return np.where(np.argsort(np.argsort(weights)) >= N_EXPERTS // 2, 1.0, -1.0)


def chance(weights, rng):
    """Coins, each a little worse than the one before."""
    return np.where(rng.random(N_EXPERTS) < np.linspace(0.3, 0.7, N_EXPERTS) ** 0.5, 1.0, -1.0)


def regrets(hedge, opponent):
    rng = np.random.default_rng(0)
    for _ in range(HORIZON):
        hedge.update(opponent(hedge.weights, rng))
        yield hedge.regret


def plot():
    figure, panels = plt.subplots(1, 2, figsize=(8, 3), sharey=True, layout="constrained")
    rounds = range(1, HORIZON + 1)
    for axes, opponent in zip(panels, (adversary, chance), strict=True):
        tuned = Hedge(N_EXPERTS, horizon=HORIZON)
        radius = np.sqrt(np.log(N_EXPERTS))
        fixed_bound = [theory.online_mirror_descent_regret(radius, 1, t, step=tuned.eta) for t in rounds]
        axes.plot(rounds, list(regrets(tuned, opponent)), "C0", label="known horizon")
        axes.plot(rounds, fixed_bound, "C0--", label="its bound")
        axes.plot(rounds, list(regrets(Hedge(N_EXPERTS), opponent)), "C1", label="AdaHedge")
        axes.plot(rounds, [theory.adahedge_regret(N_EXPERTS, 1, t) for t in rounds], "C1--", label="its bound")
        axes.set(title=f"Against {opponent.__name__}", xlabel="round")
    panels[0].set_ylabel("regret")
    panels[1].legend(fontsize="small", ncols=2)
    return figure


if __name__ == "__main__":
    plot()
    plt.show()
