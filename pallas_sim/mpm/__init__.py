"""Continua in 2D and 3D by the material point method: solids, sand, fluids and snow.

The [guide](../guide/mpm.md) introduces it. Its walls are those of `particles`.
"""

from pallas_sim.geometry.walls.shapes import Box, Cone, Cylinder, Mesh, Plane  # noqa: F401
from pallas_sim.mpm.files import write
from pallas_sim.mpm.materials import Elastic, Fluid, Material, MuI, Point, Sand, Snow
from pallas_sim.mpm.measure import WallLoads, positions, stress, suggest_dt, wall_loads
from pallas_sim.mpm.setup import fill, make_state, make_system
from pallas_sim.mpm.stepping import step
from pallas_sim.mpm.types import State, System

__all__ = [
    "Elastic",
    "Fluid",
    "Material",
    "MuI",
    "Point",
    "Sand",
    "Snow",
    "State",
    "System",
    "WallLoads",
    "fill",
    "make_state",
    "make_system",
    "positions",
    "step",
    "stress",
    "suggest_dt",
    "wall_loads",
    "write",
]
