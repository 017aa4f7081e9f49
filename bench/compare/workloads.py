"""The workloads of an A/B comparison, written against the public API so that any revision can run them.

Each imports the library itself: the command reads this table too, and must not load either side's copy.
"""

import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Skipped(Exception):
    """The workload needs a file or a package that is not here."""


class Job(NamedTuple):
    run: Callable[[Any, Any], Any]  # of the state and the system; this is compiled and timed
    state: Any
    system: Any  # its values enter the fingerprint
    results: Callable[[Any], dict[str, np.ndarray]]  # from run's output: a row per item, or a count


def _require(module: str) -> None:
    try:
        __import__(module)
    except ModuleNotFoundError:
        raise Skipped(f"{module} is not installed; pip install {module}") from None


def robot(size: int, steps: int, model: str = "quadruped", solver: str | None = None) -> Job:
    _require("mujoco")
    import pallas_sim as ps
    from pallas_sim import rigid

    system = rigid.load(model)
    if solver:
        system = system.replace(opt=system.opt.replace(solver=solver))
    try:
        start = rigid.make_state(system, size, 0)
    except (ValueError, IndexError):  # the model has no keyframe
        start = rigid.make_state(system, size)
    low, high = np.asarray(system.actuator_ctrlrange).T
    ctrl = np.random.default_rng(0).uniform(low, high, (steps, *start.ctrl.shape))

    def run(inputs, system):
        return jax.lax.scan(lambda state, u: (rigid.step(state.replace(ctrl=u), system), None), *inputs)[0]

    def results(final):
        ps.check(final)
        return {"q": final.qpos - start.qpos, "v": final.qvel - start.qvel, "contacts": np.sum(final.ncon)}

    return Job(run, (start, jnp.asarray(ctrl)), system, results)


def count_contacts(r: np.ndarray, rad: np.ndarray, period: np.ndarray) -> int:
    """Overlapping pairs, found without the library's own search. `period` is 0 along open axes."""
    from scipy.spatial import KDTree

    box = np.where(period > 0, period, np.ptp(r, axis=0) + 4 * rad.max())
    r = (r - r.min(axis=0)) % box
    i, j = KDTree(r, boxsize=box).query_pairs(2 * rad.max(), output_type="ndarray").T
    gaps = np.linalg.norm(_nearest_image(r[i] - r[j], box), axis=1) - rad[i] - rad[j]
    return int(np.sum(gaps < 0))


def _nearest_image(offset: np.ndarray, period: np.ndarray) -> np.ndarray:
    return offset - period * np.round(offset / np.where(period > 0, period, 1))


def _grains(start: Any, system: Any, steps: int, period: np.ndarray) -> Job:
    import pallas_sim as ps
    from pallas_sim import particles

    def results(final):
        ps.check(final)
        r, rad = np.asarray(final.r, np.float64), np.asarray(final.rad, np.float64)
        # Changes, because the start would otherwise drown what a short run does.
        moved = _nearest_image(r - np.asarray(start.r), period)
        return {"q": moved, "v": final.v - start.v, "contacts": count_contacts(r, rad, period)}

    return Job(lambda state, system: particles.step(state, system, n=steps), start, system, results)


def gas(size: int, steps: int, **search: Any) -> Job:
    from bench.grains import scenes
    from pallas_sim import particles

    r, v, side = scenes.lattice_gas(size)
    box = np.full(3, side)
    system = particles.make_system(
        dt=scenes.DT, box_anchor=0 * box, box_length=box, law=scenes.LAWS["Hooke"], **search
    )
    return _grains(particles.make_state(system, r=r, v=v, rad=0.5, mass=1.0), system, steps, box)


def chute(size: int, steps: int, **search: Any) -> Job:
    """The lowest `size` grains of the chute flow."""
    from bench.grains import chute as scene
    from pallas_sim import particles

    if not scene.DATA.exists():
        raise Skipped(f"cannot find {scene.DATA}; copy bench/data.chute from LAMMPS's sources there")
    data = particles.read(scene.DATA)
    if size > len(data.r):
        raise ValueError(f"the chute has {len(data.r)} grains; give a --size up to that")
    slope, periodic = np.radians(scene.SLOPE), (True, True, False)
    system = particles.make_system(
        dt=scene.DT,
        box_anchor=data.box_anchor,
        box_length=data.box_length,
        periodic=periodic,
        gravity=(np.sin(slope), 0, -np.cos(slope)),
        law=particles.Hooke(kn=scene.KN, kt=2 / 7 * scene.KN, gamma_n=scene.GAMMA_N, friction=scene.FRICTION),
        **search,
    )
    kept = np.sort(np.argsort(data.r[:, 2], kind="stable")[:size])
    fields = {name: getattr(data, name)[kept] for name in ("r", "v", "omega", "rad", "mass")}
    start = particles.make_state(system, **fields, frozen=data.kind[kept] == scene.FLOOR)
    return _grains(start, system, steps, np.where(periodic, data.box_length, 0))


def drum(size: int, steps: int, folder: str) -> Job:
    """The cascading drum. The first side runs the lead-in and leaves it in `folder`, so both start alike."""
    from bench.grains import drum as scene

    path = pathlib.Path(folder, "flowing.npz")
    if not path.exists():
        np.savez(path, *scene.flowing())
    with np.load(path) as arrays:
        start, system = scene.make_drum(*arrays.values())
    if size != len(start.r):
        raise ValueError(f"the drum has {len(start.r)} grains; leave out --size")
    return _grains(start, system, steps, np.array([0, 0, scene.LENGTH]))


def casadi(size: int, steps: int) -> Job:
    """A rollout of the example vehicle, each sample with its own parameters."""
    _require("casadi")
    import pallas_sim as ps
    from pallas_sim.casadi import examples

    f = ps.from_casadi(examples.vehicle(), [0, 2])
    start = jnp.asarray(np.random.default_rng(0).uniform(-0.3, 0.3, (size, 12)))
    inputs = ([20.0, 5, -3, 0.1, 0.2, 0.5], examples.vehicle_samples(size), [0.02])

    def run(x, inputs):
        return jax.lax.fori_loop(0, steps, lambda _, x: f(x, *inputs), x)

    def results(final):
        change = np.asarray(final - start)
        return {"q": change[:, :6], "v": change[:, 6:]}

    return Job(run, start, tuple(map(jnp.asarray, inputs)), results)


class Workload(NamedTuple):
    make: Callable[..., Job]
    size: int  # environments, grains or samples
    steps: int
    tolerance: float  # of the differential check; contact magnifies round-off, and smooth dynamics do not
    settings: tuple[str, ...] = ()  # those of a variant that `make` takes


WORKLOADS = {
    "robot": Workload(robot, 256, 20, 1e-2, ("solver",)),
    "chute": Workload(chute, 32_000, 100, 1e-2, ("search", "skin")),
    "drum": Workload(drum, 9229, 200, 1e-2),
    "gas": Workload(gas, 4096, 100, 1e-2, ("search", "skin")),
    "casadi": Workload(casadi, 20_000, 10, 1e-4),
}
