"""Fast simulation in JAX, on Pallas kernels that run on CPUs and GPUs."""

from pallas_sim import casadi as casadi
from pallas_sim.casadi import from_casadi
from pallas_sim.dispatching import dispatch
from pallas_sim.health import SimulationError, check
from pallas_sim.kernels import backend, cache_info, kernel, pack, pallas_call, unpack
from pallas_sim.running import rollout

__all__ = [
    "SimulationError",
    "backend",
    "cache_info",
    "check",
    "dispatch",
    "from_casadi",
    "kernel",
    "pack",
    "pallas_call",
    "rollout",
    "unpack",
]
