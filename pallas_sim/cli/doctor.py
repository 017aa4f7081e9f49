"""Report the versions, devices, back ends, cache and extras, and try a kernel on each back end."""

import argparse
import functools
import importlib.metadata
import os
import platform
import shutil
import warnings

import jax
import jax.numpy as jnp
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
    if not outcomes["auto"].startswith("works"):
        raise ValueError("kernels do not run on this machine; see `auto` above")


def _section(title: str, lines: list[str]) -> None:
    print(f"{title:<11}" + f"\n{'':<11}".join(lines), flush=True)


def _devices() -> list[str]:
    processor = kernels.host_processor()
    lines = [
        f"CPU: {processor.name}, {kernels.thread_count()} threads, {8 * processor.vector_bytes}-bit vectors"
    ]
    lines += [f"{device}: {device.device_kind}" for device in jax.devices() if device.platform != "cpu"]
    if len(lines) == 1:
        is_there = shutil.which("nvidia-smi") and not version("jax-cuda13-plugin")
        lines.append(
            "no GPU that JAX can use" + "; for NVIDIA's: pip install 'pallas-sim[cuda]'" * bool(is_there)
        )
    return lines


def _many_live_values(count: int, x: jax.Array, table: jax.Array) -> jax.Array:
    """Has what a real step has, and what breaks on a new system: a large stack frame, scratch and gathers."""
    terms = [jnp.sqrt(x + k) for k in range(count)]
    total = sum(terms)
    shares = jnp.stack([term / total for term in terms])
    pairs = jax.lax.fori_loop(0, count, lambda k, n: n.at[k // 2].add(shares[k]), jnp.zeros_like(shares))
    return pairs[3] * table[x.astype(jnp.int32) % len(table)]


def _runs_on_xla(backend: str) -> bool:
    is_served = jax.default_backend() == "cpu" or kernels.has_mosaic_device() or kernels.has_triton()
    return backend in ("interpret", "xla") or (backend == "auto" and not is_served)


def _why_not(backend: str) -> str | None:
    if backend == "triton" and not kernels.has_triton():
        return "is not in this version of JAX; pip install 'pallas-sim[triton]' brings one that has it"
    if backend in ("triton", "mosaic_gpu") and jax.default_backend() != "gpu":
        return "is in this JAX, but needs a GPU"
    if backend == "mosaic_gpu" and not kernels.has_mosaic_device():
        return "is in this JAX, but needs an NVIDIA GPU"
    return None


def _tried(backend: str) -> str:
    if reason := _why_not(backend):
        return reason
    count, items = (8, 100) if _runs_on_xla(backend) else (200, 20_001)  # XLA would take minutes to compile
    x = np.arange(items, dtype=np.float32)
    table = np.linspace(1, 2, 7, dtype=np.float32)
    terms = np.sqrt(x[:, None] + np.arange(count)[None])
    expected = terms[:, 6:8].sum(1) / terms.sum(1) * table[x.astype(int) % len(table)]
    try:
        on_device = jax.device_put(x, jax.devices("cpu" if backend == "cpu" else None)[0])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", kernels.FallbackWarning)
            found = kernel(functools.partial(_many_live_values, count), (0, None), backend=backend)(
                on_device, table
            )
        if not np.allclose(found, expected, rtol=1e-4, atol=0):
            return "FAILS: it gives a wrong answer"
    except Exception as error:  # whatever it is, it is what the user came to find
        return f"FAILS: {(str(error).splitlines() or [type(error).__name__])[0]}"
    slow = [warning.message for warning in caught if warning.category is kernels.FallbackWarning]
    return f"works, but slowly: {slow[0]}" if slow else "works"


def _can_cache() -> bool:
    folder = disk_cache.folder().absolute()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def _extra(name: str, package: str) -> str:
    found = version(package)
    return f"{name}: {package} {found}" if found else f"{name}: missing; pip install 'pallas-sim[{name}]'"
