"""How loaded walls and a box under stress move in the next step, given the loads of this one.

A servo needs no tuning, because its gain follows from the contacts: their *impedance* is the change of load
that a unit of speed makes in one step, through their springs and their dashpots.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.twofold import exactly
from pallas_sim.geometry.vectors import dot, matvec, outer, ratio, root, unit_or
from pallas_sim.particles.model.control import Barostat, Control, Drives, Setting
from pallas_sim.particles.model.prescribed_motion import Instant

BOX_INTERVAL = 4  # steps between looks at the box's stress, each of which costs as much as a step's forces
# Shares of the speed that would cancel the error in one step. They are stable up to 2.7 times the impedance.
_PROPORTIONAL, _INTEGRAL = 0.3, 0.15
_LEAST_IMPEDANCE = 0.1  # of the load over the greatest speed, for when nothing touches
_WALL_PACE, _WALL_STRIDE = 0.1, 1e-3  # of sqrt(stress / density), and of a radius in each step
_BOX_PACE, _BOX_STRIDE = 0.02, 1e-4  # an inertial number, and a strain in each step


class Amount(NamedTuple):
    """Of the grains that can move."""

    count: Array  # type: ignore[assignment]  # hides tuple's method
    mass: Array
    volume: Array  # of their bounding cubes

    def diameter(self, dim: int) -> Array:
        return jnp.where(self.count > 0, ratio(self.volume, self.count), 1) ** (1 / dim)


class OnWalls(NamedTuple):
    force: Array  # (walls, d)
    impedance: Array  # (walls,)


class InBox(NamedTuple):
    """Along each axis. The first two are times the box's volume."""

    virial: Array  # with m v v
    impedance: Array
    momentum: Array


def _limited(rate: Array, most: Array) -> Array:
    speed = root(dot(rate, rate))
    return rate * jnp.where(speed > most, ratio(most, speed), 1)


def _regulated(start: Array, excess: Array, impedance: Array, load: Array, most: Array) -> Setting:
    """Proportional and integral control. A steady speed therefore needs no error to keep it up."""
    remedy = ratio(excess, jnp.maximum(impedance, _LEAST_IMPEDANCE * ratio(load, most)))
    integral = _limited(start + _INTEGRAL * remedy, most)
    rate = _limited(integral + _PROPORTIONAL * remedy, most)
    return Setting(rate=rate, memory=integral - rate, begun=jnp.ones_like(rate))


def _accelerated(last: Setting, acceleration: Array, dt: Array) -> Setting:
    """Leapfrog, which begins with half a kick. Its memory is the velocity's low part."""
    velocity = exactly(last.rate) + (last.memory + acceleration * dt * (1 + last.begun) / 2)
    low = jnp.zeros_like(last.rate) if velocity.low is None else velocity.low
    return Setting(rate=velocity.high, memory=low, begun=jnp.ones_like(low))


def _projectors(drives: Drives, applied: Array, normals: Array) -> Array:
    """(walls, d, d) onto the directions in which each wall is free."""
    ways = jax.vmap(unit_or)(applied, normals)[0]
    chosen = drives.free_axes[:, None] * np.eye(applied.shape[1], dtype=applied.dtype)
    is_piston = np.array([free is None and loaded for free, loaded in zip(drives.free, drives.is_loaded)])
    return jnp.where(is_piston[:, None, None], jax.vmap(outer)(ways, ways), chosen)


def _greatest_speeds(loads: Array, amount: Amount, now: Instant) -> Array:
    """A wall then meets the grains gently, and can still keep up with one that is driven."""
    assert now.walls is not None and now.walls.velocity is not None and now.drives is not None
    dim = len(now.gravity)
    diameter = amount.diameter(dim)
    size = diameter * jnp.maximum(amount.count, 1) ** (1 / dim)
    gentle = _WALL_PACE * root(ratio(loads * size, amount.mass))
    gentle = jnp.minimum(gentle, _WALL_STRIDE * diameter / 2 / now.time_step)
    driven = jnp.where(np.array(now.drives.is_loaded), 0, root((now.walls.velocity.high**2).sum(1))).max()
    return jnp.where(now.drives.max_speed > 0, now.drives.max_speed, jnp.maximum(gentle, 2 * driven))


def planned_for_walls(
    control: Control, found: OnWalls, amount: Amount, normals: Array, areas: Array, now: Instant
) -> Control:
    drives, dt = now.drives, now.time_step
    assert drives is not None and now.walls is not None
    applied = drives.force + (drives.push + drives.stress * areas)[:, None] * normals
    projector = _projectors(drives, applied, normals)
    borne = matvec(projector, found.force)
    excess = borne + matvec(projector, applied + outer(drives.mass, now.gravity))
    rate, memory, begun = control.last
    last = Setting(rate=matvec(projector, rate), memory=matvec(projector, memory), begun=begun)

    loads = root(jnp.maximum((applied**2).sum(1), (borne**2).sum(1)))
    most = _greatest_speeds(loads, amount, now)
    held = jax.vmap(_regulated)(last.rate + last.memory, excess, found.impedance, loads, most)
    falling = _accelerated(last, ratio(excess, drives.mass[:, None]), dt)

    moves = np.array(drives.is_loaded) & (True if now.walls.active is None else now.walls.active)
    chosen = jax.tree.map(lambda x, y: jnp.where(drives.mass[:, None] > 0, x, y), falling, held)
    return control._replace(planned=jax.tree.map(lambda x: jnp.where(moves[:, None], x, 0), chosen))


def _greatest_rate(barostat: Barostat, stress: Array, amount: Amount, now: Instant) -> Array:
    if barostat.max_rate is not None:
        return barostat.max_rate
    assert now.box.strain_rate is not None
    gentle = _BOX_PACE * root(ratio(stress * amount.volume, amount.mass)) / amount.diameter(len(now.gravity))
    driven = jnp.abs(jnp.where(np.array(barostat.holds), 0, now.box.strain_rate)).sum()
    if now.box.shear_rate is not None:
        driven += jnp.abs(now.box.shear_rate)
    return jnp.maximum(jnp.minimum(gentle, _BOX_STRIDE / now.time_step), 2 * driven)


def planned_for_box(control: Control, found: InBox, amount: Amount, now: Instant) -> Control:
    barostat, volume = now.barostat, jnp.prod(now.box.length.high)
    assert barostat is not None
    holds = np.array(barostat.holds)
    stress = (found.virial - ratio(found.momentum**2, amount.mass)) / volume
    load = jnp.where(holds, jnp.maximum(jnp.abs(barostat.stress), jnp.abs(stress)), 0).max()
    most = _greatest_rate(barostat, load, amount, now)
    start = control.last.rate + control.last.memory
    each = jax.vmap(_regulated, (0, 0, 0, None, None))
    planned = each(start, stress - barostat.stress, found.impedance / volume, load, most)
    return control._replace(planned=jax.tree.map(lambda x: jnp.where(holds, x, 0), planned))
