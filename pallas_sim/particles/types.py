"""The pytrees of a granular simulation. n is the number of grains and d the number of dimensions."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_sim.health import Buffer, Monitored
from pallas_sim.kernels import Packed, pack, unpack
from pallas_sim.particles import checks
from pallas_sim.particles.laws import Hertz, Hooke, Law
from pallas_sim.pytree import Struct, static


def _floats(value: Any) -> Any:
    return None if value is None else jnp.asarray(value, float)


class Plane(Struct):
    """A fixed wall that fills the half-space behind it."""

    point: ArrayLike  # (d,) on the wall
    normal: ArrayLike  # (d,) towards the grains; of any length


class System(Struct):
    """What stays the same from step to step."""

    dt: Array  # () s
    box_anchor: Array  # (d,) the box's lowest corner
    box_length: Array  # (d,) the period along periodic axes; grains may leave the box along the others
    gravity: Array  # (d,) m/s^2
    law: Any
    walls: tuple[Plane, ...]
    skin: Array | None  # () grains this close count as neighbours; None follows their mean size
    periodic: tuple[bool, ...] = static()
    search: str = static()

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. Numbers become arrays, so that a new value compiles nothing."""
        return super().replace(**as_system_fields(changes, len(self.periodic)))


def as_system_fields(given: Mapping[str, Any], dim: int) -> dict[str, Any]:
    fields = dict(given)
    for name in {"dt", "box_anchor", "box_length", "gravity", "skin"} & set(fields):
        fields[name] = _floats(fields[name])
    if "gravity" in fields and fields["gravity"] is None:
        fields["gravity"] = jnp.zeros(dim)
    if "walls" in fields:
        fields["walls"] = tuple(Plane(_floats(wall.point), _floats(wall.normal)) for wall in fields["walls"])
    if "periodic" in fields:
        flags = np.asarray(fields["periodic"])
        fields["periodic"] = tuple(map(bool, flags if flags.ndim else [flags] * dim))
    if "law" in fields:
        fields["law"] = _as_law(fields["law"])
    return fields


def _as_law(law: Any) -> Any:
    if isinstance(law, Hooke | Hertz):
        return jax.tree.map(_floats, law)
    if callable(law) and jax.tree_util.all_leaves([law]):
        return Law(_without_params, jax.tree_util.Partial(law))
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), law)


def _without_params(contact: Any, force: Any) -> Any:
    return force(contact)


class Links(Struct):
    """One grain's neighbours, and what its contacts remember."""

    count: Array  # () how many entries of `index` are in use
    index: Array  # (capacity,) the neighbours' slots
    history: Array | None  # (capacity, d); None for a law without history
    wall_history: Array | None  # (walls, d)


class Anchor(Struct):
    """A grain as it was when the list was built."""

    r: Array
    rad: Array
    frozen: Array  # 1.0 or 0.0


class Neighbors(Struct):
    """The neighbour list. It holds grains in slots, sorted so that neighbours are close in memory."""

    order: Array  # (n,) the row of the state that is in each slot
    slot: Array  # (n,) the slot of each row
    links: Packed  # of Links, by slot
    anchors: Packed  # of Anchor, by slot
    period: Array  # (d,) of the box that the list is for; 0 along an open axis
    skin: Array  # () negative if there is no list yet
    needed: Array  # () the most neighbours that any grain has had; above the capacity, some were dropped

    @property
    def capacity(self) -> int:
        return self.links.items[1][0][0]


class State(Struct, Monitored):
    """The grains. Row k is always the same grain."""

    r: Array  # (n, d) centres
    v: Array  # (n, d)
    a: Array  # (n, d)
    omega: Array  # (n, 3) angular velocity; (n,) in 2D, positive anticlockwise
    alpha: Array  # angular acceleration, shaped as omega
    rad: Array  # (n,)
    mass: Array  # (n,)
    frozen: Array  # (n,) bool: at rest, whatever pushes it
    ID: Array  # (n,) int32 labels, which the simulation never reads
    stale: Array  # () bool: the next step evaluates a and alpha anew before it uses them
    neighbors: Neighbors | None  # None in the frames of a rollout

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. A new r, rad, mass or frozen marks the accelerations stale."""
        for name in set(changes) & set(vars(self)) - {"neighbors"}:
            if isinstance(getattr(self, name), Array) and isinstance(
                changes[name], Array | np.ndarray | list
            ):
                changes[name] = jnp.asarray(changes[name], getattr(self, name).dtype)
        if {"r", "rad", "mass", "frozen"} & set(changes) and isinstance(self.stale, Array):
            changes.setdefault("stale", jnp.ones_like(self.stale))
        return super().replace(**changes)

    def _buffers(self) -> list[Buffer]:
        if self.neighbors is None:
            return []
        return [Buffer("neighbours per grain", "capacity", self.neighbors.capacity, self.neighbors.needed)]

    def _with_room(self, needed: Mapping[str, int]) -> Self:
        assert self.neighbors is not None
        spare = min(with_margin(needed["capacity"]), self.rad.shape[-1] - 1) - self.neighbors.capacity

        def widen(packed: Packed) -> Packed:
            links = unpack(packed)
            history = jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (0, spare), (0, 0)]), links.history)
            return pack(
                links.replace(index=jnp.pad(links.index, [(0, 0), (0, spare)]), history=history), "blocks"
            )

        for _ in self.stale.shape:  # a batch of worlds
            widen = jax.vmap(widen)
        return self.replace(neighbors=self.neighbors.replace(links=widen(self.neighbors.links)))

    def _faults(self) -> list[str]:
        problems = [checks.not_positive(f"state.{name}", getattr(self, name)) for name in ("rad", "mass")]
        if self.neighbors is not None:
            problems.append(checks.box_too_small(self.neighbors.period, self.rad))
        return [problem for problem in problems if problem]

    def _frame(self) -> Self:
        return self.replace(neighbors=None)


def with_margin(needed: int) -> int:
    return needed + max(2, needed // 4)
