"""The order in which MuJoCo lists contacts. Ours come grouped by their shapes."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.kernels import Index, Table, indexed, loop
from pallas_sim.rigid.collision.contact_buffer import ContactBuffer
from pallas_sim.rigid.model.tables import geoms_of, table
from pallas_sim.rigid.model.topology import Topology


def pair_ranks(tree: Topology) -> Table:
    """Of `all_pairs`: by their bodies, then explicit pairs first, then by their geoms."""
    low, high = np.sort(geoms_of(tree.all_pairs), axis=1).T
    explicit, bodies = np.asarray(tree.all_pairs.columns.explicit), np.asarray(tree.geom_bodyid)
    order = np.lexsort((high, low, explicit, explicit < 0, bodies[high], bodies[low]))
    return table(np.argsort(order))


def places_in_mujoco_order(tree: Topology, found: ContactBuffer) -> Array:
    """(capacity,) int32: for each contact that was kept, its place in MuJoCo's list."""
    zeros = indexed(jnp.zeros(len(found.pair), jnp.int32))
    if not tree.pairs:
        return zeros
    of_pairs = pair_ranks(tree)
    ranks = loop(0, found.kept, lambda k, ranks: ranks.at[k].set(of_pairs[found.pair[k]]), zeros)

    def place(k: Index, places: Array) -> Array:
        def count(other: Index, ahead: Array) -> Array:
            return ahead + ((ranks[other] < ranks[k]) | ((ranks[other] == ranks[k]) & (other < k)))

        return places.at[k].set(loop(0, found.kept, count, jnp.int32(0)))

    return loop(0, found.kept, place, zeros)
