"""Boxes along the axes of some frame. A NaN makes two boxes near."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.colliders.shapes import Shape
from pallas_sim.geometry.vectors import dot, matvec


def _larger(a: Array, b: Array | float) -> Array:
    """On x86 this is one instruction, where `jnp.maximum` takes several to pass on a NaN."""
    return jnp.where(a > b, a, b)


class Box(NamedTuple):
    low: Array
    high: Array

    @staticmethod
    def around(shape: Shape) -> "Box":
        half = matvec(jnp.abs(shape.mat), shape.size)
        return Box(low=shape.pos - half, high=shape.pos + half)

    def joined(self, other: "Box") -> "Box":
        return Box(
            low=jnp.where(self.low < other.low, self.low, other.low), high=_larger(self.high, other.high)
        )

    def widened(self, distance: Array) -> "Box":
        return Box(low=self.low - distance, high=self.high + distance)

    def _gaps(self, other: "Box") -> Array:
        return _larger(other.low - self.high, self.low - other.high)

    def meets(self, other: "Box") -> Array:
        x, y, z = self._gaps(other)
        return ~(_larger(_larger(x, y), z) > 0)

    def is_within(self, other: "Box", distance: Array) -> Array:
        gaps = _larger(self._gaps(other), 0)
        return ~(dot(gaps, gaps) > distance**2)

    def way_to(self, other: "Box") -> Array:
        """The normal of the face beyond which the other box is farthest."""
        x, y, z = self._gaps(other)
        is_widest = jnp.stack([(x >= y) & (x >= z), (y > x) & (y >= z), (z > x) & (z > y)])
        is_above = other.low + other.high >= self.low + self.high
        return jnp.where(is_widest, jnp.where(is_above, 1, -1), 0).astype(x.dtype)
