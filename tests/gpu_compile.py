"""Checks GPU kernels on a machine without a GPU.

A *program* is a module-level function, or a `functools.partial` of one, that returns `(fn, example_args)`:

    def sweep(n):
        return particles.step, make_scene(n)

    def test_sweep_compiles():
        single, double = compile_for_h100(partial(sweep, 100), Float64(partial(sweep, 100)))
        assert single.spill_bytes == 0

`compile_for_h100` goes all the way to machine code. It needs the gpu-compile extra and takes seconds to
start, so give one call several programs. `lower_for_cuda` stops at Triton IR; it is quick and needs only JAX.
"""

import dataclasses
import importlib.util
import os
import pathlib
import pickle
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable

import jax
import pytest
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding

ROOT = pathlib.Path(__file__).resolve().parents[1]
TRITON_CALL = "__gpu$xla.gpu.triton"
NO_TRITON = "the program holds no Triton kernel: it fell back to XLA or to another back end"

# An H100 SXM5, in the fields of XLA's GpuDeviceInfoProto.
H100_NAME = "NVIDIA H100 80GB HBM3"
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3352 * 10**9,
    "cuda_compute_capability": "{ major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }",
}


@dataclasses.dataclass(frozen=True)
class Float64:
    """A program to be built and compiled with x64 on. Others follow the caller's setting."""

    program: Callable


@dataclasses.dataclass(frozen=True)
class Kernel:
    """What ptxas says of one Triton kernel, per thread."""

    name: str
    registers: int
    spill_bytes: int
    stack_bytes: int


@dataclasses.dataclass(frozen=True)
class Compiled:
    """The Triton kernels of one program, at least one, and the worst of their counts."""

    kernels: tuple[Kernel, ...]

    @property
    def registers(self):
        return max(kernel.registers for kernel in self.kernels)

    @property
    def spill_bytes(self):
        return max(kernel.spill_bytes for kernel in self.kernels)


def lower_for_cuda(fn, *args):
    """Lowers jit(fn) for an H100 in this process, asserts that it calls Triton, and returns its StableHLO."""
    device = AbstractDevice(device_kind="NVIDIA H100", num_cores=None, platform="cuda")
    with (
        jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*Triton.*deprecated", DeprecationWarning)
        text = jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    assert TRITON_CALL in text, NO_TRITON
    return text


def compile_for_h100(*programs, timeout=600):
    """One `Compiled` per program. Fails the test if a program does not compile or holds no Triton kernel.

    The work is done in a subprocess, because a bug in the GPU compiler aborts Python.
    """
    _require_plugin()
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        (folder / "request").write_bytes(pickle.dumps((programs, jax.config.jax_enable_x64)))
        child = subprocess.run(
            [sys.executable, "-c", f"from tests.gpu_compile import _serve; _serve({name!r})"],
            cwd=ROOT,
            env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"},
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        results = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("*.result"))]
    if len(results) < len(programs):
        problem = f"{programs[len(results)]} did not compile for an H100 (exit status {child.returncode})"
        pytest.fail(f"{problem}:\n{child.stderr[-8000:]}", pytrace=False)
    return results


def _ptxas():
    """The ptxas of nvidia-cuda-nvcc, which XLA uses too, or None."""
    nvidia = importlib.util.find_spec("nvidia")
    paths = (
        pathlib.Path(root, "cu13/bin/ptxas") for root in (nvidia.submodule_search_locations if nvidia else ())
    )
    return next((path for path in paths if path.exists()), None)


def _require_plugin():
    if importlib.util.find_spec("jax_cuda13_plugin") and _ptxas():
        return
    reason = "compiling for a GPU needs Linux and the gpu-compile extra: make test GPU_COMPILE=1"
    if os.environ.get("CI") and sys.platform == "linux":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def _serve(name):
    """The subprocess. It saves each result at once, so that the parent knows which program crashed."""
    folder = pathlib.Path(name)
    jax.config.update("jax_numpy_rank_promotion", "raise")
    programs, x64 = pickle.loads((folder / "request").read_bytes())
    fields = " ".join(f"{field}: {value}" for field, value in H100.items())
    target = f'platform_name: "CUDA" device_description_str: "{H100_NAME}" gpu_device_info {{ {fields} }}'
    devices = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1").devices
    for index, program in enumerate(programs):
        wide = isinstance(program, Float64)
        with jax.enable_x64(wide or x64):
            fn, args = program.program() if wide else program()
            result = _compile(fn, args, Mesh(devices, ("gpu",)), folder / str(index))
        (folder / f"{index:06}.result").write_bytes(pickle.dumps(result))


def _compile(fn, args, mesh, dump):
    def on_gpu(leaf):
        sharding = NamedSharding(mesh, jax.P())
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=leaf.weak_type, sharding=sharding)

    args = jax.tree.map(on_gpu, jax.eval_shape(lambda *leaves: leaves, *args))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        # A wider pattern also dumps the IR after every Triton pass, which is slow for a large kernel.
        options = {"xla_dump_to": str(dump), "xla_dump_emitter_re": "^(llvm|ptx)$"}
        hlo = jax.jit(fn).lower(*args).compile(options).as_text()
    calls = [line for line in hlo.splitlines() if f'custom_call_target="{TRITON_CALL}"' in line]
    assert calls, NO_TRITON
    names = {re.sub(r"\W", "_", re.findall(r'\bname = "([^"]*)"', line)[-1]) for line in calls}
    kernels = [kernel for path in sorted(dump.glob("*.ptx")) for kernel in _assemble(path, names)]
    assert kernels, f"XLA dumped no PTX for the Triton kernels {names}"
    return Compiled(tuple(kernels))


def _assemble(path, names):
    """The kernels in a PTX file that have one of the `names`, to which XLA may add a number."""
    ptx = path.read_text().replace("\0", "")
    entries = re.findall(r"\.entry\s+(\w+)", ptx)
    entries = [entry for entry in entries if entry in names or re.sub(r"_{1,2}\d+$", "", entry) in names]
    path.write_text(ptx)
    for entry in entries:
        command = [_ptxas(), "--verbose", "--gpu-name=sm_90a", f"--entry={entry}", path, "-o", os.devnull]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        counts = (r"Used (\d+) registers", r"(\d+) bytes spill stores", r"(\d+) bytes stack frame")
        yield Kernel(entry, *(max(map(int, re.findall(count, report))) for count in counts))
