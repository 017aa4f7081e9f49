"""What acts on a grain besides its listed contacts and gravity: bonds, a body force and the thermostat."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.vectors import moment, root
from pallas_sim.kernels import Members, row
from pallas_sim.particles.forces import bonds
from pallas_sim.particles.forces.contacts import Grain, Rates
from pallas_sim.particles.laws.base import INERTIA
from pallas_sim.particles.model import periodic_box
from pallas_sim.particles.model.types import Clock, System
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


class Extras(Struct):
    """What `with_extras` looks up."""

    mass: Array | None  # (n,) by row
    clock: Clock
    dt: Array  # the time step, also where forces are evaluated without advancing
    ends: Members | None
    pulls: Any
    place: Array | None  # (n,) of each row among the large grains
    large: Any  # Rates
    names: Array | None = None  # as in `Work`


def _body_force(particle: Particle, system: System) -> tuple[Array, Array]:
    assert system.body_force is not None
    result = system.body_force.force(particle, system.body_force.params)
    parts = result if isinstance(result, tuple) else (result, jnp.zeros_like(particle.omega))
    if [getattr(part, "shape", None) for part in parts] != [particle.r.shape, particle.omega.shape]:
        raise ValueError(
            f"the body force returns {jax.tree.map(jnp.shape, result)} but must return a force of shape "
            f"{particle.r.shape}, or that and a torque of shape {particle.omega.shape}"
        )
    return parts[0].astype(particle.r.dtype), parts[1].astype(particle.r.dtype)


def _bath(particle: Particle, clock: Clock, dt: Array, system: System) -> tuple[Array, Array]:
    """Drag and noise. With velocity Verlet they give a free grain the exact temperature, at any time step."""
    assert system.thermostat is not None
    dim, rate = len(particle.r), -jnp.expm1(-system.thermostat.gamma * dt) / dt
    key = jax.random.fold_in(
        jax.random.wrap_key_data(jnp.stack([clock.seed, clock.steps]), impl="threefry2x32"), particle.row
    )
    noise = jax.random.normal(key, (dim + particle.omega.size,), particle.r.dtype)
    noise *= root(2 * rate * system.thermostat.temperature / dt)
    inertia = INERTIA[dim] * particle.mass * particle.rad**2
    drift = particle.v - periodic_box.streaming(particle.r, system)
    spin = particle.omega
    if system.tilt is not None:  # the bath itself turns at half the shear rate
        spin += system.shear_rate / 2 * (np.eye(3, dtype=spin.dtype)[2] if dim == 3 else 1)
    force = jnp.sqrt(particle.mass) * noise[:dim] - particle.mass * rate * drift
    return force, jnp.sqrt(inertia) * noise[dim:].reshape(spin.shape) - inertia * rate * spin


def with_extras(k: Array, own: Grain, rates: Rates, extras: Extras, system: System) -> Rates:
    """The rates of the grain in row k."""
    loads = []
    if extras.ends is not None:

        def add(force: Array, couple: Array, arm: Array, _: Array, total: Any) -> Any:
            return total[0] + force, total[1] + couple + moment(arm, force)

        nothing = jnp.zeros_like(own.v), jnp.zeros_like(own.omega)
        loads.append(bonds.over_ends(k, extras.ends, extras.pulls, add, nothing))
    if extras.mass is not None:
        material, time = jnp.int32(0) if own.material is None else own.material, extras.clock.moved.time
        name = k if extras.names is None else row(extras.names, k)
        particle = Particle(own.r, own.v, own.omega, own.rad, row(extras.mass, k), material, name, time)
        loads += [_body_force(particle, system)] if system.body_force else []
        loads += [_bath(particle, extras.clock, extras.dt, system)] if system.thermostat else []
    for force, torque in loads:
        # Selecting, where multiplying by zero would let a user's NaN into an empty row.
        force, torque = (jnp.where(own.inverse_mass > 0, x, 0) for x in (force, torque))
        rates = Rates(rates.a + force * own.inverse_mass, rates.alpha + torque * own.inverse_inertia)
    if extras.place is not None:
        place = row(extras.place, k)
        more = row(extras.large, jnp.maximum(place, 0))
        rates = jax.tree.map(lambda x, y: x + jnp.where(place >= 0, y, 0), rates, more)
    return rates
