"""A bound on how far any point of one link, seen from another, strays from its chord in a straight motion.

The point's curve is the parabola through its first, middle and last places, and a remainder. The parabola
strays from the chord most at the middle, where that is measured. The remainder is bounded by the third
derivative.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.quaternions import axis_angle, conjugate, quat_mul, renormalized, rotate
from pallas_sim.geometry.vectors import dot
from pallas_sim.kernels import Index, empty, indexed, over_numbered, row, with_row
from pallas_sim.rigid.queries.paths.linkage import Axis, Chain, Linkage, Span
from pallas_sim.rigid.queries.paths.scene import Scene, length
from pallas_sim.rigid.smooth.kinematics import Pose, empty_poses, identity

_REMAINDER = 3**0.5 / 216  # the most of |t (t - 1/2) (t - 1)| / 3! from 0 to 1


class _Jerk(NamedTuple):
    """At a distance r from a link's origin, the third derivative is at most `at_origin + turn**3 r`."""

    at_origin: Array
    turn: Array  # the sum of the angles by which the chain's hinges turn


def _link_poses(linkage: Linkage, scene: Scene, point: Array) -> Pose:
    joints, point = scene.joints, indexed(point)

    def place(j: Index, axis: Axis, poses: Pose) -> Pose:
        parent, amount = row(poses, axis.parent), point[j] / joints.lever[j]
        angle, travel = jnp.where(axis.is_hinge != 0, amount, 0), jnp.where(axis.is_hinge != 0, 0, amount)
        pos = parent.pos + rotate(parent.quat, joints.offset[j] + travel * joints.axis[j])
        quat = renormalized(quat_mul(parent.quat, axis_angle(joints.axis[j], angle)))
        return with_row(poses, j + 1, Pose(pos=pos, quat=quat))

    room = with_row(empty_poses(len(point) + 1, point.dtype), 0, identity(point.dtype))
    return over_numbered(linkage.axes, place, room)


def _jerks(linkage: Linkage, scene: Scene, first: Array, last: Array) -> _Jerk:
    """For each chain, in a motion that takes unit time.

    A point's position is a sum of the chain's segments, each turned by the hinges before it. The k-th
    derivative of such a product of rotations is at most the k-th power of the sum of their rates.
    """
    joints, (first, last) = scene.joints, indexed((first, last))

    def lengthen(k: Index, chain: Chain, jerks: _Jerk) -> _Jerk:
        j, before = chain.axis, row(jerks, chain.before)
        is_hinge = linkage.axes[j].is_hinge != 0
        change = jnp.abs(last[j] - first[j]) / joints.lever[j]
        angle, travel = jnp.where(is_hinge, change, 0), jnp.where(is_hinge, 0, change)
        drawn_out = jnp.where(is_hinge, 0, jnp.maximum(jnp.abs(first[j]), jnp.abs(last[j])))
        # A joint's axis passes through the origin of its child, so on the way up it turns its own segment.
        turn = before.turn + jnp.where(chain.is_upward != 0, angle, 0)
        of_segment = turn**2 * (turn * (length(joints.offset[j]) + drawn_out) + 3 * travel)
        return with_row(
            jerks, k + 1, _Jerk(at_origin=before.at_origin + of_segment, turn=before.turn + angle)
        )

    zeros = jnp.zeros(len(linkage.chains) + 1, first.dtype)
    return over_numbered(linkage.chains, lengthen, _Jerk(at_origin=zeros, turn=zeros))


def _sag_of_parabola(first: Pose, middle: Pose, last: Pose, radius: Array) -> Array:
    """For all points of a ball, which has these poses."""
    of_center = length(first.pos + last.pos - 2 * middle.pos) / 2
    # A rotation is quadratic in its quaternion, which bounds its second difference.
    before, after = first.quat - middle.quat, last.quat - middle.quat
    return of_center + radius * (length(before + after) + (dot(before, before) + dot(after, after)) / 2)


def follow_links(
    linkage: Linkage, scene: Scene, first: Array, last: Array
) -> tuple[tuple[Pose, Pose], Array]:
    """The links' poses at two points, and the sag of each span in the motion between them."""
    poses = [_link_poses(linkage, scene, point) for point in (first, (first + last) / 2, last)]
    jerks = _jerks(linkage, scene, first, last)

    def bound(k: Index, span: Span, sags: Array) -> Array:
        ball, jerk = row(scene.links, span.second), row(jerks, span.chain)

        def seen(poses: Pose) -> Pose:
            viewer, link = row(poses, span.first), row(poses, span.second)
            offset, back = link.pos + rotate(link.quat, ball.center) - viewer.pos, conjugate(viewer.quat)
            return Pose(pos=rotate(back, offset), quat=quat_mul(back, link.quat))

        remainder = _REMAINDER * (jerk.at_origin + jerk.turn**3 * ball.reach)
        return sags.at[k].set(
            _sag_of_parabola(seen(poses[0]), seen(poses[1]), seen(poses[2]), ball.radius) + remainder
        )

    return (poses[0], poses[2]), over_numbered(
        linkage.spans, bound, empty((len(linkage.spans),), first.dtype)
    )
