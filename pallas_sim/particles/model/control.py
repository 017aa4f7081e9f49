"""Walls that their loads move, and a box that holds a stress: what is asked of them, and what they remember.

`forces/servo.py` plans each step's rates from the loads of the step before.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.twofold import exactly
from pallas_sim.geometry.walls.shapes import Mesh, Plane, Wall
from pallas_sim.geometry.walls.tables import column
from pallas_sim.pytree import Struct, static

# Bits of a clock's `wall_flags`. The faults stay set.
IS_OFF, CUT_GRAINS, HAS_NO_AREA, IS_TOO_LIGHT = 1, 2, 4, 8


class Setting(NamedTuple):
    """For one step. Each field is (walls, d) for the walls, or (d,) for the box."""

    rate: Array  # a velocity or a strain rate, which adds to the prescribed one
    memory: Array  # what the next rate starts from, less this one
    begun: Array  # 1 once a load has gone into it


class Control(NamedTuple):
    """A clock keeps it in one array, because each array of a state adds to the cost of every call."""

    last: Setting
    planned: Setting

    @classmethod
    def of(cls, table: Array) -> "Control":
        return cls(*(Setting(*rows) for rows in table))

    @property
    def table(self) -> Array:
        return jnp.stack([jnp.stack(setting) for setting in self])

    @property
    def rate_between(self) -> Array:
        """At the instant between the two steps."""
        return self.last.begun * (self.last.rate + self.planned.rate) / 2


TABLE_SHAPE = len(Control._fields), len(Setting._fields)


def carried_out(table: Array, dt: Array) -> Array:
    """The table of a `Control`, once a step of `dt` has followed its plan."""
    return jnp.where(dt > 0, Control.of(table)._replace(last=Control.of(table).planned).table, table)


class Drives(Struct):
    """What moves the walls, with a row for each. The numbers are zero where they are not given."""

    mass: Array
    force: Array  # (walls, d)
    push: Array  # along a plane's normal
    stress: Array
    area: Array
    max_speed: Array
    is_loaded: tuple[bool, ...] = static()
    free: tuple[tuple[bool, ...] | None, ...] = static()  # None for a wall that goes the way it is pushed
    encloses: tuple[bool, ...] = static()  # whether it has a stress whose area must be worked out
    has_mesh: bool = static()  # among the loaded walls

    @property
    def free_axes(self) -> np.ndarray:
        return np.array([free or (False,) * self.force.shape[1] for free in self.free], bool)

    @property
    def mobility(self) -> Array:
        """(walls, d) one over the mass, along the free axes."""
        has_mass = self.mass > 0
        return jnp.where(
            self.free_axes & has_mass[:, None], 1 / jnp.where(has_mass, self.mass, 1)[:, None], 0
        )


def needs_area(wall: Wall) -> bool:
    return isinstance(wall, Plane) and wall.stress is not None and wall.area is None


def drives_of(walls: Sequence[Wall], like: Array) -> Drives | None:
    """`like` is any vector."""
    if not any(wall._is_loaded for wall in walls):
        return None
    still, everywhere = jnp.zeros_like(like), (True,) * len(like)
    forces = [still[0] if wall.force is None else wall.force for wall in walls]
    return Drives(
        **{name: column(walls, name, still[0]).high for name in ("mass", "stress", "area", "max_speed")},
        force=jnp.stack([force if force.ndim else still for force in forces]),
        push=jnp.stack([still[0] if force.ndim else force for force in forces]),
        is_loaded=tuple(wall._is_loaded for wall in walls),
        free=tuple(wall.free or (None if wall.mass is None else everywhere) for wall in walls),
        encloses=tuple(map(needs_area, walls)),
        has_mesh=any(isinstance(wall, Mesh) and wall._is_loaded for wall in walls),
    )


Stress: TypeAlias = Array | tuple[Array | None, ...]  # for all periodic axes, or for each axis


class Barostat(Struct):
    """The stress that a periodic box holds."""

    stress: Array  # (d,)
    max_rate: Array | None
    holds: tuple[bool, ...] = static()


def barostat_of(stress: Stress | None, max_rate: Array | None, periodic: tuple[bool, ...]) -> Barostat | None:
    if stress is None:
        return None
    each = stress if isinstance(stress, tuple) else [stress if wraps else None for wraps in periodic]
    targets = jnp.asarray([0 if x is None else x for x in each])
    return Barostat(stress=targets, max_rate=max_rate, holds=tuple(x is not None for x in each))


class Wear(Struct):
    """What has added up on the faces of all meshes, in their order."""

    total: Array  # (faces, d + 2) the impulse, and the volumes that sliding and impacts have worn away
    lost: Array | None  # its low part


def wear_coefficients(walls: Sequence[Wall]) -> Array | None:
    """What turns the loads on each face into the columns of `Wear`."""
    meshes = [wall for wall in walls if isinstance(wall, Mesh)]
    if not any(mesh._wears for mesh in meshes):
        return None

    def of(mesh: Mesh) -> Array:
        dim, given = mesh.vertices.shape[1], [0 if x is None else x for x in (mesh.archard, mesh.finnie)]
        return jnp.tile(jnp.asarray([[1] * dim + given], mesh.vertices.dtype), (len(mesh.faces), 1))

    return jnp.concatenate([of(mesh) for mesh in meshes])


def unworn(walls: Sequence[Wall]) -> Wear | None:
    if (coefficients := wear_coefficients(walls)) is None:
        return None
    none = exactly(jnp.zeros_like(coefficients))
    return Wear(total=none.high, lost=none.low)


def faults(flags: np.ndarray) -> list[str]:
    """From the `wall_flags` of one world or more."""
    problems = {
        CUT_GRAINS: "was switched on in the midst of grains, which it shot away; switch it on where there "
        "are none, or slide it in with a `motion`",
        HAS_NO_AREA: "has a stress, but the other walls and the periodic box do not enclose a part of it; "
        "give its `area`",
        IS_TOO_LIGHT: "is too light for the time step to follow, given the contacts on it; give it more "
        "mass, or none if it is only to hold a force, or shorten dt",
    }
    return [
        f"walls[{k}] {problem}"
        for bit, problem in problems.items()
        for k in np.unique(np.nonzero(flags & bit)[-1])
    ]
