"""Batched articulated rigid bodies, with MuJoCo's model, names and conventions."""

from pallas_sim.rigid.api import forward, inverse, linearize, mass_matrix, solve_mass, step
from pallas_sim.rigid.custom import add_force, set_actuator
from pallas_sim.rigid.data import Data
from pallas_sim.rigid.loading import load, read_urdf
from pallas_sim.rigid.mjdata import from_mujoco, to_mujoco
from pallas_sim.rigid.planning import clearance, forward_kinematics, inverse_kinematics, jacobian
from pallas_sim.rigid.state import State, make_state, reset
from pallas_sim.rigid.system import System

__all__ = [
    "Data",
    "State",
    "System",
    "add_force",
    "clearance",
    "forward",
    "forward_kinematics",
    "from_mujoco",
    "inverse",
    "inverse_kinematics",
    "jacobian",
    "linearize",
    "load",
    "make_state",
    "mass_matrix",
    "read_urdf",
    "reset",
    "set_actuator",
    "solve_mass",
    "step",
    "to_mujoco",
]
