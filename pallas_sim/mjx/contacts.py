"""Contacts in MJX's layout, where each pair of geoms that may touch has slots of its own.

Programs look a pair up by its geoms and then read its distance, so a pair must be there even while it is
apart. The step keeps only the contacts that it has found, and they are spread out when someone reads them.
"""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.mjx.node import PyTreeNode, lacking
from pallas_sim.rigid.model.capacity import most_contacts
from pallas_sim.rigid.model.tables import geoms_of
from pallas_sim.rigid.model.topology import Topology
from pallas_sim.rigid.pipeline.data import Contacts

APART = 1e10  # m: the `dist` of a slot without a contact, whose true distance is not computed


class Contact(PyTreeNode):
    """The contacts, as `data.contact`. Each pair of geoms that may touch has its slots, always the same.

    Attributes:
        geom: (ncon, 2) the two geoms of each slot.
        geom1: (ncon,) the first of them.
        geom2: (ncon,) the second.
        dist: (ncon,) their distance in m, negative when they overlap. It is 1e10 in a slot without a
            contact, whose other numbers are zero.
        pos: (ncon, 3) the point midway between them, in m.
        frame: (ncon, 3, 3) unit vectors as rows: the normal, from the first geom to the second, and two
            tangents.
    """

    geom: Array
    geom1: Array
    geom2: Array
    dist: Array
    pos: Array
    frame: Array

    @staticmethod
    def _of(each: Contacts) -> "Contact":
        geom = each.geom
        return Contact(
            geom=geom, geom1=geom[..., 0], geom2=geom[..., 1], dist=each.dist, pos=each.pos, frame=each.frame
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise lacking(self, name)


class Slots:
    """The pairs of a model, and how many slots each has."""

    def __init__(self, tree: Topology) -> None:
        self._pairs = np.array(geoms_of(tree.all_pairs), np.int32).reshape(-1, 2)
        sizes = [len(group.table) for group in tree.pairs]
        self._counts = np.repeat([most_contacts(group.shapes) for group in tree.pairs], sizes).astype(int)
        self._ngeom = tree.ngeom
        self._key = self._pairs.tobytes() + self._counts.tobytes()

    def __len__(self) -> int:
        return int(self._counts.sum())

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slots) and self._key == other._key

    def __repr__(self) -> str:
        return f"Slots({len(self)} for {len(self._pairs)} pairs)"

    def spread(self, found: Contacts) -> Contacts:
        """The contacts of one environment or of many, each in its slot."""
        function = self._spread_one
        for _ in found.dist.shape[:-1]:
            function = jax.vmap(function)
        return function(found)

    def _spread_one(self, found: Contacts) -> Contacts:
        slots = self._slots_of(jnp.asarray(found.geom))

        def placed(values: Array, blank: float = 0) -> Array:
            spread = jnp.full((len(self), *values.shape[1:]), blank, values.dtype)
            return spread.at[slots].set(values, mode="drop") if len(self) else spread

        geoms = jnp.asarray(np.repeat(self._pairs, self._counts, axis=0))
        return jax.tree.map(placed, found).replace(geom=geoms, dist=placed(found.dist, APART))

    def _slots_of(self, geoms: Array) -> Array:
        """For each contact its pair's first free slot, and for an empty row one that is out of range."""
        if not len(self):
            return jnp.zeros(len(geoms), int)
        keys, (known, first_slots) = self._keys(geoms), self._lookup
        rank = jnp.tril(keys[:, None] == keys[None], -1).sum(axis=1)
        first = jnp.asarray(first_slots)[jnp.searchsorted(known, keys)]
        return jnp.where(geoms[:, 0] < 0, len(self), first + rank)

    def _keys(self, geoms: Any) -> Any:
        return geoms.min(axis=1) * self._ngeom + geoms.max(axis=1)

    @functools.cached_property
    def _lookup(self) -> tuple[np.ndarray, np.ndarray]:
        keys = self._keys(self._pairs)
        order = np.argsort(keys)
        return keys[order], (np.cumsum(self._counts) - self._counts)[order]
