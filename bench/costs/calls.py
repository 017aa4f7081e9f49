"""One step of one quadruped from a Python loop, over an empty jitted call on its state."""

import functools

import jax
import numpy as np

from bench import common
from pallas_sim import rigid

CALLS = 2000


def loop(call, state):
    for _ in range(CALLS):
        state = call(state)
    return state


def main():
    print(common.hardware())
    system = rigid.load("quadruped")
    state = rigid.make_state(system, keyframe="home")
    calls = {"empty": jax.jit(lambda state: state), "rigid.step": lambda state: rigid.step(state, system)}
    runs = {name: functools.partial(loop, call, state) for name, call in calls.items()}
    apart = np.abs(runs["rigid.step"]().qpos - rigid.step(state, system, CALLS).qpos).max()
    common.require_close("distance from the same steps in one call", apart, 0, 1e-6)
    runs["empty"]()
    timings = common.interleave(runs, rounds=9)
    common.print_table(["", "µs a call"], [[name, 1e6 * x.seconds / CALLS] for name, x in timings.items()])
    common.target("a step over an empty call", timings["empty"].speedup(timings["rigid.step"]), at_most=2.5)


if __name__ == "__main__":
    main()
