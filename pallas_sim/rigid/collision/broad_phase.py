"""Rules out pairs of geoms with bounding spheres, many at a time where it can.

The geoms of a tree, and those of a rigid link, each form a cluster with one bounding sphere. The pairs of
one geom with the members of a cluster form a run, which a single test can skip: an obstacle with a whole
robot, or a hand with all the capsules of a foot. A run with a tree is cut into a stretch for each link.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.colliders.shapes import Shape
from pallas_sim.geometry.vectors import dot, matvec, vecmat
from pallas_sim.kernels import Index, Records, Table, empty, indexed, loop, over, over_numbered, when
from pallas_sim.rigid.model.records import GeomPair
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import (
    BOX,
    CAPSULE,
    CYLINDER,
    ELLIPSOID,
    HFIELD,
    MESH,
    PLANE,
    SPHERE,
    geoms_of,
    table,
)
from pallas_sim.rigid.model.topology import Topology
from pallas_sim.rigid.model.variants import geom_types, own_rows

T = TypeVar("T")
_SHORTEST_RUN = 4  # below this, the test of the run costs about what it saves
_UNTESTED = np.array([[0, -1]])


class Run(NamedTuple):
    """The pairs of one geom with some members of one cluster."""

    start: Index  # its span of `Plan.order`
    stop: Index
    geom: Index
    cluster: Index  # -1 for a run with no test


class Plan(NamedTuple):
    """The order in which to visit the pairs of one combination of shapes."""

    order: Table
    runs: Records[Run]
    stretches: Records[Run]  # the parts of the runs, each with the members of one link
    spans: Table  # (runs, 2) of the stretches

    @property
    def tests(self) -> int:
        """How many tests of spheres it takes if nothing is near."""
        runs = self.runs.columns
        return int(np.where(runs.cluster < 0, runs.stop - runs.start, 1).sum())


def bounding_radii(system: System) -> Array:
    shape, size = geom_types(system), system.geom_size
    corner = jnp.sqrt(jnp.sum(jnp.where((shape == BOX)[:, None], size, 1) ** 2, axis=1))
    round_shape = size[:, 0] + jnp.where(shape == CAPSULE, size[:, 1], 0)
    radii = jnp.where(shape == PLANE, 0, jnp.where(shape == BOX, corner, round_shape))
    if (hulls := system.topology.hulls) is None:
        return radii
    stretch = jnp.max(size / own_rows(system, hulls.loaded_size.astype(size.dtype)), axis=1)
    for kind, radius in (
        (ELLIPSOID, jnp.max(size, axis=1)),
        (CYLINDER, jnp.hypot(size[:, 0], size[:, 1])),
        (MESH, own_rows(system, hulls.loaded_radius.astype(size.dtype)) * stretch),
        (HFIELD, jnp.sqrt(jnp.sum(bounding_boxes(system) ** 2, axis=1))),
    ):
        radii = jnp.where(shape == kind, radius, radii)
    return radii


def bounding_boxes(system: System) -> Array:
    """(ngeom, 3): the half-widths of a box about each geom's centre, along its own axes."""
    shape = geom_types(system)
    x, y, z = system.geom_size.T
    is_tube = (shape == CAPSULE) | (shape == CYLINDER)
    length = jnp.where(shape == CAPSULE, x + y, jnp.where(is_tube, y, jnp.where(shape == SPHERE, x, z)))
    halves = jnp.stack([x, jnp.where(is_tube | (shape == SPHERE), x, y), length], axis=1)
    if not len(system.hfield_size):
        return halves
    x, y, top, base = system.hfield_size[system.topology.geom_grid.columns.hfield].T
    return jnp.where((shape == HFIELD)[:, None], jnp.stack([x, y, jnp.maximum(top, base)], axis=1), halves)


def box_clearance(a: Shape, b: Shape) -> Array:
    """No more than the distance between two boxes: the widest gap along a face's normal."""
    cosines = jnp.abs(jnp.stack([vecmat(axis, b.mat) for axis in a.mat.T]))
    offset = b.pos - a.pos
    of_a = jnp.abs(vecmat(offset, a.mat)) - a.size - matvec(cosines, b.size)
    of_b = jnp.abs(vecmat(offset, b.mat)) - b.size - vecmat(a.size, cosines)
    return jnp.maximum(jnp.max(of_a), jnp.max(of_b))


def _memberships(tree: Topology) -> tuple[np.ndarray, np.ndarray]:
    """(ngeom,) each: the cluster of each geom's link, and that of its tree; -1 for what is in neither."""
    link = tree.geom_lastdof
    is_member = (link >= 0) & (tree.geom_type != PLANE)
    is_member &= np.isin(np.arange(tree.ngeom), geoms_of(tree.all_pairs))
    return np.where(is_member, link, -1), np.where(is_member, tree.nv + tree.dof_path[link, 0], -1)


def _runs(keys: np.ndarray, within: np.ndarray) -> tuple[np.ndarray, Records[Run]]:
    """The run of each pair, from its lone geom and its cluster. None crosses from one `within` to another."""
    _, run, lengths = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    keys = np.where((lengths[run] < _SHORTEST_RUN)[:, None] | (keys[:, 1:] < 0), _UNTESTED, keys)
    keys, run, lengths = np.unique(
        np.column_stack([within, keys]), axis=0, return_inverse=True, return_counts=True
    )
    stops = np.cumsum(lengths)
    return run, Records.from_columns(
        Run(start=stops - lengths, stop=stops, geom=keys[:, 1], cluster=keys[:, 2])
    )


