"""Gradients in contact, against central differences in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pallas_sim as ps
from pallas_sim import particles
from tests.particles.differences import check_each_leaf

HOOKE = particles.Hooke(kn=300.0, kt=100.0, gamma_n=2.0, gamma_t=1.0, friction=0.3)
HERTZ = particles.Hertz(young=3e3, poisson=0.3, restitution=0.7, friction=0.3)


def heap(dim, law, search, steps=23):
    """A loss after some steps of overlapping grains on a wall, and everything that it depends on."""
    rng, count = np.random.default_rng(dim), 24
    box = np.full(dim, 2.5 if dim == 3 else 4.0)
    grains = {"r": rng.uniform(0, box, (count, dim)), "v": rng.normal(size=(count, dim))}
    grains |= {"rad": rng.uniform(0.3, 0.45, count), "mass": rng.uniform(1, 2, count)}
    grains["omega"] = rng.normal(size=(count, 3) if dim == 3 else count)
    wall = particles.Plane(np.full(dim, 0.1), np.eye(dim)[-1] + 0.1)
    given = {"dt": 2e-3, "law": law, "gravity": -np.arange(1.0, dim + 1), "walls": (wall,)}
    periodic, frozen = [True] * (dim - 1) + [False], np.arange(count) < 3

    def loss(parameters):
        grains, given = parameters
        # The skin is so thin that the list is rebuilt every few steps.
        system = particles.make_system(
            **given, box_anchor=0 * box, box_length=box, periodic=periodic, search=search, skin=0.03
        )
        state = particles.step(particles.make_state(system, **grains, frozen=frozen), system, steps)
        return jnp.sin(state.v).sum() + 0.1 * jnp.sin(state.omega).sum() + (state.r[:, -1] ** 2).sum()

    return loss, jax.tree.map(jnp.asarray, (grains, given))


slow = pytest.mark.slow


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("dim", "law", "search", "backend"),
    [
        (3, HOOKE, "cells", "auto"),
        pytest.param(2, HERTZ, "sap", "auto", marks=slow),
        pytest.param(3, HERTZ, "all_pairs", "auto", marks=slow),
        pytest.param(2, HOOKE, "cells", "xla", marks=slow),
    ],
)
def test_every_parameter_through_friction_and_rebuilds(dim, law, search, backend):
    with ps.backend(backend):
        check_each_leaf(*heap(dim, law, search))


@pytest.mark.parametrize("law", [pytest.param(HOOKE, marks=slow), HERTZ])
def test_gradients_are_finite_at_the_awkward_points(law):
    """In float32: a pair with one centre, a pair that just touches, and a grain at rest on the floor."""
    r = [[1, 1, 5], [1, 1, 5], [4, 4, 5], [5, 4, 5], [7, 7, 0.49]]
    system = particles.make_system(
        1e-3, [0, 0, 0], [9, 9, 9], law, False, [0, 0, -1], [particles.Plane([0, 0, 0], [0, 0, 1])]
    )
    state = particles.make_state(system, r, 0.5, 1.0)

    def loss(state, system):
        final, _ = ps.rollout(particles.step, state, system, 6, every=6)
        return (final.r**2).sum() + final.omega.sum() + (final.v**2).sum()

    gradient = jax.jit(jax.grad(loss, (0, 1), allow_int=True))(state, system)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradient) if x.dtype == np.float32)
    np.testing.assert_allclose(
        gradient[0].r[4, :2], 14, rtol=1e-5
    )  # sliding the resting grain changes only r^2


@slow
def test_friction_and_restitution_are_recovered_from_a_trajectory():
    rng = np.random.default_rng(0)
    r = np.stack([np.arange(6.0), rng.uniform(0.32, 0.4, 6)], 1)
    v = np.stack([rng.uniform(1.5, 2, 6), rng.uniform(-1.2, -0.8, 6)], 1)

    def trajectory(friction, restitution):
        law = particles.Hooke(kn=2e3, kt=2e3, friction=friction, restitution=restitution)
        system = particles.make_system(
            1e-3, [0, 0], [6, 6], law, (True, False), [0, -1], [particles.Plane([0, 0], [0, 1])]
        )
        state = particles.make_state(system, r, 0.3, 1.0, v)
        return ps.rollout(particles.step, state, system, 256, every=16, record=lambda state: state.v)[1]

    observed = trajectory(0.25, 0.6)
    optimiser = optax.adam(optax.cosine_decay_schedule(0.03, 100))

    @jax.jit
    def improve(guess, memory):
        slope = jax.grad(lambda guess: ((trajectory(*guess) - observed) ** 2).mean())(guess)
        change, memory = optimiser.update(slope, memory)
        return optax.apply_updates(guess, change), memory

    guess = jnp.array([0.1, 0.85])
    memory = optimiser.init(guess)
    for _ in range(100):
        guess, memory = improve(guess, memory)
    np.testing.assert_allclose(guess, [0.25, 0.6], rtol=0.02)


def test_a_second_derivative_through_a_contact(x64):
    system = particles.make_system(1e-3, [0, 0], [9, 9], particles.Hertz(young=1e3, poisson=0.3))
    state = particles.make_state(system, r=[[4, 4], [4.9, 4]], rad=0.5, mass=1.0)

    def speed(x):
        return particles.step(state.replace(r=state.r.at[1, 0].set(x)), system, 2).v[1, 0]

    # Hertz's force is k overlap^(3/2), and the overlap hardly changes in so short a time.
    k = 4 / 3 * 1e3 / (2 * (1 - 0.3**2)) * 0.25**0.5
    np.testing.assert_allclose(jax.grad(jax.grad(speed))(4.9), 2e-3 * k * 0.75 / 0.1**0.5, rtol=2e-3)
