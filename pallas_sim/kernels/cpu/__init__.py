"""The native CPU back end: a flat Pallas kernel becomes SIMD machine code that XLA calls on its threads."""

from pallas_sim.kernels.cpu.launch import choose_lanes, launch

__all__ = ["choose_lanes", "launch"]
