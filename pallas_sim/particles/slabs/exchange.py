"""What one slab sends to its two neighbours: grains that leave it, ghosts, and the ghosts' accelerations."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels import Packed, items_at, sort_into_bins, unpack, with_items
from pallas_sim.particles.forces.grains import Stored
from pallas_sim.particles.model.periodic_box import PeriodicBox
from pallas_sim.particles.slabs.types import NOWHERE, Halo
from pallas_sim.pytree import Struct, static

_DOWN, _BOTH, _UP, _EMPTY, _STAYS = range(5)


class Place(Struct):
    """Where this slab lies."""

    faces: Array  # (2,) in fractions of the box
    reach: Array  # () the greatest distance between two neighbours, on any device
    axis: int = static()
    ring: str = static()  # the name of the devices' axis


class Holdings(Struct):
    """Everything that travels with a grain."""

    rows: dict[str, Array]  # by row; "row" is -1 where it is empty
    grains: Stored  # by slot
    links: Packed | None  # by slot; None where ghosts are sent, which need none
    slot: Array  # of each row

    @property
    def packed(self) -> tuple[Stored, Packed | None]:
        return self.grains, self.links


def _is_packed(node: object) -> bool:
    return isinstance(node, Packed)


def _swapped(messages: Iterable[Any], ring: str) -> Any:
    """Sends one message down the ring and one up, and joins the two that arrive."""
    size = lax.axis_size(ring)
    arrived = (
        lax.ppermute(message, ring, [(k, (k + shift) % size) for k in range(size)])
        for message, shift in zip(messages, (-1, 1))
    )
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *arrived)


def _slots(slot: Array, rows: Array) -> Array:
    return slot.at[rows].get(mode="fill", fill_value=int(NOWHERE))


def with_ghost_rates(rates: Packed, slot: Array, halo: Halo, ring: str) -> Packed:
    """A ghost that gets its owner's accelerations moves exactly as its owner does."""
    arrived = _swapped((items_at(rates, _slots(slot, rows)) for rows in halo.sent), ring)
    return with_items(rates, _slots(slot, halo.kept.ravel()), arrived)


def _copied(held: Holdings, down: Array, up: Array, halo: Halo, ring: str) -> tuple[Holdings, Halo]:
    """Copies the chosen rows into empty rows of the neighbours, and notes in the halo which went where."""
    keys = jnp.select([down & up, down, up, held.rows["row"] < 0], [_BOTH, _DOWN, _UP, _EMPTY], _STAYS)
    order, _, starts = sort_into_bins(keys.astype(jnp.int32), _STAYS + 1)
    size = halo.sent.shape[1]

    def among(first: int, last: int, k: Array) -> Array:
        at = starts[first] + k
        return jnp.where(at < starts[last + 1], order.at[at].get(mode="clip"), NOWHERE)

    def message(rows: Array) -> Any:
        columns = jax.tree.map(lambda x: x.at[rows].get(mode="clip"), held.rows)
        return (
            rows != NOWHERE,
            columns,
            jax.tree.map(lambda x: items_at(x, _slots(held.slot, rows)), held.packed, is_leaf=_is_packed),
        )

    sent = [among(*bins, jnp.arange(size, dtype=jnp.int32)) for bins in ((_DOWN, _BOTH), (_BOTH, _UP))]
    present, columns, items = _swapped(map(message, sent), ring)
    below = present[:size].sum(dtype=jnp.int32)
    k = jnp.arange(2 * size, dtype=jnp.int32)
    kept = jnp.where(present, among(_EMPTY, _EMPTY, jnp.where(k < size, k, k - size + below)), NOWHERE)
    rows = jax.tree.map(lambda x, new: x.at[kept].set(new, mode="drop"), held.rows, columns)
    grains, links = jax.tree.map(
        lambda x, new: with_items(x, _slots(held.slot, kept), new), held.packed, items, is_leaf=_is_packed
    )
    crossing = jnp.maximum(starts[_UP] - starts[_DOWN], starts[_EMPTY] - starts[_BOTH])
    occupied = len(keys) - (starts[_STAYS] - starts[_EMPTY]) + present.sum(dtype=jnp.int32)
    held = held.replace(rows=rows, grains=grains, links=links)
    return held, halo.replace(
        sent=jnp.stack(sent),
        kept=kept.reshape(2, size),
        needed=jnp.maximum(halo.needed, crossing),
        rows_needed=jnp.maximum(halo.rows_needed, occupied),
    )


def _depths(held: Holdings, place: Place, box: PeriodicBox) -> tuple[Array, Array]:
    """How far inside the lower and the upper face each row is. Infinite where no other slab lies beyond."""
    size, own = lax.axis_size(place.ring), lax.axis_index(place.ring)
    box, grains = lax.stop_gradient((box, unpack(held.grains).grain))
    length = box.length.high[place.axis]
    wraps = box.periodic[place.axis] and size > 1
    middle = box.anchor[place.axis] + length * place.faces.mean()
    x = (grains.position[:, place.axis] - middle).high[held.slot]
    if wraps:
        x -= length * jnp.round(x / length)
    half = length * (place.faces[1] - place.faces[0]) / 2
    lower = jnp.where(held.rows["active"] & (wraps | (own != 0)), half + x, np.inf)
    upper = jnp.where(held.rows["active"] & (wraps | (own != size - 1)), half - x, np.inf)
    return lower, upper


def _without(held: Holdings, gone: Array) -> Holdings:
    changes = {name: held.rows[name] & ~gone for name in ("owned", "active")}
    return held.replace(rows=held.rows | changes | {"row": jnp.where(gone, -1, held.rows["row"])})


def migrated(held: Holdings, halo: Halo, place: Place, box: PeriodicBox) -> tuple[Holdings, Halo]:
    """Without ghosts, and with every grain in the slab that it lies in."""
    held = _without(held, ~held.rows["owned"])
    down, up = (depth < 0 for depth in _depths(held, place, box))
    held, halo = _copied(held, down, up, halo, place.ring)
    return _without(held, down | up), halo


def with_ghosts(held: Holdings, halo: Halo, place: Place, box: PeriodicBox) -> tuple[Holdings, Halo]:
    owned = held.rows["owned"]
    lower, upper = _depths(held, place, box)
    down, up = lower < place.reach, upper < place.reach
    if lax.axis_size(place.ring) == 2:  # both neighbours are one device, which must not get a grain twice
        down &= ~up
    held, halo = _copied(held, down, up, halo, place.ring)
    # A grain that has just arrived may seem a rounding error outside.
    skipped = (jnp.minimum(lower, upper) < -place.reach / 100).any()
    size, own = lax.axis_size(place.ring), lax.axis_index(place.ring)
    is_between = (size > 2) & (box.periodic[place.axis] | ((own > 0) & (own < size - 1)))
    squeezed = is_between & (box.length.high[place.axis] * (place.faces[1] - place.faces[0]) < place.reach)
    halo = halo.replace(skipped=halo.skipped | skipped, squeezed=halo.squeezed | squeezed)
    return held.replace(rows=held.rows | {"owned": owned}), halo
