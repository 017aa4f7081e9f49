"""Scene files: a granular simulation described in TOML. docs/guide/scenes.md has the keys."""

from pallas_sim.scenes.reading import read_scene
from pallas_sim.scenes.scene import Scene

__all__ = ["Scene", "read_scene"]
