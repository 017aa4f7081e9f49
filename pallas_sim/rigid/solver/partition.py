"""Finds the islands of a scene, and lists the trees and the constraint rows of each.

An island goes by its root: the first of its trees.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels import Index, Records, Table, empty, loop, loop_while, over, when
from pallas_sim.rigid.collision import ContactBuffer
from pallas_sim.rigid.constraints.assemble import Constraints
from pallas_sim.rigid.constraints.rows import SparseRows
from pallas_sim.rigid.model.tables import geoms_of, table
from pallas_sim.rigid.model.topology import Topology


class Members(NamedTuple):
    size: Array  # () int32
    items: Array  # int32, of which the first `size` are set


class Lists(NamedTuple):
    """A linked list of items for each island. -1 ends a list."""

    first: Array  # (trees,)
    following: Array  # (items,)

    def members(self, root: Index) -> Members:
        def append(carry: tuple[Array, Members]) -> tuple[Array, Members]:
            item, so_far = carry
            return self.following[item], Members(
                size=so_far.size + 1, items=so_far.items.at[so_far.size].set(item)
            )

        nothing = Members(size=jnp.int32(0), items=empty(self.following.shape, jnp.int32))
        return loop_while(lambda carry: carry[0] >= 0, append, (self.first[root], nothing))[1]


def partition(topology: Topology, found: ContactBuffer, rows: Constraints) -> tuple[Lists, dict[str, Lists]]:
    """The lists of trees, and for each kind of row those of its slots. Rows that do not act are in none."""
    roots = _roots(topology, found, rows)
    trees = _listed(roots, len(roots), len(roots), lambda tree: tree)
    friction, limits, sparse = rows.friction, rows.limits, rows.sparse
    lists = {}
    if friction is not None:
        lists["friction"] = _listed(
            roots,
            friction.used,
            len(friction.aref),
            tree_of=lambda slot: topology.dof_treeid[friction.dof_of(slot)],
            is_wanted=lambda slot: friction.laws.bounds[slot, 1] > 0,
        )
    if limits is not None:
        lists["limits"] = _listed(
            roots,
            limits.used,
            len(limits.aref),
            tree_of=lambda slot: topology.dof_treeid[limits.dof_of(slot)],
        )
    if sparse is not None:
        homes = table([trees[-1] if trees else -1 for trees in _sparse_row_trees(topology)])
        lists["sparse"] = _listed(
            roots,
            sparse.rows.used,
            len(sparse.rows.aref),
            tree_of=lambda slot: np.maximum(homes, 0)[slot],
            is_wanted=lambda slot: _acts(sparse.rows, slot) & (homes[slot] >= 0),
        )
    if topology.pairs:
        joined = _contact_trees(topology)
        lists["contacts"] = _listed(
            roots, found.kept, len(found.pair), lambda slot: joined[found.pair[slot], 0]
        )
    return trees, lists


def _contact_trees(topology: Topology) -> Table:
    """(pairs, 2): the trees that a contact joins. A fixed geom counts for the other's tree."""
    trees = np.append(topology.dof_treeid, [-1])[topology.geom_lastdof[geoms_of(topology.all_pairs)]]
    return table(np.where(trees < 0, trees[:, ::-1], trees))


def _sparse_row_trees(topology: Topology) -> list[list[int]]:
    """For each sparse row, the trees that it has entries in."""
    assert topology.sparse_rows is not None
    pattern = topology.sparse_rows.pattern
    trees = topology.dof_treeid[pattern.entries.columns.dof]
    return [np.unique(trees[start:stop]).tolist() for start, stop in itertools.pairwise(pattern.starts)]


def _acts(rows: SparseRows, slot: Index) -> Array:
    low, high = rows.laws.bounds[slot]
    return (rows.laws.stiffness[slot] > 0) & (high > low)


class _Bridge(NamedTuple):
    """Two trees that a sparse row joins while it acts."""

    row: Index
    tree1: Index
    tree2: Index


def _roots(topology: Topology, found: ContactBuffer, rows: Constraints) -> Array:
    """For each tree, the first tree of its island, by union-find."""

    def root_of(tree: Index, parents: Array) -> Index:
        return loop_while(lambda tree: parents[tree] < tree, lambda tree: parents[tree], tree)

    def join_if(condition: Array, tree1: Index, tree2: Index, parents: Array) -> Array:
        def join(parents: Array) -> Array:
            a, b = root_of(tree1, parents), root_of(tree2, parents)
            return parents.at[jnp.maximum(a, b)].set(jnp.minimum(a, b))

        return when(condition, join, parents)

    def by_contact(slot: Index, parents: Array) -> Array:
        tree1, tree2 = _contact_trees(topology)[found.pair[slot]]
        return join_if(tree1 != tree2, tree1, tree2, parents)

    def by_sparse_row(bridge: _Bridge, parents: Array) -> Array:
        assert rows.sparse is not None
        return join_if(_acts(rows.sparse.rows, bridge.row), bridge.tree1, bridge.tree2, parents)

    parents = lax.iota(jnp.int32, len(topology.tree_dofs))
    if topology.pairs:
        parents = loop(0, found.kept, by_contact, parents)
    if rows.sparse is not None:
        bridges = [
            _Bridge(row=row, tree1=later, tree2=earlier)
            for row, trees in enumerate(_sparse_row_trees(topology))
            for earlier, later in itertools.pairwise(trees)
        ]
        parents = over(Records.of(_Bridge, bridges), by_sparse_row, parents)
    # A parent comes before its children, so one pass leads each tree to its root.
    return loop(0, len(parents), lambda tree, parents: parents.at[tree].set(parents[parents[tree]]), parents)


def _listed(
    roots: Array,
    count: Index,
    room: int,
    tree_of: Callable[[Index], Index],
    is_wanted: Callable[[Index], Array] | None = None,
) -> Lists:
    """The first `count` items, each on the list of its tree's island."""

    def insert(item: Index, lists: Lists) -> Lists:
        root = roots[tree_of(item)]

        def link(lists: Lists) -> Lists:
            following = lists.following.at[item].set(lists.first[root])
            return Lists(first=lists.first.at[root].set(item), following=following)

        return link(lists) if is_wanted is None else when(is_wanted(item), link, lists)

    return loop(
        0,
        count,
        insert,
        Lists(first=jnp.full(len(roots), -1, jnp.int32), following=empty((room,), jnp.int32)),
    )
