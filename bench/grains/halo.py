"""What slabs exchange, measured on four virtual devices, and what that predicts for a billion grains.

The counts and sizes are measured. The times are a model, from the hardware figures given as options.
"""

import argparse

import jax
import numpy as np

import pallas_sim as ps
from bench import common
from pallas_sim import particles

BOX, STEPS, TOTAL = np.array([48, 20, 20]), 400, 1e9


def dense_bed():
    """Rough spheres of diameter 1 at a solid fraction of 0.58, shaken hard."""
    rng = np.random.default_rng(0)
    count = int(0.58 * BOX.prod() / (np.pi / 6))
    law = particles.Hooke(kn=2e3, kt=570.0, gamma_n=5.0, friction=0.5)
    system = particles.make_system(1e-3, np.zeros(3), BOX, law)
    loose = particles.make_state(system, rng.uniform(0, BOX, (count, 3)), 0.5, 1.0)
    r = particles.minimize(loose, system, 300, 0.0).r
    return particles.make_state(system, r, 0.5, 1.0, rng.normal(size=r.shape)), system


def measured():
    state, system = dense_bed()
    slabs = particles.split(state, system)
    step = jax.jit(particles.step).lower(slabs, system, STEPS).compile()
    after, memory = step(slabs, system, STEPS), step.memory_analysis()
    ps.check(after)
    rows, halo = after.row.shape[1], after.halo.sent.shape[-1]
    sizes = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return {
        "grains per unit volume": len(state.r) / BOX.prod(),
        "ghosts per unit area of a face": int(after.halo.needed.max()) / BOX[1:].prod(),
        "room over ghosts": halo / int(after.halo.needed.max()),
        "bytes per ghost and step": 8 * state.r.dtype.itemsize,  # one record of accelerations
        "bytes of state per row": sum(x.nbytes for x in jax.tree.leaves(after)) / after.row.size,
        "bytes of memory per row": sizes / rows,
    }


def predicted(found, devices, args):
    """For a cube. A step reads and writes each row's state once."""
    side = np.cbrt(TOTAL / found["grains per unit volume"])
    ghosts = found["ghosts per unit area of a face"] * side**2
    halo = found["room over ghosts"] * ghosts
    rows = 1.25 * TOTAL / devices + 2 * halo
    work = 2 * rows * found["bytes of state per row"] / (1e9 * args.memory_speed)
    talk = 2 * halo * found["bytes per ghost and step"] / (1e9 * args.link_speed) + 3e-6 * args.latency
    memory = rows * found["bytes of memory per row"] / 1e9
    bound = (
        "memory: does not fit" if memory > args.memory else "the network" if talk > work else "the kernels"
    )
    return [devices, side / devices, 2 * ghosts * devices / TOTAL, memory, 1e3 * work, 1e3 * talk, bound]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", type=float, default=80, help="GB per device")
    parser.add_argument("--memory-speed", type=float, default=3350, help="GB/s")
    parser.add_argument("--link-speed", type=float, default=50, help="GB/s from each device to another host")
    parser.add_argument("--latency", type=float, default=20, help="microseconds per collective")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    found = measured()
    common.print_table(["Measured", ""], [[name, float(x)] for name, x in found.items()])
    header = [
        "Devices",
        "Thickness",
        "Ghosts per grain",
        "GB each",
        "Kernels, ms",
        "Exchange, ms",
        "Bound by",
    ]
    rows = [predicted(found, devices, args) for devices in (8, 16, 32, 64, 128, 256, 512)]
    common.print_table(header, rows)


if __name__ == "__main__":
    main()
