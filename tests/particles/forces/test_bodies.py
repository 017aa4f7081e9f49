"""Clumps, bonds, a body force and the thermostat, in scenes of one form."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.spatial.transform import Rotation

import pallas_sim as ps
from pallas_sim import particles

pytestmark = pytest.mark.usefixtures("x64")

X, Y, Z = np.eye(3)
ROWS, CHAIN = 16, np.arange(6, 16)  # rows 0 to 2 and 3 to 5 are clumps, and the others a bonded chain
CORNER = np.array([[0, 0, 0], [0.8, 0, 0], [0, 0.6, 0.3]])
START = np.concatenate([CORNER + 10 * Y, CORNER + 20 * Y, np.outer(1.25 * np.arange(10), X)])
RAD, MASS = np.array([0.5, 0.4, 0.3] * 2 + [0.5] * 10), np.array([2, 1, 0.5] * 2 + [1] * 10)
YOUNG, AREA = 1e5, np.pi * 0.25


def pull(grain, params):
    """A force and a torque for each row, and drag."""
    force, torque = (params[name][grain.row] for name in ("force", "torque"))
    return force - params["drag"] * grain.mass * grain.v, torque - params["drag"] * 0.1 * grain.omega


def scene(r=START, v=0 * START, omega=0 * START, frozen=False, loads=(), bath=(0, 0), **bond):
    system = particles.make_system(
        2e-4,
        [-20] * 3,
        [60] * 3,
        particles.Hertz(1e4, 0.3, friction=0.5),
        body_force=particles.BodyForce(
            pull, {"force": 0 * START, "torque": 0 * START, "drag": 0.0} | dict(loads)
        ),
        thermostat=particles.Langevin(*bath),
        bond=particles.Bond(YOUNG, **{"tensile_strength": 1e9, "shear_strength": 1e9} | bond),
    )
    clump = [7] * 3 + [9] * 3 + [-1] * 10
    state = particles.make_state(system, r, RAD, MASS, v, omega, frozen, clump=clump, spare=0)
    return particles.bond(state, system, gap=0.26), system


def momenta(state):
    r, v, omega = map(np.asarray, (state.r, state.v, state.omega))
    return MASS @ v, MASS @ np.cross(r, v) + 0.4 * MASS * RAD**2 @ omega


def test_a_clump_tumbles_by_eulers_equations():
    spin, mass = np.array([1.0, 2, 3]), MASS[:3]
    center = mass @ START[:3] / mass.sum()
    arms = START[:3] - center
    inertia = mass @ ((arms**2).sum(1) + 0.4 * RAD[:3] ** 2) * np.eye(3) - arms.T * mass @ arms
    v, omega = 0 * START, 0 * START
    v[:3], omega[:3] = np.cross(spin, arms) + X, spin

    def turning(_, matrix):
        matrix = matrix.reshape(3, 3)
        return np.cross(matrix @ np.linalg.solve(inertia, matrix.T @ inertia @ spin), matrix.T).T.ravel()

    matrix = solve_ivp(turning, (0, 2), np.eye(3).ravel(), rtol=1e-11, atol=1e-11).y[:, -1].reshape(3, 3)
    final = particles.step(*scene(v=v, omega=omega), 10_000)
    np.testing.assert_allclose(final.r[:3], center + 2 * X + arms @ matrix.T, atol=1e-6)
    orientation = Rotation.from_quat(np.array(final.clumps.orientation[0]), scalar_first=True)
    np.testing.assert_allclose(orientation.as_matrix(), matrix, atol=1e-6)


def test_clumps_and_a_chain_collide_and_conserve_momentum():
    r, v = START.copy(), 0 * START
    r[:3], r[3:6], v[:3], v[3:6] = CORNER + [3, 1.2, 0.2], CORNER + [3.3, 3, 0], -2 * Y, -4 * Y  # noqa: RUF005
    state, system = scene(r, v)
    final = particles.step(state, system, 5000)
    assert np.abs(final.v[CHAIN]).max() > 0.5 and np.abs(final.v[3] + 4 * Y).max() > 0.5
    np.testing.assert_allclose(momenta(final), momenta(state), atol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(final.r[1] - final.r[0]), 0.8, rtol=1e-12)
    before, after = (particles.energies(x, system).total for x in (state, final))
    assert 0.7 * before < after < before  # friction takes some


def test_a_clump_moves_as_one_across_the_edge_of_the_box_and_goes_as_one():
    v = 0 * START
    v[3:6] = 10 * Y
    state, system = scene(v=v)
    halfway = particles.step(state, system, 9900)
    assert halfway.r[5, 1] < 0 < halfway.r[3, 1]
    final = particles.step(halfway.replace(r=halfway.r), system, 1100)  # stale, so it is weighed anew
    np.testing.assert_allclose(final.r[3:6], CORNER - 18 * Y, atol=1e-9)
    left = particles.remove(final, np.isin(np.arange(ROWS), [4, 8]))
    assert np.flatnonzero(~left.active).tolist() == [3, 4, 5, 8] and left.bonds.intact.sum() == 7


def loaded(force=0 * X, torque=0 * X, **bond):
    """The chain, held at one end and loaded at the other, after it has come to rest."""
    tip = np.arange(ROWS)[:, None] == ROWS - 1
    loads = {"force": tip * force, "torque": tip * torque, "drag": 0.0}
    state, system = scene(frozen=np.arange(ROWS) == CHAIN[0], loads=loads, **bond)
    for drag in (300.0, 30.0, 3.0):  # without overshooting
        loads = system.body_force.replace(params=system.body_force.params | {"drag": drag})
        state = particles.step(state, system.replace(dt=5e-4, body_force=loads), 25_000)
    return state, system


def test_a_bonded_chain_is_an_elastic_beam():
    length, second_moment, shear_modulus = 9 * 1.25, AREA * 0.25 / 4, YOUNG / 2.5
    state, system = loaded(1e-2 * X + 1e-4 * Z, 1e-4 * X)
    # Timoshenko's cantilever, whose moment is taken at the middle of each of nine bonds.
    bent = length**3 / (3 * YOUNG * second_moment) * (1 - 1 / (4 * 81)) + length / (shear_modulus * AREA)
    np.testing.assert_allclose(
        (state.r - START)[-1, ::2], [1e-2 * length / (YOUNG * AREA), 1e-4 * bent], rtol=2e-3
    )
    twist = 1e-4 * length / (shear_modulus * 2 * second_moment)
    np.testing.assert_allclose(np.abs(state.bonds.turned[:, 0].sum()), twist, rtol=2e-3)
    work = (1e-4 * length / (YOUNG * AREA) + 1e-8 * bent + 1e-4 * twist) / 2
    np.testing.assert_allclose(particles.energies(state, system).potential, work, rtol=2e-3)


@pytest.mark.parametrize("share", [0.98, 1.02])
def test_a_bond_breaks_at_its_strength(share):
    pulled, _ = loaded(share * 10 * AREA * X, tensile_strength=10.0)
    twisted, _ = loaded(torque=share * 10 * AREA * 0.25 * X, shear_strength=10.0)
    assert pulled.bonds.intact.all() == twisted.bonds.intact.all() == (share < 1)


def test_the_bath_gives_every_degree_of_freedom_its_share():
    state, system = scene(bath=(0.3, 50.0))
    system, samples = system.replace(bond=system.bond.replace(young=1e3), dt=5e-4), []
    for _ in range(1500):
        state = particles.step(state, system, 40)
        v, omega = np.asarray(state.v), np.asarray(state.omega)
        samples.append([MASS * (v**2).sum(1), 0.4 * MASS * RAD**2 * (omega**2).sum(1)])
    ps.check(state)
    twice = np.mean(samples[20:], 0) / 0.3
    # Some 1000 independent samples of 30 or 12 squares: standard errors of 0.8% and 1.3%.
    np.testing.assert_allclose([*twice[:, CHAIN].sum(1), twice[:, :6].sum()], [30, 30, 12], rtol=0.05)
