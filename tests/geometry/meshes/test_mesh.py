"""Polygons are cut into triangles that cover them exactly."""

import functools

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pallas_sim.geometry.meshes.mesh import from_polygons
from pallas_sim.geometry.meshes.reading import read_surface
from tests.geometry.meshes import documents

# A plate of 3 by 3 with an outlet of 1 by 1.
CORNERS = [(x, y, 0) for x, y in [(0, 0), (3, 0), (3, 3), (0, 3), (1, 1), (2, 1), (2, 2), (1, 2)]]
PLATES = {
    "two halves": [(0, 1, 2, 6, 5, 4), (2, 3, 0, 4, 7, 6)],
    "mixed sizes": [(0, 1, 4), (4, 1, 5), (1, 2, 6, 5), (2, 3, 0, 4, 7, 6)],
    "one polygon with a slit": [(0, 1, 2, 3, 0, 4, 7, 6, 5, 4)],
}
WRITERS = {
    "a.obj": documents.obj,
    "a.off": documents.off,
    "a.ply": documents.ply,
    "a.dae": documents.dae,
    "polygons.dae": functools.partial(documents.dae, tag="polygons"),
}


def vector_areas(mesh):
    p, q, r = mesh.vertices[mesh.faces.T]
    return np.cross(q - p, r - p) / 2


@pytest.mark.parametrize("plate", PLATES)
@pytest.mark.parametrize("name", WRITERS)
def test_an_outlet_stays_open(tmp_path, name, plate):
    (tmp_path / name).write_text(WRITERS[name](CORNERS, PLATES[plate]))
    areas = vector_areas(read_surface(tmp_path / name))[:, 2]
    assert areas.min() >= 0 and areas.sum() == 8


@pytest.mark.parametrize("seed", range(20))
def test_a_star_keeps_its_area_and_its_side_in_any_plane_far_from_the_origin(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(4, 30)
    angles, radii = 2 * np.pi * np.arange(count) / count, rng.uniform(0.1, 1, count)
    area = np.sin(2 * np.pi / count) * (radii @ np.roll(radii, 1)) / 2
    turn = Rotation.from_quat(rng.normal(size=4))
    points = turn.apply(np.column_stack([radii * np.cos(angles), radii * np.sin(angles), 0 * radii])) + 1e4
    mesh = from_polygons(points, np.arange(count), [count])
    assert mesh.area == pytest.approx(area)
    np.testing.assert_allclose(vector_areas(mesh).sum(axis=0), turn.apply([0, 0, area]), atol=1e-9)
