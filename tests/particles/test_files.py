"""States keep their digits on the way through a file."""

import meshio
import numpy as np
import pytest

from pallas_sim import particles

ANCHOR = np.array([7.3, -5.1, 4.2])
R = ANCHOR + np.array([[1e-3, 1e-3, 1e-3], [2e-3 - 1e-7, 1e-3, 1e-3]])  # an overlap of 0.1 micrometre


@pytest.mark.parametrize("suffix", ["data", "dump", "xyz", "csv", "pvd"])
def test_an_overlap_far_from_the_origin_survives(tmp_path, suffix):
    mesh = particles.Mesh(ANCHOR + 1e-4 * np.eye(3), [[0, 1, 2]])
    walls = [mesh] if suffix == "pvd" else []
    system = particles.make_system(2e-8, ANCHOR, [0.01] * 3, particles.Hooke(1e3), False, walls=walls)
    particles.write(path := tmp_path / f"a.{suffix}", particles.make_state(system, R, 5e-4, 1e-6), system)
    if suffix == "pvd":
        r, corners = (meshio.read(file).points for file in sorted((tmp_path / "a_frames").iterdir()))
        np.testing.assert_allclose(corners, ANCHOR + 1e-4 * np.eye(3), rtol=0, atol=1e-12)
    else:
        r = (data := particles.read(path)).r
        if suffix != "csv":
            np.testing.assert_allclose(data.box_anchor, ANCHOR, rtol=0, atol=1e-12)
    np.testing.assert_allclose(r, R, rtol=0, atol=1e-12)
