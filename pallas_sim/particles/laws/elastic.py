"""Hooke's and Hertz's laws."""

import dataclasses
from typing import Self, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_sim.particles.laws.base import BuiltIn, Contact, Parameter, Response
from pallas_sim.particles.laws.friction import Surface, spring_energy, with_friction, without_friction
from pallas_sim.pytree import static

HISTORIES = ("stretch", "force")


class Hooke(BuiltIn):
    """Linear springs and dashpots with Coulomb friction (Silbert et al. 2001; LAMMPS's gran/hooke/history).

    The normal force is kn overlap - m gamma_n normal_speed, with m the reduced mass.
    Each number may also be a list with one for each material, or a symmetric table with one for each pair.

    Attributes:
        kn: normal stiffness, in N/m.
        kt: tangential stiffness, in N/m. Friction acts only if this or `gamma_t` is given.
        gamma_n: normal damping per unit of reduced mass, in 1/s.
        gamma_t: tangential damping per unit of reduced mass, in 1/s.
        restitution: the ratio of rebound to impact speed for every pair of masses, in place of `gamma_n`.
        friction: Coulomb's coefficient: the greatest tangential force, over the load.
        rolling_friction: the greatest torque against rolling, over the load and the reduced radius.
        twisting_friction: the same against spin about the normal; only in 3D.
    """

    kn: Parameter
    kt: Parameter = 0.0
    gamma_n: Parameter = 0.0
    gamma_t: Parameter = 0.0
    friction: Parameter = 0.0
    restitution: Parameter | None = None
    rolling_friction: Parameter | None = None
    twisting_friction: Parameter | None = None

    def _respond(self, contact: Contact) -> Response:
        damping = contact.mass * self.gamma_n
        if self.restitution is not None:
            damping = damping + 2 * damping_ratio(self.restitution) * jnp.sqrt(contact.mass * self.kn)
        push = self.kn * contact.overlap - damping * contact.normal_speed

        def rough() -> Response:
            surface = Surface(
                push=push,
                load=jnp.abs(push),
                stiffness=self.kt,
                sliding_damping=contact.mass * self.gamma_t,
                turning_damping=damping,
            )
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

    young: Parameter
    poisson: Parameter

    def _moduli(self) -> tuple[Array, Array]:
        """E* and G*."""
        young, poisson = cast(Array, self.young), self.poisson
        return young / (2 * (1 - poisson * poisson)), young / (4 * (1 + poisson) * (2 - poisson))

    def _mixed(self) -> Self:
        """Compliances add. Each pair gets the one material that has the same E* and G*."""
        law = self._as_arrays()
        if 1 in (np.ndim(law.young), np.ndim(law.poisson)):
            modulus, shear = (2 / (1 / x[:, None] + 1 / x[None]) for x in law._moduli())
            poisson = (modulus - 4 * shear) / (modulus - 2 * shear)
            law = dataclasses.replace(law, young=2 * modulus * (1 - poisson * poisson), poisson=poisson)  # type: ignore[type-var]
        return BuiltIn._mixed(law)

    def _shear_stiffness(self, patch: Array) -> Array:
        return 8 * self._moduli()[1] * patch

    def _on_patch(
        self, contact: Contact, patch: Array, depth: Array, restitution: Parameter
    ) -> tuple[Array, Surface]:
        """Hertz's force over a circle of radius `patch`, which is `depth` deep, and its damped surface.

        Damping may cancel Hertz's force but not reverse it: friction would take the pull for a load.
        """
        modulus = self._moduli()[0]
        scale = jnp.sqrt(2 * modulus * patch * contact.mass)
        damping = 2 * (5 / 6) ** 0.5 * pushing_damping_ratio(restitution) * scale
        elastic = 4 / 3 * modulus * patch * depth
        push = jnp.maximum(elastic - damping * contact.normal_speed, 0)
        return elastic, Surface(
            push=push,
            load=push,
            stiffness=self._shear_stiffness(patch),
            sliding_damping=damping,
            turning_damping=damping,
            stiffens=True,
        )

    def _normal_energy(self, contact: Contact, patch: Array) -> Array:
        return 8 / 15 * self._moduli()[0] * patch * contact.overlap**2

    def _undamped(self) -> Self:
        return self.replace(restitution=1)


