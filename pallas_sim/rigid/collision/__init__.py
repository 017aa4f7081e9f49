"""Finds where geoms touch."""

from pallas_sim.geometry.colliders.shapes import Touch
from pallas_sim.rigid.collision.contact_buffer import ContactBuffer
from pallas_sim.rigid.collision.pairs import contact_frame, pair_margin
from pallas_sim.rigid.collision.search import collide, nearest_of_each, touch_again

__all__ = [
    "ContactBuffer",
    "Touch",
    "collide",
    "contact_frame",
    "nearest_of_each",
    "pair_margin",
    "touch_again",
]
