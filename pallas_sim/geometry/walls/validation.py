"""Whether walls make sense. Shapes and combinations are checked under jit too, and values where known."""

import warnings
from collections.abc import Sequence

import numpy as np

from pallas_sim import checks
from pallas_sim.geometry.walls.shapes import Mesh, Plane, Wall

_RANGES = {
    **dict.fromkeys(("mass", "area", "max_speed"), checks.POSITIVE),
    **dict.fromkeys(("archard", "finnie"), checks.NOT_NEGATIVE),
}
_ALONG = 0.99  # of a surface velocity, at least, must lie along some part of the surface


def as_walls(walls: Wall | Sequence[Wall]) -> tuple[Wall, ...]:
    walls = (walls,) if isinstance(walls, Wall) else tuple(walls)
    if not all(isinstance(wall, Wall) for wall in walls):
        raise TypeError("walls must be a sequence of particles.Plane, Box, Cylinder, Cone or Mesh")
    return tuple(wall._as_arrays() for wall in walls)


def check_shapes(name: str, wall: Wall, dim: int) -> None:
    for field, value in wall._numbers().items():
        if value is not None:
            shape = wall._shapes(dim).get(field, ())
            reason = f"the simulation is in {dim}D" if shape or "omega" in field else "it is one value"
            checks.require_shape(f"{name}.{field}", value, shape, reason)
    checks.require_count(f"{name}.material", wall.material, 0)
    for motion in wall._motions:
        motion._check_shapes(f"{name}.motion", dim)
    _check_loading(name, wall, dim)


def _check_loading(name: str, wall: Wall, dim: int) -> None:
    if wall.free is not None:
        checks.require_shape(f"{name}.free", wall.free, (dim,), "it is True or False for each axis")
        checks.flags(f"{name}.free", wall.free)
        if not wall._is_loaded:
            raise ValueError(f"{name}.free needs a mass, a force or a stress to move the wall")
    if wall.max_speed is not None and (wall.mass is not None or not wall._is_loaded):
        raise ValueError(f"{name}.max_speed is for a wall that holds a force or a stress, and has no mass")


def check_values(name: str, wall: Wall) -> None:
    wall._check_values(name)
    for field, rule in _RANGES.items():
        if (value := getattr(wall, field, None)) is not None:
            checks.require(f"{name}.{field}", value, *rule)
    for motion in wall._motions:
        motion._check_values(f"{name}.motion")
    if checks.is_traced(wall):
        return
    if wall.force is not None and wall.mass is None and wall.free is None and not isinstance(wall, Plane):
        checks.require_direction(f"{name}.force", wall.force, "the way that the wall moves, or `free` say so")
    if problem := _crossing_belt(wall) or _retreating_piston(wall):
        warnings.warn(f"{name}.{problem}", stacklevel=4)


def _normals(wall: Wall) -> np.ndarray | None:
    """Of any length, if the wall consists of flat pieces that need not enclose anything."""
    if isinstance(wall, Plane):
        return np.asarray(wall.normal, float)[None]
    if not isinstance(wall, Mesh):
        return None
    corners = np.asarray(wall.vertices, float)[np.asarray(wall.faces)]
    edges = corners[:, 1:] - corners[:, :1]
    return np.cross(edges[:, 0], edges[:, 1]) if edges.shape[1] == 2 else edges[:, 0, ::-1] * [1, -1]


def _crossing_belt(wall: Wall) -> str | None:
    if wall.surface_velocity is None or (normals := _normals(wall)) is None:
        return None
    velocity, lengths = np.asarray(wall.surface_velocity, float), np.linalg.norm(normals, axis=1)
    speed = np.linalg.norm(velocity)
    across = (np.abs(normals @ velocity)[lengths > 0] / lengths[lengths > 0]).min(initial=speed)
    if (along := np.sqrt(speed**2 - across**2)) >= _ALONG * speed:
        return None
    return (
        f"surface_velocity points across the wall, so of its {speed:.3g} only {along:.3g} moves the surface; "
        "give it along the belt, or use `velocity` to move the wall itself"
    )


def _retreating_piston(wall: Wall) -> str | None:
    if not isinstance(wall, Plane) or wall.mass is not None or not wall._is_loaded:
        return None
    pushes = {
        "stress": wall.stress,
        "force": np.dot(wall.force, wall.normal) if np.ndim(wall.force) else wall.force,
    }
    given = {field: push for field, push in pushes.items() if push is not None}
    if any(np.asarray(push) >= 0 for push in given.values()):
        return None
    return (
        f"{next(iter(given))} pulls the wall away from the grains, so it will not stop unless they stick to "
        "it; a push is along the wall's normal"
    )
