"""The walls that a user describes, and the simple parts that each consists of."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.vectors import perpendicular, spin_shape, unit_or
from pallas_sim.particles import checks
from pallas_sim.pytree import Struct, static


class Part(NamedTuple):
    """A surface with one point nearest to any grain. `surfaces.py` gives the meaning for each kind."""

    kind: str
    point: Array  # (d,)
    axes: list[Array]  # unit vectors
    size: list[Array]


class Wall(Struct):
    """A wall is infinitely heavy. It starts where it is described, and moves as the state's time passes."""

    velocity: Any = dataclasses.field(default=None, kw_only=True)  # (d,) of the pivot
    omega: Any = dataclasses.field(default=None, kw_only=True)  # (3,), or a number in 2D; about the pivot
    pivot: Any = dataclasses.field(default=None, kw_only=True)  # (d,) it turns about this; torques too
    material: int = static(default=0, kw_only=True)

    def _center(self) -> Array:
        """The pivot, if none is given."""
        return self.point  # type: ignore[attr-defined]

    def _parts(self) -> list[Part]:
        return []

    def _shapes(self, dim: int) -> dict[str, tuple[int, ...]]:
        """Of the fields that are not single numbers."""
        vectors = ("velocity", "pivot", "point", "normal", "axis", "lower", "upper")
        return dict.fromkeys(vectors, (dim,)) | {"omega": spin_shape(dim)}

    def _check_values(self, name: str) -> None:
        """Refuses what describes no wall."""

    def _numbers(self) -> dict[str, Any]:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {f.name: getattr(self, f.name) for f in fields if not f.metadata.get("static")}

    def _as_arrays(self) -> Self:
        given = {name: x for name, x in self._numbers().items() if x is not None}
        kinds = {name: jnp.int32 if name == "faces" else float for name in given}
        return self.replace(**{name: checks.numbers(name, x, kinds[name]) for name, x in given.items()})


def _direction(x: Array) -> Array:
    return unit_or(x, 0)[0]


class Plane(Wall):
    """A wall that fills the half-space behind it."""

    point: Any  # (d,) on the wall
    normal: Any  # (d,) towards the grains; of any length

    def _parts(self) -> list[Part]:
        return [Part("plane", self.point, [_direction(self.normal)], [])]

    def _check_values(self, name: str) -> None:
        checks.require_direction(f"{name}.normal", self.normal, "from the wall towards the grains")


class Box(Wall):
    """A box between two corners: a closed container or, with `inside=False`, a solid obstacle."""

    lower: Any  # (d,)
    upper: Any  # (d,)
    inside: bool = static(default=True)  # where the grains are

    def _center(self) -> Array:
        return (self.lower + self.upper) / 2

    def _parts(self) -> list[Part]:
        axes = list(jnp.eye(len(self.lower), dtype=self.lower.dtype))
        if not self.inside:
            return [Part("block", self._center(), axes, list((self.upper - self.lower) / 2))]
        sides = [(self.lower, axis) for axis in axes] + [(self.upper, -axis) for axis in axes]
        return [Part("plane", corner, [normal], []) for corner, normal in sides]

    def _check_values(self, name: str) -> None:
        checks.require(f"({name}.upper - {name}.lower)", self.upper - self.lower, *checks.POSITIVE)


class Cylinder(Wall):
    """A drum or, with `inside=False`, a solid rod. In 2D it is a circle, without an axis or a length."""

    point: Any  # (d,) its centre
    radius: Any
    axis: Any = None  # (3,) z by default
    length: Any = None  # between its flat ends; without it, the cylinder is endless
    inside: bool = static(default=True)  # where the grains are

    def _parts(self) -> list[Part]:
        upwards = jnp.asarray([0, 0, 1][: len(self.point)], self.point.dtype)  # a circle's axis is zero
        axis = upwards if self.axis is None else _direction(self.axis)
        axes = [axis, perpendicular(axis) if len(axis) == 3 else jnp.eye(2, dtype=axis.dtype)[0]]
        if not self.inside and self.length is not None:
            return [Part("rod", self.point, axes, [self.radius, self.length / 2])]
        side = Part(
            "tube", self.point, axes, [self.radius, jnp.full_like(self.radius, -1 if self.inside else 1)]
        )
        ends = () if self.length is None else (axis, -axis)
        return [side, *(Part("plane", self.point - self.length / 2 * end, [end], []) for end in ends)]

    def _check_values(self, name: str) -> None:
        if len(self.point) == 2 and not (self.axis is None and self.length is None):
            raise ValueError(
                f"{name} is a circle in 2D, so leave out its axis and length; a Cone makes a channel"
            )
        checks.require(f"{name}.radius", self.radius, *checks.POSITIVE)
        checks.require(f"{name}.length", 1 if self.length is None else self.length, *checks.POSITIVE)
        checks.require_direction(f"{name}.axis", self.axis, "along the cylinder")


class Cone(Wall):
    """A thin shell between two circles, open at both ends, that grains touch from either side.

    Equal radii make a pipe, and a length of zero a plate with a hole. In 2D it is two line segments.
    """

    point: Any  # (d,) the centre of the first circle
    axis: Any  # (d,) towards the second
    length: Any
    radius: Any  # of the first circle
    end_radius: Any  # of the second

    def _parts(self) -> list[Part]:
        axis = _direction(self.axis)
        # A grain that is too large to pass also touches the side across the axis.
        sizes = [[self.length, side * self.radius, side * self.end_radius] for side in (1, -1)]
        sizes = [[*size, jnp.full_like(self.length, side)] for size, side in zip(sizes, (1, -1))]
        return [Part("band", self.point, [axis, perpendicular(axis)], size) for size in sizes]

    def _check_values(self, name: str) -> None:
        checks.require_direction(f"{name}.axis", self.axis, "from the first circle to the second")
        for field in ("length", "radius", "end_radius"):
            checks.require(f"{name}.{field}", getattr(self, field), *checks.NOT_NEGATIVE)
        slant = self.length + jnp.abs(self.radius - self.end_radius)
        checks.require(f"{name}.length", slant, lambda x: x > 0, "positive if the two radii are equal")


class Mesh(Wall):
    """Triangles, or line segments in 2D, that grains touch from either side. Its pivot is the origin."""

    vertices: Any  # (vertices, d)
    faces: Any  # (faces, d) indices of vertices, from 0

    def _center(self) -> Array:
        return jnp.zeros_like(self.vertices[0])

    def _shapes(self, dim: int) -> dict[str, tuple[int, ...]]:
        tables = {name: (*np.shape(getattr(self, name))[:1], dim) for name in ("vertices", "faces")}
        return Wall._shapes(self, dim) | tables

    def _check_values(self, name: str) -> None:
        if not (count := len(self.vertices)) or not len(self.faces):
            raise ValueError(f"{name} is an empty mesh; give it at least one face")
        rule = f"the index of a vertex, from 0 to {count - 1}"
        checks.require(f"{name}.faces", self.faces, lambda x: (x >= 0) & (x < count), rule)
