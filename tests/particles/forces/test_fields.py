"""Fields of the user's own, and conduction, against closed forms and a dense account in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

import pallas_sim as ps
from pallas_sim import particles

RAD, OVERLAP, MASS, K, C = 1e-3, 2e-5, 1e-5, 50.0, 500.0  # steel beads of 2 mm, in SI units
LAW = particles.Hooke(kn=100.0)
HEAT = {"fields": {"temperature": 300.0}, "conduction": particles.Conduction(K, C)}
BETWEEN = 2 * K * np.sqrt(RAD / 2 * OVERLAP)  # W/K (Batchelor and O'Brien 1977)
TO_WALL = 2 * K * np.sqrt(RAD * OVERLAP)
COUNT = 6


def column(dt, offset=0.0):
    """Frozen beads, pressed between two walls at 400 K and 300 K."""
    z = offset + RAD - OVERLAP + (2 * RAD - OVERLAP) * np.arange(COUNT)
    walls = [
        particles.Plane([0, offset], [0, 1], fields={"temperature": 400}),
        particles.Plane([0, z[-1] + RAD - OVERLAP], [0, -1], fields={"temperature": 300}),
    ]
    system = particles.make_system(dt, [-0.01, offset], [0.02, 0.02], LAW, False, walls=walls, **HEAT)
    return particles.make_state(system, np.stack([0 * z, z], 1), RAD, MASS, frozen=True), system


def laplacian():
    between = BETWEEN * (np.eye(COUNT, k=1) + np.eye(COUNT, k=-1))
    to_walls = TO_WALL * np.array([1, *[0] * (COUNT - 2), 1])
    return between - np.diag(between.sum(1) + to_walls)


def temperatures(state):
    return state._carried()["temperature"].on_host()


@pytest.mark.parametrize("offset", [0, 30])
def test_a_column_between_two_walls_warms_as_the_heat_equation_says(offset):
    state, system = column(1e-4, offset=offset)
    resistances = 1 / TO_WALL + np.arange(COUNT) / BETWEEN
    steady = 400 - 100 * resistances / (2 / TO_WALL + (COUNT - 1) / BETWEEN)
    expected = steady + expm(laplacian() / (MASS * C)) @ (300 - steady)
    after = particles.step(state, system, 10_000)
    np.testing.assert_allclose(after.fields["temperature"], expected, atol=0.01)  # Euler's error, of 100 K

    system = system.replace(dt=particles.suggest_dt(state, system))
    assert 1e-3 < system.dt < MASS * C / (BETWEEN + TO_WALL)
    np.testing.assert_allclose(particles.step(state, system, 20_000).fields["temperature"], steady, atol=1e-3)


def test_increments_far_below_the_resolution_of_float32_add_up():
    state, system = column(1e-7 * MASS * C / (100 * TO_WALL))
    after = particles.step(state, system, 100_000)
    np.testing.assert_allclose(temperatures(after)[0] - 300, 0.01, rtol=1e-3)
    stepped = state
    for _ in range(200):
        stepped = particles.step(stepped, system).replace(fields={})
    np.testing.assert_array_equal(temperatures(stepped), temperatures(particles.step(state, system, 200)))
    np.testing.assert_allclose(temperatures(stepped.replace(fields=stepped.fields))[0] - 300, 2e-5, rtol=1e-3)


def test_bodies_that_cannot_move_conduct_but_bear_no_load():
    state, system = column(1e-4)
    assert not particles.wall_loads(state, system).force.any()
    assert particles.energies(state, system).potential == 0


@pytest.mark.slow
def test_slopes_by_the_conductivity_a_wall_and_the_start_are_those_of_the_closed_form():
    state, system = column(1e-3)

    def warmth(k, hot, start):
        walls = [system.walls[0].replace(fields={"temperature": hot}), system.walls[1]]
        trial = system.replace(conduction=system.conduction.replace(conductivity=k), walls=walls)
        return particles.step(state.replace(fields={"temperature": start}), trial, 16).fields["temperature"][
            0
        ]

    def euler(k, hot, start):
        found = np.full(COUNT, start)
        for _ in range(16):
            flow = laplacian() @ found + TO_WALL * np.array([hot, *[0] * (COUNT - 2), 300])
            found = found + 1e-3 * k / K * flow / (MASS * C)
        return found[0]

    point = np.array([K, 400.0, 320.0])
    expected = [(euler(*point + h) - euler(*point - h)) / 2e-3 for h in 1e-3 * np.eye(3)]
    np.testing.assert_allclose(jax.jit(jax.grad(warmth, (0, 1, 2)))(*point), expected, rtol=1e-3)


def gas(law=LAW, count=120, clump=None, **options):
    """Beads of two materials that bounce about between insulating walls, each tagged with its row."""
    rng = np.random.default_rng(0)
    r = particles.lattice([0, 0], [0.04, 0.015], 2.1 * RAD)[:count]
    given = {
        "fields": {"temperature": 300.0, "tag": [0, 0]},
        "conduction": particles.Conduction([K, 9], [C, 80]),
    }
    walls = [particles.Box([0, 0], [0.04, 0.018])]
    system = particles.make_system(2e-5, [0, 0], [0.04, 0.018], law, False, walls=walls, **given | options)
    fields = {"temperature": rng.uniform(300, 400, count), "tag": np.arange(2 * count).reshape(-1, 2)}
    mass, v = MASS * rng.uniform(1, 2, count), 0.3 * rng.normal(size=(count, 2))
    material = np.arange(count) % 2
    state = particles.make_state(
        system, r, RAD, mass, v, material=material, fields=fields, spare=8, clump=clump
    )
    return state, system


def heat(state):
    capacity = np.asarray(state.mass, float) * np.where(state.material, 80, C)
    return (capacity * temperatures(state))[np.asarray(state.active)].sum()


@pytest.fixture(scope="module")
def mixed():
    state, system = gas()
    return state, system, particles.step(state, system, 3000)


def test_fields_follow_their_grains_through_sorting_and_heat_is_conserved(mixed):
    state, _, after = mixed
    ps.check(after)
    assert (after.neighbors.order != state.neighbors.order).mean() > 0.5
    np.testing.assert_array_equal(after.fields["tag"], state.fields["tag"])
    assert np.abs(temperatures(after) - temperatures(state)).mean() > 0.5
    np.testing.assert_allclose(heat(after), heat(state), rtol=1e-8)


def test_a_law_of_ones_own_conducts_as_the_built_in_one_does(mixed):
    def conducting(contact, params):
        own, other = params["k"][contact.material], params["k"][contact.other_material]
        conductance = 4 * jnp.sqrt(contact.rad * contact.overlap) * own * other / (own + other)
        flow = conductance * (contact.other_fields["temperature"] - contact.fields["temperature"])
        capacity = contact.own_mass * params["c"][contact.material]
        return *params["law"](contact), {"temperature": flow / capacity}

    state, system, _ = mixed
    params = {"law": LAW, "k": np.array([K, 9.0]), "c": np.array([C, 80.0])}
    own = system.replace(law=particles.Law(conducting, params), conduction=None)
    found, expected = (temperatures(particles.step(state, x, 100)) for x in (own, system))
    assert np.abs(expected - temperatures(state)).max() > 0.1
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_charges_push_and_a_body_force_reads_and_changes_a_field():
    def coulomb(contact, strength):
        return (
            strength * contact.fields["q"] * contact.other_fields["q"] / contact.distance**2 * contact.normal
        )

    def leaking(grain, _):
        return grain.fields["q"] * jnp.array([0.0, 5.0]), {"q": -2 * grain.fields["q"]}

    law, field = particles.Law(coulomb, 8.0, reach=3), particles.BodyForce(leaking)
    system = particles.make_system(1e-4, [0, 0], [20, 20], law, fields={"q": 0}, body_force=field)
    state = particles.make_state(system, [[4, 4], [6, 4]], 0.5, 1.0, fields={"q": [1, -3]})
    np.testing.assert_allclose(state.a, [[6, 5], [-6, -15]], rtol=1e-6)
    np.testing.assert_allclose(
        particles.step(state.replace(fields={"q": 1}), system, 0).a[0], [-2, 5], rtol=1e-6
    )
    after = particles.step(state, system, 1000)
    np.testing.assert_allclose(after.fields["q"], np.array([1, -3]) * (1 - 2e-4) ** 1000, rtol=1e-6)


def test_a_clump_warms_as_one_body_and_conserves_heat():
    state, system = gas(clump=np.where(np.arange(120) < 16, np.arange(120) // 2, -1))
    after = particles.step(state, system, 2000)
    change = (temperatures(after) - temperatures(state))[:16].reshape(-1, 2)
    assert np.abs(change).mean() > 0.1
    np.testing.assert_allclose(change[:, 0], change[:, 1], atol=1e-6)
    np.testing.assert_allclose(heat(after), heat(state), rtol=1e-8)


def test_an_inserted_grain_gets_its_own_values_and_not_those_of_the_row(mixed):
    state, system, _ = mixed
    state = particles.remove(state, np.arange(128) < 2)
    r = [[0.01, 0.0165], [0.02, 0.0165]]
    state, rows = particles.insert(state, system, r, RAD, MASS, fields={"temperature": [350.123456789, 1]})
    assert rows.tolist() == [0, 1] and not state.fields["tag"][:2].any()
    np.testing.assert_allclose(temperatures(state)[:2], [350.123456789, 1], rtol=1e-12)


@pytest.mark.slow
def test_fields_cross_between_slabs(mixed):
    state, system, _ = mixed
    slabs = particles.split(state, system, jax.devices()[:2])
    after = particles.step(slabs, system, 3000)
    assert set(np.asarray(after.row[0][after.owned[0]])) != set(np.asarray(slabs.row[0][slabs.owned[0]]))
    np.testing.assert_array_equal(particles.join(after).fields["tag"], state.fields["tag"])
    np.testing.assert_allclose(heat(particles.join(after)), heat(state), rtol=1e-8)
    early = temperatures(particles.join(particles.step(slabs, system, 200)))
    np.testing.assert_allclose(early, temperatures(particles.step(state, system, 200)), atol=1e-3)


def test_fields_are_saved_written_and_shown(mixed, tmp_path):
    _, system, state = mixed
    ps.save(tmp_path / "warm.npz", (state, system))
    resumed = particles.step(*ps.load(tmp_path / "warm.npz"), 50)
    np.testing.assert_array_equal(temperatures(resumed), temperatures(particles.step(state, system, 50)))

    frames = jax.tree.map(lambda *x: np.stack(x), state._frame(), resumed._frame())
    particles.write(tmp_path / "warm.dump", frames, system)
    extra = particles.read(tmp_path / "warm.dump", -1, 2).extra
    np.testing.assert_allclose(extra["temperature"], resumed.fields["temperature"][:120], rtol=1e-7)
    np.testing.assert_array_equal(extra["tag_1"], state.fields["tag"][:120, 1])

    with pytest.warns(UserWarning, match="no place for tag, temperature"):
        particles.write(tmp_path / "warm.data", state, system)

    ps.show(frames, system, tmp_path / "warm.html", color="temperature")
    with pytest.raises(ValueError, match=r"choose one of .*temperature"):
        ps.show(state, system, tmp_path / "warm.html", color="heat")


def test_fields_can_be_given_to_a_state_that_has_none():
    expected, system = column(1e-4)
    bare = system.replace(fields=None, conduction=None, walls=[x.replace(fields=None) for x in system.walls])
    state = particles.make_state(bare, particles.positions(expected), RAD, MASS, frozen=True)
    with pytest.raises(
        ValueError, match=r"the state has the fields \[\] but the system has \['temperature'\]"
    ):
        particles.step(state, system)
    found = particles.step(state.replace(fields={"temperature": 300}), system, 1000)
    np.testing.assert_array_equal(temperatures(found), temperatures(particles.step(expected, system, 1000)))


@pytest.mark.slow
def test_minimize_leaves_fields_as_they_are(mixed):
    _, system, state = mixed
    np.testing.assert_array_equal(
        temperatures(particles.minimize(state, system, 20, 0.0)), temperatures(state)
    )


@pytest.mark.slow
def test_a_large_grain_and_a_mesh_conduct_in_float64(x64):
    small = (10 * RAD + RAD - OVERLAP) * np.array([[np.cos(t), np.sin(t), 0] for t in range(6)])
    corners = [[x, y, OVERLAP - 10 * RAD] for x, y in ((-1, -1), (1, -1), (0, 1))]
    plate = particles.Mesh(corners, [[0, 1, 2]], fields={"temperature": 500})
    system = particles.make_system(1e-3, [-1] * 3, [2] * 3, LAW, False, walls=[plate], **HEAT)
    r, rad, start = [[0, 0, 0], *small], [10 * RAD] + [RAD] * 6, {"temperature": [300] + [400] * 6}
    state = particles.make_state(system, r, rad, MASS, frozen=True, fields=start)
    assert state.neighbors.large
    flow = 2 * K * np.sqrt(10 * RAD * OVERLAP) * (200 + 6 * 100 / np.sqrt(11))
    found = particles.step(state, system).fields["temperature"][0]
    np.testing.assert_allclose(found - 300, 1e-3 * flow / (MASS * C), rtol=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": None}, "conduction needs a field"),
        ({"fields": {"temperature": [300, 301]}}, "conduction needs a field that is one number"),
        ({"fields": {"temperature": 1, "mass": 1}}, "a field cannot be called 'mass'"),
        ({"fields": ["temperature"]}, "must be a dict"),
        ({"fields": {"temperature": np.nan}}, "must be finite"),
        ({"conduction": particles.Conduction(1, 0)}, "heat_capacity is 0 but must be positive"),
        ({"conduction": particles.Conduction([1, 2], [1, 2, 3])}, "is for 2 materials"),
        ({"walls": [particles.Plane([0, 0], [0, 1], fields={"T": 1})]}, r"walls\[0\].fields has 'T'"),
        ({"law": particles.Law(lambda c, _: c.fields["q"] * c.normal)}, "the law reads the field 'q'"),
        ({"law": particles.Law(lambda c, _: (c.normal, {"q": 1}))}, "the law returns a rate for 'q'"),
        ({"law": particles.Law(lambda c, _: (c.normal, {"temperature": c.normal}))}, r"of shape \(2,\)"),
    ],
)
def test_a_system_that_makes_no_sense_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        particles.make_system(1e-3, [0, 0], [1, 1], **{"law": LAW} | HEAT | options)


def test_values_that_do_not_fit_the_grains_are_refused(mixed):
    state, system, _ = mixed
    with pytest.raises(ValueError, match="fields has 'heat', but the fields are"):
        particles.make_state(system, [[0.01, 0.01]], RAD, MASS, fields={"heat": 1})
    with pytest.raises(ValueError, match=r"has shape \(3,\) but must have shape \(128,\)"):
        state.replace(fields={"temperature": [1, 2, 3]})
