"""Solves a scene of many bodies island by island: each set of trees that constraints join, by itself.

An island's DoFs and rows are gathered to the front of scratch arrays. There every index is the same in all
lanes, whatever island each lane holds, so the solver runs as it does on a single robot.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels import (
    Index,
    get,
    get_all,
    loop,
    loop_while,
    lowest_in_block,
    over,
    put,
    put_all,
    when,
)
from pallas_sim.rigid.collision import Found
from pallas_sim.rigid.constraints import contacts
from pallas_sim.rigid.constraints.assemble import Constraints
from pallas_sim.rigid.constraints.rows import JointRows, PerRow, Rows, SparseRows
from pallas_sim.rigid.model.capacity import pair_table
from pallas_sim.rigid.model.system import TILE, System, Topology
from pallas_sim.rigid.smooth import inertia
from pallas_sim.rigid.smooth.kinematics import Poses
from pallas_sim.rigid.solver import minimize
from pallas_sim.rigid.solver.dof_space import Island
from pallas_sim.rigid.solver.minimize import Problem, Solution

T = TypeVar("T")


class Scene(NamedTuple):
    system: System
    poses: Poses
    qvel: Array
    found: Found
    constraints: Constraints
    mass: Array
    factor: inertia.Factor
    qacc_smooth: Array
    qfrc_smooth: Array


class _Lists(NamedTuple):
    """A linked list of items for each island, which goes by its first tree. -1 ends a list."""

    first: Array  # (trees,)
    following: Array  # (items,)


class _Local(NamedTuple):
    """One island's problem, and where its parts came from."""

    problem: Problem
    nv: Array
    dofs: Array
    slots: dict[str, Array]

    def gather(self, x: Array) -> Array:
        def fill(i: Index, out: Array) -> Array:
            return put(out, jnp.where(i < self.nv, get(x, get(self.dofs, i)), 0), i)

        return loop(0, self.problem.space.tiles * TILE, fill, lax.empty(self.dofs.shape, x.dtype))

    def scatter(self, local: T, whole: T) -> T:
        return loop(0, self.nv, lambda i, whole: put_all(whole, get_all(local, i), get(self.dofs, i)), whole)

    def scatter_rows(self, local: PerRow, whole: PerRow) -> PerRow:
        def of_kind(kind: str, rows: Rows) -> Array:
            slots = self.slots[kind]
            return loop(0, rows.used, lambda k, x: put(x, get(local[kind], k), get(slots, k)), whole[kind])

        return {kind: of_kind(kind, rows) for kind, rows in self.problem.kinds.items()}


def _contact_trees(tree: Topology) -> np.ndarray:
    """(pairs, 2): the trees that a contact joins. A fixed geom counts for the other's tree."""
    trees = np.append(tree.dof_treeid, -1)[tree.body_lastdof[tree.geom_bodyid[pair_table(tree)[:, :2]]]]
    return np.where(trees < 0, trees[:, ::-1], trees).astype(np.int32)


def _line_trees(tree: Topology) -> np.ndarray:
    """(n, 2): each sparse row, with each tree that it has entries in."""
    assert tree.lines is not None
    rows, dofs = tree.lines.pattern.entries.T
    return np.unique(np.column_stack([rows, tree.dof_treeid[dofs]]), axis=0)


def _acts(lines: SparseRows, row: Index) -> Array:
    law = lines.law(row)
    return (law.stiffness > 0) & (law.bounds[1] > law.bounds[0])


