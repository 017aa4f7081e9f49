"""The proof that a short straight motion of the joints is free along its whole length.

Seen from one geom, a point of another moves on a curve, which strays from its chord by at most the *sag*. So
the second geom stays within the sag of the convex hull of its first and its last placement, and a plane
between that hull and the first geom, with room for the sag, is the proof.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.colliders.shapes import FAR, Shape
from pallas_sim.geometry.quaternions import quat_mul, quat_to_mat, rotate
from pallas_sim.geometry.vectors import dot, vecmat
from pallas_sim.kernels import Index, choose, indexed, loop, over, row, when, with_row
from pallas_sim.rigid.model.tables import PLANE, table
from pallas_sim.rigid.queries.paths.linkage import Run
from pallas_sim.rigid.queries.paths.sag import follow_links
from pallas_sim.rigid.queries.paths.separation import CLEAR, Box, Passage, World, separate
from pallas_sim.rigid.smooth.kinematics import Pose, identity

T = TypeVar("T")


class Placed(NamedTuple):
    """The scene at one end of a motion."""

    pos: Array  # (m, 3) of the parts
    mat: Array  # (m, 3, 3)
    centers: Array  # (n + 1, 3) of the links' balls


class Motion(NamedTuple):
    ends: tuple[Placed, Placed]
    boxes: Box  # (m, 3) each, along the world's axes: around each part's whole motion, with half the margin
    sags: Array  # (spans,)


class Memory(NamedTuple):
    """What one test leaves for the next."""

    motion: Motion  # in which the world's own parts are placed already
    normals: Array  # (pairs, 3) the last direction that parted each pair, or zero


class Leeway(NamedTuple):
    """The least distance for each pair. If it is negative, the second part counts as that much smaller."""

    at_ends: Array  # (pairs,) near the start and the goal
    between: Array  # (pairs,)
    grace: Array  # () how near that is


def _wanted(world: World) -> Array:
    """Pairs that are farther apart than this need no closer look."""
    return world.scene.margin + 4 * world.scene.rounding


def _with_part(world: World, k: Index, links: list[Pose], sag: Array, motion: Motion) -> Motion:
    """The motion with one part placed, by the poses of its link at the two ends."""
    parts, ends, boxes = world.scene.parts, [], []
    for link, end in zip(links, motion.ends):
        pos = link.pos + rotate(link.quat, parts.pos[k])
        mat = quat_to_mat(quat_mul(link.quat, parts.quat[k]))
        ends.append(end._replace(pos=end.pos.at[k].set(pos), mat=end.mat.at[k].set(mat)))
        boxes.append(Box.around(Shape(pos=pos, mat=mat, size=parts.half[k])))
    room = jnp.where(world.shape_of(k)[0] == PLANE, FAR, sag + _wanted(world) / 2)
    box = boxes[0].joined(boxes[1]).widened(room)
    return motion._replace(ends=(ends[0], ends[1]), boxes=with_row(motion.boxes, k, box))


def place(world: World, memory: Memory, first: Array, last: Array) -> Motion:
    poses, sags = follow_links(world.linkage, world.scene, first, last)

    def place_part(k: Index, motion: Motion) -> Motion:
        link = world.linkage.parts[k].link
        return _with_part(world, k, [row(end, link) for end in poses], sags[link], motion)

    def with_balls(placed: Placed, poses: Pose) -> Placed:
        def place_ball(k: Index, centers: Array) -> Array:
            link = row(poses, k)
            return centers.at[k].set(link.pos + rotate(link.quat, world.scene.links.center[k]))

        return placed._replace(centers=loop(0, len(poses.pos), place_ball, placed.centers))

    motion = over(table(np.flatnonzero(world.linkage.parts.columns.link)), place_part, memory.motion)
    a, b = map(with_balls, motion.ends, poses)
    return motion._replace(ends=(a, b), sags=sags)


def fresh_memory(world: World) -> Memory:
    linkage, dtype = world.linkage, world.scene.margin.dtype
    count = len(world.scene.parts.pos)

    def room(*shape: int) -> Array:
        return indexed(jnp.zeros(shape, dtype))

    def place_part(k: Index, motion: Motion) -> Motion:
        return _with_part(world, k, [identity(dtype)] * 2, jnp.zeros((), dtype), motion)

    placed = Placed(pos=room(count, 3), mat=room(count, 3, 3), centers=room(len(linkage.axes) + 1, 3))
    boxes = Box(low=room(count, 3), high=room(count, 3))
    motion = Motion(ends=(placed, placed), boxes=boxes, sags=room(len(linkage.spans)))
    motion = over(table(np.flatnonzero(linkage.parts.columns.link == 0)), place_part, motion)
    return Memory(motion=motion, normals=room(max(len(linkage.first), 1), 3))


def _own_box(world: World, part: Index) -> Box:
    half, kind = world.scene.parts.half[part], world.shape_of(part)[0]
    box = Box(low=-half, high=half)
    if PLANE in world.linkage.kinds[0]:
        ground = Box(low=jnp.full(3, -FAR, half.dtype), high=jnp.array([FAR, FAR, 0], half.dtype))
        box = choose(kind == PLANE, ground, box)
    return box


def _seen_from(placed: Placed, first: Index, second: Index, size: Array) -> Shape:
    mat = placed.mat[first]
    axes = jnp.stack([vecmat(axis, placed.mat[second]) for axis in mat.T])
    return Shape(pos=vecmat(placed.pos[second] - placed.pos[first], mat), mat=axes, size=size)


def _passage(world: World, motion: Motion, run: Run, second: Index) -> Passage:
    a, b = (_seen_from(end, run.part, second, world.scene.parts.half[second]) for end in motion.ends)
    return Passage(
        first=run.part,
        second=second,
        ends=(a, b),
        own=_own_box(world, run.part),
        swept=Box.around(a).joined(Box.around(b)),
        sag=motion.sags[run.span],
    )


def over_near_pairs(
    world: World,
    motion: Motion,
    visit: Callable[[Index, Passage, T], T],
    going: Callable[[T], Array],
    carry: T,
) -> T:
    """Runs `carry = visit(pair, passage, carry)`, while `going`, for each pair that no bound keeps apart.

    The bounds are, in turn: the ball of the second part's link, boxes in the world, and the parts' own boxes.
    """

    def try_run(run: Run, carry: T) -> T:
        reach = motion.sags[run.span] + _wanted(world)

        def try_pair(pair: Index, carry: T) -> T:
            second = world.linkage.second[pair]

            def look_closer(carry: T) -> T:
                passage = _passage(world, motion, run, second)
                return when(
                    passage.own.is_within(passage.swept, reach),
                    functools.partial(visit, pair, passage),
                    carry,
                )

            return when(
                going(carry) & row(motion.boxes, run.part).meets(row(motion.boxes, second)),
                look_closer,
                carry,
            )

        a, b = (vecmat(end.centers[run.link] - end.pos[run.part], end.mat[run.part]) for end in motion.ends)
        track = Box(low=jnp.minimum(a, b), high=jnp.maximum(a, b))
        is_near = _own_box(world, run.part).is_within(track, world.scene.links.radius[run.link] + reach)
        return when(going(carry) & is_near, lambda carry: loop(run.start, run.stop, try_pair, carry), carry)

    return over(world.linkage.runs, try_run, carry)


def judge_motion(
    world: World, leeway: Leeway, memory: Memory, first: Array, last: Array
) -> tuple[Array, Memory]:
    """The verdict on the straight motion between two points."""
    motion = place(world, memory, first, last)
    is_at_end = jnp.bool(False)
    for end in (0, world.scene.space.goal):
        is_at_end |= jnp.maximum(dot(first - end, first - end), dot(last - end, last - end)) < leeway.grace**2

    def visit(pair: Index, passage: Passage, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        normals = carry[1]
        least = jnp.where(is_at_end, leeway.at_ends[pair], leeway.between[pair])
        verdict, normal = separate(world, passage, least, normals[pair])
        return verdict, normals.at[pair].set(normal)

    start = jnp.int32(CLEAR), memory.normals
    verdict, normals = over_near_pairs(world, motion, visit, lambda carry: carry[0] == CLEAR, start)
    return verdict, Memory(motion=motion, normals=normals)
