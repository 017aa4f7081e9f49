"""Brings URDF's versions and other simulators' dialects into one form, and names what is not used."""

import collections
import re
from collections.abc import Iterator
from typing import NamedTuple

from pallas_sim.rigid.loading.urdf.document import Element

_NEWEST = (1, 2)
_DRAKES_NAMES = ("drake:joint", "drake:capsule", "drake:ellipsoid")

# Slips in files that PyBullet ships: the attributes, and a pattern whose first group is what is meant.
_SLIPS = (
    (("lower", "upper"), re.compile(r"\A(-?\d+\.\d+)\.\Z")),  # -1.57.
    (("xyz", "rpy", "scale"), re.compile(r"\A(\S+ \S+ (\S+)) \2\Z")),  # 1 1 1 1
    (("xyz", "rpy"), re.compile(r"\A\$\(optenv \w+ ([^)]+)\)\Z")),  # $(optenv NAME 0 0 1)
)


class _Words(NamedTuple):
    """What an element may have that is either read or cannot change the motion."""

    attributes: str = ""
    once: str = ""  # children of which only the first counts
    many: str = ""
    harmless: str = ""  # children whose content does not matter


_VALUE = _Words(attributes="value")
_VOCABULARY = {
    "robot": _Words(
        attributes="name version",
        many="link joint transmission drake:collision_filter_group",
        harmless="material mujoco gazebo ros2_control sensor frame",
    ),
    "link": _Words(attributes="name type", once="inertial contact", many="collision", harmless="visual"),
    "inertial": _Words(once="origin mass inertia"),
    "origin": _Words(attributes="xyz rpy quat_xyzw"),
    "mass": _VALUE,
    "inertia": _Words(attributes="ixx ixy ixz iyy iyz izz"),
    "collision": _Words(
        attributes="name",
        once="origin geometry contact_coefficients drake:proximity_properties",
        harmless="material verbose",
    ),
    "geometry": _Words(
        attributes="name", once="box cylinder sphere capsule ellipsoid plane mesh", harmless="material"
    ),
    "box": _Words(attributes="size"),
    "cylinder": _Words(attributes="radius length"),
    "capsule": _Words(attributes="radius length"),
    "sphere": _Words(attributes="radius"),
    "ellipsoid": _Words(attributes="a b c"),
    "plane": _Words(attributes="normal"),
    "mesh": _Words(attributes="filename scale", harmless="drake:declare_convex"),
    "contact": _Words(once="lateral_friction"),
    "lateral_friction": _VALUE,
    "contact_coefficients": _Words(attributes="mu"),
    "drake:proximity_properties": _Words(once="drake:mu_dynamic"),
    "drake:mu_dynamic": _VALUE,
    "joint": _Words(
        attributes="name type dont_collapse",
        once="origin parent child axis limit dynamics mimic",
        harmless="calibration safety_controller",
    ),
    "parent": _Words(attributes="link"),
    "child": _Words(attributes="link"),
    "axis": _Words(attributes="xyz"),
    "limit": _Words(attributes="lower upper effort velocity"),
    "dynamics": _Words(attributes="damping friction"),
    "mimic": _Words(attributes="joint multiplier offset"),
    # Efforts are given at the joint, so a reduction alone changes nothing.
    "transmission": _Words(
        attributes="name type", many="joint actuator", harmless="type mechanicalReduction"
    ),
    "transmission/joint": _Words(
        attributes="name", harmless="hardwareInterface mechanicalReduction role offset"
    ),
    "actuator": _Words(
        attributes="name",
        once="drake:gear_ratio drake:rotor_inertia",
        harmless="hardwareInterface mechanicalReduction role",
    ),
    "drake:gear_ratio": _VALUE,
    "drake:rotor_inertia": _VALUE,
    "drake:collision_filter_group": _Words(
        attributes="name ignore", many="drake:member drake:ignored_collision_filter_group"
    ),
    "drake:member": _Words(attributes="link"),
    "drake:ignored_collision_filter_group": _Words(attributes="name"),
}

