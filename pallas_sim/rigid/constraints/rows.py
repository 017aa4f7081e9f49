"""The kinds of constraint row, as the solver sees them.

Rows come in slots, of which the first `used` are in use. A new kind of constraint is a new subclass of
`Rows`, with its own way to store the Jacobian.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, ds

from pallas_sim.geometry.vectors import dot
from pallas_sim.kernels import Index, loop, row, when
from pallas_sim.pytree import Struct
from pallas_sim.rigid.constraints import cholesky
from pallas_sim.rigid.constraints.cholesky import in_tile
from pallas_sim.rigid.constraints.costs import Bounded, Cone, Law, Pyramid
from pallas_sim.rigid.model.topology import TILE

PerRow = dict[str, Array]  # for each kind of row, an array that leads with its slots


class Rows(Struct):
    used: Index  # () int32
    aref: Array  # (slots, rows per slot)
    laws: Law  # whose fields lead with (slots,)

    def law(self, slot: Index) -> Law:
        return row(self.laws, slot)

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

    laws: Bounded
    dof: Array | None  # (slots,) int32; None if slot k acts on DoF k, which needs no gathers

    def dof_of(self, slot: Index) -> Index:
        return slot if self.dof is None else self.dof[slot]

    def times(self, slot: Index, x: Array) -> Array:
        return x[ds(self.dof_of(slot), 1)]

    def add_force(self, slot: Index, force: Array, qfrc: Array) -> Array:
        return qfrc.at[ds(self.dof_of(slot), 1)].add(force)

    def add_curvature(self, slot: Index, weights: Array, hessian: Array) -> Array:
        return cholesky.add_entry(hessian, weights[0], self.dof_of(slot), self.dof_of(slot))


class SparseRows(Rows):
    """Rows with a few entries each: equalities, tendons' limits and friction, and ball joints' limits."""

    laws: Bounded
    spans: Array  # (slots, 2) int32: the start and the stop of each row's entries
    dofs: Array  # (entries,) int32
    values: Array  # (entries,)

    def _over_entries(
        self, slot: Index, visit: Callable[[Index, Array, Array], Array], carry: Array
    ) -> Array:
        """Runs `carry = visit(dof, value, carry)` for each entry of a row."""
        start, stop = self.spans[slot]

        def visit_entry(k: Index, carry: Array) -> Array:
            return visit(self.dofs[start + k], self.values[start + k], carry)

        return loop(0, stop - start, visit_entry, carry)

    def times(self, slot: Index, x: Array) -> Array:
        def accumulate(dof: Index, value: Array, total: Array) -> Array:
            return total + value * x[ds(dof, 1)]

        return self._over_entries(slot, accumulate, jnp.zeros(1, x.dtype))

    def add_force(self, slot: Index, force: Array, qfrc: Array) -> Array:
        return self._over_entries(slot, lambda dof, value, qfrc: qfrc.at[ds(dof, 1)].add(value * force), qfrc)

    def add_curvature(self, slot: Index, weights: Array, hessian: Array) -> Array:
        def add_row(i: Index, first: Array, hessian: Array) -> Array:
            def add_entry(j: Index, second: Array, hessian: Array) -> Array:
                entry = weights[0] * first * second
                return when(i <= j, lambda hessian: cholesky.add_entry(hessian, entry, i, j), hessian)

            return self._over_entries(slot, add_entry, hessian)

        return self._over_entries(slot, add_row, hessian)


class ContactRows(Rows):
    """Contacts, each with a Jacobian along its axes: the normal, two tangents, and up to three turns."""

    laws: Pyramid | Cone
    jacobian: Array  # (slots, padded nv, axes); the axes are scaled by the friction coefficients
    in_play: Array  # (slots, tiles) int32: whether any DoF of that tile of the Jacobian moves the contact
    tiles: Array | None = None  # () int32, how many are in use if not all

    def _count(self) -> Index:
        return self.in_play.shape[1] if self.tiles is None else self.tiles

    def _tile(self, slot: Index, tile: Index) -> list[Array]:
        return [self.jacobian[slot, tile * TILE + k] for k in range(TILE)]

    def times(self, slot: Index, x: Array) -> Array:
        def accumulate(tile: Index, total: Array) -> Array:
            return total + _combine(self._tile(slot, tile), list(x[in_tile(tile)]))

        along_axes = loop(0, self._count(), accumulate, jnp.zeros(self.jacobian.shape[2], x.dtype))
        return self.laws.spread(along_axes)

    def add_force(self, slot: Index, force: Array, qfrc: Array) -> Array:
        total = self.laws.collect(force)

        def accumulate(tile: Index, qfrc: Array) -> Array:
            shares = jnp.stack([dot(entries, total) for entries in self._tile(slot, tile)])
            return qfrc.at[in_tile(tile)].add(shares)

        return loop(0, self._count(), accumulate, qfrc)

    def add_curvature(self, slot: Index, weights: Array, hessian: Array) -> Array:
        matrix = self.laws.hessian(weights)

        def over_tiles_in_play(stop: Index, update: Callable[[Index, Array], Array], hessian: Array) -> Array:
            def visit(tile: Index, hessian: Array) -> Array:
                return when(self.in_play[slot, tile] != 0, functools.partial(update, tile), hessian)

            return loop(0, stop, visit, hessian)

        def add_panel(panel: Index, hessian: Array) -> Array:
            axes = list(jnp.stack(self._tile(slot, panel), axis=1))
            weighted = [_combine(axes, factors) for factors in matrix]

            def add_tile(tile: Index, hessian: Array) -> Array:
                first = cholesky.top(panel) + tile * TILE
                for k, entries in enumerate(self._tile(slot, tile)):
                    place = first + k
                    hessian = hessian.at[place].set(_combine([hessian[place], *weighted], [1, *entries]))
                return hessian

            return over_tiles_in_play(panel + 1, add_tile, hessian)

        return over_tiles_in_play(self._count(), add_panel, hessian)


def _combine(vectors: Sequence[Array], factors: Sequence[Array | int | None]) -> Array:
    """The sum of the vectors times their factors, where None stands for zero."""
    return functools.reduce(operator.add, [f * v for v, f in zip(vectors, factors) if f is not None])
