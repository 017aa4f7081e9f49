"""Windows, macOS and Arm, as far as they can be checked from Linux on x86."""

import os
import pathlib
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim.kernels.targets.cpu import machine
from pallas_sim.kernels.targets.cpu.launch import runtime_text
from pallas_sim.kernels.targets.cpu.symbols import imported_symbols
from tests.kernels import accuracy, cases
from tests.kernels.processors import AARCH64, MACOS, WINDOWS, compiling_for

ROOT = pathlib.Path(__file__).resolve().parents[3]
ARM_PYTHON = ROOT / ".venv-aarch64/bin/python3.12"

# What ISO C gives every process. Windows has __chkstk in ntdll.dll, and macOS has bzero.
C_LIBRARY = {"malloc", "free", "memcpy", "memmove", "memset"}
C_LIBRARY |= {name + suffix for name in ("fmod", "sin", "cos", "tan", "lgamma") for suffix in ("", "f")}
EXTRAS = {"windows": {"__chkstk"}, "apple": {"bzero"}, "linux": {"madvise"}}
systems = pytest.mark.parametrize("processor", [WINDOWS, MACOS, AARCH64], ids=lambda x: x.system)

CALLS_OUT = """
declare void @no_such_function()
declare ptr @malloc(i64)
define ptr @call_out() {
  call void @no_such_function()
  %memory = call ptr @malloc(i64 1)
  ret ptr %memory
}
"""


def compiled(text, processor):
    return machine.compile_object(text, processor, lambda *_: None)


def many_live_values(x):
    """So that the kernel spills, and its frame is larger than a page."""
    terms = [x * k + 1 for k in range(400)]
    total = sum(terms)
    return sum(term / (total + k) for k, term in enumerate(terms))


def imports_of(processor, f, in_axes, args):
    with compiling_for(processor) as objects:
        jax.jit(ps.kernel(f, in_axes, backend="cpu")).lower(*args)
        objects.append(compiled(runtime_text(), processor))
    return {name for code in objects for name in imported_symbols(code)} - {"pallas_sim_launch"}


@systems
def test_the_functions_that_an_object_calls_are_found(processor):
    assert imported_symbols(compiled(CALLS_OUT, processor)) == ["malloc", "no_such_function"]


def test_a_missing_function_is_an_error_at_load_and_harms_no_later_kernel():
    with pytest.raises(OSError, match="calls no_such_function, which this process does not have"):
        machine.load(compiled(CALLS_OUT, machine.host()), "call_out")
    np.testing.assert_array_equal(ps.kernel(lambda x: x * 41, backend="cpu")(jnp.ones(3)), 41)


@systems
def test_a_kernel_with_a_large_frame_calls_only_what_the_system_has(processor):
    found = imports_of(processor, many_live_values, 0, [np.ones(40, np.float32)])
    assert found <= C_LIBRARY | EXTRAS[processor.system]
    assert ("__chkstk" in found) == (processor is WINDOWS)


@systems
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_maths_calls_only_what_the_system_has(processor, x64, dtype):
    args = {name: accuracy.arguments(name, dtype, 8) for name in accuracy.NAMES}
    assert imports_of(processor, accuracy.each, 0, [args]) <= C_LIBRARY | EXTRAS[processor.system]


@systems
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x not in ("integers", "rounding"))) for x in cases.CASES],
)
def test_every_rule_calls_only_what_the_system_has(processor, name):
    assert imports_of(processor, *cases.build(name)) <= C_LIBRARY | EXTRAS[processor.system]


@pytest.mark.slow
@pytest.mark.skipif(
    not (ARM_PYTHON.exists() and shutil.which("qemu-aarch64")),
    reason="needs qemu-user, and make .venv-aarch64",
)
def test_the_kernel_tests_pass_on_aarch64():
    """Python, JAX and LLVM are all built for Arm, and run in the emulator."""
    command = [
        "qemu-aarch64",
        "-cpu",
        "neoverse-n1",
        "-L",
        "/usr/aarch64-linux-gnu",
        ARM_PYTHON,
        "-m",
        "pytest",
    ]
    tests = ["tests/kernels/test_against_vmap.py", "tests/kernels/targets/test_runtime.py", "-k", "cpu"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    # In the emulator, XLA's own library for matrix products crashes, even on a plain `jax.vmap(jnp.matmul)`.
    environment["XLA_FLAGS"] = "--xla_cpu_experimental_ynn_fusion_type="
    done = subprocess.run([*command, *tests], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
