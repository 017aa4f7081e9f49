"""Turns the contacts that were found into constraint rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, ds, lax

from pallas_sim.geometry.vectors import cross, dot, matvec, ratio
from pallas_sim.kernels import Index, empty, loop, row, with_row
from pallas_sim.rigid.collision import ContactBuffer, Touch, contact_frame
from pallas_sim.rigid.constraints.costs import Cone, Pyramid
from pallas_sim.rigid.constraints.impedance import (
    Softness,
    Surface,
    contact_surface,
    row_stiffness,
    softness,
    stickiness,
)
from pallas_sim.rigid.constraints.rows import ContactRows
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.topology import TILE, Topology
from pallas_sim.rigid.smooth.kinematics import Poses, geom_frame


class Contact(NamedTuple):
    """Where, and along what, the motion of one body relative to another is measured, and what resists it."""

    pos: Array
    frame: Array  # (3, 3), one axis a row
    scale: Array  # (axes,) their lengths, for sliding and then for turning
    geoms: tuple[Index, Index]
    lastdofs: tuple[Index, Index]  # the last DoF that moves each
    soft: Softness
    law: Pyramid | Cone
    pull: Array | None  # of sticky geoms. It acts as a passive force, and the rows push back by as much more.
    conveying: Array | None  # (axes,) how fast the geoms' surfaces move on each other while the geoms rest

    def directions(self) -> tuple[Array, Array]:
        """The scaled axes for sliding (3, 3) and those for turning (axes - 3, 3)."""
        return self.frame * self.scale[:3, None], self.frame[: len(self.scale) - 3] * self.scale[3:, None]

    def reference(self, velocity: Array) -> Array:
        """The rows' aref, from the velocity along the axes."""
        if self.conveying is not None:
            velocity += self.scale * self.conveying
        return self.soft.reference(self.law.spread(velocity))


def along_axes(directions: tuple[Array, Array], angular: Array, linear: Array) -> Array:
    sliding, turning = directions
    along = matvec(sliding, linear)
    return jnp.concatenate([along, matvec(turning, angular)]) if len(turning) else along


def contact_terms(system: System, poses: Poses, number: Index, touch: Touch) -> Contact:
    """For the pair of this number in `Topology.all_pairs`."""
    tree = system.topology
    pair = tree.all_pairs[number]
    geoms = pair.geom1, pair.geom2
    surface, margin = contact_surface(system, pair)
    soft = softness(system, surface.solref, surface.solimp, touch.dist - margin)
    weight1, weight2 = (system._invweight.body[tree.geom_bodyid[geom]] for geom in geoms)
    last1, last2 = (tree.geom_lastdof[geom] for geom in geoms)
    acts = (touch.dist < margin) & (last1 != last2)  # not in the gap, nor within one rigid link
    pull = None
    if system.geom_adhesion is not None:  # a sticky contact also acts across its gap, without friction
        pull = jnp.where(last1 != last2, stickiness(system, pair), 0)
        surface = surface._replace(condim=jnp.where(acts, surface.condim, 1))
        acts |= pull != 0

    def stiffness(softer: Array | int) -> Array:
        return jnp.where(acts, row_stiffness(soft.compliance * softer, weight1 + weight2), 0)

    law: Pyramid | Cone
    if system.opt.cone == "pyramidal":
        law = _pyramid(system, surface, stiffness)
        lengths = surface.friction
    else:
        law = Cone(stiffness=stiffness(1), friction=surface.friction[0] * lax.rsqrt(system.opt.impratio))
        lengths = surface.friction / law.friction
        soft = _cone_softness(system, surface, pair.explicit, soft)
    if pull is not None:
        soft = soft._replace(push=soft.push + _shift(law, surface, pull))
    exists = jnp.arange(1, tree.condim, dtype=jnp.int32) < surface.condim
    frame = contact_frame(touch)
    return Contact(
        pos=touch.pos,
        frame=frame,
        scale=jnp.concatenate([jnp.ones(1, lengths.dtype), jnp.where(exists, lengths, 0)]),
        geoms=geoms,
        lastdofs=(last1, last2),
        soft=soft,
        law=law,
        pull=pull,
        conveying=_conveying(system, poses, geoms, touch.pos, frame),
    )


