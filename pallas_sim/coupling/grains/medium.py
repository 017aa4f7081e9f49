"""Grains as a medium: checks of the system and of the state."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_sim import checks, kernels, particles, rigid
from pallas_sim.coupling import beds, geoms
from pallas_sim.coupling.grains.nearby import no_geoms
from pallas_sim.coupling.grains.records import GrainContacts, GrainOptions
from pallas_sim.coupling.grains.stepping import advance
from pallas_sim.coupling.substeps import first_grip
from pallas_sim.coupling.types import Medium, State, System
from pallas_sim.particles.forces.contacts import history_length
from pallas_sim.particles.integrate.consistency import check_fit, material_count


def prepare(
    robot: rigid.System,
    grains: particles.System,
    *,
    material: int | Mapping[str, int] = 0,
    geoms_per_grain: int = 4,
    substeps: int | None = None,
) -> System:
    beds.check_pair(robot, grains)
    checks.require_count("geoms_per_grain", geoms_per_grain)
    options = GrainOptions(
        material=_materials(robot, grains, material),
        geoms_per_grain=int(geoms_per_grain),
        substeps=substeps,
        gradient_substeps=beds.gradient_substeps(robot, grains, substeps),
        geoms=geoms.digest(robot),
    )
    return System(robot=robot, medium=grains, _interface=options)


def _materials(robot: rigid.System, grains: particles.System, given: Any) -> tuple[int, ...]:
    """One for each geom that meets the grains."""
    named = (
        {robot.index("geom", name): x for name, x in given.items()} if isinstance(given, Mapping) else None
    )
    each = [given if named is None else named.get(geom, 0) for geom in geoms.geom_ids(robot)]
    known = material_count(grains)
    for material in each:
        checks.require_count("material", material, 0)
        if known and material >= known:
            raise ValueError(f"material is {material}, but the grains' law has materials 0 to {known - 1}")
    return tuple(map(int, each))


def _warn_of_images(system: System, centers: np.ndarray) -> None:
    """A box is periodic unless it is told otherwise, which grains within walls never notice."""
    medium, ids = system.medium, geoms.geom_ids(system.robot)
    within = (centers[ids] - np.asarray(medium.box_anchor)[None]) / np.asarray(medium.box_length)[None]
    if len(outside := np.argwhere((np.abs(within - 0.5) > 0.5) & np.array([medium.periodic]))):
        geom, axis = ids[outside[0, 0]], "xyz"[outside[0, 1]]
        warnings.warn(
            f"geom {geom} lies outside the grains' box, which is periodic along {axis}, so they will meet "
            "its image inside. Unless the bed is meant to repeat, give particles.make_system periodic=False, "
            "or a flag for each axis, or a box that holds the robot",
            stacklevel=4,
        )


def start(system: System, robot: rigid.State, grains: Any) -> State:
    if not isinstance(grains, particles.State):
        raise TypeError(
            "a robot in grains needs their state too, from particles.make_state: "
            f"coupling.make_state(system, robot_state, grains_state), but found {type(grains).__name__}"
        )
    check_fit(grains, system.medium)
    dtype = robot.qpos.dtype
    if not len(grains.r):
        raise ValueError("the grains' state has no rows; to start without grains, give make_state spare=")
    if grains.time.dtype != dtype:
        raise ValueError(
            f"the robot is in {dtype} but the grains are in {grains.time.dtype}; make both alike"
        )
    if not (kernels.is_tracing() or checks.is_traced(system, robot, grains)):
        if not np.all(grains.frozen):
            is_held = bool(system.medium.walls or np.any(grains.frozen))
            beds.warn_of_gravity(system.robot, system.medium, "particles", is_held)
        frames = jax.device_get(rigid.forward_kinematics(robot, system.robot))
        present = slice(None) if grains.active is None else np.asarray(grains.active)
        beds.warn_if_covered(system.robot, frames.geom_xpos, frames.geom_xmat, np.asarray(grains.r)[present])
        _warn_of_images(system, frames.geom_xpos)
    count = len(geoms.geom_ids(system.robot))
    room = min(system._interface.geoms_per_grain, count)
    memory = GrainContacts(
        grip=first_grip(robot, system.robot),
        nearby=no_geoms(len(grains.r), room, history_length(system.medium), dtype),
        wrench=jnp.zeros((count, 6), dtype),
        crowd=jnp.ones(count, dtype),
        needed=jnp.int32(0),
        faults=jnp.int32(0),
    )
    return State(robot=robot, medium=grains, load=memory.grip.load, _contact=memory)


MEDIUM = Medium(prepare=prepare, start=start, advance=advance, checked=beds.checked)