def _label(scene: Scene) -> Array:
    """For each tree, the first tree of its island, by union-find."""
    tree, lines = scene.system.topology, scene.constraints.lines

    def join(a: Index, b: Index, parents: Array) -> Array:
        a, b = (loop_while(lambda t: get(parents, t) < t, lambda t: get(parents, t), x) for x in (a, b))
        return put(parents, jnp.minimum(a, b), jnp.maximum(a, b))

    def by_contact(k: Index, parents: Array) -> Array:
        a, b = get(_contact_trees(tree), get(scene.found.pair, k))
        return when(a != b, lambda parents: join(a, b, parents), parents)

    parents = lax.iota(jnp.int32, len(tree.tree_dofs))
    if tree.pairs:
        parents = loop(0, scene.found.kept, by_contact, parents)
    if lines is not None:
        rows = _line_trees(tree)
        bridges = np.column_stack([rows[1:], rows[:-1, 1]])[rows[1:, 0] == rows[:-1, 0]]
        parents = over(
            bridges, lambda r, a, b, p: when(_acts(lines.rows, r), lambda p: join(a, b, p), p), parents
        )
    return loop(0, len(parents), lambda t, p: put(p, get(p, get(p, t)), t), parents)


def _listed(labels: Array, count: Index, room: int, tree_of: Callable[[Index], tuple[Index, Any]]) -> _Lists:
    """`tree_of(item)` gives its tree, and whether to list it."""

    def insert(item: Index, lists: _Lists) -> _Lists:
        owner, wanted = tree_of(item)
        root = get(labels, owner)

        def link(lists: _Lists) -> _Lists:
            following = put(lists.following, get(lists.first, root), item)
            return _Lists(put(lists.first, item, root), following)

        return link(lists) if wanted is True else when(wanted, link, lists)

    return loop(0, count, insert, _Lists(jnp.full(len(labels), -1, jnp.int32), lax.empty((room,), jnp.int32)))


def _row_lists(scene: Scene, labels: Array) -> dict[str, _Lists]:
    tree, found, (friction, limits, lines, _) = scene.system.topology, scene.found, scene.constraints
    owners: dict[str, Any] = {}
    if friction is not None:
        owners["friction"] = lambda k: (get(tree.dof_treeid, k), get(friction.laws.bounds, k, 1) > 0)
    if limits is not None:
        owners["limits"] = lambda k: (get(tree.dof_treeid, get(limits.dof, k)), True)
    if lines is not None:
        homes = np.full(len(lines.velocity), -1, np.int32)
        homes[_line_trees(tree)[:, 0]] = _line_trees(tree)[:, 1]
        owners["lines"] = lambda k: (
            get(np.maximum(homes, 0), k),
            _acts(lines.rows, k) & (get(homes, k) >= 0),
        )
    kinds = scene.constraints.kinds
    lists = {kind: _listed(labels, rows.used, len(rows.aref), owners[kind]) for kind, rows in kinds.items()}
    if tree.pairs:
        lists["contacts"] = _listed(
            labels,
            found.kept,
            len(found.pair),
            lambda k: (get(_contact_trees(tree), get(found.pair, k), 0), True),
        )
    return lists


def _walk(lists: _Lists, root: Index) -> tuple[Array, Array]:
    """The length of an island's list, and its items."""

    def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, item, items = carry
        return count + 1, get(lists.following, item), put(items, item, count)

    start = jnp.int32(0), get(lists.first, root), lax.empty(lists.following.shape, jnp.int32)
    return loop_while(lambda carry: carry[1] >= 0, step, start)[::2]


def _dofs_of(tree: Topology, trees: _Lists, root: Index) -> tuple[Array, Array, Array, Array]:
    """An island's number of DoFs and of tiles, its DoFs, and each one's place among them."""

    def step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, member, within, dofs, places = carry
        start, stop = get(tree.tree_dofs, member)
        dofs, places, last = (
            put(dofs, start + within, count),
            put(places, count, start + within),
            start + within + 1 == stop,
        )
        member = jnp.where(last, get(trees.following, member), member)
        return count + 1, member, jnp.where(last, 0, within + 1), dofs, places

    room = [lax.empty((tree.padded_nv,), jnp.int32) for _ in range(2)]
    start: tuple[Array, ...] = (jnp.int32(0), get(trees.first, root), jnp.int32(0), *room)
    count, _, _, dofs, places = loop_while(lambda carry: carry[1] >= 0, step, start)
    # Lanes with smaller islands are padded, so that no loop over tiles needs a mask.
    tiles = -lowest_in_block(-lax.div(count + (TILE - 1), jnp.int32(TILE)))
    return (
        count,
        tiles,
        loop(0, tiles * TILE, lambda i, x: put(x, jnp.where(i < count, get(x, i), 0), i), dofs),
        places,
    )