def _conveying(
    system: System, poses: Poses, geoms: tuple[Index, Index], pos: Array, frame: Array
) -> Array | None:
    """A moving surface drives sliding and twisting, but it neither pushes nor rolls."""
    if system.geom_surfacevel is None:
        return None

    def of_geom(geom: Index, own: Array) -> Array:
        center, axes = geom_frame(system, poses, geom)
        spin = matvec(axes, own[3:])
        sliding = matvec(frame[1:], matvec(axes, own[:3]) + cross(spin, pos - center))
        return jnp.pad(jnp.append(sliding, dot(frame[0], spin)), (1, 2))

    first, second = (of_geom(geom, system.geom_surfacevel[geom]) for geom in geoms)
    return (second - first)[: system.topology.condim]


def _shift(law: Pyramid | Cone, surface: Surface, pull: Array) -> Array:
    """What the rows' aref gains, so that their force along the normal grows by `pull`."""
    if isinstance(law, Cone):
        return jnp.pad(ratio(pull, law.stiffness)[None], (0, len(surface.friction)))
    return ratio(pull / jnp.maximum(2 * surface.condim - 2, 4).astype(pull.dtype), law.stiffness)


def _pyramid(system: System, surface: Surface, stiffness: Callable[[Array], Array]) -> Pyramid:
    # MuJoCo softens a pyramid's edges so that together they act like the elliptic cone.
    mu2 = surface.friction[0] ** 2
    edge = stiffness(jnp.where(surface.condim == 1, 4, 2 * mu2 * (1 + mu2) / system.opt.impratio))
    edges = 2 * system.topology.condim - 2
    if edges == 4:
        return Pyramid(stiffness=edge)
    exists = jnp.arange(edges, dtype=jnp.int32) < jnp.maximum(2 * surface.condim - 2, 4)
    return Pyramid(stiffness=jnp.where(exists, edge, 0))


def _cone_softness(system: System, surface: Surface, explicit: Index, soft: Softness) -> Softness:
    """Only the normal has a spring, and an explicit pair may damp the other axes in a way of their own."""
    rubbing = soft.damping
    if len(system.pair_solreffriction) and not system.topology.override:
        solref = system.pair_solreffriction[jnp.maximum(explicit, 0)]
        own = softness(system, solref, surface.solimp, jnp.zeros_like(rubbing)).damping
        rubbing = jnp.where((explicit >= 0) & jnp.any(solref != 0), own, rubbing)
    normal = jnp.arange(system.topology.condim, dtype=jnp.int32) == 0
    return soft._replace(
        push=jnp.where(normal, soft.push, 0), damping=jnp.where(normal, soft.damping, rubbing)
    )


class Columns(NamedTuple):
    """The DoFs over which Jacobians are laid out: all of them, or those of one island."""

    poses: Poses
    motion: Array  # (n, 6)
    origin: Array  # (n, 3)
    qvel: Array  # (n,)
    subtree: Callable[[Index], tuple[Index, Index]]  # a column's DoF, and one past its last descendant
    tiles: Array | None  # () int32; None for all DoFs

    @staticmethod
    def whole(tree: Topology, poses: Poses, qvel: Array) -> "Columns":
        def subtree(dof: Index) -> tuple[Index, Index]:
            return dof, tree.dof_end[dof]

        return Columns(
            poses=poses, motion=poses.motion, origin=poses.origin, qvel=qvel, subtree=subtree, tiles=None
        )


