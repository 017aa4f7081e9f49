"""A box that holds a stress; and all that grains do to their boundaries under grad, vmap and slabs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import particles
from tests.particles.differences import check_each_leaf
from tests.particles.slabs.beds import assert_same, bed

X, Y = np.eye(2)
ORIGIN, RAD, KN = np.array([30.0, -20.0]), 1e-3, 1e5


def square_lattice(law, jitter=0.0, across=6, **settings):
    system = particles.make_system(1e-6, ORIGIN, [across * 2.05 * RAD] * 2, law, **settings)
    r = (np.indices((across, across)).reshape(2, -1).T + 0.5) * 2.05 * RAD
    return system, ORIGIN + r + jitter * RAD * np.random.default_rng(0).uniform(-1, 1, r.shape)


def test_a_box_brings_a_lattice_to_the_spacing_that_bears_each_stress():
    """Each contact along x bears the stress times the spacing along y, and the other way round."""
    system, r = square_lattice(particles.Hooke(KN, restitution=0.5), stress=[200.0, 300.0])
    state = particles.step(particles.make_state(system, r, RAD, 1e-3), system, 6000)
    ps.check(state)
    spacing = np.linalg.solve([[KN, 200], [300, KN]], [2 * RAD * KN] * 2)
    np.testing.assert_allclose(particles.box(state, system)[1], 6 * spacing, rtol=1e-6)
    np.testing.assert_allclose(particles.stress(state, system), np.diag([200, 300]), atol=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stress": [1, 1], "periodic": (True, False)}, "stress is for periodic axes"),
        ({"stress": [1, 1, 1]}, "each of the 2 axes"),
        ({"stress": 1, "strain_rate": [0, -1]}, "leave that axis out of `stress`"),
        ({"stress": [1, np.nan]}, "must be finite"),
        ({"max_strain_rate": 1}, "holds a `stress`"),
    ],
)
def test_a_stress_that_no_box_can_hold_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        square_lattice(particles.Hooke(KN), **settings)


@pytest.mark.slow
def test_a_sheared_box_of_clumps_and_bonds_holds_its_normal_stress():
    law, bond = particles.Hooke(KN, KN, restitution=0.3, friction=0.3), particles.Bond(1e8, damping=0.3)
    system, r = square_lattice(law, 0.02, 12, stress=[None, 500.0], shear_rate=1.0, bond=bond)
    rows = np.arange(len(r))
    state = particles.make_state(system, r, RAD, 1e-3, clump=np.where(rows % 6 < 2, rows // 6, -1))
    state = particles.bond(state, system, np.stack([rows[2::6], rows[3::6]], 1))
    state = particles.step(state, system, 20_000)
    final, found = ps.rollout(
        particles.step, state, system, 100_000, every=1003, record=lambda x: particles.stress(x, system)[1, 1]
    )
    ps.check(final)
    is_held = np.isclose(found, 500, rtol=0.01, atol=0)
    if (~is_held).sum() == 1:  # rounding decides whether a sample falls in that moment
        pytest.xfail("it is up to 2.5% off for 700 steps, while the lattice collapses")
    assert is_held.all(), found


def boundaries(p, length=3.0, height=2.0):
    """Around a bed that is periodic along x."""
    line = [[-1.0, 0.02], [length / 3, 0.02], [length + 1, 0.02]]
    swing = [
        particles.Oscillation(p["frequency"], p["amplitude"] * Y),
        particles.Trajectory(p["times"], p["shift"]),
    ]
    walls = [
        particles.Mesh(
            line,
            [[0, 1], [1, 2]],
            surface_velocity=p["belt"] * X,
            motion=swing,
            archard=p["archard"],
            finnie=p["finnie"],
        ),
        particles.Plane([0, height - 0.02], -Y, stress=p["stress"], area=length, off_at=9.0),
        particles.Plane([0, height - 0.01], -Y, mass=p["mass"], force=p["force"]),
        particles.Plane([0, 0.01], Y, motion=particles.Motion(lambda t, a: a * t * t * Y, p["rise"])),
    ]
    return {"walls": walls, "periodic": (True, False), "stress": p["pressure"]}


PARAMETERS = {
    **{"frequency": 3.0, "amplitude": 0.01, "belt": 0.7, "archard": 0.2, "finnie": 0.3, "rise": 0.5},
    **{"stress": 12.0, "mass": 5.0, "force": 20.0, "pressure": 15.0},
    **{"times": [0.0031, 0.5], "shift": [[0.0, 0.0], [0.1, 0.02]]},
}


@pytest.mark.slow
def test_gradients_by_all_that_moves_a_boundary(x64):
    rng = np.random.default_rng(0)
    r = np.indices((3, 2)).reshape(2, -1).T + 0.5 + rng.uniform(-0.004, 0.004, (6, 2))
    r[0, 1], v = (
        0.535,
        0.2 * rng.normal(size=r.shape) - 0.5 * np.outer(np.arange(6) == 0, Y),
    )  # it will strike

    def loss(p):
        law = particles.Hertz(p["young"], 0.3, restitution=0.6, friction=0.4)
        system = particles.make_system(2e-3, [0, 0], [3, 2], law, max_strain_rate=9.0, **boundaries(p))
        state = particles.step(particles.make_state(system, r, 0.51, 1.0, v, capacity=5), system, 30)
        faces, moved = particles.face_loads(state, system), state.clock.moved
        parts = [state.v, moved.shift, moved.strain, faces.archard, faces.finnie, faces.force / 100]
        return sum((x * jnp.cos(jnp.arange(x.size).reshape(x.shape))).sum() for x in parts)

    check_each_leaf(
        loss, jax.tree.map(jnp.asarray, PARAMETERS | {"young": 5e3}, is_leaf=lambda x: isinstance(x, list))
    )


@pytest.mark.slow
def test_slabs_and_a_batch_of_worlds_load_their_boundaries_as_one_system_does(x64):
    state, system = bed([24.0, 6.0], max_strain_rate=2.0, **boundaries(PARAMETERS, 24.0, 6.0))
    expected = particles.step(state, system, 100)
    slabs = particles.join(particles.step(particles.split(state, system, rows=192, halo=32), system, 100))
    worlds = jax.vmap(lambda x: particles.step(state, system.replace(stress=x), 100))(jnp.array([15.0, 30.0]))
    assert (
        expected.clock.wear.total.any(0).all()
        and worlds.clock.moved.strain[1, 0] < expected.clock.moved.strain[0]
    )
    for found in (slabs, jax.tree.map(lambda x: x[0], worlds)):
        assert_same(found, expected)
        jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-9), found.clock, expected.clock)
