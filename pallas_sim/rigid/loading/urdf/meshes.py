"""Reads mesh files with trimesh."""

import collections
import io
import pathlib
from typing import Any, NamedTuple

import numpy as np

from pallas_sim.rigid.loading.urdf.tidying import tidy_mesh

_FORMATS = ("stl", "obj", "dae", "ply", "off", "glb", "gltf")
Color = tuple[float, ...] | None


class Mesh(NamedTuple):
    vertices: np.ndarray  # (n, 3) m
    faces: np.ndarray  # (n, 3)

    def scaled(self, scale: np.ndarray) -> "Mesh":
        return Mesh(self.vertices * scale[None], self.faces[:, ::-1] if scale.prod() < 0 else self.faces)

    @property
    def area(self) -> float:
        p, q, r = self.vertices[self.faces.T]
        return float(np.linalg.norm(np.cross(q - p, r - p), axis=1).sum() / 2)

    def solid(self) -> "Mesh":
        """A sheet has no hull, so it is given a thickness of a thousandth of its width."""
        centered = self.vertices - self.vertices.mean(axis=0, keepdims=True)
        thinnest, _, widest = np.linalg.eigh(centered.T @ centered)[1].T
        width = np.ptp(centered @ widest)
        if np.ptp(centered @ thinnest) > 1e-5 * width:
            return self
        lift = 5e-4 * width * thinnest[None]
        return joined(
            [Mesh(self.vertices + lift, self.faces), Mesh(self.vertices - lift, self.faces[:, ::-1])]
        )


def joined(meshes: list[Mesh]) -> Mesh:
    """One mesh, in which each vertex is used and none repeats."""
    corners = np.concatenate([mesh.vertices[mesh.faces.ravel()] for mesh in meshes]) + 0.0  # not -0
    _, first, faces = np.unique(
        np.ascontiguousarray(corners).view("V24"), return_index=True, return_inverse=True
    )
    return Mesh(corners[first], faces.reshape(-1, 3))


def read_mesh(path: pathlib.Path) -> dict[Color, Mesh]:
    """The parts of each colour. As in ROS, a COLLADA file's unit counts and its up axis does not."""
    if (kind := path.suffix[1:].lower()) not in _FORMATS:
        raise ValueError(f"{path} is not in a mesh format that is read: {', '.join(_FORMATS).upper()}")
    trimesh, parts = _import_trimesh(kind), collections.defaultdict(list)
    try:
        data, beside = (
            io.BytesIO(tidy_mesh(path.read_bytes(), kind)),
            trimesh.resolvers.FilePathResolver(str(path)),
        )
        scene = trimesh.load_scene(data, file_type=kind, resolver=beside, process=False)
        for node in scene.graph.nodes_geometry:
            transform, name = scene.graph[node]
            if len(getattr(part := scene.geometry[name], "faces", ())):
                unit = (
                    trimesh.units.unit_conversion(part.units, "meters") if kind == "dae" and part.units else 1
                )
                mesh = Mesh(unit * trimesh.transform_points(part.vertices, transform), np.asarray(part.faces))
                parts[_color(part)].append(mesh)
        meshes = {color: joined(same) for color, same in parts.items()}
    except ImportError as error:
        raise ImportError(f"reading {path} needs a package ({error}): pip install 'trimesh[easy]'") from error
    except Exception as error:  # the readers raise whatever a broken file happens to cause
        raise ValueError(f"{path} is not a valid {kind.upper()} file: {error!r}") from None
    meshes = {color: x for color, x in meshes.items() if np.isfinite(x.vertices).all() and x.area > 0}
    if not meshes:
        with open(path, "rb") as file:
            is_pointer = file.read(23) == b"version https://git-lfs"
        raise ValueError(
            f"{path} " + ("is a Git LFS pointer; run git lfs pull" if is_pointer else "has no triangles")
        )
    return meshes


def _import_trimesh(kind: str) -> Any:
    try:
        import trimesh

        if kind == "dae":
            import collada  # noqa: F401
    except ImportError as error:
        raise ImportError(
            "reading a URDF's meshes needs trimesh and pycollada: pip install 'pallas-sim[rigid]'"
        ) from error
    return trimesh


def _color(part: Any) -> Color:
    material = getattr(part.visual, "material", None)
    color = getattr(material, "baseColorFactor", getattr(material, "diffuse", None))
    return None if color is None else (*(np.asarray(color[:3]) / 255).tolist(), 1.0)
