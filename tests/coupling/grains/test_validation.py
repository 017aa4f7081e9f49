"""Bodies in a bed of 44,000 grains of 4 mm, which is settled once."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import coupling, rigid
from tests.coupling.grains.scenes import crater_depth, load, settled_bed

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bed():
    return settled_bed(side=0.16, depth=0.1, rad=0.002, dt=3e-5)


@pytest.fixture(scope="module")
def ground(bed):
    grains, medium = bed
    return coupling.fit_ground(medium, grains)


def test_a_dropped_ball_follows_the_published_exponents(bed):
    """Uehara and others (2003): depth ~ diameter^(2/3) density^(1/2) (fall + depth)^(1/3)."""
    drops = np.array(list(itertools.product((0.02, 0.045), (1200, 3000), (0.04, 0.25))))
    depth = np.array([crater_depth(*bed, *drop) for drop in drops])
    factors = np.column_stack([drops[:, :2], drops[:, 2] + depth, np.full(len(drops), np.e)])
    exponents = np.linalg.lstsq(np.log(factors), np.log(depth))[0][:3]
    print(depth, exponents)
    np.testing.assert_allclose(exponents, [2 / 3, 1 / 2, 1 / 3], atol=0.07)


def forces_on_foot(foot, start, medium, medium_state=None):
    """On a foot that sinks at 0.1 m/s from the height `start`, for each millimetre."""
    robot = load(f'<body pos="0.03 -0.02 {start}"><joint type="slide" axis="0 0 -1"/>{foot}</body>')
    system = coupling.make_system(robot, medium)
    state = coupling.make_state(system, rigid.make_state(robot).replace(qvel=jnp.array([0.1])), medium_state)
    forces = []
    for _ in range(330):
        state = coupling.step(state, system, jnp.int32(1))
        forces.append(float(state.load[1, 2]))
    ps.check(state)
    return np.reshape(forces, (-1, 10)).mean(axis=1)


@pytest.mark.parametrize(
    "foot",
    ['size="0.02" pos="0 0 0.02"', 'type="box" size="0.025 0.015 0.02" pos="0 0 0.02"'],
    ids=["ball", "sole"],
)
def test_a_foot_meets_the_same_force_in_grains_and_in_the_ground_fitted_to_them(bed, ground, foot):
    (grains, medium), foot = bed, f'<geom {foot} mass="1e5"/>'
    start = ground.height + 0.003
    forces = forces_on_foot(foot, start, medium, grains), forces_on_foot(foot, start, ground)
    print(ground, *np.round(forces, 1))
    in_grains, in_ground = (
        x[13:].reshape(2, 10).mean(axis=1) for x in forces
    )  # 10 to 20, and 20 to 30 mm deep
    np.testing.assert_allclose(in_ground, in_grains, rtol=0.2)
