"""Puts a robot together, with the ground and the pairs that must not collide."""

import dataclasses
import itertools
import numbers
import pathlib
from typing import Any
from xml.sax.saxutils import quoteattr

import mujoco
import numpy as np

from pallas_sim.rigid.loading.urdf import mechanism
from pallas_sim.rigid.loading.urdf.document import Element, read_document
from pallas_sim.rigid.loading.urdf.geoms import Shaper
from pallas_sim.rigid.loading.urdf.inertias import repair_inertias
from pallas_sim.rigid.loading.urdf.paths import Packages, make_finder
from pallas_sim.rigid.loading.urdf.robot import Link, read_links


@dataclasses.dataclass(frozen=True)
class Choices:
    """The keywords of `rigid.read_urdf`."""

    floating: bool | None
    ground: bool
    actuators: str | None
    kp: float | None
    packages: Packages
    self_collision: bool
    visuals: bool
    max_hull_vertices: int | None

    def __post_init__(self) -> None:
        for name in ("floating", "ground", "self_collision", "visuals"):
            if getattr(self, name) not in (True, False, *[None] * (name == "floating")):
                raise TypeError(f"{name} is {getattr(self, name)!r}; it should be True or False")
        if self.actuators not in (None, "position", "motor"):
            raise ValueError(f'actuators is {self.actuators!r}; choose "position", "motor" or None')
        if self.kp is not None and self.actuators != "position":
            raise ValueError('kp is the gain of position actuators; also pass actuators="position"')
        if self.kp is not None and not (isinstance(self.kp, numbers.Real) and 0 < self.kp < np.inf):
            raise ValueError(f"kp is {self.kp!r}; it should be one positive number")
        most = self.max_hull_vertices
        if most is not None and not (isinstance(most, numbers.Integral) and most >= 4):
            raise ValueError(f"max_hull_vertices is {most!r}; it should be a whole number, at least 4")


def build_spec(path: pathlib.Path, choices: Choices) -> tuple[Any, list[str]]:
    """The MjSpec, and a note for each thing that had to be changed or left out."""
    notes: list[str] = []
    robot = read_document(path)
    links, extension = read_links(robot, notes), robot.first("mujoco")
    mechanism.set_base(links, choices.floating)
    repair_inertias(links, notes)
    spec, joints = _empty_spec(robot, notes), mechanism.scalar_joints(links, notes)
    bodies = mechanism.add_bodies(spec, links, mechanism.start_positions(joints))
    mechanism.add_mimics(spec, joints)

    finder = make_finder(path, choices.packages, extension.first("compiler").attributes.get("meshdir"))
    shaper = Shaper(spec, robot, finder, notes)
    for link, body in bodies.items():
        shaper.add_collisions(body, link, conaffinity=int(choices.self_collision))
    for mesh in spec.meshes:
        mesh.maxhullvert = choices.max_hull_vertices or -1
    if choices.ground:
        spec.worldbody.add_geom(name="ground", type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 1))

    model = compiled(spec, path)
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    if choices.self_collision:
        _exclude_neighbors(spec, model, data)
    if choices.ground:
        _stand_on_ground(spec, model, data)
    if choices.actuators:
        mechanism.add_actuators(spec, model, joints, choices.actuators, choices.kp)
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


def _exclude_neighbors(spec: Any, model: Any, data: Any) -> None:
    """Shapes are drawn overlapping where links join, and a hull is larger than its mesh.

    So two parts never collide if they overlap at the start, or if no other shape lies between them in the
    tree. A part is some links that are fixed to each other.
    """
    geoms = np.flatnonzero(model.geom_type != mujoco.mjtGeom.mjGEOM_PLANE)
    weld = model.body_weldid
    part, pairs = weld[model.geom_bodyid[geoms]], set()
    for child in set(part.tolist()) - {0}:
        parent = weld[model.body_parentid[child]]
        while parent and parent not in part:
            parent = weld[model.body_parentid[parent]]
        if model.jnt_type[model.body_jntadr[child]] != mujoco.mjtJoint.mjJNT_FREE:
            pairs.add((int(parent), child))
    centers, radii = data.geom_xpos[geoms], model.geom_rbound[geoms]
    near = np.linalg.norm(centers[:, None] - centers[None], axis=2) < radii[:, None] + radii[None]
    for i, j in np.argwhere(near & (part[:, None] < part[None])):
        if mujoco.mj_geomDistance(model, data, geoms[i], geoms[j], 1e-3, None) < -1e-6:
            pairs.add((int(part[i]), int(part[j])))
    for a, b in sorted(pairs):
        if a == 0 or a != weld[model.body_parentid[b]]:  # MuJoCo's own filter has the others
            members = (np.unique(model.geom_bodyid[geoms[part == x]]) for x in (a, b))
            for first, second in itertools.product(*members):
                spec.add_exclude(bodyname1=model.body(first).name, bodyname2=model.body(second).name)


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
