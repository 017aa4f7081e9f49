"""The cost of the neighbour search for each contact, in dense packings with sizes of 1:10 and of 1:1."""

import argparse
import functools
import time

import jax
import numpy as np

from bench import common
from pallas_sim import particles
from pallas_sim.particles.integrate import slots
from pallas_sim.particles.neighbors import rebuild

LOOSE, SWELLING = 0.55, 1.06  # grains are packed without overlap, then grown until they press on each other
SIZES = {
    "equal": {"rad": 0.5},
    "two sizes, equal masses": {"rad": [0.5, 5], "shares": [1, 1], "by": "mass"},
    "two sizes, 1% large": {"rad": [0.5, 5], "shares": [99, 1]},
    "two sizes, equal numbers": {"rad": [0.5, 5], "shares": [1, 1]},
    "even spread by mass": {"rad": [0.5, 5], "by": "mass"},
    "even spread by number": {"rad": [0.5, 5]},
}


def packing(count: int, sizes: dict):
    rad = particles.sample_radii(count, **sizes)
    side = np.full(3, np.cbrt((4 / 3 * np.pi * rad**3).sum() / LOOSE))
    system = particles.make_system(0.01, 0 * side, side, particles.Hooke(kn=1, kt=0.3, friction=0.5))
    r = particles.random_packing(0 * side, side, rad, periodic=True)
    return particles.make_state(system, r, SWELLING * rad, 1.0), system


def cpu_seconds(run, repeats: int) -> common.Seconds:
    start = time.process_time()
    for _ in range(repeats):
        jax.block_until_ready(run())
    return common.Seconds((time.process_time() - start) / repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grains", type=int, default=20_000)
    count = parser.parse_args().grains
    print(common.hardware())
    contacts, searches, steps = {}, {}, {}
    for name, sizes in SIZES.items():
        state, system = packing(count, sizes)
        contacts[name] = int(particles.contacts(state, system).count)
        work, prepared = jax.jit(slots.enter)(state, system)
        search = functools.partial(rebuild.rebuild, work.grains, work.neighbors, prepared)
        jax.block_until_ready(search())
        searches[name] = functools.partial(cpu_seconds, search, 5)
        steps[name] = functools.partial(cpu_seconds, functools.partial(particles.step, state, system, 40), 1)
    searched, stepped = common.interleave(searches), common.interleave(steps)
    costs = {name: 1e9 * searched[name].seconds / contacts[name] for name in SIZES}
    per_grain = {name: 1e9 * searched[name].seconds / count for name in SIZES}
    print("CPU ns of a search, and of a whole step:")
    common.print_table(
        ["Sizes", "Contacts", "Per grain", "Per contact", "Over equal sizes", "Step, per contact"],
        [
            [x, n, per_grain[x], costs[x], costs[x] / costs["equal"], 1e9 * stepped[x].seconds / 40 / n]
            for x, n in contacts.items()
        ],
    )
    common.target(
        "The worst search over that of equal sizes", max(costs.values()) / costs["equal"], at_most=3
    )


if __name__ == "__main__":
    main()
