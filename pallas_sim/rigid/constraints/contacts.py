"""Turns the contacts that were found into constraint rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry.vectors import cross, matvec
from pallas_sim.kernels import Index, get, get_all, loop, put, put_all
from pallas_sim.rigid.collision import Found, Touch, contact_frame
from pallas_sim.rigid.constraints.costs import Cone, Pyramid
from pallas_sim.rigid.constraints.impedance import Softness, Surface, contact_surface, row_stiffness, softness
from pallas_sim.rigid.constraints.rows import ContactRows
from pallas_sim.rigid.model.capacity import pair_table
from pallas_sim.rigid.model.system import TILE, System
from pallas_sim.rigid.smooth.kinematics import Poses


class Contact(NamedTuple):
    """Where, and along what, the motion of one body relative to another is measured, and what resists it."""

    pos: Array
    frame: Array  # (3, 3), one axis a row
    scale: Array  # (axes,) their lengths, for sliding and then for turning
    geoms: tuple[Index, Index]
    chains: tuple[Index, Index]  # the last DoF of each body
    soft: Softness
    law: Pyramid | Cone

    def directions(self) -> tuple[Array, Array]:
        """The scaled axes for sliding (3, 3) and those for turning (axes - 3, 3)."""
        return self.frame * self.scale[:3, None], self.frame[: len(self.scale) - 3] * self.scale[3:, None]

    def reference(self, velocity: Array) -> Array:
        """The rows' aref, from the velocity along the axes."""
        return self.soft.reference(self.law.spread(velocity))


def along_axes(directions: tuple[Array, Array], angular: Array, linear: Array) -> Array:
    sliding, turning = directions
    along = matvec(sliding, linear)
    return jnp.concatenate([along, matvec(turning, angular)]) if len(turning) else along


def contact_terms(system: System, pair: Index, touch: Touch) -> Contact:
    tree = system.topology
    a, b, explicit = get(pair_table(tree), pair)
    surface, margin = contact_surface(system, a, b, explicit)
    soft = softness(system, surface.solref, surface.solimp, touch.dist - margin)
    weight_a, weight_b = (get(system._weights.body, get(tree.geom_bodyid, geom)) for geom in (a, b))
    lastdof = tree.body_lastdof[tree.geom_bodyid]
    chains = get(lastdof, a), get(lastdof, b)
    acts = (touch.dist < margin) & (chains[0] != chains[1])  # not in the gap, nor within one rigid link

    def stiffness(softer: Array | int) -> Array:
        return jnp.where(acts, row_stiffness(soft.compliance * softer, weight_a + weight_b), 0)

    law: Pyramid | Cone
    if system.opt.cone == "pyramidal":
        law, lengths = _pyramid(system, surface, stiffness), surface.friction
    else:
        law = Cone(stiffness(1), surface.friction[0] * lax.rsqrt(system.opt.impratio))
        lengths, soft = surface.friction / law.friction, _cone_softness(system, surface, explicit, soft)
    exists = jnp.arange(1, tree.condim, dtype=jnp.int32) < surface.condim
    scale = jnp.concatenate([jnp.ones(1, lengths.dtype), jnp.where(exists, lengths, 0)])
    return Contact(touch.pos, contact_frame(touch), scale, (a, b), chains, soft, law)


def _pyramid(system: System, surface: Surface, stiffness: Callable[[Array], Array]) -> Pyramid:
    # MuJoCo softens a pyramid's edges so that together they act like the elliptic cone.
    mu2, edges = surface.friction[0] ** 2, 2 * system.topology.condim - 2
    edge = stiffness(jnp.where(surface.condim == 1, 4, 2 * mu2 * (1 + mu2) / system.opt.impratio))
    if edges == 4:
        return Pyramid(edge)
    return Pyramid(
        jnp.where(jnp.arange(edges, dtype=jnp.int32) < jnp.maximum(2 * surface.condim - 2, 4), edge, 0)
    )


def _cone_softness(system: System, surface: Surface, explicit: Index, soft: Softness) -> Softness:
    """Only the normal has a spring, and an explicit pair may damp the other axes in a way of their own."""
    rubbing, normal = soft.damping, jnp.arange(system.topology.condim, dtype=jnp.int32) == 0
    if len(system.pair_solreffriction) and not system.topology.override:
        solref = get(system.pair_solreffriction, jnp.maximum(explicit, 0))
        own = softness(system, solref, surface.solimp, jnp.zeros_like(rubbing)).damping
        rubbing = jnp.where((explicit >= 0) & jnp.any(solref != 0), own, rubbing)
    return soft._replace(
        push=jnp.where(normal, soft.push, 0), damping=jnp.where(normal, soft.damping, rubbing)
    )


