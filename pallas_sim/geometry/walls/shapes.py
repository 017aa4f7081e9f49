"""The walls that a user describes, and the simple parts that each consists of."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from pallas_sim import checks
from pallas_sim.geometry import twofold
from pallas_sim.geometry.digits import Lows, Precise, in_two_parts
from pallas_sim.geometry.twofold import Twofold, exactly
from pallas_sim.geometry.vectors import perpendicular, spin_shape, unit_or
from pallas_sim.pytree import Struct, static


class Part(NamedTuple):
    """A surface with one point nearest to any grain. `geometry/distances.py` gives each kind's meaning."""

    kind: str
    point: Twofold  # (d,)
    axes: list[Twofold]  # each (d,), of any length
    size: list[Twofold]


class Wall(Struct, Precise):
    """What all walls share. Each is infinitely heavy, and moves on from where it is described.

    Attributes:
        velocity: (dim,) of the pivot, in m/s.
        omega: (3,), or a number in 2D: the angular velocity about the pivot, in rad/s.
        pivot: (dim,) the point that the wall turns about and that torques refer to, in m.
        material: the wall's index into the law's parameters.
        fields: values at which it holds any of the system's `fields`, such as {"temperature": 400.0}.
    """

    velocity: Any = dataclasses.field(default=None, kw_only=True)
    omega: Any = dataclasses.field(default=None, kw_only=True)
    pivot: Any = dataclasses.field(default=None, kw_only=True)
    material: int = static(default=0, kw_only=True)
    fields: Any = dataclasses.field(default=None, kw_only=True)
    _low: Lows | None = dataclasses.field(default=None, kw_only=True)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        changed = super().replace(**changes)
        if self._low is None:  # its numbers are still as they were given
            return changed
        names = [name for name in changes if name in self._numbers() and name != "faces"]
        return changed._with_precise(
            **{
                name: None if changes[name] is None else self._succeeding(name, changes[name])
                for name in names
            }
        )

    def _center(self) -> Twofold:
        """The pivot, if none is given."""
        return self._precise("point")

    def _pivot(self) -> Twofold:
        return self._center() if self.pivot is None else self._precise("pivot")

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
        names = [field.name for field in fields if not field.metadata.get("static") and field.name != "_low"]
        return {name: getattr(self, name) for name in names if name != "fields"}

    def _precise_fields(self) -> tuple[str, ...]:
        return tuple(name for name, x in self._numbers().items() if x is not None and name != "faces")

    def _as_arrays(self) -> Self:
        numbers = {}
        for name in self._precise_fields():
            given = self._as_given(name)
            checks.require_not_flags(name, given.high)
            numbers[name] = in_two_parts(name, given.high if given.low is None else given)
        return Struct.replace(self._with_precise(**numbers), fields=_held(self.fields))

    def _constant(self, value: Any) -> Twofold:
        return exactly(jnp.asarray(value, getattr(self, self._precise_fields()[0]).dtype))


def _held(fields: Any) -> dict[str, jax.Array] | None:
    if not isinstance(fields, Mapping | None):
        raise TypeError(
            f"a wall's fields is {fields!r:.60} but must be a dict, such as {{'temperature': 400.0}}"
        )
    return {name: checks.quantity(f"fields[{name!r}]", x) for name, x in (fields or {}).items()} or None


def _axis_and_another(axis: Twofold) -> list[Twofold]:
    """In 3D the second serves only for a point on the first, so it needs no low part."""
    if len(axis.high) == 2:
        return [axis, twofold.stack([axis[1], -axis[0]])]
    return [axis, exactly(perpendicular(unit_or(axis.high, 0)[0]))]


