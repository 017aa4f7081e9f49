"""The bodies, joints and mimic couplings of a robot."""

from typing import Any

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from pallas_sim.rigid.loading.urdf.inertias import principal_axes
from pallas_sim.rigid.loading.urdf.robot import SCALAR_JOINTS, Joint, Link, Origin, leader_of

Type = mujoco.mjtJoint


def set_base(links: list[Link], floating: bool | None) -> None:
    """Frees or fixes the base. A root that is named "world", or holds a floating joint, is the world."""
    root, below = links[0], [link for link in links if link.parent is links[0]]
    holders = [link for link in below if link.joint.type == "floating"]
    mounts = ("fixed", "planar") if floating else ("fixed",)
    if not holders and root.name == "world" and len(below) == 1 and below[0].joint.type in mounts:
        holders = below
    if floating is not None:
        kind = "floating" if floating else "fixed"
        for link in holders or [root]:
            if link.joint.type != kind:
                link.joint = Joint(name=link.joint.name, type=kind, origin=link.joint.origin)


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
    lead = leader_of(joint, joints)
    leader = joints[lead.joint]
    if leader is joint or not joint.range or not leader.range:
        return False
    low, high = sorted(lead.multiplier * end + lead.offset for end in leader.range)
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
            name = joint.name if link is not root else _unused("floating_base", starts)
            _set_dynamics([body.add_freejoint(name=name)], joint)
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
    added = body.add_joint(name=joint.name, type=kind, axis=joint.axis, ref=start, armature=joint.armature)
    _set_dynamics([added], joint)
    if joint.range:
        added.range = joint.range
    if joint.effort:
        added.actfrcrange = -joint.effort, joint.effort


def _add_compound_joint(body: Any, joint: Joint) -> None:
    """A joint with several degrees of freedom. Its last rotation has its name, and the others a suffix."""
    x, y, z = np.eye(3)
    slide, hinge, ball = Type.mjJNT_SLIDE, Type.mjJNT_HINGE, Type.mjJNT_BALL
    in_plane = np.eye(3)[np.abs(joint.axis).argmin()]
    in_plane = in_plane - joint.axis * (in_plane @ joint.axis)
    parts = {
        "planar": [
            ("_x", slide, in_plane),
            ("_y", slide, np.cross(joint.axis, in_plane)),
            ("", hinge, joint.axis),
        ],
        "floating": [("_x", slide, x), ("_y", slide, y), ("_z", slide, z), ("", ball, x)],
        "spherical": [("", ball, x)],
        "universal": [("_x", hinge, x), ("", hinge, y)],
    }[joint.type]
    added = [body.add_joint(name=joint.name + suffix, type=kind, axis=axis) for suffix, kind, axis in parts]
    _set_dynamics(added, joint)


def _set_dynamics(added: list[Any], joint: Joint) -> None:
    for part, damping in zip(added, np.broadcast_to(joint.damping, len(added))):
        part.damping[0] = damping
        part.frictionloss = joint.friction


def add_mimics(spec: Any, joints: dict[str, Joint]) -> None:
    for name, joint in joints.items():
        if joint.mimic:
            equality = spec.add_equality(
                name=name, type=mujoco.mjtEq.mjEQ_JOINT, name1=name, name2=joint.mimic.joint
            )
            equality.objtype = mujoco.mjtObj.mjOBJ_JOINT
            # The polynomial counts from the start positions, which already have the offset.
            equality.data[:5] = 0, joint.mimic.multiplier, 0, 0, 0
            equality.solref = 2.5 * spec.option.timestep, 1
            equality.solimp = spec.default.geom.solimp
