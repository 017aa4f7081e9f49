"""A continuum as a medium: checks of the system and of the state."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim import checks, kernels, mpm, rigid
from pallas_sim.coupling import beds, geoms
from pallas_sim.coupling.continua import contact
from pallas_sim.coupling.continua.records import ContinuumContacts, ContinuumOptions
from pallas_sim.coupling.continua.stepping import advance, obstacles_at
from pallas_sim.coupling.substeps import Placed, first_grip
from pallas_sim.coupling.types import Medium, State, System
from pallas_sim.geometry.twofold import exactly
from pallas_sim.mpm.stepping import surroundings
from pallas_sim.mpm.types import check_fit


def prepare(robot: rigid.System, continuum: mpm.System, *, substeps: int | None = None) -> System:
    beds.check_pair(robot, continuum)
    fixed = beds.gradient_substeps(robot, continuum, substeps)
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


def _warn_if_buried(buried: np.ndarray) -> None:
    if buried.any():
        warnings.warn(
            f"{buried.sum()} particles are inside the robot's geoms, the first being r[{buried.argmax()}], "
            "and will be carried along as if they were part of it; leave them out, or start the robot higher",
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
    if not (kernels.is_tracing() or checks.is_traced(system, robot, continuum)):
        centers, axes, buried = jax.device_get(_placed(system, robot, continuum))
        beds.warn_of_gravity(system.robot, system.medium, "mpm", is_held=bool(system.medium.walls))
        beds.warn_if_covered(system.robot, centers, axes, np.asarray(continuum.r))
        _warn_if_buried(buried)
    touch = contact.Touch(
        stretch=jnp.zeros_like(continuum.r), sunk=jnp.full_like(continuum.mass, contact.UNSEEN)
    )
    memory = ContinuumContacts(grip=grip, touch=touch, was_too_long=jnp.zeros((), bool))
    return State(robot=robot, medium=continuum, load=grip.load, _contact=memory)


MEDIUM = Medium(prepare=prepare, start=start, advance=advance, checked=beds.checked)
