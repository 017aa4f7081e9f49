"""Walls hold, slip, rub, stick and push as mechanics says, and report their loads."""

import numpy as np
import pytest

from pallas_sim import mpm
from tests.mpm.scenes import CELL, DENSITY, RUBBER, SAND, G, block, floor, run

slow = pytest.mark.slow
WATER = mpm.Fluid(1e5, viscosity=0.5)


def sheet(dim, **options):
    """The floor as a mesh, with seams under the block."""
    if dim == 2:
        return mpm.Mesh([[-1, 0], [0.023, 0], [1, 0]], [[0, 1], [2, 1]], **options)
    corners = [[-1, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0], [0.023, 0.017, 0]]
    return mpm.Mesh(corners, [[0, 1, 4], [1, 2, 4], [3, 2, 4], [3, 0, 4]], **options)


@pytest.mark.parametrize("friction", [0.0, 0.2, 0.6])
@pytest.mark.parametrize(
    ("wall", "dim"), [(floor, 2), pytest.param(sheet, 2, marks=slow), pytest.param(sheet, 3, marks=slow)]
)
def test_a_block_on_a_slope_follows_coulomb(wall, dim, friction):
    angle, axes = 0.35, np.eye(dim)
    gravity = G * (np.sin(angle) * axes[0] - np.cos(angle) * axes[-1])
    final = run(*block(RUBBER, [wall(dim)], dim=dim, gravity=gravity, wall_friction=friction), 1000)
    expected = 0.2 * G * max(np.sin(angle) - friction * np.cos(angle), 0)
    np.testing.assert_allclose(final.v[:, 0].mean(), expected, atol=0.01)


@pytest.mark.parametrize("height", [0.0, 0.0043, 0.0048])
def test_a_dropped_block_comes_to_rest_on_the_floor_and_loads_it(height):
    state, system = block(RUBBER, [floor(height=height)], lower=np.array([0, 0.02]))
    final = run(state, system, 10_000)
    np.testing.assert_allclose(final.r[:, 1].min(), height + CELL / 4, atol=0.1 * CELL)
    loads, weight = mpm.wall_loads(final, system), G * state.mass.sum()
    np.testing.assert_allclose(loads.force, [[0, -weight]], atol=0.02 * weight)
    np.testing.assert_allclose(loads.torque, -weight * final.r[:, 0].mean(), rtol=0.03)


@slow
def test_a_sticky_ceiling_holds_a_block_and_a_smooth_one_lets_go():
    ceiling = mpm.Plane([0, 0.04], [0, -1])
    assert run(*block(RUBBER, [ceiling], sticky=True), 400).r[:, 1].max() > 0.037
    np.testing.assert_allclose(run(*block(RUBBER, [ceiling]), 400).v[:, 1], -G * 0.08, rtol=1e-4)


@slow
def test_moving_walls_carry_a_block_and_take_its_momentum():
    lift = floor(velocity=[0, 0.1], surface_velocity=[0.2, 0])
    state, system = block(RUBBER, [lift], wall_friction=0.4)
    after = run(state, system, 1)
    gained = (state.mass[:, None] * (after.v - state.v)).sum(0) / 2e-4 + np.array([0, G]) * state.mass.sum()
    np.testing.assert_allclose(mpm.wall_loads(state, system).force[0], -gained, rtol=1e-4)
    final = run(state, system, 2000)
    np.testing.assert_allclose(final.v.mean(0), [0.2, 0.1], atol=0.01)
    np.testing.assert_allclose(final.r[:, 1].min(), 0.04 + CELL / 4, atol=0.1 * CELL)


@slow
def test_a_turning_drum_spins_a_viscous_fluid_up():
    drum = mpm.Cylinder([0.05, 0.05], 0.08, omega=5.0)
    state, system = block(mpm.Fluid(1e5, 10.0), [drum], lower=-0.03, side=0.16, gravity=[0, 0], sticky=True)
    final = run(state, system, 5000)
    np.testing.assert_allclose(final.v, 5 * (final.r - 0.05)[:, ::-1] * np.array([[-1, 1]]), atol=0.004)


def cup(thickness=None):
    """A V that holds the block, from a mesh, or from two slabs that are far thinner than a cell."""
    if thickness is None:
        return [
            mpm.Mesh(
                [[-0.04, 0.14], [-0.007, -0.012], [0.053, -0.016], [0.11, 0.14]], [[0, 1], [1, 2], [2, 3]]
            )
        ]
    slabs = [
        ([-0.007, -0.016], [0.06, -0.016]),
        ([-0.007, -0.016], [-0.007, 0.14]),
        ([0.053, -0.016], [0.053, 0.14]),
    ]
    return [mpm.Box(lower, np.add(upper, thickness), inside=False) for lower, upper in slabs]


@pytest.mark.parametrize(
    "walls",
    [
        cup(),
        pytest.param(cup(CELL / 20), marks=slow),
        pytest.param([mpm.Cone([0.02, -0.03], [0, 1], 0.17, 0.0, 0.16)], marks=slow),
    ],
)
def test_a_thin_wall_does_not_leak(walls):
    state, system = block(WATER, walls, v=[0.2, -1.0])
    final = run(state, system, 8000)
    weight = G * state.mass.sum()
    assert final.r[:, 1].min() > -0.03 and np.abs(final.v).max() < 0.05
    np.testing.assert_allclose(mpm.wall_loads(final, system).force.sum(0), [0, -weight], atol=0.05 * weight)


@slow
def test_a_thin_wall_keeps_two_levels_of_water_apart():
    walls = [mpm.Box([0, 0], [0.2, 0.2]), mpm.Mesh([[0.103, -1], [0.103, 1]], [[0, 1]])]
    system = mpm.make_system(2e-4, [0, 0], [0.2, 0.2], CELL, WATER, [0, -G], walls)
    (left, volume), (right, other) = (
        mpm.fill(system, [0, 0], [0.103, 0.12]),
        mpm.fill(system, [0.103, 0], [0.2, 0.04]),
    )
    volumes = np.repeat([volume, other], [len(left), len(right)])
    final = run(mpm.make_state(system, np.concatenate([left, right]), volumes, DENSITY), system, 10_000)
    assert (final.r[: len(left), 0] < 0.103).all() and (final.r[len(left) :, 0] > 0.103).all()
    np.testing.assert_allclose(
        [final.r[: len(left), 1].mean(), final.r[len(left) :, 1].mean()], [0.06, 0.02], atol=0.003
    )
    thrust = DENSITY * G * (0.12**2 - 0.04**2) / 2
    np.testing.assert_allclose(mpm.wall_loads(final, system).force[1, 0], thrust, rtol=0.1)


@slow
def test_a_thin_blade_ploughs_all_the_sand_before_it():
    blade = mpm.Mesh([[0, -1, -1], [0, 1, -1], [0, 0, 2]], [[0, 1, 2]], velocity=[0.3, 0, 0])
    final = run(*block(SAND, [floor(3), blade], dim=3, wall_friction=[0.5, 0.2]), 1000)
    assert final.r[:, 0].min() > 0.06 and final.r[:, 2].min() > 0


@slow
def test_a_wall_that_is_switched_off_lets_go():
    final = run(*block(RUBBER, [floor(off_at=0.1)]), 750)
    np.testing.assert_allclose(final.v[:, 1].mean(), -G * 0.05, atol=0.02)
