"""The shapes of a URDF that are not meshes, as the attributes of MuJoCo's geoms."""

from typing import Any

import mujoco
import numpy as np

from pallas_sim.rigid.loading.urdf.document import Element

Geom = mujoco.mjtGeom
_SHAPES = ("box", "cylinder", "sphere", "capsule", "ellipsoid", "plane", "mesh")
_POINT_RADIUS = 1e-6  # m; MuJoCo takes no size of zero
_THINNEST = 1e-3  # of its width, for a plate, a disc or a line


def shape_of(element: Element) -> Element:
    """The shape in a <collision> or a <visual>."""
    shapes = [child for child in element.first("geometry").children if child.tag != "material"]
    if not shapes or shapes[0].tag not in _SHAPES:
        raise element.error(f"<{element.tag}> needs a <geometry> with a {', '.join(_SHAPES[:-1])} or mesh")
    return shapes[0]


def has_volume(shape: Element) -> bool:
    return shape.tag == "mesh" or (shape.tag != "plane" and _half_sizes(shape).min() > 0)


def primitive(shape: Element) -> dict[str, Any] | None:
    """None for a shape with no size at all, which files use as a placeholder. A sphere is then a point."""
    if shape.tag == "plane":
        return {"type": Geom.mjGEOM_PLANE, "size": (0, 0, 1)}
    size = _half_sizes(shape)
    if shape.tag == "sphere" or (shape.tag == "capsule" and size[0] > 0 and size[1] == 0):
        return {"type": Geom.mjGEOM_SPHERE, "size": (size[0] or _POINT_RADIUS, 0, 0)}
    if not size.any():
        return None
    size = np.where(size > 0, size, _THINNEST * size.max())
    return {"type": getattr(Geom, f"mjGEOM_{shape.tag.upper()}"), "size": np.pad(size, (0, 3 - len(size)))}


def _half_sizes(shape: Element) -> np.ndarray:
    if shape.tag == "box":
        size = shape.numbers("size", 3) / 2
    elif shape.tag == "ellipsoid":
        size = np.array([shape.number(axis) for axis in "abc"])
    elif shape.tag == "sphere":
        size = np.array([shape.number("radius")])
    else:
        size = np.array([shape.number("radius"), shape.number("length") / 2])
    if size.min() < 0:
        raise shape.error(f"the size of a <{shape.tag}> cannot be negative")
    return size
