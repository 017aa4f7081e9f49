"""Hooke's and Hertz's laws."""

import dataclasses
import functools
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_sim.particles.laws.base import BuiltIn, Contact, Response
from pallas_sim.particles.laws.friction import Surface, spring_energy, with_friction, without_friction


class Hooke(BuiltIn):
    """Linear springs and dashpots with Coulomb friction (Silbert et al. 2001; LAMMPS's gran/hooke/history).

    The normal force is kn overlap - m gamma_n normal_speed, with m the reduced mass. Give `restitution`
    instead of `gamma_n` to get that ratio of rebound to impact speed for every pair of masses.
    """

    kn: Any  # N/m
    kt: Any = 0.0  # N/m
    gamma_n: Any = 0.0  # 1/s
    gamma_t: Any = 0.0  # 1/s
    friction: Any = 0.0
    restitution: Any = None
    rolling_friction: Any = None  # the greatest torque, over the normal force and the reduced radius
    twisting_friction: Any = None

    def _respond(self, contact: Contact) -> Response:
        damping = contact.mass * self.gamma_n
        if self.restitution is not None:
            damping = damping + 2 * damping_ratio(self.restitution) * jnp.sqrt(contact.mass * self.kn)
        push = self.kn * contact.overlap - damping * contact.normal_speed

        def rough() -> Response:
            surface = Surface(push, jnp.abs(push), self.kt, contact.mass * self.gamma_t, damping)
            return with_friction(self, contact, surface)

        if self.rolling_friction is not None or self.twisting_friction is not None:
            return rough()
        # With all three at zero there is no tangential force, nor any derivative of one.
        is_rough = (self.kt != 0) | (self.gamma_t != 0) | (self.friction != 0)
        return lax.cond(is_rough, rough, lambda: without_friction(self, contact, push))

    def _energy(self, contact: Contact) -> Array:
        return self.kn * contact.overlap**2 / 2 + spring_energy(self, contact, self.kt)

    def _undamped(self) -> Self:
        return self.replace(gamma_n=0, gamma_t=0, restitution=None)


class Elastic(BuiltIn):
    """What the laws of elastic spheres share. Subclasses add the fields that follow these two."""

    young: Any  # Pa
    poisson: Any

    def _moduli(self) -> tuple[Array, Array]:
        """E* and G*."""
        return (
            self.young / (2 * (1 - self.poisson * self.poisson)),
            self.young / (4 * (1 + self.poisson) * (2 - self.poisson)),
        )

    def _mixed(self) -> Self:
        """Compliances add. Each pair gets the one material that has the same E* and G*."""
        law = self._as_arrays()
        if 1 in (law.young.ndim, law.poisson.ndim):
            modulus, shear = (2 / (1 / x[:, None] + 1 / x[None]) for x in law._moduli())
            poisson = (modulus - 4 * shear) / (modulus - 2 * shear)
            law = dataclasses.replace(law, young=2 * modulus * (1 - poisson * poisson), poisson=poisson)  # type: ignore[type-var]
        return BuiltIn._mixed(law)

    def _on_patch(self: Any, contact: Contact, patch: Array, depth: Array, adhesion: Any = None) -> Response:
        """Hertz's force over a circle of radius `patch`, which is `depth` deep, less any adhesion.

        Damping may cancel Hertz's force but not reverse it: friction would take the pull for a load.
        """
        modulus, shear_modulus = self._moduli()
        scale = jnp.sqrt(2 * modulus * patch * contact.mass)
        damping = 2 * (5 / 6) ** 0.5 * pushing_damping_ratio(self.restitution) * scale
        elastic = 4 / 3 * modulus * patch * depth
        push = load = jnp.maximum(elastic - damping * contact.normal_speed, 0)
        if adhesion is not None:
            push, load = push - adhesion, jnp.abs(elastic - adhesion + 2 * self._pull_off(contact))
        return with_friction(
            self, contact, Surface(push, load, 8 * shear_modulus * patch, damping, damping, True)
        )

    def _hertz_energy(self, contact: Contact) -> Array:
        (modulus, shear_modulus), patch = self._moduli(), jnp.sqrt(contact.rad * contact.overlap)
        normal = 8 / 15 * modulus * patch * contact.overlap**2
        return normal + spring_energy(self, contact, 8 * shear_modulus * patch)

    def _undamped(self) -> Self:
        return self.replace(restitution=1)


class Hertz(Elastic):
    """Hertz-Mindlin with Coulomb friction.

    With a = sqrt(R overlap), the normal force is 4/3 E* a overlap and the shear stiffness 8 G* a, where
    1 / E* sums (1 - nu^2) / E over both bodies, and 1 / G* sums 2 (1 + nu) (2 - nu) / E. Both are damped by
    2 sqrt(5/6) beta sqrt(2 E* a m), and the normal force never pulls. The restitution is then e at any
    speed, if -ln e = 2 beta arccos(beta) / sqrt(1 - beta^2).
    """

    restitution: Any = 1.0
    friction: Any = 0.0
    rolling_friction: Any = None  # the greatest torque, over the normal force and the reduced radius
    twisting_friction: Any = None

    def _respond(self, contact: Contact) -> Response:
        return self._on_patch(contact, jnp.sqrt(contact.rad * contact.overlap), contact.overlap)

    def _energy(self, contact: Contact) -> Array:
        return self._hertz_energy(contact)


def damping_ratio(restitution: ArrayLike) -> Array:
    log = jnp.log(restitution)
    return -log / jnp.sqrt(np.pi**2 + log * log)


def _inverse_fit() -> list[float]:
    """beta t / (1 - t) as a polynomial in t = sqrt(e). It runs smoothly from 1/2 to 2/pi."""
    beta = np.geomspace(1e-3, 1e2, 400) + 0j  # above 1, both the arccosine and the root are imaginary
    t = np.exp(-beta.real * np.abs(np.arccos(beta) / np.sqrt(1 - beta * beta)))
    return np.polyfit(t, beta.real * t / (1 - t), 8).tolist()


_INVERSE = _inverse_fit()


def pushing_damping_ratio(restitution: Any) -> Any:
    """The beta of an impact that ends when its force reaches zero. It gives e within 0.03%."""
    t = restitution**0.5
    return functools.reduce(lambda total, term: total * t + term, _INVERSE) * (1 - t) / t
