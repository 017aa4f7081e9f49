"""Sources, sinks and flow meters as a user describes them, and the accounts that a state keeps of them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from pallas_sim import checks
from pallas_sim.geometry.digits import Lows, Precise, in_two_parts
from pallas_sim.geometry.walls.shapes import Wall
from pallas_sim.pytree import Struct, static

EVERY = 100  # steps: acting costs about as much as five of them
_WHOLE_NUMBERS = ("total", "count", "material")


class Flow(Struct):
    """What sources, sinks and meters share."""

    def _numbers(self) -> dict[str, Any]:
        """The fields that hold numbers and are given."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        names = [field.name for field in fields if not field.metadata.get("static")]
        apart = ("region", "fields", "_low")
        return {name: x for name in names if name not in apart and (x := getattr(self, name)) is not None}

    def _as_arrays(self) -> Self:
        def array(name: str, value: Any) -> Array:
            if name == "active":
                return checks.numbers(name, value, bool)
            return checks.quantity(name, value, np.int32 if name in _WHOLE_NUMBERS else float)

        changes: dict[str, Any] = {name: array(name, x) for name, x in self._numbers().items()}
        if isinstance(region := getattr(self, "region", None), Wall):
            changes["region"] = region._as_arrays()
        if isinstance(fields := getattr(self, "fields", None), Mapping):
            changes["fields"] = {name: checks.quantity(f"fields[{name!r}]", x) for name, x in fields.items()}
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def _cast(self, dtype: DTypeLike) -> Self:
        """In the precision of a state."""
        region = getattr(self, "region", None)
        flow = dataclasses.replace(self, region=region and region._in_precision(dtype))  # type: ignore[type-var, call-arg]
        return jax.tree.map(lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, flow)


class Source(Flow):
    """Adds grains as the simulation runs, at random places where they overlap nothing.

    Give it a `mass_rate`, a `total` or both. A grain that finds no room waits for the next time, so crowding
    skews neither the rate nor the sizes. `state.sources` has the account, and `ps.check` warns of a
    shortfall.

    Attributes:
        region: a `Box` or a `Cylinder` that new grains lie wholly inside, or a `Mesh` whose faces their
            centres come through. It is no wall: grains pass it freely.
        rad: one radius in m, or sizes as for `sample_radii`. With a `template` it is optional, and scales
            each clump to the volume of a sphere of that radius.
        density: in kg/m^3, or kg/m^2 in 2D. Where the spheres of a clump overlap, the volume counts once.
        mass: of each grain or clump, in kg, in place of `density`.
        mass_rate: in kg/s.
        total: the number of grains or clumps after which it stops. Alone, it delivers them as fast as they
            find room.
        count: how many are due each time that it acts, in place of `mass_rate`.
        until: the time after which no more fall due, in s.
        shares: of each size or bin, as for `sample_radii`.
        by: whether the shares are of "number" or of "mass".
        template: (k, dim + 1) the centre and then the radius of each sphere of a clump, in m. The source
            then delivers such clumps, turned at random.
        v: (dim,) the velocity of new grains, in m/s; zero by default.
        v_spread: the standard deviation of a random velocity to add, in m/s.
        omega: (3,), or a number in 2D: their angular velocity, in rad/s.
        material: their index into the law's parameters.
        fields: their values of any of the system's `fields`, by name.
        active: while it is false, nothing falls due and nothing is delivered.
        every: the steps from one time that it acts to the next. It then delivers what falls due in those.
    """

    region: Any
    rad: Any = None
    _: dataclasses.KW_ONLY
    density: Any = None
    mass: Any = None
    mass_rate: Any = None
    total: Any = None
    count: Any = None
    until: Any = None
    shares: Any = None
    by: str = static(default="number")
    template: Any = None
    v: Any = None
    v_spread: Any = None
    omega: Any = None
    material: Any = None
    fields: Any = None
    active: Any = True
    every: int = static(default=EVERY)

    @property
    def _members(self) -> int:
        """The rows that each of its grains or clumps takes."""
        return 1 if self.template is None else len(self.template)


class Sink(Flow):
    """Removes the grains whose centres are in a region. `state.sinks` has the account.

    Frozen grains stay, and a clump goes as a whole.

    Attributes:
        region: a `Box` or a `Cylinder`; with `inside=False`, all the space outside it. A `Plane` stands for
            the space behind it. It is no wall: grains pass it freely.
        active: while it is false, nothing is removed.
        every: the steps from one time that it acts to the next.
    """

    region: Any
    _: dataclasses.KW_ONLY
    active: Any = True
    every: int = static(default=EVERY)


