"""The experiments' scale and place: millimetre glass beads, nearly 10,000 diameters from the origin."""

from typing import NamedTuple

import numpy as np

ORIGIN = np.array([7.3, -5.1, 4.2])  # m


class Units(NamedTuple):
    """Experiments with many grains are stated in diameters, grains' masses and sqrt(diameter / g)."""

    length: float
    mass: float
    time: float
    origin: np.ndarray

    @property
    def speed(self) -> float:
        return self.length / self.time

    @property
    def gravity(self) -> np.ndarray:
        return np.array([0, 0, -self.speed / self.time])

    @property
    def stiffness(self) -> float:
        return self.mass / self.time**2

    def place(self, points) -> np.ndarray:
        """Where points that are given in diameters lie."""
        points = np.asarray(points, float)
        return self.origin[: points.shape[-1]] + self.length * points

    def in_diameters(self, points: np.ndarray) -> np.ndarray:
        return (points - self.origin[: points.shape[-1]]) / self.length


SI = Units(length=1e-3, mass=2500 * np.pi / 6 * 1e-3**3, time=(1e-3 / 9.81) ** 0.5, origin=ORIGIN)
REDUCED = Units(length=1.0, mass=1.0, time=1.0, origin=np.zeros(3))
