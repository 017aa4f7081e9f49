"""The robot's step on resistive ground, as one kernel, and its set-up."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import checks, rigid
from pallas_sim.coupling.ground.depths import Terrain, highest
from pallas_sim.coupling.ground.soil import RFT, soil_axes
from pallas_sim.coupling.ground.surfaces import Surfaces, surfaces_of
from pallas_sim.coupling.ground.yielding import Memory, Scene, ground_load
from pallas_sim.coupling.types import Medium, State, System, loaded
from pallas_sim.kernels import choose, indexed
from pallas_sim.loops import iterate
from pallas_sim.rigid.api.launch import run_with_twin
from pallas_sim.rigid.model.state import Stepped
from pallas_sim.rigid.model.tables import PLANE, geoms_of
from pallas_sim.rigid.pipeline import derivatives
from pallas_sim.rigid.pipeline.step import step as rigid_step
from pallas_sim.rigid.smooth.dynamics import smooth_dynamics
from pallas_sim.rigid.smooth.forces import body_forces, mass_times

_MOST_DRIFT = 1e-3  # m


class Walker(NamedTuple):
    """One environment."""

    robot: Any  # a rigid.State, or its Stepped
    load: Array
    memory: Memory


class Ground(NamedTuple):
    soil: RFT
    top: Array  # () the soil's greatest height
    surfaces: Surfaces


def _step(rest_of_step: Callable[..., Stepped], now: Walker, system: rigid.System, ground: Ground) -> Walker:
    """The ground's load joins the applied forces, before the contacts and the constraints are solved."""
    robot = now.robot
    smooth = smooth_dynamics(robot, system)
    poses = smooth.poses
    terrain = Terrain(
        soil=ground.soil, top=ground.top, anchor=-poses.xpos[0], shift=jnp.zeros(3, robot.qpos.dtype)
    )
    scene = Scene(system=system, smooth=smooth, surfaces=ground.surfaces, terrain=terrain)
    load, memory = ground_load(robot, scene, now.load, now.memory)
    smooth = smooth._replace(qfrc=indexed(smooth.qfrc + body_forces(system, poses, lambda body: load[body])))
    after = rest_of_step(indexed(loaded(robot, load)), system, smooth)

    is_mean = system.opt.integrator == "rk4"
    qacc = (after.qvel - robot.qvel) / system.opt.timestep if is_mean else after.qacc_warmstart
    reaction = mass_times(system, poses, smooth.links, indexed(qacc)) - smooth.qfrc
    load, memory = _forgotten_if(after.diverged, (load, memory.replace(reaction=reaction)))
    return Walker(robot=after, load=load, memory=memory)


def _forgotten_if(diverged: Array, kept: Any) -> Any:
    """Or the NaN of a blow-up would outlast a reset of the robot."""
    return choose(diverged, jax.tree.map(jnp.zeros_like, kept), kept)


def step_on_ground(now: Walker, system: rigid.System, ground: Ground) -> Walker:
    return _step(rigid_step, now, system, ground)


def twin_on_ground(now: Walker, system: rigid.System, ground: Ground) -> Walker:
    """The ground has no solver of unknown length, so reverse mode follows it as it is."""
    load, memory = _forgotten_if(now.robot.diverged, now[1:])
    now = Walker(robot=derivatives.at_rest_if_diverged(now.robot, system), load=load, memory=memory)
    return _step(derivatives.step_from, now, system, ground)


def _with_solution(before: Walker, after: Walker) -> Walker:
    robot = before.robot.replace(qacc_warmstart=after.robot.qacc_warmstart, diverged=after.robot.diverged)
    return before._replace(robot=robot)


def _advance(state: State, system: System, n: int | Array) -> State:
    dtype, robot = state.robot.qpos.dtype, state.robot
    soil = system.medium
    surfaces = _fitting(system._interface, system.robot)
    surfaces = surfaces.replace(triangles=lax.stop_gradient(surfaces.triangles).astype(dtype))
    ground = Ground(soil=soil, top=highest(soil), surfaces=surfaces)

    def one_step(now: Walker) -> Walker:
        now = now._replace(robot=now.robot.into(robot))
        twin = {"twin": twin_on_ground, "twin_items": _with_solution}
        return run_with_twin(step_on_ground, now, system.robot, ground, **twin)  # type: ignore[arg-type]

    load, memory = jax.tree.map(lambda x: x.astype(dtype), (state.load, state._contact))
    start = Walker(robot=Stepped.of(robot), load=load, memory=memory)
    end = one_step(start) if isinstance(n, int) and n == 1 else iterate(one_step, start, n)
    return state.replace(robot=end.robot.into(robot), load=end.load, _contact=end.memory)


