"""Copies what only pictures need out of a compiled MuJoCo model: materials, textures and lights."""

from typing import Any

import mujoco
import numpy as np
from PIL import Image

from pallas_sim.rigid.model.tables import MESH

_LARGEST = {"flat": 1024, "cube": 512, "sky": 256}  # texels along a side, which bounds the size of a file
_SMALLEST = 64  # so that a texture of a few texels keeps its shape when it is made square
_NO_FINISH = (0.0, 0.5, 0.5, 0.0)  # MuJoCo's, for a geom without a material


def finishes_of(model: mujoco.MjModel) -> dict[str, Any]:
    """The fields of a Source that are not copies of the model's."""

    def of_geoms(values: np.ndarray, default: Any) -> np.ndarray:
        return np.concatenate([values, np.array([default], values.dtype)])[model.geom_matid]

    shown = of_geoms(model.mat_texid[:, mujoco.mjtTextureRole.mjTEXROLE_RGB], -1)
    skies = np.flatnonzero(model.tex_type == mujoco.mjtTexture.mjTEXTURE_SKYBOX)[:1].tolist()
    used = sorted({*shown.tolist(), *skies} - {-1})
    finish = [model.mat_emission, model.mat_specular, model.mat_shininess, model.mat_reflectance]
    head = model.vis.headlight
    return {
        "textures": tuple(_faces(model, texture) for texture in used),
        "skybox": used.index(skies[0]) if skies else -1,
        "geom_texture": np.where(shown < 0, -1, np.searchsorted(used, shown)),
        "geom_texcube": np.append(model.tex_type != mujoco.mjtTexture.mjTEXTURE_2D, False)[shown],
        "geom_texrepeat": of_geoms(model.mat_texrepeat, (1, 1)),
        "geom_texuniform": of_geoms(model.mat_texuniform, False),
        "geom_finish": of_geoms(np.column_stack(finish), _NO_FINISH),
        "mesh_uv": _corner_uv(model, model.geom_dataid[(model.geom_type == MESH) & (shown >= 0)]),
        "headlight": bool(head.active) * np.array([head.ambient, head.diffuse, head.specular]),
        "extent": float(model.stat.extent),
        "center": np.array(model.stat.center),
        **{name: float(getattr(model.vis.global_, name)) for name in ("fovy", "azimuth", "elevation")},
    }


def _faces(model: mujoco.MjModel, texture: int) -> np.ndarray:
    """(1 or 6, side, side, 3) uint8, where the side is a power of two."""
    height, width, channels = (
        int(x[texture]) for x in (model.tex_height, model.tex_width, model.tex_nchannel)
    )
    kind = ("flat", "cube", "sky")[model.tex_type[texture]]
    count = 6 if kind != "flat" and height == 6 * width else 1
    data = model.tex_data[model.tex_adr[texture] :][: height * width * channels]
    faces = data.reshape(count, height // count, width, channels)
    faces = faces[..., :3] if channels >= 3 else faces[..., :1].repeat(3, axis=3)
    side = 1 << (max(faces.shape[1:3]) - 1).bit_length()
    if faces.shape[1:3] != (side, side):
        side = max(side, _SMALLEST)
    side = min(side, _LARGEST[kind])
    way = Image.Resampling.BILINEAR
    resized = (Image.fromarray(face).resize((side, side), way, reducing_gap=1) for face in faces)
    return np.stack([np.asarray(face) for face in resized])


def _corner_uv(model: mujoco.MjModel, textured: np.ndarray) -> np.ndarray | None:
    meshes = [mesh for mesh in np.unique(textured) if model.mesh_texcoordadr[mesh] >= 0]
    if not meshes:
        return None
    uv = np.full((model.nmeshface, 3, 2), np.nan, np.float32)
    for mesh in meshes:
        faces = model.mesh_faceadr[mesh] + np.arange(model.mesh_facenum[mesh])
        uv[faces] = model.mesh_texcoord[model.mesh_texcoordadr[mesh] + model.mesh_facetexcoord[faces]]
    return uv
