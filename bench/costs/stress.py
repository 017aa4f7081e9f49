"""Ten times the usual size in environments, DoFs and horizon, and 100,000 steps. scale.py has particles.

Each case has a fresh process. Its memory is the growth of that process's peak while the compiled case runs.
"""

import concurrent.futures
import multiprocessing
import pathlib
import re

import jax
import jax.numpy as jnp
import mujoco

import pallas_sim as ps
from bench import common
from bench.grains.scenes import lattice_gas, make_gas
from bench.robots import rigid as robots
from pallas_sim import particles, rigid
from pallas_sim.rigid.loading.mjcf import read_model


def robots_for(model, envs, steps):
    system = rigid.load(model)
    return lambda *args: rigid.step(*args, steps), (
        rigid.make_state(system, envs, 0 if model.nkey else None),
        system,
    )


def environments(size):
    return robots_for(read_model(robots.ROBOTS[robots.FIRST]), 8192 * size, 10)


def crowd(size):
    """Quadrupeds side by side, in one scene."""
    path = pathlib.Path(rigid.__file__).parent / "models" / "quadruped.xml"
    spec = mujoco.MjSpec.from_file(str(path))
    for k in range(1, size):
        frame = spec.worldbody.add_frame(pos=[2 * k, 0, 0])
        frame.attach_body(mujoco.MjSpec.from_file(str(path)).worldbody.first_body(), f"{k}_")
    for key in list(spec.keys):
        spec.delete(key)
    return robots_for(spec.compile(), 256, 200)


def chain(size):
    """One tree, whose mass matrix is dense: the job itself grows as the cube."""
    # Without armature, the long chain's mass matrix is too ill-conditioned for float32.
    link = '<body pos=".1 0 0"><joint axis="0 1 0" armature=".1"/><geom size=".02" contype="0"/>'
    count = 12 * size
    xml = f"<mujoco><worldbody>{link * count}{'</body>' * count}</worldbody></mujoco>"
    return robots_for(mujoco.MjModel.from_xml_string(xml), 256, 100)


def horizon(size):
    system = rigid.load("quadruped")

    def loss(qvel, state):
        return rigid.step(state.replace(qvel=qvel), system, 100 * size).qpos[:, 0].sum()

    state = rigid.make_state(system, 256, 0)
    return jax.grad(loss), (state.qvel, state)


def long_robot_run(size):
    return robots_for(read_model(robots.ROBOTS[robots.FIRST]), 16, 10_000 * size)


def long_grain_run(size):
    return lambda *args: particles.step(*args, 10_000 * size), make_gas(lattice_gas(2000))


CASES = {
    f"{robots.FIRST}: 8,192 to 81,920 environments": environments,
    "1 to 10 quadrupeds in a scene": crowd,
    "A chain of 12 to 120 links": chain,
    "Gradient over 100 to 1,000 steps": horizon,
    f"{robots.FIRST}: 10,000 to 100,000 steps": long_robot_run,
    "2,000 grains: 10,000 to 100,000 steps": long_grain_run,
}


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", pathlib.Path("/proc/self/status").read_text())[1]) / 1e3


def measure(name, size):
    f, args = CASES[name](size)
    program = common.compiled(f, *jax.tree.map(jnp.asarray, args))[1]
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # forgets the peak that compiling left
    before = resident("VmRSS")
    seconds, result = common.timed(lambda: program(*args))
    growth = resident("VmHWM") - before
    ps.check(result)
    return min(seconds, common.timed(lambda: program(*args))[0]), growth


def in_fresh_process(name, size):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, name, size).result()


def main():
    print(common.hardware())
    rows = []
    for name in CASES:
        (usual, small), (tenfold, large) = (in_fresh_process(name, size) for size in (1, 10))
        rows.append([name, usual, tenfold, tenfold / usual, small, large])
    common.print_table(["", "Seconds", "Tenfold", "Growth", "MB", "Tenfold"], rows)


if __name__ == "__main__":
    main()
