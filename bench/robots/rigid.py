"""Batched robots against MuJoCo's C engine on all cores, and against MJX.

    python -m bench.robots.rigid [speed] [sweep] [mass] [mjx] [full]

Robots get fresh random controls at every step, with self-collision on and the model's own solver settings.
Without ../shared/data, the bundled quadruped stands in for the G1 and the humanoid.
"""

import argparse
import functools
import json
import os
import resource
import subprocess
import sys

import jax
import jax.numpy as jnp
import mujoco
import mujoco.rollout
import numpy as np

import pallas_sim as ps
from bench import common
from pallas_sim import rigid
from pallas_sim.kernels import builtin_kernel, indexed
from pallas_sim.rigid.loading.mjcf import read_model
from pallas_sim.rigid.smooth import inertia

FILES = {"G1": common.DATA / "g1" / "scene.xml", "humanoid": common.DATA / "humanoid.xml"}
ROBOTS = {name: path for name, path in FILES.items() if path.exists()} or {"quadruped": "quadruped"}
FIRST = next(iter(ROBOTS))
MJX_ENVS = 8  # with 64 on two cores, MJX's step was seen to hang with all of XLA's threads waiting


def start_of(model):
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, 0)
    return data


def controls(model, envs, steps, spread=1.0):
    """(envs, steps, nu), uniform over the control ranges, shrunk by `spread` towards the first keyframe's."""
    draws = np.random.default_rng(0).uniform(*model.actuator_ctrlrange.T, (envs, steps, model.nu))
    return spread * draws + (1 - spread) * start_of(model).ctrl


def mujoco_run(model, ctrl):
    """A function that returns qpos and qvel after every step. The output array is reused."""
    full = mujoco.mjtState.mjSTATE_FULLPHYSICS
    start = np.zeros(mujoco.mj_stateSize(model, full))
    mujoco.mj_getState(model, start_of(model), start, full)
    datas = [mujoco.MjData(model) for _ in range(common.cores())]
    states = np.ones((*ctrl.shape[:2], len(start)))
    return lambda: mujoco.rollout.rollout(model, datas, start, ctrl, state=states, persistent_pool=True)[0][
        ..., 1:
    ]


def rollout(state, system, ctrl):
    def one_step(state, ctrl):
        state = rigid.step(state.replace(ctrl=ctrl), system)
        return state, (state.qpos, state.qvel)  # mujoco.rollout records every state too

    return jax.lax.scan(one_step, state, ctrl)


def our_run(model, ctrl, precision):
    """The seconds to compile, and a function that returns the last state and the recorded ones."""
    with jax.enable_x64(precision == "float64"):
        system = rigid.load(model)
        args = rigid.make_state(system, len(ctrl), 0), system, jnp.asarray(ctrl.swapaxes(0, 1))
        seconds, program = common.compiled(rollout, *args)
    return seconds, common.in_precision(precision, lambda: program(*args))


def race(model, ctrl, precisions, rounds):
    """Checks that the engines agree, then times them in turns."""
    runs, compile_times = {"MuJoCo C, float64": mujoco_run(model, ctrl)}, {}
    early = min(10, ctrl.shape[1]) - 1  # later on, chaos pulls any two engines apart
    expected = mujoco_run(model, ctrl[:, : early + 1])()[:, early, : model.nq]
    for precision in precisions:
        name = f"pallas_sim, {precision}"
        compile_times[name], runs[name] = our_run(model, ctrl, precision)
        last, (qpos, _) = runs[name]()
        ps.check(last)
        error = np.median(np.abs(np.asarray(qpos)[early] - expected).max(axis=1))
        tolerance = 1e-4 if precision == "float32" else 1e-7
        common.require_close(
            f"{precision}: median error of qpos after {early + 1} steps", error, 0, tolerance
        )
    return common.interleave(runs, rounds), compile_times


def speed(args):
    for name, path in ROBOTS.items():
        for spread in (1.0, 0.1):
            model = read_model(path)
            print(
                f"\n{name}, {args.envs} environments, {args.steps} steps, {spread:.0%} of the control range"
            )
            ctrl = controls(model, args.envs, args.steps, spread)
            timings, compile_times = race(model, ctrl, ("float32", "float64"), args.rounds)
            common.print_comparison(timings, compile_times, args.envs * args.steps, "steps")
            ratio = timings["pallas_sim, float32"].speedup(timings["MuJoCo C, float64"])
            common.target(f"{name} against mujoco.rollout", ratio, at_least=3)


def sweep(args):
    model, rows = read_model(ROBOTS[FIRST]), []
    for envs in (1, 256, 1024, 4096, 8192):
        steps = 5000 if envs == 1 else 50
        theirs, ours = race(model, controls(model, envs, steps), ["float32"], args.rounds)[0].values()
        rows.append(
            [envs, steps, envs * steps / theirs.seconds, envs * steps / ours.seconds, ours.speedup(theirs)]
        )
    print(f"\n{FIRST}, steps per second")
    common.print_table(["Environments", "Steps", "MuJoCo C", "pallas_sim, float32", "Speed-up"], rows)