class Columns(NamedTuple):
    """The DoFs over which Jacobians are laid out: all of them, or those of one island."""

    motion: Array  # (n, 6)
    origin: Array  # (n, 3)
    qvel: Array  # (n,)
    reach: Callable[[Index], tuple[Index, Index]]  # a column's DoF, and one past its last descendant
    tiles: Array | None  # () int32; None for all DoFs


def all_columns(system: System, poses: Poses, qvel: Array) -> Columns:
    return Columns(
        poses.motion, poses.origin, qvel, lambda dof: (dof, get(system.topology.dof_end, dof)), None
    )


def empty_rows(system: System, found: Found, tiles: Array | None = None) -> ContactRows:
    slots, n, axes = len(found.pair), system.topology.padded_nv, system.topology.condim
    if slots > system.topology.most_contacts:
        raise ValueError(
            f"a scene of {system.nv} DoFs has room for at most {system.topology.most_contacts} contacts, but "
            f"max_contacts is {slots}; ask make_state for fewer, or split the scene into several environments"
        )
    elliptic, dtype = system.opt.cone == "elliptic", found.touch.dist.dtype

    def room(*shape: int) -> jax.Array:
        return lax.empty((slots, *shape), dtype)

    count = axes if elliptic else 2 * axes - 2
    laws = Cone(room(), room()) if elliptic else Pyramid(room() if axes == 3 else room(count))
    touches = lax.empty((slots, n // TILE), jnp.int32)
    return ContactRows(found.kept, room(count), laws, room(n, axes), touches, tiles)


def with_contact(
    system: System, found: Found, columns: Columns, k: Index, slot: Index, rows: ContactRows
) -> ContactRows:
    """The rows with contact k in this slot."""
    contact = contact_terms(system, get(found.pair, k), get_all(found.touch, k))
    jacobian, velocity, touches = _fill_jacobian(system, columns, contact, slot, rows)
    aref, laws = put_all((rows.aref, rows.laws), (contact.reference(velocity), contact.law), slot)
    return rows.replace(aref=aref, laws=laws, jacobian=jacobian, touches=touches)


def contact_rows(system: System, poses: Poses, found: Found, qvel: Array) -> ContactRows:
    columns = all_columns(system, poses, qvel)
    return loop(
        0,
        found.kept,
        lambda k, rows: with_contact(system, found, columns, k, k, rows),
        empty_rows(system, found),
    )


def _fill_jacobian(
    system: System, columns: Columns, contact: Contact, slot: Index, rows: ContactRows
) -> tuple[Array, Array, Array]:
    """The Jacobians, this contact's times qvel, and the tiles in play."""
    tree, directions, dtype = system.topology, contact.directions(), contact.pos.dtype
    is_whole = columns.tiles is None
    Carry = tuple[Array, Array, Array]

    def fill_column(k: Index, carry: Carry) -> Carry:
        jacobian, velocity, in_play = carry
        # A DoF moves a body whose last DoF is among its descendants: a range test, so no gathers.
        (dof, end), motion = columns.reach(k), get(columns.motion, k)
        first, second = ((dof <= last) & (last < end) for last in contact.chains)
        linear = motion[3:] + cross(motion[:3], contact.pos - get(columns.origin, k))
        column = along_axes(directions, motion[:3], linear) * (second.astype(dtype) - first.astype(dtype))
        return (
            put(jacobian, column, slot, k),
            velocity + column * get(columns.qvel, k),
            in_play | (first != second),
        )

    def fill_tile(tile: Index, carry: Carry) -> Carry:
        jacobian, velocity, touches = carry
        stop = jnp.minimum((tile + 1) * TILE, tree.nv if is_whole else tree.padded_nv)
        jacobian, velocity, in_play = loop(
            tile * TILE, stop, fill_column, (jacobian, velocity, jnp.bool(False))
        )
        return jacobian, velocity, put(touches, in_play, slot, tile)

    start = rows.jacobian, jnp.zeros(tree.condim, dtype), rows.touches
    jacobian, velocity, touches = loop(
        0, tree.padded_nv // TILE if is_whole else columns.tiles, fill_tile, start
    )
    if is_whole and tree.padded_nv > tree.nv:
        jacobian = put(jacobian, jnp.zeros((tree.padded_nv - tree.nv, tree.condim)), slot, tree.nv)
    return jacobian, velocity, touches
