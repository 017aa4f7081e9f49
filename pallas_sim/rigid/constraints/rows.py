"""The kinds of constraint row, as the solver sees them.

Rows come in slots, of which the first `used` are in use. A new kind of constraint is a new subclass of
`Rows`, with its own way to store the Jacobian.
"""

import functools
import operator
from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import dot
from pallas_sim.kernels import Index, add, get, get_all, loop, put, when
from pallas_sim.pytree import Struct
from pallas_sim.rigid.constraints import cholesky
from pallas_sim.rigid.model.system import TILE

PerRow = dict[str, Array]  # for each kind of row, an array that leads with its slots


class Rows(Struct):
    used: Index  # () int32
    aref: Array  # (slots, rows per slot)
    laws: Any  # a Law, whose fields lead with (slots,)

    def law(self, slot: Index) -> Any:
        return get_all(self.laws, slot)

    def times(self, slot: Index, x: Array) -> Array:
        """J x."""
        raise NotImplementedError

    def add_force(self, slot: Index, force: Array, qfrc: Array) -> Array:
        """qfrc + J^T force."""
        raise NotImplementedError

    def add_curvature(self, slot: Index, weights: Array, hessian: Array) -> Array:
        """hessian + J^T H J, for the law's Hessian H with these weights."""
        raise NotImplementedError


class JointRows(Rows):
    """Rows that each act on a single DoF: friction loss, and the limits of hinges and slides."""

    dof: Array | None  # (slots,) int32; None if slot k acts on DoF k, which needs no gathers

    def _dof(self, slot: Index) -> Index:
        return slot if self.dof is None else get(self.dof, slot)

    def times(self, slot: Index, x: Array) -> Array:
        return get(x, self._dof(slot), size=1)

    def add_force(self, slot: Index, force: Array, qfrc: Array) -> Array:
        return add(qfrc, force, self._dof(slot))

    def add_curvature(self, slot: Index, weights: Array, hessian: Array) -> Array:
        return cholesky.add_entry(hessian, weights[0], self._dof(slot), self._dof(slot))


class SparseRows(Rows):
    """Rows with a few entries each: equalities, tendons' limits and friction, and ball joints' limits."""

    spans: Array  # (slots, 2) int32, of the entries
    dofs: Array  # (entries,) int32
    values: Array  # (entries,)

    def _over(self, slot: Index, visit: Any, carry: Array) -> Array:
        start, stop = get(self.spans, slot)
        return loop(
            0, stop - start, lambda k, c: visit(*get_all((self.dofs, self.values), start + k), c), carry
        )

    def times(self, slot: Index, x: Array) -> Array:
        return self._over(slot, lambda dof, value, s: s + value * get(x, dof, size=1), jnp.zeros(1, x.dtype))

    def add_force(self, slot: Index, force: Array, qfrc: Array) -> Array:
        return self._over(slot, lambda dof, value, qfrc: add(qfrc, value * force, dof), qfrc)

    def add_curvature(self, slot: Index, weights: Array, hessian: Array) -> Array:
        def add_row(row: Index, first: Array, hessian: Array) -> Array:
            def add_entry(column: Index, second: Array, hessian: Array) -> Array:
                entry = weights[0] * first * second
                return when(row <= column, lambda h: cholesky.add_entry(h, entry, row, column), hessian)

            return self._over(slot, add_entry, hessian)

        return self._over(slot, add_row, hessian)


class ContactRows(Rows):
    """Contacts, each with a Jacobian along its axes: the normal, two tangents, and up to three turns."""

    jacobian: Array  # (slots, padded nv, axes); the axes are scaled by the friction coefficients
    touches: Array  # (slots, tiles) int32: whether that tile of the Jacobian has any DoF in play
    tiles: Array | None = None  # () int32, how many are in use if not all

    def _count(self) -> Index:
        return self.touches.shape[1] if self.tiles is None else self.tiles

    def _tile(self, slot: Index, tile: Index) -> list[Array]:
        return [get(self.jacobian, slot, tile * TILE + k) for k in range(TILE)]

    def times(self, slot: Index, x: Array) -> Array:
        def accumulate(tile: Index, total: Array) -> Array:
            return total + _combine(self._tile(slot, tile), list(get(x, tile * TILE, size=TILE)))

        return self.laws.spread(
            loop(0, self._count(), accumulate, jnp.zeros(self.jacobian.shape[2], x.dtype))
        )

    def add_force(self, slot: Index, force: Array, qfrc: Array) -> Array:
        total = self.laws.collect(force)

        def accumulate(tile: Index, qfrc: Array) -> Array:
            return add(qfrc, jnp.stack([dot(row, total) for row in self._tile(slot, tile)]), tile * TILE)

        return loop(0, self._count(), accumulate, qfrc)

    def add_curvature(self, slot: Index, weights: Array, hessian: Array) -> Array:
        matrix = self.laws.hessian(weights)

        def in_play(stop: Index, update: Any, hessian: Array) -> Array:
            def visit(tile: Index, hessian: Array) -> Array:
                return when(get(self.touches, slot, tile) != 0, lambda h: update(tile, h), hessian)

            return loop(0, stop, visit, hessian)

        def add_column(column: Index, hessian: Array) -> Array:
            axes = list(jnp.stack(self._tile(slot, column), axis=1))
            weighted = [_combine(axes, row) for row in matrix]

            def add_tile(row: Index, hessian: Array) -> Array:
                for k, entries in enumerate(self._tile(slot, row)):
                    total = _combine([get(hessian, column, row * TILE + k), *weighted], [1, *entries])
                    hessian = put(hessian, total, column, row * TILE + k)
                return hessian

            return in_play(column + 1, add_tile, hessian)

        return in_play(self._count(), add_column, hessian)


def _combine(vectors: list[Array], factors: list[Any]) -> Array:
    return functools.reduce(operator.add, [f * v for v, f in zip(vectors, factors) if f is not None])