def _fitting(surfaces: Any, robot: rigid.System) -> Surfaces:
    kinds = robot.topology.source.shapes("geom_type")
    own = np.array(surfaces.shape_rows)[:, 0] if isinstance(surfaces, Surfaces) else np.zeros(0)
    if len(own) != len(kinds) or ((own != kinds) & (own >= 0)).any():
        raise ValueError("the system was made for another model or medium; call coupling.make_system again")
    return surfaces


def _prepare(robot: rigid.System, soil: RFT) -> System:
    soil = soil._checked(robot.qpos0.dtype)
    if not checks.is_traced(robot.geom_pos, robot.geom_quat, robot.body_pos, robot.body_quat, soil.height):
        _warn_if_covered(robot, soil)
    gravity = checks.known(robot.opt.gravity)
    if gravity is not None and ((gravity[..., 2] >= 0) & gravity.any(axis=-1)).any():
        raise ValueError(
            f"resistive ground has z upwards, but the model's gravity is {gravity.reshape(-1, 3)[0]}"
        )
    surfaces = surfaces_of(robot, is_uneven=soil.size is not None)
    if robot.opt.integrator == "rk4" and not checks.is_traced(robot.body_mass, robot.opt):
        _warn_if_feet_wander(robot, surfaces)
    return System(robot=robot, medium=soil, _interface=surfaces)


def _warn_if_feet_wander(robot: rigid.System, surfaces: Surfaces) -> None:
    """The load is held for a step, in which RK4 lets the other forces change.

    So a link of mass m that should stand still moves by dt^2 / (12 m) times the change in its force.
    """
    mass = np.reshape(robot.body_mass, (-1, robot.nbody))
    links = np.asarray(robot.topology.source.body_weldid)
    lightest = min(mass[:, links == links[body]].sum(1).min() for body in surfaces.bodies.columns.body)
    weight = mass[:, links > 0].sum(1).max() * np.abs(robot.opt.gravity).max()
    if (drift := weight * np.max(robot.opt.timestep) ** 2 / (12 * lightest)) > _MOST_DRIFT:
        warnings.warn(
            f"with RK4, a link of {lightest:.3g} kg can wander by up to {drift:.2g} m in ground that should "
            'hold it; give the model <option integrator="implicitfast"/>, or a shorter time step',
            UserWarning,
            stacklevel=4,
        )


def _warn_if_covered(robot: rigid.System, soil: RFT) -> None:
    """Most models have a floor at z = 0, which is where the soil begins by default."""
    tree = robot.topology
    paired = np.unique(geoms_of(tree.all_pairs))
    top = np.max(soil.height)
    for geom in paired[np.asarray(tree.geom_type)[paired] == PLANE]:
        level, is_upright = _plane_level(robot, int(geom))
        if is_upright and level >= top - 1e-6:
            warnings.warn(
                f"the rigid floor (geom {geom}) is at z = {level:g} and the soil's top at z = {top:g}, "
                "so the robot will stand on that and never touch the soil. Lower the floor, with robot = "
                f"robot.replace(geom_pos=robot.geom_pos.at[..., {geom}, 2].add(-1)), or raise RFT's height",
                UserWarning,
                stacklevel=4,
            )


def _plane_level(robot: rigid.System, geom: int) -> tuple[float, bool]:
    """A plane's least height in any environment, and whether it and the bodies that hold it are level."""
    source = robot.topology.source
    frames = [(np.asarray(robot.geom_pos)[..., geom, :], np.asarray(robot.geom_quat)[..., geom, :])]
    body = source.geom_bodyid[geom]
    while body:
        frames.append((np.asarray(robot.body_pos)[..., body, :], np.asarray(robot.body_quat)[..., body, :]))
        body = source.body_parentid[body]
    is_upright = all(np.abs(quat[..., 1:3]).max() < 1e-6 for _, quat in frames)
    return float(np.min(sum(pos[..., 2] for pos, _ in frames))), is_upright


def _start(system: System, robot: rigid.State, medium_state: Any) -> State:
    if medium_state is not None:
        raise TypeError("resistive ground has no state of its own; call make_state(system, robot_state)")
    zeros = functools.partial(jnp.zeros, dtype=robot.qpos.dtype)
    bodies = len(_fitting(system._interface, system.robot).bodies)
    memory = Memory(share=zeros(bodies), slip=zeros((bodies, 6)), reaction=zeros(system.robot.nv))
    return State(robot=robot, medium=None, load=jnp.zeros_like(robot.xfrc_applied), _contact=memory)


MEDIUM = Medium(prepare=_prepare, start=_start, advance=_advance, axes=soil_axes, checked=RFT._checked)
