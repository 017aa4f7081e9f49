"""The commands keep XLA's own programs in the cache too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_sim import kernels
from pallas_sim.kernels.cache import store

pytestmark = pytest.mark.smoke


@pytest.fixture
def written(monkeypatch, tmp_path):
    keys, write = [], store.write
    monkeypatch.setenv("PALLAS_SIM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(store, "write", lambda key, value: (keys.append(key), write(key, value)))
    return keys


def scaled(factor, machine="here"):
    with kernels.keeping_programs(machine):
        return jax.jit(lambda x: factor * jnp.cumsum(x))(np.ones(3, np.float32))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU's programs are kept")
def test_a_program_is_compiled_once_for_each_machine(written):
    for factor, machine, entries in [(2, "here", 1), (2, "here", 1), (3, "here", 2), (3, "there", 3)]:
        np.testing.assert_array_equal(scaled(factor, machine), factor * np.arange(1, 4))
        assert len(written) == entries


def test_jax_is_left_as_it_was(written):
    scaled(4)
    before = len(written)
    jax.jit(lambda x: 5 * x)(np.ones(3, np.float32))
    assert len(written) == before
    assert jax.config.jax_persistent_cache_min_compile_time_secs > 0
