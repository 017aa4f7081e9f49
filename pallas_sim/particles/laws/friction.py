"""Sliding, rolling and twisting. Each is a spring and a dashpot with a cap, and its spring is history."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.particles.laws.base import Contact, Parameter, Response


class Rough(Protocol):
    """A law with coefficients of friction."""

    @property
    def friction(self) -> Parameter: ...
    @property
    def rolling_friction(self) -> Parameter | None: ...
    @property
    def twisting_friction(self) -> Parameter | None: ...


class Surface(NamedTuple):
    """What a normal law tells friction about one contact."""

    push: Array  # the normal force
    load: Array  # what the coefficients of friction multiply
    stiffness: Parameter  # tangential
    sliding_damping: Array
    turning_damping: Array  # per unit of speed at the reduced radius
    stiffens: bool = False  # with the overlap
    stores_force: bool = False  # the history holds each spring's force, not its stretch


def _sizes(law: Rough, dim: int) -> list[int]:
    """Of the sliding, rolling and twisting parts of the history."""
    rolls, twists = law.rolling_friction is not None, law.twisting_friction is not None and dim == 3
    return [dim, (3 if dim == 3 else 1) * rolls, int(twists)]


def _springs(law: Rough, contact: Contact) -> list[Array]:
    sizes = _sizes(law, len(contact.normal))
    # A history that is too short comes from the call that asks how long it is.
    history = jnp.pad(contact.history, (0, max(0, sum(sizes) - len(contact.history))))
    return [history[end - size : end] for size, end in zip(sizes, np.cumsum(sizes))]


def without_friction(law: Rough, contact: Contact, push: Array) -> Response:
    sizes = _sizes(law, len(contact.normal))
    torque = jnp.zeros_like(contact.spin) if sum(sizes[1:]) else None
    return Response(force=push * contact.normal, history=jnp.zeros(sum(sizes), push.dtype), torque=torque)


def with_friction(law: Rough, contact: Contact, surface: Surface) -> Response:
    normal = contact.normal
    slid, rolled, twisted = _springs(law, contact)
    winding = surface.stiffness * contact.dt if surface.stores_force else contact.dt  # per unit of speed
    slid = turned(slid, normal) + contact.slip * winding
    shear, slid = _capped(slid, surface.sliding_damping * contact.slip, law.friction, surface)
    force = surface.push * normal + shear
    if not len(rolled) + len(twisted):
        return Response(force=force, history=slid)

    def resist(spring: Array, speed: Array, friction: Parameter | None) -> tuple[Array, Array]:
        assert friction is not None
        drag = surface.turning_damping * speed
        return _capped(spring + speed * winding, drag, friction, surface)

    # Turning is measured at the reduced radius, so that it can share the spring of sliding.
    speed = contact.rad * contact.spin
    if len(normal) == 2:
        resistance, rolled = resist(rolled, speed[None], law.rolling_friction)
        return Response(
            force=force, history=jnp.concatenate([slid, rolled]), torque=contact.rad * resistance[0]
        )
    twisting, resistance = speed @ normal, jnp.zeros_like(normal)
    if len(rolled):
        resistance, rolled = resist(turned(rolled, normal), speed - twisting * normal, law.rolling_friction)
    if len(twisted):
        about_normal, twisted = resist(twisted, twisting[None], law.twisting_friction)
        resistance += about_normal[0] * normal
    history = jnp.concatenate([part for part in (slid, rolled, twisted) if len(part)])
    return Response(force=force, history=history, torque=contact.rad * resistance)


def spring_energy(law: Rough, contact: Contact, stiffness: Parameter, stores_force: bool = False) -> Array:
    springs = contact.history[: sum(_sizes(law, len(contact.normal)))]
    return (_compliance(stiffness) if stores_force else stiffness) * (springs @ springs) / 2


def _compliance(stiffness: Parameter) -> Array:
    return jnp.where(stiffness > 0, 1 / jnp.where(stiffness > 0, stiffness, 1), 0)


def _capped(spring: Array, drag: Array, friction: Parameter, surface: Surface) -> tuple[Array, Array]:
    """The force of a spring and a dashpot, within Coulomb's limit, and the spring that gives it."""
    limit = friction * surface.load
    trial = -((spring if surface.stores_force else surface.stiffness * spring) + drag)
    trial2 = trial @ trial
    sliding = trial2 > jnp.maximum(limit * limit, np.finfo(trial2.dtype).tiny ** 0.8)
    # Singular operations get safe inputs: masking only their results would leave NaN gradients.
    force = trial * jnp.where(sliding, limit / jnp.sqrt(jnp.where(sliding, trial2, 1)), 1)
    total = force
    if surface.stiffens:
        # Where the dashpot alone exceeds the limit, the spring is left slack. Wound against the dashpot, it
        # would outgrow that as the contact closes, and cancel much of the friction of a fast impact.
        total += trial * (jnp.maximum(-(force + drag) @ trial, 0) / jnp.where(sliding, trial2, 1))
    reset = -(total + drag)
    if not surface.stores_force:
        reset *= _compliance(surface.stiffness)
    return force, jnp.where(sliding, reset, spring)


def turned(vector: Array, normal: Array) -> Array:
    """`vector` brought into the plane of `normal`, with its length kept."""
    along = vector @ normal
    flat = vector - along * normal
    flat2 = flat @ flat
    usable = flat2 > np.finfo(flat2.dtype).tiny ** 0.49  # the derivative divides by its square
    return flat * jnp.sqrt(1 + jnp.where(usable, along * along, 0) / jnp.where(usable, flat2, 1))
