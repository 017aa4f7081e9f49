"""Runs a GPU back end on the GPU if there is one, and otherwise in an interpreter."""

import contextlib
from unittest import mock

import jax

import pallas_sim as ps
from tests.kernels.gpu.simulator import simulated_mosaic

BACKENDS = ("triton", "mosaic_gpu")
HAS_GPU = jax.default_backend() == "gpu"


def on(backend):
    if HAS_GPU:
        return ps.backend(backend)
    return simulated_mosaic() if backend == "mosaic_gpu" else ps.backend("interpret")


@contextlib.contextmanager
def on_cpu():
    """In the plain form of each step, since a CPU has none of those that a program may pin."""
    with (
        jax.default_device(jax.devices("cpu")[0]),
        ps.backend("cpu"),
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