# Most of <gazebo> and of MuJoCo's <compiler> is about plugins, looks and files. These parts are physics.
_GAZEBO_PHYSICS = "mu1 mu2 kp kd dampingFactor springStiffness gravity turnGravityOff static joint collision"
_COMPILER_PHYSICS = "boundmass boundinertia settotalmass inertiafromgeom"


def read_version(robot: Element, notes: list[str]) -> tuple[int, int]:
    text = robot.attributes.get("version", "1.0").strip()
    if not (match := re.fullmatch(r"(\d{1,9})\.(\d{1,9})", text)):
        notes.append(f"version={text!r} of <robot> is not of the form 1.2, so the file is read as URDF 1.0")
        return 1, 0
    version = int(match[1]), int(match[2])
    if not (1, 0) <= version <= _NEWEST:
        raise robot.error(f"this is URDF version {text}, but only versions 1.0 to 1.2 are known")
    return version


def translate(robot: Element, version: tuple[int, int], notes: list[str]) -> None:
    """Rewrites the document in place."""
    quaternions = []
    for element in robot.descendants():
        if element.tag in _DRAKES_NAMES:
            element.tag = element.tag.removeprefix("drake:")
        _mend_slips(element, notes)
        if version < (1, 1) and element.attributes.pop("quat_xyzw", None) is not None:
            quaternions.append(element)
    if quaternions:
        notes.append(
            f"quat_xyzw ({_where(quaternions)}) is ignored, as in ROS, because the file is URDF 1.0; "
            'write version="1.1" in <robot>'
        )
    declared = {link.attributes.get("name") for link in robot.all("link")}
    parents = {joint.first("parent").attributes.get("link") for joint in robot.all("joint")}
    if "world" in parents - declared:  # Drake has it built in
        robot.children.insert(0, Element("link", {"name": "world"}, robot.path, robot.line))


def _mend_slips(element: Element, notes: list[str]) -> None:
    for names, slip in _SLIPS:
        for name in names:
            if match := slip.match(element.attributes.get(name, "")):
                element.attributes[name] = match[1]
                notes.append(f"{name}={match[0]!r} on line {element.line} is read as {match[1]!r}")


def note_unused(robot: Element, notes: list[str]) -> None:
    places = collections.defaultdict(list)
    for what, element in (*_unknown(robot, _VOCABULARY["robot"]), *_foreign_physics(robot)):
        places[what].append(element)
    if places:
        listed = "".join(f"\n  - {what} ({_where(elements)})" for what, elements in places.items())
        notes.append(f"these are not used, so the robot may move otherwise than its author meant:{listed}")


def _unknown(element: Element, words: _Words) -> Iterator[tuple[str, Element]]:
    for name in element.attributes:
        if name == "concave":  # PyBullet's
            yield f"concave of <{element.tag}>; decompose=True comes close to it", element
        elif name not in words.attributes.split() and not name.startswith(("xmlns", "xsi:")):
            yield f"{name} of <{element.tag}>", element
    counted: list[str] = []
    for child in element.children:
        if child.tag in words.once.split():
            if child.tag in counted or (counted and element.tag == "geometry"):
                yield f"a further <{child.tag}> in <{element.tag}>", child
                continue
            counted.append(child.tag)
        if child.tag in counted or child.tag in words.many.split():
            yield from _unknown(child, _VOCABULARY.get(f"{element.tag}/{child.tag}", _VOCABULARY[child.tag]))
        elif child.tag not in words.harmless.split():
            yield f"<{child.tag}> in <{element.tag}>", child


def _foreign_physics(robot: Element) -> Iterator[tuple[str, Element]]:
    for gazebo in robot.all("gazebo"):
        yield from (
            (f"<{x.tag}> in <gazebo>", x) for x in gazebo.children if x.tag in _GAZEBO_PHYSICS.split()
        )
    compiler = robot.first("mujoco").first("compiler")
    yield from (
        (f"{x} of <compiler>", compiler) for x in compiler.attributes if x in _COMPILER_PHYSICS.split()
    )


def _where(elements: list[Element]) -> str:
    return f"line {elements[0].line}" + (f" and {len(elements) - 1} more" if len(elements) > 1 else "")
