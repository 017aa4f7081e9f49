"""What the GPU benchmark runs. A contender gives `(state, advance, answer)`.

`advance(state, k)` prepares stretch number k and returns a function that runs it and gives the next state.
`answer(state)` is a few numbers, which all contenders must agree on after the first stretch.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_sim as ps
from bench import common
from bench.gpu import models
from pallas_sim import particles, rigid

STRETCH = 10  # steps


class Workload(NamedTuple):
    contenders: dict[str, Callable]  # ours is called "", and runs once for each form
    items: int
    rehearsed_items: int
    stretches: int
    unit: str
    needs: str = "jax"
    forms: tuple[str, ...] = ()  # implementations of the step that are timed besides the first
    published: tuple[float, str] | None = None


def stand_in(name):
    return name if models.is_at_hand(name) else "quadruped"


def robot_model(name):
    return models.mujoco_model(stand_in(name))


def controls(model, envs, k):
    """For an MjModel or a System."""
    low, high = np.asarray(model.actuator_ctrlrange, float).T
    return np.random.default_rng(k).uniform(low, high, (STRETCH, envs, model.nu))


def first_keyframe(model):
    import mujoco

    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, 0)
    return data


def scanned(model, envs, start, step):
    run = jax.jit(
        lambda state, ctrl: jax.lax.scan(lambda x, u: (step(x.replace(ctrl=u)), None), state, ctrl)[0]
    )

    def advance(state, k):
        return functools.partial(run, state, jax.block_until_ready(jnp.float32(controls(model, envs, k))))

    return start, advance, lambda state: state.qpos[:16]


def our_robots(name, envs):
    system = models.system(stand_in(name))
    return scanned(system, envs, rigid.make_state(system, envs, 0), lambda state: rigid.step(state, system))


def mjx_robots(name, envs):
    from mujoco import mjx

    model = robot_model(name)
    start = jax.vmap(lambda _: mjx.put_data(model, first_keyframe(model)))(jnp.arange(envs))
    return scanned(model, envs, start, jax.vmap(functools.partial(mjx.step, mjx.put_model(model))))


def mujoco_robots(name, envs):
    import mujoco.rollout

    model, full = robot_model(name), mujoco.mjtState.mjSTATE_FULLPHYSICS
    start, datas = (
        np.zeros(mujoco.mj_stateSize(model, full)),
        [mujoco.MjData(model) for _ in range(common.cores())],
    )
    mujoco.mj_getState(model, first_keyframe(model), start, full)

    def advance(state, k):
        ctrl = np.ascontiguousarray(controls(model, envs, k).swapaxes(0, 1))
        return lambda: mujoco.rollout.rollout(model, datas, state, ctrl, persistent_pool=True)[0][:, -1]

    return start, advance, lambda state: state[:16, 1 : 1 + model.nq]


def robots(name, published):
    contenders = {"": our_robots}
    if models.has_source(stand_in(name)):
        contenders["MuJoCo C, float64"] = mujoco_robots
        if importlib.util.find_spec("mujoco.mjx"):
            contenders["MJX"] = mjx_robots
    contenders = {label: functools.partial(make, name) for label, make in contenders.items()}
    published = published if models.is_at_hand(name) else None  # a stand-in must not be held against it
    return Workload(contenders, 8192, 8, 50, "env-steps", "jax", ("rigid.step=cooperative",), published)


def flow(count):
    """A bed of rough spheres, about 20 deep and periodic along the floor, that starts down a slope of 26°.

    The box is far taller than the bed, as a hopper's is, so that the search folds its cells.
    """
    rng, across = np.random.default_rng(0), max(4, round((count / 20) ** 0.5))
    sites = np.stack(
        np.unravel_index(np.arange(count), (-(-count // across**2), across, across))[::-1], axis=1
    )
    law = particles.Hooke(kn=2e5, kt=5.7e4, gamma_n=50.0, friction=0.5)
    floor, slope = particles.Plane([0, 0, 0], [0, 0, 1]), np.radians(26)
    box, gravity = [across, across, 100 * (sites[-1, 2] + 2)], [np.sin(slope), 0, -np.cos(slope)]
    system = particles.make_system(1e-4, [0, 0, 0], box, law, (True, True, False), gravity, [floor])
    rad, v = rng.uniform(0.495, 0.502, count), rng.normal(size=(count, 3))
    state = particles.make_state(system, sites + 0.5, rad, 1.0, v)
    run = jax.jit(lambda state: particles.step(state, system, 10 * STRETCH))
    return state, lambda state, _: functools.partial(run, state), lambda state: state.v[:16]


def casadi_example(name, count):
    from pallas_sim.casadi import examples

    rng = np.random.default_rng(0)
    if name == "arm":
        f, args = ps.from_casadi(examples.arm(), ["q"]), (rng.uniform(-3, 3, (count, 4)), examples.ARM_LINKS)
    else:
        f = ps.from_casadi(examples.vehicle(), ["x", "p"])
        args = (
            rng.uniform(-0.3, 0.3, (count, 12)),
            np.ones(6),
            examples.vehicle_samples(count),
            np.array([0.02]),
        )
    args, call = list(map(jnp.float32, args)), jax.jit(f)

    def run():
        for _ in range(STRETCH):
            results = call(*args)
        return results

    return None, lambda *_: run, lambda results: jax.tree.leaves(results)[0][:16]


def example(name, count, published=None):
    contenders = {"": functools.partial(casadi_example, name)}
    return Workload(contenders, count, 256, 50, "evaluations", "casadi", (), published)


def smallest(count):
    run = jax.jit(lambda x: jax.lax.fori_loop(0, STRETCH, lambda _, x: ps.kernel(lambda x: x + 1)(x), x))
    return jnp.zeros(count), lambda x, _: functools.partial(run, x), lambda x: x[:16]


WORKLOADS = {
    "launch": Workload({"": smallest}, 32, 32, 50, "items"),
    "G1": robots("G1", (2e6, "the target for an H100")),
    "flow": Workload({"": flow}, 1_000_000, 320, 5, "grain-steps", published=(1e9, "the target for an H100")),
    "arm": example("arm", 80_000),
    "arm, 4 million": example("arm", 4_000_000, (9.8e9, "casadi-on-gpu on an RTX 5090 Laptop")),
    "vehicle": example("vehicle", 80_000),
    "humanoid": robots("humanoid", (3.0e6, "MJX on an H200, in float64")),
}
STEPS = {"flow": 10 * STRETCH}  # in a stretch, where that is not STRETCH
