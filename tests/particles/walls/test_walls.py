"""Every kind of wall stands in one scene, far from the others, so that the tests share a compiled step."""

import jax
import numpy as np
import pytest
import trimesh

import pallas_sim as ps
from pallas_sim import particles

pytestmark = pytest.mark.usefixtures("x64")

X, Y, Z = np.eye(3)
ROWS, RAD = 16, 0.5
ROOM, BLOCK, DRUM, ROD, FUNNEL, MESH = range(6)
LAW = particles.Hertz(young=[400.0, 600.0], poisson=0.2, restitution=0.7, friction=0.4)


def sheet(height):
    """Eight triangles that cover |x|, |y| < 4, with a vertex in the middle and windings either way."""
    vertices = [[x, y, height(x)] for x in (-4, 0, 4) for y in (-4, 0, 4)]
    rim = [0, 1, 2, 5, 8, 7, 6, 3]
    return vertices, [[4, rim[k], rim[k - 1]][:: (-1) ** k] for k in range(8)]


def scene(r, v=0.0, omega=0.0, law=LAW, height=lambda x: 0, motion=None, material=0, dt=1e-3):
    """The room's floor is at z = -20, and its side at x = 100. The rest of the rows are frozen."""
    still = {"velocity": 0 * X, "omega": 0 * X, "material": 1}
    walls = [
        particles.Box([-100, -100, -20], [100, 100, 100], **still),
        particles.Box([19, -2, -3], [21, 2, 3], inside=False, **still),
        particles.Cylinder(0 * X, 90, axis=2 * Y, length=180, **still),
        particles.Cylinder(40 * X, 2, length=6, inside=False, **still),
        particles.Cone(60 * X, Z, 4, 0.4, 4.4, **still),
        particles.Mesh(*sheet(height), **still),
    ]
    walls = [wall.replace(**(motion or {}).get(k, {})) for k, wall in enumerate(walls)]
    system = particles.make_system(dt, [-9] * 3, [18] * 3, law, False, walls=walls)
    pad = ((0, ROWS - len(r)), (0, 0))
    r, v, omega = (np.pad(np.broadcast_to(x, np.shape(r)), pad) for x in (r, v, omega))
    frozen = np.arange(ROWS) >= ROWS - pad[0][1]
    r = r + 50.0 * np.outer(frozen, Z)
    return particles.make_state(system, r, RAD, 1.0, v, omega, frozen, material=material), system


def push(overlap, modulus=250):
    return 4 / 3 * modulus * RAD**0.5 * overlap**1.5


def unit(x):
    return np.array(x) / np.linalg.norm(x)


# The wall, a point on it, and its normal there.
TOUCHES = [
    (ROOM, [5, 5, -20], Z),
    (BLOCK, [21, 1, 1], X),
    (BLOCK, [19, 2, 0], unit([-1, 2, 0])),
    (BLOCK, [21, -2, -3], unit([1, -1, -2])),
    (DRUM, [54, 7, 72], [-0.6, 0, -0.8]),
    (DRUM, [3, 90, 4], -Y),
    (ROD, [40, 2, 1], Y),
    (ROD, [41, 0, -3], -Z),
    (ROD, [38, 0, 3], unit([-1, 0, 1])),
    (FUNNEL, [62.4, 0, 2], unit([-1, 0, 1])),
    (FUNNEL, [60, 2.4, 2], unit([0, 1, -1])),
    (FUNNEL, [60, -4.4, 4], unit([0, -1, 2])),
    (MESH, [1, 2, 0], Z),
    (MESH, [0, 0, 0], -Z),
    (MESH, [4, 0, 0], unit([2, 0, 1])),
    (MESH, [-4, -4, 0], unit([-1, -2, 1])),
]


def test_each_surface_pushes_along_its_normal_with_the_mixed_modulus():
    """Young's moduli of 400 and 600, with a Poisson's ratio of 0.2, make 250."""
    walls, points, normals = map(np.array, zip(*TOUCHES))
    state, system = scene(points + 0.49 * normals)
    np.testing.assert_allclose(state.a, push(0.01) * normals, atol=1e-9)
    loads, found = particles.wall_loads(state, system), particles.contacts(state, system)
    assert found.wall.tolist() == walls.tolist() and found.i.tolist() == list(range(ROWS))
    for k, pivot in enumerate([40 * Z, 20 * X, 0 * X, 40 * X, 60 * X, 0 * X]):
        forces = -push(0.01) * normals[walls == k]
        np.testing.assert_allclose(loads.force[k], forces.sum(0), atol=1e-9)
        np.testing.assert_allclose(
            loads.torque[k], np.cross(points[walls == k] - pivot, forces).sum(0), atol=1e-8
        )


def test_a_pair_of_materials_mixes_as_a_grain_and_a_wall_do():
    r = np.outer([0, 0.99, 3, 3.99, 6, 6.99], X) + 9 * Z
    state, _ = scene(r, material=np.pad([0, 1, 0, 0, 1, 1], (0, 10)))
    moduli = np.array([250, 400 / 1.92, 600 / 1.92])
    np.testing.assert_allclose(state.a[1:6:2, 0], push(0.01, moduli) / 2**0.5, rtol=1e-9)


def test_a_grain_in_a_corner_touches_each_side_once():
    in_valley, over_throat = 0.49 * 2**0.5, (0.49**2 - 0.4**2) ** 0.5
    state, _ = scene([in_valley * Z, in_valley * Z + 2 * Y, 60 * X + over_throat * Z], height=abs)
    cosines = np.array([0.5**0.5, 0.5**0.5, over_throat / 0.49])
    np.testing.assert_allclose(state.a[:3], np.outer(2 * push(0.01) * cosines, Z), atol=1e-9)


