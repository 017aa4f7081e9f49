"""Simulate many copies of a robot, and report the speed.

Each copy starts from the same pose and gets its own random controls at every step.
"""

import argparse
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from pallas_sim import rigid
from pallas_sim.cli.options import count, output_file
from pallas_sim.health import check, overflows

_CHUNK = 20  # steps between looks at the progress, at overflow and at Ctrl-C


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="an MJCF or URDF file, or a bundled model: cartpole or quadruped")
    add("--envs", type=count(1, 10**6), default=1024, help="copies of the robot (default: %(default)s)")
    add("--steps", type=count(1, 10**9), default=500, help="time steps (default: %(default)s)")
    add("--keyframe", help="the name or number of the keyframe to start from (default: the first, if any)")
    add(
        "--control",
        choices=("random", "hold"),
        default="random",
        help="uniform over each actuator's range, or held at the keyframe's (default: %(default)s)",
    )
    add("--seed", type=count(0, 2**31 - 1), default=0, help="of the random controls (default: %(default)s)")
    add("--float64", action="store_true", help="compute in double precision")
    add("-o", "--output", type=output_file(".npz"), help="write the final time, qpos and qvel to this file")


def run(args: argparse.Namespace) -> None:
    with jax.enable_x64(args.float64 or jax.config.read("jax_enable_x64")):
        system = rigid.load(args.model)
        state = rigid.make_state(system, args.envs, _keyframe(args.keyframe, system))
        print(f"{args.model}: {system.nv} DoFs, {system.nu} actuators, {args.envs:,} environments")
        state, compiling, stepping = _simulate(state, system, args)
    print(f"compiled in {compiling:.1f} s")
    print(
        f"{args.steps:,} steps ({args.steps * float(system.opt.timestep):.4g} simulated seconds) in "
        f"{stepping:.3g} s: {args.envs * args.steps / stepping:,.0f} environment steps per second"
    )
    ncon, needed = np.asarray(state.ncon), np.asarray(state.contacts_needed)
    print(f"contacts per environment: {ncon.mean():.1f} on average at the end, {needed.max()} at most")
    if args.output:
        with open(args.output, "wb") as file:
            np.savez(file, time=state.time, qpos=state.qpos, qvel=state.qvel, diverged=state.diverged)
        print(f"wrote {args.output}")
    check(state)


def _keyframe(text: str | None, system: rigid.System) -> str | int | None:
    names = system.topology.key_names
    if text is None:
        return 0 if names else None
    return int(text) if text.isdecimal() and text not in names else text


def _simulate(
    state: rigid.State, system: rigid.System, args: argparse.Namespace
) -> tuple[rigid.State, float, float]:
    """The final state, and the seconds spent compiling and stepping."""
    key = jax.random.key(args.seed) if args.control == "random" else None
    advance = functools.partial(_advance, system=system, key=key)
    start = time.perf_counter()
    jax.block_until_ready(advance(state, 0, 0))
    compiling, done = time.perf_counter() - start, 0
    with tqdm(total=args.steps, unit="step", leave=False, disable=None) as progress:
        while done < args.steps:
            stop = min(done + _CHUNK, args.steps)
            after = advance(state, done, stop)
            if needed := {buffer.option: room for buffer, room in overflows(after)}:
                state, before = state._with_room(needed), time.perf_counter()
                jax.block_until_ready(advance(state, 0, 0))
                compiling += time.perf_counter() - before
                continue
            progress.update(stop - done)
            state, done = after, stop
    return state, compiling, time.perf_counter() - start - compiling


@jax.jit
def _advance(
    state: rigid.State, start: int, stop: int, system: rigid.System, key: jax.Array | None
) -> rigid.State:
    low, high = system.actuator_ctrlrange.T
    low, high = jnp.where(low < high, low, -1), jnp.where(low < high, high, 1)

    def one_step(k: jax.Array, state: rigid.State) -> rigid.State:
        if key is not None:
            draw = jax.random.uniform(jax.random.fold_in(key, k), state.ctrl.shape, state.ctrl.dtype)
            state = state.replace(ctrl=low[None] + (high - low)[None] * draw)
        return rigid.step(state, system)

    return jax.lax.fori_loop(start, stop, one_step, state)
