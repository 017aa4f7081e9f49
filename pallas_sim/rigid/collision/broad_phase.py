"""Rules out pairs of geoms with bounding spheres, many at a time where it can.

The geoms of a tree, and those of a rigid link, each form a cluster with one bounding sphere. The pairs of
one geom with the members of a cluster form a run, which a single test can skip: an obstacle with a whole
robot, or a hand with all the capsules of a foot.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.colliders.shapes import Shape
from pallas_sim.geometry.vectors import dot, matvec, vecmat
from pallas_sim.kernels import Index, get, loop, over, put, when
from pallas_sim.rigid.model.system import System, Topology
from pallas_sim.rigid.model.tables import (
    BOX,
    CAPSULE,
    CYLINDER,
    ELLIPSOID,
    HFIELD,
    MESH,
    PLANE,
    SPHERE,
    Table,
)

T = TypeVar("T")
_SHORTEST_RUN = 4  # below this, the test of the run costs about what it saves


class Plan(NamedTuple):
    """The order in which to visit the pairs of one combination of shapes."""

    rows: Table  # (n,) of the table of pairs
    runs: Table  # (m, 4): a span of `rows`, the lone geom, and its cluster, or -1 for a run with no test


def bounding_radii(system: System) -> Array:
    shape, size = system.topology.geom_type, system.geom_size
    corner = jnp.sqrt(jnp.sum(jnp.where((shape == BOX)[:, None], size, 1) ** 2, axis=1))
    round_shape = size[:, 0] + jnp.where(shape == CAPSULE, size[:, 1], 0)
    radii = jnp.where(shape == PLANE, 0, jnp.where(shape == BOX, corner, round_shape))
    if (hulls := system.topology.hulls) is None:
        return radii
    loaded = hulls.geom_loaded.astype(size.dtype)
    for kind, radius in (
        (ELLIPSOID, jnp.max(size, axis=1)),
        (CYLINDER, jnp.hypot(size[:, 0], size[:, 1])),
        (MESH, loaded[:, 3] * jnp.max(size / loaded[:, :3], axis=1)),
        (HFIELD, jnp.sqrt(jnp.sum(bounding_boxes(system) ** 2, axis=1))),
    ):
        radii = jnp.where(shape == kind, radius, radii)
    return radii


def bounding_boxes(system: System) -> Array:
    """(ngeom, 3): the half-widths of a box about each geom's centre, along its own axes."""
    shape, (x, y, z) = system.topology.geom_type, system.geom_size.T
    is_tube = np.isin(shape, (CAPSULE, CYLINDER))
    length = jnp.where(shape == CAPSULE, x + y, jnp.where(is_tube, y, jnp.where(shape == SPHERE, x, z)))
    halves = jnp.stack([x, jnp.where(is_tube | (shape == SPHERE), x, y), length], axis=1)
    if not len(system.hfield_size):
        return halves
    x, y, top, base = system.hfield_size[system.topology.geom_grid[:, 0]].T
    return jnp.where((shape == HFIELD)[:, None], jnp.stack([x, y, jnp.maximum(top, base)], axis=1), halves)


def box_clearance(a: Shape, b: Shape) -> Array:
    """No more than the distance between two boxes: the widest gap along a face's normal."""
    cosines, offset = jnp.abs(jnp.stack([vecmat(axis, b.mat) for axis in a.mat.T])), b.pos - a.pos
    of_a = jnp.abs(vecmat(offset, a.mat)) - a.size - matvec(cosines, b.size)
    of_b = jnp.abs(vecmat(offset, b.mat)) - b.size - vecmat(a.size, cosines)
    return jnp.maximum(jnp.max(of_a), jnp.max(of_b))


def _memberships(tree: Topology) -> Table:
    """(ngeom, 2): the cluster of each geom's link, and that of its tree; -1 for what is in neither."""
    link = tree.body_lastdof[tree.geom_bodyid]
    member = (link >= 0) & (tree.geom_type != PLANE)
    member &= np.isin(np.arange(tree.ngeom), np.concatenate([pairs.table[:, :2] for pairs in tree.pairs]))
    return np.where(member[:, None], np.column_stack([link, tree.nv + tree.dof_path[link, 0]]), -1)


