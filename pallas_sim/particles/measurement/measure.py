"""Positions, energies, stress, loads on walls and the packing fraction."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_sim import checks
from pallas_sim.geometry import twofold
from pallas_sim.geometry.vectors import ratio
from pallas_sim.geometry.walls.shapes import Plane
from pallas_sim.particles.forces import clumps
from pallas_sim.particles.integrate.consistency import check_fit, check_kinds, check_one_world
from pallas_sim.particles.laws.base import INERTIA
from pallas_sim.particles.measurement.contact_sums import Survey, survey
from pallas_sim.particles.model import plane_areas
from pallas_sim.particles.model.control import Control
from pallas_sim.particles.model.prescribed_motion import Instant
from pallas_sim.particles.model.types import State, System
from pallas_sim.pytree import Struct


class Energies(Struct):
    """The energies of a whole scene, each one number in J.

    Attributes:
        kinetic: of the grains' centres.
        rotational: of the grains about their centres.
        potential: stored in contacts, with their springs of friction, and in bonds.
        gravitational: zero at the origin.
    """

    kinetic: Array
    rotational: Array
    potential: Array
    gravitational: Array

    @property
    def total(self) -> Array:
        """The sum of the four."""
        return self.kinetic + self.rotational + self.potential + self.gravitational


class WallLoads(Struct):
    """What the grains do to each wall, and where it is.

    Attributes:
        force: (walls, dim) in N.
        torque: (walls, 3), or (walls,) in 2D: about the pivot, in N m.
        pivot: (walls, dim) where that now is, in m.
        orientation: (walls, 4) quaternions (w, x, y, z) of the rotation since the state was made.
        velocity: (walls, dim) of the pivot, in m/s.
        area: (walls,) of a `Plane`: as given, or else as the other walls enclose it, in m^2; a length in 2D.
            It is zero for other walls, and for a plane that is not enclosed.
        stress: (walls,) the force against a plane's normal, over that area, in Pa; zero without an area.
    """

    force: Array
    torque: Array
    pivot: Array
    orientation: Array
    velocity: Array | None = None
    area: Array | None = None
    stress: Array | None = None


def positions(state: State) -> np.ndarray:
    """The grains' centres with all the digits that the simulation keeps, of which `state.r` shows seven.

    It reads values on the host, so call it outside `jit`.

    Args:
        state: a state, a batch of them, or the frames of a rollout.

    Returns:
        A NumPy float64 array shaped as `state.r`, in m. `make_state` and `replace` take it without loss.
    """
    if not isinstance(state, State):
        raise TypeError(f"positions takes a State, not {checks.kind_of(state)}")
    checks.on_host("positions", state.r)
    return state._as_given("r").on_host()


def box(state: State, system: System) -> tuple[Array, Array]:
    """The box as `strain_rate` or `stress` has left it.

    Args:
        state: the grains, whose clock knows the strain so far.
        system: their `System`.

    Returns:
        Its lowest corner and its sides, each (dim,), in m.
    """
    check_kinds(state, system)
    growth = system.box_length * jnp.expm1(state.clock.moved.strain)
    return system.box_anchor - growth / 2, system.box_length + growth


def present_rows(state: State) -> Array:
    return jnp.ones_like(state.frozen) if state.active is None else state.active


def moving_mass(state: State) -> Array:
    return jnp.where(present_rows(state) & ~state.frozen, state.mass, 0)


def _volume(state: State, system: System, volume: ArrayLike | None) -> Array:
    if volume is None:
        return jnp.prod(box(state, system)[1])
    volume = checks.quantity("volume", volume)
    checks.require_shape("volume", volume, (), "it is one number")
    checks.require("volume", volume, *checks.POSITIVE)
    return volume.astype(state.r.dtype)


@jax.jit
def energies(state: State, system: System) -> Energies:
    """The energies of the whole scene.

    For a law of your own, the potential is the work of its normal force at rest.

    Args:
        state: the grains.
        system: their `System`.

    Returns:
        The four kinds of energy, and their `total`.
    """
    check_fit(state, system)
    mass, dim = moving_mass(state), state.r.shape[-1]
    spin2 = (state.omega.reshape(len(mass), -1) ** 2).sum(1)
    return Energies(
        kinetic=(mass * (state.v**2).sum(1)).sum() / 2,
        rotational=(INERTIA[dim] * mass * state.rad**2 * spin2).sum() / 2,
        potential=survey(state, system).sums().energy.sum(),
        gravitational=-(mass[:, None] * state.r * system.gravity[None]).sum(),
    )


@jax.jit
def wall_loads(state: State, system: System) -> WallLoads:
    """The force and torque that the grains put on each wall, and where each wall is.

    Args:
        state: the grains.
        system: their `System`.

    Returns:
        A row for each of `system.walls`, in their order.
    """
    found = survey(state, system)
    sums, walls = found.sums(), found.now.walls
    force, area = sums.wall_force.sum(0), _areas(system, found.now)
    return WallLoads(
        force=force,
        torque=sums.wall_torque.sum(0),
        pivot=walls.pivot.high if walls else state.clock.moved.shift,
        orientation=state.clock.moved.turn,
        velocity=_wall_velocities(found),
        area=area,
        stress=ratio(-(force * plane_areas.normals(walls)).sum(1), area) if walls else area,
    )


def _areas(system: System, now: Instant) -> Array:
    none = jnp.zeros(len(system.walls), now.dt.dtype)
    if now.walls is None:
        return none
    found = none if plane_areas.why_no_areas(system.walls) else plane_areas.areas(now.walls, now.box)
    areas = [
        found[k] if x.area is None else x.area for k, x in enumerate(system.walls) if isinstance(x, Plane)
    ]
    return none.at[np.flatnonzero([isinstance(x, Plane) for x in system.walls])].set(
        jnp.asarray(areas, none.dtype)
    )


def _wall_velocities(found: Survey) -> Array:
    clock, walls = found.work.clock, found.now.walls
    if walls is None or walls.velocity is None:
        return jnp.zeros_like(clock.moved.shift)
    control = Control.of(clock.wall_control)
    return walls.velocity.high + (control.rate_between - control.last.rate)


def solid_volume(rad: Array, dim: int) -> Array:
    return 4 / 3 * np.pi * rad**3 if dim == 3 else np.pi * rad**2


def packing_fraction(state: State, system: System, volume: ArrayLike | None = None) -> Array:
    """The share of the box that the grains fill. Where two overlap, that counts twice.

    Args:
        state: the grains.
        system: their `System`.
        volume: what to divide by in place of the box's volume, in m^3; an area in 2D.

    Returns:
        One number.
    """
    check_one_world("packing_fraction", state, system)
    solid = jnp.where(present_rows(state), solid_volume(state.rad, state.r.shape[-1]), 0)
    return solid.sum() / _volume(state, system, volume)


def peculiar_velocity(state: State, found: Survey) -> Array:
    """Velocities about the mean, less any imposed shear flow. A clump's grains all get that of its centre."""
    r, v = state._precise("r").astype(state.r.dtype), state.v
    if bodies := state.clumps and clumps.refreshed(state, found.now.box):
        is_free = bodies.of[:, None] < 0
        r = twofold.where(is_free, r, bodies._precise("r")[bodies.of])
        v = jnp.where(is_free, v, bodies.v[bodies.of])
    v = v - jax.vmap(found.now.box.streaming)(r)
    mass = moving_mass(state)
    return v - ratio((mass[:, None] * v).sum(0, keepdims=True), mass.sum())


def stress(state: State, system: System, volume: ArrayLike | None = None) -> Array:
    """The mean stress: force times arm over contacts and bonds, and m v v for velocities about the mean flow.

    Args:
        state: the grains.
        system: their `System`.
        volume: what to divide by in place of the box's volume, in m^3; an area in 2D.

    Returns:
        The (dim, dim) tensor, positive in compression, in Pa; in N/m in 2D.
    """
    return _virial(state, system) / _volume(state, system, volume)


@jax.jit
def _virial(state: State, system: System) -> Array:
    found = survey(state, system)
    v = peculiar_velocity(state, found)
    return (found.sums().virial + moving_mass(state)[:, None, None] * v[:, :, None] * v[:, None]).sum(0)
