"""`rollout`: many steps of any step function, with frames, controls, checkpoints and room that grows."""

from pallas_sim.running.api import rollout
from pallas_sim.running.plan import repeats
from pallas_sim.running.watching import Interrupted

__all__ = ["Interrupted", "repeats", "rollout"]
