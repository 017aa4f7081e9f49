"""One system in slabs on four devices, against the same system on one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import particles
from tests.kernels.base.test_sharding import COLLECTIVE
from tests.particles.slabs.beds import assert_same, bed, owners

STEPS = 150


@pytest.fixture(autouse=True)
def in_float64(x64):
    """So that a lost history, which changes a force in its third digit, stands out from chaos."""


def compare(state, system, steps=STEPS, **options):
    slabs = particles.split(state, system, **options)
    after = particles.step(slabs, system, steps)
    ps.check(after)
    assert_same(particles.join(after), particles.step(state, system, steps))
    assert after.row.sharding.is_equivalent_to(slabs.row.sharding, 2)
    return owners(slabs), owners(after)


@pytest.mark.smoke
def test_uneven_slabs_across_a_seam():
    state, system = bed([24.0, 6.0])
    state = particles.step(state, system, 10)  # so that the contacts have a history to be split with
    for edges in ([1.5, 9, 11], [6, 12, 18]):
        before, after = compare(state, system, edges=edges, rows=192, halo=32)
        moves = set(zip(before, after))
        assert {(0, 1), (1, 2), (2, 3), (3, 0)} <= moves


def test_joined_slabs_go_on_as_the_whole_would():
    state, system = bed([24.0, 6.0])
    half = particles.join(particles.step(particles.split(state, system, rows=192, halo=32), system, 40))
    assert_same(particles.step(half, system, 40), particles.step(state, system, 80))
    unstepped = particles.join(particles.split(half, system, rows=192, halo=32))
    assert_same(particles.step(unstepped, system, 40), particles.step(state, system, 80))


def test_an_overflow_names_its_cure():
    state, system = bed([24.0, 6.0])
    crowding = system.replace(gravity=[0.0, 0.0])
    state = state.replace(v=state.v.at[:, 0].set(1.5 * (12 - state.r[:, 0])), rad=state.rad / 4)
    after = particles.step(particles.split(state, crowding, rows=192, halo=32), crowding, 320)
    for report in (ps.check, particles.join):
        with pytest.raises(
            ps.SimulationError, match=r"room for 32 ghosts per face.*split\(\.\.\., halo=\d+\)"
        ):
            report(after)


def test_bad_splits_are_refused():
    state, system = bed([24.0, 6.0])
    for options, message in [
        ({"edges": [1, 2]}, r"edges has shape \(2,\) but must have shape \(3,\)"),
        ({"edges": [6, 3, 9]}, r"edges\[1\] is 3 but must be above the one before it"),
        ({"edges": [6, 9, 25]}, r"edges\[2\] is 25 but must be inside the periodic box"),
        ({"edges": [6, 6.5, 9]}, "one is 0.5 thick.*move the edges apart"),
        ({"axis": 2}, "axis is 2 but must be a whole number from 0 to 1"),
        ({"rows": 10}, r"rows is 10 but a slab already needs \d+"),
        ({"local": True}, "give axis and edges"),
    ]:
        with pytest.raises(ValueError, match=message):
            particles.split(state, system, **options)
    with pytest.raises(ValueError, match="cannot be split along axis 0"):
        particles.split(state, system.replace(shear_rate=1.0), axis=0)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(particles.split)(state, system)


@pytest.mark.slow
def test_a_rollout_makes_room_and_its_frames_join():
    state, system = bed([24.0, 6.0])
    slabs = particles.split(state, system)
    tight = particles.split(state, system, rows=int(slabs.owned.sum(1).max()))
    final, frames = ps.rollout(particles.step, tight, system, STEPS, every=50)
    expected, expected_frames = ps.rollout(particles.step, state, system, STEPS, every=50)
    assert final.row.shape[1] > tight.row.shape[1]
    assert final.row.sharding == tight.row.sharding
    assert_same(particles.join(final), expected)
    assert_same(particles.join(frames), expected_frames)


@pytest.mark.slow
def test_a_step_talks_only_to_neighbours():
    state, system = bed([24.0, 6.0])
    text = jax.jit(particles.step).lower(particles.split(state, system), system).compile().as_text()
    assert set(re.findall(COLLECTIVE, text)) == {"collective-permute", "all-reduce"}
    assert all("[]" in shape for shape in re.findall(r"= (\S+) all-reduce\(", text))


FLOOR = particles.Plane([0, 0, 0.1], [0, 0, 1])
SCENES = {
    "3D, open, on a floor": (
        [12.0, 4.0, 4.0],
        {"periodic": False, "gravity": [0, 0, -9], "walls": FLOOR},
        {},
    ),
    "two devices": ([6.0, 5.0], {}, {"devices": 2, "axis": 0, "edges": [1.3]}),
    "one device": ([5.0, 6.0], {}, {"devices": 1}),
    "sheared": ([6.0, 12.0], {"shear_rate": 0.5}, {}),
    "compressed": ([24.0, 6.0], {"strain_rate": [-0.1, 0.0]}, {}),
    "thermostat": ([24.0, 6.0], {"thermostat": particles.Langevin(0.1, 1.0), "search": "sap"}, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENES)
def test_other_scenes(name):
    box, settings, options = SCENES[name]
    before, after = compare(
        *bed(box, **settings), **options | {"devices": jax.devices()[: options.get("devices")]}
    )
    assert (before != after).any() or name == "one device"


@pytest.mark.slow
def test_large_grains_and_empty_rows():
    state, system = bed([40.0, 12.0])
    apart = np.linalg.norm(state.r - np.array([[19.7, 6.0]]), axis=1) > 2.3
    r, v = np.vstack([state.r[apart], [19.7, 6.0]]), np.vstack([state.v[apart], [3.0, 0.0]])
    state = particles.make_state(system, r, np.append(state.rad[apart], 2.0), 1.0, v, spare=9)
    assert state.neighbors.large
    before, after = compare(particles.step(state, system, 30), system, edges=[10, 20, 30])
    assert (before[len(r) - 1], after[len(r) - 1]) == (1, 2)


@pytest.mark.slow
def test_materials_on_moving_walls_through_a_saved_file(tmp_path):
    x = np.linspace(-4, 28, 9)
    ends = np.stack([x, 0.03 + 0.02 * np.cos(x)], axis=1)
    belt = particles.Mesh(ends, [[k, k + 1] for k in range(8)], velocity=[-2.0, 0.1], material=1)
    lid = particles.Plane([0, 5.97], [0, -1], velocity=[1.0, -0.1])
    state, system = bed([24.0, 6.0], periodic=(True, False), gravity=[0, -9], walls=[belt, lid])
    system = system.replace(law=particles.Hooke(kn=[2000.0, 900.0], kt=600.0, friction=[0.4, 0.8]))
    kinds = np.arange(len(state.r)) % 2
    state = particles.make_state(
        system, state.r, state.rad, 1.0 + kinds, state.v, state.omega, material=kinds
    )
    state = particles.step(state, system, 10)
    slabs = particles.split(state, system)
    ps.save(tmp_path / "half.npz", particles.step(slabs, system, 70))
    after = particles.step(ps.load(tmp_path / "half.npz"), system, 80)
    assert after.row.sharding.is_equivalent_to(slabs.row.sharding, 2)
    assert (owners(slabs) != owners(after))[np.asarray(state.r[:, 1] < 1)].any()
    expected = particles.step(state, system, STEPS)
    assert_same(particles.join(after), expected)
    np.testing.assert_array_equal(particles.join(after).material, kinds)


@pytest.mark.slow
def test_a_squeezed_slab_is_reported():
    state, system = bed([24.0, 6.0], strain_rate=[-1.0, 0.0])
    after = particles.step(particles.split(state, system, edges=[1.3, 9, 18]), system, 100)
    with pytest.raises(ps.SimulationError, match="thinner than two grains"):
        ps.check(after)


@pytest.mark.slow
def test_slabs_that_are_not_sharded_take_turns():
    state, system = bed([24.0, 6.0])
    slabs = jax.tree.map(np.asarray, particles.split(state, system))
    assert_same(particles.join(particles.step(slabs, system, STEPS)), particles.step(state, system, STEPS))


@pytest.mark.slow
def test_the_gradient_is_that_of_one_device():
    state, system = bed([24.0, 6.0])

    def loss(law, state):
        after = particles.step(state, system.replace(law=law), 40)
        after = particles.join(after) if isinstance(after, particles.Slabs) else after
        return (jnp.sin(after.v) + after.omega[:, None]).sum()

    got, expected = (jax.jit(jax.grad(loss))(system.law, x) for x in (particles.split(state, system), state))
    assert abs(expected.friction) > 0.01
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-7), got, expected)
