"""The table of speed targets, measured in one run. It takes about ten minutes on 2 cores.

Each figure is the median of the rounds' ratios. The interval is their range, which for five rounds holds the
true median with a confidence of 94%. A row whose peer or data is missing is left out, and named.
"""

import argparse
import contextlib
import importlib.util
import io
import os
import shutil
import statistics
import sys
import tempfile
from typing import NamedTuple

import jax

from bench import common
from bench.costs import gradients, threads
from bench.grains import chute, drum
from bench.kernels import casadi_functions
from bench.robots import rigid as robots
from pallas_sim.rigid.loading.mjcf import read_model

PRECISIONS = ("float32", "float64")


class Row(NamedTuple):
    work: str
    against: str
    ratios: list[float]
    target: float
    is_ceiling: bool = False

    def cells(self):
        value = statistics.median(self.ratios)
        met = value <= self.target if self.is_ceiling else value >= self.target
        interval = f"{min(self.ratios):.3g} to {max(self.ratios):.3g}" if len(self.ratios) > 1 else "one run"
        target = f"{'at most ' * self.is_ceiling}{self.target:g}"
        return [self.work, self.against, value, interval, target, "met" if met else "MISSED"]


class Missing(Exception):
    pass


def require(what, present):
    if not present:
        raise Missing(what)


def batches(rounds):
    for name, path in robots.ROBOTS.items():
        model = read_model(path)
        for envs, steps in ((1024, 100), (8192, 25)):
            theirs, *ours = robots.race(model, robots.controls(model, envs, steps), PRECISIONS, rounds)[
                0
            ].values()
            for precision, timing, target in zip(PRECISIONS, ours, (3, 1.5)):
                work = f"{name}, {envs:,} environments, {precision}"
                yield Row(work, "`mujoco.rollout`, all cores", timing.speedups(theirs), target)


def single(rounds):
    model = read_model(robots.ROBOTS[robots.FIRST])
    theirs, ours = robots.race(model, robots.controls(model, 1, 5000), ["float32"], rounds)[0].values()
    yield Row(
        f"{robots.FIRST}, one environment, in `scan`", "MuJoCo C, one thread", ours.speedups(theirs), 0.5
    )


def grains(rounds):
    require("LAMMPS", shutil.which("lmp") and shutil.which("mpirun"))
    for name, scene in (("Hertz-Mindlin drum", drum), ("Chute", chute)):
        require(chute.DATA, scene is drum or chute.DATA.exists())
        theirs, *ours = scene.race(rounds)[0].values()
        for precision, timing, target in zip(PRECISIONS, ours, (2, 1.2)):
            yield Row(f"{name}, {precision}", "LAMMPS under MPI", timing.speedups(theirs), target)


def casadi(rounds):
    require("gcc", shutil.which("gcc"))
    for name in casadi_functions.CASES:
        require(f"{name}.casadi", case := casadi_functions.make_case(name, casadi_functions.FILES))
        with tempfile.TemporaryDirectory() as folder:
            runs = {"C": casadi_functions.threaded(casadi_functions.in_c(case.function, folder)[1], case)}
            for precision in PRECISIONS:
                runs[f"kernel {precision}"] = casadi_functions.ours(case, precision, "auto")[1]
            casadi_functions.require_agreement(runs)
            theirs, *ours = common.interleave(runs, rounds).values()
        for precision, timing, target in zip(PRECISIONS, ours, (4, 1)):
            work = f"CasADi, `{name}`, 80,000 items, {precision}"
            yield Row(work, "its generated C, threaded", timing.speedups(theirs), target)


def gradient(rounds):
    for make in (gradients.robot, gradients.grains):
        require(chute.DATA, work := make(argparse.Namespace(envs=1024, steps=100)))
        title, loss, operands = work
        programs = [common.compiled(f, *operands)[1] for f in (loss, jax.value_and_grad(loss, (0, 1)))]
        runs = {k: lambda f=f, operands=operands: f(*operands) for k, f in enumerate(programs)}
        common.interleave(runs, 1)
        forward, backward = common.interleave(runs, rounds).values()
        yield Row(
            f"Value and gradient, 100 steps: {title}",
            "time of our forward run",
            forward.speedups(backward),
            4,
            True,
        )


def cores(rounds):
    require("two cores that can be chosen", common.cores() > 1 and sys.platform == "linux")
    for name in threads.WORK:
        one, two, _, crowded = threads.race(name, rounds).values()
        yield Row(f"2 threads: {name}", "our 1 thread", two.speedups(one), 1.8)
        yield Row(f"2 threads, one core taken: {name}", "our 1 thread", crowded.speedups(one), 1)


def compiling(_):
    require("MJX", importlib.util.find_spec("mujoco.mjx"))
    theirs, ours = (
        robots.in_fresh_process(robots.first_steps, x, robots.FIRST) for x in ("MJX", "pallas_sim")
    )
    yield Row(f"Cold compile of {robots.FIRST}", "time of MJX", [ours["cold"] / theirs["cold"]], 0.25, True)


def main():
    parts = {f.__name__: f for f in (batches, single, grains, casadi, gradient, cores, compiling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-avx512", action="store_true", help="compile kernels as for an AVX2 processor")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(parts)}")
    if args.no_avx512:
        os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_max_isa=AVX2"
    rows = []
    for name in args.parts:
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # a check that fails still ends the run
                for row in parts[name](args.rounds):
                    rows.append(row.cells())
                    print(*rows[-1], sep="; ", file=sys.stderr)
        except Missing as missing:
            print(f"Left out of {name}, for want of {missing}")
    print(common.hardware(), *["kernels without AVX-512"] * args.no_avx512, sep=", ")
    common.print_table(["Work", "Against", "Ratio", "Interval", "Target", ""], rows)


if __name__ == "__main__":
    main()
