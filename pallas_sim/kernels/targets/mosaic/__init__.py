"""The Mosaic GPU back end: a flat kernel as the code of one thread, in MLIR."""

from pallas_sim.kernels.targets.mosaic.launch import launch

__all__ = ["launch"]
