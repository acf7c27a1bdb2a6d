"""Error against passes for GD, SGD, SVRG and SAGA, each with its prescribed step and under its bound."""

import warnings

import matplotlib.pyplot as plt
import numpy as np

import fastopt as fo
from fastopt import theory

N_ROWS, N_COLUMNS, N_PASSES, N_SEEDS = 2000, 20, 60, 10


def plot():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((N_ROWS, N_COLUMNS)) * np.linspace(0.2, 1, N_COLUMNS)
    X /= np.linalg.norm(X, axis=1, keepdims=True)
    y = X @ rng.standard_normal(N_COLUMNS) + rng.standard_normal(N_ROWS)
    problem = fo.Problem(X, y, fit_intercept=False)
    L, L_max, m = theory.constants(problem)
    best = fo.solve(problem, tol=1e-14).coef

    def excess(w):
        return np.mean((X @ (w - best)) ** 2) / 2

    def measured(problem, solver, n_epochs):
        runs = [[] for _ in range(N_SEEDS)]
        with warnings.catch_warnings(action="ignore", category=fo.ConvergenceWarning):
            for seed, seen in enumerate(runs):
                fo.solve(problem, solver, tol=0, seed=seed, max_epochs=n_epochs, callback=seen.append)
        length = min(map(len, runs))
        errors = np.mean([[excess(result.coef) for result in seen[:length]] for seen in runs], axis=0)
        return runs[0][length - 1].history.passes[1:], errors

    passes, distance, curves = np.arange(1, N_PASSES + 1), np.linalg.norm(best), {}
    curves["GD"] = (
        measured(problem, fo.GD(theory.gd_step(L)), N_PASSES),
        theory.gd_linear_bound(L, m, excess(0), passes),
    )

    # SGD's bound needs bounded gradients, so it runs in a ball around the optimum.
    radius = 1.5 * distance
    B = radius * np.sqrt(L) + np.sqrt(np.mean(y**2))
    sgd = fo.SGD(theory.strongly_convex_step(m), "linear", "uniform")
    in_ball = problem.with_penalty(fo.L2Ball(radius))
    curves["SGD"] = measured(in_ball, sgd, N_PASSES), theory.strongly_convex_bound(B, m, passes * N_ROWS)

    step, inner_steps = theory.svrg_settings(L_max, m)
    n_epochs = int(N_PASSES / (1 + inner_steps / N_ROWS))
    svrg = measured(problem, fo.SVRG(step, "uniform", "mean", inner_steps), n_epochs)
    curves["SVRG"] = svrg, excess(0) * theory.svrg_rate(L_max, m, step, inner_steps) ** np.arange(1, n_epochs + 1)

    # SAGA's bound is on the squared distance, and starts from the error of its empty table too.
    start = distance**2 + N_ROWS / (3 * L_max) * np.mean((X @ best - y) ** 2)
    saga = measured(problem, fo.SAGA(theory.saga_step(L_max), "uniform"), N_PASSES)
    curves["SAGA"] = saga, L / 2 * start * theory.saga_rate(L_max, m, N_ROWS) ** (passes * N_ROWS)

    figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
    for name, ((x, errors), bound) in curves.items():
        (line,) = axes.semilogy(x, errors, label=name)
        axes.semilogy(x, bound[: x.size], "--", color=line.get_color())
    axes.set(xlabel="passes", ylabel="F − F*", ylim=(1e-14, 1e2), title="Least squares: measured, and bounds (dashed)")
    axes.legend()
    return figure


if __name__ == "__main__":
    plot()
    plt.show()