class Plane(Wall):
    """A flat wall that fills the half-space behind it. In 2D it is a line.

    Attributes:
        point: (dim,) any point of the wall, in m.
        normal: (dim,) points from the wall towards the grains; of any length.
        velocity: (dim,) of the pivot, in m/s.
        omega: (3,), or a number in 2D: the angular velocity about the pivot, in rad/s.
        pivot: (dim,) the point that the wall turns about and that torques refer to, in m; `point` by default.
        material: the wall's index into the law's parameters.
        fields: values at which it holds any of the system's `fields`, such as {"temperature": 400.0}.
    """

    point: Any
    normal: Any

    def _parts(self) -> list[Part]:
        return [Part("plane", point=self._center(), axes=[self._precise("normal")], size=[self._constant(0)])]

    def _check_values(self, name: str) -> None:
        checks.require_direction(f"{name}.normal", self.normal, "from the wall towards the grains")


class Box(Wall):
    """A box between two corners: a closed container or, with `inside=False`, a solid obstacle.

    Attributes:
        lower: (dim,) the corner with the least coordinates, in m.
        upper: (dim,) the opposite corner, in m.
        inside: whether the grains are inside the box.
        velocity: (dim,) of the pivot, in m/s.
        omega: (3,), or a number in 2D: the angular velocity about the pivot, in rad/s.
        pivot: (dim,) the point that the wall turns about and that torques refer to, in m; by default the
            middle of the box.
        material: the wall's index into the law's parameters.
        fields: values at which it holds any of the system's `fields`, such as {"temperature": 400.0}.
    """

    lower: Any
    upper: Any
    inside: bool = static(default=True)

    def _center(self) -> Twofold:
        return (self._precise("lower") + self._precise("upper")).scaled(0.5)

    def _parts(self) -> list[Part]:
        lower, upper = self._precise("lower"), self._precise("upper")
        axes = list(self._constant(np.eye(len(self.lower))))
        if not self.inside:
            return [Part("block", point=self._center(), axes=axes, size=list((upper - lower).scaled(0.5)))]
        sides = [(lower, axis) for axis in axes] + [(upper, -axis) for axis in axes]
        return [
            Part("plane", point=corner, axes=[normal], size=[self._constant(0)]) for corner, normal in sides
        ]

    def _check_values(self, name: str) -> None:
        checks.flag(f"{name}.inside", self.inside)
        sides = self._precise("upper") - self._precise("lower")
        checks.require(f"({name}.upper - {name}.lower)", sides.high, *checks.POSITIVE)


class Cylinder(Wall):
    """A drum or, with `inside=False`, a solid rod. In 2D it is a circle, without an axis or a length.

    Attributes:
        point: (dim,) its centre, in m.
        radius: in m.
        axis: (3,) its direction, of any length; z by default.
        length: between its two flat ends, in m. Without it, the cylinder is endless.
        inside: whether the grains are inside the cylinder.
        velocity: (dim,) of the pivot, in m/s.
        omega: (3,), or a number in 2D: the angular velocity about the pivot, in rad/s.
        pivot: (dim,) the point that the wall turns about and that torques refer to, in m; `point` by default.
        material: the wall's index into the law's parameters.
        fields: values at which it holds any of the system's `fields`, such as {"temperature": 400.0}.
    """

    point: Any
    radius: Any
    axis: Any = None
    length: Any = None
    inside: bool = static(default=True)

    def _parts(self) -> list[Part]:
        center, radius = self._center(), self._precise("radius")
        if len(self.point) == 2:
            axes = list(self._constant([[0, 0], [1, 0]]))  # a circle's axis has no part in its plane
        else:
            axes = _axis_and_another(
                self._constant([0, 0, 1]) if self.axis is None else self._precise("axis")
            )
        side = Part("tube", point=center, axes=axes, size=[radius, self._constant(-1 if self.inside else 1)])
        if self.length is None:
            return [side]
        half = self._precise("length").scaled(0.5)
        if not self.inside:
            return [Part("rod", point=center, axes=axes, size=[radius, half])]
        return [side, *(Part("plane", point=center, axes=[end], size=[half]) for end in (axes[0], -axes[0]))]

    def _check_values(self, name: str) -> None:
        if len(self.point) == 2 and not (self.axis is None and self.length is None):
            raise ValueError(
                f"{name} is a circle in 2D, so leave out its axis and length; a Cone makes a channel"
            )
        checks.flag(f"{name}.inside", self.inside)
        checks.require(f"{name}.radius", self.radius, *checks.POSITIVE)
        checks.require(f"{name}.length", 1 if self.length is None else self.length, *checks.POSITIVE)
        checks.require_direction(f"{name}.axis", self.axis, "along the cylinder")