def jacobian_column(
    columns: Columns, contact: Contact, directions: tuple[Array, Array], k: Index
) -> tuple[Array, Array]:
    """(axes,) how a DoF moves the contact along its `directions`, and whether it does."""
    # A DoF moves a body whose last DoF is among its descendants: a range test, so no gathers.
    dof, end = columns.subtree(k)
    first, second = ((dof <= last) & (last < end) for last in contact.lastdofs)
    motion = columns.motion[k]
    linear = motion[3:] + cross(motion[:3], contact.pos - columns.origin[k])
    side = second.astype(motion.dtype) - first.astype(motion.dtype)
    return along_axes(directions, motion[:3], linear) * side, first != second


def empty_rows(system: System, found: ContactBuffer) -> ContactRows:
    tree = system.topology
    slots = len(found.pair)
    if slots > tree.most_contacts:
        raise ValueError(
            f"a scene of {system.nv} DoFs has room for at most {tree.most_contacts} contacts, but "
            f"max_contacts is {slots}; ask make_state for fewer, or split the scene into several environments"
        )

    def room(*shape: int) -> Array:
        return empty((slots, *shape), found.touch.dist.dtype)

    laws: Pyramid | Cone
    if system.opt.cone == "elliptic":
        count = tree.condim
        laws = Cone(stiffness=room(), friction=room())
    else:
        count = 2 * tree.condim - 2
        laws = Pyramid(stiffness=room() if tree.condim == 3 else room(count))
    return ContactRows(
        used=found.kept,
        aref=room(count),
        laws=laws,
        jacobian=room(tree.padded_nv, tree.condim),
        in_play=empty((slots, tree.padded_nv // TILE), jnp.int32),
    )


def with_contact(
    system: System, found: ContactBuffer, columns: Columns, k: Index, slot: Index, rows: ContactRows
) -> ContactRows:
    """The rows with contact k in this slot."""
    contact = contact_terms(system, columns.poses, found.pair[k], row(found.touch, k))
    filled = _fill_jacobian(system, columns, contact, slot, rows)
    return rows.replace(
        aref=rows.aref.at[slot].set(contact.reference(filled.velocity)),
        laws=with_row(rows.laws, slot, contact.law),
        jacobian=filled.jacobian,
        in_play=filled.in_play,
    )


def contact_rows(system: System, poses: Poses, found: ContactBuffer, qvel: Array) -> ContactRows:
    columns = Columns.whole(system.topology, poses, qvel)

    def fill(k: Index, rows: ContactRows) -> ContactRows:
        return with_contact(system, found, columns, k, k, rows)

    return loop(0, found.kept, fill, empty_rows(system, found))


class _Filled(NamedTuple):
    jacobian: Array  # of all contacts
    velocity: Array  # (axes,) this contact's Jacobian times qvel
    in_play: Array  # for every tile of all contacts, or while a tile is filled for that one


def _fill_jacobian(
    system: System, columns: Columns, contact: Contact, slot: Index, rows: ContactRows
) -> _Filled:
    tree, dtype = system.topology, contact.pos.dtype
    directions = contact.directions()
    is_whole = columns.tiles is None

    def fill_column(k: Index, filled: _Filled) -> _Filled:
        column, moves = jacobian_column(columns, contact, directions, k)
        return _Filled(
            jacobian=filled.jacobian.at[slot, k].set(column),
            velocity=filled.velocity + column * columns.qvel[k],
            in_play=filled.in_play | moves,
        )

    def fill_tile(tile: Index, filled: _Filled) -> _Filled:
        stop = jnp.minimum((tile + 1) * TILE, tree.nv if is_whole else tree.padded_nv)
        after = loop(tile * TILE, stop, fill_column, filled._replace(in_play=jnp.bool(False)))
        return after._replace(in_play=filled.in_play.at[slot, tile].set(after.in_play))

    start = _Filled(jacobian=rows.jacobian, velocity=jnp.zeros(tree.condim, dtype), in_play=rows.in_play)
    filled = loop(0, tree.padded_nv // TILE if is_whole else columns.tiles, fill_tile, start)
    if is_whole and tree.padded_nv > tree.nv:
        padding = ds(tree.nv, tree.padded_nv - tree.nv)
        filled = filled._replace(jacobian=filled.jacobian.at[slot, padding].set(0))
    return filled
