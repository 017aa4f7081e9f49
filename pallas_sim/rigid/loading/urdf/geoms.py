"""Gives the bodies their shapes."""

import pathlib
from typing import Any

import mujoco
import numpy as np

from pallas_sim.rigid.loading.urdf.document import Element
from pallas_sim.rigid.loading.urdf.meshes import Color, Mesh, joined, read_mesh
from pallas_sim.rigid.loading.urdf.paths import Finder
from pallas_sim.rigid.loading.urdf.robot import Link, origin_of

Geom, Inertia = mujoco.mjtGeom, mujoco.mjtMeshInertia
_HULL = "hull"  # in place of a colour, for all parts of a file together
_SHOWN, _HIDDEN = 2, 3  # groups, by MuJoCo's custom


class Shaper:
    """Adds geoms to the bodies of one MjSpec, reading each mesh once."""

    def __init__(self, spec: Any, robot: Element, finder: Finder, notes: list[str]) -> None:
        self.spec, self.finder, self.notes = spec, finder, notes
        visuals = [visual for link in robot.all("link") for visual in link.all("visual")]
        materials = [material for owner in (*visuals, robot) for material in owner.all("material")]
        self.materials = {x.attributes.get("name"): x for x in materials if x.all("color")}
        self.files: dict[pathlib.Path, dict[Color, Mesh]] = {}
        self.assets: dict[Any, str] = {}

    def add_collisions(self, body: Any, link: Link, **settings: Any) -> None:
        for k, element in enumerate(link.element.all("collision")):
            shape = _shape_of(element)
            if shape.tag == "mesh":
                name, scale = shape.text("filename"), _scale(shape)
                try:
                    path = self._read(name)
                except (FileNotFoundError, ValueError) as error:
                    raise type(error)(
                        str(shape.error(f"the collision mesh of link {link.name!r}: {error}"))
                    ) from None
                form = self._mesh((path, _HULL), joined(list(self.files[path].values())), scale)
            else:
                form = _primitive(shape)
            if form is None:
                self.notes.append(
                    f"a collision {shape.tag} of link {link.name!r} has no size, and was left out"
                )
            else:
                placed = origin_of(element).as_attributes()
                body.add_geom(name=f"{link.name}_collision_{k}", **form, **placed, **settings)

    def add_visuals(self, body: Any, link: Link) -> list[str]:
        """Returns what kept some from being added. The link's collision shapes then show in their place."""
        solid, problems = [geom for geom in body.geoms if geom.name.startswith(f"{link.name}_collision_")], []
        for element in link.element.all("visual"):
            try:
                for form, color in self._visual_forms(element):
                    placed = origin_of(element).as_attributes() | ({"rgba": color} if color else {})
                    body.add_geom(contype=0, conaffinity=0, density=0, group=_SHOWN, **form, **placed)
            except (OSError, ValueError, ImportError) as error:
                problems.append(f"link {link.name!r}: {str(error).partition('. It was looked')[0]}")
        for geom in solid:
            geom.group = _HIDDEN if link.element.all("visual") and not problems else 0
        return problems

    def _visual_forms(self, element: Element) -> list[tuple[dict[str, Any], Color]]:
        shape, material = _shape_of(element), element.first("material")
        material = (
            material
            if material.all("color")
            else self.materials.get(material.attributes.get("name"), material)
        )
        try:
            color: Color = tuple(material.first("color").numbers("rgba", 4).tolist())
        except ValueError:
            color = None
        if shape.tag != "mesh":
            forms = [(_primitive(shape), color)]
        else:
            path, scale = self._read(shape.text("filename")), _scale(shape)
            forms = [
                (self._mesh((path, own), part, scale), own or color) for own, part in self.files[path].items()
            ]
        return [(form, color) for form, color in forms if form is not None]

    def _read(self, name: str) -> pathlib.Path:
        if (path := self.finder.find(name)) not in self.files:
            self.files[path] = read_mesh(path)
        return path

    def _mesh(self, part: tuple[pathlib.Path, Any], mesh: Mesh, scale: np.ndarray) -> dict[str, Any] | None:
        if (key := (*part, *scale)) not in self.assets:
            if (mesh := mesh.scaled(scale)).area < 1e-12:
                return None
            mesh, self.assets[key] = mesh.solid(), f"{part[0].stem}_{len(self.assets)}"
            # A hull has a volume, which a link with no mass may need. Any other surface is at least a shell.
            inertia = Inertia.mjMESH_INERTIA_CONVEX if part[1] == _HULL else Inertia.mjMESH_INERTIA_SHELL
            asset = self.spec.add_mesh(name=self.assets[key], inertia=inertia)
            asset.uservert, asset.userface = mesh.vertices.ravel().tolist(), mesh.faces.ravel().tolist()
        return {"type": Geom.mjGEOM_MESH, "meshname": self.assets[key]}


def _shape_of(element: Element) -> Element:
    shapes = element.first("geometry").children
    if not shapes or shapes[0].tag not in ("box", "cylinder", "sphere", "capsule", "mesh"):
        raise element.error(
            f"<{element.tag}> needs a <geometry> with a box, cylinder, sphere, capsule or mesh"
        )
    return shapes[0]


def _scale(mesh: Element) -> np.ndarray:
    is_uniform = len(mesh.attributes.get("scale", "").replace(",", " ").split()) == 1
    return np.full(3, mesh.number("scale")) if is_uniform else mesh.numbers("scale", 3, (1, 1, 1))


def _primitive(shape: Element) -> dict[str, Any] | None:
    if shape.tag == "box":
        size = shape.numbers("size", 3) / 2
    else:
        size = np.array(
            [shape.number("radius"), *([] if shape.tag == "sphere" else [shape.number("length") / 2])]
        )
    if size.min() < 0:
        raise shape.error(f"the size of a <{shape.tag}> cannot be negative")
    if size.min() == 0:
        return None
    return {"type": getattr(Geom, f"mjGEOM_{shape.tag.upper()}"), "size": np.pad(size, (0, 3 - len(size)))}
