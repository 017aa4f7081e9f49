"""Contact laws. A law is a callable pytree from a `Contact` to a force, or to a force and a new history."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_sim.pytree import Struct, static


class Contact(Struct):
    """One grain's view of something that it touches. The other grain sees every vector negated."""

    normal: Array  # (d,) unit vector from the other body towards this grain
    overlap: Array  # () positive
    normal_speed: Array  # () relative velocity along the normal; negative while approaching
    slip: Array  # (d,) relative velocity of the two surfaces, in the tangent plane
    rad: Array  # () reduced radius, Ri Rj / (Ri + Rj); the grain's own against a wall
    mass: Array  # () reduced mass; the grain's own against a wall or a frozen grain
    history: Array  # (d,) what the law last returned for this contact; zero at first touch
    dt: Array  # () time since then; zero where forces are evaluated without advancing


class Law(Struct):
    """`force(contact, params)` as a law. It returns the (d,) force, or that and a new history."""

    force: Callable[[Contact, Any], Any] = static()
    params: Any = None

    def __call__(self, contact: Contact) -> Any:
        return self.force(contact, self.params)


class _Material(Struct):
    def replace(self, **changes: Any) -> Self:
        """Python numbers become arrays, as in `make_system`, so that a new value compiles nothing."""
        return super().replace(**jax.tree.map(lambda x: jnp.asarray(x, float), changes))


class Hooke(_Material):
    """Linear springs and dashpots with Coulomb friction (Silbert et al. 2001; LAMMPS's gran/hooke/history).

    The normal force is kn overlap - m gamma_n normal_speed, with m the reduced mass. Give `restitution`
    instead of `gamma_n` to get that ratio of rebound to impact speed for every pair of masses.
    """

    kn: ArrayLike  # N/m
    kt: ArrayLike = 0.0  # N/m
    gamma_n: ArrayLike = 0.0  # 1/s
    gamma_t: ArrayLike = 0.0  # 1/s
    friction: ArrayLike = 0.0
    restitution: ArrayLike | None = None

    def __call__(self, contact: Contact) -> tuple[Array, Array]:
        damping = contact.mass * self.gamma_n
        if self.restitution is not None:
            damping = damping + 2 * _damping_ratio(self.restitution) * jnp.sqrt(contact.mass * self.kn)
        push = self.kn * contact.overlap - damping * contact.normal_speed
        # With all three at zero there is no tangential force, nor any derivative of one.
        return lax.cond(
            (self.kt != 0) | (self.gamma_t != 0) | (self.friction != 0),
            lambda: _with_friction(contact, push, self.kt, contact.mass * self.gamma_t, self.friction),
            lambda: (push * contact.normal, jnp.zeros_like(contact.history)),
        )


class Hertz(_Material):
    """Hertz-Mindlin with Coulomb friction, for grains and walls of one material.

    With a = sqrt(R overlap), the normal force is 4/3 E* a overlap and the shear stiffness 8 G* a, where
    E* = E / (2 (1 - nu^2)) and G* = E / (4 (1 + nu) (2 - nu)). Both are damped by 2 sqrt(5/6) beta
    sqrt(2 E* a m), with beta = -ln e / sqrt(pi^2 + ln^2 e), which gives the restitution e at any speed.
    """

    young: ArrayLike  # Pa
    poisson: ArrayLike
    restitution: ArrayLike = 1.0
    friction: ArrayLike = 0.0

    def __call__(self, contact: Contact) -> tuple[Array, Array]:
        modulus = self.young / (2 * (1 - self.poisson * self.poisson))
        shear_modulus = self.young / (4 * (1 + self.poisson) * (2 - self.poisson))
        patch = jnp.sqrt(contact.rad * contact.overlap)
        damping = (
            2
            * (5 / 6) ** 0.5
            * _damping_ratio(self.restitution)
            * jnp.sqrt(2 * modulus * patch * contact.mass)
        )
        push = 4 / 3 * modulus * patch * contact.overlap - damping * contact.normal_speed
        return _with_friction(contact, push, 8 * shear_modulus * patch, damping, self.friction)


def _damping_ratio(restitution: ArrayLike) -> Array:
    log = jnp.log(restitution)
    return -log / jnp.sqrt(np.pi**2 + log * log)


def _with_friction(
    contact: Contact, push: Array, stiffness: Any, damping: Any, friction: Any
) -> tuple[Array, Array]:
    """Adds a tangential spring and dashpot, capped at friction |push|. Its stretch is the history."""
    stretch = _turned(contact.history, contact.normal) + contact.slip * contact.dt
    drag = damping * contact.slip
    trial = -(stiffness * stretch + drag)
    limit, trial2 = friction * jnp.abs(push), trial @ trial
    sliding = trial2 > jnp.maximum(limit * limit, np.finfo(trial2.dtype).tiny ** 0.8)
    # Singular operations get safe inputs: masking only their results would leave NaN gradients.
    shear = trial * jnp.where(sliding, limit / jnp.sqrt(jnp.where(sliding, trial2, 1)), 1)
    compliance = jnp.where(stiffness > 0, 1 / jnp.where(stiffness > 0, stiffness, 1), 0)
    return push * contact.normal + shear, jnp.where(sliding, -(shear + drag) * compliance, stretch)


def _turned(vector: Array, normal: Array) -> Array:
    """`vector` brought into the plane of `normal`, with its length kept."""
    along = vector @ normal
    flat = vector - along * normal
    flat2 = flat @ flat
    usable = flat2 > np.finfo(flat2.dtype).tiny ** 0.49  # the derivative divides by its square
    return flat * jnp.sqrt(1 + jnp.where(usable, along * along, 0) / jnp.where(usable, flat2, 1))
