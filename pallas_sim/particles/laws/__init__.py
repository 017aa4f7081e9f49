"""Contact laws. A law is a callable pytree from a `Contact` to a force, a new history and a torque."""

from pallas_sim.particles.laws.base import (
    BuiltIn,
    Contact,
    Law,
    Response,
    checked_rates,
    extent,
    history_size,
    respond,
    respond_with_rates,
    without_rates,
)
from pallas_sim.particles.laws.cohesion import DMT, JKR, WCA, LennardJones
from pallas_sim.particles.laws.conduction import TEMPERATURE, Conduction
from pallas_sim.particles.laws.elastic import HISTORIES, Hertz, Hooke

__all__ = [
    "DMT",
    "HISTORIES",
    "JKR",
    "TEMPERATURE",
    "WCA",
    "BuiltIn",
    "Conduction",
    "Contact",
    "Hertz",
    "Hooke",
    "Law",
    "LennardJones",
    "Response",
    "checked_rates",
    "extent",
    "history_size",
    "respond",
    "respond_with_rates",
    "without_rates",
]
