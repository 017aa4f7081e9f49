"""The stages of a step in which grains act on the boundaries. Each changes only the clock."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.twofold import Twofold
from pallas_sim.loops import rarely
from pallas_sim.particles.forces import bonds, loads, servo
from pallas_sim.particles.integrate.slots import Work
from pallas_sim.particles.model import plane_areas
from pallas_sim.particles.model.control import CUT_GRAINS, HAS_NO_AREA, IS_OFF, IS_TOO_LIGHT, Control, Wear
from pallas_sim.particles.model.prescribed_motion import Instant


class Share(NamedTuple):
    """Which of its rows a slab owns, and the name of the devices' axis. A whole system has neither."""

    owned: Array | None = None
    ring: str | None = None

    def total(self, sums: Any) -> Any:
        return sums if self.ring is None else lax.psum(sums, self.ring)


WHOLE = Share()


def _over_grains(kernel: Any, work: Work, now: Instant, share: Share) -> Any:
    known, rows = work.neighbors, loads.Rows(mass=work.mass, owned=share.owned)
    return share.total(kernel(known.order, work.grains, known.links, rows, now))


def load_walls(work: Work, now: Instant, share: Share) -> Work:
    """Plans the next step of the walls that their loads move."""
    if (drives := now.drives) is None or now.walls is None:
        return work
    clock, areas, encloses = work.clock, drives.area, np.array(drives.encloses)
    if encloses.any():
        areas = jnp.where(encloses, plane_areas.areas(now.walls, now.box), areas)
    found, amount = _over_grains(loads.on_walls, work, now, share)
    normals = plane_areas.normals(now.walls)
    control = servo.planned_for_walls(Control.of(clock.wall_control), found, amount, normals, areas, now)

    is_open = encloses & (areas <= 0) & (True if now.walls.active is None else now.walls.active)
    is_too_light = found.impedance * now.time_step * drives.mobility.max(1) > 2  # for leapfrog to be stable
    faults = (HAS_NO_AREA * is_open + IS_TOO_LIGHT * is_too_light).astype(np.int32)
    return work.replace(clock=clock.replace(wall_control=control.table, wall_flags=clock.wall_flags | faults))


def wear_faces(work: Work, now: Instant, share: Share) -> Work:
    """Adds this step to the faces' impulse and wear. It must come before the histories advance."""
    if now.wear_coefficients is None or (wear := work.clock.wear) is None:
        return work
    found = _over_grains(loads.on_faces, work, now, share)
    lasting = jnp.append(jnp.full(found.shape[1] - 1, now.dt), now.dt > 0)  # an impact counts once
    gain = found * lasting[None] * now.wear_coefficients
    total = Twofold(wear.total, wear.lost).plus_small(gain)
    return work.replace(clock=work.clock.replace(wear=Wear(total=total.high, lost=total.low)))


def watch_switches(work: Work, now: Instant, share: Share) -> Work:
    """Notes if a wall has been switched on in the midst of grains."""
    if now.walls is None or (active := now.walls.active) is None:
        return work
    flags = work.clock.wall_flags
    came_on = active & ((flags & IS_OFF) > 0)

    def inspected(flags: Array, came_on: Array, work: Work, now: Instant, owned: Array | None) -> Array:
        cuts = _over_grains(loads.cut_by_walls, work, now, share._replace(owned=owned))
        return jnp.where(came_on & (cuts > 0), flags | CUT_GRAINS, flags)

    flags = rarely(came_on.any(), inspected, flags, came_on, *lax.stop_gradient((work, now)), share.owned)
    flags = jnp.where(active, flags & ~IS_OFF, flags | IS_OFF)
    return work.replace(clock=work.clock.replace(wall_flags=flags))


def load_box(work: Work, now: Instant, share: Share) -> Work:
    """Every few steps, plans the strain rates of a box that holds a stress."""
    if now.barostat is None:
        return work

    def planned(table: Array, work: Work, now: Instant, owned: Array | None) -> Array:
        found, amount = share.total(_in_box(work, now, owned))
        return servo.planned_for_box(Control.of(table), found, amount, now).table

    is_due, clock = work.clock.steps % servo.BOX_INTERVAL == 0, work.clock
    # The histories have advanced already, and so must not again.
    table = rarely(is_due, planned, clock.box_control, work, now.replace(dt=0 * now.dt), share.owned)
    return work.replace(clock=clock.replace(box_control=table))


def _in_box(work: Work, now: Instant, owned: Array | None) -> tuple[servo.InBox, servo.Amount]:
    known, rows = work.neighbors, loads.Rows(mass=work.mass, owned=owned, clumps=work.clumps)
    if work.bonds:
        rows = rows._replace(
            ends=work.bonds.ends, pulls=bonds.pulled(work.bonds, known.slot, work.grains, now)[1]
        )
    every = jnp.arange(len(known.order), dtype=jnp.int32)
    found, amount = loads.in_box(known.order, every, known.links, work.grains, rows, now)
    if large := known.large:
        more = loads.of_large_in_box(large.rows, known.slot[large.rows], large.links, work.grains, rows, now)
        found = servo.InBox(*map(jnp.add, found, more))
    return found, amount
