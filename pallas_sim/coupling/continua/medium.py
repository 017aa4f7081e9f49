"""A continuum as a medium: checks of the system and of the state."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim import checks, mpm, rigid
from pallas_sim.coupling import geoms
from pallas_sim.coupling.continua import contact
from pallas_sim.coupling.continua.records import ContinuumContacts, ContinuumOptions
from pallas_sim.coupling.continua.stepping import advance, obstacles_at
from pallas_sim.coupling.substeps import Placed, count, first_grip
from pallas_sim.coupling.types import Medium, State, System
from pallas_sim.geometry.twofold import exactly
from pallas_sim.mpm.stepping import surroundings
from pallas_sim.mpm.types import check_fit
from pallas_sim.rigid.model.tables import HFIELD, PLANE, geoms_of


def prepare(robot: rigid.System, continuum: mpm.System, *, substeps: int | None = None) -> System:
    if len(continuum.periodic) != 3:
        raise ValueError("a robot moves in three dimensions, but this continuum is in two; make it in 3D")
    if not len(geoms.geom_ids(robot)):
        raise ValueError(
            "the model has no geom that could meet a continuum: a sphere, capsule, ellipsoid, cylinder, box "
            "or mesh whose contype or conaffinity is not 0"
        )
    fixed = substeps
    if substeps is not None:
        checks.require_count("substeps", substeps)
    elif not checks.is_traced((robot.opt.timestep, continuum.dt)):
        fixed = int(np.max(count(robot.opt.timestep, continuum.dt)))
    options = ContinuumOptions(substeps=substeps, gradient_substeps=fixed, geoms=geoms.digest(robot))
    return System(robot=robot, medium=continuum, _interface=options)


@jax.jit
def _placed(system: System, robot: rigid.State, continuum: mpm.State) -> tuple[Array, Array, Array]:
    """The centres and axes of all the model's geoms, and which particles are buried in one."""
    data, ids = rigid.forward(robot, system.robot), geoms.geom_ids(system.robot)
    still = jnp.zeros((len(ids), 6), robot.qpos.dtype)
    placed = Placed(center=exactly(data.geom_xpos[ids]), axes=data.geom_xmat[ids], velocity=still)
    obstacles = obstacles_at(placed, system.robot, surroundings(system.medium, continuum.origin).setting)
    are_buried = contact.are_buried(continuum._as_given("r"), continuum.rad, obstacles)
    return data.geom_xpos, data.geom_xmat, are_buried


def _warn_of_gravity(system: System) -> None:
    medium = system.medium
    if np.any(medium.gravity) and not medium.walls:
        if np.isin(system.robot.topology.geom_type, (PLANE, HFIELD)).any():
            warnings.warn(
                "the model's planes and height fields hold only the robot, and the continuum has no walls, "
                "so it will fall through; give mpm.make_system a floor, as in walls=[mpm.Plane(...)]",
                stacklevel=4,
            )
    elif np.any(system.robot.opt.gravity) and not np.any(medium.gravity):
        warnings.warn(
            "the robot has gravity but the continuum has none, and so a sand has no strength; give "
            "mpm.make_system gravity=[0, 0, -9.81]",
            stacklevel=4,
        )


def _floors(robot: rigid.System) -> list[int]:
    """The planes that stop every moving geom. One that lets a tool through may well cover a bed."""
    tree, ids = robot.topology, geoms.geom_ids(robot)
    pairs, moving = np.asarray(geoms_of(tree.all_pairs)), ids[np.asarray(tree.geom_lastdof)[ids] >= 0]
    planes = np.flatnonzero(np.asarray(tree.geom_type) == PLANE)
    return [k for k in planes if len(moving) and np.isin(moving, pairs[(pairs == k).any(axis=1)]).all()]


def _warn_of_places(system: System, robot: rigid.State, continuum: mpm.State) -> None:
    centers, axes, buried = jax.device_get(_placed(system, robot, continuum))
    if buried.any():
        warnings.warn(
            f"{buried.sum()} particles are inside the robot's geoms, the first being r[{buried.argmax()}], "
            "and will be carried along as if they were part of it; leave them out, or start the robot higher",
            stacklevel=4,
        )
    for k in _floors(system.robot):
        if ((np.asarray(continuum.r) - centers[k]) @ axes[k, :, 2] < 0).all():
            warnings.warn(
                f"the whole continuum lies beneath the rigid floor (geom {k}), so the robot will stand on "
                "that and never touch it. Raise the bed, or lower the floor, with robot = "
                f"robot.replace(geom_pos=robot.geom_pos.at[..., {k}, 2].add(-1))",
                stacklevel=4,
            )


def start(system: System, robot: rigid.State, continuum: Any) -> State:
    if not isinstance(continuum, mpm.State):
        raise TypeError(
            "a robot in a continuum needs its state too, from mpm.make_state: "
            f"coupling.make_state(system, robot_state, mpm_state), but found {type(continuum).__name__}"
        )
    check_fit(continuum, system.medium)
    if continuum.r.dtype != robot.qpos.dtype:
        raise ValueError(
            f"the robot is in {robot.qpos.dtype} but the continuum is in {continuum.r.dtype}; make both alike"
        )
    grip = first_grip(robot, system.robot)
    if not checks.is_traced(system, robot, continuum):
        _warn_of_gravity(system)
        _warn_of_places(system, robot, continuum)
    touch = contact.Touch(
        stretch=jnp.zeros_like(continuum.r), sunk=jnp.full_like(continuum.mass, contact.UNSEEN)
    )
    memory = ContinuumContacts(grip=grip, touch=touch, was_too_long=jnp.zeros((), bool))
    return State(robot=robot, medium=continuum, load=grip.load, _contact=memory)


MEDIUM = Medium(prepare=prepare, start=start, advance=advance)
