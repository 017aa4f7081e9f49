"""Time, and what moves with it by prescription: walls and the box."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.quaternions import UPRIGHT, turning
from pallas_sim.particles.laws import BuiltIn
from pallas_sim.particles.model.types import Clock, Moved, System
from pallas_sim.particles.walls.tables import tabulated


def started(walls: int, dim: int, dtype: Any, seed: Any) -> Clock:
    zero = Moved(*(jnp.zeros(shape, dtype) for shape in ((), (walls, dim), (walls, 4), (), (dim,))))
    moved = zero.replace(turn=jnp.tile(jnp.array([UPRIGHT], dtype), (walls, 1)))
    return Clock(moved, zero, jnp.uint32(0), jnp.asarray(seed).astype(jnp.uint32), jnp.zeros((), bool))


def walls_move(system: System) -> bool:
    return bool(system.walls) and system.walls.velocity is not None


def box(system: System, clock: Clock) -> tuple[Array, Array]:
    """The lowest corner and the sides of the box, which stretches about its middle."""
    growth = system.box_length * jnp.expm1(clock.moved.strain)
    return system.box_anchor - growth / 2, system.box_length + growth


def _updated(system: System, clock: Clock, walls: bool, sides: bool) -> System:
    changes: dict[str, Any] = {"tilt": None if system.shear_rate is None else clock.moved.tilt}
    if walls:
        changes["walls"] = system.walls.posed(clock.moved.shift, clock.moved.turn)
    if sides:
        changes["box_anchor"], changes["box_length"] = box(system, clock)
    return dataclasses.replace(system, **changes)  # type: ignore[type-var]


def prepared(system: System, clock: Clock) -> System:
    """The system in the form that kernels read, with whatever does not move in its place."""
    law = system.law._mixed() if isinstance(system.law, BuiltIn) else system.law
    system = dataclasses.replace(system, law=law, walls=tabulated(system.walls))  # type: ignore[type-var]
    return _updated(system, clock, bool(system.walls) and not walls_move(system), system.strain_rate is None)


def present(system: System, clock: Clock) -> System:
    """A prepared system, with whatever moves in its place too."""
    return _updated(system, clock, walls_move(system), system.strain_rate is not None)


def ticked(clock: Clock, system: System, dt: Array) -> Clock:
    steps = {"time": dt}
    if walls_move(system):
        steps["shift"] = system.walls.velocity * dt
        steps["turn"] = jax.vmap(turning)(clock.moved.turn, system.walls.omega * dt)
    if system.strain_rate is not None:
        steps["strain"] = system.strain_rate * dt
    if system.shear_rate is not None:
        sides = system.box_length if system.strain_rate is None else box(system, clock)[1]
        steps["tilt"] = system.shear_rate * dt * sides[1] / sides[0]
    moved, lost = {}, {}
    for name, step in steps.items():  # Kahan's sum
        before, step = getattr(clock.moved, name), step + getattr(clock.lost, name)
        moved[name] = before + step
        lost[name] = step - (moved[name] - before)
    if "tilt" in moved:
        moved["tilt"] -= jnp.round(moved["tilt"])
    return clock.replace(
        moved=clock.moved.replace(**moved), lost=clock.lost.replace(**lost), steps=clock.steps + (dt > 0)
    )
