"""Time, and what moves with it: walls and the box."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from pallas_sim.geometry import twofold
from pallas_sim.geometry.quaternions import UPRIGHT
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.walls import motion
from pallas_sim.geometry.walls.shapes import Wall
from pallas_sim.geometry.walls.tables import Pose, Walls, tabulated
from pallas_sim.kernels import builtin_kernel
from pallas_sim.particles.laws import BuiltIn, Conduction
from pallas_sim.particles.model import control, fields
from pallas_sim.particles.model.control import Barostat, Control, Drives
from pallas_sim.particles.model.fixed_point import Tiling, tiling
from pallas_sim.particles.model.periodic_box import PeriodicBox
from pallas_sim.particles.model.types import BodyForce, Bond, Clock, Langevin, Moved, State, System
from pallas_sim.pytree import Struct, static

PRESSING_STEPS = 16  # 1 / (omega dt) of a contact that lasts the usual 50 steps


class Sizes(Struct):
    """Upper bounds for a whole call."""

    reach: Array  # () of a grain, from its centre
    skin: Array  # ()


class Instant(Struct):
    """A system in the form that kernels read, with its box and its walls where they are at one time."""

    dt: Array  # () the time since forces were last evaluated: a step, or zero
    time_step: Array  # () the system's
    box: PeriodicBox
    walls: Walls | None
    gravity: Array
    law: Any  # with a table for each parameter that differs between materials
    skin: Array | None
    body_force: BodyForce | None
    thermostat: Langevin | None
    bond: Bond | None
    search: str = static()
    sizes: Sizes | None = None  # of the grains, while they are in slots
    tiling: Tiling | None = None  # for their places
    has_fields: bool = static(default=False)
    conduction: Conduction | None = None
    wall_fields: dict[str, tuple[Array, Array]] | None = (
        None  # which walls hold each field, and at what value
    )
    drives: Drives | None = None  # if loads move any wall
    barostat: Barostat | None = None
    wear_coefficients: Array | None = None

    @property
    def walls_move(self) -> bool:
        return self.walls is not None and self.walls.velocity is not None


def started(walls: int, dim: int, dtype: DTypeLike, seed: Array | int) -> Clock:
    zero = Moved(
        time=jnp.zeros((), dtype),
        shift=jnp.zeros((walls, dim), dtype),
        turn=jnp.zeros((walls, 4), dtype),
        tilt=jnp.zeros((), dtype),
        strain=jnp.zeros(dim, dtype),
    )
    return Clock(
        moved=zero.replace(turn=jnp.tile(jnp.array([UPRIGHT], dtype), (walls, 1))),
        lost=zero,
        steps=jnp.uint32(0),
        seed=jnp.asarray(seed).astype(jnp.uint32),
        torn=jnp.zeros((), bool),
    )._completed()


def _in_precision(system: System, dtype: DTypeLike) -> System:
    walls = tuple(wall._in_precision(dtype) for wall in system.walls)
    system = Struct.replace(system._in_precision(dtype), walls=walls)
    return jax.tree.map(lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, system)


def prepared(system: System, clock: Clock) -> Instant:
    """With all in its place that does not move. `present` places the rest."""
    dtype = clock.moved.time.dtype
    system = _in_precision(system, dtype)
    still = jnp.zeros_like(system.gravity)
    box = PeriodicBox(
        anchor=system._precise("box_anchor"),
        length=system._precise("box_length"),
        tilt=None if system.shear_rate is None else clock.reading("tilt"),
        shear_rate=system.shear_rate,
        strain_rate=still if system.strain_rate is None and system.stress is not None else system.strain_rate,
        periodic=system.periodic,
    )
    start = Instant(
        dt=system.dt,
        time_step=system.dt,
        box=box,
        walls=tabulated(system.walls),
        gravity=system.gravity,
        law=system.law._mixed() if isinstance(system.law, BuiltIn) else system.law,
        skin=system.skin,
        body_force=system.body_force,
        thermostat=system.thermostat,
        bond=system.bond,
        search=system.search,
        has_fields=system.fields is not None,
        conduction=system.conduction,
        wall_fields=fields.of_walls(system.walls, system.fields),
        drives=control.drives_of(system.walls, still),
        barostat=control.barostat_of(system.stress, system.max_strain_rate, system.periodic),
        wear_coefficients=control.wear_coefficients(system.walls),
    )
    if box.strain_rate is None:
        start = _with_box_strained(start, clock)
    return start if start.walls_move else _with_walls_posed(start, clock)


def present(start: Instant, clock: Clock) -> Instant:
    """A `prepared` system, with whatever moves in its place too."""
    now = _controlled(start, clock)
    if start.box.tilt is not None:
        now = now.replace(box=now.box.replace(tilt=clock.reading("tilt")))
    if start.box.strain_rate is not None:
        now = _with_box_strained(now, clock)
    if start.sizes and start.box.deforms:
        now = tiled(now, start.sizes)
    if start.walls_move:
        return _with_walls_posed(now, clock)
    return now.replace(walls=now.walls and motion.switched(now.walls, clock.reading("time")))


def _controlled(start: Instant, clock: Clock) -> Instant:
    """With the rates that the loads have asked for added to those that are prescribed."""
    box, walls = start.box, start.walls
    if start.barostat is not None:
        assert box.strain_rate is not None
        box = box.replace(strain_rate=box.strain_rate + Control.of(clock.box_control).last.rate)
    if start.drives is not None and walls is not None and walls.velocity is not None:
        walls = walls.replace(velocity=walls.velocity + Control.of(clock.wall_control).last.rate)
    return start.replace(box=box, walls=walls)


def resumed(clock: Clock, start: Instant) -> Clock:
    """Without what it remembers of walls and axes that are no longer controlled or switched."""
    is_loaded = np.array(start.drives.is_loaded)[:, None] if start.drives else False
    holds = np.array(start.barostat.holds) if start.barostat else False

    def kept(table: Array, where: Any) -> Array:
        return (
            jnp.where(np.broadcast_to(where, table.shape), table, 0)
            if np.any(where)
            else jnp.zeros_like(table)
        )

    if start.walls and start.walls.switches is None:
        clock = clock.replace(wall_flags=clock.wall_flags & ~control.IS_OFF)
    return clock.replace(
        wall_control=kept(clock.wall_control, is_loaded), box_control=kept(clock.box_control, holds)
    )


def tiled(now: Instant, sizes: Sizes) -> Instant:
    # A contact yields by g / omega^2 under the grain's weight.
    sag = jnp.abs(now.gravity).max() * (PRESSING_STEPS * now.time_step) ** 2
    return now.replace(sizes=sizes, tiling=tiling(now.box, sizes.reach, sizes.skin, sag))


def instant_of(state: State, system: System) -> Instant:
    return present(prepared(system, state.clock), state.clock)


def _with_walls_posed(start: Instant, clock: Clock) -> Instant:
    if start.walls is None:
        return start
    return start.replace(walls=motion.at_time(start.walls, _pose(clock), clock.reading("time")))


def _pose(clock: Clock) -> Pose:
    return Pose(shift=clock.reading("shift"), turn=clock.reading("turn"), lag=clock.lag)


def _strained_axis(anchor: Twofold, length: Twofold, strain: Twofold) -> tuple[Twofold, Twofold]:
    """The box stretches about its middle."""
    growth = length * twofold.expm1(strain)
    return anchor - growth.scaled(0.5), length + growth


_strain = builtin_kernel(_strained_axis)


def _with_box_strained(start: Instant, clock: Clock) -> Instant:
    if not any(start.box.periodic):
        return start
    anchor, length = _strain(start.box.anchor, start.box.length, clock.reading("strain"))
    return start.replace(box=start.box.replace(anchor=anchor, length=length))


def ticked(clock: Clock, start: Instant, dt: Array) -> Clock:
    """The clock `dt` later. `start` is a `prepared` system."""
    if start.drives is not None:
        clock = clock.replace(wall_control=control.carried_out(clock.wall_control, dt))
    if start.barostat is not None:
        clock = clock.replace(box_control=control.carried_out(clock.box_control, dt))
    start = _controlled(start, clock)
    box, walls = start.box, start.walls
    readings = {"time": clock.reading("time").plus_small(dt)}
    if walls and start.walls_move:
        pose = motion.advanced(walls, _pose(clock), clock.reading("time"), dt)
        readings |= {"shift": pose.shift, "turn": pose.turn}
        clock = clock.replace(lag=pose.lag)
    sides = box.length.high
    if box.strain_rate is not None:
        readings["strain"] = clock.reading("strain").plus_small(box.strain_rate * dt)
        sides = sides * jnp.exp(clock.moved.strain)
    if box.shear_rate is not None:
        tilt = clock.reading("tilt").plus_small(box.shear_rate * dt * sides[1] / sides[0])
        readings["tilt"] = tilt - jnp.round(tilt.high)
    return clock.with_readings(**readings).replace(steps=clock.steps + (dt > 0))


def box_on_host(system: System, clock: Clock) -> tuple[np.ndarray, np.ndarray]:
    """The lowest corner and the sides of the box as it now is, in float64."""
    anchor, length = (system._precise(name).on_host() for name in ("box_anchor", "box_length"))
    growth = length * np.expm1(clock.reading("strain").on_host())
    return anchor - growth / 2, length + growth


def points_on_host(wall: Wall, k: int, clock: Clock, points: np.ndarray) -> np.ndarray:
    """Where `wall`, the system's k-th, has carried points (m, d) that it was described with, in float64."""
    from scipy.spatial.transform import Rotation  # JAX depends on SciPy, but does not load this part

    dim, pivot = points.shape[1], wall._pivot().on_host()
    matrix = Rotation.from_quat(np.roll(clock.reading("turn").on_host()[k], -1)).as_matrix()[:dim, :dim]
    return (points - pivot) @ matrix.T + pivot + clock.reading("shift").on_host()[k]