@pytest.mark.parametrize("v", [[0, 0, -1], [0.9, -0.4, -1], [4, 4, -1]])
@pytest.mark.parametrize("place", [[1, 2.5], [2, 2], [0, 2], [0, 0], [-0.05, 0.02]])
def test_a_mesh_rebounds_a_grain_as_a_plane_does(place, v):
    """On a face, on edges and on the vertex, and while sliding from one face to others."""
    start = np.array([*place, 0.5103]) - 0.1 * np.array(v) * [1, 1, 0]
    state, system = scene([start, start - 20 * Z], v, [3, 0, 1])
    final = particles.step(state, system, 500)
    ps.check(final)
    np.testing.assert_allclose(final.v[1, 2], 0.7, rtol=0.01)
    np.testing.assert_allclose([final.v[0], final.omega[0]], [final.v[1], final.omega[1]], atol=1e-9)


def test_a_moving_wall_is_a_still_one_in_another_frame():
    drift, r, v = (
        np.array([0.7, -0.3, 2]),
        [[1, 2, 0.6003], [1, 2, -19.4003], [62, 0, 2.4]],
        np.array([0.5, 0, -1]),
    )
    still = particles.step(*scene(r, v), 1000)
    moving = particles.step(*scene(r, v + drift, motion={k: {"velocity": drift} for k in range(6)}), 1000)
    assert (np.abs(still.omega[:3]).max(1) > 0.1).all()
    np.testing.assert_allclose(moving.r[:3] - drift[None], still.r[:3], atol=1e-8)
    np.testing.assert_allclose(moving.omega, still.omega, atol=1e-8)


def test_a_ball_on_a_turntable_circles_at_two_sevenths_of_its_rate():
    law, spin = LAW.replace(young=[1e7, 1e7], friction=1.0), 3.5
    state, system = scene([[1, 0, 0.4998], [1, 0, -19.5002]], spin * 2 / 7 * Y, law=law, dt=1e-4)
    system = system.replace(
        gravity=-10 * Z,
        walls=[wall.replace(omega=spin * Z * (k in (ROOM, MESH))) for k, wall in enumerate(system.walls)],
    )
    rolling = state.omega.at[:2].set(np.tile(spin * 5 / 7 / RAD * X, (2, 1)))
    final = particles.step(state.replace(omega=rolling), system, 10_000)
    np.testing.assert_allclose(final.r[:2, :2], [[np.cos(1), np.sin(1)]] * 2, atol=2e-3)
    turned = particles.wall_loads(final, system).orientation[MESH]
    np.testing.assert_allclose(turned, [np.cos(spin / 2), 0, 0, np.sin(spin / 2)], atol=1e-9)


def test_a_turning_paddle_strikes_a_grain_that_was_far_from_it():
    """Without friction or damping, the grain leaves at twice the speed of the point that hits it."""
    law = LAW.replace(young=[1e8, 1e8], restitution=1.0, friction=0.0)
    angle = 0.6 + np.arcsin(RAD / 3)
    r = [3 * np.array([np.cos(angle), 0, np.sin(angle)])]
    state, system = scene(r, law=law, motion={MESH: {"omega": -Y}}, dt=5e-5)
    final = particles.step(state, system, 13_000)
    np.testing.assert_allclose(np.linalg.norm(final.v[0]), 2 * (9 - RAD**2) ** 0.5, rtol=2e-3)


@pytest.mark.slow
def test_walls_in_two_dimensions():
    walls = [
        particles.Cylinder([0, 0], 50),
        particles.Box([9, -1], [11, 1], inside=False, omega=0.0),
        particles.Cone([20, 0], [0, 1], 4, 1, 5),
        particles.Mesh([[-9, 0], [-6, 0], [-3, 0]], [[0, 1], [1, 2]]),
    ]
    points = np.array([[30, 40], [11, 1], [23, 2], [17, 2], [-6, 0], [-3, 0]])
    normals = np.array([unit(x) for x in ([-3, -4], [1, 2], [-1, 1], [-1, -1], [0, 1], [1, -1])])
    system = particles.make_system(1e-3, [0, 0], [1, 1], particles.Hooke(100.0), False, walls=walls)
    state = particles.make_state(system, points + 0.49 * normals, RAD, 1.0)
    np.testing.assert_allclose(state.a, normals, atol=1e-9)
    np.testing.assert_allclose(particles.wall_loads(state, system).torque[1], -(5**-0.5), atol=1e-9)


@pytest.mark.slow
def test_a_fine_mesh_holds_a_bed_in_a_periodic_box(tmp_path):
    """In float32, with room for too few faces at first. At rest the wall bears the whole weight."""
    plate = trimesh.Trimesh(*sheet(lambda x: 0)).subdivide().subdivide().subdivide()
    plate.export(tmp_path / "floor.stl")
    with jax.enable_x64(False):
        law = particles.Hertz(1e5, 0.3, 0.2, 0.5, rolling_friction=0.2)
        floor = particles.read_mesh(tmp_path / "floor.stl", scale=0.75)
        system = particles.make_system(1e-3, [-3, -3, 0], [6, 6, 6], law, (True, True, False), -Z, [floor])
        r = particles.lattice([-3, -3, 1], [6, 6, 5], 1.1, "bcc")
        state = particles.make_state(system, r, RAD, 1.0, np.random.default_rng(0).normal(size=r.shape))
        final, _ = ps.rollout(particles.step, state, system, 40_000, every=1000)
        ps.check(final)
        assert final.r[:, 2].min() > 0.49
        np.testing.assert_allclose(
            particles.wall_loads(final, system).force[0], -len(r) * Z, atol=0.01 * len(r)
        )