def _space(scene: Scene, count: Array, tiles: Array, dofs: Array) -> Island:
    tree, dtype = scene.system.topology, scene.mass.dtype
    width = int(np.diff(tree.tree_dofs).max())
    back = np.arange(tree.nv)[:, None] - tree.dof_path
    levels = np.full((tree.nv, width), -1, np.int32)  # where the sparse layout keeps each diagonal's entry
    np.put_along_axis(
        levels, back, np.minimum(np.arange(back.shape[1])[None], tree.dof_depth[:, None]), axis=1
    )

    def fill_row(i: Index, out: tuple) -> tuple:
        reaches, inverse, matrices = out
        dof, exists = get(dofs, i), i < count
        reach = jnp.where(exists, get(back[:, 0].astype(np.int32), dof), 0)

        def fill(k: Index, matrices: tuple) -> tuple:
            level = get(levels, dof, k)
            entries = [get(x, dof, jnp.maximum(level, 0)) for x in (scene.mass, scene.factor.rows)]
            return tuple(
                put(m, jnp.where(exists & (level >= 0), x, 0), i, k) for m, x in zip(matrices, entries)
            )

        inverse = put(inverse, jnp.where(exists, get(scene.factor.inverse_diagonal, dof), 0), i)
        return put(reaches, reach, i), inverse, loop(0, reach + 1, fill, matrices)

    n = tree.padded_nv
    room = (
        lax.empty((n,), jnp.int32),
        lax.empty((n,), dtype),
        tuple(lax.empty((n, width), dtype) for _ in "ab"),
    )
    reach, inverse, (mass, rows) = loop(0, tiles * TILE, fill_row, room)
    return Island(tiles, reach, mass, inertia.Factor(rows, inverse))


def _picked(arrays: T, count: Index, items: Array) -> T:
    room = jax.tree.map(lambda x: lax.empty((len(items), *x.shape[1:]), x.dtype), arrays)
    return loop(0, count, lambda k, out: put_all(out, get_all(arrays, get(items, k)), k), room)


def _local_rows(rows: Rows, used: Array, slots: Array, places: Array) -> Rows:
    aref, laws = _picked((rows.aref, rows.laws), used, slots)
    if isinstance(rows, JointRows):
        dofs = slots if rows.dof is None else _picked(rows.dof, used, slots)
        return JointRows(used, aref, laws, _picked(places, used, dofs))
    assert isinstance(rows, SparseRows)
    spans = _picked(rows.spans, used, slots)

    def renumber(k: Index, dofs: Array) -> Array:
        start, stop = get(spans, k)
        return loop(start, stop, lambda entry, x: put(x, get(places, get(rows.dofs, entry)), entry), dofs)

    dofs = loop(0, used, renumber, lax.empty(rows.dofs.shape, jnp.int32))
    return SparseRows(used, aref, laws, spans, dofs, rows.values)


def _local_contacts(scene: Scene, local: _Local, used: Array, slots: Array) -> Rows:
    system, tiles = scene.system, local.problem.space.tiles
    given = scene.poses.motion, scene.poses.origin, scene.qvel, jnp.asarray(system.topology.dof_end)
    motion, origin, qvel, ends = _picked(given, tiles * TILE, local.dofs)

    def reach(i: Index) -> tuple[Index, Index]:
        return get(local.dofs, i), jnp.where(i < local.nv, get(ends, i), 0)

    def fill(slot: Index, rows: Any) -> Any:
        columns = contacts.Columns(motion, origin, qvel, reach, tiles)
        return contacts.with_contact(system, scene.found, columns, get(slots, slot), slot, rows)

    rows = loop(0, used, fill, contacts.empty_rows(system, scene.found))
    return rows.replace(used=used, tiles=tiles)


