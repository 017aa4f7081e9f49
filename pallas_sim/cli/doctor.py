"""Report the versions, devices, back ends, cache and extras, and try a kernel on each back end."""

import argparse
import importlib.metadata
import os
import platform
import shutil

import jax
import numpy as np

from pallas_sim import kernels
from pallas_sim.cli import cache
from pallas_sim.kernels import disk_cache, kernel

_EXTRAS = {"rigid": "mujoco", "casadi": "casadi", "view": "matplotlib", "gymnasium": "gymnasium"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def run(args: argparse.Namespace) -> None:
    packages = [f"{name} {version(name) or '?'}" for name in ("pallas-sim", "jax", "jaxlib", "llvmlite")]
    _section("Versions", [", ".join(packages), f"Python {platform.python_version()}, {platform.platform()}"])
    _section("Devices", _devices())
    outcomes = {name: _tried(name) for name in kernels.BACKENDS}
    _section("Back ends", [f"{name}: {outcome}" for name, outcome in outcomes.items()])
    _section(
        "Cache",
        [cache.described(), *([] if _can_cache() else ["it cannot be written; set " + disk_cache.FOLDER])],
    )
    _section("Extras", [_extra(name, package) for name, package in _EXTRAS.items()])
    if outcomes["auto"] != "works":
        raise ValueError("kernels do not run on this machine; see `auto` above")


def _section(title: str, lines: list[str]) -> None:
    print(f"{title:<11}" + f"\n{'':<11}".join(lines), flush=True)


def _devices() -> list[str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    processor = kernels.host_processor()
    lines = [f"CPU: {processor.name}, {cores} cores, {8 * processor.vector_bytes}-bit vectors"]
    lines += [f"{device}: {device.device_kind}" for device in jax.devices() if device.platform != "cpu"]
    if len(lines) == 1:
        is_there = shutil.which("nvidia-smi") and not version("jax-cuda13-plugin")
        lines.append(
            "no GPU that JAX can use" + "; for NVIDIA's: pip install 'pallas-sim[cuda]'" * bool(is_there)
        )
    return lines


def _tried(backend: str) -> str:
    has_gpu = jax.default_backend() == "gpu"
    if backend in ("triton", "mosaic_gpu") and not has_gpu:
        return "needs a GPU"
    if backend == "mosaic_gpu" and not kernels.has_mosaic_device():
        return "needs a newer GPU"
    if backend == "triton" and not kernels.has_triton():
        return "is not in this version of JAX"
    x = np.arange(100, dtype=np.float32)
    try:
        on_device = jax.device_put(x, jax.devices("cpu" if backend == "cpu" else None)[0])
        found = kernel(lambda x: x * x + 1, backend=backend)(on_device)
        return "works" if np.array_equal(found, x * x + 1) else "FAILS: it gives a wrong answer"
    except Exception as error:  # whatever it is, it is what the user came to find
        return f"FAILS: {(str(error).splitlines() or [type(error).__name__])[0]}"


def _can_cache() -> bool:
    folder = disk_cache.folder().absolute()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def _extra(name: str, package: str) -> str:
    found = version(package)
    return f"{name}: {package} {found}" if found else f"{name}: missing; pip install 'pallas-sim[{name}]'"
