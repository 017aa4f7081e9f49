"""Checks GPU kernels on a machine without a GPU.

A *program* is a module-level function, or a `functools.partial` of one, that returns `(fn, example_args)`:

    def sweep(n):
        return particles.step, make_scene(n)

    def test_sweep_compiles():
        single, double = compile_for_gpu(partial(sweep, 100), Float64(partial(sweep, 100)))
        assert single.spill_bytes == 0

`compile_for_gpu` goes all the way to machine code. It needs the gpu-compile extra and takes seconds to
start, so give one call several programs, and mark the test `compiles`. `lower_for_gpu` stops at the back
end's IR and needs only JAX. A test that needs Triton is marked `triton`.
"""

import collections
import dataclasses
import functools
import importlib.util
import os
import pathlib
import pickle
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from unittest import mock

import jax
import pytest
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding

import pallas_sim as ps

ROOT = pathlib.Path(__file__).resolve().parents[3]
CALLS = {"triton": "__gpu$xla.gpu.triton", "mosaic_gpu": "mosaic_gpu_v2"}
AUTO = {"cuda": "mosaic_gpu", "rocm": "triton"}
NO_KERNEL = "the program holds no kernel for {}: it fell back to XLA or to another back end"

# The name, and the most shared memory that a block may have, in KiB.
TARGETS = {
    "sm_80": ("NVIDIA A100-SXM4-80GB", 163),
    "sm_90": ("NVIDIA H100 80GB HBM3", 227),
    "sm_120": ("NVIDIA RTX PRO 6000", 99),  # with no GPU to ask, JAX must know the card by its name
}
# An H100 SXM5, in the fields of XLA's GpuDeviceInfoProto. The other targets borrow what changes no kernel.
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
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 79 * 2**30,
    "memory_bandwidth": 3352 * 10**9,
}


@dataclasses.dataclass(frozen=True)
class Float64:
    """A program to be built and compiled with x64 on. Others follow the caller's setting."""

    program: Callable


@dataclasses.dataclass(frozen=True)
class Kernel:
    """What ptxas says of one kernel, per thread, and the shared memory of a block."""

    name: str
    registers: int | None = None
    spill_bytes: int | None = None
    stack_bytes: int | None = None
    shared_bytes: int | None = None
    instructions: collections.Counter = dataclasses.field(default_factory=collections.Counter)  # of its PTX


@dataclasses.dataclass(frozen=True)
class Compiled:
    """The library's kernels in one program, at least one, and the worst of their counts."""

    kernels: tuple[Kernel, ...]
    seconds: float
    coarse_products: int  # matrix products outside the kernels that XLA may take in TF32
    hlo: str  # the program as XLA compiled it

    @property
    def instructions(self):
        return sum((kernel.instructions for kernel in self.kernels), collections.Counter())

    @property
    def registers(self):
        return max(kernel.registers for kernel in self.kernels)

    @property
    def spill_bytes(self):
        return max(kernel.spill_bytes for kernel in self.kernels)


def lowered(fn, *args, backend="auto", platform="cuda"):
    """The text of jit(fn) for an H100 or an MI300."""
    kind = "NVIDIA H100" if platform == "cuda" else "gfx942"
    device = AbstractDevice(device_kind=kind, num_cores=None, platform=platform)
    with (
        jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)),
        warnings.catch_warnings(),
        ps.backend(backend),
    ):
        warnings.filterwarnings("ignore", ".*Triton.*deprecated", DeprecationWarning)
        return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def lower_for_gpu(fn, *args, backend="auto", platform="cuda"):
    """`lowered`, which must call the back end."""
    text = lowered(fn, *args, backend=backend, platform=platform)
    assert CALLS[AUTO[platform] if backend == "auto" else backend] in text, NO_KERNEL.format(backend)
    return text


def compile_for_gpu(*programs, backend="mosaic_gpu", target="sm_90", counts=True, timeout=1800):
    """One `Compiled` per program. Fails the test if a program does not compile or holds no such kernel.

    The work is done in a subprocess, because a bug in the GPU compiler aborts Python. Given several back
    ends, it traces each program once and gives a result for each. `counts` runs ptxas a second time.
    """
    _require_plugin()
    jobs = [
        (program, one) for program in programs for one in ([backend] if isinstance(backend, str) else backend)
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = pathlib.Path(name)
        (folder / "request").write_bytes(pickle.dumps((jobs, jax.config.jax_enable_x64, counts, target)))
        child = subprocess.run(
            [sys.executable, "-c", f"from tests.kernels.gpu.compiling import _serve; _serve({name!r})"],
            cwd=ROOT,
            env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"},
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        results = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("*.result"))]
    if len(results) < len(jobs):
        problem = f"{jobs[len(results)]} did not compile for {target} (exit status {child.returncode})"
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
    jobs, x64, counts, target = pickle.loads((folder / "request").read_bytes())
    mesh = Mesh(_devices(target), ("gpu",))
    build = functools.cache(lambda program: program.program() if isinstance(program, Float64) else program())
    for index, (program, backend) in enumerate(jobs):
        with jax.enable_x64(x64 or isinstance(program, Float64)):
            fn, args = build(program)
            with ps.backend(backend), _mosaic_targets(target):
                result = _compile(fn, args, mesh, backend, counts, folder / str(index))
        (folder / f"{index:06}.result").write_bytes(pickle.dumps(result))


