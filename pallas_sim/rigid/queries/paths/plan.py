"""The result of a search, and the faults of a problem that rule one out."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ds

from pallas_sim.geometry.quaternions import conjugate, quat_mul, renormalized, rotate
from pallas_sim.pytree import Struct, static
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import BALL, FREE
from pallas_sim.rigid.queries.frames import Configuration
from pallas_sim.rigid.queries.paths.linkage import Request, addresses, free_address, tree_of
from pallas_sim.rigid.queries.paths.scene import Problem, joint_ranges
from pallas_sim.rigid.smooth.kinematics import kinematics

# Parts of its range by which a joint may be outside that. A start may be simulated, with soft limits.
_START_OVERSHOOT, _GOAL_OVERSHOOT = 1e-2, 1e-4
_SETTLING = 0.01  # m or rad by which a joint that is not planned may differ between the start and the goal


class Reason(enum.IntEnum):
    FOUND = 0
    START_COLLIDES = 1
    GOAL_COLLIDES = 2
    START_OUT_OF_RANGE = 3
    GOAL_OUT_OF_RANGE = 4
    NOT_PLANNED = 5
    NOT_FINITE = 6
    NO_PATH = 7
    TOO_LONG = 8


_SENTENCES = {
    Reason.FOUND: "found a path of {count} waypoints",
    Reason.START_COLLIDES: "at the start, {first} collides with {second}",
    Reason.GOAL_COLLIDES: "at the goal, {first} collides with {second}",
    Reason.START_OUT_OF_RANGE: "at the start, {joint} is outside its range",
    Reason.GOAL_OUT_OF_RANGE: "at the goal, {joint} is outside its range",
    Reason.NOT_PLANNED: (
        "the goal moves {joint}, which is not planned; give it the start's value, or list the joints to plan "
        "with joints=, so that the goal's other values do not count"
    ),
    Reason.NOT_FINITE: "the start or the goal is not finite, or the margin is no distance",
    Reason.NO_PATH: "no path was found; there may be none, or it takes more iterations or a smaller margin",
    Reason.TOO_LONG: "the path has more than {room} waypoints; allow more with waypoints=",
}


class Plan(Struct):
    """What `plan_path` found. Shapes are those of one problem.

    Attributes:
        found: () whether there is a path.
        qpos: (waypoints, nq) the start, the corners of the path and the goal, and then the goal again until
            the end. The planned joints move on straight lines between them. With no path, every row is the
            start.
        count: () how many waypoints the path has, with the start and the goal, or 0.
        reason: () why there is no path, or 0. It is 1 if the start collides, 2 if the goal does, 3 and 4 if
            they are outside a joint's range, 5 if the goal moves a joint that is not planned, 6 for a number
            that is not finite, 7 if the search gave up, and 8 if the path has too many waypoints.
        geom: (2,) for the reasons 1 and 2, the numbers of two geoms that collide, or else -1.
        joint: () for the reasons 3 to 5, the number of the joint, or else -1.
        joints: the numbers of the joints that were planned, in the order in which they were given.
        held: for each held object, the number of its body and that of the body that holds it.
    """

    found: Array
    qpos: Array
    count: Array
    reason: Array
    geom: Array
    joint: Array
    joints: tuple[int, ...] = static()
    held: tuple[tuple[int, int], ...] = static()

    def explain(self, system: System) -> str:
        """Says in words why there is no path, with the names of the geoms or the joint at fault.

        Args:
            system: the model for which the plan was made.

        Returns:
            One sentence. For a batch, a line that counts the paths, and then one for each problem without.
        """
        reason, geom, joint, count = map(np.asarray, (self.reason, self.geom, self.joint, self.count))

        def sentence(k: tuple[int, ...]) -> str:
            first, second = (_called(system, "geom", number) for number in geom[k])
            culprits = {"first": first, "second": second, "joint": _called(system, "joint", joint[k])}
            return _SENTENCES[Reason(reason[k])].format(count=count[k], room=self.qpos.shape[-2], **culprits)

        if not reason.ndim:
            return sentence(())
        lines = [f"problem {', '.join(map(str, k))}: {sentence(tuple(k))}" for k in np.argwhere(reason)]
        return "\n".join([f"found {reason.size - len(lines)} of {reason.size} paths", *lines])


def _called(system: System, kind: str, number: int) -> str:
    if number < 0:
        return ""
    if name := system.names(kind)[number]:
        return f"{kind} {name!r}"
    source = system.topology.source
    body = system.names("body")[(source.geom_bodyid if kind == "geom" else source.jnt_bodyid)[number]]
    return f"{kind} {number}" + (f" of body {body!r}" if body else "")


class Fault(NamedTuple):
    reason: Array
    joint: Array


def _out_of_range(request: Request, system: System, values: Array, overshoot: float) -> Array:
    low, high = joint_ranges(request, system)
    return (values < low - overshoot * (high - low)) | (values > high + overshoot * (high - low))


def _unplanned_changes(request: Request, start: Array, goal: Array) -> tuple[np.ndarray, Array]:
    """The joint of each coordinate, and whether the goal moves it though it is neither planned nor held."""
    source = request.topology.source
    joints = np.searchsorted(source.jnt_qposadr, np.arange(source.nq), side="right") - 1
    counts = ~np.isin(joints, request.joints) & request.is_default
    for body, _ in request.held:
        counts &= ~tree_of(source, body)[source.jnt_bodyid[joints]]
    kinds, place = source.jnt_type[joints], np.arange(source.nq) - source.jnt_qposadr[joints]
    is_quaternion = (kinds == BALL) | ((kinds == FREE) & (place >= 3))  # whose sign means nothing
    change = jnp.minimum(jnp.abs(goal - start), jnp.where(is_quaternion, jnp.abs(goal + start), jnp.inf))
    return joints, (change > _SETTLING) & counts


def first_fault(request: Request, problem: Problem, system: System) -> Fault:
    """Of those that need no test for collisions."""
    start, goal = problem.start.qpos[...], problem.goal[...]
    first, last = start[addresses(request)], goal[addresses(request)]
    joints, is_moved = _unplanned_changes(request, start, goal)
    faults = {
        Reason.NOT_PLANNED: (joints, is_moved),
        Reason.GOAL_OUT_OF_RANGE: (
            request.joints,
            _out_of_range(request, system, last, _GOAL_OVERSHOOT) & (last != first),
        ),
        Reason.START_OUT_OF_RANGE: (request.joints, _out_of_range(request, system, first, _START_OVERSHOOT)),
    }
    reason, joint = jnp.int32(Reason.FOUND), jnp.int32(-1)
    for kind, (numbers, is_at_fault) in faults.items():
        culprit = jnp.max(jnp.where(is_at_fault, np.array(numbers, np.int32), -1))
        reason, joint = jnp.where(culprit >= 0, int(kind), reason), jnp.where(culprit >= 0, culprit, joint)
    numbers = [start, last, problem.margin, *(problem.start.mocap or ())]
    is_finite = jnp.all(jnp.stack([jnp.all(jnp.isfinite(x)) for x in numbers])) & (problem.margin >= 0)
    return Fault(
        reason=jnp.where(is_finite, reason, int(Reason.NOT_FINITE)), joint=jnp.where(is_finite, joint, -1)
    )


def with_held(held: tuple[tuple[int, int], ...], item: tuple[Array, Configuration], system: System) -> Array:
    """A qpos in which each held object has the place in its holder that it has in the start."""
    qpos, start = item
    before, after = (kinematics(system, x, start.mocap) for x in (start.qpos, qpos))
    for body, holder in held:
        turn = quat_mul(after.xquat[holder], conjugate(before.xquat[holder]))
        pos = after.xpos[holder] + rotate(turn, before.xpos[body] - before.xpos[holder])
        quat = renormalized(quat_mul(turn, before.xquat[body]))
        qpos = qpos.at[ds(free_address(system.topology.source, body), 7)].set(jnp.concatenate([pos, quat]))
    return qpos
