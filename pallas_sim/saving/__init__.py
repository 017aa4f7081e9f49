"""`save` and `load`: any pytree as an .npz archive, with its structure as JSON."""

from pallas_sim.saving.archive import load, save

__all__ = ["load", "save"]
