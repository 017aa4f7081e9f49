"""Finds where geoms touch."""

from pallas_sim.rigid.collision.found import Found
from pallas_sim.rigid.collision.pairs import contact_frame, default_capacity, pair_margin, pair_table
from pallas_sim.rigid.collision.search import collide, touch_again
from pallas_sim.rigid.collision.shapes import Touch

__all__ = [
    "Found",
    "Touch",
    "collide",
    "contact_frame",
    "default_capacity",
    "pair_margin",
    "pair_table",
    "touch_again",
]
