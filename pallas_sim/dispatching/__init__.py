"""Several implementations of one function, of which the fastest is used."""

from pallas_sim.dispatching.dispatcher import dispatch

__all__ = ["dispatch"]