def _over_islands(scene: Scene, visit: Callable[[_Local, T], T], carry: T, idle_too: bool = False) -> T:
    """Runs `carry = visit(island, carry)` for each island that has a constraint, or for all."""
    tree, labels = scene.system.topology, _label(scene)
    trees, lists = _listed(labels, len(labels), len(labels), lambda t: (t, True)), _row_lists(scene, labels)

    def localise(root: Index) -> _Local:
        count, tiles, dofs, places = _dofs_of(tree, trees, root)
        walks = {kind: _walk(listed, root) for kind, listed in lists.items()}
        space, none = _space(scene, count, tiles, dofs), scene.qacc_smooth
        local = _Local(
            Problem(scene.system, space, none, none, {}), count, dofs, {k: w[1] for k, w in walks.items()}
        )
        kinds = {
            kind: _local_rows(rows, *walks[kind], places) for kind, rows in scene.constraints.kinds.items()
        }
        if tree.pairs:
            kinds["contacts"] = _local_contacts(scene, local, *walks["contacts"])
        vectors = local.gather(scene.qacc_smooth), local.gather(scene.qfrc_smooth)
        return local._replace(problem=Problem(scene.system, space, *vectors, kinds))

    def each(root: Index, carry: T) -> T:
        heads = [get(listed.first, root) for listed in ([trees] if idle_too else lists.values())]
        return when(jnp.stack(heads).max() >= 0, lambda carry: visit(localise(root), carry), carry)

    return loop(0, len(labels), each, carry) if lists or idle_too else carry


def _idle_residuals(scene: Scene, qacc: Array) -> PerRow:
    """Room for all residuals. Those of rows that are in no island are set."""
    residuals = minimize.residuals_at(scene.constraints.kinds, qacc)
    if scene.system.topology.pairs:
        residuals["contacts"] = contacts.empty_rows(scene.system, scene.found).aref
    return residuals


def solve(scene: Scene, warmstart: Array) -> Solution:
    """Each island stops by itself. `iterations` is the most that one took."""

    def visit(local: _Local, whole: Solution) -> Solution:
        found = minimize.minimize(local.problem, local.gather(warmstart))
        residuals = local.scatter_rows(found.residuals, whole.residuals)
        qacc, qfrc, total = local.scatter(found[:3], whole[:3])
        return Solution(qacc, qfrc, total, residuals, jnp.maximum(found.iterations, whole.iterations))

    free = scene.qacc_smooth
    start = Solution(
        free, jnp.zeros_like(free), scene.qfrc_smooth, _idle_residuals(scene, free), jnp.int32(0)
    )
    return _over_islands(scene, visit, start)


def curvature_at(scene: Scene, qacc: Array) -> tuple[PerRow, Callable[[Array], Array]]:
    """As `solver.curvature_at`. No factor is kept, so each use of the function builds the islands again."""

    def measure(local: _Local, whole: PerRow) -> PerRow:
        return local.scatter_rows(minimize.residuals_at(local.problem.kinds, local.gather(qacc)), whole)

    residuals = _over_islands(scene, measure, _idle_residuals(scene, qacc))

    def inverse_hessian(b: Array) -> Array:
        def visit(local: _Local, x: Array) -> Array:
            kinds = local.problem.kinds.items()
            own = {kind: _picked(residuals[kind], rows.used, local.slots[kind]) for kind, rows in kinds}
            return local.scatter(minimize.inverse_hessian(local.problem, own)(local.gather(b)), x)

        return _over_islands(scene, visit, jnp.zeros_like(b), idle_too=True)

    return residuals, inverse_hessian
