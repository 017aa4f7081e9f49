"""Gives the bodies their shapes."""

import collections
import pathlib
from typing import Any

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from pallas_sim.geometry.meshes.mesh import Color, Mesh, Part, joined
from pallas_sim.geometry.meshes.pieces import decomposed, given_pieces
from pallas_sim.geometry.meshes.reading import read_parts
from pallas_sim.rigid.loading.urdf.choices import Choices
from pallas_sim.rigid.loading.urdf.document import Element
from pallas_sim.rigid.loading.urdf.paths import make_finder
from pallas_sim.rigid.loading.urdf.primitives import primitive, shape_of
from pallas_sim.rigid.loading.urdf.robot import Link, Origin, origin_of

Inertia = mujoco.mjtMeshInertia
Form = dict[str, Any]  # the attributes of a geom that give its shape
_SHOWN, _HIDDEN = 2, 3  # groups, by MuJoCo's custom
_LEAST_AREA = 1e-12  # m^2
_SPINNING_AND_ROLLING = 0.005, 0.0001  # MuJoCo's default friction


class Shaper:
    """Adds geoms to the bodies of one MjSpec, reading each mesh once."""

    def __init__(self, spec: Any, robot: Element, choices: Choices, notes: list[str]) -> None:
        self.spec, self.choices, self.notes = spec, choices, notes
        meshdir = robot.first("mujoco").first("compiler").attributes.get("meshdir")
        self.finder = make_finder(robot.path, choices.packages, meshdir)
        self.decomposed_links = choices.decomposed_links([link.text("name") for link in robot.all("link")])
        visuals = [visual for link in robot.all("link") for visual in link.all("visual")]
        materials = [material for owner in (*visuals, robot) for material in owner.all("material")]
        self.materials = {x.attributes.get("name"): x for x in materials if x.all("color")}
        self.files: dict[pathlib.Path, list[Part]] = {}
        self.hulls: dict[tuple[object, ...], list[Form]] = {}
        self.surfaces: dict[tuple[object, ...], list[tuple[Form, Color]]] = {}

    def add_collisions(self, body: Any, link: Link, elements: list[Element]) -> None:
        for k, element in enumerate(elements):
            shape = shape_of(element)
            if shape.tag == "plane" and link.moves:
                raise shape.error(f"link {link.name!r} moves, so it cannot have a <plane>; give it a <box>")
            forms = (
                self._hulls(shape, link) if shape.tag == "mesh" else list(filter(None, [primitive(shape)]))
            )
            if not forms:
                self.notes.append(
                    f"a collision {shape.tag} of link {link.name!r} has no size, and was left out"
                )
            settings = _placement(element) | _friction(element, link.element)
            for piece, form in enumerate(forms):
                name = f"{link.name}_collision_{k}" + (f"_{piece}" if piece else "")
                body.add_geom(name=name, conaffinity=int(self.choices.self_collision), **form, **settings)

    def add_visuals(self, body: Any, link: Link) -> list[str]:
        """Returns what kept some from being added. The link's collision shapes then show in their place."""
        solid = [geom for geom in body.geoms if geom.name.startswith(f"{link.name}_collision_")]
        problems = []
        for element in link.element.all("visual"):
            try:
                for form, color in self._visual_forms(element):
                    settings = _placement(element) | ({"rgba": color} if color else {})
                    body.add_geom(contype=0, conaffinity=0, density=0, group=_SHOWN, **form, **settings)
            except (OSError, ValueError, ImportError) as error:
                problems.append(f"link {link.name!r}: {str(error).partition('. It was looked')[0]}")
        for geom in solid:
            geom.group = _HIDDEN if link.element.all("visual") and not problems else 0
        return problems

    def _hulls(self, shape: Element, link: Link) -> list[Form]:
        """One for each convex piece of a collision mesh."""
        name, scale = shape.text("filename"), _scale(shape)
        try:
            path = self._read(name)
        except (FileNotFoundError, ValueError) as error:
            raise type(error)(
                str(shape.error(f"the collision mesh of link {link.name!r}: {error}"))
            ) from None
        is_one_hull = bool(shape.all("drake:declare_convex"))
        is_decomposed = link.name in self.decomposed_links and not is_one_hull
        if (key := (path, *scale, is_one_hull, is_decomposed)) not in self.hulls:
            whole = joined([part.mesh for part in self.files[path]]).transformed(np.diag(scale))
            pieces = [whole] if is_one_hull else given_pieces(whole)
            pieces = [piece for piece in pieces if piece.area > _LEAST_AREA]
            if is_decomposed:
                pieces = [smaller for piece in pieces for smaller in decomposed(piece)]
            # A hull has a volume, which a link with no mass may need.
            settings = {
                "inertia": Inertia.mjMESH_INERTIA_CONVEX,
                "maxhullvert": self.choices.max_hull_vertices or -1,
            }
            self.hulls[key] = [self._add_mesh(path, piece, **settings) for piece in pieces]
        return self.hulls[key]

    def _visual_forms(self, element: Element) -> list[tuple[Form, Color]]:
        shape, color = shape_of(element), self._color(element.first("material"))
        if shape.tag != "mesh":
            return [(form, color) for form in [primitive(shape)] if form is not None]
        path, scale = self._read(shape.text("filename")), _scale(shape)
        if (key := (path, *scale)) not in self.surfaces:
            by_color = collections.defaultdict(list)
            for part in self.files[path]:
                by_color[part.color].append(part.mesh)
            meshes = {own: joined(same).transformed(np.diag(scale)) for own, same in by_color.items()}
            self.surfaces[key] = [
                (self._add_mesh(path, mesh, inertia=Inertia.mjMESH_INERTIA_SHELL), own)
                for own, mesh in meshes.items()
                if mesh.area > _LEAST_AREA
            ]
        return [(form, own or color) for form, own in self.surfaces[key]]

    def _color(self, material: Element) -> Color:
        if not material.all("color"):
            material = self.materials.get(material.attributes.get("name"), material)
        try:
            return tuple(material.first("color").numbers("rgba", 4).tolist())
        except ValueError:
            return None

    def _read(self, name: str) -> pathlib.Path:
        if (path := self.finder.find(name)) not in self.files:
            self.files[path] = read_parts(path, self.choices.gltf_up, skip_edges=True)
        return path

    def _add_mesh(self, path: pathlib.Path, mesh: Mesh, **settings: Any) -> Form:
        solid = mesh.solid()
        asset = self.spec.add_mesh(name=f"{path.stem}_{len(self.spec.meshes)}", **settings)
        asset.uservert = solid.vertices.ravel().tolist()
        asset.userface = solid.faces.ravel().tolist()
        return {"type": mujoco.mjtGeom.mjGEOM_MESH, "meshname": asset.name}


