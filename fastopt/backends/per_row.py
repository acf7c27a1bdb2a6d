"""Loops over the rows' scores that never read the matrix, for the CPU and the GPU alike."""

from typing import NamedTuple

from fastopt.jit import Floats, inline, kernel, signed, unsigned
from fastopt.losses.protocol import Loss, derivative, row_conjugate, row_curvature, row_derivative, row_value, width


class Samples(NamedTuple):
    """Each row's target and weight. The weights sum to one, and a row of weight 0 is never looked at."""

    y: Floats
    weights: Floats


@kernel
def values(loss: Loss, samples: Samples, start: int, stop: int, z: Floats) -> float:
    total = 0.0
    for i in range(unsigned(start), unsigned(stop)):
        term = row_value(loss, samples.y[i], z, signed(i) * width(loss))
        total += samples.weights[i] * term if samples.weights[i] > 0 else 0.0
    return total


@kernel
def derivatives(loss: Loss, samples: Samples, start: int, stop: int, z: Floats, out: Floats) -> None:
    for i in range(unsigned(start), unsigned(stop)):
        row_derivative(loss, samples.y[i], z, signed(i) * width(loss), out)


@kernel
def curvatures(loss: Loss, samples: Samples, start: int, stop: int, z: Floats, out: Floats) -> None:
    for i in range(unsigned(start), unsigned(stop)):
        row_curvature(loss, samples.y[i], z, signed(i) * width(loss), out)


@kernel
def gaps(loss: Loss, samples: Samples, start: int, stop: int, z: Floats, u: Floats) -> tuple[float, float, float]:
    losses = gaps = sizes = 0.0
    for i in range(unsigned(start), unsigned(stop)):
        at, weight = signed(i) * width(loss), samples.weights[i]
        primal, dual = row_value(loss, samples.y[i], z, at), row_conjugate(loss, samples.y[i], u, z, at)
        pairing = 0.0
        for k in range(at, at + width(loss)):
            pairing += u[unsigned(k)] * z[unsigned(k)]
        losses += weight * primal if weight > 0 else 0.0
        gaps += weight * (primal + dual - pairing) if weight > 0 else 0.0
        sizes += weight * (primal + abs(dual) + abs(pairing)) if weight > 0 else 0.0
    return losses, gaps, sizes


@kernel
def blurs(loss: Loss, samples: Samples, start: int, stop: int, z: Floats, nudge: float) -> float:
    total = 0.0
    for i in range(unsigned(start), unsigned(stop)):
        rise = derivative(loss, samples.y[i], z[i] + nudge) - derivative(loss, samples.y[i], z[i] - nudge)
        total += samples.weights[i] * rise if samples.weights[i] > 0 else 0.0
    return total * nudge / 4


@inline
def couple(shares: Floats, at: int, weight: float, moves: Floats, out: Floats) -> None:
    """out ← weight·(diag(p) − p pᵀ)·moves, for the p that starts at this position of `shares`."""
    mean = 0.0
    for k in range(moves.size):
        mean += shares[unsigned(at + k)] * moves[k]
    for k in range(moves.size):
        out[k] = weight * shares[unsigned(at + k)] * (moves[k] - mean)
