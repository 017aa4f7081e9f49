"""Heat that flows through contacts."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from pallas_sim import checks
from pallas_sim.geometry.vectors import ratio, root
from pallas_sim.particles.laws.base import Contact, Parameter
from pallas_sim.pytree import Struct

TEMPERATURE = "temperature"


class Conduction(Struct):
    """Heat flows through every contact, and changes the field called "temperature".

    The flow is 4 a k1 k2 / (k1 + k2) times the difference in temperature, where a = sqrt(R overlap) is the
    radius of the circle of contact. Each grain is at one temperature throughout.

    Attributes:
        conductivity: k in W/(m K); one number, or one for each material.
        heat_capacity: per unit of mass, in J/(kg K); one number, or one for each material.
    """

    conductivity: Parameter
    heat_capacity: Parameter

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. Numbers become arrays, so that a new value compiles nothing."""
        return super().replace(
            **{name: checks.quantity(f"conduction.{name}", x) for name, x in changes.items()}
        )

    def _rate(self, contact: Contact) -> Array:
        """Of this grain's temperature."""
        own, other = (_of(self.conductivity, k) for k in (contact.material, contact.other_material))
        patch = root(contact.rad * jnp.maximum(contact.overlap, 0))
        conductance = 4 * patch * own * ratio(other, own + other)
        flow = conductance * (contact.other_fields[TEMPERATURE] - contact.fields[TEMPERATURE])
        return flow / (contact.own_mass * self._capacity(contact.material))

    def _capacity(self, material: Array | int) -> Array:
        return _of(self.heat_capacity, material)


def _of(parameter: Parameter, material: Array | int) -> Array:
    values = jnp.asarray(parameter)
    return values[material] if values.ndim else values
