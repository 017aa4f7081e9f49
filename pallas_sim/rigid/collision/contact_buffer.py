"""The list of one environment's contacts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry.colliders.shapes import Touch
from pallas_sim.kernels import Index, choose, put_all
from pallas_sim.rigid.collision.convex.features import Feature


class Found(NamedTuple):
    """Contacts in the order found. Slots past `total` are not set."""

    total: Array  # () int32; above the capacity, contacts were dropped
    pair: Array  # (capacity,) int32, a row of `pair_table`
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
    ) -> "Found":
        """With one more, or with another in `slot`. A list of one keeps the deepest contact."""
        # When the list is full the last slot is overwritten, and the count goes on.
        at = jnp.minimum(self.total if slot is None else slot, len(self.pair) - 1)
        total = self.total + (1 if slot is None else slot >= self.total)
        rows = put_all(self[1:4], (pair, candidate, touch), at)
        found = Found(total, *rows, self.feature if feature is None else put_all(self.feature, feature, at))
        if len(self.pair) > 1:
            return found
        return choose(
            (self.total == 0) | (touch.dist < self.touch.dist[0]), found, self._replace(total=total)
        )


def nothing_found(capacity: int, dtype: jax.typing.DTypeLike, *, with_features: bool) -> Found:
    def room(*shape: int, dtype: jax.typing.DTypeLike = dtype) -> Array:
        return lax.empty((capacity, *shape), dtype)

    touch, features = Touch(room(), room(3), room(3), room(3)), None
    if with_features:
        roles = room(2, dtype=jnp.int32), room(dtype=jnp.int32)
        features = Feature(room(3), room(3), room(), room(3), room(2, 3), *roles)
    return Found(jnp.int32(0), room(dtype=jnp.int32), room(dtype=jnp.int32), touch, features)