class Cone(Wall):
    """A thin shell between two circles, open at both ends, that grains touch from either side.

    Equal radii make a pipe, and a length of zero a plate with a hole. In 2D it is two line segments.

    Attributes:
        point: (dim,) the centre of the first circle, in m.
        axis: (dim,) points towards the second circle; of any length.
        length: from one circle to the other, in m.
        radius: of the first circle, in m.
        end_radius: of the second circle, in m.
        velocity: (dim,) of the pivot, in m/s.
        omega: (3,), or a number in 2D: the angular velocity about the pivot, in rad/s.
        pivot: (dim,) the point that the wall turns about and that torques refer to, in m; `point` by default.
        material: the wall's index into the law's parameters.
        fields: values at which it holds any of the system's `fields`, such as {"temperature": 400.0}.
    """

    point: Any
    axis: Any
    length: Any
    radius: Any
    end_radius: Any

    def _parts(self) -> list[Part]:
        axes = _axis_and_another(self._precise("axis"))

        def band(side: int) -> Part:
            radii = [self._precise(name).scaled(side) for name in ("radius", "end_radius")]
            size = [self._precise("length"), *radii, self._constant(side)]
            return Part("band", point=self._center(), axes=axes, size=size)

        # A grain that is too large to pass also touches the side across the axis.
        return [band(1), band(-1)]

    def _check_values(self, name: str) -> None:
        checks.require_direction(f"{name}.axis", self.axis, "from the first circle to the second")
        for field in ("length", "radius", "end_radius"):
            checks.require(f"{name}.{field}", getattr(self, field), *checks.NOT_NEGATIVE)
        slant = self.length + jnp.abs(self.radius - self.end_radius)
        checks.require(f"{name}.length", slant, lambda x: x > 0, "positive if the two radii are equal")


class Mesh(Wall):
    """Triangles, or line segments in 2D, that grains touch from either side.

    Attributes:
        vertices: (vertices, dim) in m.
        faces: (faces, dim) the indices of each face's vertices, from 0.
        velocity: (dim,) of the pivot, in m/s.
        omega: (3,), or a number in 2D: the angular velocity about the pivot, in rad/s.
        pivot: (dim,) the point that the wall turns about and that torques refer to, in m; by default the
            origin.
        material: the wall's index into the law's parameters.
        fields: values at which it holds any of the system's `fields`, such as {"temperature": 400.0}.
    """

    vertices: Any
    faces: Any

    def _center(self) -> Twofold:
        return jax.tree.map(jnp.zeros_like, self._precise("vertices")[0])

    def _as_arrays(self) -> Self:
        return super()._as_arrays().replace(faces=checks.numbers("faces", self.faces, jnp.int32))

    def _shapes(self, dim: int) -> dict[str, tuple[int, ...]]:
        tables = {name: (*np.shape(getattr(self, name))[:1], dim) for name in ("vertices", "faces")}
        return Wall._shapes(self, dim) | tables

    def _check_values(self, name: str) -> None:
        if not (count := len(self.vertices)) or not len(self.faces):
            raise ValueError(f"{name} is an empty mesh; give it at least one face")
        rule = f"the index of a vertex, from 0 to {count - 1}"
        checks.require(f"{name}.faces", self.faces, lambda x: (x >= 0) & (x < count), rule)
