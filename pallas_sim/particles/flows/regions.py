"""The shapes of walls, taken as regions of space: what lies in one, and random points of one."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.vectors import matvec, perpendicular, root, unit_or
from pallas_sim.geometry.walls.shapes import Box, Cylinder, Mesh, Plane, Wall


def heights(point: Twofold, normal: Array, r: Twofold) -> Array:
    """(n,) of points over a plane."""
    return matvec((r - point[None]).high, unit_or(normal, 0)[0])


def contains(region: Wall, r: Twofold) -> Array:
    """(n,) for points (n, dim)."""
    if isinstance(region, Plane):
        return heights(region._center(), region.normal, r) < 0
    offset = (r - region._center()[None]).high
    if isinstance(region, Box):
        return (jnp.abs(offset) <= _sides(region)[None] / 2).all(1) == region.inside
    assert isinstance(region, Cylinder)
    local = matvec(_axes(region)[None], offset)
    within = (local[:, :2] ** 2).sum(1) <= region.radius**2
    if region.length is not None:
        within &= jnp.abs(local[:, 2]) <= region.length / 2
    return within == region.inside


def _sides(box: Box) -> Array:
    return (box._precise("upper") - box._precise("lower")).high


def _axes(cylinder: Cylinder) -> Array:
    """Rows of unit vectors: two across the cylinder and, in 3D, the one along it."""
    if cylinder.axis is None:
        return jnp.eye(len(cylinder.point), dtype=cylinder.point.dtype)
    along = unit_or(cylinder.axis, 0)[0]
    across = perpendicular(along)
    return jnp.stack([across, jnp.cross(along, across), along])


def _edges(mesh: Mesh) -> tuple[Twofold, Array]:
    """The first corner of each face, and (faces, dim - 1, dim) the edges that leave it."""
    corners = mesh._precise("vertices")[mesh.faces]
    return corners[:, 0], (corners[:, 1:] - corners[:, :1]).high


def areas(mesh: Mesh) -> Array:
    """Of the faces, or their lengths in 2D."""
    edges = _edges(mesh)[1]
    spanned = edges[:, 0] if edges.shape[2] == 2 else jnp.cross(edges[:, 0], edges[:, 1]) / 2
    return root((spanned**2).sum(1))


def points(region: Wall, chance: Array, margin: Array, travel: Array) -> Twofold:
    """Evenly spread points, from numbers (m, 4) that are evenly spread between 0 and 1.

    In a volume each keeps its `margin` (m,) from the faces. A mesh's have come up to `travel` (dim,) from it.
    """
    dim = len(travel)
    if isinstance(region, Mesh):
        return _on_faces(region, chance) + chance[:, 3:] * travel[None]
    if isinstance(region, Box):
        room = jnp.maximum(_sides(region)[None] - 2 * margin[:, None], 0)
        return region._center()[None] + room * (chance[:, :dim] - 0.5)
    assert isinstance(region, Cylinder)
    distance, angle = (
        jnp.maximum(region.radius - margin, 0) * jnp.sqrt(chance[:, 0]),
        2 * np.pi * chance[:, 1],
    )
    local = [distance * jnp.cos(angle), distance * jnp.sin(angle)]
    if dim == 3:
        local.append(jnp.maximum(region.length - 2 * margin, 0) * (chance[:, 2] - 0.5))
    return region._center()[None] + matvec(_axes(region).T[None], jnp.stack(local, 1))


def _on_faces(mesh: Mesh, chance: Array) -> Twofold:
    (corner, edges), running = _edges(mesh), jnp.cumsum(areas(mesh))
    face = jnp.minimum(jnp.searchsorted(running, chance[:, 2] * running[-1], side="right"), len(running) - 1)
    weights = chance[:, : edges.shape[1]]
    weights = jnp.where(weights.sum(1, keepdims=True) > 1, 1 - weights, weights)  # back into the triangle
    return corner[face] + (weights[:, :, None] * edges[face]).sum(1)


def bounds(region: Wall) -> tuple[Array, Array]:
    """The middle of an upright box round the region, and half its sides."""
    if isinstance(region, Mesh):
        lower, upper = region.vertices.min(0), region.vertices.max(0)
        return (lower + upper) / 2, (upper - lower) / 2
    if isinstance(region, Box):
        return region._center().high, _sides(region) / 2
    assert isinstance(region, Cylinder)
    axes = _axes(region)
    half = region.radius * root((axes[:2] ** 2).sum(0))
    return region.point, half if region.length is None else half + region.length / 2 * jnp.abs(axes[2])


def narrowest(region: Wall) -> Array | float:
    """The diameter of the largest grain that fits."""
    if isinstance(region, Cylinder):
        return 2 * region.radius if region.length is None else jnp.minimum(2 * region.radius, region.length)
    return _sides(region).min() if isinstance(region, Box) else np.inf


def volume(region: Wall, thickness: float) -> float:
    """On the host. A mesh is given that thickness."""
    if isinstance(region, Cylinder):
        return np.pi * float(region.radius) ** 2 * (1 if region.length is None else float(region.length))
    if isinstance(region, Box):
        return float(np.prod(np.asarray(_sides(region), float)))
    assert isinstance(region, Mesh)
    return thickness * float(np.sum(areas(region)))
