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


def minimise(loss, parameters, optimiser, iterations):
    @jax.jit
    def update(parameters, memory):
        changes, memory = optimiser.update(jax.grad(loss)(parameters), memory)
        return optax.apply_updates(parameters, changes), memory

    memory = optimiser.init(parameters)
    for _ in range(iterations):
        parameters, memory = update(parameters, memory)
    return parameters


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

    start = jnp.log(jnp.array([[1.0] * 3, [0.15] * 3]))
    found = minimise(loss, start, optax.adam(optax.cosine_decay_schedule(0.05, 600)), 600)
    np.testing.assert_allclose(np.exp(found), [masses, damping], rtol=0.02)


class Policy(nn.Module):
    @nn.compact
    def __call__(self, state):
        (x, angle), (speed, spin) = state.qpos.T, state.qvel.T
        seen = jnp.stack([x, jnp.sin(angle), jnp.cos(angle), speed / 2, spin / 5], axis=-1)
        return jnp.tanh(nn.Dense(1)(jnp.tanh(nn.Dense(32)(seen))))


def test_a_flax_policy_learns_to_swing_up_a_cart_pole():
    system, policy = rigid.load("cartpole"), Policy()
    system = system.replace(opt=system.opt.replace(timestep=0.02))
    hanging = rigid.make_state(system, 16, "hanging")

    def swing(weights, seed):
        start = hanging.replace(qpos=hanging.qpos + 0.05 * np.random.default_rng(seed).normal(size=(16, 2)))
        return ps.rollout(rigid.step, start, system, 150, control=lambda s: policy.apply(weights, s))[1]

    def loss(weights):
        frames = swing(weights, 0)
        x, angle = frames.qpos[..., 0], frames.qpos[..., 1]
        lateness = jnp.linspace(0.2, 2, 150)[:, None]
        return jnp.mean(lateness * (1 - jnp.cos(angle) + 0.05 * x**2 + 0.01 * frames.qvel[..., 1] ** 2))

    optimiser = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(0.02, 600))
    )
    weights = minimise(loss, policy.init(jax.random.key(0), hanging), optimiser, 600)
    last_second = swing(weights, 1).qpos[-50:, :, 1]  # from starts that it has not seen
    assert np.cos(last_second).min() > 0.9
