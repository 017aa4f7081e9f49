"""Sweep-and-prune forces, three ways: our block kernel, plain XLA, and one Pallas program per particle.

Each sorts the same soft spheres, sweeps, and returns their accelerations. Nothing is reused between calls.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

import pallas_sim as ps
from bench import common
from bench.grains.scenes import LAWS, SOLID_FRACTION, STIFFNESS
from pallas_sim import particles


def one_program_per_particle(r_ref, side_ref, _, force_ref):
    """The kernel that one writes first: sweep on from particle i, and add to both particles atomically."""
    i, count, side = pl.program_id(0), r_ref.shape[0], side_ref[...]
    own = [r_ref[i, axis] for axis in range(3)]

    def within_reach(j):
        return (j < i + count) & (r_ref[j % count, 0] + jnp.where(j < count, 0, side) - own[0] < 1)

    def visit(j):
        offset = [x - r_ref[j % count, axis] for axis, x in enumerate(own)]
        offset = [x - side * jnp.floor(x / side + 0.5) for x in offset]
        distance2 = sum(x * x for x in offset)

        @pl.when(distance2 < 1)
        def _():
            for axis, x in enumerate(offset):
                force = STIFFNESS * (lax.rsqrt(distance2) - 1) * x
                column = i * 0 + axis  # the interpreter's atomics cannot take a constant index
                triton.atomic_add(force_ref, (i, column), force)
                triton.atomic_add(force_ref, (j % count, column), -force)

        return j + 1

    lax.while_loop(within_reach, visit, i + 1)


def per_particle(pallas_call, side):
    def accelerations(r):
        order = jnp.argsort(r[:, 0])
        shape = jax.ShapeDtypeStruct(r.shape, r.dtype)
        call = pallas_call(one_program_per_particle, shape, grid=(len(r),), input_output_aliases={2: 0})
        return jnp.zeros_like(r).at[order].set(call(r[order], jnp.float32(side), jnp.zeros_like(r)))

    return accelerations


def ours(backend, side):
    system = particles.make_system(
        1.0, np.zeros(3), np.full(3, side), LAWS["plain law"], search="sap", skin=0.0
    )

    def accelerations(r):
        with ps.backend(backend):
            return particles.make_state(system, r, rad=0.5, mass=1.0).a

    return accelerations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    print(common.hardware())
    side = float(np.cbrt(args.count * np.pi / 6 / SOLID_FRACTION))
    r = jnp.asarray(np.random.default_rng(0).uniform(0, side, (args.count, 3)), jnp.float32)
    programs = {
        "per particle, pl.pallas_call, interpreted": per_particle(
            lambda *args, **options: pl.pallas_call(*args, interpret=True, **options), side
        ),
        "per particle, ps.pallas_call": per_particle(ps.pallas_call, side),
        'search="sap", backend="xla"': ours("xla", side),
        'search="sap"': ours("auto", side),
    }
    compile_times, contenders, expected = {}, {}, None
    for name, program in programs.items():
        compile_times[name], run = common.compiled(program, r)
        contenders[name] = lambda run=run: run(r)
        expected = run(r) if expected is None else expected
        # Float32 positions carry errors of 1e-6, which the closest pairs magnify a hundredfold.
        common.require_close(f"{name}, largest difference", abs(run(r) - expected).max() / STIFFNESS, 0, 1e-3)
    common.print_comparison(
        common.interleave(contenders, args.rounds), compile_times, args.count, "particles"
    )


if __name__ == "__main__":
    main()
