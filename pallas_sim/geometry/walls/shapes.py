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
from pallas_sim.geometry.walls.schedules import Schedule, as_schedules
from pallas_sim.pytree import Struct, static

_NOT_QUANTITIES = ("faces", "active")
_MOVING = {
    *("velocity", "omega", "surface_velocity", "surface_omega", "motion"),
    *("mass", "force", "stress", "area", "free", "max_speed", "archard", "finnie"),
}


class Part(NamedTuple):
    """A surface with one point nearest to any grain. `geometry/distances.py` gives each kind's meaning."""

    kind: str
    point: Twofold  # (d,)
    axes: list[Twofold]  # each (d,), of any length
    size: list[Twofold]


class Wall(Struct, Precise):
    """What all walls share. Each moves on from where it is described.

    Attributes:
        velocity: (dim,) of the pivot, in m/s. Along the `free` axes of a wall with a mass, that at the start.
        omega: (3,), or a number in 2D: the angular velocity about the pivot, in rad/s.
        pivot: (dim,) the point that the wall turns about and that torques refer to, in m.
        material: the wall's index into the law's parameters.
        surface_velocity: (dim,) of the surface alone, as on a belt, in m/s. Only its part along the surface
            acts. It turns with the wall.
        surface_omega: (3,), or a number in 2D: the same for a surface that circles the pivot, in rad/s.
        motion: a function of time, a `Motion`, an `Oscillation` or a `Trajectory`, or a list of them to add
            up. It adds to `velocity` and `omega`.
        active: False switches the wall off, so that grains pass through it.
        on_at: the time at which it is switched on, in s.
        off_at: the time at which it is switched off, in s. It may come before `on_at`.
        mass: in kg. The wall then moves under gravity, its `force` and the grains' load, without turning.
        force: (dim,) with which it is pushed, in N. Without a mass, it moves so that the grains bear that.
        free: a flag for each axis, true for those along which loads move it. By default a wall with a mass
            is free along all, and another only along its `force`.
        max_speed: of a wall that holds a force or a stress without a mass, in m/s; by default one that is
            slow for that load.
        fields: values at which it holds any of the system's `fields`, such as {"temperature": 400.0}.
    """

    velocity: Any = dataclasses.field(default=None, kw_only=True)
    omega: Any = dataclasses.field(default=None, kw_only=True)
    pivot: Any = dataclasses.field(default=None, kw_only=True)
    material: int = static(default=0, kw_only=True)
    fields: Any = dataclasses.field(default=None, kw_only=True)
    surface_velocity: Any = dataclasses.field(default=None, kw_only=True)
    surface_omega: Any = dataclasses.field(default=None, kw_only=True)
    motion: Any = dataclasses.field(default=None, kw_only=True)
    active: Any = dataclasses.field(default=None, kw_only=True)
    on_at: Any = dataclasses.field(default=None, kw_only=True)
    off_at: Any = dataclasses.field(default=None, kw_only=True)
    mass: Any = dataclasses.field(default=None, kw_only=True)
    force: Any = dataclasses.field(default=None, kw_only=True)
    free: Any = static(default=None, kw_only=True)
    max_speed: Any = dataclasses.field(default=None, kw_only=True)
    _low: Lows | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if isinstance(self.free, list | np.ndarray):  # a static field must have a hash
            object.__setattr__(self, "free", tuple(np.atleast_1d(self.free).tolist()))

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        changed = super().replace(**changes)
        if self._low is None:  # its numbers are still as they were given
            return changed
        names = [name for name in changes if name in self._numbers() and name not in _NOT_QUANTITIES]
        return changed._with_precise(
            **{
                name: None if changes[name] is None else self._succeeding(name, changes[name])
                for name in names
            }
        )

    @property
    def _motions(self) -> tuple[Schedule, ...]:
        return (
            () if self.motion is None else self.motion if isinstance(self.motion, tuple) else (self.motion,)
        )

    @property
    def _is_loaded(self) -> bool:
        """Whether the load on it moves it."""
        return any(getattr(self, name, None) is not None for name in ("mass", "force", "stress"))

    @property
    def _moves(self) -> bool:
        return self._is_loaded or any(x is not None for x in (self.velocity, self.omega, self.motion))

    def _at_rest(self) -> Self:
        """With nothing that moves it or its surface."""
        return self.replace(**dict.fromkeys(_MOVING & set(vars(self))))

    def _center(self) -> Twofold:
        """The pivot, if none is given."""
        return self._precise("point")

    def _pivot(self) -> Twofold:
        return self._center() if self.pivot is None else self._precise("pivot")

    def _parts(self) -> list[Part]:
        return []

    def _shapes(self, dim: int) -> dict[str, tuple[int, ...]]:
        """Of the fields that are not single numbers."""
        vectors = (
            "velocity",
            "surface_velocity",
            "force",
            "pivot",
            "point",
            "normal",
            "axis",
            "lower",
            "upper",
        )
        return dict.fromkeys(vectors, (dim,)) | dict.fromkeys(("omega", "surface_omega"), spin_shape(dim))

    def _check_values(self, name: str) -> None:
        """Refuses what describes no wall."""

    def _numbers(self) -> dict[str, Any]:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        names = [field.name for field in fields if not field.metadata.get("static")]
        return {name: getattr(self, name) for name in names if name not in ("fields", "motion", "_low")}

    def _precise_fields(self) -> tuple[str, ...]:
        return tuple(
            name for name, x in self._numbers().items() if x is not None and name not in _NOT_QUANTITIES
        )

    def _as_arrays(self) -> Self:
        numbers = {}
        for name in self._precise_fields():
            given = self._as_given(name)
            checks.require_not_flags(name, given.high)
            numbers[name] = in_two_parts(name, given.high if given.low is None else given)
        wall = Struct.replace(self._with_precise(**numbers), fields=_held(self.fields))
        if self.active is not None:
            wall = wall.replace(active=checks.numbers("active", self.active, bool))
        return wall if self.motion is None else wall.replace(motion=as_schedules(self.motion))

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

    Like every wall it can move, slide as a belt does, be switched off, have a mass or hold a force.

    Attributes:
        point: (dim,) any point of the wall, in m.
        normal: (dim,) points from the wall towards the grains; of any length.
        pivot: (dim,) the point that the wall turns about and that torques refer to, in m; `point` by default.
        force: (dim,) with which it is pushed, or a number for a push along its normal, in N. Without a mass,
            it moves so that the grains bear that.
        stress: with which it is pushed along its normal, in Pa; in N/m in 2D.
        area: on which that acts, in m^2; a length in 2D. By default it is the part of the plane that the
            other walls and the periodic box enclose, as it is at each step.
    """

    point: Any
    normal: Any
    stress: Any = dataclasses.field(default=None, kw_only=True)
    area: Any = dataclasses.field(default=None, kw_only=True)

    def _shapes(self, dim: int) -> dict[str, tuple[int, ...]]:
        return Wall._shapes(self, dim) | {"force": (dim,) if np.ndim(self.force) else ()}

    def _parts(self) -> list[Part]:
        return [Part("plane", point=self._center(), axes=[self._precise("normal")], size=[self._constant(0)])]

    def _check_values(self, name: str) -> None:
        checks.require_direction(f"{name}.normal", self.normal, "from the wall towards the grains")


class Box(Wall):
    """A box between two corners: a closed container or, with `inside=False`, a solid obstacle.

    Like every wall it can move, slide as a belt does, be switched off, have a mass or hold a force.

    Attributes:
        lower: (dim,) the corner with the least coordinates, in m.
        upper: (dim,) the opposite corner, in m.
        inside: whether the grains are inside the box.
        pivot: (dim,) the point that the wall turns about and that torques refer to, in m; by default the
            middle of the box.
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

    Like every wall it can move, slide as a belt does, be switched off, have a mass or hold a force.

    Attributes:
        point: (dim,) its centre, in m: on the axis and, with a `length`, midway between the two ends.
        radius: in m.
        axis: (3,) its direction, of any length; z by default.
        length: between its two flat ends, in m. Without it, the cylinder is endless.
        inside: whether the grains are inside the cylinder.
        pivot: (dim,) the point that the wall turns about and that torques refer to, in m; `point` by default.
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

    Like every wall it can move, slide as a belt does, be switched off, have a mass or hold a force.

    Attributes:
        point: (dim,) the centre of the first circle, in m.
        axis: (dim,) points towards the second circle; of any length.
        length: from one circle to the other, in m.
        radius: of the first circle, in m.
        end_radius: of the second circle, in m.
        pivot: (dim,) the point that the wall turns about and that torques refer to, in m; `point` by default.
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

    Like every wall it can move, slide as a belt does, be switched off, have a mass or hold a force.

    Attributes:
        vertices: (vertices, dim) in m.
        faces: (faces, dim) the indices of each face's vertices, from 0.
        pivot: (dim,) the point that the wall turns about and that torques refer to, in m; by default the
            origin.
        archard: the volume that sliding wears away, over the load and the distance, in 1/Pa: Archard's
            coefficient over the hardness.
        finnie: the volume that an impact cuts away, over m v^2 and Finnie's function of its angle, in 1/Pa.
    """

    vertices: Any
    faces: Any
    archard: Any = dataclasses.field(default=None, kw_only=True)
    finnie: Any = dataclasses.field(default=None, kw_only=True)

    @property
    def _wears(self) -> bool:
        return self.archard is not None or self.finnie is not None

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
