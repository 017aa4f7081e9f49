"""Batched articulated rigid bodies, with MuJoCo's model, names and conventions."""

from pallas_sim.rigid.api import forward, linearize, mass_matrix, solve_mass, step
from pallas_sim.rigid.data import Data
from pallas_sim.rigid.loading import load
from pallas_sim.rigid.state import State, make_state, reset
from pallas_sim.rigid.system import System

__all__ = [
    "Data",
    "State",
    "System",
    "forward",
    "linearize",
    "load",
    "make_state",
    "mass_matrix",
    "reset",
    "solve_mass",
    "step",
]
