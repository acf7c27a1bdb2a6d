"""Preconditioned conjugate gradients, a step at a time."""

import math
from collections.abc import Callable, Iterator

from fastopt.jit import Floats
from fastopt.vectors import combine, dot

Linear = Callable[[Floats], Floats]


def conjugate_steps(
    product: Linear, precondition: Linear, residual: Floats, share: float, solution: Floats
) -> Iterator[None]:
    """Add to the solution and take from the residual, in place, until this share of its squared size is left."""
    search = precondition(residual)
    target = share * (norm := dot(residual, search))
    while target < norm < math.inf:
        response = product(search)
        if not 0 < (curvature := dot(search, response)) < math.inf:
            return
        combine(solution, 1, norm / curvature, search)
        combine(residual, 1, -norm / curvature, response)
        yield
        preconditioned, previous = precondition(residual), norm
        if (norm := dot(residual, preconditioned)) > target:
            combine(search, norm / previous, 1, preconditioned)
