"""Scene files: a granular simulation described in TOML. docs/scenes.md has the keys."""

from pallas_sim.io.scene.reading import Scene, read_scene

__all__ = ["Scene", "read_scene"]
