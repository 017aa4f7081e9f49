"""Grains as a medium: checks of the system and of the state."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_sim import checks, particles, rigid
from pallas_sim.coupling import geoms
from pallas_sim.coupling.grains.nearby import no_geoms
from pallas_sim.coupling.grains.records import GrainContacts, GrainOptions
from pallas_sim.coupling.grains.stepping import advance
from pallas_sim.coupling.substeps import count, first_grip
from pallas_sim.coupling.types import Medium, State, System
from pallas_sim.particles.forces.contacts import history_length
from pallas_sim.particles.integrate.consistency import check_fit, material_count
from pallas_sim.rigid.model.tables import HFIELD, PLANE


def prepare(
    robot: rigid.System,
    grains: particles.System,
    *,
    material: int | Mapping[str, int] = 0,
    geoms_per_grain: int = 4,
    substeps: int | None = None,
) -> System:
    if len(grains.periodic) != 3:
        raise ValueError("a robot moves in three dimensions, but these grains are in two; make them in 3D")
    if not len(geoms.geom_ids(robot)):
        raise ValueError(
            "the model has no geom that could meet grains: a sphere, capsule, ellipsoid, cylinder, box or "
            "mesh whose contype or conaffinity is not 0"
        )
    checks.require_count("geoms_per_grain", geoms_per_grain)
    fixed = substeps
    if substeps is not None:
        checks.require_count("substeps", substeps)
    elif not checks.is_traced((robot.opt.timestep, grains.dt)):
        fixed = int(np.max(count(robot.opt.timestep, grains.dt)))
    options = GrainOptions(
        material=_materials(robot, grains, material),
        geoms_per_grain=int(geoms_per_grain),
        substeps=substeps,
        gradient_substeps=fixed,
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


def _warn_without_floor(system: System, grains: particles.State) -> None:
    medium = system.medium
    if medium.walls or checks.is_traced((medium.gravity, grains.frozen)):
        return
    has_plane = np.isin(system.robot.topology.geom_type, (PLANE, HFIELD)).any()
    falls = (np.asarray(medium.gravity) != 0) & ~np.array(medium.periodic)
    if has_plane and falls.any() and not np.any(grains.frozen):
        warnings.warn(
            "the model's planes and height fields hold only the robot, and the grains have no walls, so they "
            "will fall through; give particles.make_system a floor, as in walls=[particles.Plane(...)]",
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
    _warn_without_floor(system, grains)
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
    # Its accelerations lack the geoms' forces, or hold those of another robot.
    grains = grains.replace(stale=jnp.ones_like(grains.stale))
    return State(robot=robot, medium=grains, load=memory.grip.load, _contact=memory)


MEDIUM = Medium(prepare=prepare, start=start, advance=advance)
