"""Optimisation through the simulator, with default settings, in float32."""

import copy

import flax.linen as nn
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import optax

import pallas_sim as ps
from pallas_sim import rigid
from tests.rigid.oracle import state_of
from tests.rigid.scenes import model_of


def test_link_masses_and_damping_are_identified_from_mujocos_motion():
    masses, damping = np.array([1.3, 0.7, 0.4]), np.array([0.3, 0.1, 0.05])
    arm = ""
    for k in reversed(range(3)):
        joint = f'<joint name="j{k}" axis="{k % 2} {1 - k % 2} 0" damping="{damping[k]}" range="-25 25"/>'
        inertial = f'<inertial pos="0.02 0 -0.2" mass="{masses[k]}" diaginertia="0.01 0.01 0.002"/>'
        arm = f'<body pos="0 0 -0.3">{joint}{inertial}{arm}</body>'
    motors = "".join(f'<motor joint="j{k}" gear="{4 / 2**k}"/>' for k in range(3))
    model = model_of(arm, f"<actuator>{motors}</actuator>", '<option timestep="0.01"/>')
    # Impacts on the limits make the loss of a long run rough, so each environment fits five observed steps.
    now, rng, starts = mujoco.MjData(model), np.random.default_rng(0), []
    observed, at_limits = np.zeros((5, 64, 3)), 0
    for window in range(64):
        now.ctrl = rng.uniform(-1, 1, 3)
        starts.append(copy.copy(now))
        for t in range(5):
            mujoco.mj_step(model, now)
            observed[t, window], at_limits = now.qpos, at_limits + now.nl
    assert at_limits
    system = rigid.load(model)
    state = state_of(system, starts)

    def loss(logs):
        guess = system.replace(body_mass=jnp.append(0, jnp.exp(logs[0])), dof_damping=jnp.exp(logs[1]))
        _, qpos = ps.rollout(rigid.step, state, guess, 5, record=lambda s: s.qpos)
        return jnp.log(jnp.mean((qpos - observed) ** 2) + 1e-8)

    found, optimiser = (
        jnp.log(jnp.array([[1.0] * 3, [0.15] * 3])),
        optax.adam(optax.cosine_decay_schedule(0.05, 600)),
    )
    memory, gradient, update = optimiser.init(found), jax.jit(jax.grad(loss)), jax.jit(optimiser.update)
    for _ in range(600):
        changes, memory = update(gradient(found), memory)
        found = optax.apply_updates(found, changes)
    np.testing.assert_allclose(np.exp(found), [masses, damping], rtol=0.02)


class Policy(nn.Module):
    @nn.compact
    def __call__(self, state):
        (x, angle), (speed, spin) = state.qpos.T, state.qvel.T
        seen = jnp.stack([x, jnp.sin(angle), jnp.cos(angle), speed / 2, spin / 5], axis=-1)
        return jnp.tanh(nn.Dense(1)(jnp.tanh(nn.Dense(32)(seen))))


def test_a_flax_policy_learns_to_swing_up_a_cart_pole():
    """Gradients explode over a whole swing, so each update follows the episodes for less than a second."""
    system, policy, envs, updates = rigid.load("cartpole"), Policy(), 64, 2000
    system = system.replace(opt=system.opt.replace(timestep=0.025))
    hanging = rigid.make_state(system, envs, "hanging")
    optimiser = optax.chain(
        optax.clip_by_global_norm(1), optax.adam(optax.cosine_decay_schedule(0.01, updates))
    )

    def disturbed(seed, spread):
        return hanging.replace(
            qpos=hanging.qpos + spread * jax.random.normal(jax.random.key(seed), (envs, 2))
        )

    def swing(weights, state, steps):
        return ps.rollout(rigid.step, state, system, steps, control=lambda s: policy.apply(weights, s))

    def loss(weights, state):
        state, frames = swing(weights, state, 32)
        (x, angle), (speed, spin) = frames.qpos.T, frames.qvel.T
        height = (1 + jnp.cos(angle)) / 2
        return jnp.mean(-2 * height + 0.05 * x**2 + 0.015 * speed**2 + 0.02 * (height * spin) ** 2), state

    @jax.jit
    def update(k, weights, memory, state):
        gradient, state = jax.grad(loss, has_aux=True)(weights, state)
        changes, memory = optimiser.update(gradient, memory)
        state = rigid.reset(state, (jnp.arange(envs) + k) % 8 == 0, disturbed(k, 0.3))
        return optax.apply_updates(weights, changes), memory, state

    weights = policy.init(jax.random.key(0), hanging)
    training = weights, optimiser.init(weights), hanging
    for k in range(updates):
        training = update(k, *training)
    last_second = swing(training[0], disturbed(updates, 0.1), 240)[1].qpos[-40:, :, 1]
    assert np.mean(np.cos(last_second).min(axis=0) > 0.9) > 0.9
