"""Solves a scene of many bodies island by island: each set of trees that constraints join, by itself.

An island's DoFs and rows are gathered to the front of scratch arrays. There every index is the same in all
lanes, whatever island each lane holds, so the solver runs as it does on a single robot.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels import Index, empty, loop, loop_while, lowest_in_block, plain, row, when, with_row
from pallas_sim.rigid.collision import ContactBuffer
from pallas_sim.rigid.constraints import contacts
from pallas_sim.rigid.constraints.assemble import Constraints
from pallas_sim.rigid.constraints.rows import ContactRows, JointRows, PerRow, Rows, SparseRows
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import table
from pallas_sim.rigid.model.topology import TILE, Topology
from pallas_sim.rigid.smooth import inertia
from pallas_sim.rigid.smooth.kinematics import Poses
from pallas_sim.rigid.solver import minimize
from pallas_sim.rigid.solver.dof_space import Island
from pallas_sim.rigid.solver.minimize import Problem, Solution
from pallas_sim.rigid.solver.partition import Lists, Members, partition

T = TypeVar("T")


class Scene(NamedTuple):
    system: System
    poses: Poses
    qvel: Array
    found: ContactBuffer
    constraints: Constraints
    mass: Array
    factor: inertia.Factor
    qacc_smooth: Array
    qfrc_smooth: Array


class _Dofs(NamedTuple):
    """An island's DoFs."""

    size: Array  # () int32
    tiles: Array  # () int32, enough for the largest island in the block
    whole: Array  # (padded nv,) int32: each one's number in the scene, and 0 in the padding
    local: Array  # (padded nv,) int32: the inverse of that

    def gather(self, x: Array) -> Array:
        def fill(i: Index, out: Array) -> Array:
            return out.at[i].set(jnp.where(i < self.size, row(x, self.whole[i]), 0))

        return loop(0, self.tiles * TILE, fill, empty(self.whole.shape, x.dtype))

    def scatter(self, own: T, of_scene: T) -> T:
        return loop(0, self.size, lambda i, out: with_row(out, self.whole[i], row(own, i)), of_scene)


class _Local(NamedTuple):
    """One island's problem, and where its parts came from."""

    problem: Problem
    dofs: _Dofs
    slots: dict[str, Members]  # for each kind of row

    def gather_rows(self, of_scene: PerRow) -> PerRow:
        return {kind: _picked(of_scene[kind], slots) for kind, slots in self.slots.items()}

    def scatter_rows(self, own: PerRow, of_scene: PerRow) -> PerRow:
        def of_kind(kind: str, slots: Members) -> Array:
            return loop(
                0, slots.size, lambda k, out: out.at[slots.items[k]].set(own[kind][k]), of_scene[kind]
            )

        return {kind: of_kind(kind, slots) for kind, slots in self.slots.items()}


class _Listing(NamedTuple):
    """How far the listing of an island's DoFs has come."""

    size: Array
    tree: Array  # the one that is being listed, or -1 at the end
    within: Array  # how many of its DoFs are done
    whole: Array
    local: Array


def _dofs_of(topology: Topology, trees: Lists, root: Index) -> _Dofs:
    def append(now: _Listing) -> _Listing:
        start, stop = topology.tree_dofs[now.tree]
        dof = start + now.within
        is_last = dof + 1 == stop
        return _Listing(
            size=now.size + 1,
            tree=jnp.where(is_last, trees.following[now.tree], now.tree),
            within=jnp.where(is_last, 0, now.within + 1),
            whole=now.whole.at[now.size].set(dof),
            local=now.local.at[dof].set(now.size),
        )

    start = _Listing(
        size=jnp.int32(0),
        tree=trees.first[root],
        within=jnp.int32(0),
        whole=empty((topology.padded_nv,), jnp.int32),
        local=empty((topology.padded_nv,), jnp.int32),
    )
    end = loop_while(lambda now: now.tree >= 0, append, start)
    # Lanes with smaller islands are padded, so that no loop over tiles needs a mask.
    tiles = -lowest_in_block(-lax.div(end.size + (TILE - 1), jnp.int32(TILE)))
    whole = loop(0, tiles * TILE, lambda i, x: x.at[i].set(jnp.where(i < end.size, x[i], 0)), end.whole)
    return _Dofs(size=end.size, tiles=tiles, whole=whole, local=end.local)