def make_plan(tree: Topology, table: Table) -> Plan:
    member, geoms, each = _memberships(tree), table[:, :2], np.arange(len(table))
    one_tree = member[geoms[:, :1], 1] == member[geoms[:, 1:], 1]
    clusters = np.where(one_tree, member[geoms, 0], member[geoms, 1])
    sizes = np.append(np.bincount(member[member >= 0], minlength=2 * tree.nv), 0)
    larger = sizes[clusters].argmax(axis=1)
    keys = np.column_stack([geoms[each, 1 - larger], clusters[each, larger]])

    # Planes have no bounding sphere, and explicit pairs have margins of their own.
    keys[(tree.geom_type[geoms[:, 0]] == PLANE) | (table[:, 2] >= 0)] = 0, -1
    _, run, lengths = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    keys[lengths[run] < _SHORTEST_RUN] = 0, -1
    keys, run, lengths = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    runs = np.column_stack([np.cumsum(lengths) - lengths, np.cumsum(lengths), keys])
    return Plan(np.argsort(run, kind="stable").astype(np.int32), runs.astype(np.int32))


class Bounds(NamedTuple):
    """Spheres that hold the geoms with their margins and gaps."""

    centers: Array  # (ngeom, 3)
    radii: Array  # (ngeom,)
    clusters: Array  # (2 nv, 4) centre and radius; only the clusters of some run are set


def make_bounds(system: System, xpos: Array, plans: list[Plan]) -> Bounds:
    tree = system.topology
    margin = system.opt.o_margin / 2 if tree.override else system.geom_margin
    radii = bounding_radii(system) + margin + system.geom_gap
    used = np.setdiff1d(np.concatenate([[-1], *(plan.runs[:, 3] for plan in plans)]), -1)
    member = _memberships(tree)
    members = [np.flatnonzero((member == cluster).any(axis=1)) for cluster in used]
    starts = np.cumsum([0, *map(len, members)])
    geoms = np.concatenate([*members, [0]]).astype(np.int32)

    def enclose(cluster: Index, start: Index, stop: Index, spheres: Array) -> Array:
        total = loop(start, stop, lambda k, total: total + get(xpos, get(geoms, k)), jnp.zeros(3, xpos.dtype))
        center = total / (stop - start).astype(xpos.dtype)

        def widen(k: Index, radius: Array) -> Array:
            offset = get(xpos, get(geoms, k)) - center
            return jnp.maximum(radius, jnp.sqrt(dot(offset, offset)) + get(radii, get(geoms, k)))

        return put(spheres, jnp.append(center, loop(start, stop, widen, jnp.zeros((), xpos.dtype))), cluster)

    spans = np.column_stack([used, starts[:-1], starts[1:]]).astype(np.int32)
    xpos, radii = lax.stop_gradient((xpos, radii))
    return Bounds(xpos, radii, over(spans, enclose, lax.empty((2 * tree.nv, 4), xpos.dtype)))


def over_candidates(plan: Plan, bounds: Bounds, visit: Callable[[Index, T], T], carry: T) -> T:
    """Runs `carry = visit(k, carry)` for each position in `plan.rows` whose run is not ruled out."""
    if (plan.runs[:, 3] < 0).all():
        return loop(0, len(plan.rows), visit, carry)

    def run(start: Index, stop: Index, geom: Index, cluster: Index, carry: T) -> T:
        sphere = get(bounds.clusters, jnp.maximum(cluster, 0))
        offset = get(bounds.centers, geom) - sphere[:3]
        near = (cluster < 0) | (dot(offset, offset) <= (get(bounds.radii, geom) + sphere[3]) ** 2)
        return when(near, lambda carry: loop(start, stop, visit, carry), carry)

    return over(plan.runs, run, carry)
