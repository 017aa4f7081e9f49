"""A Lennard-Jones fluid in a box that shears and shrinks, against sums over all pairs and images."""

import itertools

import jax
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import particles

pytestmark = pytest.mark.usefixtures("x64")

SIDES, SHEAR, STRAIN, TIME = np.array([8.8, 7.7, 9.9]), 0.9, np.array([-0.05, -0.1, 0]), 1.5


@pytest.fixture(scope="module")
def fluid():
    rng = np.random.default_rng(0)
    r = rng.permutation(particles.lattice([1, 2, 3], SIDES, 1.1))[:250]
    with jax.enable_x64(True):
        law = particles.LennardJones(epsilon=[1.0, 4.0], cutoff=2.0)
        system = particles.make_system(1e-3, [1, 2, 3], SIDES, law, shear_rate=SHEAR, strain_rate=STRAIN)
        sizes = rng.uniform(0.4, 0.5, 250), rng.uniform(1, 2, 250)
        state = particles.make_state(
            system, r, *sizes, rng.normal(size=r.shape), material=np.arange(250) % 2, capacity=70
        )
        state = particles.step(state, system, round(TIME / 1e-3))
    ps.check(state)
    return state, system


def pairs(state):
    """Offsets, forces and energies (n, n), and the box's sides."""
    sides = SIDES * np.exp(STRAIN * TIME)
    growth = STRAIN[1] - STRAIN[0]
    slide = SHEAR * SIDES[1] / SIDES[0] * np.expm1(growth * TIME) / growth % 1 * sides[0]
    cell = np.diag(sides) + np.outer([0, 1, 0], [slide, 0, 0])
    r, rad, well = np.asarray(state.r), np.asarray(state.rad), 1.0 + np.asarray(state.material)
    images = np.array(list(itertools.product(range(-2, 3), range(-1, 2), range(-1, 2)))) @ cell
    offsets = (r[:, None] - r[None])[:, :, None] + images
    nearest = (offsets**2).sum(-1).argmin(-1)
    offset = np.take_along_axis(offsets, nearest[..., None, None], 2)[:, :, 0]
    distance, sigma = np.linalg.norm(offset, axis=-1) + 9 * np.eye(len(r)), rad[:, None] + rad[None]
    u, epsilon = (sigma / distance) ** 6, np.outer(well, well) * (distance < 2 * sigma)
    force = (24 * epsilon * u * (2 * u - 1) / distance**2)[..., None] * offset
    return offset, force, 4 * epsilon * (u * u - u - 2.0**-12 + 2.0**-6), sides


def test_forces_reach_across_the_sliding_boundary(fluid):
    state, system = fluid
    _, force, energy, sides = pairs(state)
    # The slide is summed step by step, so it differs from the integral by a part in 10^5.
    np.testing.assert_allclose(state.a * state.mass[:, None], force.sum(1), atol=0.3, rtol=0.01)
    np.testing.assert_allclose(particles.energies(state, system).potential, energy.sum() / 2, rtol=1e-4)
    np.testing.assert_allclose(particles.box(state, system)[1], sides, rtol=1e-12)
    solid = 4 / 3 * np.pi * (state.rad**3).sum()
    np.testing.assert_allclose(particles.packing_fraction(state, system), solid / sides.prod(), rtol=1e-12)


def test_the_list_of_contacts_holds_each_pair_once(fluid):
    state, system = fluid
    force, found = pairs(state)[1], particles.contacts(state, system)
    i, j = np.nonzero(np.triu(force.any(-1)))
    assert (found.i.tolist(), found.j.tolist(), found.count) == (i.tolist(), j.tolist(), len(i))
    total = np.zeros((250, 3))
    np.add.at(total, np.concatenate([i, j]), np.concatenate([found.force, -found.force]))
    np.testing.assert_allclose(total, state.a * state.mass[:, None], atol=1e-9)
    padded = particles.contacts(state, system, len(i) + 3)
    assert padded.j.tolist() == [*j, -1, -1, -1]


def test_stress_and_its_profile(fluid):
    state, system = fluid
    (offset, force, _, sides), mass, y = pairs(state), np.asarray(state.mass), np.asarray(state.r[:, 1])
    v = state.v - np.outer(SHEAR * (y - 2 - SIDES[1] / 2), [1, 0, 0])
    v = np.asarray(v) - mass @ np.asarray(v) / mass.sum()
    expected = (np.einsum("ija,ijb->ab", force, offset) / 2 + v.T * mass @ v) / sides.prod()
    np.testing.assert_allclose(particles.stress(state, system), expected, atol=1e-3)

    profile = particles.profile(state, system, axis=1, bins=4)
    slab = ((y - 2 - SIDES[1] / 2) / sides[1] * 4 + 2).astype(int) == np.arange(4)[:, None]
    assert profile.count.tolist() == slab.sum(1).tolist()
    np.testing.assert_allclose(profile.velocity, (slab * mass) @ state.v / (slab @ mass)[:, None], atol=1e-12)
    np.testing.assert_allclose(profile.packing_fraction.mean(), particles.packing_fraction(state, system))
    flows = (slab * mass) @ v  # each slab's own mean flow is left out of its stress
    within = expected - flows.T / (slab @ mass) @ flows / sides.prod()
    np.testing.assert_allclose(profile.stress.mean(0), within, atol=1e-3)


def test_frames_are_written_with_the_box_of_their_time(fluid, tmp_path):
    state, system = fluid
    frames = jax.tree.map(lambda *x: np.stack(x), state._frame(), particles.step(state, system, 9)._frame())
    particles.write(tmp_path / "a.xyz", frames, system, extra={"a": frames.a})
    first, second = particles.read(tmp_path / "a.xyz", slice(None))
    assert (first.step, second.step, first.ID[0], first.kind[:2].tolist()) == (1500, 1509, 1, [1, 2])
    np.testing.assert_allclose(first.box_length, SIDES * np.exp(STRAIN * TIME))
    np.testing.assert_array_equal(
        [second.r[:, 0], second.extra["a_2"]], [frames.r[1, :, 0], frames.a[1, :, 2]]
    )
