"""The bodies, joints, mimic couplings and actuators of a robot."""

from typing import Any

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from pallas_sim.rigid.loading.urdf.inertias import principal_axes
from pallas_sim.rigid.loading.urdf.robot import SCALAR_JOINTS, Joint, Link, Origin

Type = mujoco.mjtJoint
_FULL_EFFORT_AT = {"revolute": 0.04, "continuous": 0.04, "prismatic": 0.1}  # rad or m of error


def set_base(links: list[Link], floating: bool | None) -> None:
    """Frees or fixes the base. A root that is named "world", or holds a floating joint, is the world."""
    root, below = links[0], [link for link in links if link.parent is links[0]]
    holders = [link for link in below if link.joint.type == "floating"]
    mounts = ("fixed", "planar") if floating else ("fixed",)
    if not holders and root.name == "world" and len(below) == 1 and below[0].joint.type in mounts:
        holders = below
    if floating is not None:
        for link in holders or [root]:
            link.joint.type = "floating" if floating else "fixed"


def scalar_joints(links: list[Link], notes: list[str]) -> dict[str, Joint]:
    joints = {link.joint.name: link.joint for link in links if link.joint.type in SCALAR_JOINTS}
    for name, joint in joints.items():
        if joint.mimic and (joint.mimic.joint not in joints or joint.mimic.joint == name):
            notes.append(f"joint {name!r} is not coupled: {joint.mimic.joint!r} is no other joint that moves")
            joint.mimic = None
    for name, joint in joints.items():
        if _is_jammed(joint, joints):
            notes.append(f"joint {name!r} is left unlimited, as its range contradicts its <mimic>")
            joint.range = None
    return joints


def _is_jammed(joint: Joint, joints: dict[str, Joint]) -> bool:
    """Whether its range mostly misses where it is led. ROS ignores that range, so its sign is often wrong."""
    leader, multiplier, offset = joint, 1.0, 0.0
    for _ in joints:
        if leader.mimic:
            multiplier, offset = (
                multiplier * leader.mimic.multiplier,
                offset + multiplier * leader.mimic.offset,
            )
            leader = joints[leader.mimic.joint]
    if leader is joint or not joint.range or not leader.range:
        return False
    low, high = sorted(multiplier * end + offset for end in leader.range)
    shared = min(high, joint.range[1]) - max(low, joint.range[0])
    return shared < min(high - low, joint.range[1] - joint.range[0]) / 2


def start_positions(joints: dict[str, Joint]) -> dict[str, float]:
    """The nearest to zero within each joint's limits, and for a mimic joint what follows from that."""
    starts = {name: float(np.clip(0, *joint.range or (0, 0))) for name, joint in joints.items()}
    mimics = {name: joint.mimic for name, joint in joints.items() if joint.mimic}
    for _ in mimics:  # one may mimic another
        starts |= {name: x.multiplier * starts[x.joint] + x.offset for name, x in mimics.items()}
    return starts


def add_bodies(spec: Any, links: list[Link], starts: dict[str, float]) -> dict[Link, Any]:
    bodies, root = {}, links[0]
    for link in links:
        joint = link.joint
        if link is root and link.name == "world" and joint.type == "fixed":
            bodies[link] = spec.worldbody
            continue
        # A free joint must start from the world, and a fixed root is where the world is.
        is_free = joint.type == "floating" and (
            link is root or (link.parent is root and root.joint.type == "fixed")
        )
        parent = spec.worldbody if link.parent is None or is_free else bodies[link.parent]
        # MuJoCo's bodies are given where they start, so the joint's zero stays where the URDF has it.
        move = joint.axis * (starts[joint.name] if joint.type in SCALAR_JOINTS else 0)
        slides = joint.type == "prismatic"
        placed = joint.origin.then(Origin(move * slides, Rotation.from_rotvec(move * (not slides))))
        body = bodies[link] = parent.add_body(name=_body_name(link), **placed.as_attributes())
        if not link.weighed_by_shape:
            _set_inertial(body, link)
        if is_free:
            body.add_freejoint(name=joint.name if link is not root else _unused("floating_base", starts))
        elif joint.type in SCALAR_JOINTS:
            _add_scalar_joint(body, joint, starts[joint.name])
        elif joint.type != "fixed":
            _add_compound_joint(body, joint)
    return bodies


