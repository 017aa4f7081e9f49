"""Laws that attract: adhesive spheres, and the Lennard-Jones potential with its repulsive part."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.vectors import root
from pallas_sim.particles.laws.base import BuiltIn, Contact, Parameter, Response
from pallas_sim.particles.laws.elastic import Elastic, marked
from pallas_sim.particles.laws.friction import spring_energy, with_friction

_NEWTON_STEPS = 4  # from a guess within 15%, enough for float64


class Adhesive(Elastic):
    surface_energy: Parameter
    restitution: Parameter = 1.0
    friction: Parameter = 0.0
    rolling_friction: Parameter | None = None
    twisting_friction: Parameter | None = None

    def _pull_off(self, contact: Contact) -> Array:
        raise NotImplementedError

    def _adhering(self, contact: Contact, patch: Array, depth: Array, adhesion: Array) -> Response:
        elastic, surface = self._on_patch(contact, patch, depth, self.restitution)
        load = jnp.abs(elastic - adhesion + 2 * self._pull_off(contact))
        return with_friction(self, contact, surface._replace(push=surface.push - adhesion, load=load))


class DMT(Adhesive):
    """Adhesion of small, stiff grains: `Hertz` less a constant pull of 4 pi surface_energy R.

    Each number may also be a list with one for each material, or a symmetric table with one for each pair.

    Attributes:
        young: Young's modulus, in Pa.
        poisson: Poisson's ratio, above -1 and at most 0.5.
        surface_energy: that of each surface, in J/m^2: half the work of adhesion.
        restitution: that of the same spheres without adhesion.
        friction: Coulomb's coefficient: the greatest tangential force, over the load.
        rolling_friction: the greatest torque against rolling, over the load and the reduced radius.
        twisting_friction: the same against spin about the normal; only in 3D.
    """

    def _pull_off(self, contact: Contact) -> Array:
        return 4 * np.pi * self.surface_energy * contact.rad

    def _respond(self, contact: Contact) -> Response:
        patch = jnp.sqrt(contact.rad * contact.overlap)
        return self._adhering(contact, patch, contact.overlap, self._pull_off(contact))

    def _energy(self, contact: Contact) -> Array:
        patch = jnp.sqrt(contact.rad * contact.overlap)
        springs = spring_energy(self, contact, self._shear_stiffness(patch))
        return self._normal_energy(contact, patch) + springs - self._pull_off(contact) * contact.overlap


class JKR(Adhesive):
    """Adhesion of soft grains, with a pull-off force of 3 pi surface_energy R.

    A contact begins at first touch and then holds across a gap, until its neck snaps. With x^2 the patch's
    radius over R, and s^2 = pi surface_energy / (E* R), the overlap is R (x^4 - 2 s x) and the force
    E* R^2 (4/3 x^6 - 4 s x^3).

    Each number may also be a list with one for each material, or a symmetric table with one for each pair.

    Attributes:
        young: Young's modulus, in Pa.
        poisson: Poisson's ratio, above -1 and at most 0.5.
        surface_energy: that of each surface, in J/m^2: half the work of adhesion.
        restitution: that of the same spheres without adhesion.
        friction: Coulomb's coefficient: the greatest tangential force, over the load.
        rolling_friction: the greatest torque against rolling, over the load and the reduced radius.
        twisting_friction: the same against spin about the normal; only in 3D.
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
        response = marked(self._adhering(contact, contact.rad * x * x, contact.rad * x**4, adhesion))
        return jax.tree.map(lambda part: jnp.where(joined, part, 0), response)

    def _energy(self, contact: Contact) -> Array:
        joined, s, x = self._solved(contact)
        normal = self._moduli()[0] * contact.rad**3 * x**4 * (8 / 15 * x**6 - 8 / 3 * s * x**3 + 2 * s * s)
        springs = spring_energy(self, contact, self._shear_stiffness(contact.rad * x * x))
        return jnp.where(joined, normal + springs, 0)

    def _extent(self, rad: Array) -> Array:
        s, least = self._mixed()._neck(jnp.ones((), rad.dtype))
        return rad + (1.5 * s * least).max() * jnp.cbrt(rad)  # the gap grows as the cube root of R


class _Potential(BuiltIn):
    epsilon: Parameter

    def _range(self) -> Parameter:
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
    """The potential 4 epsilon ((sigma / r)^12 - (sigma / r)^6), where sigma is the sum of the two radii.

    Each number may also be a list with one for each material, or a symmetric table with one for each pair.

    Attributes:
        epsilon: the depth of the well, in J.
        cutoff: the range, in units of sigma. The potential is shifted to be zero there.
    """

    cutoff: Parameter = 2.5

    def _range(self) -> Parameter:
        return self.cutoff


class WCA(_Potential):
    """Weeks, Chandler and Andersen's potential: `LennardJones` cut off at its minimum, so it only repels.

    Attributes:
        epsilon: the depth of the uncut well, in J; or one for each material, or a table by pair.
    """

    def _range(self) -> Parameter:
        return 2 ** (1 / 6)
