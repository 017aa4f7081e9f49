"""A system's walls as tables, so that a kernel's size does not depend on how many there are."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry import twofold
from pallas_sim.geometry.distances import NEAREST, Nearest, from_face
from pallas_sim.geometry.quaternions import rotation
from pallas_sim.geometry.twofold import Twofold, exactly
from pallas_sim.geometry.vectors import dot, matvec, spin_cross, spin_shape
from pallas_sim.geometry.walls.schedules import Schedule
from pallas_sim.geometry.walls.shapes import Mesh, Wall
from pallas_sim.kernels import builtin_kernel, row
from pallas_sim.pytree import Struct, static

_NEVER = 1e30  # a time


class Estimate(NamedTuple):
    """Of a nearest point, in plain float32."""

    nearest: Nearest
    error: Array  # of its distance, typically

    @classmethod
    def of(cls, nearest: Nearest, *lengths: Array) -> "Estimate":
        """If it was worked out from these lengths."""
        largest = jnp.stack([jnp.abs(x).sum() for x in lengths]).max()
        return cls(nearest=nearest, error=lax.stop_gradient(2 * np.finfo(largest.dtype).eps * largest))

    @property
    def at_least(self) -> Array:
        return lax.stop_gradient(self.nearest.distance.high) - 8 * self.error


class Parts(Struct):
    """All the surfaces of one kind."""

    point: Twofold  # (parts, d)
    axes: Twofold  # (parts, axes, d), of unit length once posed
    size: Twofold  # (parts, sizes)
    wall: Array  # (parts,) the wall that each belongs to
    kind: str = static()

    def nearest(self, k: Array, r: Twofold) -> Nearest:
        part = row(self, k)
        return NEAREST[self.kind](r - part.point, part.axes, part.size)

    def estimate(self, k: Array, r: Twofold) -> Estimate:
        """Its error grows with the size of the surface, but not with the distance from the origin."""
        part = row(self, k)
        x = r.high - part.point.high
        if r.low is not None and part.point.low is not None:
            x += r.low - part.point.low
        lengths = part.size.high[:-1] if self.kind in ("tube", "band") else part.size.high  # less the side
        return Estimate.of(NEAREST[self.kind](Twofold(x), part.axes.rough(), part.size.rough()), x, lengths)


class Faces(Struct):
    """All meshes as one, so that a seam between two of them is like any other."""

    vertices: Twofold  # (vertices, d)
    corners: Array  # (faces, d) int32
    wall: Array  # (faces,)
    wall_of_vertex: Array  # (vertices,)
    active: Array | None = None  # (walls,) as in `Walls`

    def is_on(self, k: Array) -> Array | bool:
        return True if self.active is None else row(self.active, row(self.wall, k))

    def corners_of(self, k: Array) -> Twofold:
        return twofold.stack([row(self.vertices, j) for j in row(self.corners, k)])

    def nearest(self, k: Array, r: Twofold) -> Nearest:
        return from_face(r, self.corners_of(k))[0]

    def estimate(self, k: Array, r: Twofold) -> Estimate:
        corners = self.corners_of(k)
        return Estimate.of(from_face(r.rough(), corners.rough())[0], r.high, *corners.high)


class Pose(Struct):
    """Where each wall has gone: it has turned about its pivot, and then shifted."""

    shift: Twofold  # (walls, d)
    turn: Twofold  # (walls, 4) quaternions
    lag: Array | None = None  # (walls, travel_size) behind their schedules; None follows every rounding


class Switches(NamedTuple):
    allowed: Array  # (walls,) bool
    on_at: Twofold  # (walls,)
    off_at: Twofold


class Walls(Struct):
    """`motion.at_time` gives those of one instant."""

    parts: tuple[Parts, ...]
    faces: Faces | None
    pivot: Twofold  # (walls, d)
    velocity: Twofold | None  # (walls, d); None if no wall moves
    omega: Array | None
    material: Array | None  # (walls,); None if all are 0
    surface_velocity: Array | None = None  # (walls, d); None if no surface slides
    surface_omega: Array | None = None
    motions: tuple[tuple[Schedule, ...], ...] = ()  # for each wall, if any has one
    switches: Switches | None = None
    active: Array | None = None  # (walls,) by those, at one instant

    def __len__(self) -> int:
        return len(self.pivot.high)

    @property
    def part_count(self) -> int:
        return sum(len(parts.wall) for parts in self.parts)

    def is_on(self, wall: Array) -> Array | bool:
        return True if self.active is None else row(self.active, wall)

    def surface_motion(self, wall: Array, arm: Array, normal: Array) -> tuple[Array, Array]:
        """The velocity and spin of a wall's surface, at `arm` from its pivot where it has this normal."""
        velocity, omega = jnp.zeros_like(arm), jnp.zeros(spin_shape(len(arm)), arm.dtype)
        if self.velocity is not None:
            omega = row(self.omega, wall)
            velocity = row(self.velocity.high, wall) + spin_cross(omega, arm)
        if self.surface_velocity is not None:
            circling = row(self.surface_omega, wall)
            sliding = row(self.surface_velocity, wall) + spin_cross(circling, arm)
            velocity, omega = velocity + sliding - dot(sliding, normal) * normal, omega + circling
        return velocity, omega

    def velocity_at(self, wall: Array, point: Twofold, normal: Array) -> Array:
        """Of a wall's surface."""
        return self.surface_motion(wall, (point - row(self.pivot, wall)).high, normal)[0]

    def _with_surfaces_turned(self, turn: Array) -> "Walls":
        if self.surface_velocity is None or self.surface_omega is None:
            return self
        matrix = jax.vmap(lambda quat: rotation(quat, self.pivot.high.shape[1]))(turn)
        omega = self.surface_omega if self.surface_omega.ndim == 1 else matvec(matrix, self.surface_omega)
        return self.replace(surface_velocity=matvec(matrix, self.surface_velocity), surface_omega=omega)

    def posed(self, pose: Pose) -> "Walls":
        """The walls in their places. All of their points and directions pass through one kernel."""
        points = [(self.pivot, jnp.arange(len(self), dtype=jnp.int32))]
        points += [(parts.point, parts.wall) for parts in self.parts]
        points += [(self.faces.vertices, self.faces.wall_of_vertex)] if self.faces else []
        directions = [(parts.axes, jnp.repeat(parts.wall, parts.axes.high.shape[1])) for parts in self.parts]
        tables, owners = zip(*points, *directions)

        vectors = twofold.concatenate([table.reshape(len(wall), -1) for table, wall in zip(tables, owners)])
        ends = np.cumsum([len(wall) for wall in owners])
        is_point = jnp.arange(ends[-1]) < ends[len(points) - 1]
        vectors = _pose(vectors, jnp.concatenate(owners), is_point, self.pivot, pose.replace(lag=None))
        posed = [
            vectors[end - len(wall) : end].reshape(*table.high.shape)
            for table, wall, end in zip(tables, owners, ends)
        ]

        pivot, *points = posed[: len(points)]
        all_axes = posed[len(points) + 1 :]
        return self._with_surfaces_turned(pose.turn.high).replace(
            pivot=pivot,
            parts=tuple(
                p.replace(point=point, axes=axes) for p, point, axes in zip(self.parts, points, all_axes)
            ),
            faces=self.faces and self.faces.replace(vertices=points[-1]),
        )


