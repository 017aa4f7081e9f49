"""A Scene as one HTML page that needs nothing else. assets/viewer.js draws it with three.js."""

import base64
import html
import importlib.resources
import json
import string
from typing import Any

import numpy as np

from pallas_sim.view.scene import Scene, Spheres

_LEVELS = 2**16 - 1


def page(scene: Scene) -> str:
    assets = importlib.resources.files("pallas_sim.view") / "assets"
    template, three, licence, viewer = (
        assets.joinpath(name).read_text("utf-8")
        for name in ("page.html", "three/three.min.js", "three/LICENSE", "viewer.js")
    )
    # Without "<", no name can end the element that holds it.
    data = json.dumps(_described(scene), separators=(",", ":")).replace("<", "\\u003c")
    title = html.escape(scene.title or "pallas_sim")
    return string.Template(template).substitute(
        title=title, data=data, licence=licence, three=three, viewer=viewer
    )


def _packed(array: Any, dtype: str) -> str:
    return base64.b64encode(np.ascontiguousarray(array, dtype).tobytes()).decode()


def _described(scene: Scene) -> dict[str, Any]:
    meshes = {id(part.mesh): part.mesh for part in scene.parts}
    numbers = {key: k for k, key in enumerate(meshes)}
    legend = scene.legend
    return {
        "title": scene.title,
        "captions": scene.captions,
        "rate": scene.rate,
        "bounds": scene.bounds.tolist(),
        "angles": list(map(float, scene.angles)),
        "shift": None if scene.shift is None else _packed(scene.shift, "<f4"),
        "legend": legend and [legend.label, f"{legend.low:.3g}", f"{legend.high:.3g}"],
        "spheres": scene.spheres and _spheres(scene.spheres),
        "meshes": [
            {
                "vertices": _packed(mesh.vertices, "<f4"),
                "faces": _packed(mesh.faces, "<u4"),
                "smooth": mesh.smooth,
            }
            for mesh in meshes.values()
        ],
        "parts": [
            {**part._asdict(), "mesh": numbers[id(part.mesh)], "poses": _packed(part.poses, "<f4")}
            for part in scene.parts
        ],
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
