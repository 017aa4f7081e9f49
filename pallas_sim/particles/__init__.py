"""Granular matter: spheres in 3D and discs in 2D, with rotation, friction, cohesion and walls."""

from pallas_sim.geometry.walls.schedules import Motion, Oscillation, Trajectory
from pallas_sim.geometry.walls.shapes import Box, Cone, Cylinder, Mesh, Plane
from pallas_sim.io.formats import read
from pallas_sim.particles.fire import minimize
from pallas_sim.particles.laws import DMT, JKR, WCA, Conduction, Contact, Hertz, Hooke, Law, LennardJones
from pallas_sim.particles.measurement.angles import drum_angle, heap_angle
from pallas_sim.particles.measurement.contact_list import contacts, coordination
from pallas_sim.particles.measurement.faces import face_loads
from pallas_sim.particles.measurement.measure import (
    box,
    energies,
    packing_fraction,
    positions,
    stress,
    wall_loads,
)
from pallas_sim.particles.measurement.profiles import profile
from pallas_sim.particles.model.flows import Meter, Sink, Source
from pallas_sim.particles.model.types import BodyForce, Bond, Langevin, State, System
from pallas_sim.particles.setup.create import make_state, make_system
from pallas_sim.particles.setup.files import read_mesh, write
from pallas_sim.particles.setup.packings import lattice, random_packing, sample_radii
from pallas_sim.particles.setup.population import bond, insert, remove
from pallas_sim.particles.setup.timestep import suggest_dt
from pallas_sim.particles.slabs.parts import join, split
from pallas_sim.particles.slabs.types import Slabs
from pallas_sim.particles.stepping import step, step_until

__all__ = [
    "DMT",
    "JKR",
    "WCA",
    "BodyForce",
    "Bond",
    "Box",
    "Conduction",
    "Cone",
    "Contact",
    "Cylinder",
    "Hertz",
    "Hooke",
    "Langevin",
    "Law",
    "LennardJones",
    "Mesh",
    "Meter",
    "Motion",
    "Oscillation",
    "Plane",
    "Sink",
    "Slabs",
    "Source",
    "State",
    "System",
    "Trajectory",
    "bond",
    "box",
    "contacts",
    "coordination",
    "drum_angle",
    "energies",
    "face_loads",
    "heap_angle",
    "insert",
    "join",
    "lattice",
    "make_state",
    "make_system",
    "minimize",
    "packing_fraction",
    "positions",
    "profile",
    "random_packing",
    "read",
    "read_mesh",
    "remove",
    "sample_radii",
    "split",
    "step",
    "step_until",
    "stress",
    "suggest_dt",
    "wall_loads",
    "write",
]
