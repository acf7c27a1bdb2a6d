"""Products of dense lines with several vectors at once.

Four lines meet a few vectors at a time, so that each load feeds several multiply-adds, and the loops run along the
lines, where they vectorise however few vectors there are. At an edge the last one is repeated, and counts once.
"""

from fastopt.data.rows import Rows, entry, span
from fastopt.jit import Floats, inline, kernel, promise_no_overlap, unsigned

Four = tuple[float, float, float, float]


@inline
def _starts(lines: Rows, i: int, last: int) -> tuple[int, int, int, int]:
    second, third, fourth = min(i + 1, last), min(i + 2, last), min(i + 3, last)
    return span(lines, i)[0], span(lines, second)[0], span(lines, third)[0], span(lines, fourth)[0]


@inline
def _values(lines: Rows, starts: tuple[int, int, int, int], j: int) -> Four:
    a, b, c, d = starts
    return entry(lines, a + j, a)[1], entry(lines, b + j, b)[1], entry(lines, c + j, c)[1], entry(lines, d + j, d)[1]


@inline
def _add_down(table: Floats, i: int, last: int, k: int, sums: Four) -> None:
    for r in range(min(4, last + 1 - i) if k < table.shape[1] else 0):
        table[i + r, k] += sums[r]


@inline
def _scale(table: Floats, i: int, last: int, k: int) -> float:
    return table[i, k] if i <= last else 0.0


@kernel
def gather_tiles(lines: Rows, start: int, stop: int, vectors: Floats, out: Floats) -> None:
    """out[i, k] += line i · vectors[k]."""
    width, last = len(vectors), stop - 1
    for i in range(start, stop, 4):
        starts = _starts(lines, i, last)
        for k in range(0, width, 2):
            one, other = vectors[k], vectors[min(k + 1, width - 1)]
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = 0.0
            for j in range(unsigned(0), unsigned(one.size)):
                x0, x1, x2, x3 = _values(lines, starts, j)
                a0, a1, a2, a3 = a0 + x0 * one[j], a1 + x1 * one[j], a2 + x2 * one[j], a3 + x3 * one[j]
                b0, b1, b2, b3 = b0 + x0 * other[j], b1 + x1 * other[j], b2 + x2 * other[j], b3 + x3 * other[j]
            _add_down(out, i, last, k, (a0, a1, a2, a3))
            _add_down(out, i, last, k + 1, (b0, b1, b2, b3))


@kernel
def scatter_tiles(lines: Rows, start: int, stop: int, scales: Floats, out: Floats) -> None:
    """out[k] += scales[i, k] · line i."""
    promise_no_overlap()
    last = stop - 1
    for i in range(start, stop, 4):
        starts = _starts(lines, i, last)
        for k in range(len(out)):
            s0, s1 = scales[i, k], _scale(scales, i + 1, last, k)
            s2, s3 = _scale(scales, i + 2, last, k), _scale(scales, i + 3, last, k)
            total = out[k]
            for j in range(unsigned(0), unsigned(total.size)):
                x0, x1, x2, x3 = _values(lines, starts, j)
                total[j] += s0 * x0 + s1 * x1 + s2 * x2 + s3 * x3


@kernel
def add_triangle(lines: Rows, length: int, out: Floats) -> None:
    """out[i, k] += line i · line k, over their first entries, wherever k ≤ i and at some other places."""
    last = len(out) - 1
    for i in range(0, len(out), 4):
        starts = _starts(lines, i, last)
        for k in range(0, min(i + 4, len(out)), 3):
            others = _starts(lines, k, last)
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = c0 = c1 = c2 = c3 = 0.0
            for j in range(unsigned(0), unsigned(length)):
                x0, x1, x2, x3 = _values(lines, starts, j)
                a, b, c, _ = _values(lines, others, j)
                a0, a1, a2, a3 = a0 + x0 * a, a1 + x1 * a, a2 + x2 * a, a3 + x3 * a
                b0, b1, b2, b3 = b0 + x0 * b, b1 + x1 * b, b2 + x2 * b, b3 + x3 * b
                c0, c1, c2, c3 = c0 + x0 * c, c1 + x1 * c, c2 + x2 * c, c3 + x3 * c
            _add_down(out, i, last, k, (a0, a1, a2, a3))
            _add_down(out, i, last, k + 1, (b0, b1, b2, b3))
            _add_down(out, i, last, k + 2, (c0, c1, c2, c3))
