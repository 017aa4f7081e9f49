"""Where rays meet a scene of posed shapes. `docs/internals/rays.md` describes how."""

from pallas_sim.geometry.terrain import Terrain
from pallas_sim.geometry.tracing.primitives import (
    BALLS,
    BOX,
    CAPSULE,
    CYLINDER,
    ELLIPSOID,
    HFIELD,
    MESH,
    MISS,
    NOTHING,
    PLANE,
    SPHERE,
)
from pallas_sim.geometry.tracing.scene import Scene, Shapes, empty_scene, scene_of
from pallas_sim.geometry.tracing.search import Hit, first_hit, is_blocked
from pallas_sim.geometry.tracing.surfaces import Surface, surface_at
from pallas_sim.geometry.tracing.trees import Forest, ball_forest, mesh_forest

__all__ = [
    "BALLS",
    "BOX",
    "CAPSULE",
    "CYLINDER",
    "ELLIPSOID",
    "HFIELD",
    "MESH",
    "MISS",
    "NOTHING",
    "PLANE",
    "SPHERE",
    "Forest",
    "Hit",
    "Scene",
    "Shapes",
    "Surface",
    "Terrain",
    "ball_forest",
    "empty_scene",
    "first_hit",
    "is_blocked",
    "mesh_forest",
    "scene_of",
    "surface_at",
]