class Hertz(Elastic):
    """Elastic spheres by Hertz and Mindlin, with Coulomb friction.

    With a = sqrt(R overlap), the normal force is 4/3 E* a overlap and the shear stiffness 8 G* a, where
    1 / E* sums (1 - nu^2) / E over both bodies, and 1 / G* sums 2 (1 + nu) (2 - nu) / E. Both are damped by
    2 sqrt(5/6) beta sqrt(2 E* a m), and the normal force never pulls. The restitution is then e at any
    speed, if -ln e = 2 beta arccos(beta) / sqrt(1 - beta^2).

    Each number may also be a list with one for each material, or a symmetric table with one for each pair.

    Attributes:
        young: Young's modulus, in Pa.
        poisson: Poisson's ratio, above -1 and at most 0.5.
        restitution: the ratio of rebound to impact speed, above 0 and at most 1.
        friction: Coulomb's coefficient: the greatest tangential force, over the load.
        rolling_friction: the greatest torque against rolling, over the load and the reduced radius.
        twisting_friction: the same against spin about the normal; only in 3D.
        history: what a contact remembers of its friction. With "stretch", as in LAMMPS's `mindlin`, the
            force is the present stiffness times the slip so far, so it grows with the load. With "force",
            as in `mindlin/force`, each slip adds to the force, and a contact that sticks keeps it.
    """

    restitution: Parameter = 1.0
    friction: Parameter = 0.0
    rolling_friction: Parameter | None = None
    twisting_friction: Parameter | None = None
    history: str = static(default="stretch")

    def __post_init__(self) -> None:
        if not isinstance(self.history, str) or self.history not in HISTORIES:
            raise ValueError(f"law.history is {self.history!r} but must be 'stretch' or 'force'")

    def _respond(self, contact: Contact) -> Response:
        patch = jnp.sqrt(contact.rad * contact.overlap)
        _, surface = self._on_patch(contact, patch, contact.overlap, self.restitution)
        if self.history == "stretch":
            return with_friction(self, contact, surface)
        # With a history of another length, a state that holds stretches is refused, not read as forces.
        return marked(with_friction(self, contact, surface._replace(stores_force=True)))

    def _energy(self, contact: Contact) -> Array:
        patch = jnp.sqrt(contact.rad * contact.overlap)
        springs = spring_energy(self, contact, self._shear_stiffness(patch), self.history == "force")
        return self._normal_energy(contact, patch) + springs


def marked(response: Response) -> Response:
    """With a 1 at the end of its history."""
    assert response.history is not None
    return response._replace(history=jnp.append(response.history, jnp.ones((), response.history.dtype)))


def damping_ratio(restitution: ArrayLike) -> Array:
    log = jnp.log(restitution)
    return -log / jnp.sqrt(np.pi**2 + log * log)


def _inverse_fit() -> list[float]:
    """beta t / (1 - t) as a polynomial in t = sqrt(e). It runs smoothly from 1/2 to 2/pi."""
    beta = np.geomspace(1e-3, 1e2, 400) + 0j  # above 1, both the arccosine and the root are imaginary
    t = np.exp(-beta.real * np.abs(np.arccos(beta) / np.sqrt(1 - beta * beta)))
    return np.polyfit(t, beta.real * t / (1 - t), 8).tolist()


_INVERSE = _inverse_fit()


def pushing_damping_ratio(restitution: Parameter) -> Parameter:
    """The beta of an impact that ends when its force reaches zero. It gives e within 0.03%."""
    t = restitution**0.5
    total: Parameter = _INVERSE[0]
    for term in _INVERSE[1:]:
        total = total * t + term
    return total * (1 - t) / t
