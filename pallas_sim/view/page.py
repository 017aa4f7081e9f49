"""A Scene as one HTML page that needs nothing else. assets/viewer.js draws it with three.js."""

import base64
import html
import importlib.resources
import io
import json
import string
from typing import Any

import numpy as np
from PIL import Image

from pallas_sim.geometry.shading.normals import corner_normals
from pallas_sim.view import meshes
from pallas_sim.view.framing import free_shot
from pallas_sim.view.scene import Camera, Mesh, Part, Scene, Spheres
from pallas_sim.view.sightlines import unblocked

_LEVELS = 2**16 - 1
_OF_PAINT = ("emission", "specular", "shininess", "scale", "repeat", "mapping", "is_cube")
_MANY, _FINE = (
    400_000,
    4000,
)  # faces: in a scene with more than the first, a mesh above the second is coarsened
_DETAIL = 1 / 500  # of the size of what is framed: vertices that are closer than this may then be merged


def page(scene: Scene, size: tuple[int, int]) -> str:
    assets = importlib.resources.files("pallas_sim.view") / "assets"
    template, three, licence, viewer = (
        assets.joinpath(name).read_text("utf-8")
        for name in ("page.html", "three/three.min.js", "three/LICENSE", "viewer.js")
    )
    # Without "<", no name can end the element that holds it.
    data = json.dumps(_described(scene, size[0] / size[1]), separators=(",", ":")).replace("<", "\\u003c")
    title = html.escape(scene.title or "pallas_sim")
    return string.Template(template).substitute(
        title=title, data=data, licence=licence, three=three, viewer=viewer
    )


def _packed(array: Any, dtype: str) -> str:
    return base64.b64encode(np.ascontiguousarray(array, dtype).tobytes()).decode()


def _described(scene: Scene, aspect: float) -> dict[str, Any]:
    shot = free_shot(scene, aspect)
    parts = unblocked(scene, shot)
    distinct = {id(part.mesh): part.mesh for part in parts}
    textures = {id(x): x for x in (scene.sky, *(part.texture for part in parts)) if x is not None}
    numbers = {key: k for keys in (distinct, textures) for k, key in enumerate(keys)}
    is_heavy = sum(len(part.mesh.faces) for part in parts) > _MANY
    detail, legend = _DETAIL * shot.size / scene.zoom if is_heavy else None, scene.legend
    return {
        "title": scene.title,
        "captions": scene.captions,
        "rate": scene.rate,
        "size": shot.size,
        "horizon": shot.horizon,
        "focus": _packed(shot.focus, "<f8"),
        "sun": shot.sun.tolist(),
        "aspect": aspect,
        "eye": (
            shot.camera.poses[0, :, 3] - shot.focus[0] - 1e-4 * shot.size * shot.camera.poses[0, :, 1]
        ).tolist(),
        "height": shot.camera.height,
        "cameras": [_camera(camera, scene.zoom) for camera in scene.cameras],
        "camera": scene.camera,
        "legend": legend and [legend.label, *legend.ends],
        "spheres": scene.spheres and _spheres(scene.spheres),
        "meshes": [_mesh(mesh, detail) for mesh in distinct.values()],
        "textures": [[_packed_image(face) for face in texture] for texture in textures.values()],
        "sky": numbers.get(id(scene.sky)),
        "parts": [_part(part, numbers) for part in parts],
    }


def _camera(camera: Camera, zoom: float) -> dict[str, Any]:
    return camera._asdict() | {"poses": _packed(camera.poses, "<f4"), "height": camera.height / zoom}


def _mesh(mesh: Mesh, detail: float | None) -> dict[str, Any]:
    if detail and len(mesh.faces) > _FINE and (cells := np.ptp(mesh.vertices, axis=0).max() / detail) < 1000:
        mesh = meshes.coarsened(mesh, max(int(cells), 36))
    return {
        "vertices": _packed(mesh.vertices, "<f4"),
        "faces": _packed(mesh.faces, "<u4"),
        "normals": _packed(np.rint(127 * corner_normals(mesh.vertices, mesh.faces)), "i1"),
        "uv": None if mesh.uv is None else _packed(mesh.uv, "<f4"),
    }


def _packed_image(rgb: np.ndarray) -> str:
    """A pattern as a PNG, and a photograph as a JPEG."""
    image, file = Image.fromarray(rgb), io.BytesIO()
    image.save(file, "PNG" if image.getcolors(1024) else "JPEG", quality=90)
    return base64.b64encode(file.getvalue()).decode()


def _part(part: Part, numbers: dict[int, int]) -> dict[str, Any]:
    paint = {name: np.asarray(getattr(part.paint, name), float).tolist() for name in _OF_PAINT}
    return part._asdict() | {
        "mesh": numbers[id(part.mesh)],
        "poses": _packed(part.poses, "<f4"),
        "paint": paint,
        "texture": numbers.get(id(part.texture)),
    }


def _spheres(spheres: Spheres) -> dict[str, Any]:
    """Positions take 16 bits if that moves no grain by more than a fortieth of its radius."""
    r, rad = spheres.r, spheres.rad
    low, step, is_short = np.zeros(3), np.ones(3), False
    if (
        r.size
        and (span := np.ptp(r, axis=(0, 1))).max() / _LEVELS < rad.min(where=rad > 0, initial=np.inf) / 20
    ):
        low, step, is_short = r.min((0, 1)), np.where(span > 0, span / _LEVELS, 1), True
    frames = [_packed(np.rint((x - low) / step), "<u2") if is_short else _packed(x, "<f4") for x in r]
    return {
        "count": r.shape[1],
        "short": is_short,
        "low": low.tolist(),
        "step": step.tolist(),
        "r": frames,
        "rad": [_packed(x, "<f4") for x in rad],
        "shade": [_packed(x, "u1") for x in spheres.shade],
        "palette": np.rint(255 * spheres.palette).astype(int).tolist(),
    }
