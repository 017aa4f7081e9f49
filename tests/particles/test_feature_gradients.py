"""Gradients through each law, wall and process, and through the measurements."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_sim import particles
from tests.particles.differences import check_each_leaf

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("x64")]


def crowd(dim, count=16, side=2.6):
    rng = np.random.default_rng(dim)
    grains = {"r": rng.uniform(0.2, side - 0.2, (count, dim)), "v": rng.normal(size=(count, dim))}
    grains |= {"rad": rng.uniform(0.3, 0.45, count), "mass": rng.uniform(1, 2, count)}
    return grains | {"omega": 3 * rng.normal(size=(count, 3) if dim == 3 else count)}


def motion(state):
    return jnp.sin(state.v).sum() + 0.1 * jnp.sin(state.omega).sum()


def system_of(given, dim, **options):
    box = {"box_anchor": [0] * dim, "box_length": [2.6] * dim}
    return particles.make_system(2e-3, **box | given, skin=0.03, **options)


def sticky_drum():
    law = particles.JKR(np.array([2e3, 4e3]), 0.3, 0.5, 0.7, 0.6, rolling_friction=0.1)
    drum = particles.Cylinder(np.full(2, 1.3), 1.1, omega=0.2)

    def loss(parameters):
        system = system_of(parameters[1], 2, periodic=False)
        state = particles.make_state(system, **parameters[0], material=np.arange(8) % 2)
        return motion(particles.step(state, system, 12))

    return loss, (crowd(2, 8), {"law": law, "walls": [drum]})


def every_wall():
    vector, spin = np.array([0.3, -0.2, 0.9]), np.array([0.5, 1, -1])
    corners = np.array([[0, 0, 0.3], [3, 0, 0.2], [3, 3, 0.5], [0, 3, 0.1]])
    walls = [
        particles.Box(np.full(3, 0.1), np.full(3, 2.5), velocity=vector),
        particles.Box(np.full(3, 1.1), np.full(3, 1.4), inside=False, omega=spin),
        particles.Cylinder(np.array([1.9, 1, 1.3]), 0.3, vector, 1.0, inside=False),
        particles.Cone(np.array([1.3, 1.3, 0.6]), vector, 1.2, 0.6, 1.0),
    ]
    law = particles.DMT(3e3, 0.3, 0.2, 0.7, 0.3, rolling_friction=0.1, twisting_friction=0.05)

    def loss(parameters):
        mesh = particles.Mesh(faces=[[0, 1, 2], [0, 2, 3]], **parameters[2])
        system = system_of(parameters[1] | {"walls": [*parameters[1]["walls"], mesh]}, 3, periodic=False)
        state = particles.step(particles.make_state(system, **parameters[0]), system, 12)
        loads = particles.wall_loads(state, system)
        return motion(state) + 0.01 * (loads.force.sum() + loads.torque.sum())

    return loss, (crowd(3), {"law": law, "walls": walls}, {"vertices": corners, "omega": spin})


def bodies():
    def loss(parameters):
        given = parameters[1] | {"body_force": particles.BodyForce(lambda x, k: -k * x.r, parameters[2])}
        system = system_of(given, 3, periodic=False)
        state = particles.make_state(system, **parameters[0], clump=[0, 0, 0, 1, 1] + [-1] * 11, spare=1)
        state = particles.step(particles.bond(state, system, [[4, 5], [5, 6], [7, 9]]), system, 6)
        state, _ = particles.insert(state, system, np.full((1, 3), 5.0), 0.3, 1.0, parameters[3])
        state = particles.step(state, system, 6)
        return motion(state) + 0.01 * particles.energies(state, system).total

    given = {"law": particles.Hertz(3e3, 0.3, 0.7, 0.3), "thermostat": particles.Langevin(0.5, 2.0)}
    given["bond"] = particles.Bond(3e3, 0.25, radius=0.8, damping=0.1)
    return loss, (crowd(3), given, 3.0, np.ones((1, 3)))


def sheared_fluid():
    grains = crowd(2, 25) | {"r": particles.lattice([0, 0], [4.5, 4.5], 0.9)}
    del grains["omega"]

    def loss(parameters):
        system = system_of(parameters[1], 2, search="cells")
        state = particles.step(particles.make_state(system, **parameters[0]), system, 40)
        slabs = particles.profile(state, system, bins=3)
        return motion(state) + particles.stress(state, system).sum() + (slabs.packing_fraction**2).sum()

    given = {"law": particles.WCA(1.0), "shear_rate": 1.5, "strain_rate": np.array([-0.2, 0.1])}
    return loss, (grains, given | {"box_length": np.array([4.5, 4.5])})


def mixed_sizes():
    def loss(parameters):
        system = system_of(parameters[1], 2, search="cells", periodic=False)
        return motion(particles.step(state.replace(**parameters[0]), system, 12))

    grains, given = crowd(2, 30), {"law": particles.Hooke(300.0, 100.0, 2.0, 1.0, 0.3)}
    grains["rad"] = np.array([1.0] + [0.1] * 29)
    # At rest: a history made with the same velocities would sit exactly on the kink of Coulomb's limit.
    state = particles.make_state(
        system_of(given, 2, search="cells", periodic=False), grains["r"], grains["rad"], 1
    )
    assert state.neighbors.large
    return loss, (grains, given)


@pytest.mark.parametrize("case", [sticky_drum, every_wall, bodies, sheared_fluid, mixed_sizes])
def test_every_parameter(case):
    loss, parameters = case()
    check_each_leaf(loss, jax.tree.map(lambda x: jnp.asarray(x, float), parameters), idle_share=0.2)


def test_the_gradient_of_a_minimum():
    """Two stacked discs sink by 3 m g / kn, of which the derivative by kn is known."""

    def height(kn):
        floor = particles.Plane([0, 0], [0, 1])
        system = particles.make_system(5e-3, [0, 0], [4, 4], particles.Hooke(kn), False, [0, -1], [floor])
        state = particles.make_state(system, [[1, 0.5], [1, 1.5]], 0.5, 1.0)
        return particles.minimize(state, system, 600, 1e-10).r[1, 1]

    np.testing.assert_allclose(jax.jit(jax.value_and_grad(height))(100.0), [1.47, 3e-4], rtol=1e-5)
