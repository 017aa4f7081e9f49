"""The list of one environment's contacts."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_sim.geometry.colliders.shapes import Touch
from pallas_sim.kernels import Index, choose, empty, with_row
from pallas_sim.rigid.collision.convex.features import Feature


class ContactBuffer(NamedTuple):
    """Contacts in the order found. Slots past `total` are not set."""

    total: Array  # () int32; above the capacity, contacts were dropped
    pair: Array  # (capacity,) int32, a row of `Topology.all_pairs`
    candidate: Array  # (capacity,) int32, which of its collider's results
    touch: Touch  # each field leads with (capacity,)
    feature: Feature | None  # likewise, but only set by the general collider; None if no pair needs that

    @property
    def kept(self) -> Array:
        return jnp.minimum(self.total, len(self.pair))

    def with_contact(
        self,
        pair: Index,
        candidate: Index,
        touch: Touch,
        feature: Feature | None = None,
        slot: Array | None = None,
    ) -> "ContactBuffer":
        """With one more, or with another in `slot`. A list of one keeps the deepest contact."""
        # When the list is full the last slot is overwritten, and the count goes on.
        at = jnp.minimum(self.total if slot is None else slot, len(self.pair) - 1)
        found = ContactBuffer(
            total=self.total + (1 if slot is None else slot >= self.total),
            pair=self.pair.at[at].set(pair),
            candidate=self.candidate.at[at].set(candidate),
            touch=with_row(self.touch, at, touch),
            feature=self.feature if feature is None else with_row(self.feature, at, feature),
        )
        if len(self.pair) > 1:
            return found
        is_deepest = (self.total == 0) | (touch.dist < self.touch.dist[0])
        return choose(is_deepest, found, self._replace(total=found.total))


def empty_buffer(capacity: int, dtype: DTypeLike, *, with_features: bool) -> ContactBuffer:
    def reals(*shape: int) -> Array:
        return empty((capacity, *shape), dtype)

    def integers(*shape: int) -> Array:
        return empty((capacity, *shape), jnp.int32)

    feature = None
    if with_features:
        feature = Feature(
            on_a=reals(3),
            toward=reals(3),
            gap=reals(),
            normal=reals(3),
            slides=reals(2, 3),
            owners=integers(2),
            face=integers(),
        )
    touch = Touch(dist=reals(), pos=reals(3), normal=reals(3), tangent=reals(3))
    return ContactBuffer(
        total=jnp.int32(0), pair=integers(), candidate=integers(), touch=touch, feature=feature
    )
