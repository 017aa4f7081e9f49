"""Value and gradient of a chute rollout, beside the rollout itself and beside plain XLA.

The loss is the final kinetic energy. The gradient is by every initial velocity and by the law's parameters.
"""

import argparse
import pathlib
import resource

import common
import jax
import numpy as np
from chute import DATA, make_chute

import pallas_sim as ps
from pallas_sim import particles


def energy_after(steps: int, backend: str):
    def loss(v, law, state, system):
        with ps.backend(backend):
            start, system = state.replace(v=v), system.replace(law=law)
            final, _ = ps.rollout(particles.step, start, system, steps, every=steps, record=lambda _: ())
        return 0.5 * (final.mass[:, None] * final.v**2).sum()

    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=pathlib.Path, default=DATA, help="the path of data.chute")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--backends", nargs="+", default=["auto", "xla"])
    args = parser.parse_args()
    if not args.data.exists():
        print(f"Skipped: cannot find {args.data}, which is bench/data.chute in LAMMPS's sources.")
        return

    print(common.hardware())
    state, system = make_chute(particles.read(args.data))
    operands = state.v, system.law, state, system
    programs, compile_times = {}, {}
    for backend in args.backends:
        loss = energy_after(args.steps, backend)
        for what, f in (("forward", loss), ("gradient", jax.value_and_grad(loss, (0, 1)))):
            compile_times[backend, what], programs[backend, what] = common.compiled(f, *operands)
    slopes = [np.asarray(programs[backend, "gradient"](*operands)[1][0]) for backend in args.backends]
    for backend, slope in zip(args.backends[1:], slopes[1:]):
        # Contacts that open a step apart in float32 change single entries, so the whole is compared.
        difference = np.linalg.norm(slope - slopes[0]) / np.linalg.norm(slope)
        common.require_close(f"relative difference from the gradient under {backend}", difference, 0, 0.01)

    timings = common.interleave({key: lambda f=f: f(*operands) for key, f in programs.items()}, args.rounds)
    cost = {key: timings[key[0], "forward"].speedup(timing) for key, timing in timings.items()}
    work = {key: program.memory_analysis().temp_size_in_bytes / 1e9 for key, program in programs.items()}
    common.print_table(
        ["", "Seconds (range)", "Over forward", "Working memory GB", "Compile s"],
        [[", ".join(key), timings[key], cost[key], work[key], compile_times[key]] for key in programs],
    )
    print(f"Peak GB of the process: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f}")
    common.target("Gradient over forward", cost[args.backends[0], "gradient"], at_most=6)


if __name__ == "__main__":
    main()
