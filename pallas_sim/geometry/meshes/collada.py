"""COLLADA files. As in ROS, their unit counts and their up axis does not.

pycollada drops whatever refers to something broken, such as a shape whose material lacks its texture. So it
is given the geometry alone, and any error that it then meets is real damage.
"""

import contextlib
import io
import pathlib
from collections.abc import Callable
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from pallas_sim.geometry.meshes.mesh import Color, Mesh, Part, from_polygons
from pallas_sim.io.text import open_text

_GEOMETRY = ("library_geometries", "library_nodes", "library_visual_scenes", "scene")
_APPEARANCE = ("asset", "extra", "bind_material", "instance_light", "instance_camera", "lines", "linestrips")
_POLYGONS = ("triangles", "trifans", "tristrips", "polylist", "polygons")


def read_collada(path: pathlib.Path) -> list[Part]:
    try:
        import collada
    except ImportError as error:
        raise ImportError(f"reading {path} needs pycollada: pip install 'pallas-sim[rigid]'") from error
    with open_text(path) as file:
        text = file.read().lstrip()
    try:
        root = ElementTree.fromstring(text)
        unit = float(next(root.iterfind("{*}asset/{*}unit"), Element("")).get("meter", 1))
        colors = _colors(root)
        _keep_geometry(root)
        document = collada.Collada(io.BytesIO(ElementTree.tostring(root)))
        scene = document.scene or document.scenes[0]
        placed = [*scene.objects("geometry"), *(skin.geometry for skin in scene.objects("controller"))]
    except Exception as error:  # pycollada raises whatever a broken file happens to cause
        raise ValueError(f"it is not a valid DAE file: {error!r}") from None
    return [
        Part(
            mesh=_mesh(primitive).transformed(unit * np.asarray(instance.matrix, float)),
            color=colors.get((instance.original.id, primitive.material)),
        )
        for instance in placed
        for primitive in instance.original.primitives
        if primitive.vertex is not None
    ]


def _mesh(primitive: Any) -> Mesh:
    corners = primitive.vertex_index.ravel()
    counts = primitive.vcounts if hasattr(primitive, "vcounts") else np.full(len(corners) // 3, 3)
    return from_polygons(primitive.vertex, corners, counts)


def _colors(root: Element) -> dict[tuple[str, str | None], Color]:
    """The diffuse colours that can be found, by geometry and by its symbol for the material."""
    named = {f"#{element.get('id')}": element for element in root.iterfind(".//*[@id]")}
    colors: dict[tuple[str, str | None], Color] = {}
    for instance in root.iterfind(".//{*}instance_geometry"):
        for binding in instance.iterfind(".//{*}instance_material"):
            with contextlib.suppress(LookupError, ValueError):
                material = named[binding.attrib["target"]]
                effect = named[material.findall("{*}instance_effect")[0].attrib["url"]]
                red, green, blue = map(float, effect.findtext(".//{*}diffuse/{*}color", "").split()[:3])
                colors[instance.attrib["url"][1:], binding.get("symbol")] = red, green, blue, 1.0
    return colors


def _keep_geometry(root: Element) -> None:
    has_skin = root.find(".//{*}instance_controller") is not None
    _remove(root, lambda x: _tag(x) not in _GEOMETRY and not (has_skin and _tag(x) == "library_controllers"))
    curves = {f"#{geometry.get('id')}" for geometry in root.iterfind(".//{*}spline/..")}
    for element in root.iter():
        _remove(element, lambda x: _tag(x) in _APPEARANCE or x.get("url") in curves)
    for mesh in root.iterfind(".//{*}mesh"):
        _keep_positions(mesh)


def _keep_positions(mesh: Element) -> None:
    """Takes out the normals, colours and texture coordinates."""
    if mesh.find(".//{*}ph") is not None:
        raise ValueError("polygons with holes are not read; export the mesh as triangles")
    positions = mesh.findall("{*}vertices/{*}input[@semantic='POSITION']")[0]
    _remove(mesh.findall("{*}vertices")[0], lambda x: x is not positions)
    _remove(mesh, lambda x: _tag(x) == "source" and f"#{x.get('id')}" != positions.get("source"))
    _remove(mesh, lambda x: _tag(x) in _POLYGONS and x.get("count") == "0" and x.find("{*}p") is None)
    if "nan" in mesh.findtext("{*}source/{*}float_array", "").lower():  # pycollada would read 0
        raise ValueError("a vertex is not finite; repair the mesh and export it again")

    for polygons in (child for child in mesh if _tag(child) in _POLYGONS):
        inputs = polygons.findall("{*}input")
        corner = polygons.findall("{*}input[@semantic='VERTEX']")[0]
        last_offset = max(int(x.attrib["offset"]) for x in inputs)
        _remove(polygons, lambda x: _tag(x) == "input")
        # The indices of all inputs are interleaved. A second input at the last offset keeps their stride.
        polygons.extend([corner, Element(corner.tag, corner.attrib, offset=str(last_offset))])


def _tag(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _remove(parent: Element, is_unwanted: Callable[[Element], bool]) -> None:
    parent[:] = [child for child in parent if not is_unwanted(child)]
