"""The periodic box, for one grain or pair. Under shear, the image above it in y slides along x."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.particles.model.types import System


def period(system: System) -> Array:
    return jnp.where(np.array(system.periodic), system.box_length, 0)


def center(system: System) -> Array:
    return system.box_anchor + system.box_length / 2


def deforms(system: System) -> bool:
    return system.tilt is not None or system.strain_rate is not None


def _less_whole_boxes(x: Array, boxes: Array, system: System) -> Array:
    return jnp.where(np.array(system.periodic), x - boxes * system.box_length, x)


def _less_slide(x: Array, boxes_up: Array, system: System) -> Array:
    return x.at[0].add(-boxes_up * (system.tilt * system.box_length[0]))


def _boxes_up(offset: Array, system: System) -> Array:
    return jnp.round(offset[1] * (1 / system.box_length)[1])


def rij(ri: Array, rj: Array, system: System) -> Array:
    """From the nearest image of j to i."""
    offset = ri - rj if system.tilt is None else _less_slide(ri - rj, _boxes_up(ri - rj, system), system)
    return _less_whole_boxes(offset, jnp.round(offset * (1 / system.box_length)), system)


def nearest_velocity(vj: Array, ri: Array, rj: Array, system: System) -> Array:
    """Of the image of j that is nearest to i."""
    if system.tilt is None:
        return vj
    return vj.at[0].add(_boxes_up(ri - rj, system) * (system.shear_rate * system.box_length[1]))


def vij(one: Any, other: Any, offset: Array, system: System) -> Array:
    """One grain's velocity relative to the nearest image of another, with what the box's stretching adds."""
    velocity = one.v - nearest_velocity(other.v, one.r, other.r, system)
    return velocity if system.strain_rate is None else velocity + system.strain_rate * offset


def wrap(r: Array, v: Array, system: System) -> tuple[Array, Array]:
    """The position and velocity of the image of a point that lies in the box, along periodic axes."""
    if system.tilt is not None:
        up = jnp.floor((r - system.box_anchor) / system.box_length)[1]
        r, v = _less_slide(r, up, system), v.at[0].add(-up * (system.shear_rate * system.box_length[1]))
    return _less_whole_boxes(r, jnp.floor((r - system.box_anchor) / system.box_length), system), v


def stretched(r: Array, system: System) -> Array:
    """A point after the box has carried it along for `system.dt`."""
    if system.strain_rate is None:
        return r
    return r + jnp.expm1(system.strain_rate * system.dt) * (r - center(system))


def streaming(r: Array, system: System) -> Array:
    """The velocity of the imposed shear flow, which is zero at the middle of the box."""
    still = jnp.zeros_like(r)
    return still if system.tilt is None else still.at[0].set(system.shear_rate * (r[1] - center(system)[1]))


def slope(system: System) -> Any:
    return 0 if system.tilt is None else system.tilt * system.box_length[0] / system.box_length[1]


def upright(r: Array, system: System) -> Array:
    """Coordinates in which the images of a sheared box lie on a rectangular lattice."""
    return r if system.tilt is None else r.at[..., 0].add(-slope(system) * (r[..., 1] - center(system)[1]))