def _space(scene: Scene, dofs: _Dofs) -> Island:
    """Copies the island's part of the mass matrix and of its factor, from the tree's layout to diagonals."""
    tree, dtype = scene.system.topology, scene.mass.dtype
    width = int(np.diff(tree.tree_dofs).max())
    diagonals = table(np.arange(tree.nv)[:, None] - tree.dof_path)  # on which each entry lies
    levels = table(np.full((tree.nv, width), -1))  # where the tree's layout keeps each diagonal's entry
    in_use = np.minimum(np.arange(diagonals.shape[1])[None], tree.dof_depth[:, None])
    np.put_along_axis(levels, diagonals, in_use, axis=1)
    reaches = diagonals[:, 0]

    def fill_row(i: Index, island: Island) -> Island:
        dof = dofs.whole[i]
        exists = i < dofs.size

        def fill(k: Index, matrices: list[Array]) -> list[Array]:
            level = levels[dof, k]
            entries = [x[dof, jnp.maximum(level, 0)] for x in (scene.mass, scene.factor.rows)]
            return [x.at[i, k].set(jnp.where(exists & (level >= 0), y, 0)) for x, y in zip(matrices, entries)]

        reach = jnp.where(exists, reaches[dof], 0)
        inverse = jnp.where(exists, scene.factor.inverse_diagonal[dof], 0)
        mass, rows = loop(0, reach + 1, fill, [island.mass, island.factor.rows])
        factor = inertia.Factor(rows=rows, inverse_diagonal=island.factor.inverse_diagonal.at[i].set(inverse))
        return island._replace(reach=island.reach.at[i].set(reach), mass=mass, factor=factor)

    n = tree.padded_nv
    room = Island(
        tiles=dofs.tiles,
        reach=empty((n,), jnp.int32),
        mass=empty((n, width), dtype),
        factor=inertia.Factor(rows=empty((n, width), dtype), inverse_diagonal=empty((n,), dtype)),
    )
    return loop(0, dofs.tiles * TILE, fill_row, room)._replace(tiles=dofs.tiles)


def _picked(arrays: T, members: Members) -> T:
    """The rows of these members, moved to the front."""
    room = jax.tree.map(lambda x: lax.empty((len(members.items), *x.shape[1:]), x.dtype), plain(arrays))
    return loop(0, members.size, lambda k, out: with_row(out, k, row(arrays, members.items[k])), room)


def _local_rows(rows: Rows, slots: Members, dofs: _Dofs) -> Rows:
    assert isinstance(rows, JointRows | SparseRows)
    aref, laws = _picked((rows.aref, rows.laws), slots)
    if isinstance(rows, JointRows):
        acted_on = slots if rows.dof is None else slots._replace(items=_picked(rows.dof, slots))
        return JointRows(used=slots.size, aref=aref, laws=laws, dof=_picked(dofs.local, acted_on))
    spans = _picked(rows.spans, slots)

    def renumber(k: Index, local: Array) -> Array:
        start, stop = spans[k]
        return loop(start, stop, lambda entry, x: x.at[entry].set(dofs.local[rows.dofs[entry]]), local)

    local = loop(0, slots.size, renumber, empty(rows.dofs.shape, jnp.int32))
    return SparseRows(used=slots.size, aref=aref, laws=laws, spans=spans, dofs=local, values=rows.values)


def _local_contacts(scene: Scene, slots: Members, dofs: _Dofs) -> ContactRows:
    system = scene.system
    given = scene.poses.motion, scene.poses.origin, scene.qvel, jnp.asarray(system.topology.dof_end)
    motion, origin, qvel, ends = _picked(given, Members(size=dofs.tiles * TILE, items=dofs.whole))

    def subtree(i: Index) -> tuple[Index, Index]:
        return dofs.whole[i], jnp.where(i < dofs.size, ends[i], 0)

    columns = contacts.Columns(
        poses=scene.poses, motion=motion, origin=origin, qvel=qvel, subtree=subtree, tiles=dofs.tiles
    )

    def fill(slot: Index, rows: ContactRows) -> ContactRows:
        return contacts.with_contact(system, scene.found, columns, slots.items[slot], slot, rows)

    rows = loop(0, slots.size, fill, contacts.empty_rows(system, scene.found))
    return rows.replace(used=slots.size, tiles=dofs.tiles)


