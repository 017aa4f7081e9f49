"""Other processors than this one, to compile for and, where this one can stand in for them, to run."""

import contextlib
import importlib
import os
from unittest import mock

import jax
import pytest

from pallas_sim.kernels.targets.cpu import machine

AARCH64 = machine.Processor("aarch64-unknown-linux-gnu", "generic", "+neon")
WINDOWS = machine.Processor("x86_64-pc-windows-msvc-elf", "haswell", "+avx,+avx2,+fma")
MACOS = machine.Processor("arm64-apple-darwin24.0.0", "apple-m1", "")
_X86_FEATURES = {"haswell": "+avx,+avx2,+fma", "x86-64": "+sse2"}
_PROCESSOR = jax.make_user_context("host")  # part of the key of JAX's caches

LAUNCH = importlib.import_module(
    "pallas_sim.kernels.targets.cpu.launch"
)  # the package exports a function of this name


def without_cache():
    return mock.patch.dict(os.environ, PALLAS_SIM_CACHE_MB="0")


def quick_jit(f):
    """XLA's own code is not optimised, which would take longer than running it. Kernels are unaffected."""
    return jax.jit(f, compiler_options={"xla_backend_optimization_level": 0})


@contextlib.contextmanager
def running_as(name):
    """Kernels made inside are compiled for "haswell" (8 lanes), "x86-64" (4 lanes, no FMA) or "host"."""
    real = machine.host()
    if name != "host" and not set(_X86_FEATURES[name].split(",")) <= set(real.features.split(",")):
        pytest.skip(f"this processor cannot run code for {name}")
    chosen = real if name == "host" else machine.Processor(real.triple, name, _X86_FEATURES[name])
    with mock.patch.object(machine, "host", lambda: chosen), _PROCESSOR(name):
        yield


@contextlib.contextmanager
def compiling_for(processor):
    """Collects the object code of the kernels that are lowered inside, which must not be run."""
    objects = []

    def target(name, text):
        objects.append(machine.compile_object(text, processor, lambda *_: None))
        return name

    with (
        mock.patch.object(machine, "host", lambda: processor),
        mock.patch.object(LAUNCH, "_target", target),
        _PROCESSOR(processor.triple),
        without_cache(),
    ):
        yield objects
