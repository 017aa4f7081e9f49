"""Random places in a source's region at which its grains overlap nothing."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.quaternions import quat_to_mat
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.walls.shapes import Wall
from pallas_sim.particles.flows import regions, rows
from pallas_sim.particles.flows.rows import NOWHERE, THERE, Balls
from pallas_sim.particles.flows.sizes import Kinds
from pallas_sim.particles.model.periodic_box import PeriodicBox
from pallas_sim.particles.model.prescribed_motion import Instant
from pallas_sim.particles.model.types import State

_TRIES = 24  # for each grain and time; they fill about a third of an empty region
# A try is a row of random numbers, which choose these:
_PLACE, _TURN, SPEED = slice(0, 4), slice(4, 7), slice(7, 10)


class Offer(NamedTuple):
    region: Wall
    kinds: Kinds
    travel: Array  # (dim,) how far a grain moves from one time that the source acts to the next


def _rotations(chance: Array, dim: int) -> Array:
    """(m, dim, dim), evenly spread. In 3D they come from two circles, which make up a unit quaternion."""
    cos, sin = jnp.cos(2 * np.pi * chance[:, :2]).T, jnp.sin(2 * np.pi * chance[:, :2]).T
    if dim == 2:
        return jnp.stack([cos[0], -sin[0], sin[0], cos[0]], 1).reshape(-1, 2, 2)
    one, other = jnp.sqrt(chance[:, 2]), jnp.sqrt(1 - chance[:, 2])
    return jax.vmap(quat_to_mat)(jnp.stack([one * cos[0], one * sin[0], other * cos[1], other * sin[1]], 1))


def posed(offer: Offer, chance: Array) -> tuple[Twofold, Array]:
    """The centres (m * k, dim) of the spheres at such tries, and their arms (m, k, dim) in their clumps."""
    arm = offer.kinds.arm
    _, members, dim = arm.shape
    if members > 1:
        arm = (_rotations(chance[:, _TURN], dim)[:, None] * arm[:, :, None]).sum(3)
    centers = regions.points(offer.region, chance[:, _PLACE], offer.kinds.reach, offer.travel)
    return (centers[:, None] + arm).reshape(-1, dim), arm


def _nearby(state: State, offer: Offer, box: PeriodicBox) -> tuple[Balls, Array]:
    """The grains, with those first that new ones could overlap, and how many those are."""
    there = rows.present(state)
    middle, half = regions.bounds(offer.region)
    half += jnp.abs(offer.travel) + offer.kinds.reach.max() + box.rough_error(middle)
    offset = jax.vmap(box.rough_offset, (0, None))(state.r, middle)
    within = jnp.abs(offset) <= half[None] + state.rad[:, None]
    # Under shear, an image beyond the region's other side lies elsewhere along x.
    near = (there.rank == THERE) & within[:, 0 if box.tilt is None else 1 :].all(1)
    (order,) = jnp.nonzero(near, size=len(near), fill_value=0)
    return jax.tree.map(lambda x: x[order], there), near.sum()


class _Search(NamedTuple):
    tries: Array
    placed: Array  # (m,)
    chance: Array  # (m, 10) each one's latest try


def found(state: State, now: Instant, offer: Offer, due: Array, key: Array) -> tuple[Array, Array]:
    """Which of the grains that are `due` have found room, and the tries at which they did."""
    state, now, offer = lax.stop_gradient((state, now, offer))
    count, members = offer.kinds.rad.shape
    near, near_count = _nearby(state, offer, now.box)
    # The largest choose first, as small ones still find gaps afterwards.
    size, index = offer.kinds.reach, jnp.arange(count, dtype=jnp.int32)
    rank = (255 * (1 - size / size.max())).astype(jnp.int32) * count + index
    offered_count = members * jnp.where(due, index + 1, 0).max()

    def attempt(search: _Search) -> _Search:
        fresh = jax.random.uniform(jax.random.fold_in(key, search.tries), search.chance.shape, size.dtype)
        chance = jnp.where(search.placed[:, None], search.chance, fresh)
        r = posed(offer, chance)[0]

        def ranked(trying: Array) -> Balls:
            ranks = jnp.where(search.placed, THERE, jnp.where(trying, rank, NOWHERE))
            return Balls(r=r, rad=offer.kinds.rad.ravel(), rank=jnp.repeat(ranks, members))

        fits = rows.clear(ranked(due), near, near_count, now.box, now.walls)
        rivals = ranked(fits.reshape(count, members).all(1))
        wins = rows.clear(rivals, rivals, offered_count, now.box, None).reshape(count, members).all(1)
        return _Search(tries=search.tries + 1, placed=search.placed | wins, chance=chance)

    start = _Search(jnp.int32(0), jnp.zeros(count, bool), jnp.zeros((count, SPEED.stop), size.dtype))
    end = lax.while_loop(lambda x: (x.tries < _TRIES) & (due & ~x.placed).any(), attempt, start)
    return end.placed, end.chance
