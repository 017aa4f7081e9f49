"""The areas that walls enclose on a plane, against plane geometry."""

import jax
import numpy as np
import pytest

from pallas_sim import particles
from pallas_sim.particles import Box, Cylinder, Plane
from pallas_sim.particles.model import plane_areas, prescribed_motion

X, Y, Z = np.eye(3)
FAR = np.array([50.0, -70.0, 30.0])
LID, SLOPE = Plane(0 * Z + FAR * Z, -Z), Plane(FAR, [0.6, 0, -0.8])
HEXAGON = [
    Plane(FAR - 0.01 * n, n) for n in (np.cos(a) * X + np.sin(a) * Y for a in np.arange(6) * np.pi / 3)
]


@jax.jit
def first_area(system):
    clock = prescribed_motion.started(len(system.walls), len(system.periodic), np.float32, 0)
    now = prescribed_motion.prepared(system, clock)
    return plane_areas.areas(now.walls, now.box)[0]


def area(walls, periodic=False):
    corner = FAR[: len(walls[0].point)] - 0.02
    return first_area(
        particles.make_system(1, corner, 0 * corner + 0.05, particles.Hooke(1), periodic, walls=walls)
    )


def test_a_sloping_lid_in_a_prism_with_a_side_twice_and_one_that_is_off():
    walls = [SLOPE, *HEXAGON, HEXAGON[1], Plane(FAR, X, active=False)]
    np.testing.assert_allclose(area(walls, True), 2 * 3**0.5 * 1e-4 / 0.8, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("walls", "periodic", "expected"),
    [
        ([LID], (True, True, False), 0.05**2),
        ([LID], (True, False, False), 0),
        ([LID, Box(FAR - 0.01, FAR + 0.02)], False, 0.03**2),
        ([LID, Cylinder(FAR, 0.01, length=0.1)], True, np.pi * 1e-4),
        ([LID, Cylinder(FAR, 0.01), Plane(FAR, X)], False, 0),
        ([SLOPE, Cylinder(FAR, 0.01)], False, 0),
        ([Plane(FAR[:2], [0.6, 0.8]), Plane(FAR[:2] - 0.01, [1, 0])], (True, False), 0.04 / 0.8),
    ],
)
def test_other_enclosures_and_those_without_a_simple_area(walls, periodic, expected):
    np.testing.assert_allclose(area(walls, periodic), expected, rtol=1e-5)


def test_a_stress_beside_a_mesh_needs_its_area():
    with pytest.raises(ValueError, match=r"walls\[0\].stress needs its `area`"):
        area([LID.replace(stress=1.0), particles.Mesh(np.eye(3), [[0, 1, 2]])])
