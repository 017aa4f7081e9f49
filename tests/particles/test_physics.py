"""Against closed forms, beyond those of test_validation.py."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_sim import particles
from tests.particles.scenes import energies, gaps, offsets, random_scene

pytestmark = pytest.mark.usefixtures("x64")


def open_space(dt, law, dim=3, **options):
    return particles.make_system(dt, np.zeros(dim), np.ones(dim), law, periodic=False, **options)


def floor(dim):
    return [particles.Plane(point=np.zeros(dim), normal=3 * np.eye(dim)[-1])]


@pytest.mark.parametrize(("dim", "share"), [pytest.param(3, 5 / 7, marks=pytest.mark.slow), (2, 2 / 3)])
def test_sliding_turns_into_rolling(dim, share):
    law = particles.Hooke(kn=1e6, kt=3e5, gamma_n=500, gamma_t=500, friction=0.3)
    system = open_space(1e-4, law, dim, gravity=-10 * np.eye(dim)[-1], walls=floor(dim))
    state = particles.make_state(system, [(0.5 - 1e-5) * np.eye(dim)[-1]], 0.5, 1.0, [np.eye(dim)[0]])
    sliding, rolling = particles.step(state, system, 500), particles.step(state, system, 3000)
    np.testing.assert_allclose(sliding.v[0, 0], 1 - 0.3 * 10 * 0.05, rtol=1e-3)
    spin = rolling.omega[0, 1] if dim == 3 else -rolling.omega[0]
    np.testing.assert_allclose([rolling.v[0, 0], spin * 0.5], share, rtol=1e-4)


def test_static_friction_holds_a_grain_through_rebuilds():
    """Squeezed between two frozen grains, it sags by m g / (2 kt) and stays, while another flies by."""
    law = particles.Hooke(kn=1e5, kt=2e4, gamma_t=200, friction=0.5)
    system = open_space(2e-4, law, 2, gravity=[0, -1], search="cells", skin=0.01)
    r, v = [[0, 0], [-0.99, 0], [0.99, 0], [-50, 30]], [[0, 0], [0, 0], [0, 0], [100, 0]]
    state = particles.make_state(system, r, 0.5, 1.0, v, frozen=[False, True, True, False])
    state = particles.step(state, system, 5000)
    # The tilt of the two normal forces of 1000 N takes away 2 * 1000 / 0.99 of the stiffness.
    np.testing.assert_allclose(state.r[0], [0, -1 / (4e4 - 2000 / 0.99)], rtol=1e-3, atol=1e-12)
    np.testing.assert_array_equal(state.r[1:3], r[1:3])


@pytest.mark.parametrize("dim", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_friction_conserves_momentum_and_angular_momentum(dim):
    def momenta(state):
        r, v = (np.pad(x, ((0, 0), (0, 3 - dim))) for x in (state.r, state.v))
        mass, inertia = (
            np.asarray(state.mass),
            np.asarray((0.4 if dim == 3 else 0.5) * state.mass * state.rad**2),
        )
        spin = inertia @ np.asarray(state.omega) * (1 if dim == 3 else np.eye(3)[2])
        return mass @ v, mass @ np.cross(r, v) + spin

    state, system = random_scene(3, (9, 9) if dim == 2 else (5, 5, 5), False)
    state = state.replace(frozen=np.zeros(150, bool))
    after = particles.step(state, system, 200)
    assert np.abs(after.omega - state.omega).max() > 1
    np.testing.assert_allclose(momenta(after), momenta(state), atol=1e-9)


@pytest.mark.slow
def test_energy_error_is_of_second_order():
    state, system = random_scene(4, (6, 6, 6), True, law=particles.Hertz(young=500.0, poisson=0.0))
    rad = np.asarray(state.rad)
    reduced = rad[:, None] * rad[None] / (rad[:, None] + rad[None])

    def energy(state):
        return (
            energies(state)[0]
            + (8 / 15 * 250 * reduced**0.5 * np.maximum(-gaps(state, system), 0) ** 2.5).sum() / 2
        )

    errors = [energy(particles.step(state, system.replace(dt=0.1 / n), n)) - energy(state) for n in (50, 100)]
    np.testing.assert_allclose(errors[0] / errors[1], 4, rtol=0.05)


def test_free_flight_wraps_and_follows_the_system_of_the_step():
    system = particles.make_system(0.01, [1, 1], [2, 2], particles.Hooke(kn=1.0), periodic=(True, False))
    state = particles.make_state(system, [[2, 2]], 0.1, 1.0, [[3.25, 0]])
    state = particles.step(state, system.replace(gravity=[0, -10]), 100)
    np.testing.assert_allclose(state.r, [[1.25, -3]], atol=1e-12)


def test_a_law_of_the_users_own():
    def cubic(contact, params):
        return params["k"] * contact.overlap**3 * contact.normal

    state, system = random_scene(5, (6, 6, 6), True, law=particles.Law(cubic, {"k": 7.0}))
    offset = offsets(state, system)
    size = 7 * np.maximum(-gaps(state, system), 0) ** 3 / (np.linalg.norm(offset, axis=-1) + np.eye(150))
    force = np.where(np.asarray(state.frozen)[:, None], 0, (size[..., None] * offset).sum(1))
    np.testing.assert_allclose(state.a * state.mass[:, None], force, atol=1e-12)


def test_a_law_of_the_users_own_with_a_history():
    def tether(contact, stiffness):
        stretch = contact.history + contact.normal_speed * contact.normal * contact.dt
        return -stiffness * stretch, stretch

    system = open_space(1e-3, particles.Law(tether, 2.0), 2)
    state = particles.make_state(system, [[0, 0], [0.5, 0]], 0.5, 1.0, [[-0.1, 0], [0.1, 0]])
    np.testing.assert_allclose(particles.step(state, system, 1000).v[1, 0], 0.1 * jnp.cos(2.0), rtol=1e-5)
