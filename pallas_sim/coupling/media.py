"""Which module serves which medium, and how a function of one environment runs over a batch."""

import importlib
from collections.abc import Callable
from typing import Any

import jax

from pallas_sim import kernels
from pallas_sim.coupling.types import Medium, System
from pallas_sim.rigid.api.launch import batch_shapes

# By the medium's package and class. Each of these modules has a MEDIUM, and loads at its first use.
_MODULES = {
    ("coupling", "RFT"): "pallas_sim.coupling.ground.medium",
    ("particles", "System"): "pallas_sim.coupling.grains.medium",
    ("mpm", "System"): "pallas_sim.coupling.continua.medium",
}


def medium_of(medium: Any) -> Medium:
    kind = type(medium)
    package = f"{kind.__module__}.".split(".")[1]
    if (package, kind.__name__) not in _MODULES:
        raise TypeError(
            "the medium must be a coupling.RFT, a particles.System or an mpm.System, but is a "
            f"{kind.__module__}.{kind.__name__}"
        )
    return importlib.import_module(_MODULES[package, kind.__name__]).MEDIUM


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


def first_system(system: System, batch: tuple[int, ...]) -> System:
    """That of the first environment."""

    def first(axis: int | None, part: Any) -> Any:
        return part if axis is None else jax.tree.map(lambda x: x[(0,) * len(batch)], part)

    return jax.tree.map(first, system_axes(system, batch), system, is_leaf=lambda x: x is None)
