import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import particles
from tests.particles.scenes import gaps, listed, random_scene, spring_accelerations

SEARCHES = ["cells", "sap", "all_pairs"]
SPRING = particles.Hooke(kn=2000.0)
# Boxes of one, two, three and many cells along an axis, and huge ones in which the grains form a clump.
BOXES = [((6, 6, 6), 1), ((1.7, 2.5, 40), 1), ((30, 3.1, 1.9), 1), ((5, 7, 4), 3), ((900, 700, 800), 0.006)]


@pytest.mark.parametrize(
    ("search", "periodic"),
    [
        pytest.param(search, periodic, marks=[] if search == "cells" or k == j else pytest.mark.slow)
        for k, search in enumerate(SEARCHES)
        for j, periodic in enumerate([(True, True, True), (False, True, False), (True, False)])
    ],
)
def test_the_list_holds_each_close_pair_once(search, periodic):
    for seed, (box, spread) in enumerate(BOXES):
        box = box if len(periodic) == 3 else (2 * box[2], 2 * box[0])
        state, system = random_scene(seed, box, periodic, search, law=SPRING, spread=spread)
        if seed == 4:  # the clump sits on a corner of the box
            state = particles.step(state.replace(r=particles.positions(state) + np.array(box) / 2), system, 0)
        margin, times = gaps(state, system) - float(state.neighbors.skin), listed(state)
        sure = np.abs(margin) > 2e-4  # float32 positions in the largest box
        np.testing.assert_array_equal(times[sure], (margin < 0)[sure])
        assert times.sum() >= 10
        np.testing.assert_allclose(state.a, spring_accelerations(state, system), rtol=1e-2, atol=0.01)


@pytest.mark.usefixtures("x64")
def test_searches_and_skins_agree_on_a_frictional_run():
    def run(search, skin):
        state, system = random_scene(7, (6, 6, 6), (True, True, False), search, skin=skin)
        return particles.step(state, system, 60)

    # With so thick a skin the list is hardly ever rebuilt; with so thin a one, at every step.
    reference = run("all_pairs", 0.6)
    for search in SEARCHES:
        result = run(search, 0.001)
        for name in ("r", "v", "omega"):
            np.testing.assert_allclose(getattr(result, name), getattr(reference, name), atol=1e-8)


@pytest.mark.parametrize("replace", [particles.State.replace, dataclasses.replace])
@pytest.mark.parametrize("change", ["r", "rad", "frozen", "box"])
def test_a_replaced_field_gets_a_fresh_list(change, replace):
    state, system = random_scene(0, (6, 6, 6), True, "cells", law=SPRING)
    state = particles.step(state, system, 3)
    if change == "box":
        system = system.replace(box_length=[5.5, 6, 6])
    else:
        new = {"r": state.r[::-1], "rad": state.rad * 1.3, "frozen": ~state.frozen}[change]
        state = replace(state, **{change: new})
    state = particles.step(state, system)
    np.testing.assert_allclose(state.a, spring_accelerations(state, system), rtol=1e-2, atol=0.05)


@pytest.mark.parametrize("search", [pytest.param("cells", marks=pytest.mark.slow), "sap"])
def test_a_disc_moved_exactly_onto_another_is_pushed_off(search):
    system = particles.make_system(1e-3, [0, 0], [100, 100], particles.Hooke(kn=1e3), search=search)
    state = particles.make_state(system, [[10, 10], [10, 90], [90, 10], [60, 60]], 1.0, 1.0)
    state = particles.step(state, system)
    state = particles.step(state.replace(r=state.r.at[3].set(state.r[0])), system, 200)
    ps.check(state)
    # The spring's energy, 1e3 * 2^2 / 2, becomes that of two discs of mass 1.
    np.testing.assert_allclose(np.linalg.norm(state.v, axis=1), [2000**0.5, 0, 0, 2000**0.5], rtol=2e-3)
    np.testing.assert_allclose(state.v.sum(0), 0, atol=1e-4)


def test_an_escaped_grain_does_not_hide_the_others():
    state, system = random_scene(1, (6, 6, 6), (False, True, False), "cells", law=SPRING)
    state = particles.step(state.replace(r=state.r.at[:2, 2].set(jnp.array([-1e9, 1e30]))), system, 0)
    np.testing.assert_allclose(state.a, spring_accelerations(state, system), rtol=1e-2, atol=0.05)


def crowding(capacity):
    """Twelve discs on a circle, flying towards its centre."""
    angle = np.arange(12) * np.pi / 6
    outwards = np.stack([np.cos(angle), np.sin(angle)], 1)
    system = particles.make_system(0.01, [-9, -9], [18, 18], particles.Hooke(kn=0.1, kt=0.1, friction=0.5))
    return particles.make_state(system, 4 * outwards, 0.5, 1.0, -2 * outwards, capacity=capacity), system


def test_overflow_is_reported_even_after_it_has_passed():
    state = particles.step(*crowding(2), 400)
    assert listed(state).sum() == 0
    with pytest.raises(
        ps.SimulationError, match=r"room for 2 neighbours per grain but 11 were needed.*capacity=11"
    ):
        ps.check(state)
    with pytest.raises(ps.SimulationError, match="overflow"):
        ps.rollout(particles.step, state, crowding(2)[1], 1)


@pytest.mark.parametrize("record", [None, pytest.param(lambda state: state, marks=pytest.mark.slow)])
def test_rollout_grows_the_list_and_repeats_the_stretch(record):
    final, frames = ps.rollout(particles.step, *crowding(2), 405, every=10, record=record)
    roomy, expected = ps.rollout(particles.step, *crowding(11), 405, every=10)
    ps.check(final)
    np.testing.assert_array_equal(final.r, roomy.r)
    np.testing.assert_array_equal(frames.v, expected.v)


@pytest.mark.slow
def test_a_batch_of_worlds_grows_too():
    state, system = crowding(2)
    worlds = jax.tree.map(lambda *x: jnp.stack(x), state, state.replace(v=0 * state.v))
    final, _ = ps.rollout(jax.vmap(particles.step, (0, None)), worlds, system, 300, every=300)
    ps.check(final)
    np.testing.assert_allclose(final.r[0], particles.step(*crowding(11), 300).r, atol=1e-4)
    np.testing.assert_array_equal(final.r[1], state.r)


@pytest.mark.parametrize("shear_rate", [None, pytest.param(2.0, marks=pytest.mark.slow)])
def test_sizes_of_one_to_ten_find_every_contact(shear_rate):
    """The large grains have cells and lists of their own."""
    rng, law = np.random.default_rng(0), particles.Hooke(kn=2000.0)
    rad = np.concatenate([rng.uniform(0.1, 0.12, 1400), rng.uniform(0.15, 0.6, 30), [1, 1, 1.2]])
    system = particles.make_system(1e-4, [0] * 3, [5, 6, 7], law, (True, True, False), shear_rate=shear_rate)
    state = particles.make_state(system, rng.uniform(0, [5, 6, 7], (len(rad), 3)), rad, 1.0)
    assert state.neighbors.levels == 3 and state.neighbors.capacity < 30 < state.neighbors.large.needed
    state = particles.step(state, system, 100)
    ps.check(state)
    np.testing.assert_allclose(state.a, spring_accelerations(state, system), rtol=1e-3, atol=0.2)
