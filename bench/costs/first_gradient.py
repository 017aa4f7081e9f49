"""The time to compile a first gradient of a Hertz scene with walls, beside that of the scene's forward run.

It uses only the public interface, so another revision on PYTHONPATH gives the figure to compare with.
"""

import itertools
import time

import jax

from bench import common
from pallas_sim import particles


def scene():
    law = particles.Hertz(young=5e6, poisson=0.3, restitution=0.5, friction=0.5)
    walls = [particles.Plane([0, 0, 0], [0, 0, 1]), particles.Cylinder([0.05, 0.05, 0], 0.05, [0, 0, 1])]
    system = particles.make_system(4e-5, [0, 0, 0], [0.1, 0.1, 0.1], law, False, [0, 0, -9.81], walls)
    r = particles.lattice([0.02, 0.02, 0], [0.06, 0.06, 0.1], 0.01)
    return particles.make_state(system, r, 0.005, 1.3e-3), system


def height(law, v, state, system):
    return particles.step(state.replace(v=v), system.replace(law=law), 250).r[:, 2].mean()


def main() -> None:
    print(common.hardware())
    state, system = scene()
    rows = []
    for name, f in (("gradient", jax.grad(height, (0, 1))), ("forward, after that", height)):
        clock = [time.process_time()]
        traced = jax.jit(f).trace(system.law, state.v, state, system)
        clock.append(time.process_time())
        lowered = traced.lower()
        clock.append(time.process_time())
        lowered.compile()
        clock.append(time.process_time())
        rows.append([name, *(b - a for a, b in itertools.pairwise(clock)), clock[-1] - clock[0]])
    common.print_table(["Processor seconds", "Tracing", "Kernels", "XLA", "All"], rows)


if __name__ == "__main__":
    main()
