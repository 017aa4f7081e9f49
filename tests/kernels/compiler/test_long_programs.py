import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim.kernels.base import stages


def shuffle(xp, values, scale):
    """4,000 operations on whole numbers, across which a boolean and an integer stay alive."""
    values, rng = list(values), np.random.default_rng(0)
    early, count = values[0] > values[1], (3 * values[2]).astype(np.int32)
    for i, j in rng.integers(len(values), size=(600, 2)):
        total = values[i] + values[j] + scale
        values[i] = total - 101 * xp.floor(total / 101 + np.float32(0.001))
    return [xp.where(early, values[0], count.astype(np.float32)), *values[1:]]


def test_a_long_loop_body_is_cut_into_pieces():
    def item(x, scale):
        return jnp.stack(jax.lax.fori_loop(0, 3, lambda _, now: shuffle(jnp, now, scale), list(x))) + x

    x = np.random.default_rng(1).integers(0, 50, (37, 40)).astype(np.float32)
    with stages.collected() as found:
        ours = ps.kernel(item, (0, None), backend="cpu")(x, np.float32(2))
    expected = list(x.T)
    for _ in range(3):
        expected = shuffle(np, expected, np.float32(2))
    np.testing.assert_array_equal(ours, np.stack(expected, 1) + x)
    assert next(text for _, stage, text in found if stage == "translate").count("call void @piece") >= 3
    assert gc.isenabled()


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4"])
def test_long_rows_with_gaps_and_a_remainder(dtype):
    def item(x):
        entries = jnp.unstack(x)
        return jnp.stack([entries[k] + k for k in picks])

    picks = [*range(100, 37, -1), 20, 3, *range(21, 30)]
    x = np.arange(37 * 101).reshape(37, 101).astype(dtype)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(ps.kernel(item, backend="cpu")(x), x[:, picks] + picks)
