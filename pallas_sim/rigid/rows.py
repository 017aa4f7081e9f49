"""The kinds of constraint row, as the solver sees them.

Rows come in slots, of which the first `used` are in use. A row with Jacobian J has the residual
r = J qacc - aref and exerts the force -stiffness r, held within its bounds. A new kind of constraint is a new
class with the methods of `Rows`.
"""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp

from pallas_sim.rigid import cholesky
from pallas_sim.rigid.loops import Array, Index, add, get, loop, put, when
from pallas_sim.rigid.spatial import matvec, vecmat
from pallas_sim.rigid.system import TILE


class Rows(Protocol):
    @property
    def used(self) -> Index: ...  # () int32, the number of slots in use

    @property
    def aref(self) -> Array: ...  # (slots, rows per slot)

    @property
    def stiffness(self) -> Array: ...  # (slots,)

    def limit(self, slot: Index, force: Array) -> tuple[Array, Array]:
        """The forces within their bounds, and which were within them already: only those have a slope."""

    def times(self, slot: Index, x: Array) -> Array:
        """J x."""

    def add_force(self, slot: Index, force: Array, qfrc: Array) -> Array:
        """qfrc + J^T force."""

    def add_curvature(self, slot: Index, weight: Array, hessian: Array) -> Array:
        """hessian + J^T diag(weight) J."""


class JointRows(NamedTuple):
    """Rows that each act on a single DoF: friction loss, and the limits of hinges and slides."""

    used: Index
    aref: Array  # (slots, 1)
    stiffness: Array
    bounds: Array  # (slots, 2)
    dof: Array | None  # (slots,) int32; None if slot k acts on DoF k, which needs no gathers

    def _dof(self, slot: Index) -> Index:
        return slot if self.dof is None else get(self.dof, slot)

    def limit(self, slot: Index, force: Array) -> tuple[Array, Array]:
        low, high = get(self.bounds, slot)
        held = jnp.where(force >= high, high, jnp.where(force <= low, low, force))
        return held, (force > low) & (force < high)

    def times(self, slot: Index, x: Array) -> Array:
        return get(x, self._dof(slot), size=1)

    def add_force(self, slot: Index, force: Array, qfrc: Array) -> Array:
        return add(qfrc, force, self._dof(slot))

    def add_curvature(self, slot: Index, weight: Array, hessian: Array) -> Array:
        return cholesky.add_entry(hessian, weight[0], self._dof(slot), self._dof(slot))


def pushing(force: Array) -> Array:
    return jnp.where(force <= 0, 0, force)


def pyramid_edges(vector: Array) -> Array:
    normal, first, second = vector
    return jnp.stack([normal + first, normal - first, normal + second, normal - second])


def pyramid_sum(edges: Array) -> Array:
    """The transpose of `pyramid_edges`."""
    a, b, c, d = edges
    return jnp.stack([a + b + c + d, a - b, c - d])


class PyramidRows(NamedTuple):
    """The four edges of each contact's friction pyramid, stored as a normal and two scaled tangents.

    Without friction the tangents are zero, and four equal edges share the stiffness of the single row.
    """

    used: Array
    aref: Array  # (slots, 4)
    stiffness: Array
    jacobian: Array  # (slots, padded nv, 3); the tangent columns include the friction coefficients
    touches: Array  # (slots, tiles) int32: whether that tile of the Jacobian has any DoF in play

    def _tile(self, slot: Index, tile: Index) -> Array:
        return get(self.jacobian, slot, tile * TILE, size=TILE)

    def limit(self, slot: Index, force: Array) -> tuple[Array, Array]:
        return pushing(force), force > 0

    def times(self, slot: Index, x: Array) -> Array:
        def accumulate(tile: Index, total: Array) -> Array:
            return total + vecmat(get(x, tile * TILE, size=TILE), self._tile(slot, tile))

        return pyramid_edges(loop(0, len(x) // TILE, accumulate, jnp.zeros(3, x.dtype)))

    def add_force(self, slot: Index, force: Array, qfrc: Array) -> Array:
        total = pyramid_sum(force)

        def accumulate(tile: Index, qfrc: Array) -> Array:
            return add(qfrc, matvec(self._tile(slot, tile), total), tile * TILE)

        return loop(0, len(qfrc) // TILE, accumulate, qfrc)

    def add_curvature(self, slot: Index, weight: Array, hessian: Array) -> Array:
        total, skew_1, skew_2 = pyramid_sum(weight)
        along_1, along_2 = weight[0] + weight[1], weight[2] + weight[3]

        def in_play(stop: Index, update: Any, hessian: Array) -> Array:
            def visit(tile: Index, hessian: Array) -> Array:
                return when(get(self.touches, slot, tile) != 0, lambda h: update(tile, h), hessian)

            return loop(0, stop, visit, hessian)

        def add_column(column: Index, hessian: Array) -> Array:
            n, t1, t2 = self._tile(slot, column).T
            weighted = (
                total * n + skew_1 * t1 + skew_2 * t2,
                skew_1 * n + along_1 * t1,
                skew_2 * n + along_2 * t2,
            )

            def add_tile(row: Index, hessian: Array) -> Array:
                for k in range(TILE):
                    a, b, c = get(self.jacobian, slot, row * TILE + k)
                    entries = get(hessian, column, row * TILE + k) + a * weighted[0] + b * weighted[1]
                    hessian = put(hessian, entries + c * weighted[2], column, row * TILE + k)
                return hessian

            return in_play(column + 1, add_tile, hessian)

        return in_play(len(hessian), add_column, hessian)
