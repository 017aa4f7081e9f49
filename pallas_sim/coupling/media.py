"""Which module serves which medium, and how a function of one environment runs over a batch."""

import importlib
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from pallas_sim import kernels, rigid
from pallas_sim.checks import kind_of
from pallas_sim.coupling.types import Medium, System
from pallas_sim.rigid.api.arguments import checked
from pallas_sim.rigid.api.launch import batch_shapes

# Each of these modules has a MEDIUM, and loads at its first use.
_MODULES = {
    "coupling.RFT": "pallas_sim.coupling.ground.medium",
    "particles.System": "pallas_sim.coupling.grains.medium",
    "mpm.System": "pallas_sim.coupling.continua.medium",
}


def checked_system(system: System, robot: rigid.State) -> tuple[rigid.State, System]:
    """With the robot's state in full shape, and arrays for all numbers."""
    robot, robot_system = checked(robot, system.robot)
    medium = medium_of(system.medium).checked(system.medium, robot.qpos.dtype)
    return robot, system.replace(robot=robot_system, medium=medium)


def medium_of(medium: Any) -> Medium:
    if kind_of(medium) not in _MODULES:
        raise TypeError(
            "the medium must be a coupling.RFT, a particles.System or an mpm.System, but is a "
            f"{kind_of(medium)}"
        )
    return importlib.import_module(_MODULES[kind_of(medium)]).MEDIUM


def system_axes(system: System, batch: tuple[int, ...]) -> System:
    """0 for each leaf that has a value for each environment, and None for the others."""
    robot = kernels.flatten(system.robot)[1].unflatten([0 if x else None for x in batch_shapes(system.robot)])
    return System(robot=robot, medium=medium_of(system.medium).axes(system.medium, batch))


def mapped(function: Callable[[Any, System], Any], system: System, batch: tuple[int, ...]) -> Any:
    """`function(state, system)` of one environment, for states whose arrays all lead with `batch`."""
    axes = system_axes(system, batch)
    for _ in batch:
        function = jax.vmap(function, (0, axes))
    return function


def first_of(tree: Any, batch: tuple[int, ...]) -> Any:
    """The first environment of arrays that all lead with `batch`."""

    def first(x: Array) -> Array:
        sharding = jax.typeof(x).sharding
        if any(sharding.spec):  # JAX refuses to index an axis that an explicit mesh divides
            mesh = sharding.mesh if isinstance(x, jax.core.Tracer) else x.sharding.mesh  # type: ignore[attr-defined]
            x = jax.reshard(x, jax.NamedSharding(mesh, jax.P()))
        return x[(0,) * len(batch)]

    return jax.tree.map(first, tree) if batch else tree


def first_system(system: System, batch: tuple[int, ...]) -> System:
    """That of the first environment."""

    def first(axis: int | None, part: Any) -> Any:
        return part if axis is None else first_of(part, batch)

    return jax.tree.map(first, system_axes(system, batch), system, is_leaf=lambda x: x is None)
