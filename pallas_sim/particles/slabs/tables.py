"""A state as plain tables by row, which can be cut, joined and padded, and the way back."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_sim.kernels import pack, unpack
from pallas_sim.particles.model.neighbor_list import Anchor, Links, padded
from pallas_sim.particles.model.types import State
from pallas_sim.pytree import Struct


class Tables(Struct):
    columns: dict[str, Any]  # the state's fields that have a row for each grain
    links: Links | None  # with neighbours named by their rows in the whole system; None for a frame

    def at(self, rows: Array) -> "Tables":
        return jax.tree.map(lambda x: x[rows], self)


def columns(state: State) -> dict[str, Any]:
    return {name: x for name, x in vars(state).items() if getattr(x, "ndim", 0) or name in ("_low", "fields")}


def tabled(state: State, names: Array, listed: Array | bool | None) -> Tables:
    """`names` has each row's row in the whole system. Unless `listed`, the links hold those already."""
    if (known := state.neighbors) is None:
        return Tables(columns(state), None)
    assert listed is not None
    links = jax.tree.map(lambda x: x[known.slot], unpack(known.links))
    if known.large:
        links = _with_long_lists(links, unpack(known.large.links), known.large.rows)
    index = jnp.where(listed, names[known.order][links.index], links.index)
    return Tables(columns(state), links.replace(index=index))


def _with_long_lists(links: Links, long: Links, rows: Array) -> Links:
    """Large grains move between devices too, so their lists cannot be kept apart."""
    room = max(links.index.shape[1], long.index.shape[1])
    links, long = (padded(x, room) for x in (links, long))
    names = ["count", "held", "index"] + ["history"] * (links.history is not None)
    return links.replace(**{name: getattr(links, name).at[rows].set(getattr(long, name)) for name in names})


def assembled(tables: Tables, like: State) -> State:
    """The tables' grains with all else from `like`. The next step builds their list."""
    state = State(**vars(like) | {"active": None} | tables.columns)  # type: ignore[arg-type]
    if (known := like.neighbors) is None:
        return state
    slots = jnp.arange(len(state.r), dtype=jnp.int32)
    r, rad = (x.astype(known.skin.dtype) for x in (state.r, state.rad))
    anchors = Anchor(
        r=r, rad=rad, frozen=jnp.zeros_like(rad), group=None if state.active is None else 0 * slots
    )
    packed = {"links": pack(tables.links, "blocks"), "anchors": pack(anchors, "blocks")}
    needed = jnp.maximum(known.needed, known.large.needed) if known.large else known.needed
    unlisted = {"skin": -jnp.ones_like(known.skin), "large": None, "needed": needed}
    return state.replace(neighbors=known.replace(order=slots, slot=slots, **packed, **unlisted))
