"""Runs a GPU back end on the GPU if there is one, and otherwise in an interpreter."""

import contextlib
import importlib.util
from unittest import mock

import jax
import pytest

import pallas_sim as ps
from pallas_sim.kernels import has_triton
from tests.kernels.gpu.simulator import simulated_mosaic

BACKENDS = ("mosaic_gpu", "triton") if has_triton() else ("mosaic_gpu",)
HAS_GPU = jax.default_backend() == "gpu"
REFERENCE = "cpu" if importlib.util.find_spec("llvmlite") else "xla"  # a borrowed machine may lack it

each_backend = pytest.mark.parametrize(
    "backend", ["mosaic_gpu", pytest.param("triton", marks=pytest.mark.triton)]
)


def on(backend):
    if HAS_GPU:
        if backend not in BACKENDS:
            pytest.skip("this JAX has no Triton")
        return ps.backend(backend)
    return simulated_mosaic() if backend == "mosaic_gpu" else ps.backend("interpret")


@contextlib.contextmanager
def on_cpu():
    """In the plain form of each step, since a CPU has none of those that a program may pin."""
    with (
        jax.default_device(jax.devices("cpu")[0]),
        ps.backend(REFERENCE),
        mock.patch.object(ps.dispatch, "pin", contextlib.nullcontext),
    ):
        yield


def with_and_without_gpu(backend, fn, args):
    """The results on that back end, and on the CPU's."""
    args = jax.device_get(args)
    with on(backend):
        got = jax.device_get(jax.jit(fn)(*args))
    with on_cpu():
        return got, jax.device_get(jax.jit(fn)(*args))
