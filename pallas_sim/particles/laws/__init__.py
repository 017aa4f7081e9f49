"""Contact laws. A law is a callable pytree from a `Contact` to a force, a new history and a torque."""

from pallas_sim.particles.laws.base import BuiltIn, Contact, Law, Response, extent, history_size, respond
from pallas_sim.particles.laws.cohesion import DMT, JKR, WCA, LennardJones
from pallas_sim.particles.laws.elastic import HISTORIES, Hertz, Hooke

__all__ = [
    "DMT",
    "HISTORIES",
    "JKR",
    "WCA",
    "BuiltIn",
    "Contact",
    "Hertz",
    "Hooke",
    "Law",
    "LennardJones",
    "Response",
    "extent",
    "history_size",
    "respond",
]
