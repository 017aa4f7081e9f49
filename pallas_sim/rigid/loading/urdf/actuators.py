"""Motors, and position servos that are stable at the model's time step.

The integrator applies a servo's stiffness explicitly. It applies the damping implicitly, but only after the
forces of contacts, limits and mimics have been found as though it were explicit. So a joint whose inertia is
small beside `timestep * damping` chatters as soon as anything constrains it. A light foot must still carry
the whole robot, so lower gains are no cure. Instead each servo has a rotor, as a real one does, with

    rotor inertia >= timestep * damping        and        damping >= 4 * timestep * stiffness.

The links only add to that inertia. So in every pose and under any constraint, each mode has a damping rate of
at most 1 / timestep and a frequency of at most 1 / (2 * timestep), well within what explicit steps allow.
"""

from typing import Any

import mujoco
import numpy as np

from pallas_sim.rigid.loading.urdf.robot import Joint, leader_of

Train = list[tuple[Joint, float]]  # a joint and those that mimic it, each with its speed relative to that one

_GRAVITY = 9.81  # m/s^2; the gains do not depend on the model's own
_FULL_EFFORT_AT = {"revolute": 0.04, "continuous": 0.04, "prismatic": 0.1}  # rad or m of error
_STUCK_AT = {"revolute": 0.01, "continuous": 0.01, "prismatic": 0.002}  # the same, against a steady load
_LONGEST_LAG = 0.03  # s, by which damping may delay a servo unless its own inertia needs more


def add_motors(spec: Any, joints: dict[str, Joint]) -> None:
    for joint in joints.values():
        if not joint.mimic:
            _add_actuator(spec, joint).ctrlrange = (-joint.effort, joint.effort) if joint.effort else (0, 0)


def add_servos(spec: Any, data: Any, joints: dict[str, Joint], kp: float | None) -> None:
    """One for each joint that mimics no other. `data` has the compiled spec in its starting pose."""
    timestep = spec.option.timestep
    for name, train in _trains(joints).items():
        joint = joints[name]
        stiffness = kp or _stiffness(data.model, joint, train)
        damping = max(_damping(data, joint, train, stiffness), 4 * timestep * stiffness)
        actuator = _add_actuator(spec, joint)
        actuator.set_to_position(kp=stiffness, kv=damping)
        actuator.ctrlrange = joint.range or (0, 0)
        actuator.armature = max(timestep * (damping + joint.damping[0]) - joint.armature, 0)

        # A coupling is as soft as its lighter side is light, so the mimics share a second such rotor.
        mimics = [(other, ratio) for other, ratio in train if other is not joint]
        for mimic, ratio in mimics:
            share = damping / (len(mimics) * ratio**2) if ratio else 0
            spec.joint(mimic.name).armature = max(timestep * (share + mimic.damping[0]), mimic.armature)


def _add_actuator(spec: Any, joint: Joint) -> Any:
    return spec.add_actuator(name=joint.name, target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)


def _trains(joints: dict[str, Joint]) -> dict[str, Train]:
    trains: dict[str, Train] = {name: [] for name, joint in joints.items() if not joint.mimic}
    for joint in joints.values():
        lead = leader_of(joint, joints)
        if lead.joint in trains:
            trains[lead.joint].append((joint, lead.multiplier))
    return trains


def _stiffness(model: Any, joint: Joint, train: Train) -> float:
    slides = joint.type == "prismatic"
    # Many files give no effort, or a huge one. The robot's weight at arm's length is then enough.
    enough = _GRAVITY * model.body_mass.sum() * (1 if slides else model.stat.extent)
    for_effort = min(joint.effort or enough, enough) / _FULL_EFFORT_AT[joint.type]

    lifted = _GRAVITY * model.body_subtreemass[model.joint(joint.name).bodyid[0]] if slides else 0
    friction = sum(abs(ratio) * other.friction for other, ratio in train)
    for_load = min(lifted + friction, joint.effort or np.inf) / _STUCK_AT[joint.type]

    for_damping = sum(ratio**2 * other.damping[0] for other, ratio in train) / _LONGEST_LAG
    return max(for_effort, for_load, for_damping)


def _damping(data: Any, joint: Joint, train: Train, stiffness: float) -> float:
    """Critical for what the servo moves while the others hold still, and more if it may carry the robot."""
    model = data.model
    inertia = sum(ratio**2 * model.dof_M0[model.joint(other.name).dofadr[0]] for other, ratio in train)
    critical = 2 * np.sqrt(stiffness * inertia)

    root = model.body_rootid[model.joint(joint.name).bodyid[0]]
    if model.body_dofnum[root] != 6:
        return critical
    # With a foot on the ground, an ankle swings the whole robot. That sway gets a damping ratio of a quarter.
    lever = np.linalg.norm(data.joint(joint.name).xanchor - data.subtree_com[root])
    swung = model.body_subtreemass[root] * (1 if joint.type == "prismatic" else lever**2)
    return max(critical, min(np.sqrt(stiffness * swung) / 2, _LONGEST_LAG * stiffness))
