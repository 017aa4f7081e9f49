"""How deep a point lies in the soil."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, ds

from pallas_sim.coupling.ground.soil import RFT


class Plane(NamedTuple):
    """The soil's surface near some point."""

    depth: Array  # () of that point
    down: Array  # (3,) the gradient of the depth
    margin: Array | float  # how much higher the true surface may lie


class Terrain(NamedTuple):
    """The soil's surface, for points that count from some origin."""

    soil: Any  # an RFT
    top: Array  # () its greatest height
    anchor: Array  # (3,) a coarse point in the world, which may be far out
    shift: Array  # (3,) from there to the origin

    @property
    def is_level(self) -> bool:
        return self.soil.size is None

    def about(self, point: Array) -> Self:
        return self._replace(shift=self.shift + point)

    def _below(self, height: Array, point: Array) -> Array:
        # The large numbers cancel first.
        return (height - self.anchor[2]) - self.shift[2] - point[2]

    def most_depth(self, point: Array) -> Array:
        """A bound on the depth at this height, anywhere."""
        return self._below(self.top, point)

    def depth(self, point: Array) -> Array:
        """Negative above the surface. A height field is bilinear in each cell."""
        if self.is_level:
            return self.most_depth(point)
        soil = self.soil
        middle = 0 if soil.center is None else soil.center
        across = ((self.anchor[:2] - middle) + (self.shift[:2] + point[:2])) / soil.size
        rows, columns = soil.height.shape
        (column, x), (row, y) = _in_cell(across[0], columns), _in_cell(across[1], rows)
        near, far = (self._below(soil.height[row + k, ds(column, 2)], point) for k in range(2))
        left, right = near + y * (far - near)
        return left + x * (right - left)

    def plane(self, point: Array, radius: Array) -> Plane:
        """Fitted over this distance, so that it changes smoothly from one cell to the next."""
        depth = self.depth(point)
        x, y, z = jnp.eye(3, dtype=point.dtype)
        if self.is_level:
            return Plane(depth=depth, down=-z, margin=0.0)
        reach = 0.7 * radius
        east, west, north, south = (self.depth(point + reach * way) for way in (x, -x, y, -y))
        down = ((east - west) * x + (north - south) * y) / (2 * reach) - z
        hollow = jnp.maximum(jnp.maximum(east + west, north + south) / 2 - depth, 0)
        return Plane(depth=depth, down=down, margin=hollow)

    def depth_near(self, plane: Plane, center: Array, offset: Array) -> Array:
        """Of `center + offset`, where the plane is the one at `center`. Zero above the surface."""
        depth = plane.depth - offset[2] if self.is_level else self.depth(center + offset)
        return jnp.maximum(depth, 0)


def highest(soil: RFT) -> Array:
    return jnp.max(jnp.asarray(soil.height))


def _in_cell(across: Array, points: int) -> tuple[Array, Array]:
    """The cell and the fraction of it, for a coordinate that runs from -1 to 1."""
    place = jnp.clip((across + 1) * ((points - 1) / 2), 0, points - 1)
    cell = jnp.clip(jnp.floor(place).astype(jnp.int32), 0, points - 2)
    return cell, place - cell.astype(place.dtype)
