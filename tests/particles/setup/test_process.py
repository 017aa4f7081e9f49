"""Packings, insertion, and the choice of the time step."""

import pathlib

import numpy as np
import pytest
from scipy.spatial.distance import pdist

import pallas_sim as ps
from pallas_sim import particles
from tests.particles.scenes import gaps


@pytest.mark.parametrize(
    ("kind", "neighbours"),
    [("square", 4), ("hexagonal", 6), ("cubic", 6), ("bcc", 8), ("fcc", 12), ("hcp", 12)],
)
def test_a_lattice_has_its_number_of_neighbours(kind, neighbours):
    dim = 2 if kind in ("square", "hexagonal") else 3
    r = particles.lattice([1] * dim, [3] * dim, 0.5, kind)
    middle = r[np.linalg.norm(r - 2.5, axis=1).argmin()]
    assert np.isclose(np.linalg.norm(r - middle, axis=1), 0.5).sum() == neighbours
    assert np.isclose(pdist(r).min(), 0.5) and r.min() >= 1.25 and r.max() <= 3.75 + 1e-9


def test_radii_follow_a_sieve_analysis():
    rad = particles.sample_radii(20_000, [1, 2, 3, 5], [20, 50, 30], by="mass")
    shares = np.histogram(rad, [1, 1.5, 2, 3, 5], weights=rad**3)[0] / (rad**3).sum()
    np.testing.assert_allclose(shares, [0.1, 0.1, 0.5, 0.3], atol=2e-3)
    assert sorted(particles.sample_radii(4, [1, 2], [3, 1])) == [1, 1, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "fraction", "scale"), [(3, 0.55, 1e-4), (2, 0.75, 1)])
def test_a_dense_random_packing_has_no_overlap(dim, fraction, scale):
    rad = scale * particles.sample_radii(500, [0.3, 0.6])
    side = ((np.pi * rad**dim * (4 / 3 if dim == 3 else 1)).sum() / fraction) ** (1 / dim)
    r = particles.random_packing([side] * dim, [side] * dim, rad, [True] * (dim - 1) + [False])
    system = particles.make_system(
        1e-9, [side] * dim, [side] * dim, particles.Hooke(1.0), [True] * (dim - 1) + [False]
    )
    assert gaps(particles.make_state(system, r, rad, 1.0), system).min() >= 0
    assert (np.abs(r[:, -1] - 1.5 * side) <= side / 2 - rad).all()


@pytest.mark.slow
def test_a_random_packing_keeps_within_its_walls():
    drum = particles.Cylinder([0, 0], 10)
    r = particles.random_packing([-10, -10], [20, 20], np.full(250, 0.5), walls=[drum])
    assert np.linalg.norm(r, axis=1).max() <= 9.5 and pdist(r).min() >= 1
    with pytest.raises(ValueError, match="do not fit"):
        particles.random_packing([-10, -10], [20, 20], np.full(400, 0.5), walls=[drum])


@pytest.mark.slow
@pytest.mark.parametrize("count", [30, 90])
def test_no_grain_stays_wedged_under_a_mesh(count):
    """The gap below the mesh has room for a centre, but not for a grain."""
    floor = particles.Mesh([[-1, -1, 0.003], [1, -1, 0.003], [0, 1, 0.003]], [[0, 1, 2]])
    for seed in range(3):
        r = particles.random_packing([0] * 3, [0.02] * 3, np.full(count, 0.002), walls=[floor], seed=seed)
        assert r[:, 2].min() >= 0.005 and pdist(r).min() >= 0.004


def test_grains_are_inserted_where_there_is_room_and_a_row():
    """The scene has the form of the pour in tests/io, whose kernels it shares."""
    law, walls = particles.Hooke(kn=2e4, restitution=0.5), [particles.Box([0, 0], [6, 12])]
    system = particles.make_system(1e-4, [0, 0], [6, 12], law, False, [0, -10], walls)
    state = particles.make_state(system, [[1, 1], [3, 1]], 0.5, 1.0, spare=12)
    state = particles.remove(state, np.arange(14) == 0)
    offered = [[3, 1.5], [5.8, 5], [1, 1], [1.2, 1], [3, 8], *([3, 2.5 + k / 2] for k in range(3))]
    state, rows = particles.insert(state, system, offered, 0.24, 2.0, where=np.arange(8) != 6)
    assert rows.tolist() == [-1, -1, 0, -1, 2, 3, -1, 4]
    state = particles.step(state, system, 1000)
    ps.check(state)
    np.testing.assert_allclose(state.r[2], [3, 7.95], rtol=1e-4)
    np.testing.assert_array_equal(state.v[5:], 0)
    crowd = np.stack([np.arange(8) * 0.6 + 0.5, np.full(8, 10)], 1)
    for lift in (0, 1):
        state, _ = particles.insert(state, system, crowd + np.array([[0, lift]]), 0.24, 2.0)
    with pytest.raises(ps.SimulationError, match="no empty row for 7 grains"):
        ps.check(state)


