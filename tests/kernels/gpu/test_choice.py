"""What "auto" means on each platform."""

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


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_a_gpu_gets_triton(platform):
    assert CALLS["triton"] in lowered(norms(), X, platform=platform)


def test_without_triton_auto_moves_to_mosaic_gpu(monkeypatch):
    monkeypatch.setattr(compat, "has_triton", lambda: False)
    text = lowered(ps.kernel(jnp.prod), X)
    assert CALLS["mosaic_gpu"] in text and CALLS["triton"] not in text
    with pytest.raises(ValueError, match=r"with this version of JAX; use 'auto'.*'mosaic_gpu'"):
        lowered(norms("triton"), X)


def test_a_tpu_gets_xla_and_is_told():
    with pytest.warns(backends.FallbackWarning, match="no kernels for the platform 'tpu', so XLA runs them"):
        text = jax.jit(norms()).trace(X).lower(lowering_platforms=("tpu",)).as_text()
    assert "custom_call" not in text
    assert "precision = [HIGHEST, HIGHEST]" in text


def test_a_back_end_of_another_platform_is_refused():
    with pytest.raises(ValueError, match="backend='mosaic_gpu' cannot run on the platform 'rocm'"):
        lowered(norms("mosaic_gpu"), X, platform="rocm")