def _scale(mesh: Element) -> np.ndarray:
    is_uniform = len(mesh.attributes.get("scale", "").replace(",", " ").split()) == 1
    return np.full(3, mesh.number("scale")) if is_uniform else mesh.numbers("scale", 3, (1, 1, 1))


def _placement(element: Element) -> dict[str, Any]:
    origin, shape = origin_of(element), shape_of(element)
    if shape.tag == "plane":
        turn, _ = Rotation.align_vectors([shape.direction("normal", (0, 0, 1))], [[0, 0, 1]])
        origin = origin.then(Origin(np.zeros(3), turn))
    return origin.as_attributes()


def _friction(collision: Element, link: Element) -> dict[str, Any]:
    """The coefficient of sliding friction, as Drake, early ROS or PyBullet write it."""
    for element, name in (
        (collision.first("drake:proximity_properties").first("drake:mu_dynamic"), "value"),
        (collision.first("contact_coefficients"), "mu"),
        (link.first("contact").first("lateral_friction"), "value"),
    ):
        if name in element.attributes:
            if (mu := element.number(name)) < 0:
                raise element.error(f"the friction in <{element.tag}> cannot be negative")
            # Without priority the larger of two coefficients counts, so nothing would slide on the ground.
            return {"friction": (mu, *_SPINNING_AND_ROLLING), "priority": 1, "condim": 3 if mu else 1}
    return {}