def _posed_vector(vector: Twofold, wall: Array, is_point: Array, pivots: Twofold, poses: Pose) -> Twofold:
    pivot, pose = row(pivots, wall), row(poses, wall)
    turned = twofold.rotate(pose.turn, twofold.where(is_point, vector - pivot, vector))
    return lax.cond(is_point, lambda: turned + pivot + pose.shift, lambda: twofold.unit(turned))


_pose = builtin_kernel(_posed_vector, (0, 0, 0, None, None))


def tabulated(walls: Sequence[Wall]) -> Walls | None:
    """The tables of the walls as they were described. Distances can be taken once they are `posed`."""
    if not walls:
        return None
    walls = [wall._completed() for wall in walls]
    pivot = twofold.stack([wall._pivot() for wall in walls])
    still = jnp.zeros_like(pivot.high[0])
    upright = jnp.zeros(spin_shape(len(still)), still.dtype)
    material = np.array([wall.material for wall in walls], np.int32)
    moves, slides = any(wall._moves for wall in walls), _any_has(walls, "surface_velocity", "surface_omega")
    return Walls(
        parts=_parts(walls),
        faces=_faces(walls),
        pivot=pivot,
        velocity=column(walls, "velocity", still) if moves else None,
        omega=column(walls, "omega", upright).high if moves else None,
        material=jnp.array(material) if material.any() else None,
        surface_velocity=column(walls, "surface_velocity", still).high if slides else None,
        surface_omega=column(walls, "surface_omega", upright).high if slides else None,
        motions=tuple(wall._motions for wall in walls) if _any_has(walls, "motion") else (),
        switches=_switches(walls, still[0]) if _any_has(walls, "active", "on_at", "off_at") else None,
    )


