"""One problem as numbers: the links and their geoms as they are at the start, and the space to search.

A link's frame has the world's axes at the start, and its origin on its joint. The world's origin is that of
the first joint, so float32 is as accurate wherever the robot is.

A *point* of the search is how far each chosen joint is from its start, times the joint's lever. So all its
coordinates are in m, and a length bounds roughly how far the robot's surface moves.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.quaternions import rotate
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.vectors import TINY, root
from pallas_sim.kernels import Index, Table, empty, indexed, loop_down, over_numbered, row, with_row
from pallas_sim.rigid.collision import broad_phase
from pallas_sim.rigid.model import variants
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import MESH, PLANE, table
from pallas_sim.rigid.queries.frames import Configuration
from pallas_sim.rigid.queries.paths.linkage import Axis, Linkage, Part, Request, addresses, ties
from pallas_sim.rigid.smooth.kinematics import Pose, Poses, attached, local_kinematics

_LEAST_LEVER = 0.6  # of the longest. With its true lever a wrist would spin freely, in long and costly edges


class Problem(NamedTuple):
    start: Configuration
    goal: Array  # (nq,)
    margin: Array


class Joints(NamedTuple):
    offset: Array  # (n, 3) of the link's origin from its parent's
    axis: Array  # (n, 3)
    lever: Array  # (n,) in m for each unit of the joint


class Parts(NamedTuple):
    pos: Array  # (m, 3) in its link, of the centre of a box around it
    quat: Array  # (m, 4)
    half: Array  # (m, 3) of that box
    radius: Array  # (m,) of a ball about that centre
    origin: Array  # (m, 3) the geom's own, in the box's frame
    size: Array  # (m, 3) as geom_size
    kind: Array  # (m,) int32
    shape: Array  # (m,) int32, its row in the tables of shapes


class Links(NamedTuple):
    """A ball around each link's parts."""

    center: Array  # (n + 1, 3)
    radius: Array  # (n + 1,)
    reach: Array  # (n + 1,) the farthest that a part is from the link's origin


class Space(NamedTuple):
    """The start is at zero."""

    goal: Array  # (n,)
    # (n,) each: the ends of the range that is sampled. Coupled joints go from the first to the second.
    low: Array
    high: Array
    size: Array  # () the length of that box's diagonal


class Scene(NamedTuple):
    joints: Joints
    parts: Parts
    links: Links
    space: Space
    margin: Array
    rounding: Array  # () a bound on the error of a distance, in m


def length(vector: Array) -> Array:
    return root(jnp.sum(vector * vector))


def _joint_frames(linkage: Linkage, system: System, poses: Poses) -> tuple[Array, Array]:
    """The origins of the links, (n + 1, 3), and the axes of their joints."""

    def place(j: Index, axis: Axis, frames: tuple[Array, Array]) -> tuple[Array, Array]:
        pos, quat = row(poses.joints, axis.joint)
        origins = frames[0].at[j + 1].set(pos + rotate(quat, system.jnt_pos[axis.joint]))
        return origins, frames[1].at[j].set(rotate(quat, system.jnt_axis[axis.joint]))

    count, dtype = len(linkage.axes), poses.xpos.dtype
    room = jnp.zeros((count + 1, 3), dtype), empty((count, 3), dtype)
    origins, axes = over_numbered(linkage.axes, place, room)
    return origins.at[0].set(origins[1]), axes


def _mesh_boxes(source: Source) -> Table:
    """(shapes, 2, 3): the centre and the half-widths of a box around each shape, as parts of its size.

    A mesh's size is taken about its centre of mass, which can leave much room on one side.
    """
    kinds, meshes, sizes = (source.shapes(name) for name in ("geom_type", "geom_dataid", "geom_size"))
    boxes = np.tile([[0.0], [1.0]], (max(len(kinds), 1), 1, 3))
    for shape in np.flatnonzero(kinds == MESH):
        points = source.vertices_of(meshes[shape]) / np.maximum(sizes[shape], TINY)[None]
        low, high = points.min(axis=0), points.max(axis=0)
        boxes[shape] = (low + high) / 2, (high - low) / 2
    return table(boxes, float)


def _parts(linkage: Linkage, system: System, poses: Poses, origins: Array) -> Parts:
    halves, radii = indexed((broad_phase.bounding_boxes(system), broad_phase.bounding_radii(system)))
    boxes = _mesh_boxes(system.topology.source).astype(origins.dtype)

    def describe(k: Index, part: Part, parts: Parts) -> Parts:
        local = Pose(pos=system.geom_pos[part.geom], quat=system.geom_quat[part.geom])
        pos, quat = attached(poses, system.topology.geom_bodyid[part.geom], local)
        shape = variants.shape_number(system, part.geom)
        center, half = boxes[shape] * halves[part.geom][None]
        one = Parts(
            pos=pos - origins[part.link] + rotate(quat, center),
            quat=quat,
            half=half,
            radius=jnp.minimum(radii[part.geom] + length(center), length(half)),
            origin=-center,
            size=system.geom_size[part.geom],
            kind=variants.geom_type(system, part.geom),
            shape=shape,
        )
        return with_row(parts, k, one)

    count, real = max(len(linkage.parts), 1), origins.dtype
    vectors, numbers = jnp.zeros((count, 3), real), jnp.zeros(count, jnp.int32)
    room = Parts(
        pos=vectors,
        quat=jnp.zeros((count, 4), real),
        half=vectors,
        radius=jnp.zeros(count, real),
        origin=vectors,
        size=vectors,
        kind=numbers,
        shape=numbers,
    )
    return over_numbered(linkage.parts, describe, room)


