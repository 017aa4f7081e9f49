"""The accelerations of one grain. Each grain sums its own contacts, so there are no atomics."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels.lanes import ragged_loop
from pallas_sim.particles.geometry import moment, rij, spin_cross
from pallas_sim.particles.laws import Contact
from pallas_sim.particles.types import Links, System
from pallas_sim.pytree import Struct

_INERTIA = {2: 1 / 2, 3: 2 / 5}  # of a disc and a sphere, over m R^2


class Grain(Struct):
    """What a neighbour needs to know. Position and radius come first, so that one load tests for contact."""

    r: Array
    rad: Array
    v: Array
    inverse_mass: Array  # 0 if frozen
    omega: Array


class Rates(Struct):
    a: Array
    alpha: Array


def row(tree: Any, j: Array) -> Any:
    """Item j of every leaf, for a j that is never negative."""
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, j, keepdims=False, allow_negative_indices=False), tree
    )


def with_row(x: Array, k: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(x, value, k, 0, allow_negative_indices=False)


def has_history(system: System) -> bool:
    """Whether the law keeps a history. Raises if it does not return what a law must."""
    scalar = jax.ShapeDtypeStruct((), system.dt.dtype)
    vector = jax.ShapeDtypeStruct((len(system.periodic),), scalar.dtype)
    contact = jax.tree.unflatten(_CONTACT, [vector, scalar, scalar, vector, scalar, scalar, vector, scalar])
    result = jax.eval_shape(lambda law, contact: law(contact), system.law, contact)
    parts = result if isinstance(result, tuple) and len(result) == 2 else (result,)
    if any(getattr(part, "shape", None) != vector.shape for part in parts):
        raise ValueError(
            f"the law returns {jax.tree.map(jnp.shape, result)} but must return a force of shape "
            f"{vector.shape}, such as `magnitude * contact.normal`, or that and a history of the same shape"
        )
    return len(parts) == 2


_CONTACT = jax.tree.structure(Contact(*[0] * 8))  # type: ignore[arg-type]


def _respond(
    own: Grain, other: Grain, normal: Array, overlap: Array, rad: Array, history: Any, system: System
) -> Any:
    """The acceleration, angular acceleration and new history that one contact gives."""
    velocity = own.v - other.v
    normal_speed = velocity @ normal
    slip = (
        velocity - normal_speed * normal - spin_cross(own.rad * own.omega + other.rad * other.omega, normal)
    )
    mobility = own.inverse_mass + other.inverse_mass
    mobility = jnp.where(mobility > 0, mobility, 1)  # plain XLA also visits the list's unused entries
    remembered = jnp.zeros_like(normal) if history is None else history
    result = system.law(
        Contact(normal, overlap, normal_speed, slip, rad, 1 / mobility, remembered, system.dt)
    )
    force, history = jax.tree.map(
        lambda x: x.astype(normal.dtype), (result, None) if history is None else result
    )
    # Dividing each term by the inertia, not the sum, spares the gradient a second pass over the contacts.
    leverage = (overlap / 2 - own.rad) * (own.inverse_mass / (_INERTIA[len(normal)] * own.rad * own.rad))
    return force * own.inverse_mass, leverage * moment(normal, force), history


def _if_touching(touching: Array, respond: Any, own: Grain, history: Any) -> Any:
    return lax.cond(touching, respond, lambda: jax.tree.map(jnp.zeros_like, (own.v, own.omega, history)))


def _pair(slot: Array, own: Grain, j: Array, history: Any, grains: Grain, system: System) -> Any:
    other = row(grains, j)
    offset, reach = rij(own.r, other.r, system), own.rad + other.rad
    distance2 = offset @ offset

    def respond() -> Any:
        apart = distance2 > np.finfo(offset.dtype).tiny ** 0.8
        distance = jnp.sqrt(jnp.where(apart, distance2, 1))
        # Grains with one centre have no normal. They are pushed apart along x, in opposite directions.
        first = jnp.where(apart, offset[0], jnp.where(slot < j, -1, 1))
        normal = offset.at[0].set(first) * (1 / distance)
        overlap = jnp.maximum(reach - jnp.where(apart, distance, 0), reach * np.finfo(offset.dtype).eps / 4)
        return _respond(own, other, normal, overlap, own.rad * other.rad / reach, history, system)

    return _if_touching(distance2 < reach * reach, respond, own, history)


def _wall(own: Grain, point: Array, normal: Array, history: Any, system: System) -> Any:
    overlap = own.rad - (own.r - point) @ normal
    at_rest = jax.tree.map(jnp.zeros_like, own)
    touching = (overlap > 0) & (own.inverse_mass > 0)
    return _if_touching(
        touching, lambda: _respond(own, at_rest, normal, overlap, own.rad, history, system), own, history
    )


def _summed(count: Any, bound: int, contact: Any, load: Any, histories: Any, reversible: bool) -> Any:
    """Adds the accelerations of `contact(k, history)` for each k to `load`, and updates the histories."""

    def add(k: Array, carry: Any) -> Any:
        (a, alpha), updated = carry
        more_a, more_alpha, history = contact(k, row(histories if reversible else updated, k))
        updated = jax.tree.map(lambda x, y: with_row(x, k, y), updated, history)
        return (a + more_a, alpha + more_alpha), updated

    if reversible:
        return ragged_loop(count, bound, add, (load, histories))
    return lax.fori_loop(np.int32(0), count, add, (load, histories))


def accelerate(
    slot: Array, own: Grain, links: Links, grains: Grain, system: System, reversible: bool
) -> tuple[Rates, Links]:
    """One grain's accelerations, with its contacts' histories advanced by `system.dt`.

    Histories are updated in place, unless `reversible`: reverse mode would tape them all per contact.
    """

    def pair(k: Array, history: Any) -> Any:
        return _pair(slot, own, row(links.index, k), history, grains, system)

    load = jnp.zeros_like(own.v), jnp.zeros_like(own.omega)
    load, history = _summed(links.count, len(links.index), pair, load, links.history, reversible)
    wall_history = links.wall_history
    if system.walls:
        points = jnp.stack([wall.point for wall in system.walls])
        normals = jnp.stack([wall.normal / jnp.linalg.norm(wall.normal) for wall in system.walls])

        def wall(k: Array, history: Any) -> Any:
            return _wall(own, row(points, k), row(normals, k), history, system)

        count = np.int32(len(points))
        load, wall_history = _summed(count, len(points), wall, load, wall_history, reversible)
    a, alpha = load
    a += jnp.where(own.inverse_mass > 0, system.gravity, 0)
    return Rates(a, alpha), links.replace(history=history, wall_history=wall_history)
