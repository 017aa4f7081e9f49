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
from pallas_sim.kernels import Index, choose, empty, indexed, loop, over, row, when, with_row
from pallas_sim.rigid.model.tables import PLANE, table
from pallas_sim.rigid.queries.paths.boxes import Box
from pallas_sim.rigid.queries.paths.linkage import Run
from pallas_sim.rigid.queries.paths.sag import follow_links
from pallas_sim.rigid.queries.paths.separation import CLEAR, Passage, World, separate
from pallas_sim.rigid.smooth.kinematics import Pose, identity

T = TypeVar("T")


class Placed(NamedTuple):
    """The parts' boxes at one end of a motion."""

    pos: Array  # (m, 3)
    mat: Array  # (m, 3, 3)


class Motion(NamedTuple):
    ends: tuple[Placed, Placed]
    # Along the world's axes, around the whole motion and half the margin.
    part_boxes: Box  # (m, 3) each
    link_boxes: Box  # (n + 1, 3) each
    sags: Array  # (spans,)


class Memory(NamedTuple):
    """What one test leaves for the next."""

    motion: Motion  # in which the world's own parts are placed already
    normals: Array  # (pairs, 3) the last direction that parted each pair, or zero


class Leeway(NamedTuple):
    """The least distance for each pair. A negative one takes from the room for rounding, then from a part."""

    at_ends: Array  # (pairs,) near the start and the goal
    between: Array  # (pairs,)
    grace: Array  # () how near that is


def _wanted(world: World) -> Array:
    """Pairs that are farther apart than this need no closer look."""
    return world.scene.margin + 4 * world.scene.rounding


def _ground_box(pos: Array, mat: Array) -> Box:
    """Around all that is under a plane."""
    is_level = (mat[0, 2] == 0) & (mat[1, 2] == 0) & (mat[2, 2] > 0)
    far = jnp.full(3, FAR, pos.dtype)
    return Box(low=-far, high=far.at[2].set(jnp.where(is_level, pos[2], FAR)))


def _with_part(world: World, k: Index, links: list[Pose], motion: Motion, may_be_plane: bool) -> Motion:
    """The motion with one part placed, by the poses of its link at the two ends."""
    parts, number, ends, boxes = world.scene.parts, world.linkage.parts[k].link, [], []
    for link, end in zip(links, motion.ends):
        pos = link.pos + rotate(link.quat, parts.pos[k])
        mat = quat_to_mat(quat_mul(link.quat, parts.quat[k]))
        ends.append(with_row(end, k, Placed(pos=pos, mat=mat)))
        boxes.append(Box.around(Shape(pos=pos, mat=mat, size=parts.half[k])))
    box = boxes[0].joined(boxes[1])
    if may_be_plane:
        box = choose(world.shape_of(k)[0] == PLANE, _ground_box(pos, mat), box)
    box = box.widened(motion.sags[number] + _wanted(world) / 2)
    return motion._replace(
        ends=(ends[0], ends[1]),
        part_boxes=with_row(motion.part_boxes, k, box),
        link_boxes=with_row(motion.link_boxes, number, row(motion.link_boxes, number).joined(box)),
    )


def _empty_boxes(count: int, dtype: np.dtype) -> Box:
    return indexed(Box(low=jnp.full((count, 3), FAR, dtype), high=jnp.full((count, 3), -FAR, dtype)))


def place(world: World, memory: Memory, first: Array, last: Array) -> Motion:
    poses, sags = follow_links(world.linkage, world.scene, first, last)

    def place_part(k: Index, motion: Motion) -> Motion:
        links = [row(end, world.linkage.parts[k].link) for end in poses]
        return _with_part(world, k, links, motion, may_be_plane=False)

    motion = memory.motion._replace(link_boxes=_empty_boxes(len(first) + 1, first.dtype), sags=sags)
    return over(table(np.flatnonzero(world.linkage.parts.columns.link)), place_part, motion)


def fresh_memory(world: World) -> Memory:
    linkage, dtype = world.linkage, world.scene.margin.dtype
    count = len(world.scene.parts.pos)

    def place_part(k: Index, motion: Motion) -> Motion:
        return _with_part(world, k, [identity(dtype)] * 2, motion, may_be_plane=True)

    def unplaced() -> Placed:
        return Placed(pos=empty((count, 3), dtype), mat=empty((count, 3, 3), dtype))

    motion = Motion(
        ends=(unplaced(), unplaced()),
        part_boxes=_empty_boxes(count, dtype),
        link_boxes=_empty_boxes(len(linkage.axes) + 1, dtype),
        sags=jnp.zeros(len(linkage.spans), dtype),
    )
    motion = over(table(np.flatnonzero(linkage.parts.columns.link == 0)), place_part, motion)
    return indexed(Memory(motion=motion, normals=jnp.zeros((max(len(linkage.first), 1), 3), dtype)))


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
    """Runs `carry = visit(pair, passage, carry)`, while `going`, for each pair that no boxes keep apart."""

    def try_run(run: Run, carry: T) -> T:
        own = row(motion.part_boxes, run.part)

        def try_pair(pair: Index, carry: T) -> T:
            second = world.linkage.second[pair]

            def look_closer(carry: T) -> T:
                passage = _passage(world, motion, run, second)
                is_near = passage.own.is_within(passage.swept, passage.sag + _wanted(world))
                return when(is_near, functools.partial(visit, pair, passage), carry)

            return when(going(carry) & own.meets(row(motion.part_boxes, second)), look_closer, carry)

        is_near = own.meets(row(motion.link_boxes, run.link))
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
