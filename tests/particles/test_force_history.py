"""Hertz(history="force") against closed forms. test_against_lammps.py has it beside mindlin/force."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_sim import particles
from pallas_sim.scenes import read_scene
from tests.particles.differences import check_each_leaf

YOUNG, POISSON, RAD = 7e10, 0.25, 1e-3
SHEAR = YOUNG / (4 * (1 + POISSON) * (2 - POISSON))  # G*
X, Y, Z = jnp.eye(3)


def glass(history, **more):
    law = particles.Hertz(YOUNG, POISSON, friction=0.5, rolling_friction=0.5, twisting_friction=0.5)
    return law.replace(history=history, **more)


def contact(overlap, history, slip=0 * X, spin=0 * X):
    """A step of one second, so that `slip` and `spin` are a distance and an angle."""
    numbers = {"overlap": overlap, "normal_speed": 0.0, "rad": RAD, "mass": 1e-5, "dt": 1.0}
    arrays = {name: jnp.asarray(x) for name, x in numbers.items()}
    return particles.Contact(normal=Z, slip=slip, spin=spin, history=history, **arrays)


@pytest.mark.parametrize(("history", "growth"), [("force", 1), ("stretch", 2)])
def test_pressing_a_stuck_contact_adds_friction_only_to_a_stretch(history, growth):
    law, stiffness = glass(history), 8 * SHEAR * np.sqrt(RAD * 1e-7)
    sheared = law(contact(1e-7, jnp.zeros(3), slip=1e-8 * X, spin=1e-5 * (Y + Z)))
    pressed = law(contact(4e-7, sheared.history))
    for response, factor in ((sheared, 1), (pressed, growth)):
        np.testing.assert_allclose(response.force[0], -factor * stiffness * 1e-8, rtol=1e-5)
        np.testing.assert_allclose(response.torque[1:], -factor * stiffness * RAD**2 * 1e-5, rtol=1e-5)


def test_each_slip_adds_force_at_the_stiffness_of_its_time_up_to_coulombs_limit():
    law, stiffness = glass("force"), 8 * SHEAR * np.sqrt(RAD * 1e-7)
    first = law(contact(1e-7, jnp.zeros(3), slip=1e-8 * X))
    second = law(contact(4e-7, first.history, slip=1e-8 * X))
    np.testing.assert_allclose(second.force[0], -(1 + 2) * stiffness * 1e-8, rtol=1e-5)
    energy = law._as_arrays()._energy(contact(4e-7, second.history))
    normal_energy = 2 / 5 * second.force[2] * 4e-7
    np.testing.assert_allclose(energy, normal_energy + second.force[0] ** 2 / (2 * 2 * stiffness), rtol=1e-5)
    relieved = law(contact(1e-8, second.history))
    np.testing.assert_allclose(relieved.force[0], -0.5 * relieved.force[2], rtol=1e-5)


def impacts(law, angles):
    """1 mm beads that meet a floor at a normal speed of 1 m/s."""
    count, mass = len(angles), 2500 * 4 / 3 * np.pi * RAD**3
    floor = particles.Plane([0, 0, 0], [0, 0, 1])
    system = particles.make_system(2e-8, [0, 0, 0], [0.01, 0.004 * count, 0.01], law, False, walls=[floor])
    r = np.outer(np.arange(count), 0.004 * Y) + np.array([0.005, 0.002, RAD])
    return particles.make_state(
        system, r, RAD, mass, np.outer(np.tan(angles), X) - np.array([0, 0, 1])
    ), system


def test_an_oblique_elastic_impact_gains_no_energy():
    angles = np.radians(np.linspace(2, 80, 27))
    state, system = impacts(particles.Hertz(YOUNG, POISSON, friction=0.5, history="force"), angles)
    final = particles.step(state, system, 600)
    energy = np.sum(final.v**2, 1) + 0.4 * RAD**2 * np.sum(final.omega**2, 1)
    np.testing.assert_allclose(final.v[:, 2], 1, rtol=1e-4)
    assert np.all(energy <= np.sum(state.v**2, 1) * (1 + 1e-4))  # the time step's error in the line above
    # At 80 degrees it slides throughout, and loses mu (1 + e) times the normal speed.
    np.testing.assert_allclose(state.v[-1, 0] - final.v[-1, 0], 1, rtol=1e-3)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("slip", [1e-8, 1e-6], ids=["stuck", "sliding"])
def test_the_slopes_of_a_contact_agree_with_differences(slip):
    def loss(parameters):
        law, overlap, slip = parameters
        first = law(contact(overlap, jnp.zeros(3), slip=slip * X))
        return law(contact(2 * overlap, first.history, slip=slip * Y)).force.sum()

    law = particles.Hertz(YOUNG, POISSON, friction=0.5, history="force")._as_arrays()
    check_each_leaf(loss, (law, jnp.array(1e-7), jnp.array(slip)), idle_share=0.2)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_gradients_through_impacts_agree_with_differences():
    law = particles.Hertz(YOUNG, POISSON, restitution=0.8, friction=0.5, history="force")
    state, system = impacts(law, np.radians([10, 35, 70]))

    def loss(parameters):
        law, v = parameters
        final = particles.step(state.replace(v=v), system.replace(law=law, dt=1e-7), 50)
        return jnp.sum(final.v**2) + RAD * jnp.sum(final.omega)

    check_each_leaf(loss, (system.law, state.v))


def test_an_unknown_history_and_a_state_of_the_other_kind_are_refused():
    with pytest.raises(ValueError, match="'Force' but must be 'stretch' or 'force'"):
        glass("Force")
    state, system = impacts(particles.Hertz(YOUNG, POISSON, friction=0.5), np.zeros(1))
    with pytest.raises(ValueError, match="another kind of law; call make_state"):
        particles.step(state, system.replace(law=system.law.replace(history="force")))


def test_a_scene_can_ask_for_it(tmp_path):
    (tmp_path / "scene.toml").write_text("""
        [system]
        dt = 1e-4
        box_length = [9, 9]
        [law]
        kind = "hertz"
        young = 1e3
        poisson = 0.3
        history = "force"
        [[grains]]
        r = [[1, 1]]
        rad = 0.5
        mass = 1
        [run]
        steps = 1
    """)
    assert read_scene(tmp_path / "scene.toml").system.law.history == "force"
