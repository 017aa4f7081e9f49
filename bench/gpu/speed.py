"""Robots, a million grains and CasADi models on a GPU, beside backend="xla" and the peers that are installed.

Each contender runs in a process of its own, and is stopped when its share of the time is up: a slow one is
timed on the steps that it managed. Our own kernels go first. --rehearse runs small cases on a CPU instead.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import pathlib
import subprocess
import sys
import time

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[2]))  # a plain checkout needs no install
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np

import pallas_sim as ps
from bench import common
from bench.gpu import models
from bench.gpu.workloads import STEPS, STRETCH, WORKLOADS
from pallas_sim.kernels import has_triton

LONGEST = 70  # seconds for one contender, with its compile
TIMED = 8  # seconds, after which it need not finish its steps


def entries(name, rehearse):
    """(label, contender, back end, pin) for each row of a workload."""
    work = WORKLOADS[name]
    ours = ("cpu",) if rehearse else ("mosaic_gpu", "triton") if has_triton() else ("mosaic_gpu",)
    rows = [(backend, "", backend, "first") for backend in ours]
    for pin in () if rehearse else work.forms:
        rows += [(f"{backend}, {pin.partition('=')[2]}", "", backend, pin) for backend in ours]
    return [
        *rows,
        ("xla", "", "xla", "first"),
        *((peer, peer, "auto", "first") for peer in work.contenders if peer),
    ]


def child(name, contender, backend, pin, items):
    """Prints a line after each stretch, so that what was measured outlives a stop."""
    start, work = time.perf_counter(), WORKLOADS[name]
    with ps.backend(backend), ps.dispatch.pin(pin):
        state, advance, answer = work.contenders[contender](items)
        state = common.timed(advance(state, 0))[1]
        found = {"compile": time.perf_counter() - start, "answer": np.asarray(answer(state)).tolist()}
        seconds = 0.0
        for k in range(1, work.stretches + 1):
            elapsed, state = common.timed(advance(state, k))
            seconds += elapsed
            print(json.dumps(found | {"steps": k * STEPS.get(name, STRETCH), "seconds": seconds}), flush=True)
            if seconds > TIMED:
                break
    if not contender:
        ps.check(state)


def measure(name, entry, items, limit):
    """The child's last line, or why there is none."""
    if limit < 5:
        return "no time was left"
    command = [sys.executable, __file__, "--child", json.dumps([name, *entry[1:], items])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=limit)
        stopped = process.poll() is None
        process.kill()
        output, errors = process.communicate()
    if process.returncode and not stopped:
        return f"failed: {(errors.strip().splitlines() or [process.returncode])[-1]}"
    lines = [line for line in output.splitlines() if line.startswith("{") and line.endswith("}")]
    return json.loads(lines[-1]) if lines else f"no step within {limit:.0f} s"


def rows_of(name, items, results, rehearse):
    """Also says whether our kernels all ran, and agreed with the last of xla and MuJoCo C that did."""
    work, timed = WORKLOADS[name], {label: x for label, x in results.items() if isinstance(x, dict)}
    rates = {label: items * x["steps"] / x["seconds"] for label, x in timed.items()}
    reference = next((label for label in reversed(timed) if label != "MJX"), None)
    rows, is_right = [], True
    for label, found in results.items():
        start = [f"{name}, {items:,} at once", label]
        is_ours = label != "xla" and label not in work.contenders
        if label not in timed:
            rows.append([*start, "", "", "", "", found])
            is_right &= not is_ours
            continue
        distance = float(np.median(np.abs(np.subtract(found["answer"], timed[reference]["answer"]))))
        remark = ""
        if is_ours and not distance < 1e-3:
            remark, is_right = f"DIFFERS from {reference}", False
        elif is_ours and work.published and not rehearse:
            remark = f"{rates[label] / work.published[0]:.3g} times {work.published[1]}"
        speed = f"{rates[label] / 1e6:.3g} million {work.unit}/s"
        rows.append(
            [*start, speed, rates[label] / rates.get("xla", np.nan), found["compile"], distance, remark]
        )
    return rows, is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"of {list(WORKLOADS)}")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--seconds", type=float, default=460, help="for the whole run")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        return child(*json.loads(args.child))
    deadline = time.monotonic() + args.seconds
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()!r}; choose from {list(WORKLOADS)}")
    if jax.default_backend() != "gpu" and not args.rehearse:
        parser.error(
            "JAX sees no GPU; install jax[cuda13], or rehearse on the CPU with make bench-gpu REHEARSE=1"
        )
    print(common.hardware())
    for name in args.workloads:
        if name in models.FILES and not models.is_at_hand(name):
            print(f"{name}: the quadruped stands in; to bring the real one, see bench/gpu/models.py")
    results = {name: {} for name in args.workloads if importlib.util.find_spec(WORKLOADS[name].needs)}
    for name in args.workloads:
        if name not in results:
            print(f"{name}: left out, because {WORKLOADS[name].needs} is not installed")
    items = {
        name: WORKLOADS[name].rehearsed_items if args.rehearse else WORKLOADS[name].items for name in results
    }
    jobs = [(name, entry) for name in results for entry in entries(name, args.rehearse)]
    for name, entry in sorted(
        jobs,
        key=lambda job: (bool(job[1][1]), job[1][2] == "xla", job[1][2] == "triton", job[1][3] != "first"),
    ):
        results[name][entry[0]] = measure(name, entry, items[name], min(LONGEST, deadline - time.monotonic()))
        print(name, entry[0], "done", sep="; ", file=sys.stderr, flush=True)
    tables, passed = zip(*(rows_of(name, items[name], x, args.rehearse) for name, x in results.items()))
    header = ["Work", "Contender", "Speed", "Over xla", "First steps, s", "Distance from the reference", ""]
    common.print_table(header, [row for rows in tables for row in rows])
    sys.exit(None if all(passed) else "Some of our kernels did not run, or gave another answer.")


if __name__ == "__main__":
    main()
