"""Robots in a medium, coupled both ways: resistive ground, grains or a continuum."""

from pallas_sim.coupling.fitting import fit_ground
from pallas_sim.coupling.ground.soil import RFT
from pallas_sim.coupling.setup import make_state, make_system, reset
from pallas_sim.coupling.stepping import forward, step, step_with_data
from pallas_sim.coupling.types import State, System

__all__ = [
    "RFT",
    "State",
    "System",
    "fit_ground",
    "forward",
    "make_state",
    "make_system",
    "reset",
    "step",
    "step_with_data",
]
