"""Fast simulation in JAX, on Pallas kernels that run on CPUs and GPUs."""

from pallas_sim import casadi as casadi
from pallas_sim.casadi import from_casadi
from pallas_sim.convert import to_numpy, to_torch
from pallas_sim.dispatching import dispatch
from pallas_sim.health import SimulationError, check
from pallas_sim.kernels import backend, cache_info, kernel, pack, pallas_call, unpack
from pallas_sim.running import Interrupted, rollout
from pallas_sim.saving import load, save

__all__ = [
    "Interrupted",
    "SimulationError",
    "backend",
    "cache_info",
    "check",
    "dispatch",
    "from_casadi",
    "kernel",
    "load",
    "pack",
    "pallas_call",
    "rollout",
    "save",
    "to_numpy",
    "to_torch",
    "unpack",
]
