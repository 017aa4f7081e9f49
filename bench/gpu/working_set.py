"""The scratch memory that one warp of robots touches in a step, by running Mosaic GPU's code in NumPy.

A GPU's caches hold memory in sectors of 32 bytes, so those are what is counted.
"""

import argparse
import collections
from unittest import mock

import jax
import numpy as np

from bench import common
from bench.gpu import models, workloads
from pallas_sim import rigid
from tests.kernels.gpu import simulator

SECTOR = 32  # bytes


def after_random_controls(name, stretches):
    system = models.system(name)
    state, step = rigid.make_state(system, simulator.WARP, 0), jax.jit(rigid.step)
    for ctrl in np.concatenate([workloads.controls(system, simulator.WARP, k) for k in range(stretches)]):
        state = step(state.replace(ctrl=np.float32(ctrl)), system)
    return state, system


def traffic(state, system):
    """Of the step's largest array, which is its scratch: the bytes, the sectors touched, and the accesses."""
    sectors, accesses = collections.defaultdict(set), collections.Counter()
    touch = simulator.Machine.touch

    def counted(machine, address, active, writes):
        memory, at = touch(machine, address, active, writes)
        sectors[memory.data.nbytes].update((at * memory.data.itemsize // SECTOR).tolist())
        accesses[memory.data.nbytes] += 1
        return memory, at

    with mock.patch.object(simulator.Machine, "touch", counted), simulator.simulated_mosaic(races=False):
        jax.block_until_ready(jax.jit(lambda *args: rigid.step(*args))(state, system))
    size = max(sectors)
    return size, sectors[size], accesses[size]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("robot", nargs="?", default=workloads.stand_in("G1"))
    parser.add_argument("--stretches", type=int, default=10, help="of 10 steps of random controls, before")
    args = parser.parse_args()
    state, system = after_random_controls(args.robot, args.stretches)
    size, sectors, accesses = traffic(state, system)
    row = [args.robot, float(state.ncon.mean()), size // 1024, len(sectors) * SECTOR // 1024, accesses]
    common.print_table(["Robot", "Contacts", "Scratch, KiB", "Touched, KiB", "Loads and stores"], [row])


if __name__ == "__main__":
    main()
