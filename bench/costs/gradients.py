"""Value and gradient of a rollout, beside the rollout itself and beside plain XLA.

    python -m bench.costs.gradients [g1] [g1_xla] [chute] [chute_xla]

G1: random controls; the loss is the final distance of the pelvis from where it began, and the gradient is by
every control and every mass. Chute: the loss is the final kinetic energy, and the gradient is by every
initial velocity and the law's parameters. The parts that add XLA take minutes, and use 8 environments.
"""

import argparse
import resource

import jax
import jax.numpy as jnp
import numpy as np

import pallas_sim as ps
from bench import common
from bench.grains import chute
from bench.robots import rigid as robots
from pallas_sim import particles, rigid
from pallas_sim.rigid.loading.mjcf import read_model


def robot(args, envs=None):
    model = read_model(robots.ROBOTS[robots.FIRST])
    system, envs = rigid.load(model), envs or args.envs
    # Small controls keep the robot out of chaos, where two back ends' gradients could not be compared.
    ctrl = jnp.asarray(robots.controls(model, envs, args.steps, 0.1).swapaxes(0, 1))

    def loss(ctrl, mass, state, system):
        system = system.replace(body_mass=mass)
        final, _ = ps.rollout(rigid.step, state, system, args.steps, control=ctrl, record=lambda _: ())
        return ((final.qpos - state.qpos)[:, :3] ** 2).sum()

    title = f"{robots.FIRST}, {envs} environments"
    return title, loss, (ctrl, system.body_mass, rigid.make_state(system, envs, 0), system)


def grains(args):
    if not chute.DATA.exists():
        print(f"Skipped: cannot find {chute.DATA}, which is bench/data.chute in LAMMPS's sources.")
        return None
    state, system = chute.make_chute(particles.read(chute.DATA))

    def loss(v, law, state, system):
        start, system = state.replace(v=v), system.replace(law=law)
        final, _ = ps.rollout(particles.step, start, system, args.steps, args.steps, record=lambda _: ())
        return 0.5 * (final.mass[:, None] * final.v**2).sum()

    return "Chute", loss, (state.v, system.law, state, system)


def compare(title, loss, operands, backends, rounds):
    programs, compile_times = {}, {}
    for backend in backends:
        for what, f in (("forward", loss), ("gradient", jax.value_and_grad(loss, (0, 1)))):
            with ps.backend(backend):
                compile_times[backend, what], programs[backend, what] = common.compiled(f, *operands)
    slopes = [np.asarray(programs[backend, "gradient"](*operands)[1][0]) for backend in backends]
    print(f"\n{title}, float32")
    common.require_close("values that are not finite", (~np.isfinite(slopes[0])).sum(), 0, 0)
    for backend, slope in zip(backends[1:], slopes[1:]):
        # A contact that opens a step apart in float32 changes some entries wholly, so the median is taken.
        difference = np.median(np.abs(slope - slopes[0])) / np.median(np.abs(slope))
        common.require_close(f"relative difference from the gradient under {backend}", difference, 0, 0.01)

    timings = common.interleave({key: lambda f=f: f(*operands) for key, f in programs.items()}, rounds)
    cost = {key: timings[key[0], "forward"].speedup(timing) for key, timing in timings.items()}
    work = {key: program.memory_analysis().temp_size_in_bytes / 1e9 for key, program in programs.items()}
    common.print_table(
        ["", "Seconds (range)", "Over forward", "Working memory GB", "Compile s"],
        [[", ".join(key), timings[key], cost[key], work[key], compile_times[key]] for key in programs],
    )
    print(f"Peak GB of the process so far: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f}")
    common.target("Gradient over forward", cost[backends[0], "gradient"], at_most=4)


def main() -> None:
    parts = {"g1": robot, "g1_xla": lambda args: robot(args, 8), "chute": grains, "chute_xla": grains}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--envs", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(parts)}")
    print(common.hardware(), f"{args.steps} steps", sep=", ")
    for name in args.parts or parts:
        if work := parts[name](args):
            compare(*work, ["auto", "xla"] if name.endswith("xla") else ["auto"], args.rounds)


if __name__ == "__main__":
    main()
