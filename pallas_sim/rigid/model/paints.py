"""A model's materials, textures and lights, in the forms that `geometry.shading` takes."""

from typing import NamedTuple

import numpy as np

from pallas_sim.geometry.shading import textures
from pallas_sim.geometry.shading.lights import Light
from pallas_sim.geometry.shading.normals import corner_normals
from pallas_sim.geometry.shading.surfaces import Looks
from pallas_sim.geometry.shading.textures import Atlas, Paint, paint_table
from pallas_sim.rigid.model.appearance import appearance_of
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.tables import BOX, CAPSULE, CYLINDER, ELLIPSOID, MESH, PLANE, SPHERE

_SPOT, _DIRECTIONAL, _IMAGE = 0, 1, 3  # MuJoCo's types of light; 2 shines all around
_MAPPINGS = {
    BOX: textures.ON_BOX,
    SPHERE: textures.ON_BALL,
    ELLIPSOID: textures.ON_BALL,
    CYLINDER: textures.ON_CYLINDER,
    CAPSULE: textures.ON_CAPSULE,
}
_HALF_SIZES = {
    SPHERE: [0, 0, 0],
    CAPSULE: [0, 0, 1],
    CYLINDER: [0, 0, 1],
}  # which size counts along each axis
_HEADLIGHT = np.array([[0.1], [0.4], [0.5]]).repeat(3, axis=1)  # MuJoCo's default


def looks_of(source: Source) -> Looks:
    """A label is `variant * ngeom + geom`, and a face a row of `mesh_face`. The default sky is black."""
    atlas, paints = Atlas(), []
    for variant in map(source.variant, range(source.nvariant)):
        rgba = appearance_of(variant).geom_rgba
        for geom in range(source.ngeom):
            paint, texture = geom_paint(variant, geom, rgba[geom], variant.geom_size[geom])
            paints.append(atlas.textured(paint, texture))
    has_sky = source.skybox >= 0
    sky = Paint(rgba=(has_sky, has_sky, has_sky, 1), is_cube=True)
    paints.append(atlas.textured(sky, source.textures[source.skybox] if has_sky else None))
    first_vertex = np.repeat(source.mesh_vertadr, source.mesh_facenum)[:, None]
    return Looks(
        paints=paint_table(paints),
        texels=atlas.texels if source.textures else None,
        uv=None if source.mesh_uv is None else np.nan_to_num(source.mesh_uv),
        normals=corner_normals(source.mesh_vert, source.mesh_face + first_vertex) if source.nmesh else None,
    )


def geom_paint(source: Source, geom: int, rgba: object, size: np.ndarray) -> tuple[Paint, np.ndarray | None]:
    """The paint of a geom of this colour and size, and its texture, which it does not point to yet."""
    paint = Paint(rgba, *source.geom_finish[geom].tolist())
    if source.geom_texture[geom] < 0:
        return paint, None
    return _mapped(paint, source, geom, size), source.textures[source.geom_texture[geom]]


def mesh_uv(source: Source, mesh: int) -> np.ndarray | None:
    """(faces, 3, 2) the places of a mesh's corners in its texture, if it has any."""
    if source.mesh_uv is None:
        return None
    uv = source.mesh_uv[source.mesh_faceadr[mesh] :][: source.mesh_facenum[mesh]]
    return uv if np.isfinite(uv).all() else None


def _mapped(paint: Paint, source: Source, geom: int, size: np.ndarray) -> Paint:
    kind, is_uniform = source.geom_type[geom], source.geom_texuniform[geom]
    half = np.asarray(size, float)[_HALF_SIZES.get(kind, [0, 1, 2])]
    mapping = (
        textures.ON_SHEET if kind == PLANE and half[:2].all() else _MAPPINGS.get(kind, textures.PROJECTED)
    )
    half = np.where(half > 0, half, 1.0)
    paint = paint._replace(mapping=mapping, scale=1 / half)
    if kind == MESH and (uv := mesh_uv(source, source.geom_dataid[geom])) is not None:
        repeat = np.array([*source.geom_texrepeat[geom], 1]) * (half if is_uniform else 1)
        density = _uv_density(source, source.geom_dataid[geom], uv * repeat[:2])
        return paint._replace(mapping=textures.UNWRAPPED, repeat=repeat, density=density)
    if source.geom_texcube[geom]:
        repeat = half ** (int(is_uniform) + (kind not in _MAPPINGS))  # MuJoCo scales only the simple shapes
        return paint._replace(is_cube=True, repeat=repeat, density=0.5 / half.max())
    repeat = np.array([*source.geom_texrepeat[geom], 1]) * (half if is_uniform else 1)
    return paint._replace(repeat=repeat, density=0.5 * np.sqrt(abs(repeat / half)[:2].prod()))


def _uv_density(source: Source, mesh: int, uv: np.ndarray) -> float:
    faces = source.mesh_face[source.mesh_faceadr[mesh] :][: source.mesh_facenum[mesh]]
    a, b, c = source.vertices_of(mesh)[faces].swapaxes(0, 1)
    area = np.linalg.norm(np.cross(b - a, c - a), axis=1).sum()
    return float(np.sqrt(np.abs(np.linalg.det(uv[:, 1:] - uv[:, :1])).sum() / max(area, 1e-30)))


class Lamp(NamedTuple):
    """A light of the model, or with a leading axis all of them."""

    light: Light  # its `pos` and `way` are in its body's frame, unless it tracks that body
    body: np.ndarray  # int32, as are the next two
    mode: np.ndarray  # as a camera's
    target: np.ndarray  # a body, or -1


def lamps_of(source: Source) -> Lamp:
    """The lights that are on. The first is the headlight, which is on no body: it has the camera's pose."""
    on = np.flatnonzero((source.light_active != 0) & (source.light_type != _IMAGE))
    head = _HEADLIGHT if source.headlight is None else source.headlight
    kind, mode = source.light_type[on], source.light_mode[on]
    offsets = [source.light_pos[on], source.light_pos0[on], source.light_poscom0[on]]
    tracking = np.where(mode <= 2, mode, 0)[:, None]  # 1 follows the body, and 2 its subtree's centre of mass
    lights = Light(
        pos=np.choose(tracking, offsets),
        way=np.where(tracking > 0, source.light_dir0[on], source.light_dir[on]),
        ambient=source.light_ambient[on],
        diffuse=source.light_diffuse[on],
        specular=source.light_specular[on],
        is_directional=kind == _DIRECTIONAL,
        casts_shadow=source.light_castshadow[on],
        cutoff=np.where(kind == _SPOT, np.cos(np.radians(source.light_cutoff[on])), -1),
        exponent=np.where(kind == _SPOT, source.light_exponent[on], 0),
        attenuation=source.light_attenuation[on],
    )
    headlight = Light((0, 0, 0), (0, 0, -1), *head)
    return Lamp(
        light=Light(*(np.concatenate([[a], b], dtype=np.float32) for a, b in zip(headlight, lights))),
        body=np.array([-1, *source.light_bodyid[on]], np.int32),
        mode=np.array([0, *mode], np.int32),
        target=np.array([-1, *source.light_targetbodyid[on]], np.int32),
    )