def _capability(target):
    return divmod(int(target.removeprefix("sm_")), 10)


def _devices(target):
    (name, shared), (major, minor) = TARGETS[target], _capability(target)
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    info = H100 | {
        "shared_memory_per_block_optin": shared * 2**10,
        "shared_memory_per_core": (shared + 1) * 2**10,
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} {extension} }}",
    }
    fields = " ".join(f"{field}: {value}" for field, value in info.items())
    config = f'platform_name: "CUDA" device_description_str: "{name}" gpu_device_info {{ {fields} }}'
    return topologies.get_topology_desc(target, "cuda", target_config=config, topology="1x1x1").devices


def _mosaic_targets(target):
    """With no GPU to ask, Mosaic GPU assumes an H100."""
    from jax.experimental.mosaic.gpu import core, utils

    owner = utils if hasattr(utils, "_infer_arch") else core
    return mock.patch.object(owner, "_infer_arch", lambda: _capability(target))


def _compile(fn, args, mesh, backend, counts, dump):
    def on_gpu(leaf):
        sharding = NamedSharding(mesh, jax.P())
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=leaf.weak_type, sharding=sharding)

    args = jax.tree.map(on_gpu, jax.eval_shape(lambda *leaves: leaves, *args))
    (dump / "mosaic").mkdir(parents=True)
    start, dumps = (
        time.process_time(),
        {"MOSAIC_GPU_DUMP_TO": str(dump / "mosaic"), "MOSAIC_GPU_DUMP_PTX": "1"},
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        program = jax.jit(fn).lower(*args)
        # A wider pattern also dumps the IR after every Triton pass, which is slow for a large kernel.
        options = {"xla_dump_to": str(dump), "xla_dump_emitter_re": "^(llvm|ptx)$"}
        options = options if backend == "triton" else {}
        with mock.patch.dict(os.environ, dumps):
            hlo = program.compile(options).as_text()
    seconds = time.process_time() - start
    calls = [line for line in hlo.splitlines() if f'custom_call_target="{CALLS[backend]}"' in line]
    assert calls, NO_KERNEL.format(backend)
    names = {
        re.sub(r"\W", "_", name) for line in calls for name in re.findall(r'\bname = "([^"]*)"', line)[-1:]
    }
    paths = sorted(dump.glob("*.ptx" if backend == "triton" else "mosaic/*.ptx"))
    launched = _shared_at_launch(dump)
    kernels = [
        x for path in paths for x in _kernels(path, backend == "triton" and names, counts and launched)
    ]
    assert kernels, "no PTX was dumped for the kernels"
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*f32>$", program.as_text(), re.MULTILINE)
    return Compiled(tuple(kernels), seconds, sum("HIGHEST" not in line for line in products), hlo)


def _shared_at_launch(dump):
    """Triton asks for its shared memory when a kernel starts, so ptxas knows nothing of it."""
    text = "".join(path.read_text() for path in dump.glob("*thunk_sequence.txt"))
    return lambda entry: max(map(int, re.findall(rf"\b{entry}\b.*shared_memory: (\d+)", text)), default=0)


def _kernels(path, names, shared_at_launch):
    """Those in a PTX file: all, or those with one of the `names`, to which XLA may add a number."""
    ptx = path.read_text().replace("\0", "")
    path.write_text(ptx)
    for entry in re.findall(r"\.entry\s+(\w+)", ptx):
        name = entry if names and entry in names else re.sub(r"(_mosaic_gpu_kernel|_{1,2}\d+)$", "", entry)
        if names and name not in names:
            continue
        assert "tf32" not in ptx, f"{name} multiplies in TF32"
        code = ptx.partition(f".entry {entry}(")[2].partition(".entry ")[0]
        instructions = collections.Counter(re.findall(r"(?:^|;)\s*(?:@\S+ )?([a-z]+\.[\w.:]+)\s", code, re.M))
        if not shared_at_launch:
            yield Kernel(name, instructions=instructions)
            continue
        target = re.search(r"\.target (\w+)", ptx)[1]
        command = [_ptxas(), "--verbose", f"--gpu-name={target}", f"--entry={entry}", path, "-o", os.devnull]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        patterns = r"Used (\d+) reg", r"(\d+) bytes spill stores", r"(\d+) bytes stack", r"(\d+) bytes smem"
        *counts, shared = (max(map(int, re.findall(pattern, report)), default=0) for pattern in patterns)
        yield Kernel(name, *counts, shared + shared_at_launch(entry), instructions)
