"""The native CPU back end: a flat Pallas kernel becomes SIMD machine code that XLA calls on its threads."""

from pallas_sim.kernels.targets.cpu.launch import (
    Code,
    call,
    choose_lanes,
    generate,
    host,
    launch,
    loaded,
    parts_of_sums,
)

__all__ = ["Code", "call", "choose_lanes", "generate", "host", "launch", "loaded", "parts_of_sums"]