def _links(linkage: Linkage, parts: Parts) -> Links:
    def enclose(k: Index, part: Part, links: Links) -> Links:
        """The smallest ball around the one so far and the part's."""
        old, radius = row(links, part.link), parts.radius[k]
        offset = parts.pos[k] - old.center
        apart = length(offset)
        wide = jnp.maximum(jnp.maximum(old.radius, radius), (apart + old.radius + radius) / 2)
        share = jnp.clip((wide - old.radius) / jnp.where(apart > 0, apart, 1), 0, 1)
        is_first = old.radius < 0
        new = Links(
            center=old.center + offset * jnp.where(is_first, 1, share),
            radius=jnp.where(is_first, radius, wide),
            reach=jnp.maximum(old.reach, jnp.where(parts.kind[k] == PLANE, 0, length(parts.pos[k]) + radius)),
        )
        return with_row(links, part.link, new)

    zeros = jnp.zeros(len(linkage.axes) + 1, parts.pos.dtype)
    none = Links(center=jnp.zeros((len(zeros), 3), parts.pos.dtype), radius=zeros - 1, reach=zeros)
    return over_numbered(linkage.parts, enclose, none)


def _arms(linkage: Linkage, offsets: Array, reaches: Array) -> Array:
    """(n + 1,): how far each link, with all that it carries, can stretch from its origin by its hinges."""

    def add_to_parent(j: Index, arms: Array) -> Array:
        parent = linkage.axes[j].parent
        return arms.at[parent].set(jnp.maximum(arms[parent], length(offsets[j]) + arms[j + 1]))

    return loop_down(len(linkage.axes), add_to_parent, reaches)


def joint_ranges(request: Request, system: System) -> tuple[Array, Array]:
    """Of the chosen joints. They are infinite where there is no limit."""
    joints = np.array(request.joints)
    is_limited = np.isin(joints, request.topology.scalar_limits.columns.joint)
    low, high = (system.jnt_range[..., joints, k] for k in range(2))
    is_limited = np.broadcast_to(is_limited, low.shape)
    return jnp.where(is_limited, low, -jnp.inf), jnp.where(is_limited, high, jnp.inf)


def _space(
    request: Request, linkage: Linkage, problem: Problem, system: System, lever: Array, extent: Array
) -> Space:
    start, goal = problem.start.qpos[addresses(request)], problem.goal[addresses(request)]
    change = goal - start
    low, high = (end - start for end in joint_ranges(request, system))
    # With no limits, a hinge has half a turn beyond both ends, and a slide has room to go around everything.
    room = jnp.where(np.asarray(linkage.axes.columns.is_hinge, bool), np.pi, extent)
    low = jnp.where(jnp.isfinite(low), low, jnp.minimum(change, 0) - room)
    high = jnp.where(jnp.isfinite(high), high, jnp.maximum(change, 0) + room)

    is_direct = jnp.asarray(ties(request).any(axis=1))  # it stays between its start and its goal
    if request.is_default:  # a drawer, or a second robot, that has nowhere to go must not make way
        source = request.topology.source
        trees = source.dof_treeid[source.jnt_dofadr[list(request.joints)]]
        is_direct |= ~jnp.any((trees[:, None] == trees[None]) & (change != 0)[None], axis=1)
    low, high = jnp.where(is_direct, 0, low) * lever, jnp.where(is_direct, change, high) * lever
    return Space(goal=change * lever, low=low, high=high, size=length(high - low))


def make_scene(request: Request, linkage: Linkage, problem: Problem, system: System) -> Scene:
    poses = local_kinematics(system, Twofold(problem.start.qpos), problem.start.mocap)
    origins, axes = _joint_frames(linkage, system, poses)
    parts = _parts(linkage, system, poses, origins)
    links = _links(linkage, parts)
    offsets = indexed(origins[1:] - origins[np.asarray(linkage.axes.columns.parent)])
    arms = _arms(linkage, offsets, links.reach)

    longest = jnp.max(arms[1:])
    is_hinge = np.asarray(linkage.axes.columns.is_hinge, bool)
    lever = jnp.where(is_hinge & (longest > 0), jnp.maximum(arms[1:], longest * _LEAST_LEVER), 1)
    space = _space(request, linkage, problem, system, lever, extent=arms[0] + longest)
    # The planner's own arithmetic, and then the digits that qpos and the model's positions lack.
    own = 8 * (longest + jnp.max(jnp.abs(offsets)) + space.size)
    given = length(poses.in_world(origins[0])) + length(problem.start.qpos[addresses(request)] * lever)
    return Scene(
        joints=Joints(offset=offsets, axis=axes, lever=lever),
        parts=parts,
        links=links,
        space=space,
        margin=problem.margin,
        rounding=max(float(jnp.finfo(lever.dtype).eps), 1e-10) * (own + given),
    )
