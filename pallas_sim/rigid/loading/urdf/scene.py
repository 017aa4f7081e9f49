"""Puts a robot together, with its actuators and the ground."""

import contextlib
import pathlib
from typing import Any
from xml.sax.saxutils import quoteattr

import mujoco
import numpy as np

from pallas_sim.rigid.loading.urdf import actuators, dialects, mechanism
from pallas_sim.rigid.loading.urdf.choices import Choices
from pallas_sim.rigid.loading.urdf.document import Element, read_document
from pallas_sim.rigid.loading.urdf.exclusions import add_exclusions
from pallas_sim.rigid.loading.urdf.geoms import Shaper
from pallas_sim.rigid.loading.urdf.inertias import repair_inertias
from pallas_sim.rigid.loading.urdf.robot import Joint, Link, read_links


def build_spec(path: pathlib.Path, choices: Choices) -> tuple[Any, list[str]]:
    """The MjSpec, and a note for each thing that had to be changed or left out."""
    notes: list[str] = []
    robot = read_document(path)
    version = dialects.read_version(robot, notes)
    dialects.translate(robot, version, notes)
    dialects.note_unused(robot, notes)

    links = read_links(robot, version, notes)
    mechanism.set_base(links, choices.floating)
    repair_inertias(links, notes)
    joints = mechanism.scalar_joints(links, notes)

    spec = _empty_spec(robot, notes)
    bodies = mechanism.add_bodies(spec, links, mechanism.start_positions(joints))
    mechanism.add_mimics(spec, joints)
    shaper = Shaper(spec, robot, choices, notes)
    for link, body in bodies.items():
        shaper.add_collisions(body, link, link.element.all("collision"))
    if choices.ground:
        _keep_from_falling(shaper, bodies, notes)
        spec.worldbody.add_geom(name="ground", type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 1))

    # The rest depends on the starting pose and its inertias, which MuJoCo works out.
    model = compiled(spec, path)
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    mujoco.mj_comPos(model, data)
    if choices.self_collision:
        add_exclusions(spec, data, robot, bodies)
    if choices.ground:
        _stand_on_ground(spec, model, data)
    if choices.actuators == "motor":
        actuators.add_motors(spec, joints)
    if choices.actuators == "position":
        actuators.add_servos(spec, data, joints, choices.kp)
        _note_weak_joints(data, joints, notes)
    if choices.actuators:
        _note_limp_joints(links, notes)
    if choices.visuals:
        _add_visuals(shaper, bodies, notes)
    return spec, notes


def compiled(spec: Any, path: pathlib.Path) -> Any:
    try:
        return spec.compile()
    except ValueError as error:
        raise ValueError(
            f"{path} describes a robot that MuJoCo cannot compile: {str(error).strip()}"
        ) from None


def _empty_spec(robot: Element, notes: list[str]) -> Any:
    """With the <option> of a <mujoco> element, if the file has one."""
    extension = robot.first("mujoco")
    if others := sorted({child.tag for child in extension.children} - {"option", "compiler", "size"}):
        notes.append(f"of <mujoco>, only <option> and meshdir are read; these are not: {', '.join(others)}")

    def written(attributes: dict[str, str]) -> str:
        return " ".join(f"{name}={quoteattr(value)}" for name, value in attributes.items())

    option = extension.first("option")
    settings, flags = (
        written({"integrator": "implicitfast"} | option.attributes),
        option.first("flag").attributes,
    )
    try:
        spec = mujoco.MjSpec.from_string(
            f"<mujoco><option {settings}><flag {written(flags)}/></option></mujoco>"
        )
    except ValueError as error:
        raise option.error(str(error).strip()) from None
    spec.modelname = robot.attributes.get("name") or robot.path.stem
    spec.compiler.degree = False
    # Contacts are as soft as their links are light. At MuJoCo's default, a load creeps out of a gripper.
    spec.default.geom.solimp[:2] = 0.99, 0.995
    return spec


def _note_weak_joints(data: Any, joints: dict[str, Joint], notes: list[str]) -> None:
    """A real robot may have springs that its file leaves out, as Baxter does."""
    mujoco.mj_comVel(data.model, data)
    mujoco.mj_rne(data.model, data, 0, data.qfrc_bias)
    for name, joint in joints.items():
        weight = abs(data.joint(name).qfrc_bias[0])
        if joint.effort and not joint.mimic and weight > joint.effort + joint.friction:
            notes.append(
                f"joint {name!r} cannot hold its starting position: gravity takes an effort of {weight:.3g}, "
                f"and its <limit> allows {joint.effort:g}"
            )


def _note_limp_joints(links: list[Link], notes: list[str]) -> None:
    if limp := [repr(link.joint.name) for link in links if link.joint.type in ("spherical", "universal")]:
        notes.append(f"spherical and universal joints get no actuator: {', '.join(limp)}")


def _keep_from_falling(shaper: Shaper, bodies: dict[Link, Any], notes: list[str]) -> None:
    """Files that were made for kinematics alone have no collision shapes."""
    if not any(link.joint.type == "floating" for link in bodies) or shaper.spec.geoms:
        return
    for link, body in bodies.items():
        with contextlib.suppress(OSError, ValueError, ImportError):
            shaper.add_collisions(body, link, link.element.all("visual"))
    outcome = "its visual shapes collide instead" if shaper.spec.geoms else "it falls through the ground"
    notes.append(f"the robot has no <collision>, so {outcome}")


def _stand_on_ground(spec: Any, model: Any, data: Any) -> None:
    """Raises whatever floats until it is just clear of the ground."""
    ground, roots = model.geom("ground").id, model.body_rootid[model.geom_bodyid]
    for root in model.jnt_bodyid[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE]:
        heights = [
            mujoco.mj_geomDistance(model, data, ground, k, 1, None) for k in np.flatnonzero(roots == root)
        ]
        spec.body(model.body(root).name).pos[2] += max(1e-3 - min(heights, default=1), 0)


def _add_visuals(shaper: Shaper, bodies: dict[Link, Any], notes: list[str]) -> None:
    problems = [problem for link, body in bodies.items() for problem in shaper.add_visuals(body, link)]
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        notes.append(
            f"some visual shapes were left out, which changes no motion: {'; '.join(problems[:3])}{more}"
        )
