"""From the momentum of the nodes to their new velocities."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.mpm import contact
from pallas_sim.mpm.contact import Loads, Neighbor, Node
from pallas_sim.mpm.grid import window
from pallas_sim.mpm.transfer import NEAR_WALL, Setting, Spread, record, total
from pallas_sim.toolkit import builtin_kernel

_LEAST_MASS = 1e-12  # of a typical particle's: the slope of a quotient by less would overflow


def _unheld(momentum: Array, setting: Setting) -> Array:
    """A node's record if no wall acts."""
    has_mass = momentum[-1] > _LEAST_MASS
    velocity = momentum[: len(setting.gravity)] * (1 / jnp.where(has_mass, momentum[-1], 1))
    velocity = jnp.where(has_mass, velocity + setting.dt * setting.gravity, 0)
    return record(velocity, has_mass.astype(momentum.dtype))


def _located(index: Array, column: Array, closeness: Array, setting: Setting) -> tuple[Array, Node]:
    """A node's place on the grid, and what the walls need to know of it."""
    grid, layout = setting.grid, setting.layout
    place = layout.node(grid, index, column)
    close = total(window(closeness, [start], (3,)).sum(0) for start in layout.runs(grid, place).values())
    x = place.astype(close.dtype) * grid.cell
    return place, Node(x=x, closeness=close, frame=setting.frame, cell=grid.cell, dt=setting.dt)


def _record_at(records: Array, place: Array, setting: Setting) -> Array:
    """Zeros for a node that is not stored."""
    grid, layout = setting.grid, setting.layout
    return jnp.where(layout.stores(grid, place), window(records, [layout.index(grid, place)], (1,))[0], 0)


def _first_pass(
    momentum: Array, index: Array, column: Array, spread: tuple[Array, Array], setting: Setting
) -> tuple[Array, Array, Loads]:
    """A node's record with the walls' support and once it is also held, and the impulse of that support."""
    (momenta, closeness), colliders, dim = spread, setting.colliders, len(setting.gravity)
    assert colliders is not None
    mass, unheld = momentum[-1], _unheld(momentum, setting)
    free = unheld, unheld, contact.no_loads(colliders, setting.gravity)

    def near(place: Array, node: Node) -> tuple[Array, Array, Loads]:
        def lookup(shift: Array) -> Neighbor:
            other = _record_at(momenta, place + shift, setting)
            found = _unheld(other, setting)
            return Neighbor(velocity=found[:dim], weight=found[-1] * other[-1] / mass)

        velocity, loads = contact.supported(colliders, node, unheld[:dim], lookup)
        guess, kind = contact.held(colliders, node, velocity, None)[0], jnp.full_like(mass, NEAR_WALL)
        return record(velocity, kind), record(guess, kind), jax.tree.map(lambda x: mass * x, loads)

    def searched() -> tuple[Array, Array, Loads]:
        place, node = _located(index, column, closeness, setting)
        return lax.cond((node.closeness > 0).any(), lambda: near(place, node), lambda: free)

    return lax.cond(mass > _LEAST_MASS, searched, lambda: free)


def _second_pass(
    own: Array, momentum: Array, index: Array, column: Array, shared: tuple[Array, Array], setting: Setting
) -> tuple[Array, Loads]:
    """A node's last record, now that it knows what the others do, and the impulse of holding it."""
    (guesses, closeness), colliders, dim = shared, setting.colliders, len(setting.gravity)
    assert colliders is not None

    def near() -> tuple[Array, Loads]:
        place, node = _located(index, column, closeness, setting)

        def lookup(shift: Array) -> Neighbor:
            other = _record_at(guesses, place + shift, setting)
            return Neighbor(velocity=other[:dim], weight=other[-1])

        velocity, loads = contact.held(colliders, node, own[:dim], lookup)
        return record(velocity, own[-1]), jax.tree.map(lambda x: momentum[-1] * x, loads)

    return lax.cond(own[-1] == NEAR_WALL, near, lambda: (own, contact.no_loads(colliders, setting.gravity)))


_in_open_space = builtin_kernel(_unheld, (0, None), donate=0)
_first = builtin_kernel(_first_pass, (0, 0, 0, None, None), out_axes=(0, 0, "sum"))
_second = builtin_kernel(_second_pass, (0, 0, 0, 0, None, None), out_axes=(0, "sum"), donate=0)


def on_grid(spread: Spread, setting: Setting) -> tuple[Array, Loads | None]:
    """The records of the nodes, and the impulse on each wall over the typical mass."""
    if setting.colliders is None:
        return _in_open_space(spread.momentum, setting), None
    index = jnp.asarray(np.arange(len(spread.momentum), dtype=np.int32))
    nodes = spread.momentum, index, setting.layout.columns
    supported, guesses, support = _first(*nodes, (spread.momentum, spread.closeness), setting)
    records, holding = _second(supported, *nodes, (guesses, spread.closeness), setting)
    return records, jax.tree.map(operator.add, support, holding)