def _over_islands(scene: Scene, visit: Callable[[_Local, T], T], carry: T, idle_too: bool = False) -> T:
    """Runs `carry = visit(island, carry)` for each island that has a constraint, or for all."""
    topology = scene.system.topology
    trees, row_lists = partition(topology, scene.found, scene.constraints)

    def localise(root: Index) -> _Local:
        dofs = _dofs_of(topology, trees, root)
        slots = {kind: lists.members(root) for kind, lists in row_lists.items()}
        space = _space(scene, dofs)
        kinds = {kind: _local_rows(rows, slots[kind], dofs) for kind, rows in scene.constraints.kinds.items()}
        if topology.pairs:
            kinds["contacts"] = _local_contacts(scene, slots["contacts"], dofs)
        problem = Problem(
            system=scene.system,
            space=space,
            qacc_smooth=dofs.gather(scene.qacc_smooth),
            qfrc_smooth=dofs.gather(scene.qfrc_smooth),
            kinds=kinds,
        )
        return _Local(problem=problem, dofs=dofs, slots=slots)

    def each(root: Index, carry: T) -> T:
        heads = [lists.first[root] for lists in ([trees] if idle_too else row_lists.values())]
        return when(jnp.stack(heads).max() >= 0, lambda carry: visit(localise(root), carry), carry)

    return loop(0, len(topology.tree_dofs), each, carry) if row_lists or idle_too else carry


def _idle_residuals(scene: Scene, qacc: Array) -> PerRow:
    """Room for all residuals. Those of rows that are in no island are set."""
    residuals = minimize.residuals_at(scene.constraints.kinds, qacc)
    if scene.system.topology.pairs:
        residuals["contacts"] = contacts.empty_rows(scene.system, scene.found).aref
    return residuals


def solve(scene: Scene, warmstart: Array) -> Solution:
    """Each island stops by itself. `iterations` is the most that one took."""

    def vectors(solution: Solution) -> tuple[Array, Array, Array]:
        return solution.qacc, solution.qfrc_constraint, solution.qfrc_total

    def visit(local: _Local, whole: Solution) -> Solution:
        own = minimize.minimize(local.problem, local.dofs.gather(warmstart))
        residuals = local.scatter_rows(own.residuals, whole.residuals)
        qacc, qfrc_constraint, qfrc_total = local.dofs.scatter(vectors(own), vectors(whole))
        return Solution(
            qacc=qacc,
            qfrc_constraint=qfrc_constraint,
            qfrc_total=qfrc_total,
            residuals=residuals,
            iterations=jnp.maximum(own.iterations, whole.iterations),
        )

    unconstrained = Solution(
        qacc=scene.qacc_smooth,
        qfrc_constraint=jnp.zeros_like(scene.qacc_smooth),
        qfrc_total=scene.qfrc_smooth,
        residuals=_idle_residuals(scene, scene.qacc_smooth),
        iterations=jnp.int32(0),
    )
    return _over_islands(scene, visit, unconstrained)


def curvature_at(scene: Scene, qacc: Array) -> tuple[PerRow, Callable[[Array], Array]]:
    """As `minimize.curvature_at`. No factor is kept, so each use of the function builds the islands again."""

    def measure(local: _Local, whole: PerRow) -> PerRow:
        return local.scatter_rows(minimize.residuals_at(local.problem.kinds, local.dofs.gather(qacc)), whole)

    residuals = _over_islands(scene, measure, _idle_residuals(scene, qacc))

    def inverse_hessian(b: Array) -> Array:
        def visit(local: _Local, x: Array) -> Array:
            inverse = minimize.inverse_hessian(local.problem, local.gather_rows(residuals))
            return local.dofs.scatter(inverse(local.dofs.gather(b)), x)

        return _over_islands(scene, visit, jnp.zeros_like(b), idle_too=True)

    return residuals, inverse_hessian
