"""Loads and wear by face against closed forms, in float32 and SI units, far from the origin."""

import meshio
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import particles

X, Y, Z = np.eye(3)
ORIGIN, RAD, MASS, DT, G, STEPS = np.array([20.0, -30.0, 10.0]), 5e-3, 1e-3, 1e-5, 9.81, 2000
KN, ARCHARD, FINNIE, SPEED = 1e4, 2e-12, 3e-10, 2.0
ANGLES = np.radians([5, 15, 30, 60, 90])
SLIDER, RESTING = len(ANGLES), len(ANGLES) + 1


def strips(first, count, **options):
    """Triangles of 0.2 m^2, each with a grain near its corner."""
    corners = np.array([[k * Y, k * Y + X, (k + 0.4) * Y] for k in range(first, first + count)])
    return particles.Mesh(ORIGIN + corners.reshape(-1, 3), np.arange(3 * count).reshape(-1, 3), **options)


@pytest.fixture(scope="module")
def scene():
    """The impacts are from below, on a belt, and each comes exactly at the end of a step."""
    walls = [
        strips(0, SLIDER, finnie=FINNIE, surface_velocity=-0.5 * X),
        particles.Plane(ORIGIN - Z, Z),
        strips(SLIDER, 2, archard=ARCHARD),
    ]
    law = particles.Hooke(KN, kt=KN, restitution=0.5, friction=0.3)
    system = particles.make_system(DT, ORIGIN - 1, [9] * 3, law, False, -G * Z, walls)
    v = [SPEED * (np.cos(a) * X + np.sin(a) * Z) + G * DT / 2 * Z - 0.5 * X for a in ANGLES] + [X, 0 * X]
    heights = [-RAD] * SLIDER + [RAD - MASS * G / KN] * 2
    r = np.array([[0.1, k + 0.1, z - 1e-8 * (z < 0)] for k, z in enumerate(heights)])
    state = particles.make_state(system, ORIGIN + r, RAD, MASS, v)
    final = particles.step(state, system, STEPS)
    ps.check(final)
    return system, final, particles.face_loads(final, system)


def test_an_impact_cuts_away_finnies_volume(scene):
    loads = scene[2]
    shallow, steep = np.sin(2 * ANGLES) - 3 * np.sin(ANGLES) ** 2, np.cos(ANGLES) ** 2 / 3
    volume = FINNIE * MASS * SPEED**2 * np.where(np.tan(ANGLES) < 1 / 3, shallow, steep)
    np.testing.assert_allclose(loads.finnie * 0.2, [*volume, 0, 0], rtol=1e-5, atol=1e-22)


def test_sliding_wears_away_archards_volume(scene):
    """The slip of a sliding ball falls at 7/2 of the rate at which friction slows it."""
    time = STEPS * DT
    distance = time - 3.5 * 0.3 * G * time**2 / 2
    expected = np.eye(RESTING + 1)[SLIDER] * ARCHARD * MASS * G * distance
    np.testing.assert_allclose(scene[2].archard * 0.2, expected, rtol=1e-3, atol=1e-22)


def test_each_face_bears_its_own_grain(scene):
    system, final, loads = scene
    assert loads.wall.tolist() == [0] * SLIDER + [2, 2]
    np.testing.assert_allclose(loads.area, 0.2, rtol=1e-6)
    forces = MASS * G * np.array([0.3 * X - Z, -Z])
    np.testing.assert_allclose(loads.force[SLIDER:], forces, rtol=1e-3, atol=1e-9)
    np.testing.assert_allclose(loads.impulse[SLIDER:], forces * STEPS * DT, rtol=1e-3, atol=1e-9)
    np.testing.assert_allclose(loads.pressure, np.append(0 * ANGLES, [MASS * G / 0.2] * 2), rtol=1e-3)
    np.testing.assert_allclose(loads.shear[SLIDER], 0.3 * MASS * G / 0.2, rtol=1e-3)
    with pytest.raises(ValueError, match="no room for wear"):
        particles.step(final.replace(clock=final.clock.replace(wear=None)), system)


@pytest.mark.slow
def test_a_mesh_that_is_switched_off_is_not_written(tmp_path):
    gate = particles.Mesh([[0, 0], [1, 0]], [[0, 1]], off_at=1.5 * DT)
    walls = [gate, particles.Mesh([[0, 1], [1, 1]], [[0, 1]])]
    system = particles.make_system(DT, [0, 0], [1, 1], particles.Hooke(KN), False, walls=walls)
    _, frames = ps.rollout(particles.step, particles.make_state(system, [[0.5, 0.5]], RAD, MASS), system, 2)
    particles.write(tmp_path / "run.pvd", frames, system)
    written = sorted(file.stem for file in (tmp_path / "run_frames").glob("mesh*"))
    assert written == ["mesh1_000000_step1", "mesh2_000000_step1", "mesh2_000001_step2"]


def test_wear_is_saved_and_written_for_paraview(scene, tmp_path):
    system, final, loads = scene
    ps.save(tmp_path / "run.npz", (final, system))
    particles.write(tmp_path / "wear.pvd", *ps.load(tmp_path / "run.npz"))
    (file,) = (tmp_path / "wear_frames").glob("mesh2*")
    found = meshio.read(file).cell_data
    for name in ("force", "pressure", "shear", "impulse", "archard", "finnie"):
        np.testing.assert_array_equal(found[name][0], getattr(loads, name)[SLIDER:])
