"""Tests the start and the goal, and finds the pairs that are too near there to keep the margin."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.colliders.shapes import FAR
from pallas_sim.kernels import Index, indexed, loop, loop_while, over_numbered
from pallas_sim.rigid.model.tables import table
from pallas_sim.rigid.queries.paths.linkage import Chain
from pallas_sim.rigid.queries.paths.separation import CLEAR, Passage, World, separate
from pallas_sim.rigid.queries.paths.sweep import Leeway, fresh_memory, over_near_pairs, place

_SKIN = 1e-3  # m that a held object may be inside what it rests on, since contacts are soft
_SHARES = table([1, 0.5, 0.25, 0.125, 0], float)  # of the margin, which a pair is tested for in turn
_GRACE = 1 / 30  # of the size of the space
_HAIR = 0.9  # of a rounding, by which geoms may be nearer than is sure, and yet apart as computed
_TOUCH = 8  # roundings, by which any two geoms may overlap and still just touch


class Ends(NamedTuple):
    leeway: Leeway
    collision: Array  # (2,) int32: a pair that collides at the start, and one at the goal, or -1


def _moving_chains(world: World) -> Array:
    """Whether each chain has a joint with room to move."""
    space = world.scene.space
    has_room = indexed(space.low != space.high)

    def lengthen(k: Index, chain: Chain, moves: Array) -> Array:
        return moves.at[k + 1].set(moves[chain.before] | has_room[chain.axis])

    # If nothing moves at all, the one configuration is still tested.
    none = jnp.full(len(world.linkage.chains) + 1, space.size == 0)
    return over_numbered(world.linkage.chains, lengthen, none)


def _least_distance(world: World, pair: Index, passage: Passage) -> tuple[Array, Array]:
    """The most that can be asked of a pair at rest, and whether it collides."""
    scene = world.scene
    shares = _SHARES.astype(scene.margin.dtype)
    skin = _TOUCH * scene.rounding + jnp.where(world.linkage.is_held[pair] != 0, _SKIN, 0).astype(
        shares.dtype
    )

    def asked(level: Array) -> Array:
        overlap = jnp.where(level == len(shares), _HAIR * scene.rounding, skin)
        return jnp.where(
            level < len(shares), scene.margin * shares[jnp.minimum(level, len(shares) - 1)], -overlap
        )

    def try_next(tried: tuple[Array, Array]) -> tuple[Array, Array]:
        level = tried[0] + 1
        room = scene.rounding * jnp.where(level == len(shares), 1 / 8, 2)  # for the first steps away
        verdict, _ = separate(world, passage._replace(sag=room), asked(level), jnp.zeros(3, shares.dtype))
        return level, verdict != CLEAR

    before = jnp.where(scene.margin > 0, -1, jnp.int32(len(shares) - 2)), jnp.bool(True)
    level, collides = loop_while(lambda tried: tried[1] & (tried[0] <= len(shares)), try_next, before)
    return jnp.where(level <= len(shares), asked(level), -1.5 * skin), collides


def examine_ends(world: World, is_paired: Callable[[Index], Array]) -> Ends:
    """`is_paired` says of a pair whether this problem's variant of the model has it."""
    scene, linkage = world.scene, world.linkage
    count = max(len(linkage.first), 1)
    moves, memory = _moving_chains(world), fresh_memory(world)

    def counts(pair: Index) -> Array:
        return moves[linkage.chain[pair]] & is_paired(pair)

    def examine(end: Index, found: tuple[Array, Array]) -> tuple[Array, Array]:
        def visit(pair: Index, passage: Passage, found: tuple[Array, Array]) -> tuple[Array, Array]:
            least, collides = _least_distance(world, pair, passage)
            collision = jnp.where(counts(pair) & collides & (found[1][end] < 0), pair, found[1][end])
            return found[0].at[end, pair].set(least), found[1].at[end].set(collision)

        point = jnp.where(end == 0, 0, scene.space.goal)
        return over_near_pairs(
            world, place(world, memory, point, point), visit, lambda _: jnp.bool(True), found
        )

    least, collision = loop(0, 2, examine, (jnp.full((2, count), scene.margin), jnp.full(2, -1, jnp.int32)))

    def allow(pair: Index, is_held: Index, leeway: Leeway) -> Leeway:
        at_start, at_goal = least[0, pair], least[1, pair]
        at_ends = jnp.where(counts(pair), jnp.minimum(at_start, at_goal), -FAR)
        # What is near at both ends may never part, as two links of a wrist. But a held object must be lifted.
        stays_near = (jnp.maximum(at_start, at_goal) < scene.margin) & (is_held == 0)
        between = jnp.where(stays_near | ~counts(pair), at_ends, scene.margin)
        return leeway._replace(
            at_ends=leeway.at_ends.at[pair].set(at_ends), between=leeway.between.at[pair].set(between)
        )

    room = jnp.zeros(count, scene.margin.dtype)
    leeway = Leeway(at_ends=room, between=room, grace=_GRACE * scene.space.size + 10 * scene.margin)
    return Ends(leeway=over_numbered(linkage.is_held, allow, leeway), collision=collision)
