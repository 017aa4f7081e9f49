"""A grain during a step, and how the grains are stored: what neighbours read lies apart from the rest."""

from typing import Any, NamedTuple, Self

import numpy as np
from jax import Array, lax

from pallas_sim.geometry.twofold import Twofold
from pallas_sim.kernels import row
from pallas_sim.particles.laws.base import INERTIA
from pallas_sim.particles.model.fields import Digits, Fields, parts, whole
from pallas_sim.particles.model.fixed_point import Tiling
from pallas_sim.particles.model.periodic_box import PeriodicBox
from pallas_sim.pytree import Struct

FREE, ABSENT = -1, -2  # the groups of a grain in no clump, and of an empty row


class Grain(Struct):
    """Records keep the fields of one type in this order. So one load has all that rules out a contact."""

    r: Array
    rad: Array
    v: Array
    inverse_mass: Array  # 0 if frozen; the clump's, for a grain in one
    omega: Array
    extent: Array | None = None  # how far the law reaches from the centre, if beyond the radius
    place: Array | None = None  # (d,) int32, in float32 only: where it is within its tile
    reach_bits: Array | None = None  # int32, with `place`: the bits of `reach`
    material: Array | None = None
    group: Array | None = None  # its clump, FREE or ABSENT
    r_low: Array | None = None  # the three low parts; None in float64
    v_low: Array | None = None
    omega_low: Array | None = None
    fields: Fields | None = None  # the user's own
    fields_low: Fields | None = None
    mass: Array | None = None  # with `fields`: its own, even if it is frozen or in a clump

    @property
    def position(self) -> Twofold:
        return Twofold(self.r, lax.stop_gradient(self.r_low))

    @property
    def velocity(self) -> Twofold:
        return Twofold(self.v, lax.stop_gradient(self.v_low))

    @property
    def spin(self) -> Twofold:
        return Twofold(self.omega, lax.stop_gradient(self.omega_low))

    @property
    def carried(self) -> Digits | None:
        return whole(self.fields, self.fields_low)

    @property
    def is_present(self) -> Array | bool:
        return True if self.group is None else self.group != ABSENT

    @property
    def reach(self) -> Array:
        return self.rad if self.extent is None else self.extent

    @property
    def inverse_inertia(self) -> Array:
        return self.inverse_mass / (INERTIA[len(self.v)] * self.rad * self.rad)

    def moved_to(self, position: Twofold) -> Self:
        return self.replace(r=position.high, r_low=position.low)

    def carrying(self, fields: Digits | None) -> Self:
        highs, lows = parts(fields)
        return self.replace(fields=highs, fields_low=lows)

    def placed(self, tiling: Tiling | None) -> Self:
        """With the `place` of its position."""
        if tiling is None:
            return self
        bits = lax.bitcast_convert_type(lax.stop_gradient(self.reach), np.int32)
        return self.replace(place=tiling.place(self.position), reach_bits=bits)


class Stored(NamedTuple):
    """All grains, or one: two halves of a `Grain`, each with None for what the other has.

    Outside a kernel the halves are `Packed`, in `LAYOUT`.
    """

    shared: Any  # what neighbours read
    private: Any

    @classmethod
    def of(cls, grain: Grain, box: PeriodicBox) -> "Stored":
        # Neighbours go by the place. Only under shear must they also know which image they see.
        names = ["r_low", "v_low", "omega_low", "fields_low", "mass"]
        names += ["r"] * (grain.place is not None and box.tilt is None)
        blank = grain.replace(**dict.fromkeys(vars(grain)))
        private = blank.replace(**{name: getattr(grain, name) for name in names})
        return cls(shared=grain.replace(**dict.fromkeys(names)), private=private)

    @property
    def grain(self) -> Grain:
        return self.shared.replace(**{name: x for name, x in vars(self.private).items() if x is not None})

    def at(self, slot: Array) -> Grain:
        """Only the fields that are then used are read."""
        return row(self.grain, slot)


LAYOUT = Stored(shared="records", private="blocks")


class Rates(Struct):
    a: Array
    alpha: Array
    fields: Fields | None = None
