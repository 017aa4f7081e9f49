"""The periodic box, for one grain or pair. Under shear, the image above it in y slides along x."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.twofold import Twofold
from pallas_sim.pytree import Struct, static


class PeriodicBox(Struct):
    """The box at one instant. Along an open axis it has no images."""

    anchor: Twofold  # (d,) its lowest corner
    length: Twofold  # (d,)
    tilt: Twofold | None  # () the offset in x of the image above it, over its length in x; None without shear
    shear_rate: Array | None
    strain_rate: Array | None
    periodic: tuple[bool, ...] = static()

    @property
    def period(self) -> Array:
        return jnp.where(np.array(self.periodic), self.length.high, 0)

    @property
    def center(self) -> Twofold:
        return self.anchor + self.length.scaled(0.5)

    @property
    def deforms(self) -> bool:
        return self.tilt is not None or self.strain_rate is not None

    @property
    def slope(self) -> Array | float:
        return 0.0 if self.tilt is None else self._slide.high / self.length.high[1]

    @property
    def _slide(self) -> Twofold:
        """How far along x the image above lies."""
        assert self.tilt is not None
        return self.tilt * self.length[0]

    @property
    def _slide_speed(self) -> Array:
        assert self.shear_rate is not None
        return self.shear_rate * self.length.high[1]

    def boxes_up(self, offset: Array) -> Array:
        """How many boxes along y the nearest image lies, for a plain difference of two positions."""
        return jnp.round(offset[1] * (1 / self.length.high)[1])

    def _unslid(self, offset: Array) -> Array:
        return offset if self.tilt is None else offset.at[0].add(-self.boxes_up(offset) * self._slide.high)

    def _boxes(self, offset: Array) -> Array:
        return jnp.round(offset * (1 / self.length.high))

    def rough_offset(self, ri: Array, rj: Array) -> Array:
        """From the nearest image of j to i, as good as the coordinates' high parts."""
        offset = self._unslid(ri - rj)
        return jnp.where(np.array(self.periodic), offset - self._boxes(offset) * self.length.high, offset)

    def rough_error(self, r: Array) -> Array:
        """The most by which the length of a `rough_offset` from a neighbour of r can be wrong."""
        return lax.stop_gradient(8 * np.finfo(r.dtype).eps * (jnp.abs(r).max() + self.period.max()))

    def offset(self, ri: Twofold, rj: Twofold) -> Twofold:
        """From the nearest image of j to i, with all digits."""
        offset = ri - rj
        if self.tilt is not None:
            offset = offset - self._along_x(self.boxes_up(offset.high)) * self._slide
        if not any(self.periodic):
            return offset
        return offset - jnp.where(np.array(self.periodic), self._boxes(offset.high), 0) * self.length

    def _along_x(self, size: Array) -> Array:
        return size * np.eye(len(self.periodic), dtype=size.dtype)[0]

    def image_velocity(self, vj: Array, ri: Array, rj: Array) -> Array:
        """Of the image of j that is nearest to i."""
        return vj if self.tilt is None else vj.at[0].add(self.boxes_up(ri - rj) * self._slide_speed)

    def stretching(self, velocity: Array, offset: Array) -> Array:
        """A relative velocity, with what the box's strain adds over that offset."""
        return velocity if self.strain_rate is None else velocity + self.strain_rate * offset

    def wrapped(self, r: Twofold, v: Twofold, moves: Array | bool = True) -> tuple[Twofold, Twofold]:
        """The position and velocity of a point's image in the box. Unless it `moves`, it stays."""
        if not any(self.periodic):
            return r, v
        at_edge = (r.high <= self.anchor.high) | (r.high >= (self.anchor + self.length).high)
        at_edge = (at_edge & np.array(self.periodic)).any()
        return lax.cond(at_edge & moves, lambda: self._brought_in(r, v), lambda: (r, v))

    def _brought_in(self, r: Twofold, v: Twofold) -> tuple[Twofold, Twofold]:
        if self.tilt is not None:
            along_x = self._along_x(self._laps(r)[1])
            r = r - along_x * self._slide
            v = v - along_x * self._slide_speed
        return r - self._laps(r) * self.length, v

    def _laps(self, r: Twofold) -> Array:
        """In which image of the box a point lies."""
        place = r - self.anchor
        laps = jnp.floor(place.high / self.length.high)
        # Near a face, the rounded quotient can fall on the wrong side of it.
        place = place - laps * self.length
        laps = jnp.where(place.high < 0, laps - 1, laps)
        laps = jnp.where(((place - self.length).high >= 0) & (laps >= 0), laps + 1, laps)
        return jnp.where(np.array(self.periodic), laps, 0)

    def carried(self, r: Twofold, dt: Array) -> Twofold:
        """A point after the straining box has carried it along for `dt`."""
        if self.strain_rate is None:
            return r
        return r.plus_small(jnp.expm1(self.strain_rate * dt) * (r - self.center).high)

    def streaming(self, r: Twofold) -> Array:
        """The velocity of the imposed shear flow, which is zero at the middle of the box."""
        still = jnp.zeros_like(r.high)
        if self.shear_rate is None:
            return still
        return still.at[0].set(self.shear_rate * (r[1] - self.center[1]).high)

    def upright(self, r: Array) -> Array:
        """Coordinates in which the images of a sheared box lie on a rectangular lattice."""
        if self.tilt is None:
            return r
        return r.at[..., 0].add(-self.slope * (r[..., 1] - self.center.high[1]))