def test_the_time_step_follows_the_briefest_contact():
    law, walls = particles.Hooke(kn=2e4, restitution=1.0), [particles.Box([0, 0], [6, 12])]
    system = particles.make_system(0.01, [0, 0], [6, 12], law, False, [0, -10], walls)
    with pytest.warns(UserWarning, match="dt is 0.01, too large for the stiffness") as caught:
        state = particles.make_state(system, [[1, 1], [3, 1]], 0.5, [1.0, 4.0], spare=12)
    assert caught[0].filename == __file__
    np.testing.assert_allclose(
        particles.suggest_dt(state, system), np.pi * (0.5 / 2e4) ** 0.5 / 30, rtol=1e-6
    )
    hertz = system.replace(law=particles.Hertz(1e6, 0.0))
    overlap = (15 * 0.5 * 3**2 / (16 * 5e5 * 0.25**0.5)) ** 0.4
    np.testing.assert_allclose(
        particles.suggest_dt(state, hertz, speed=3, steps=50), 2.9433 * overlap / 150, rtol=1e-6
    )
    own = system.replace(law=lambda contact: 2e4 * contact.overlap * contact.normal)
    np.testing.assert_allclose(
        particles.suggest_dt(state, own), particles.suggest_dt(state, system), rtol=1e-3
    )


@pytest.mark.slow
def test_the_pour_in_the_docs_rests_its_weight_on_the_floor(capsys):
    page = (pathlib.Path(__file__).parents[3] / "docs" / "guide/experiments.md").read_text(encoding="utf-8")
    exec(page.partition("```py\n")[2].partition("```")[0], {})
    assert capsys.readouterr().out == "1.0\n"


def _column_with_one_grain_far_above():
    floor = particles.Plane([0, 0], [0, 1])
    law = particles.Hooke(kn=1e4)
    system = particles.make_system(2e-3, [0, 0], [2, 30], law, False, gravity=[0, -1], walls=[floor])
    heights = np.r_[np.arange(10) + 0.5, 20]
    return particles.make_state(system, np.c_[np.ones(11), heights], 0.5, 1.0), system


@pytest.mark.filterwarnings("error")
def test_fire_finds_its_longest_stable_step():
    """Ten times `dt` is unstable for the column, and would throw its grains through each other."""
    state, system = _column_with_one_grain_far_above()
    state = particles.minimize(state, system, tolerance=0.01)
    np.testing.assert_allclose(state.r[-1, 1], 10.5 - np.arange(12).sum() / 1e4, atol=1e-3)


def test_fire_says_when_its_steps_ran_out():
    with pytest.warns(UserWarning, match="not at rest after 20 steps"):
        particles.minimize(*_column_with_one_grain_far_above(), 20, 0.01)


def _beads_in_a_box(young, swelling):
    rad, sides = particles.sample_radii(40, [1.8e-3, 2.2e-3]), [0.014, 0.014, 0.03]
    law = particles.Hertz(young=young, poisson=0.3, restitution=0.5, friction=0.5)
    walls = [particles.Box([0, 0, 0], sides)]
    system = particles.make_system(0.045 / young**0.5, [0, 0, 0], sides, law, False, [0, 0, -9.81], walls)
    r = particles.random_packing([0, 0, 0], sides, rad)
    return particles.make_state(system, r, swelling * rad, 2500 * 4 / 3 * np.pi * rad**3), system


@pytest.mark.slow
def test_fire_does_not_take_glass_in_mid_air_to_be_at_rest():
    """The overlaps at the start press with a million times a bead's weight."""
    with pytest.warns(UserWarning, match="not at rest"):
        particles.minimize(*_beads_in_a_box(7e10, 1.02), 2000)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_fire_leaves_grains_at_rest_without_a_warning():
    state, system = _beads_in_a_box(5e6, 1)
    state = particles.minimize(particles.minimize(state, system), system)
    load = -particles.wall_loads(state, system).force[0, 2]
    np.testing.assert_allclose(load, 9.81 * state.mass.sum(), rtol=1e-3)
