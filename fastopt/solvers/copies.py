"""Dual ascent on several threads, reproducibly and with no locks (CoCoA+).

Each thread visits its own rows, with its own copy of the primal point. It moves that copy as far as all the threads
together would, and after each round the copies are averaged, which gives the exact point again.
"""

from fastopt.jit import Floats, formula, kernel, unsigned

# The least work that a thread does in a round, in multiply-adds.
ROUND_WORK = 1 << 20


def count_copies(lanes: int, n_rounds: float, most: int) -> int:
    """1, 2 or 4, for work that would take one thread so many rounds. A mean of that many equal numbers is exact."""
    return max(count for count in (1, 2, 4) if count <= max(1, min(lanes, most, n_rounds / 1.5)))


@formula
def caution(n_copies: int) -> float:
    """The factor on a step's curvature. A step ascends as long as it allows for over half of its copy's move."""
    return max(1.0, 0.55 * n_copies)


@kernel
def average(copies: Floats, start: int, stop: int) -> None:
    """Replace these columns by their means."""
    first, share = copies[0], 1 / len(copies)
    for block in range(start, stop, 1024):
        begin, end = unsigned(block), unsigned(min(block + 1024, stop))
        for k in range(1, len(copies)):
            for j in range(begin, end):
                first[j] += copies[k, j]
        for j in range(begin, end):
            first[j] *= share
        for k in range(1, len(copies)):
            for j in range(begin, end):
                copies[k, j] = first[j]
