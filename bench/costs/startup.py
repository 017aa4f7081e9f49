"""From the launch of a process to its first finished step, with an empty cache and with a full one.

The baseline is a process that imports JAX and MuJoCo and runs one operation.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile

from bench import common

BASELINE = "import jax, mujoco; jax.numpy.arange(3.0).sum().block_until_ready()"

ROBOT = """
from pallas_sim import rigid
system = rigid.load(path)
result = jax.jit(rigid.step)(rigid.make_state(system, 1024, 0), system)
"""
CHUTE = """
from bench.grains.chute import make_chute, particles
result = jax.jit(particles.step)(*make_chute(particles.read(path)))
"""
CASADI = """
f = ps.from_casadi(path)
result = jax.jit(f)(*(np.ones((80_000, port.shape[0]), np.float32) for port in f.manifest.inputs))
"""
GRADIENT = """
from pallas_sim import rigid
system = rigid.load(path)
state = rigid.make_state(system, 1024, 0)
result = jax.jit(jax.grad(lambda ctrl: rigid.step(state.replace(ctrl=ctrl), system).qvel.sum()))(state.ctrl)
"""
PROGRAMS = {
    "G1": (ROBOT, common.DATA / "g1" / "scene.xml"),
    "Chute": (CHUTE, common.DATA / "chute" / "data.chute"),
    "inertial_quantities": (CASADI, common.DATA / "casadi" / "inertial_quantities.casadi"),
    "Gradient of G1": (GRADIENT, common.DATA / "g1" / "scene.xml"),
}


def launch(code, folder=None):
    """Returns what the process printed. With no folder, its cache is empty."""
    with tempfile.TemporaryDirectory() as empty:
        settings = {"PALLAS_SIM_CACHE_DIR": folder or empty, "PALLAS_SIM_CACHE_MB": "1024"}
        environment = os.environ | settings | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        return subprocess.check_output(
            [sys.executable, "-c", code], cwd=common.ROOT, env=environment, text=True
        )


def program(body, path):
    start = f"import hashlib, jax, numpy as np, pallas_sim as ps; path = {str(path)!r}"
    digest = "hashlib.sha256(b''.join(np.asarray(x).tobytes() for x in jax.tree.leaves(result))).hexdigest()"
    return f"{start}{body}print({digest}, ps.cache_info().misses)"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(common.hardware())
    rows = []
    for name, (body, path) in PROGRAMS.items():
        if not path.exists():
            print(f"Skipped {name}: cannot find {path}.")
            continue
        code = program(body, path)
        with tempfile.TemporaryDirectory() as folder:
            cold, printed = common.timed(functools.partial(launch, code, folder))
            if launch(code, folder).split() != [printed.split()[0], "0"]:
                raise SystemExit(f"{name}: a warm start gave another result, or compiled something.")
            runs = {
                "baseline": functools.partial(launch, BASELINE),
                "warm": functools.partial(launch, code, folder),
            }
            baseline, warm = common.interleave(runs, args.rounds).values()
        rows.append([name, cold, warm, baseline, baseline.speedup(warm)])
    common.print_table(["", "Cold s", "Warm s (range)", "Baseline s (range)", "Warm over baseline"], rows)
    for name, *_, ratio in rows:
        if not name.startswith("Gradient"):
            common.target(f"{name}, warm over baseline", ratio, at_most=3)


if __name__ == "__main__":
    main()
