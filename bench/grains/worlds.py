"""A batch of small drums under `jax.vmap`, against a Python loop over the same drums."""

import argparse
import functools

import jax
import numpy as np

from bench import common
from pallas_sim import particles

STEPS = 500


def drums(count: int, grains: int):
    """Each has another friction, so that they need new neighbour lists at different times."""
    radius = 0.008 * grains**0.5
    law = particles.Hooke(kn=1000, kt=300, restitution=0.3, friction=0.4, rolling_friction=0.1)
    box, walls = ([-radius] * 2, [2 * radius] * 2), [particles.Cylinder([0, 0], radius, omega=3)]
    system = particles.make_system(2e-4, *box, law, False, [0, -9.81], walls)
    r = particles.lattice(*box, 0.01, "hexagonal")
    r = r[np.linalg.norm(r, axis=1) < radius - 0.005][:grains]
    state = particles.make_state(system, r, particles.sample_radii(len(r), [0.004, 0.005]), 1e-3)
    return particles.step(state, system, 4 * STEPS), system, np.linspace(0.2, 0.6, count, dtype=np.float32)


def world(state, system, friction):
    return particles.step(state, system.replace(law=system.law.replace(friction=friction)), STEPS).r


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worlds", type=int, default=8)
    parser.add_argument("--grains", type=int, default=300)
    args = parser.parse_args()
    print(common.hardware())
    state, system, frictions = drums(args.worlds, args.grains)
    one, batch = jax.jit(world), jax.jit(jax.vmap(world, (None, None, 0)))
    contenders = {
        "a loop": lambda: [one(state, system, friction) for friction in frictions],
        "vmap": functools.partial(batch, state, system, frictions),
    }
    looped, batched = (np.asarray(run()) for run in contenders.values())
    common.require_close("greatest difference in position, m", np.abs(batched - looped).max(), 0, 1e-5)
    timings = common.interleave(contenders, 5)
    common.print_comparison(timings, {}, STEPS * args.worlds * len(state.r), "particle-steps")
    common.target("vmap over a loop", timings["vmap"].speedup(timings["a loop"]), at_least=1.3)


if __name__ == "__main__":
    main()