def _any_has(walls: Sequence[Wall], *names: str) -> bool:
    return any(getattr(wall, name) is not None for wall in walls for name in names)


def column(walls: Sequence[Wall], name: str, default: Array) -> Twofold:
    """One field of all walls."""
    return twofold.stack(
        [exactly(default) if getattr(x, name, None) is None else x._completed()._precise(name) for x in walls]
    )


def _switches(walls: Sequence[Wall], zero: Array) -> Switches:
    return Switches(
        allowed=jnp.stack(
            [jnp.asarray(True if wall.active is None else wall.active, bool) for wall in walls]
        ),
        on_at=column(walls, "on_at", zero - _NEVER),
        off_at=column(walls, "off_at", zero + _NEVER),
    )


def clearance(walls: Walls, r: Twofold) -> Array:
    """From a point to the nearest wall that is on, by trying every surface; negative inside a solid."""

    def least_of(table: Parts | Faces, least: Array) -> Array:
        def attempt(k: Array, least: Array) -> Array:
            return lax.cond(
                (table.estimate(k, r).at_least < least) & walls.is_on(row(table.wall, k)),
                lambda: jnp.minimum(least, table.nearest(k, r).distance.high),
                lambda: least,
            )

        return lax.fori_loop(0, len(table.wall), attempt, least)

    least = jnp.asarray(np.inf, r.high.dtype)
    for parts in walls.parts:
        least = least_of(parts, least)
    return least_of(walls.faces, least) if walls.faces else least


def _parts(walls: Sequence[Wall]) -> tuple[Parts, ...]:
    every = [(k, part) for k, wall in enumerate(walls) for part in wall._parts()]
    tables = []
    for kind in NEAREST:
        if found := [(k, part) for k, part in every if part.kind == kind]:
            owners, parts = zip(*found)
            table = Parts(
                point=twofold.stack([part.point for part in parts]),
                axes=twofold.stack([twofold.stack(part.axes) for part in parts]),
                size=twofold.stack([twofold.stack(part.size) for part in parts]),
                wall=jnp.array(owners, jnp.int32),
                kind=kind,
            )
            tables.append(table)
    return tuple(tables)


def _faces(walls: Sequence[Wall]) -> Faces | None:
    if not (meshes := {k: wall for k, wall in enumerate(walls) if isinstance(wall, Mesh)}):
        return None
    sizes = [len(mesh.vertices) for mesh in meshes.values()]
    return Faces(
        vertices=twofold.concatenate([mesh._precise("vertices") for mesh in meshes.values()]),
        corners=jnp.concatenate([mesh.faces + sum(sizes[:k]) for k, mesh in enumerate(meshes.values())]),
        wall=jnp.concatenate([jnp.full(len(mesh.faces), k, jnp.int32) for k, mesh in meshes.items()]),
        wall_of_vertex=jnp.concatenate([jnp.full(size, k, jnp.int32) for k, size in zip(meshes, sizes)]),
    )
