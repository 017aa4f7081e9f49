"""Walls that their loads move, and a box that holds a stress: what is asked of them, and what they remember.

`forces/servo.py` plans each step's rates from the loads of the step before.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.walls.shapes import Plane, Wall
from pallas_sim.geometry.walls.tables import column
from pallas_sim.pytree import Struct, static

# Bits of a clock's `wall_flags`. The faults stay set.
IS_OFF, CUT_GRAINS, HAS_NO_AREA = 1, 2, 4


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
    )


class Barostat(Struct):
    """The stress that a periodic box holds."""

    stress: Array  # (d,)
    max_rate: Array | None
    holds: tuple[bool, ...] = static()


def barostat_of(
    stress: Sequence[Array | None] | None, max_rate: Array | None, like: Array
) -> Barostat | None:
    if stress is None:
        return None
    targets = jnp.stack([jnp.zeros_like(like[0]) if x is None else x for x in stress])
    return Barostat(stress=targets, max_rate=max_rate, holds=tuple(x is not None for x in stress))


class Wear(Struct):
    """What has added up on the faces of all meshes, in their order."""

    total: Array  # (faces, d + 2) the impulse, and the volumes that sliding and impacts have worn away
    lost: Array  # its low part
