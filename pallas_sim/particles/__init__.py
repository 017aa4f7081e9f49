"""Granular matter: spheres in 3D and discs in 2D, with rotation, friction and plane walls."""

from pallas_sim.io.lammps_data import read
from pallas_sim.particles.create import make_state, make_system
from pallas_sim.particles.laws import Contact, Hertz, Hooke, Law
from pallas_sim.particles.stepping import step
from pallas_sim.particles.types import Plane, State, System

__all__ = [
    "Contact",
    "Hertz",
    "Hooke",
    "Law",
    "Plane",
    "State",
    "System",
    "make_state",
    "make_system",
    "read",
    "step",
]
