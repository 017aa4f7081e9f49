"""Each material under a prescribed motion, against its closed form; and materials in a scene."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_sim import mpm
from pallas_sim.mpm.materials import Motion
from pallas_sim.mpm.tensors import spectral_clip
from tests.mpm.scenes import CELL, DENSITY, RUBBER, block, run

YOUNG, POISSON = 1e6, 0.25
SHEAR = LAME = 4e5


def strained(material, *stages, steps=1000):
    """The Kirchhoff stress after each (velocity gradient, duration) in turn."""
    material, dim = material._checked("material"), len(stages[0][0])
    memory = jnp.zeros(material._memory_size(dim))

    def step(memory, motion):
        found = material._respond(material._constants(dim), memory, motion)
        return found.memory, found.stress

    for gradient, duration in stages:
        motion = Motion(jnp.asarray(gradient, float), jnp.asarray(duration / steps), jnp.asarray(DENSITY))
        memory, stress = jax.lax.scan(lambda x, _, motion=motion: step(x, motion), memory, length=steps)
    return np.asarray(stress[-1])


def shear(dim):
    return np.outer(np.eye(dim)[0], np.eye(dim)[-1])


@pytest.mark.parametrize("kind", [mpm.Elastic, mpm.Snow, lambda *moduli: mpm.Sand(*moduli, 1.0)])
def test_a_tiny_strain_follows_hookes_law(kind):
    strain = 1e-9 * np.array([[-3, 1, 0], [1, -2, 0.5], [0, 0.5, -4]])
    expected = 2 * SHEAR * strain + LAME * np.trace(strain) * np.eye(3)
    np.testing.assert_allclose(strained(kind(YOUNG, POISSON), (strain, 1), steps=10), expected, atol=1e-7)


def test_rubber_is_neo_hookean_and_turns_with_its_stress():
    turn = np.array([[0, -1, 0], [1, 0, 0], [0, 0, 0]])
    stress = strained(mpm.Elastic(YOUNG, POISSON), (np.diag([0.5, 0, 0]), 1), (turn, np.pi / 2), steps=20_000)
    np.testing.assert_allclose(stress, SHEAR * np.diag([0, np.e - 1, 0]) + LAME * 0.5 * np.eye(3), atol=500)


@pytest.mark.parametrize(("dim", "angle"), [(2, 35.0), (3, np.radians(35))])
def test_a_shear_test_shows_the_friction_angle_and_the_cohesion(dim, angle):
    stress = strained(mpm.Sand(YOUNG, POISSON, angle, 200.0), (-np.eye(dim), 1e-3), (shear(dim), 0.1))
    np.testing.assert_allclose(stress[0, -1], 200 - stress[-1, -1] * np.tan(np.radians(35)), rtol=0.01)


def test_sand_that_is_pulled_apart_gains_no_volume():
    sand, one = mpm.Sand(YOUNG, POISSON, 0.5), np.eye(3)
    assert not strained(sand, (one, 0.1), (-one, 0.099)).any()
    np.testing.assert_allclose(
        strained(sand, (one, 0.1), (-one, 0.101)), strained(sand, (-one, 0.001)), rtol=0.01
    )


@pytest.mark.parametrize("rate", [0.1, 100.0, 3000.0])
def test_steady_shear_follows_mu_of_i(rate):
    stress = strained(
        mpm.MuI(YOUNG, POISSON, 1e-3, 2500.0), (-np.eye(3), 5e-4), (rate * shear(3), 0.1 / rate)
    )
    pressure = -np.trace(stress) / 3
    inertial = rate * 1e-3 / np.sqrt(pressure / 2500)
    np.testing.assert_allclose(stress[0, 2] / pressure, 0.38 + 0.26 / (1 + 0.279 / inertial), rtol=2e-3)


def test_a_fluid_has_its_pressure_and_its_viscosity():
    stress = strained(mpm.Fluid(1e6, 3.0), (-np.eye(2), 1e-4), (5 * shear(2), 1))
    np.testing.assert_allclose(stress, [[-200, 15], [15, -200]], rtol=1e-3)


def test_snow_gives_way_and_hardens():
    stress, kept = strained(mpm.Snow(YOUNG, POISSON), (np.diag([-0.1, 0, 0]), 1)), np.log(0.975)
    hardness = np.exp(10 * (1 - np.exp(-0.1 - kept)))
    np.testing.assert_allclose(
        stress, hardness * kept * np.diag([2 * SHEAR + LAME, LAME, LAME]), rtol=1e-3, atol=1
    )


@pytest.mark.parametrize("values", [[-2, -2, 0.1], [0.3, 0.3, 0.3], [-3, 0, 4]])
def test_the_clipping_of_strain_has_its_slope_at_repeated_values(x64, values):
    rng = np.random.default_rng(0)
    axes, change = np.linalg.qr(rng.normal(size=(3, 3)))[0], rng.normal(size=(3, 3))

    def clipped(t):
        return spectral_clip((axes * values) @ axes.T + t * (change + change.T), -1 + t, 1 - 2 * t)

    np.testing.assert_allclose(jax.jacrev(clipped)(0.0), (clipped(1e-6) - clipped(-1e-6)) / 2e-6, atol=1e-7)


def neo_hookean(point, moduli):
    shear, lame = moduli
    return shear * (point.F @ point.F.T - jnp.eye(2)) + lame * jnp.log(jnp.linalg.det(point.F)) * jnp.eye(2)


def test_materials_share_a_scene_and_a_function_is_one():
    """Three blocks that never meet: of a function, of rubber, and of water."""
    alone, system = block(gravity=[0, 0])
    alone = alone.replace(v=20 * (alone.r - 0.02) * np.array([[1, -0.5]]))
    materials = [mpm.Material(neo_hookean, (2e5 / 2.6, 6e4 / 0.52)), RUBBER, mpm.Fluid(1e5)]
    mixed = mpm.make_system(2e-4, [-0.05, -0.05], [0.5, 0.2], CELL, materials)
    r = np.concatenate([alone.r + np.array([[0.15 * k, 0]]) for k in range(3)])
    state = mpm.make_state(
        mixed, r, alone.volume[0], DENSITY, np.tile(alone.v, (3, 1)), material=np.arange(192) // 64
    )
    own, rubber, water = np.split(mpm.stress(run(state, mixed, 20), mixed), 3)
    expected = mpm.stress(run(alone, system, 20), system)
    np.testing.assert_allclose([own, rubber], [expected, expected], atol=1e-4 * np.abs(expected).max())
    assert not water[:, 0, 1].any() and water[:, 0, 0].any()


@pytest.mark.slow
def test_a_function_can_stand_alone_or_keep_a_memory():
    def maxwell(point, _):
        pressure = point.memory - 1e5 * point.dt * jnp.trace(point.L)
        return -pressure[0] * jnp.eye(2), pressure

    def final(material):
        state, system = block(material)
        return run(state.replace(v=0.02 - state.r), system, 20).v

    fluid = final(mpm.Fluid(1e5, damping=0.0))
    np.testing.assert_allclose(final(mpm.Material(maxwell, memory=1)), fluid, atol=2e-4)
    np.testing.assert_allclose(final(lambda p: 1e5 * jnp.trace(p.H) * jnp.eye(2)), fluid, atol=2e-4)
