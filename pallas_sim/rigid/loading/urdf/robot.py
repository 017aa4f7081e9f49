"""What a URDF says about a robot: a tree of links, in SI units."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from pallas_sim.rigid.loading.urdf.document import Element

SCALAR_JOINTS = ("revolute", "continuous", "prismatic")
_JOINTS = (*SCALAR_JOINTS, "fixed", "floating", "planar", "spherical", "universal")
_FARTHEST = 1e10  # in place of an infinite limit


class Origin(NamedTuple):
    pos: np.ndarray
    turn: Rotation

    def then(self, inner: "Origin") -> "Origin":
        return Origin(self.pos + self.turn.apply(inner.pos), self.turn * inner.turn)

    def as_attributes(self) -> dict[str, np.ndarray]:
        return {"pos": self.pos, "quat": np.roll(self.turn.as_quat(), 1)}


def origin_of(element: Element) -> Origin:
    origin = element.first("origin")
    pos = origin.numbers("xyz", 3, (0, 0, 0))
    if "quat_xyzw" not in origin.attributes:
        return Origin(pos, Rotation.from_euler("xyz", origin.numbers("rpy", 3, (0, 0, 0))))
    if "rpy" in origin.attributes:
        raise origin.error("this <origin> has both rpy and quat_xyzw; remove one")
    return Origin(pos, Rotation.from_quat(origin.direction("quat_xyzw", (0, 0, 0, 1))))


class Mimic(NamedTuple):
    joint: str
    multiplier: float
    offset: float


@dataclasses.dataclass
class Joint:
    name: str
    type: str
    origin: Origin
    axis: np.ndarray = dataclasses.field(default_factory=lambda: np.array([1.0, 0, 0]))
    range: tuple[float, float] | None = None
    effort: float | None = None
    damping: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(1))  # one, or one for each axis
    friction: float = 0
    armature: float = 0  # the inertia of its rotor, as the joint feels it
    mimic: Mimic | None = None


def leader_of(joint: Joint, joints: dict[str, Joint]) -> Mimic:
    """How a joint follows the first of its chain of mimics, which may be itself."""
    lead = Mimic(joint=joint.name, multiplier=1, offset=0)
    for _ in joints:  # the chain may be a circle
        if not (step := joints[lead.joint].mimic):
            break
        lead = Mimic(
            joint=step.joint,
            multiplier=lead.multiplier * step.multiplier,
            offset=lead.offset + lead.multiplier * step.offset,
        )
    return lead


@dataclasses.dataclass(eq=False)
class Link:
    name: str
    element: Element
    mass: float
    center: np.ndarray  # (3,) of mass
    inertia: np.ndarray  # (3, 3) about that, along the link's axes
    joint: Joint  # to the parent; the root is fixed to the world
    parent: "Link | None" = None
    weighed_by_shape: bool = False  # whether its collision shapes give its mass instead

    @property
    def moves(self) -> bool:
        link = self
        while link.parent is not None and link.joint.type == "fixed":
            link = link.parent
        return link.joint.type != "fixed"


def read_links(robot: Element, version: tuple[int, int], notes: list[str]) -> list[Link]:
    """Depth first, and children in the order of their joints in the file."""
    links = {name: _link(name, element) for name, element in _by_name(robot, "link").items()}
    if not links:
        raise robot.error("this <robot> has no <link>")
    children = collections.defaultdict(list)
    for name, element in _by_name(robot, "joint").items():
        parent, child = (_named_link(element.first(end), links, name) for end in ("parent", "child"))
        if child.parent is not None:
            raise element.error(
                f"link {child.name!r} is the child of both {child.joint.name!r} and {name!r}, but a URDF is "
                "a tree; remove one, and close the loop with an equality in the result of rigid.read_urdf"
            )
        child.parent, child.joint = parent, _joint(name, element, version, notes)
        children[parent].append(child)

    roots = [link for link in links.values() if link.parent is None]
    if len(roots) > 1:
        names = ", ".join(repr(link.name) for link in roots[:5])
        raise roots[1].element.error(
            f"no joint connects the links {names}; join them, or remove the spare ones"
        )
    ordered = []
    while roots:
        ordered.append(roots.pop())
        roots += children[ordered[-1]][::-1]
    if len(ordered) < len(links):
        lost = min(set(links.values()) - set(ordered), key=lambda link: link.element.line)
        raise lost.element.error(f"the joints above link {lost.name!r} form a loop, but a URDF is a tree")
    _add_rotors(robot, [link.joint for link in ordered], notes)
    return ordered


def _by_name(robot: Element, tag: str) -> dict[str, Element]:
    found: dict[str, Element] = {}
    for element in robot.all(tag):
        if (earlier := found.setdefault(name := element.text("name"), element)) is not element:
            raise element.error(f"there is already a {tag} named {name!r}, on line {earlier.line}")
    return found


def _named_link(end: Element, links: dict[str, Link], joint: str) -> Link:
    if (name := end.text("link")) not in links:
        raise end.error(f"the {end.tag} of joint {joint!r} is {name!r}, but there is no such <link>")
    return links[name]


def _link(name: str, element: Element) -> Link:
    inertial = element.first("inertial")
    (center, turn), tensor = origin_of(inertial), inertial.first("inertia")
    inertia = np.array([[tensor.number("i" + "".join(sorted(a + b)), 0) for a in "xyz"] for b in "xyz"])
    mass = inertial.first("mass").number("value") if inertial.all("mass") else 0.0
    fixed = Joint(name, "fixed", Origin(np.zeros(3), Rotation.identity()))
    return Link(name, element, mass, center, turn.as_matrix() @ inertia @ turn.as_matrix().T, fixed)


def _joint(name: str, element: Element, version: tuple[int, int], notes: list[str]) -> Joint:
    kind = element.text("type").lower()
    joint = Joint(name=name, type="spherical" if kind == "ball" else kind, origin=origin_of(element))
    if joint.type not in _JOINTS:
        raise element.error(f"joint {name!r} has the type {joint.type!r}; URDF has {', '.join(_JOINTS)}")
    if joint.type == "fixed":
        return joint
    _read_dynamics(joint, element.first("dynamics"))
    if joint.type in (*SCALAR_JOINTS, "planar"):
        axis = element.first("axis")
        if not axis.numbers("xyz", 3, (1, 0, 0)).any():
            raise axis.error(f"the axis of joint {name!r} is zero; give it a direction")
        joint.axis = axis.direction("xyz", (1, 0, 0))

    limit, mimic = element.first("limit"), element.first("mimic")
    if joint.type not in SCALAR_JOINTS:
        if limit.attributes.keys() & {"lower", "upper"} or mimic.attributes:
            notes.append(f"joint {name!r} is {joint.type}, so its <limit> or <mimic> is not used")
        return joint
    effort = limit.number("effort", 0)
    joint.effort = effort if 0 < effort < np.inf else None  # exporters write 0 for "not given"
    if effort < 0:
        notes.append(f"the effort of joint {name!r} is left unlimited, as {effort:g} is negative")
    if element.all("mimic"):
        joint.mimic = Mimic(
            joint=mimic.text("joint"),
            multiplier=mimic.number("multiplier", 1),
            offset=mimic.number("offset", 0),
        )
    if joint.type != "continuous":
        joint.range = _range(joint, limit, version, notes)
    return joint


def _read_dynamics(joint: Joint, dynamics: Element) -> None:
    # Drake gives a planar joint one damping for each of its axes.
    has_three = joint.type == "planar" and len(dynamics.attributes.get("damping", "").split()) == 3
    joint.damping = dynamics.numbers("damping", 3 if has_three else 1, (0,))
    joint.friction = dynamics.number("friction", 0)
    if min(*joint.damping, joint.friction) < 0:
        raise dynamics.error(f"the damping and friction of joint {joint.name!r} cannot be negative")


def _range(
    joint: Joint, limit: Element, version: tuple[int, int], notes: list[str]
) -> tuple[float, float] | None:
    missing = [end for end in ("lower", "upper") if not limit.attributes.get(end, "").strip()]
    if len(missing) == 2:
        if not joint.mimic:  # else its leader bounds it
            notes.append(
                f"joint {joint.name!r} is left unlimited, as it is {joint.type} but has no lower or upper"
            )
        return None
    # Before version 1.2 a missing bound means zero.
    default = np.inf if version >= (1, 2) else 0
    if missing and default:
        notes.append(f"joint {joint.name!r} is left with no {missing[0]} limit, which URDF 1.2 requires")
    lower = max(limit.number("lower", -default), -_FARTHEST)
    upper = min(limit.number("upper", default), _FARTHEST)
    if lower < upper:
        return lower, upper
    notes.append(f"joint {joint.name!r} is left unlimited, as its range from {lower:g} to {upper:g} is empty")
    return None


def _add_rotors(robot: Element, joints: list[Joint], notes: list[str]) -> None:
    """From Drake's tags. A rotor behind a gear acts as its inertia times the square of the ratio."""
    by_name = {joint.name: joint for joint in joints if joint.type in SCALAR_JOINTS}
    for transmission in robot.all("transmission"):
        driven = [by_name.get(x.attributes.get("name", "")) for x in transmission.all("joint")]
        for actuator in transmission.all("actuator"):
            rotor = actuator.first("drake:rotor_inertia")
            if (inertia := rotor.number("value", 0)) < 0:
                raise rotor.error("the inertia of a rotor cannot be negative")
            if len(driven) == 1 and driven[0] is not None:
                driven[0].armature += inertia * actuator.first("drake:gear_ratio").number("value", 1) ** 2
            elif inertia:
                notes.append(
                    f"the rotor_inertia on line {rotor.line} is not used, "
                    "as its transmission does not drive exactly one joint that turns or slides"
                )
