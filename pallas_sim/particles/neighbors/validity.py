"""Whether the neighbour list still holds every pair that can touch.

It lists those that were within a skin of each other, so it does until a grain has moved by half of that.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.particles.forces.grains import ABSENT, Grain
from pallas_sim.particles.model.neighbor_list import Anchor, Neighbors
from pallas_sim.particles.model.periodic_box import PeriodicBox
from pallas_sim.particles.model.prescribed_motion import Instant
from pallas_sim.particles.walls import meshes
from pallas_sim.pytree import Struct, static

SKIN = 0.15  # of the mean diameter, unless the system sets one
ROUNDING_SHARE = 1 / 4  # of the skin: the most that is set aside for a grain's `rounding`


def rounding(farthest: Array | np.float32) -> Array | np.float32:
    """How far off the list may have a grain with such a coordinate, as it goes by high parts alone."""
    return 3 * np.finfo(farthest.dtype).eps * farthest


class Deformation(Struct):
    """How the box has carried grains along since the list was built."""

    center: Array  # (d,) then
    scale: Array  # (d,)
    slope: Array  # ()
    spent: Array  # () of the skin, by bringing grains closer or taking them further apart

    def carried(self, r: Array, box: PeriodicBox) -> Array:
        r = (r - self.center) * self.scale
        return box.center.high + r.at[0].add(self.slope * r[1])


class Allowance(Struct):
    """What `has_strayed` needs to know of the whole list."""

    skin: Array
    deformation: Deformation | None
    has_meshes: bool = static()


def _deformation(known: Neighbors, box: PeriodicBox) -> Deformation:
    assert known.frame is not None
    length = box.length.high
    scale = jnp.where(known.period > 0, length / jnp.where(known.period > 0, known.period, 1), 1)
    slid = jnp.zeros_like(known.skin) if box.tilt is None else box.tilt.high - known.frame.tilt
    slope = (slid - jnp.round(slid)) * length[0] / length[1]
    distortion = jnp.abs(scale - 1).max() + jnp.abs(slope) * scale.max()
    spent = distortion * (2 * known.frame.largest + jnp.abs(known.skin))
    return lax.stop_gradient(Deformation(center=known.frame.center, scale=scale, slope=slope, spent=spent))


def allowance(known: Neighbors, now: Instant) -> Allowance:
    deformation = _deformation(known, now.box) if now.box.deforms else None
    return Allowance(skin=known.skin, deformation=deformation, has_meshes=known.faces is not None)


def has_strayed(grain: Grain, anchor: Anchor, allowance: Allowance, box: PeriodicBox) -> Array:
    """Whether a grain may now touch one that is not on its list."""
    skin = allowance.skin
    doubt = jnp.minimum(rounding(jnp.abs(grain.r).sum() / 2), ROUNDING_SHARE * skin)
    allowed = skin / 2 - doubt - jnp.abs(grain.reach - anchor.rad)
    expected = anchor.r
    strayed = (grain.inverse_mass == 0) != (anchor.frozen > 0)
    if since := allowance.deformation:
        if allowance.has_meshes:  # which the box does not carry
            strayed |= (grain.r - anchor.r) @ (grain.r - anchor.r) > allowed * allowed
        expected = since.carried(anchor.r, box)
        allowed -= since.spent / 2
    moved = box.rough_offset(grain.r, expected)
    too_far = moved @ moved > allowed * allowed
    if grain.group is not None:
        strayed |= grain.group != anchor.group
        too_far &= grain.group != ABSENT
    return strayed | too_far | (allowed < 0)


def boundaries_have_changed(known: Neighbors, now: Instant) -> Array:
    """Whether the box has other sides than the list was built for, or a mesh has moved too far."""
    changed = jnp.zeros((), bool) if now.box.deforms else (known.period != now.box.period).any()
    if known.faces and now.walls and now.walls.faces and now.walls_move:
        changed |= meshes.have_moved(now.walls.faces, known.faces, known.skin)
    return changed
