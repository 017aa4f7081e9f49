"""CasADi functions as batched, differentiable kernels. CasADi itself is imported on first use."""

from pallas_sim.casadi.function import Function, from_casadi
from pallas_sim.casadi.registry import Registry

__all__ = ["Function", "Registry", "from_casadi"]
