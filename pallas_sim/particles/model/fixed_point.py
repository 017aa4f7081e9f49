"""Places as 32-bit integers, from which float32 gets the offset of two neighbours to nine digits.

Neighbours are known to be close, so only the last digits of their positions matter. Space is cut into tiles
a few grains wide, and a place says where a centre is within its tile, in 2^32 units. The difference of two
places wraps round as integers do, which gives the offset across a tile's edge too. A whole number of tiles
fills a periodic axis, so that is also the offset to the nearest image.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry import twofold
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.particles.model.periodic_box import PeriodicBox
from pallas_sim.pytree import Struct

UNITS = 2.0**32  # in a tile
_FINE_BITS = 25  # of an offset. The 6 above them, times the 6 of a unit's head, square exactly.
_HEAD_BITS = 6
_EPS = 2.0**-23
# Of a tile. It exceeds an overlap's error, so that grains set exactly side by side do not touch.
_BLUR = 2.0**-28


def _leading_bits(x: Array, count: int) -> Array:
    bits = lax.bitcast_convert_type(x, np.int32)
    return lax.bitcast_convert_type(bits & -(1 << (24 - count)), np.float32)


def _as_integer(x: Array) -> Array:
    """The nearest, for |x| < 2^22. It stands in the last bits of this sum, which is cheaper than a cast."""
    shifter = np.float32(1.5 * 2**23)
    return lax.bitcast_convert_type(x + shifter, np.int32) - shifter.view(np.int32)


def _in_units(tiles: Twofold) -> Array:
    """Less any whole number of tiles."""
    high, low = lax.stop_gradient((tiles.high, tiles.low))
    fraction = Twofold(high - jnp.round(high), low).plus_small(np.float32(0)).scaled(2.0**21)
    assert fraction.low is not None
    coarse = jnp.round(fraction.high)
    return (_as_integer(coarse) << 11) + _as_integer((fraction.high - coarse + fraction.low) * 2.0**11)


class Tiling(Struct):
    per_length: Twofold  # (d,) one over a tile's width
    unit: Array  # (d,) that width over 2^32
    unit_head: Array  # (d,) a few of its bits, the same ones along all axes
    unit_tail: Array
    blur: Array  # ()
    doubt: Array  # () an overlap or gap of less than this share of the distance is worked out with care
    harmless: Array  # () an error in an overlap that is a small part of what a grain's weight makes
    slide: Array | None  # () in units: how far along x the image above a sheared box lies

    def place(self, r: Twofold) -> Array:
        return _in_units(r * self.per_length)

    def units_between(self, one: Array, other: Array, boxes_up: Array | None) -> Array:
        """Under shear it needs to know which image of the other place is nearest."""
        units = one - other
        if self.slide is None or boxes_up is None:
            return units
        return units.at[0].add(-boxes_up.astype(np.int32) * self.slide)

    def offset(self, units: Array) -> Array:
        return units.astype(np.float32) * self.unit

    def slight_overlap(self, units: Array, touching: Array) -> Array:
        """`touching` less the length of an offset that is nearly as long, to 1e-8 of either.

        Both are split into a head whose square is exact, and a rest that is too small for its rounding to
        matter.
        """
        coarse = (units + (1 << (_FINE_BITS - 1))) & -(1 << _FINE_BITS)
        head = coarse.astype(np.float32) * self.unit_head
        rest = coarse.astype(np.float32) * self.unit_tail + self.offset(units - coarse)
        touching_head = _leading_bits(touching, 12)
        exact = touching_head * touching_head - head @ head
        small = (touching - touching_head) * (touching + touching_head) - rest @ (2 * head + rest)
        return (exact + small) / (2 * touching) - self.blur


def tiling(box: PeriodicBox, largest: Array, skin: Array, sag: Array) -> Tiling | None:
    """None in float64, which needs no places.

    Args:
        box: as it now is.
        largest: how far a grain reaches from its centre, at most.
        skin: the thickest that the list may have.
        sag: roughly the least overlap that a grain's weight can make.
    """
    if box.length.low is None:
        return None
    box, largest, skin, sag = lax.stop_gradient((box, largest, skin, sag))
    # Listed grains are within a diameter and two skins. Seen one tile off, they must not seem to touch.
    least = twofold.exactly(jnp.full_like(box.period, 4.2 * largest + 2 * skin))
    span = twofold.where(np.array(box.periodic), box.length, least)
    count = jnp.maximum(jnp.floor(span.high / least.high), 1)
    unit = (span * twofold.reciprocal(twofold.exactly(count))).scaled(1 / UNITS)
    grade = _leading_bits(unit.high.max(), 1) * 2.0 ** (1 - _HEAD_BITS)
    head = jnp.round(unit.high / grade) * grade
    # A plain float32 overlap is off by an epsilon of the diameter. Where that is harmless, care is needed
    # only to tell whether two grains touch at all.
    harmless = sag / 16
    is_soft = _EPS * 2 * largest < harmless
    return Tiling(
        per_length=twofold.reciprocal(span) * count,
        unit=unit.high,
        unit_head=head,
        unit_tail=(unit - head).high,
        blur=_BLUR * UNITS * unit.high.max(),
        doubt=jnp.where(is_soft, np.float32(2 * _EPS), np.float32(256 * _EPS)),
        harmless=harmless,
        slide=None if box.tilt is None else _in_units(box.tilt * count[0]),
    )
