"""Fast simulation in JAX, on Pallas kernels that run on CPUs and GPUs."""

from pallas_sim.health import SimulationError, check

__all__ = ["SimulationError", "check"]
