"""One system across devices: each owns a slab, and holds ghosts of the grains just beyond its faces."""
