"""Time per particle and peak memory of a soft-sphere gas, at 100,000 and at 1,000,000 particles.

The rows are in random order, so any locality in memory is the library's own doing.
"""

import argparse
import concurrent.futures
import multiprocessing
import resource
import sys

import numpy as np

import pallas_sim as ps
from bench import common
from bench.grains.scenes import lattice_gas, make_gas, set_up

SIZES = (100_000, 1_000_000)
STEPS = 100  # several list rebuilds

worker = {}  # what a worker process keeps between calls


def start(count: int, precision: str) -> float:
    """Builds the gas, runs it once and returns the compile time."""
    gas = lattice_gas(count)
    gas = gas._replace(r=np.random.default_rng(1).permutation(gas.r))
    seconds, worker["state"], worker["advance"] = set_up(lambda: make_gas(gas), precision)
    advance()
    return seconds


def advance() -> common.Seconds:
    seconds, worker["state"] = common.timed(lambda: worker["advance"](worker["state"], STEPS))
    return common.Seconds(seconds)


def finish() -> tuple[float, float]:
    """The temperature, and the process's peak resident memory in GB."""
    ps.check(worker["state"])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return float(np.mean(np.asarray(worker["state"].v, np.float64) ** 2)), peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--precision", choices=("float32", "float64"), default="float32")
    args = parser.parse_args()

    print(f"{common.hardware()}, {args.precision}")
    # A fresh process per size keeps the peaks apart. Both stay alive, so that they can be timed in turns.
    spawn = multiprocessing.get_context("spawn")
    pools = {n: concurrent.futures.ProcessPoolExecutor(1, spawn) for n in SIZES}
    compile_times = {n: pool.submit(start, n, args.precision).result() for n, pool in pools.items()}
    runs = {n: lambda pool=pool: pool.submit(advance).result() for n, pool in pools.items()}
    timings = common.interleave(runs, args.rounds)
    temperatures, peaks = zip(*(pool.submit(finish).result() for pool in pools.values()))
    # The mean of v^2 over 300,000 components has a standard error of 0.003.
    common.require_close("temperature of the large and the small gas", *temperatures[::-1], tolerance=0.015)

    common.print_table(
        ["Particles", f"Seconds per {STEPS} steps", "ns per particle-step", "Peak GB", "Compile s"],
        [
            [n, timings[n], 1e9 * timings[n].seconds / (n * STEPS), peak, compile_times[n]]
            for n, peak in zip(SIZES, peaks)
        ],
    )
    small, large = SIZES
    common.target(
        "Time per particle, large over small",
        timings[small].speedup(timings[large]) * small / large,
        at_most=1.5,
    )
    common.target(f"Peak GB at {large:,}", peaks[1], at_most=2)


if __name__ == "__main__":
    main()
