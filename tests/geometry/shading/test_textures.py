"""Textures against MuJoCo. Its OpenGL renderer (4.2, on OSMesa) gave the places in the table."""

import dataclasses

import jax
import mujoco
import numpy as np
import trimesh

import pallas_sim as ps
from pallas_sim.geometry.shading.normals import corner_normals
from pallas_sim.geometry.shading.textures import Atlas, Paint, paint_table, sky_point, texture_at
from pallas_sim.kernels import row
from pallas_sim.rigid.loading.building.merging import merged
from pallas_sim.rigid.loading.extraction import source_of
from pallas_sim.rigid.model.paints import looks_of

SIDE = 64
ALONG = np.arange(SIDE) * 4 + 2
GRADIENT = np.stack([*np.meshgrid(ALONG, ALONG), np.zeros((SIDE, SIDE))], -1).astype(np.uint8)

# A shape, its material, a point on it, and the place in the texture that MuJoCo draws there.
PLACES = [
    ("box", {}, [0.2, 0.075, 0.025], [0.62, 0.45]),
    ("box", {}, [0.1, -0.3, 0.025], [0.75, 0.45]),
    ("box", {}, [0.1, 0.075, -0.25], [0.75, 0.37]),
    ("box", {"texuniform": True, "texrepeat": [1, 2]}, [0.1, 0.3, 0.025], [0.15, 0.27]),
    ("sphere", {}, [-0.044, 0.134, 0.141], [0.3, 0.25]),
    ("sphere", {"texuniform": True}, [-0.054, -0.165, -0.1], [0.14, 0.13]),
    ("cylinder", {}, [-0.062, -0.19, -0.15], [0.7, 0.75]),
    ("cylinder", {}, [0.1, 0.05, -0.3], [0.75, 0.62]),
    ("capsule", {}, [0.162, 0.118, 0.15], [0.1, 0.25]),
    ("capsule", {}, [0.14, 0.102, 0.4], [0.1, 0.67]),
    ("capsule", {}, [-0.031, 0.095, -0.473], [0.3, 0.66]),
    ("plane", {}, [0.1, 0.075, 0], [0.75, 0.37]),
    ("endless", {"texuniform": True, "texrepeat": [2, 3]}, [0.1, 0.2, 0], [0.6, 0.2]),
]


def textured_model(geoms, image=GRADIENT):
    spec = mujoco.MjSpec()
    texture = spec.add_texture(name="t", type=mujoco.mjtTexture.mjTEXTURE_2D, width=SIDE, height=SIDE)
    texture.data = image.tobytes()
    for k, (shape, options, *_) in enumerate(geoms):
        spec.add_material(name=f"m{k}", textures=["", "t"], **options)
        kind = getattr(mujoco.mjtGeom, "mjGEOM_" + shape.replace("endless", "plane").upper())
        size = [0, 0, 1] if shape == "endless" else [0.2, 0.3, 0.25]
        spec.worldbody.add_geom(type=kind, size=size, material=f"m{k}")
    return spec.compile()


@ps.kernel(in_axes=(0, 0, 0, None, None))
def colors_at(label, point, footprint, paints, texels):
    return texture_at(texels, row(paints, label), point, point[:2], footprint)


def test_a_flat_texture_lies_on_each_shape_as_in_mujoco():
    looks = looks_of(source_of(textured_model(PLACES)))
    points, places = (np.array([case[k] for case in PLACES], np.float32) for k in (2, 3))
    labels = np.arange(len(PLACES), dtype=np.int32)
    sharp = colors_at(labels, points, np.zeros(len(labels), np.float32), looks.paints, looks.texels)
    np.testing.assert_allclose(sharp[:, :2], places, atol=0.012)  # the table has two digits
    far = colors_at(labels, points, np.full(len(labels), 100, np.float32), looks.paints, looks.texels)
    np.testing.assert_allclose(far[:, :2], 0.5, atol=0.02)  # the mean, with a rounding at each halving


def test_a_skybox_has_its_faces_where_mujoco_has_them():
    """A model gives them as right, left, up, down, front and back, where up is the world's z."""
    faces, atlas = np.tile(GRADIENT, (6, 1, 1, 1)), Atlas()
    faces[..., 2] = 40 * np.arange(6)[:, None, None]
    paints = paint_table([atlas.textured(Paint(np.ones(4), is_cube=True), faces)])
    ways = np.array([[2, 0, 1], [-2, 0, 1], [1, 0, 2], [1, 0, -2], [0, -2, 1], [0, 2, 1]], np.float32)
    rgb = colors_at(np.zeros(6, np.int32), jax.vmap(sky_point)(ways), ways[:, 0] * 0, paints, atlas.texels)
    np.testing.assert_allclose(255 * rgb[:, 2], 40 * np.arange(6), atol=0.01)
    np.testing.assert_allclose(rgb[np.array([0, 1, 4, 5]), 1], 0.25, atol=0.01)  # the sides are upright


def test_textures_survive_a_stack_and_a_file(tmp_path):
    images = [GRADIENT, 255 - GRADIENT, GRADIENT]
    sources = [source_of(textured_model([("box", {})], image)) for image in images]
    stacked = merged(dict(enumerate(sources)))
    ps.save(tmp_path / "a.npz", stacked.source)
    source = ps.load(tmp_path / "a.npz")
    assert len(source.textures) == 2
    for image, variant in zip(images, stacked.variants):
        np.testing.assert_array_equal(source.textures[source.variant(variant).geom_texture[0]][0], image)
    assert looks_of(dataclasses.replace(sources[0], textures=(), geom_texture=None)).texels is None


def test_a_can_is_round_and_keeps_its_rims():
    can = trimesh.creation.cylinder(1.0, 2.0, sections=24)
    normals, is_end = corner_normals(can.vertices, can.faces), np.abs(can.face_normals[:, 2]) > 0.5
    np.testing.assert_allclose(np.abs(normals[is_end, :, 2]), 1, atol=1e-6)
    radial = can.vertices[can.faces[~is_end]] * [1, 1, 0]
    np.testing.assert_allclose(normals[~is_end], radial, atol=0.05)  # a flat face is off by 0.13
