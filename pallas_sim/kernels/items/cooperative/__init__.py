"""Kernels in which a warp works on one item, and the splitting of an item kernel around them."""

from pallas_sim.kernels.items.cooperative.marks import together
from pallas_sim.kernels.items.cooperative.solves import CholeskySolve, TreeSolve

__all__ = ["CholeskySolve", "TreeSolve", "together"]