class Meter(Flow, Precise):
    """Counts the grains whose centres cross a plane, or a line in 2D. `state.meters` has the account.

    Attributes:
        point: (dim,) any point of the plane, in m.
        normal: (dim,) grains that cross in this direction count, and those that cross back are taken off.
        region: a `Box` or a `Cylinder`, if only the crossings within it are to count.
        every: the most steps from one reading to the next.
    """

    point: Any
    normal: Any
    region: Any = None
    _: dataclasses.KW_ONLY
    every: int = static(default=EVERY)
    _low: Lows | None = None

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return super().replace(**{"_low": None} if "point" in changes else {}, **changes)

    def _precise_fields(self) -> tuple[str, ...]:
        return ("point",)

    def _as_arrays(self) -> Self:
        given = self._as_given("point")
        point = in_two_parts("point", given.high if given.low is None else given)
        return super()._as_arrays()._with_precise(point=point)

    def _cast(self, dtype: DTypeLike) -> Self:
        return Flow._cast(self._in_precision(dtype), dtype)


def as_flows(name: str, given: Flow | Sequence[Flow] | None, kind: type[Flow]) -> tuple[Flow, ...] | None:
    """What a user gave for a system's sources, sinks or meters. None stands for none."""
    flows = (given,) if isinstance(given, Flow) else () if given is None else given
    if not isinstance(flows, list | tuple) or not all(isinstance(flow, kind) for flow in flows):
        raise TypeError(f"{name} must be a sequence of particles.{kind.__name__}")
    return tuple(flow._as_arrays() for flow in flows) or None


class Tally(Struct, Precise):
    """What a sink has removed or a meter has counted since the state was made.

    Attributes:
        count: () of grains. A clump counts as one.
        mass: () in kg.
        height: Internal.
    """

    count: Array
    mass: Array
    height: Array | None = None  # (n,) of each row over a meter's plane, at its last reading
    _low: Lows | None = None

    def _precise_fields(self) -> tuple[str, ...]:
        return ("mass",)


class Supply(Struct, Precise):
    """What a source has delivered since the state was made, and what it still owes.

    Attributes:
        count: () of the grains delivered. A clump counts as one.
        mass: () their mass, in kg.
        missing_count: () how many are due but have found no room yet.
        missing_mass: () their mass, in kg. On time, it is within half a grain of zero.
        lacks_rows: () true if they wait for empty rows, and not for room in the region.
        first: Internal.
        placed: Internal.
        rows: Internal.
    """

    count: Array
    mass: Array
    missing_count: Array
    missing_mass: Array
    lacks_rows: Array
    first: Array  # () the number, in the source's sequence of sizes, of the first grain still to come
    placed: Array | None  # (window,) which of those from `first` on have been delivered
    rows: Array | None = None  # (clumps, k) those that are kept for its clumps
    _low: Lows | None = None

    def _precise_fields(self) -> tuple[str, ...]:
        return ("mass",)

    def _shortfall(self, name: str) -> str | None:
        """In words, for the worst of a batch of worlds. Runs on the host."""
        worst = np.argmax(np.ravel(self.missing_count))
        fields = self.count, self.mass, self.missing_count, self.missing_mass, self.lacks_rows
        count, mass, missing, missing_mass, lacks_rows = (np.ravel(x)[worst] for x in fields)
        if not missing:
            return None
        cure = (
            "no empty row was left, so raise `spare`"
            if lacks_rows
            else "they have found no room so far, so run for longer, enlarge its region, keep that clear of "
            "walls and heaps, or let grains leave it faster"
        )
        return (
            f"{name} is short by {missing:,} grains, or {missing_mass:.4g} kg: it has delivered {count:,} of "
            f"{count + missing:,}, or {mass / (mass + missing_mass):.1%} of the mass that is due; {cure}"
        )


def added(account: Any, count: Array, mass: Array) -> Any:
    """A `Tally` or a `Supply` with so much more. A grain may be lighter than the sum's rounding."""
    total = account._precise("mass") + mass
    return dataclasses.replace(
        account._with_precise(mass=total), count=account.count + count.astype(np.int32)
    )
