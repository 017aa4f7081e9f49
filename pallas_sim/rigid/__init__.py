"""Batched articulated rigid bodies, with MuJoCo's model, names and conventions."""

from pallas_sim.rigid.api.calls import (
    forward,
    inverse,
    linearize,
    mass_matrix,
    solve_mass,
    step,
    step_with_data,
)
from pallas_sim.rigid.api.mjdata import from_mujoco, to_mujoco
from pallas_sim.rigid.api.paths import plan_path
from pallas_sim.rigid.api.planning import clearance, forward_kinematics, inverse_kinematics, jacobian
from pallas_sim.rigid.api.rays import cast_rays, height_scan, lidar
from pallas_sim.rigid.api.rendering import render
from pallas_sim.rigid.api.stacking import stack
from pallas_sim.rigid.api.states import make_state, reset
from pallas_sim.rigid.api.trajectories import time_path
from pallas_sim.rigid.loading.mjcf import load
from pallas_sim.rigid.loading.urdf.reading import read_urdf
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.pipeline.data import Data
from pallas_sim.rigid.queries.images import FreeCamera
from pallas_sim.rigid.smooth.custom import add_force, set_actuator

__all__ = [
    "Data",
    "FreeCamera",
    "State",
    "System",
    "add_force",
    "cast_rays",
    "clearance",
    "forward",
    "forward_kinematics",
    "from_mujoco",
    "height_scan",
    "inverse",
    "inverse_kinematics",
    "jacobian",
    "lidar",
    "linearize",
    "load",
    "make_state",
    "mass_matrix",
    "plan_path",
    "read_urdf",
    "render",
    "reset",
    "set_actuator",
    "solve_mass",
    "stack",
    "step",
    "step_with_data",
    "time_path",
    "to_mujoco",
]
