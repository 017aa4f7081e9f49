"""The kernel layer. It knows no physics."""

from pallas_sim.kernels import batching as _batching  # noqa: F401  (registers the vmap rule)
from pallas_sim.kernels import derivatives as _derivatives  # noqa: F401  (and those of jvp and grad)
from pallas_sim.kernels.backends import backend
from pallas_sim.kernels.blocks.call import pallas_call
from pallas_sim.kernels.cache.entries import cache_info
from pallas_sim.kernels.item_kernel import builtin_kernel, kernel
from pallas_sim.kernels.layouts import Packed, pack, unpack

__all__ = ["Packed", "backend", "builtin_kernel", "cache_info", "kernel", "pack", "pallas_call", "unpack"]
