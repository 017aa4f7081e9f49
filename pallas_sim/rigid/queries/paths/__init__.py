"""Collision-free paths: the search, the proof that a motion is free, shortening and timing."""
