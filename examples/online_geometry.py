"""Entropy against Euclidean geometry on the simplex, as the dimension grows.

Gradients have entries of ±1, so their Euclidean norm grows as √n while their largest entry stays 1. Each map gets the
step that its bound prescribes.
"""

import matplotlib.pyplot as plt
import numpy as np

import fastopt as fo
from fastopt import theory
from fastopt.mirror_maps import Entropy, Euclidean
from fastopt.online import OnlineMirrorDescent

HORIZON = 2000
SIZES = 4 ** np.arange(1, 8)


def error_and_bound(mirror_map, size):
    """Minimise a linear function from noisy gradients, and return the error of the average point."""
    means = np.r_[-0.5, np.zeros(size - 1)]
    gradients = np.where(np.random.default_rng(0).random((HORIZON, size)) < (1 + means) / 2, 1.0, -1.0)
    B, R = mirror_map.dual_norm(gradients[0]), mirror_map.radius(mirror_map.start(size))
    learner = OnlineMirrorDescent(size, mirror_map, horizon=HORIZON, gradient_bound=B)
    learner.run(gradients)
    return means @ learner.average - means.min(), theory.mirror_descent_error(R, B, HORIZON)


def plot(sizes=SIZES):
    figure, axes = plt.subplots(figsize=(5, 3), layout="constrained")
    for name, mirror_map in (("Euclidean", Euclidean(fo.Simplex())), ("entropy", Entropy())):
        errors, limits = zip(*(error_and_bound(mirror_map, size) for size in sizes), strict=True)
        (line,) = axes.loglog(sizes, errors, "o-", label=name)
        axes.loglog(sizes, limits, "--", color=line.get_color(), label="its bound")
    axes.set(xlabel="dimension", ylabel=f"error after {HORIZON:,} steps")
    axes.legend(fontsize="small")
    return figure


if __name__ == "__main__":
    plot()
    plt.show()
