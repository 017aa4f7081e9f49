"""CasADi functions as batched, differentiable kernels. CasADi itself is imported on first use."""

from pallas_sim.casadi.function import Function, from_casadi
from pallas_sim.casadi.manifest import Manifest, Port
from pallas_sim.casadi.registry import Registry

__all__ = ["Function", "Manifest", "Port", "Registry", "from_casadi"]
