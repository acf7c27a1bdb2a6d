"""A penalty's loops over all the coefficients, in the forms that Python calls."""

import functools

from fastopt.jit import Floats, elementwise, frozen
from fastopt.penalties.protocol import Regulariser, dual_scales, is_opaque, penalty_gap, penalty_value


@elementwise
def compiled_value(penalty: Regulariser, w: Floats) -> float:
    return penalty_value(penalty, w)


@elementwise
def _penalty_gap(penalty: Regulariser, w: Floats, gradient: Floats, scale: float) -> float:
    return penalty_gap(penalty, w, gradient, scale)


@functools.partial(elementwise, least=True)
def _dual_scales(penalty: Regulariser, gradient: Floats) -> tuple[float, float]:
    return dual_scales(penalty, gradient)


def penalty_of(penalty: Regulariser, w: Floats) -> float:
    return (penalty_value if is_opaque(penalty) else compiled_value)(penalty, frozen(w))


def gap_of(penalty: Regulariser, w: Floats, slopes: Floats, scale: float = 1.0) -> float:
    return (penalty_gap if is_opaque(penalty) else _penalty_gap)(penalty, frozen(w), frozen(slopes), scale)


def scales_of(penalty: Regulariser, slopes: Floats) -> tuple[float, float]:
    return (dual_scales if is_opaque(penalty) else _dual_scales)(penalty, frozen(slopes))
