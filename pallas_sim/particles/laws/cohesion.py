"""Laws that attract: adhesive spheres, and the Lennard-Jones potential with its repulsive part."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.vectors import root
from pallas_sim.particles.laws.base import BuiltIn, Contact, Response
from pallas_sim.particles.laws.elastic import Elastic
from pallas_sim.particles.laws.friction import spring_energy

_NEWTON_STEPS = 4  # from a guess within 15%, enough for float64


class Adhesive(Elastic):
    surface_energy: Any  # J/m^2, of each surface: half the work of adhesion
    restitution: Any = 1.0  # that of the same spheres without adhesion
    friction: Any = 0.0
    rolling_friction: Any = None
    twisting_friction: Any = None


class DMT(Adhesive):
    """`Hertz` less a constant pull of 4 pi surface_energy R, for small, stiff grains."""

    def _pull_off(self, contact: Contact) -> Array:
        return 4 * np.pi * self.surface_energy * contact.rad

    def _respond(self, contact: Contact) -> Response:
        patch = jnp.sqrt(contact.rad * contact.overlap)
        return self._on_patch(contact, patch, contact.overlap, self._pull_off(contact))

    def _energy(self, contact: Contact) -> Array:
        return self._hertz_energy(contact) - self._pull_off(contact) * contact.overlap


class JKR(Adhesive):
    """Adhesion of soft grains, with a pull-off force of 3 pi surface_energy R.

    A contact begins at first touch and then holds across a gap, until its neck snaps. With x^2 the patch's
    radius over R, and s^2 = pi surface_energy / (E* R), the overlap is R (x^4 - 2 s x) and the force
    E* R^2 (4/3 x^6 - 4 s x^3).
    """

    def _pull_off(self, contact: Contact) -> Array:
        return 3 * np.pi * self.surface_energy * contact.rad

    def _neck(self, rad: Array) -> tuple[Array, Array]:
        """s, and x when the neck snaps, which it does across a gap of 3/2 R s x."""
        s = root(np.pi * self.surface_energy / (self._moduli()[0] * rad))
        return s, jnp.where(s > 0, jnp.cbrt(jnp.where(s > 0, s / 2, 1)), 0)

    def _solved(self, contact: Contact) -> tuple[Array, Array, Array]:
        """Whether the surfaces are joined, s and x."""
        s, least = self._neck(contact.rad)
        slack = contact.overlap / contact.rad + 1.5 * s * least
        joined = (slack > 0) & ((contact.overlap > 0) | (contact.history[-1] > 0))
        slack = jnp.maximum(jnp.where(joined, slack, 1), np.finfo(s.dtype).eps ** 2)
        # In y = x - least the equation has no cancellation, even where its two roots meet.
        y = jnp.sqrt(slack / (6 * least * least + jnp.sqrt(slack)))
        for _ in range(_NEWTON_STEPS):
            excess = y * y * (6 * least * least + y * (4 * least + y)) - slack
            y -= excess / (4 * y * (3 * least * least + y * (3 * least + y)))
        return joined, s, least + y

    def _respond(self, contact: Contact) -> Response:
        joined, s, x = self._solved(contact)
        adhesion = 4 * self._moduli()[0] * contact.rad**2 * s * x**3
        force, history, torque = self._on_patch(contact, contact.rad * x * x, contact.rad * x**4, adhesion)
        response = Response(force, jnp.append(history, jnp.ones_like(x)), torque)
        return jax.tree.map(lambda part: jnp.where(joined, part, 0), response)

    def _energy(self, contact: Contact) -> Array:
        (joined, s, x), (modulus, shear_modulus) = self._solved(contact), self._moduli()
        normal = modulus * contact.rad**3 * x**4 * (8 / 15 * x**6 - 8 / 3 * s * x**3 + 2 * s * s)
        return jnp.where(
            joined, normal + spring_energy(self, contact, 8 * shear_modulus * contact.rad * x * x), 0
        )

    def _extent(self, rad: Array) -> Array:
        s, least = self._mixed()._neck(jnp.ones((), rad.dtype))
        return rad + (1.5 * s * least).max() * jnp.cbrt(rad)  # the gap grows as the cube root of R


class _Potential(BuiltIn):
    epsilon: Any  # J, the depth of the well

    def _range(self) -> Any:
        raise NotImplementedError

    def _sixth_power(self, contact: Contact) -> tuple[Array, Array, Array]:
        """Whether the pair is in range, its distance, and (sigma / distance)^6."""
        sigma = contact.distance + contact.overlap
        distance = jnp.maximum(contact.distance, sigma / 4)  # any closer, float32 would overflow
        return distance < self._range() * sigma, distance, (sigma / distance) ** 6

    def _respond(self, contact: Contact) -> Array:
        within, distance, u = self._sixth_power(contact)
        return jnp.where(within, 24 * self.epsilon * u * (2 * u - 1) / distance, 0) * contact.normal

    def _energy(self, contact: Contact) -> Array:
        (within, _, u), last = self._sixth_power(contact), self._range() ** -6
        return jnp.where(within, 4 * self.epsilon * (u * (u - 1) - last * (last - 1)), 0)

    def _extent(self, rad: Array) -> Array:
        return rad * jnp.maximum(jnp.max(self._range()), 1).astype(rad.dtype)


class LennardJones(_Potential):
    """4 epsilon ((sigma / r)^12 - (sigma / r)^6), shifted to zero at `cutoff` sigma. Sigma sums the radii."""

    cutoff: Any = 2.5

    def _range(self) -> Any:
        return self.cutoff


class WCA(_Potential):
    """Weeks, Chandler and Andersen's potential: `LennardJones` cut off at its minimum, so it only repels."""

    def _range(self) -> Any:
        return 2 ** (1 / 6)
