"""Float32 in two parts against NumPy's float64, in a kernel and under XLA with a constant operand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import pallas_sim as ps
from pallas_sim.geometry import twofold
from pallas_sim.geometry.twofold import Twofold

RNG = np.random.default_rng(0)
A, B, QUAT = RNG.uniform(-1, 1, (64, 3)), RNG.uniform(-1, 1, 3), RNG.normal(size=4)


def split(x):
    high = np.float32(x)
    return Twofold(jnp.asarray(high), jnp.asarray(np.float32(x - high)))


def everything(a, b, quat):
    return {
        "sum": a + b,
        "difference": b - a,
        "product": a * b,
        "cross": twofold.cross(a, b),
        "length": twofold.unit_or(a, 0)[1],
        "unit": twofold.unit(a),
        "rotated": twofold.rotate(quat, a),
        "expm1": twofold.expm1(a),
    }


@pytest.mark.smoke
@pytest.mark.parametrize("in_kernel", [True, False])
def test_every_operation_keeps_twelve_digits(in_kernel):
    b, quat = split(B), split(QUAT)
    if in_kernel:
        found = ps.kernel(everything, (0, None, None))(split(A), b, quat)
    else:
        found = jax.jit(jax.vmap(lambda a: everything(a, b, quat)))(split(A))
    length = np.linalg.norm(A, axis=1)
    expected = {
        "sum": A + B,
        "difference": B - A,
        "product": A * B,
        "cross": np.cross(A, B),
        "length": length,
        "unit": A / length[:, None],
        "rotated": Rotation.from_quat(np.roll(QUAT, -1)).apply(A),
        "expm1": np.expm1(A),
    }
    for name, values in expected.items():
        # Each of expm1's eight doublings doubles the error.
        bound = 1e-11 if name == "expm1" else 1e-12
        np.testing.assert_allclose(found[name].on_host(), values, rtol=0, atol=bound, err_msg=name)


def test_the_derivative_of_a_product_is_whole():
    slopes = jax.grad(lambda a, b: (twofold.exactly(a) * b).high, (0, 1))(
        0.7 * jnp.ones(()), 1.3 * jnp.ones(())
    )
    np.testing.assert_allclose(slopes, [1.3, 0.7], rtol=1e-6)
