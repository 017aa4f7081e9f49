"""Sources, sinks and meters from Python, in SI units and default precision, far from the origin."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import pdist

import pallas_sim as ps
from pallas_sim import particles
from pallas_sim.particles import Box, Cylinder, Mesh, Meter, Plane, Sink, Source
from pallas_sim.particles.setup.spare import to_come

FAR = np.array([10.0, 20.0])
RATE, SIZES, DT = 0.4, np.array([1e-3, 3e-3]), 2e-5


def box(lower, upper):
    return Box(FAR + lower, FAR + upper)


def stream(**changes):
    """Discs that fly down through a meter, of which only the left half counts too, and into a sink."""
    given = {"rad": SIZES, "shares": [30, 70], "by": "mass", "density": 20.0, "v": [0, -1], "mass_rate": RATE}
    source = Source(**{"region": box([0, 0.09], [0.1, 0.1])} | given | changes)
    plane = {"point": FAR + np.array([0, 0.07]), "normal": [0, -2]}
    return particles.make_system(
        DT,
        FAR,
        [0.1, 0.1],
        particles.Hooke(kn=1e3),
        periodic=False,
        sources=[source],
        sinks=[Sink(Plane(FAR + np.array([0, 0.04]), [0, 1]))],
        meters=[Meter(**plane), Meter(**plane, region=box([-1, 0], [0.05, 1]))],
    )


def start(spare=400):
    return particles.make_state(stream(), spare=spare)


def present(state):
    active = np.asarray(state.active)
    return particles.positions(state)[active], np.asarray(state.rad, float)[active]


def least_gap(r, rad):
    i, j = np.triu_indices(len(r), 1)
    return (pdist(r) - rad[i] - rad[j]).min()


def test_a_source_keeps_its_rate_and_the_accounts_balance():
    state = particles.step(start(), stream(), 10_000)
    ps.check(state)
    (supply,), (sink,), (meter, half) = state.sources, state.sinks, state.meters
    heaviest = 20 * np.pi * SIZES[1] ** 2
    assert abs(supply.mass - RATE * 10_000 * DT) <= heaviest / 2
    r, rad = present(state)
    mass, is_below = 20 * np.pi * rad**2, r[:, 1] - FAR[1] < 0.07
    assert (supply.count, meter.count) == (sink.count + len(r), sink.count + is_below.sum())
    np.testing.assert_allclose(supply.mass, sink.mass + mass.sum(), rtol=1e-6)
    np.testing.assert_allclose(meter.mass, sink.mass + mass[is_below].sum(), rtol=1e-6)
    assert abs(half.count / meter.count - 0.5) < 3 * 0.5 / np.sqrt(meter.count)  # three standard errors
    assert supply.count > 400 and least_gap(r, rad) > 0  # so rows were used again
    assert (np.asarray(state.v)[np.asarray(state.active)] == [0, -1]).all()  # and none ever touched

    # With two sizes, the count and the mass tell how much of each there was.
    fine = (heaviest * supply.count - supply.mass) / (9 - 1)
    assert abs(fine - 0.3 * supply.mass) < heaviest


def test_it_makes_no_difference_how_a_run_is_cut_up():
    whole, parts = particles.step(start(), stream(), 3333), start()
    for n in (0, 100, 0, 37, 1, 3195):
        parts = particles.step(parts, stream(), n)
    jax.tree.map(np.testing.assert_array_equal, whole, parts)


def test_a_crowded_source_says_what_is_missing_and_catches_up():
    state = particles.step(start(), stream(v=[0, 0]), 5000)
    (supply,) = state.sources
    np.testing.assert_allclose(supply.mass + supply.missing_mass, RATE * 5000 * DT, rtol=1e-5)
    with pytest.warns(UserWarning, match=rf"short by {supply.missing_count} grains, or .* no room so far"):
        ps.check(state)
    state = particles.step(particles.remove(state, True), stream(mass_rate=0.0), 5000)
    (supply,), heaviest = state.sources, 20 * np.pi * SIZES[1] ** 2
    assert supply.missing_count == 0 and abs(supply.mass - RATE * 5000 * DT) <= heaviest / 2
    assert abs((heaviest * supply.count - supply.mass) / (9 - 1) - 0.3 * supply.mass) < heaviest


def test_a_source_without_rows_names_spare():
    state = particles.step(start(), stream(region=box([0, 0.05], [0.3, 0.5]), v=[0, 0]), 15_000)
    assert state.sources[0].count == 400
    with pytest.warns(UserWarning, match="raise `spare`"):
        ps.check(state)


def test_a_saved_run_goes_on_alike(tmp_path):
    early = particles.step(start(), stream(), 1550)
    ps.save(tmp_path / "run.npz", (early, stream()))
    later, again = particles.step(early, stream(), 2000), particles.step(*ps.load(tmp_path / "run.npz"), 2000)
    jax.tree.map(np.testing.assert_array_equal, later._frame(), again._frame())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"mass_rate": None}, "needs a mass_rate, or a total"),
        ({"mass_rate": -1}, "mass_rate is -1 but must be zero or more"),
        ({"total": 2.5}, "total is 2.5 but must be a whole number"),
        ({"count": 3}, "both set its rate"),
        ({"mass": 1}, "one of density or mass"),
        ({"shares": [1, 2, 3]}, "2 radii and there are 3 shares"),
        ({"v": [0, 0, 1]}, "the simulation is in 2D"),
        ({"every": 0}, "every is 0"),
        ({"region": box([0, 0], [1, 0.005])}, "narrower than a grain"),
        ({"region": Plane([0, 0], [0, 1])}, "must be a particles.Box or Cylinder or Mesh"),
        ({"region": Box([0, 0], [1, 1], velocity=[1, 0])}, "a region is no wall"),
        ({"template": [[0, 0, 0, 1], [1, 0, 0, 1]]}, "2 coordinates and then the radius"),
        ({"fields": {"heat": 1}}, "there are no fields"),
    ],
)
def test_a_source_that_makes_no_sense_is_refused(changes, words):
    with pytest.raises((ValueError, TypeError), match=words):
        stream(**changes)


def test_rows_and_accounts_must_be_known_from_the_start():
    endless = stream().replace(box_length=[100, 100])
    with pytest.raises(ValueError, match="give it a `total` or an `until`"):
        particles.make_state(endless)
    with pytest.raises(ValueError, match="2 sinks but the state was made for 1"):
        particles.step(start(), stream().replace(sinks=2 * stream().sinks))


@pytest.mark.parametrize("ratio", [2, 20, 37, 50, 90])
def test_there_are_rows_enough_where_coarse_grains_are_rare(ratio):
    system = stream(rad=[3e-3 / ratio, 3e-3], until=100.0)
    masses = 20 * np.pi * np.array([3e-3 / ratio, 3e-3]) ** 2
    count = RATE * 100 * (np.array([0.3, 0.7]) / masses).sum()
    assert count <= to_come(system.sources[0], system) <= 1.01 * count


@pytest.mark.parametrize(("by", "mean_square"), [("number", (1 + 3 + 9) / 3), ("mass", 1 * 3)])
def test_there_are_rows_enough_for_a_range_of_sizes(by, mean_square):
    system = stream(shares=None, by=by, until=100.0)
    count = RATE * 100 / (20 * np.pi * mean_square * 1e-6)
    assert count <= to_come(system.sources[0], system) <= 1.01 * count


def test_a_sink_that_grains_could_pass_is_warned_of():
    with pytest.warns(UserWarning, match=r"sinks\[0\] is 0.001 deep"):
        particles.make_state(stream().replace(sinks=[Sink(box([0, 0], [1, 1e-3]))]), spare=400)


def room(*sources, **more):
    law = particles.Hooke(kn=1e3)
    return particles.make_system(DT, [0, 0, 0], [1, 1, 1], law, periodic=False, sources=sources, **more)


@pytest.mark.slow
def test_a_cylinder_and_a_mesh_are_filled_evenly_with_their_own_fields():
    axis, center = np.array([1, 2, 2]) / 3, np.array([30.0, 0, 0])
    cylinder = Source(Cylinder(center, 0.1, 3 * axis, 0.2), [1e-3, 2e-3], density=1e3, total=2000)
    triangles = Mesh([[0, 0, 5], [1, 0, 5], [0, 1, 5], [-3, 0, 5]], [[0, 1, 2], [0, 2, 3]])
    face = Source(triangles, 1e-3, mass=1e-5, total=2000, material=1, fields={"heat": 400}, v_spread=1e-3)
    system = room(cylinder, face, fields={"heat": 300.0})
    state = particles.make_state(system)
    state = particles.step(state, system, 1)
    assert len(state.r) == 4000 and state.active.all()
    (r, rad), is_face = present(state), np.asarray(state.material == 1)
    np.testing.assert_array_equal(state.fields["heat"], np.where(is_face, 400, 300))
    assert least_gap(r, rad) > -1e-7

    along = (r[~is_face] - center) @ axis
    across = np.linalg.norm(r[~is_face] - center - along[:, None] * axis, axis=1)
    assert (np.abs(along) + rad[~is_face] <= 0.1 + 1e-7).all() and (
        across + rad[~is_face] <= 0.1 + 1e-7
    ).all()
    # The tolerances are four standard errors.
    np.testing.assert_allclose(
        [np.abs(along).mean(), across.mean()], [0.0985 / 2, 0.0985 * 2 / 3], atol=2.6e-3
    )
    np.testing.assert_allclose(np.sort(rad[~is_face]), np.linspace(1e-3, 2e-3, 2000), atol=2e-6)
    np.testing.assert_allclose(r[is_face].mean(0), [-2 / 3, 1 / 3, 5], atol=0.08)
    np.testing.assert_allclose(np.asarray(state.v)[is_face].std(), 1e-3, rtol=0.04)


@pytest.mark.slow
def test_clumps_come_whole_and_count_once():
    template = [[0, 0, 0, 2e-3], [2e-3, 0, 0, 2e-3]]
    region = Box([0, 0, 0.1], [0.04, 0.04, 0.11])
    source = Source(
        region, template=template, density=1e3, v=[0, 0, -1], omega=[0, 0, 0], mass_rate=0.1, until=0.1
    )
    system = room(
        source, sinks=[Sink(Plane([0, 0, 0.05], [0, 0, 1]))], meters=[Meter([0, 0, 0.08], [0, 0, -1])]
    )
    state = particles.step(particles.make_state(system), system, 4000)
    ps.check(state)
    lens = np.pi * (4 * 2e-3 + 2e-3) * (2 * 2e-3 - 2e-3) ** 2 / 12  # which both spheres cover
    mass = 1e3 * (2 * 4 / 3 * np.pi * 2e-3**3 - lens)
    (supply,), (sink,) = state.sources, state.sinks
    np.testing.assert_allclose([supply.mass / supply.count, sink.mass / sink.count], mass, rtol=2e-3)
    assert abs(supply.mass - 0.1 * 4000 * DT) <= mass / 2 and state.active.sum() == 2 * (
        supply.count - sink.count
    )
    pairs = present(state)[0].reshape(-1, 2, 3)
    arms = pairs[:, 1] - pairs[:, 0]
    np.testing.assert_allclose(np.linalg.norm(arms, axis=1), 2e-3, rtol=1e-5)
    np.testing.assert_allclose(np.abs(arms / 2e-3).mean(0), 0.5, atol=0.15)  # of directions that are even

    state = particles.step(state, system, 6000)
    assert state.sources[0].count == state.meters[0].count == state.sinks[0].count == round(0.01 / mass)


@pytest.mark.slow
def test_a_meter_in_a_periodic_box_counts_each_lap():
    meters = [Meter([0.1, 0], [1, 0]), Meter([0, 0], [-1, 0])]
    system = particles.make_system(1e-3, [0, 0], [1, 1], particles.Hooke(kn=1.0), meters=meters)
    state = particles.make_state(system, [[0.5, 0.2], [0.5, 0.7]], 0.01, [1.0, 5.0], [[1, 0], [-0.5, 0]])
    state = particles.step(state, system, 4000)
    assert [(x.count, x.mass) for x in state.meters] == [(4 - 2, 4 - 10), (2 - 4, 10 - 4)]


def three_fallen(first, **changes):
    return particles.step(first, stream(mass_rate=None, total=3, **changes), 250)


@pytest.mark.slow
def test_gradients_reach_a_source():
    def height_and_milligrams(speed, lift, density, scale):
        region = box(jnp.stack([0, 0.09 + lift]), jnp.stack([0.1, 0.1 + lift]))
        state = three_fallen(
            first, v=jnp.stack([0, -speed]), region=region, density=density, rad=scale * SIZES
        )
        milligrams = 1e6 * state.sources[0].mass
        return jnp.where(state.active, state.r[:, 1], 0).sum() + milligrams, milligrams

    first = start(8)
    slopes, mass = jax.jit(jax.grad(height_and_milligrams, range(4), has_aux=True))(1.0, 0.0, 20.0, 1.0)
    np.testing.assert_allclose(slopes, [-3 * 250 * DT, 3, mass / 20, 2 * mass], rtol=1e-4)


@pytest.mark.slow
def test_the_sources_of_worlds_may_differ():
    first, densities = start(16), jnp.array([20.0, 40.0])
    worlds = jax.vmap(lambda density: three_fallen(first, density=density))(densities)
    areas = np.where(worlds.active, np.pi * worlds.rad**2, 0).sum(1)
    assert worlds.sources[0].count.tolist() == [3, 3]
    np.testing.assert_allclose(worlds.sources[0].mass, densities * areas, rtol=1e-5)


@pytest.mark.slow
def test_step_until_stops_at_the_first_look_that_holds():
    stopped = jax.jit(
        lambda state: particles.step_until(state, stream(), lambda x: x.sinks[0].count >= 20, 10**4)
    )
    state = stopped(start())
    before = particles.step(start(), stream(), int(state.clock.steps) - 100)
    assert before.sinks[0].count < 20 <= state.sinks[0].count
    assert particles.step_until(start(), stream(), lambda state: False, 250).clock.steps == 250
