"""Scene files: a granular simulation described in TOML. docs/guide/scenes.md has the keys."""

from pallas_sim.scenes.reading import Scene, read_scene

__all__ = ["Scene", "read_scene"]
