"""What a URDF says about a robot: a tree of links, in SI units."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from pallas_sim.rigid.loading.urdf.document import Element

SCALAR_JOINTS = ("revolute", "continuous", "prismatic")
_JOINTS = (*SCALAR_JOINTS, "fixed", "floating", "planar")


class Origin(NamedTuple):
    pos: np.ndarray
    turn: Rotation

    def then(self, inner: "Origin") -> "Origin":
        return Origin(self.pos + self.turn.apply(inner.pos), self.turn * inner.turn)

    def as_attributes(self) -> dict[str, np.ndarray]:
        return {"pos": self.pos, "quat": np.roll(self.turn.as_quat(), 1)}


def origin_of(element: Element) -> Origin:
    origin = element.first("origin")
    return Origin(
        origin.numbers("xyz", 3, (0, 0, 0)), Rotation.from_euler("xyz", origin.numbers("rpy", 3, (0, 0, 0)))
    )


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
    damping: float = 0
    friction: float = 0
    mimic: Mimic | None = None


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


def read_links(robot: Element, notes: list[str]) -> list[Link]:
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
        child.parent, child.joint = parent, _joint(name, element, notes)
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


def _joint(name: str, element: Element, notes: list[str]) -> Joint:
    joint = Joint(name, element.text("type").lower(), origin_of(element))
    if joint.type not in _JOINTS:
        raise element.error(f"joint {name!r} has the type {joint.type!r}; URDF has {', '.join(_JOINTS)}")
    if joint.type in ("fixed", "floating"):
        return joint
    axis = element.first("axis").numbers("xyz", 3, (1, 0, 0))
    if not axis.any():
        raise element.first("axis").error(f"the axis of joint {name!r} is zero; give it a direction")
    limit, dynamics = element.first("limit"), element.first("dynamics")
    joint.axis, effort = axis / np.linalg.norm(axis), limit.number("effort", 0)
    joint.effort = effort if 0 < effort < np.inf else None  # exporters write 0 for "not given"
    joint.damping, joint.friction = (dynamics.number(what, 0) for what in ("damping", "friction"))
    if min(joint.damping, joint.friction) < 0:
        raise dynamics.error(f"the damping and friction of joint {name!r} cannot be negative")
    if joint.type in ("revolute", "prismatic") and {"lower", "upper"} & limit.attributes.keys():
        lower, upper = np.clip([limit.number("lower", 0), limit.number("upper", 0)], -1e10, 1e10).tolist()
        if lower < upper:
            joint.range = lower, upper
        else:
            notes.append(
                f"joint {name!r} is left unlimited, as its range from {lower:g} to {upper:g} is empty"
            )
    for mimic in element.all("mimic")[: joint.type in SCALAR_JOINTS]:
        joint.mimic = Mimic(mimic.text("joint"), mimic.number("multiplier", 1), mimic.number("offset", 0))
    return joint
