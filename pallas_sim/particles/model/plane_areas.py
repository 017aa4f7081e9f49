"""The normals of a system's planes, and the areas of them that other walls and the periodic box enclose."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry import twofold
from pallas_sim.geometry.vectors import matvec
from pallas_sim.geometry.walls.areas import Sides, Tube, enclosed_area
from pallas_sim.geometry.walls.shapes import Cone, Cylinder, Mesh, Wall
from pallas_sim.geometry.walls.tables import Parts, Walls
from pallas_sim.particles.model.periodic_box import PeriodicBox


def why_no_areas(walls: Sequence[Wall]) -> str | None:
    """What may hold the grains in, and has no simple section."""
    drums = [wall for wall in walls if isinstance(wall, Cylinder) and wall.inside]
    if any(isinstance(wall, Cone | Mesh) for wall in walls):
        return "a cone or a mesh"
    if len(drums) > 1 or any(len(drum.point) == 2 for drum in drums):
        return "a circle, or more than one drum"
    return None


def _of_kind(walls: Walls, kind: str) -> Parts | None:
    return next((parts for parts in walls.parts if parts.kind == kind), None)


def _own(walls: Walls, planes: Parts, values: Array) -> Array:
    """Each wall's row of something that its planes have. It has a meaning if the wall is one plane."""
    belongs = jnp.arange(len(walls))[:, None] == planes.wall[None]
    return jnp.where(belongs[..., None], values[None], 0).sum(1)


def normals(walls: Walls) -> Array:
    """(walls, d) for posed walls."""
    if (planes := _of_kind(walls, "plane")) is None:
        return jnp.zeros_like(walls.pivot.high)
    return _own(walls, planes, planes.axes.high[:, 0])


def areas(walls: Walls, box: PeriodicBox) -> Array:
    """(walls,) for posed walls; zero where nothing encloses one."""
    if (planes := _of_kind(walls, "plane")) is None:
        return jnp.zeros_like(walls.pivot.high[:, 0])
    normal = planes.axes.high[:, 0]
    clearance = jax.vmap(twofold.dot)(box.center[None] - planes.point, planes.axes[:, 0]) + planes.size[:, 0]
    is_on = jnp.ones(len(normal), bool) if walls.active is None else walls.active[planes.wall]
    wraps = np.flatnonzero(box.periodic)
    faces, half = np.eye(len(box.periodic), dtype=normal.dtype)[wraps], box.length.high[wraps] / 2
    sides = Sides(
        normal=jnp.concatenate([jnp.where(is_on[:, None], normal, 0), faces, -faces]),
        clearance=jnp.concatenate([clearance.high, half, half]),
    )
    tube = _drum(walls, box)
    found = jax.vmap(lambda normal, gap: enclosed_area(normal, gap, sides, tube))(normal, clearance.high)
    return _own(walls, planes, found[:, None])[:, 0]


def _drum(walls: Walls, box: PeriodicBox) -> Tube | None:
    """The tube that has the grains inside it, with no radius if there is none that is on."""
    if (tubes := _of_kind(walls, "tube")) is None or len(box.periodic) == 2:
        return None
    radius, side = tubes.size.high.T
    holds = (side < 0) & (True if walls.active is None else walls.active[tubes.wall])
    columns = (tubes.point - box.center[None]).high, tubes.axes.high[:, 0], radius[:, None]
    point, axis, (radius,) = (matvec(x.T, holds.astype(x.dtype)) for x in columns)
    return Tube(point=point, axis=axis, radius=radius)
