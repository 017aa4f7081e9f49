"""What "auto" means on each platform."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim.kernels.base import compat
from pallas_sim.kernels.targets import backends
from tests.kernels.gpu.compiling import CALLS, lowered

pytestmark = pytest.mark.smoke
X = np.ones((40, 3), np.float32)


def norms(backend="auto"):
    return ps.kernel(lambda x: jnp.sqrt(x @ x), backend=backend)


def test_nvidia_gets_mosaic_gpu():
    text = lowered(norms(), X)
    assert CALLS["mosaic_gpu"] in text and CALLS["triton"] not in text


@pytest.mark.triton
def test_triton_serves_amd_and_can_be_named():
    assert CALLS["triton"] in lowered(norms(), X, platform="rocm")
    assert CALLS["triton"] in lowered(norms("triton"), X)


def test_without_triton_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(compat, "has_triton", lambda: False)
    with pytest.raises(ValueError, match=r"has no Triton.*pallas-sim\[triton\].*use 'auto'.*'mosaic_gpu'"):
        lowered(ps.kernel(jnp.prod, backend="triton"), X)
    with pytest.warns(backends.FallbackWarning, match=r"XLA runs them.*pallas-sim\[triton\]"):
        assert "custom_call" not in lowered(ps.kernel(jnp.prod), X, platform="rocm")


def test_scratch_does_not_grow_with_the_items_beyond_those_that_are_resident():
    def largest_buffer(count):
        def hold(x):
            return jax.lax.fori_loop(0, 4000, lambda k, a: a.at[k].set(a[k // 2] + x), jnp.zeros(4000)).sum()

        text = lowered(ps.kernel(hold), jax.ShapeDtypeStruct((count,), np.float32))
        return max(map(int, re.findall(r"tensor<(\d+)xf32>", text)))

    resident = 132 * 8 * 32  # threads of an H100, if each takes all the registers that it may
    assert largest_buffer(resident) == largest_buffer(30 * resident) >= 4000 * resident


def test_a_tpu_gets_xla_and_is_told():
    with pytest.warns(backends.FallbackWarning, match="no kernels for the platform 'tpu', so XLA runs them"):
        text = jax.jit(norms()).trace(X).lower(lowering_platforms=("tpu",)).as_text()
    assert "custom_call" not in text
    assert "precision = [HIGHEST, HIGHEST]" in text


def test_a_back_end_of_another_platform_is_refused():
    with pytest.raises(ValueError, match="backend='mosaic_gpu' cannot run on the platform 'rocm'"):
        lowered(norms("mosaic_gpu"), X, platform="rocm")
