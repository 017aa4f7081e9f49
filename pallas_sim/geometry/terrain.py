"""The grid of a height field, in the field's own frame. Each cell is two triangles, called parts."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.kernels import Index


class Terrain(NamedTuple):
    data: Array  # of all height fields
    address: Array  # () int32, of this one's
    cells: Array  # (2,) int32, along x and y
    size: Array  # (4,) the half-widths, the greatest height and the depth of the base

    def ground(self, node: Array) -> Array:
        """(2,): where a node of the grid is."""
        return self.size[:2] * (2 * node.astype(self.size.dtype) / self.cells.astype(self.size.dtype) - 1)

    def vertex(self, node: Array) -> Array:
        column, row = jnp.clip(node, 0, self.cells)
        height = self.data[self.address + row * (self.cells[0] + 1) + column]
        return jnp.append(self.ground(node), self.size[2] * height)

    def _on_grid(self, point: Array) -> Array:
        return (point[:2] / self.size[:2] + 1) * self.cells.astype(point.dtype) / 2

    def cell_at(self, point: Array) -> Array:
        return jnp.clip(jnp.floor(self._on_grid(point)).astype(jnp.int32), 0, self.cells - 1)

    def part(self, cell: Array, half: Index) -> Array:
        return 2 * (cell[1] * self.cells[0] + cell[0]) + half

    def part_at(self, point: Array) -> Array:
        cell = self.cell_at(point)
        x, y = self._on_grid(point) - cell.astype(point.dtype)
        return self.part(cell, (x > y).astype(jnp.int32))

    def nodes(self, part: Index) -> Array:
        """(3, 2): a part's corners, anticlockwise from above. The diagonals rise with x and y."""
        half, number = part & 1, part >> 1
        cell = jnp.stack([lax.rem(number, self.cells[0]), lax.div(number, self.cells[0])])
        return jnp.stack(
            [cell, cell + jnp.stack([jnp.int32(1), 1 - half]), cell + jnp.stack([half, jnp.int32(1)])]
        )

    def triangle(self, part: Index) -> Array:
        return jnp.stack([self.vertex(node) for node in self.nodes(part)])
