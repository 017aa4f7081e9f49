"""Primitives defined by simpler ones, in plain JAX. Each takes the primitive's operands and parameters."""

from collections.abc import Callable
from typing import Any

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.compiler.rewrites import arrays, decompositions, elementwise, keys, linalg, windows

REWRITES: dict[str, Callable[..., Any]] = {
    "call_hi_primitive": compat.expand,
    **arrays.REWRITES,
    **decompositions.REWRITES,
    **elementwise.REWRITES,
    **keys.REWRITES,
    **linalg.REWRITES,
    **windows.REWRITES,
}
