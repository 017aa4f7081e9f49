"""What a repeated command spends beyond stepping and importing JAX."""

import functools
import os
import pathlib
import re
import subprocess
import sys
import tempfile

from bench import common

SCENE = """
run = { steps = 2000 }
system = { dt = 4e-5, box_length = [0.12, 0.12, 0.2], periodic = false, gravity = [0, 0, -9.81] }
law = { kind = "hertz", young = 5e6, poisson = 0.3, restitution = 0.5, friction = 0.5 }
walls = [{ kind = "box", lower = [0, 0, 0], upper = [0.12, 0.12, 0.2] }]
grains = [{ count = 3000, rad = [0.004, 0.005], density = 2500 }]
"""
COMMANDS = {
    "importing JAX": ["-c", "import jax; jax.devices()"],
    "demo": ["-m", "pallas_sim.cli", "demo"],
    "3,000 grains in a random packing": ["-m", "pallas_sim.cli", "run", "scene.toml"],
}


def beyond_stepping(arguments, cache):
    environment = os.environ | {"PALLAS_SIM_CACHE_DIR": cache, "PALLAS_SIM_CACHE_MB": "1024"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "scene.toml").write_text(SCENE)
        options = {"cwd": folder, "env": environment, "text": True, "stderr": subprocess.DEVNULL}
        seconds, printed = common.timed(
            lambda: subprocess.check_output([sys.executable, *arguments], **options)
        )
    return common.Seconds(seconds - sum(map(float, re.findall(r"steps in ([\d.]+) s", printed))))


def main():
    print(common.hardware())
    with tempfile.TemporaryDirectory() as cache:
        runs = {name: functools.partial(beyond_stepping, x, cache) for name, x in COMMANDS.items()}
        cold = common.interleave(runs, rounds=1)
        warm = common.interleave(runs, rounds=3)
    common.print_table(
        ["Without stepping", "First s", "Again s"], [[x, cold[x].seconds, warm[x]] for x in runs]
    )
    baseline = warm.pop("importing JAX").seconds
    for name, timing in warm.items():
        common.target(f"{name}, seconds beyond importing JAX", timing.seconds - baseline, at_most=2)


if __name__ == "__main__":
    main()
