"""What every law is given and returns, and how the built-in ones mix their materials."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from pallas_sim.geometry.vectors import root, spin_shape
from pallas_sim.pytree import Struct, static

INERTIA = {2: 1 / 2, 3: 2 / 5}  # of a disc and a sphere, over m R^2

# A user may also give lists, which make_system turns into arrays.
Parameter = Array | float


class Contact(Struct):
    """What a law is given: one grain's view of something that it touches.

    The other grain of a pair calls the law too, and sees every vector negated.

    Attributes:
        normal: (dim,) unit vector from the other body towards this grain.
        overlap: () in m. It is positive, unless the law reaches across gaps.
        normal_speed: () relative velocity along the normal, in m/s; negative while approaching.
        slip: (dim,) relative velocity of the two surfaces in the tangent plane, in m/s.
        rad: () reduced radius Ri Rj / (Ri + Rj), in m; the grain's own against a wall.
        mass: () reduced mass, in kg; the grain's own against a wall or a frozen grain.
        history: the vector that the law last returned for this contact; zero at first touch.
        dt: () time since then, in s; zero where forces are evaluated without advancing.
        distance: () between the centres, or from the centre to a wall, in m.
        spin: (3,), or () in 2D: this grain's angular velocity less the other body's, in rad/s.
        material: () this grain's material, from 0.
        other_material: () the other body's material.
        fields: this grain's value of each of the system's `fields`, by name.
        other_fields: the other body's. A wall that holds no value of its own shows the grain's.
        own_rad: () this grain's radius, in m.
        own_mass: () this grain's mass, in kg; None if the system has no `fields`.
        is_wall: whether the other body is a wall. It is a Python bool, so `if` can test it.
    """

    normal: Array
    overlap: Array
    normal_speed: Array
    slip: Array
    rad: Array
    mass: Array
    history: Array
    dt: Array
    # A step always fills these. The defaults are for trying a law on a contact made by hand.
    distance: Array = None  # type: ignore[assignment]
    spin: Array = None  # type: ignore[assignment]
    material: Array | int = 0
    other_material: Array | int = 0
    fields: dict[str, Array] = dataclasses.field(default_factory=dict)
    other_fields: dict[str, Array] = dataclasses.field(default_factory=dict)
    own_rad: Array = None  # type: ignore[assignment]
    own_mass: Array = None  # type: ignore[assignment]
    is_wall: bool = static(default=False)


class Response(NamedTuple):
    force: Array
    history: Array | None = None
    torque: Array | None = None  # in addition to the moment of the force


# It returns a force, or the first fields of a Response as a tuple.
AnyLaw = Callable[[Contact], Any]


class Law(Struct):
    """A contact law of your own, compiled into the same kernel as the built-in ones.

    Attributes:
        force: a function `force(contact, params)` of a `Contact`. It returns the (dim,) force on the grain
            in N, or (force, history), or (force, history, torque). The history is any vector, and comes
            back as `contact.history`. The torque, in N m, is added to the moment of the force.
            A dict may come last, of what the contact adds to the rates of the grain's fields, per s.
        params: any pytree of numbers and arrays, which `jax.grad` can differentiate by.
        reach: () the law acts wherever the distance is less than so many times that of touching.
            Without it, the law acts only where grains overlap.
    """

    force: Callable[[Contact, Any], Any] = static()
    params: Any = None
    reach: ArrayLike | None = None

    def __post_init__(self) -> None:
        if not callable(self.force):
            raise TypeError(f"law.force is {self.force!r:.60} but must be a function: Law(function, params)")

    def __call__(self, contact: Contact) -> Any:
        return self.force(contact, self.params)


class BuiltIn(Struct):
    """Each parameter is one number, one per material, or a symmetric table with one per pair of materials."""

    def replace(self, **changes: Any) -> Self:
        """Python numbers become arrays, as in `make_system`, so that a new value compiles nothing."""
        numbers = {name: _parameter(name, value) for name, value in changes.items() if name != "history"}
        return super().replace(**(changes | numbers))

    def __call__(self, contact: Contact) -> Response | Array:
        return self._between(contact.material, contact.other_material)._respond(contact)

    def _respond(self, contact: Contact) -> Response | Array:
        raise NotImplementedError

    def _energy(self, contact: Contact) -> Array:
        """Stored in the contact, for one pair of materials."""
        raise NotImplementedError

    def _extent(self, rad: Array) -> Array | None:
        """Grains interact within the sum of their extents. None stands for their radii."""
        return None

    def _undamped(self) -> Self:
        return self

    def _mixed(self) -> Self:
        """With a table for every parameter that differs between materials."""
        return jax.tree.map(lambda x: _geometric_means(x) if np.ndim(x) == 1 else x, self._as_arrays())

    def _between(self, one: Array | int, other: Array | int) -> Self:
        return jax.tree.map(lambda x: x[one, other] if x.ndim else x, self._mixed())

    def _as_arrays(self) -> Self:
        given = {name: x for name, x in vars(self).items() if not isinstance(x, Array)}
        return self.replace(**given)


def _parameter(name: str, value: object) -> Array | None:
    if value is None:
        return None
    try:
        kinds = {(x if isinstance(x, Array) else np.asarray(x)).dtype.kind for x in jax.tree.leaves(value)}
        if kinds & set("bcSU") or np.ma.is_masked(value):  # flags, complex numbers and text would convert
            raise TypeError
        return jnp.asarray(value, float)
    except (TypeError, ValueError):
        raise ValueError(
            f"law.{name} is {value!r} but must be a number, one per material, or a square table of them"
        ) from None


def _geometric_means(x: Array) -> Array:
    return jnp.where(np.eye(len(x), dtype=bool), x[:, None], root(x)[:, None] * root(x)[None])


def extent(law: AnyLaw, rad: Array) -> Array | None:
    if isinstance(law, BuiltIn):
        return law._extent(rad)
    return rad * jnp.maximum(law.reach, 1) if isinstance(law, Law) and law.reach is not None else None


def without_rates(result: Any) -> tuple[tuple[Any, ...], Any]:
    """What a user's function has returned, and the dict of rates with which that may end."""
    parts = tuple(result) if isinstance(result, tuple) else (result,)
    return (parts[:-1], parts[-1]) if len(parts) > 1 and isinstance(parts[-1], Mapping) else (parts, None)


