"""The CPU back end at other lane widths than this processor's, and for another instruction set."""

import jax
import pytest

import pallas_sim as ps
from pallas_sim.kernels.targets.cpu import machine
from pallas_sim.kernels.targets.cpu.launch import runtime_text
from tests.kernels import accuracy, cases
from tests.kernels.guard_pages import behind_guard_pages
from tests.kernels.processors import AARCH64, compiling_for, running_as
from tests.kernels.test_against_vmap import assert_same

_ELF_AARCH64 = (183).to_bytes(2, "little")


def quick(*names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in names)) for name in cases.CASES]


@pytest.mark.parametrize("processor", ["haswell", "x86-64", pytest.param("host", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", quick("shared_lookup"))
def test_equals_vmap_behind_guard_pages(name, processor):
    f, in_axes, args = cases.build(name)
    with running_as(processor), behind_guard_pages():
        result = ps.kernel(f, in_axes, backend="cpu")(*args)
    assert_same(result, jax.jit(jax.vmap(f, in_axes))(*args))


def assert_compiles_for_aarch64(run, *args):
    with compiling_for(AARCH64) as objects:
        jax.jit(run).lower(*args)
    assert [code[18:20] for code in objects] == [_ELF_AARCH64]


@pytest.mark.parametrize("name", quick("integers", "updates", "rounding"))
def test_kernel_compiles_for_aarch64(name):
    f, in_axes, args = cases.build(name)
    assert_compiles_for_aarch64(ps.kernel(f, in_axes, backend="cpu"), *args)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_maths_compiles_for_aarch64(x64, dtype):
    args = {name: accuracy.arguments(name, dtype, 8) for name in accuracy.NAMES}
    assert_compiles_for_aarch64(ps.kernel(accuracy.each, backend="cpu"), args)


def test_runtime_compiles_for_aarch64():
    assert machine.compile_object(runtime_text(), AARCH64, lambda *_: None)[18:20] == _ELF_AARCH64
