"""A system's walls as tables, so that a kernel's size does not depend on how many there are."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.distances import NEAREST, from_face
from pallas_sim.geometry.quaternions import rotation
from pallas_sim.geometry.vectors import matvec, spin_shape
from pallas_sim.kernels import row
from pallas_sim.particles.walls.shapes import Mesh, Wall
from pallas_sim.pytree import Struct, static


class Parts(Struct):
    """All the surfaces of one kind."""

    point: Array  # (parts, d)
    axes: Array  # (parts, axes, d)
    size: Array | None  # (parts, sizes)
    wall: Array  # (parts,) the wall that each belongs to
    kind: str = static()

    def nearest(self, k: Array, r: Array) -> tuple[Array, Array]:
        part = row(self, k)
        return NEAREST[self.kind](r - part.point, part.axes, part.size)


class Faces(Struct):
    """All meshes as one, so that a seam between two of them is like any other."""

    vertices: Array  # (vertices, d)
    corners: Array  # (faces, d) int32
    wall: Array  # (faces,)
    wall_of_vertex: Array  # (vertices,)

    def nearest(self, k: Array, r: Array, slack: Any = 0.0) -> tuple[Array, Array, Array]:
        return from_face(r, jnp.stack([row(self.vertices, j) for j in row(self.corners, k)]), slack)


class Walls(Struct):
    parts: tuple[Parts, ...]
    faces: Faces | None
    pivot: Array  # (walls, d)
    velocity: Array | None  # (walls, d); None if no wall moves
    omega: Array | None
    material: Array | None  # (walls,); None if all are 0

    def __len__(self) -> int:
        return len(self.pivot)

    @property
    def part_count(self) -> int:
        return sum(len(parts.wall) for parts in self.parts)

    def posed(self, shift: Array, turn: Array) -> "Walls":
        """Each wall turned about its pivot by a quaternion, and then shifted."""
        dim = self.pivot.shape[1]
        change = jax.vmap(lambda q: rotation(q, dim) - np.eye(dim, dtype=q.dtype))(turn)

        def moved(points: Array, wall: Array) -> Array:
            return points + (shift[wall] + matvec(change[wall], points - self.pivot[wall]))

        parts = tuple(
            p.replace(point=moved(p.point, p.wall), axes=p.axes + matvec(change[p.wall][:, None], p.axes))
            for p in self.parts
        )
        faces = self.faces and self.faces.replace(
            vertices=moved(self.faces.vertices, self.faces.wall_of_vertex)
        )
        return self.replace(parts=parts, faces=faces, pivot=self.pivot + shift)


def tabulated(walls: Sequence[Wall] | Walls) -> Any:
    """The tables, or () if there are no walls."""
    if isinstance(walls, Walls) or not walls:
        return walls
    pivot = jnp.stack([wall._center() if wall.pivot is None else wall.pivot for wall in walls])
    velocity = omega = None
    if any(wall.velocity is not None or wall.omega is not None for wall in walls):
        still, upright = jnp.zeros_like(pivot[0]), jnp.zeros(spin_shape(pivot.shape[1]), pivot.dtype)
        velocity = jnp.stack([still if wall.velocity is None else wall.velocity for wall in walls])
        omega = jnp.stack([upright if wall.omega is None else wall.omega for wall in walls])
    material = np.array([wall.material for wall in walls], np.int32)
    return Walls(
        _parts(walls), _faces(walls), pivot, velocity, omega, jnp.array(material) if material.any() else None
    )


def clearance(walls: Walls, r: Array) -> Array:
    """From a point to the nearest wall, by trying every surface; negative inside a solid."""
    least = jnp.asarray(np.inf, r.dtype)
    tables: list[Any] = [*walls.parts, *filter(None, [walls.faces])]
    for table in tables:
        least = lax.fori_loop(
            0, len(table.wall), lambda k, x, table=table: jnp.minimum(x, table.nearest(k, r)[1]), least
        )
    return least


def _parts(walls: Sequence[Wall]) -> tuple[Parts, ...]:
    every, tables = [(k, part) for k, wall in enumerate(walls) for part in wall._parts()], []
    for kind in NEAREST:
        if found := [(k, part) for k, part in every if part.kind == kind]:
            owners, parts = zip(*found)
            point, axes, size = (jnp.array([part[field] for part in parts]) for field in (1, 2, 3))
            tables.append(Parts(point, axes, size if size.size else None, jnp.array(owners, jnp.int32), kind))
    return tuple(tables)


def _faces(walls: Sequence[Wall]) -> Faces | None:
    if not (meshes := {k: wall for k, wall in enumerate(walls) if isinstance(wall, Mesh)}):
        return None
    sizes = [len(mesh.vertices) for mesh in meshes.values()]
    return Faces(
        jnp.concatenate([mesh.vertices for mesh in meshes.values()]),
        jnp.concatenate([mesh.faces + sum(sizes[:k]) for k, mesh in enumerate(meshes.values())]),
        jnp.concatenate([jnp.full(len(mesh.faces), k, jnp.int32) for k, mesh in meshes.items()]),
        jnp.concatenate([jnp.full(size, k, jnp.int32) for k, size in zip(meshes, sizes)]),
    )
