import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim.pytree import Struct

on_host_and_traced = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["host", "jit"])


class Cart(Struct):
    x: jax.Array
    ctrl: jax.Array


def push(cart, gain):
    return cart.replace(x=cart.x + gain * cart.ctrl)


CART = Cart(jnp.zeros(1), jnp.ones(1))


@on_host_and_traced
@pytest.mark.parametrize(("steps", "every"), [(0, 1), (6, 1), (47, 2), (53, 19), (3, 5)])
def test_frames_are_taken_after_each_stretch(wrap, steps, every):
    final, frames = wrap(lambda cart: ps.rollout(push, cart, 2.0, steps, every))(CART)
    assert final.x == 2 * steps
    np.testing.assert_array_equal(frames.x[:, 0], 2 * np.arange(every, steps + 1, every))


@on_host_and_traced
def test_controls_from_a_sequence_or_a_policy(wrap):
    def final_x(control):
        return wrap(lambda cart: ps.rollout(push, cart, 1.0, 7, 3, control=control, record=lambda c: c.x))(
            CART
        )[0].x

    assert final_x(np.arange(7.0)[:, None]) == 21
    assert final_x(lambda cart, t: jnp.full(1, t)) == 21
    assert final_x(lambda cart: cart.x + 1) == 2**7 - 1


def test_a_state_without_ctrl_gets_the_control_as_an_argument():
    final, frames = ps.rollout(
        lambda x, gain, u: x + gain * u, 0.0, 2.0, 3, control=np.array([1.0, 2.0, 3.0])
    )
    assert final == 12
    np.testing.assert_array_equal(frames, [2, 6, 12])


@pytest.mark.parametrize(("truncate", "reach"), [(None, 50), (20, 10)])
def test_gradient_and_its_truncation(truncate, reach):
    def final_x(controls):
        return ps.rollout(push, CART, 2.0, 50, control=controls, truncate=truncate)[0].x[0]

    np.testing.assert_array_equal(
        jax.grad(final_x)(jnp.ones((50, 1)))[:, 0], 2.0 * (np.arange(50) >= 50 - reach)
    )


def test_gradient_memory_grows_as_the_root_of_the_horizon():
    def scratch_bytes(steps):
        def loss(x):
            return ps.rollout(lambda x, _: jnp.sin(x), x, None, steps, every=steps)[0].sum()

        return jax.jit(jax.grad(loss)).lower(jnp.ones(10_000)).compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(1600) < 5 * scratch_bytes(100)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": -1}, "steps is -1"),
        ({"steps": 2.5}, "steps is 2.5"),
        ({"steps": 4, "every": 0}, "every is 0"),
        ({"steps": 4, "output": ""}, "output is empty"),
        ({"steps": 4, "control": np.ones((3, 1))}, r"control has shape \(3, 1\).*4 steps"),
        ({"steps": 4, "control": np.ones((4, 2))}, r"control for one step has shape \(2,\)"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ps.rollout(push, CART, 1.0, **options)


@pytest.mark.smoke
def test_a_policy_that_is_a_pytree_runs_with_its_present_weights(nnx):
    policy = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))

    def push(x, _, u):
        return x + u

    for gain in (0.5, 0.0):
        policy.kernel[...] = gain * jnp.eye(2)
        np.testing.assert_allclose(ps.rollout(push, jnp.ones(2), None, 3, control=policy)[0], (1 + gain) ** 3)


def test_frames_have_the_type_that_the_step_gives_a_python_number():
    np.testing.assert_array_equal(ps.rollout(lambda x, _: x + 0.5, 0, None, 3)[1], [0.5, 1, 1.5])