def _set_inertial(body: Any, link: Link) -> None:
    moments, axes = principal_axes(link.inertia)
    body.explicitinertial, body.mass, body.inertia = True, link.mass, moments
    body.ipos, body.iquat = Origin(link.center, Rotation.from_matrix(axes)).as_attributes().values()


def _body_name(link: Link) -> str:
    return "world_link" if link.name == "world" else link.name


def _unused(name: str, taken: Any) -> str:
    return _unused(name + "_", taken) if name in taken else name


def _add_scalar_joint(body: Any, joint: Joint, start: float) -> None:
    kind = Type.mjJNT_SLIDE if joint.type == "prismatic" else Type.mjJNT_HINGE
    added = body.add_joint(
        name=joint.name, type=kind, axis=joint.axis, ref=start, frictionloss=joint.friction
    )
    added.damping[0] = joint.damping
    if joint.range:
        added.range = joint.range
    if joint.effort:
        added.actfrcrange = -joint.effort, joint.effort


def _add_compound_joint(body: Any, joint: Joint) -> None:
    """A planar joint, or a floating one whose parent moves, as slides and a rotation."""
    if joint.type == "planar":
        first = np.eye(3)[np.abs(joint.axis).argmin()]
        first = first - joint.axis * (first @ joint.axis)
        slides, turn = [first, np.cross(joint.axis, first)], Type.mjJNT_HINGE
    else:
        slides, turn = list(np.eye(3)), Type.mjJNT_BALL
    for letter, axis in zip("xyz", slides):
        body.add_joint(name=f"{joint.name}_{letter}", type=Type.mjJNT_SLIDE, axis=axis)
    body.add_joint(name=joint.name, type=turn, axis=joint.axis)


def add_mimics(spec: Any, joints: dict[str, Joint]) -> None:
    for name, joint in joints.items():
        if joint.mimic:
            equality = spec.add_equality(
                name=name, type=mujoco.mjtEq.mjEQ_JOINT, name1=name, name2=joint.mimic.joint
            )
            equality.objtype = mujoco.mjtObj.mjOBJ_JOINT
            # The polynomial counts from the start positions, which already have the offset.
            equality.data[:5] = 0, joint.mimic.multiplier, 0, 0, 0
            equality.solref, equality.solimp = (2.5 * spec.option.timestep, 1), (0.95, 0.99, 0.001, 0.5, 2)


def add_actuators(spec: Any, model: Any, joints: dict[str, Joint], kind: str, kp: float | None) -> None:
    """One for each joint that mimics no other. `model` is the spec, compiled."""
    for name, joint in joints.items():
        if joint.mimic:
            continue
        actuator = spec.add_actuator(name=name, target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
        if kind == "motor":
            actuator.ctrlrange = (-joint.effort, joint.effort) if joint.effort else (0, 0)
            continue
        dof = model.joint(name).dofadr[0]
        # The inertia that the joint meets while the others are held, and while they are free.
        held, free = model.dof_M0[dof], 1 / model.dof_invweight0[dof]
        # Many files give no effort, or a huge one. The robot's weight at arm's length is then enough.
        enough = 9.81 * model.body_mass.sum() * (1 if joint.type == "prismatic" else model.stat.extent)
        gain = kp or min(joint.effort or enough, enough) / _FULL_EFFORT_AT[joint.type]
        actuator.set_to_position(kp=gain, kv=2 * np.sqrt(gain * min(held, 2 * free)))
        actuator.ctrlrange = joint.range or (0, 0)
        # The effort limit does not cut this part of the damping, which keeps the lightest link stable.
        actuator.damping[0] = spec.option.timestep * gain
