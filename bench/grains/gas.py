"""A periodic gas of 32,768 soft spheres, against jax-md. List rebuilds are timed on both sides."""

import argparse
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax_md import energy, partition, simulate, space

import pallas_sim as ps
from bench import common
from bench.grains.scenes import DT, LAWS, STIFFNESS, Gas, lattice_gas, make_gas, set_up

COUNT, STEPS, MELT_STEPS = 32768, 200, 1000

# In 200 steps a sphere travels 0.6 diameters and collides a few times, which magnifies float32 round-off to
# 0.001 diameters at worst. One missed collision would show as about 0.1.
POSITION_TOLERANCE = 0.01


def molten_gas() -> tuple[Gas, float]:
    """The gas once its lattice has melted, and our compile time in float32, which that run pays."""
    gas = lattice_gas(COUNT)
    seconds, state, advance = set_up(lambda: make_gas(gas), "float32")
    state = advance(state, MELT_STEPS)
    ps.check(state)
    return gas._replace(r=np.asarray(state.r, np.float64), v=np.asarray(state.v, np.float64)), seconds


def prepare_jax_md(gas: Gas, skin: float, list_format: str):
    """The compile time, and a function that runs all the steps and returns the positions."""
    displacement, shift = space.periodic(gas.side)
    neighbours, potential = energy.soft_sphere_neighbor_list(
        displacement,
        gas.side,
        epsilon=STIFFNESS,
        alpha=2,
        dr_threshold=skin,
        format=partition.NeighborListFormat[list_format],
    )
    init, step = simulate.nve(potential, shift, DT)
    r = jnp.asarray(gas.r, jnp.float32)
    pairs = neighbours.allocate(r)
    state = init(jax.random.key(0), r, kT=0.0, momenta=jnp.asarray(gas.v, jnp.float32), neighbor=pairs)

    def advance(_, carry):
        state, pairs = carry
        pairs = pairs.update(state.position)
        return step(state, neighbor=pairs), pairs

    seconds, run = common.compiled(lambda carry: jax.lax.fori_loop(0, STEPS, advance, carry), (state, pairs))
    final, last_pairs = run((state, pairs))
    if last_pairs.did_buffer_overflow:
        raise SystemExit("jax-md's neighbour list overflowed; try another --skin")
    return seconds, lambda: run((state, pairs)), np.asarray(final.position)


def prepare_ours(gas: Gas, law: str, precision: str):
    seconds, state, advance = set_up(lambda: make_gas(gas, law), precision)
    final = advance(state, STEPS)
    ps.check(final)
    return seconds, lambda: advance(state, STEPS), np.asarray(final.r)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--skin", type=float, default=0.5, help="jax-md's dr_threshold")
    parser.add_argument("--format", choices=("OrderedSparse", "Sparse", "Dense"), default="OrderedSparse")
    args = parser.parse_args()

    warnings.filterwarnings("ignore", "Explicitly requested dtype float64")  # by jax-md, in a float32 run
    print(common.hardware())
    gas, first_compile = molten_gas()
    peer, contenders, compile_times = "jax-md, float32", {}, {}
    compile_times[peer], contenders[peer], expected = prepare_jax_md(gas, args.skin, args.format)
    for precision, law in itertools.product(("float32", "float64"), LAWS):
        name = f"{law}, {precision}"
        compile_times[name], contenders[name], r = prepare_ours(gas, law, precision)
        error = np.abs((r - expected + gas.side / 2) % gas.side - gas.side / 2).max()
        common.require_close(f"{name}, largest difference in position", error, 0, POSITION_TOLERANCE)
    compile_times["Hooke, float32"] += first_compile
    timings = common.interleave(contenders, args.rounds)
    common.print_comparison(timings, compile_times, STEPS * COUNT, "particle-steps")
    for name in (f"{law}, float32" for law in LAWS):
        common.target(f"{name} over jax-md", timings[name].speedup(timings[peer]), at_least=8)


if __name__ == "__main__":
    main()
