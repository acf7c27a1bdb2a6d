"""A smooth stand-in for a loss with a kink."""

from typing import NamedTuple

from fastopt.losses.protocol import Loss, conjugate, conjugate_near, dual_step, value


class Envelope(NamedTuple):
    """The Moreau envelope: the minimum over t of loss(y, t) + (z − t)²/(2·softness)."""

    loss: Loss
    softness: float

    def derivative(self, y: float, z: float) -> float:
        return dual_step(self.loss, y, z, 0.0, self.softness)

    def value(self, y: float, z: float) -> float:
        u = dual_step(self.loss, y, z, 0.0, self.softness)
        return value(self.loss, y, z - self.softness * u) + self.softness * u * u / 2

    def curvature(self, y: float, z: float) -> float:
        reach = self.softness / 1000
        above = dual_step(self.loss, y, z + reach, 0.0, self.softness)
        return (above - dual_step(self.loss, y, z - reach, 0.0, self.softness)) / (2 * reach)

    def conjugate(self, y: float, u: float) -> float:
        return conjugate(self.loss, y, u) + self.softness * u * u / 2

    def conjugate_near(self, y: float, u: float, z: float) -> float:
        return conjugate_near(self.loss, y, u, z - self.softness * u) + self.softness * u * u / 2
