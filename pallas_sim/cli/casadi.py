"""Describe the functions in .casadi files, and time them as kernels."""

import argparse
import json
import math
import statistics
import time
from typing import Any

import jax
import numpy as np

from pallas_sim.casadi.function import Function, from_casadi
from pallas_sim.casadi.registry import listed
from pallas_sim.cli import options

_ROUNDS = 5
_MAX_BYTES = 2**32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="a .casadi file, or a folder of them")
    parser.add_argument("--json", action="store_true", help="print a JSON list instead of tables")
    parser.add_argument(
        "--batch-inputs",
        type=_inputs,
        metavar="A,B",
        help="the names or positions of the inputs that differ between items (default: all)",
    )
    parser.add_argument("--nonzeros", action="store_true", help="pass sparse matrices as their nonzeros")
    parser.add_argument("--time", action="store_true", help="compile each function and time it")
    parser.add_argument(
        "--items", type=options.count(1, 10**8), metavar="N", help="time so many items (default: 80000)"
    )
    parser.add_argument("--float64", action="store_true", help="time in float64 instead of float32")


def _inputs(text: str) -> list[int | str]:
    words = text.replace(",", " ").split()
    return [int(word) if word.removeprefix("-").isdecimal() else word for word in words]


def run(args: argparse.Namespace) -> None:
    functions = [
        (path, from_casadi(path, args.batch_inputs, nonzeros=args.nonzeros)) for path in listed(args.files)
    ]
    entries: list[dict[str, Any]] = []
    for path, f in functions:
        entry = {"file": str(path), **f.manifest.as_dict()}
        if not args.json:
            print(("\n" if entries else "") + str(f.manifest), flush=True)
        if args.time or args.items or args.float64:
            entry["timing"] = _timing(f, args.items or 80_000, "float64" if args.float64 else "float32")
            if not args.json:
                print(_sentence(**entry["timing"]), flush=True)
        entries.append(entry)
    if args.json:
        print(json.dumps(entries, indent=2))


def _timing(f: Function, items: int, dtype: str) -> dict[str, Any]:
    """On random inputs between 0.5 and 1, which are inside the domain of most operations."""
    manifest, rng = f.manifest, np.random.default_rng(0)
    if not any(port.batched for port in manifest.inputs):
        items = 1
    numbers = sum(math.prod(port.shape) for port in manifest.inputs + manifest.outputs if port.batched)
    if (size := items * numbers * np.dtype(dtype).itemsize) > _MAX_BYTES:
        raise ValueError(f"{items:,} items of {manifest.name} take {size / 2**30:,.1f} GiB; lower --items")
    with jax.enable_x64(dtype == "float64"):
        shapes = [(items,) * port.batched + port.shape for port in manifest.inputs]
        inputs = [jax.device_put(rng.uniform(0.5, 1, shape).astype(dtype)) for shape in shapes]
        start = time.perf_counter()
        compiled = jax.jit(f).lower(*inputs).compile()
        marks = [time.perf_counter()]
        for _ in range(1 + _ROUNDS):
            jax.block_until_ready(compiled(*inputs))
            marks.append(time.perf_counter())
    seconds = {"compile_seconds": marks[0] - start, "seconds": float(statistics.median(np.diff(marks)[1:]))}
    return {"items": items, "dtype": dtype, "platform": jax.default_backend(), **seconds}


def _sentence(items: int, dtype: str, platform: str, compile_seconds: float, seconds: float) -> str:
    return (
        f"  {items:,} items in {seconds * 1e3:.3g} ms ({items / seconds / 1e6:.3g} million/s, {dtype}, "
        f"{platform}); compiled in {compile_seconds:.2g} s"
    )
