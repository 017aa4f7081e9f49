"""What acts on a grain besides its listed contacts and gravity: bonds, a body force and the thermostat."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.vectors import moment, root
from pallas_sim.kernels import Members, Packed, row
from pallas_sim.particles.forces import bonds
from pallas_sim.particles.forces.grains import Grain, Rates, Stored
from pallas_sim.particles.laws.base import INERTIA, checked_rates, without_rates
from pallas_sim.particles.model.fields import Fields
from pallas_sim.particles.model.prescribed_motion import Instant
from pallas_sim.particles.model.types import BodyForce, Clock, Langevin
from pallas_sim.pytree import Struct


class Particle(Struct):
    """A grain as a body force sees it. Velocities are those of half a step earlier, as for contacts."""

    r: Array
    v: Array
    omega: Array
    rad: Array
    mass: Array
    material: Array
    row: Array  # its row in the state
    time: Array
    fields: Fields


class Extras(Struct):
    """What `with_extras` looks up. Each part is None where the scene has no use for it."""

    clock: Clock
    mass: Array | None = None  # (n,) by row
    names: Array | None = None  # (n,) each row's row in the whole system, if this is a slab of one
    ends: Members | None = None
    pulls: Packed | None = None  # of Pull
    place: Array | None = None  # (n,) of each row among the large grains
    large: Packed | None = None  # of Rates: what their long lists add


class _Load(NamedTuple):
    force: Array
    torque: Array
    rates: Fields | None = None  # of the user's fields


def _body_force(particle: Particle, given: BodyForce) -> _Load:
    result = given.force(particle, given.params)
    parts, rates = without_rates(result)
    if len(parts) == 1:
        parts += (jnp.zeros_like(particle.omega),)
    if [getattr(part, "shape", None) for part in parts] != [particle.r.shape, particle.omega.shape]:
        raise ValueError(
            f"the body force returns {jax.tree.map(jnp.shape, result)} but must return a force of shape "
            f"{particle.r.shape}, or that and a torque of shape {particle.omega.shape}"
        )
    return _Load(
        force=parts[0].astype(particle.r.dtype),
        torque=parts[1].astype(particle.r.dtype),
        rates=rates and checked_rates("the body force", rates, particle.fields),
    )


def _bath(particle: Particle, flow: Array, bath: Langevin, clock: Clock, now: Instant) -> _Load:
    """Drag and noise. With velocity Verlet they give a free grain the exact temperature, at any time step."""
    dim, dt = len(particle.r), now.time_step
    rate = -jnp.expm1(-bath.gamma * dt) / dt
    key = jax.random.wrap_key_data(jnp.stack([clock.seed, clock.steps]), impl="threefry2x32")
    noise = jax.random.normal(jax.random.fold_in(key, particle.row), (dim + particle.omega.size,), dt.dtype)
    noise *= root(2 * rate * bath.temperature / dt)
    inertia = INERTIA[dim] * particle.mass * particle.rad**2
    spin = particle.omega
    if now.box.shear_rate is not None:  # the bath itself turns at half the shear rate
        spin += now.box.shear_rate / 2 * (np.eye(3, dtype=spin.dtype)[2] if dim == 3 else 1)
    return _Load(
        force=jnp.sqrt(particle.mass) * noise[:dim] - particle.mass * rate * (particle.v - flow),
        torque=jnp.sqrt(inertia) * noise[dim:].reshape(spin.shape) - inertia * rate * spin,
    )


def _of_bonds(k: Array, own: Grain, ends: Members, pulls: bonds.Pull) -> _Load:
    def add(end: bonds.End, total: _Load) -> _Load:
        return _Load(
            force=total.force + end.force, torque=total.torque + end.couple + moment(end.arm, end.force)
        )

    return bonds.over_ends(
        k, ends, pulls, add, _Load(force=jnp.zeros_like(own.v), torque=jnp.zeros_like(own.omega))
    )


def _particle(k: Array, own: Grain, extras: Extras) -> Particle:
    return Particle(
        r=own.r,
        v=own.v,
        omega=own.omega,
        rad=own.rad,
        mass=row(extras.mass, k),
        material=jnp.int32(0) if own.material is None else own.material,
        row=k if extras.names is None else row(extras.names, k),
        time=extras.clock.moved.time,
        fields=own.fields or {},
    )


def with_extras(k: Array, stored: Stored, rates: Rates, extras: Extras, now: Instant) -> Rates:
    """The rates of the grain in row k."""
    own, loads = stored.grain, []
    if extras.ends is not None:
        loads.append(_of_bonds(k, own, extras.ends, extras.pulls))  # type: ignore[arg-type]  # a kernel unpacks
    if now.body_force:
        loads.append(_body_force(_particle(k, own, extras), now.body_force))
    if now.thermostat:
        flow = now.box.streaming(own.position)
        loads.append(_bath(_particle(k, own, extras), flow, now.thermostat, extras.clock, now))
    for load in loads:
        # Selecting, where multiplying by zero would let a user's NaN into an empty row.
        force, torque = (jnp.where(own.inverse_mass > 0, x, 0) for x in (load.force, load.torque))
        rates = rates.replace(
            a=rates.a + force * own.inverse_mass, alpha=rates.alpha + torque * own.inverse_inertia
        )
        if load.rates:
            added = jax.tree.map(lambda x, y: x + jnp.where(own.is_present, y, 0), rates.fields, load.rates)
            rates = rates.replace(fields=added)
    if extras.place is not None:
        place = row(extras.place, k)
        more = row(extras.large, jnp.maximum(place, 0))
        rates = jax.tree.map(lambda x, y: x + jnp.where(place >= 0, y, 0), rates, more)
    return rates