def mass(args, envs=8192):
    """The dense contenders are given M, or its factor, while solve_mass starts from qpos."""
    system = rigid.load(ROBOTS[FIRST])
    rng, tree, linalg = np.random.default_rng(0), system.topology, jax.scipy.linalg
    state = rigid.make_state(system, envs, 0)
    state = state.replace(qpos=state.qpos + rng.uniform(-0.5, 0.5, state.qpos.shape))
    b, dense = jnp.asarray(rng.normal(size=state.qvel.shape)), rigid.mass_matrix(state, system)
    factorize = builtin_kernel(
        lambda q: inertia.factorize(tree, inertia.mass_of(indexed(system), q)), out_layout="blocks"
    )
    programs = {
        "JAX: Cholesky and solve": (
            jax.vmap(lambda m, b: linalg.cho_solve(linalg.cho_factor(m), b)),
            dense,
            b,
        ),
        "solve_mass: kinematics, M, factor and solve": (rigid.solve_mass, state, system, b),
        "JAX: solve alone": (
            jax.vmap(lambda u, b: linalg.cho_solve((u, True), b)),
            jnp.linalg.cholesky(dense),
            b,
        ),
        "Sparse back-solve alone": (
            builtin_kernel(lambda factor, b: inertia.back_solve(tree, indexed(factor), b)),
            factorize(state.qpos),
            b,
        ),
    }
    runs, compile_times = {}, {}
    expected = np.linalg.solve(np.asarray(dense, float), np.asarray(b, float)[..., None])[..., 0]
    for name, (function, *inputs) in programs.items():
        compile_times[name], program = common.compiled(function, *inputs)
        runs[name] = functools.partial(program, *inputs)
        common.require_close(
            f"{name}: error", np.abs(runs[name]() - expected).max() / expected.max(), 0, 1e-4
        )
    print(f"\n{FIRST}, {envs} systems of {system.nv} DoFs, float32")
    common.print_comparison(common.interleave(runs, 3 * args.rounds), compile_times, envs, "solves")


def first_steps(engine, name, envs=MJX_ENVS, steps=10):
    """From a parsed model to the end of the first step, and then the rate. Runs in a process of its own."""
    model = read_model(ROBOTS[name])
    ctrl = controls(model, envs, steps + 1).astype(np.float32)
    if engine == "MJX":
        from mujoco import mjx

    def begin():
        if engine != "MJX":
            system = rigid.load(model)
            return rigid.make_state(system, envs, 0), functools.partial(rigid.step, system=system)
        start = jax.tree.map(lambda x: jnp.stack([x] * envs), mjx.put_data(model, start_of(model)))
        return start, jax.jit(jax.vmap(functools.partial(mjx.step, mjx.put_model(model))))

    set_up, (state, step) = common.timed(begin)
    seconds = []
    for k in range(steps + 1):
        elapsed, state = common.timed(functools.partial(step, state.replace(ctrl=jnp.asarray(ctrl[:, k]))))
        seconds.append(elapsed)
    return {
        "cold": set_up + seconds[0],
        "rate": envs / np.median(seconds[1:]),
        "qpos": np.asarray(state.qpos).tolist(),
    }


def full_run(envs=8192, steps=500):
    system = rigid.load(ROBOTS[FIRST])
    state, rng = rigid.make_state(system, envs, 0), np.random.default_rng(0)
    low, high = np.asarray(system.actuator_ctrlrange).T
    for _ in range(steps):
        state = jax.block_until_ready(
            rigid.step(state.replace(ctrl=rng.uniform(low, high, state.ctrl.shape)), system)
        )
    ps.check(state)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"gigabytes": peak / 1e9, "contacts": int(state.contacts_needed.max()), "room": state.max_contacts}


def in_fresh_process(function, *inputs):
    command = [
        sys.executable,
        "-m",
        "bench.robots.rigid",
        "--child",
        json.dumps([function.__name__, *inputs]),
    ]
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    output = subprocess.run(
        command, cwd=common.ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=900
    ).stdout
    return json.loads(output.splitlines()[-1])


def mjx(args):
    for name in ROBOTS:
        results = {engine: in_fresh_process(first_steps, engine, name) for engine in ("MJX", "pallas_sim")}
        theirs, ours = results.values()
        model = read_model(ROBOTS[name])
        exact = mujoco_run(model, controls(model, MJX_ENVS, 11))()[:, -1, : model.nq]
        errors = {key: float(np.median(np.abs(x["qpos"] - exact).max(axis=1))) for key, x in results.items()}
        # MJX is not quite MuJoCo, so its distance from the C engine is shown and not required.
        common.require_close("our median error of qpos after 11 steps", errors["pallas_sim"], 0, 1e-4)
        print(f"\n{name}, {MJX_ENVS} environments, float32")
        rows = [[engine, x["cold"], x["rate"], errors[engine]] for engine, x in results.items()]
        common.print_table(["", "Cold first step, s", "Steps/s", "qpos from MuJoCo C after 11 steps"], rows)
        if name == FIRST:
            common.target("Cold first step, as a share of MJX's", ours["cold"] / theirs["cold"], at_most=0.25)


def full(args):
    result = in_fresh_process(full_run)
    print(f"\n{FIRST}, 8192 environments, 500 steps, float32: finite, with no overflow")
    print(f"{result['contacts']} contacts at most, with room for {result['room']}")
    common.target("Peak memory of the process in GB", result["gigabytes"], at_most=2)


def main():
    parts = {part.__name__: part for part in (speed, sweep, mass, mjx, full)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--envs", type=int, default=1024, help="for the part `speed`")
    parser.add_argument("--steps", type=int, default=200, help="for the part `speed`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        name, *inputs = json.loads(args.child)
        print(json.dumps({"first_steps": first_steps, "full_run": full_run}[name](*inputs)))
        return
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(parts)}")
    print(common.hardware(), f"MuJoCo {mujoco.__version__}", sep=", ")
    for name in args.parts or parts:
        parts[name](args)


if __name__ == "__main__":
    main()
