"""The pairs of links that must not collide."""

import itertools
from collections.abc import Iterator
from typing import Any

import mujoco
import numpy as np

from pallas_sim.rigid.loading.urdf.document import Element
from pallas_sim.rigid.loading.urdf.robot import Link


def add_exclusions(spec: Any, data: Any, robot: Element, bodies: dict[Link, Any]) -> None:
    """`data` has the spec's compiled model, and its kinematics in the starting pose."""
    model = data.model
    ids = {link.name: model.body(body.name).id for link, body in bodies.items()}
    filtered = ((ids[a], ids[b]) for a, b in _filtered_links(robot) if a != b)
    for pair in sorted({tuple(sorted(pair)) for pair in (*_neighbors(model, data), *filtered)}):
        first, second = (model.body(k).name for k in pair)
        spec.add_exclude(bodyname1=first, bodyname2=second)


def _neighbors(model: Any, data: Any) -> Iterator[tuple[int, int]]:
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
    for a, b in pairs:
        if a == 0 or a != weld[model.body_parentid[b]]:  # MuJoCo's own filter has the others
            firsts, seconds = (np.unique(model.geom_bodyid[geoms[part == x]]).tolist() for x in (a, b))
            yield from itertools.product(firsts, seconds)


def _filtered_links(robot: Element) -> Iterator[tuple[str, str]]:
    """By Drake's groups of links, each of which names the groups that it does not collide with."""
    links = {link.text("name") for link in robot.all("link")}
    groups = [x for x in robot.all("drake:collision_filter_group") if x.attributes.get("ignore") != "true"]
    members = {group.text("name"): [x.text("link") for x in group.all("drake:member")] for group in groups}
    for group in groups:
        if missing := sorted(set(members[group.text("name")]) - links):
            raise group.error(f"this group has the member {missing[0]!r}, but there is no such <link>")
    for group in groups:
        for other in group.all("drake:ignored_collision_filter_group"):
            yield from itertools.product(members[group.text("name")], members.get(other.text("name"), ()))