def checked_rates(who: str, given: Any, fields: Mapping[str, Array]) -> dict[str, Array]:
    """A rate for every one of a grain's fields."""
    rates = {name: jnp.zeros_like(x) for name, x in fields.items()}
    for name, rate in (given or {}).items():
        if name not in fields:
            raise ValueError(f"{who} returns a rate for {name!r}, {_lacking(name, fields)}")
        if jnp.shape(rate) not in ((), fields[name].shape):
            raise ValueError(
                f"{who} returns a rate of shape {jnp.shape(rate)} for {name!r}, which has shape "
                f"{fields[name].shape}"
            )
        rates[name] = jnp.broadcast_to(rate, fields[name].shape).astype(fields[name].dtype)
    return rates


def _lacking(name: str, fields: Mapping[str, Any]) -> str:
    return f"but the system's fields are {sorted(fields)}; give make_system fields={{{name!r}: ...}}"


def respond_with_rates(law: AnyLaw, contact: Contact) -> tuple[Response, Any]:
    parts, rates = without_rates(law(contact))
    return jax.tree.map(lambda x: x.astype(contact.normal.dtype), Response(*parts)), rates


def respond(law: AnyLaw, contact: Contact) -> Response:
    return respond_with_rates(law, contact)[0]


class _Declared(dict[str, Array]):
    def __missing__(self, name: str) -> Array:
        raise ValueError(f"the law reads the field {name!r}, {_lacking(name, self)}")


def _tried(law: AnyLaw, contact: Contact) -> tuple[Any, ...]:
    fields = _Declared(contact.fields)
    parts, rates = without_rates(law(contact.replace(fields=fields, other_fields=fields)))
    checked_rates("the law", rates, fields)
    return parts


def _any_contact(dim: int, dtype: DTypeLike, fields: Mapping[str, Any]) -> Contact:
    """Only its shapes."""
    scalars = ["overlap", "normal_speed", "rad", "mass", "dt", "distance", "own_rad"] + ["own_mass"] * bool(
        fields
    )
    shapes = dict.fromkeys(scalars, ()) | dict.fromkeys(("normal", "slip", "history"), (dim,))
    numbers: dict[str, Any] = {
        name: jax.ShapeDtypeStruct(shape, dtype)
        for name, shape in (shapes | {"spin": spin_shape(dim)}).items()
    }
    numbers |= dict.fromkeys(("material", "other_material"), jax.ShapeDtypeStruct((), np.int32))
    numbers["fields"] = {name: jax.ShapeDtypeStruct(np.shape(x), dtype) for name, x in fields.items()}
    return Contact(**numbers)


def history_size(
    law: AnyLaw, dim: int, dtype: DTypeLike, fields: Mapping[str, Any] | None = None
) -> int | None:
    """The length of the law's history, if it keeps one. Raises if it does not return what a law must."""
    parts = jax.eval_shape(_tried, law, _any_contact(dim, dtype, fields or {}))
    result = parts[0] if len(parts) == 1 else parts
    force, history, torque = (getattr(x, "shape", x) for x in [*parts, None, None, None][:3])
    if (
        len(parts) > 3
        or force != (dim,)
        or torque not in (None, spin_shape(dim))
        or not (history is None or (np.shape(history) == (1,) and isinstance(history[0], int)))
    ):
        raise ValueError(
            f"the law returns {jax.tree.map(jnp.shape, result)} but must return a force of shape {(dim,)}, "
            "such as `magnitude * contact.normal`; a vector as its history and a torque may follow"
        )
    return None if history is None else history[0]