def make_plan(tree: Topology, pairs: Records[GeomPair]) -> Plan:
    by_link, by_tree = _memberships(tree)
    geoms = geoms_of(pairs)
    in_one_tree = by_tree[pairs.columns.geom1] == by_tree[pairs.columns.geom2]
    clusters = np.where(in_one_tree[:, None], by_link[geoms], by_tree[geoms])
    memberships = np.concatenate([by_link, by_tree])
    sizes = np.append(np.bincount(memberships[memberships >= 0], minlength=2 * tree.nv), 0)
    larger = sizes[clusters].argmax(axis=1)
    each = np.arange(len(pairs))
    lone, cluster, link = geoms[each, 1 - larger], clusters[each, larger], by_link[geoms[each, larger]]
    # Planes have no bounding sphere, and explicit pairs have margins of their own.
    cluster[(tree.geom_type[pairs.columns.geom1] == PLANE) | (pairs.columns.explicit >= 0)] = -1
    run, runs = _runs(np.column_stack([lone, cluster]), np.zeros_like(lone))
    link[(cluster < 0) | (sizes[link] == sizes[cluster])] = -1
    stretch, stretches = _runs(np.column_stack([lone, link]), run)
    spans = np.searchsorted(stretches.columns.start, [runs.columns.start, runs.columns.stop])
    return Plan(
        order=table(np.argsort(stretch, kind="stable")), runs=runs, stretches=stretches, spans=table(spans.T)
    )


class Bounds(NamedTuple):
    """Spheres and boxes that hold the geoms with their margins and gaps."""

    centers: Array  # (ngeom, 3)
    radii: Array  # (ngeom,)
    axes: Array  # (ngeom, 3, 3) of the boxes
    halves: Array  # (ngeom, 3)
    clusters: Array  # (2 nv, 4) centre and radius; only the clusters of some run are set


class _Cluster(NamedTuple):
    number: Index
    start: Index  # its span of the list of all members
    stop: Index


def make_bounds(system: System, xpos: Array, xmat: Array, plans: list[Plan]) -> Bounds:
    tree, dtype = system.topology, xpos.dtype
    margin = system.opt.o_margin / 2 if tree.override else system.geom_margin
    radii = bounding_radii(system) + margin + system.geom_gap
    halves = bounding_boxes(system) + jnp.maximum(margin + system.geom_gap, 0)[:, None]
    xpos, xmat, radii, halves = indexed(lax.stop_gradient((xpos, xmat, radii, halves)))

    tested = [runs.columns.cluster for plan in plans for runs in (plan.runs, plan.stretches)]
    used = np.setdiff1d(np.concatenate([[-1], *tested]), -1)
    by_link, by_tree = _memberships(tree)
    members = [np.flatnonzero((by_link == cluster) | (by_tree == cluster)) for cluster in used]
    starts = np.cumsum([0, *map(len, members)])
    clusters = Records.from_columns(_Cluster(number=used, start=starts[:-1], stop=starts[1:]))
    geoms = table(np.concatenate([*members, [0]]))

    def enclose(cluster: _Cluster, spheres: Array) -> Array:
        total = loop(
            cluster.start, cluster.stop, lambda k, total: total + xpos[geoms[k]], jnp.zeros(3, dtype)
        )
        center = total / (cluster.stop - cluster.start).astype(dtype)

        def widen(k: Index, radius: Array) -> Array:
            offset = xpos[geoms[k]] - center
            return jnp.maximum(radius, jnp.sqrt(dot(offset, offset)) + radii[geoms[k]])

        radius = loop(cluster.start, cluster.stop, widen, jnp.zeros((), dtype))
        return spheres.at[cluster.number].set(jnp.append(center, radius))

    spheres = over(clusters, enclose, empty((2 * tree.nv, 4), dtype))
    return Bounds(centers=xpos, radii=radii, axes=xmat, halves=halves, clusters=spheres)


def _may_meet(run: Run, bounds: Bounds) -> Array:
    """By the geom's sphere, and then by its box, which is far tighter for a table or a rail."""
    sphere = bounds.clusters[jnp.maximum(run.cluster, 0)]
    offset = bounds.centers[run.geom] - sphere[:3]

    def by_box(_: Array) -> Array:
        outside = jnp.maximum(jnp.abs(vecmat(offset, bounds.axes[run.geom])) - bounds.halves[run.geom], 0)
        return dot(outside, outside) <= sphere[3] ** 2

    def by_both(_: Array) -> Array:
        is_near = dot(offset, offset) <= (bounds.radii[run.geom] + sphere[3]) ** 2
        return when(is_near, by_box, is_near)

    return when(run.cluster >= 0, by_both, jnp.bool(True))


def over_candidates(plan: Plan, bounds: Bounds, visit: Callable[[Index, T], T], carry: T) -> T:
    """Runs `carry = visit(k, carry)` for each position in `plan.order` whose run is not ruled out."""
    if (plan.runs.columns.cluster < 0).all():
        return loop(0, len(plan.order), visit, carry)

    def pairs_of(run: Run, carry: T) -> T:
        return when(_may_meet(run, bounds), lambda carry: loop(run.start, run.stop, visit, carry), carry)

    def stretches_of(k: Index, run: Run, carry: T) -> T:
        def each(carry: T) -> T:
            return loop(
                plan.spans[k, 0], plan.spans[k, 1], lambda j, x: pairs_of(plan.stretches[j], x), carry
            )

        return when(_may_meet(run, bounds), each, carry)

    if (plan.stretches.columns.cluster < 0).all():
        return over(plan.runs, pairs_of, carry)
    return over_numbered(plan.runs, stretches_of, carry)
