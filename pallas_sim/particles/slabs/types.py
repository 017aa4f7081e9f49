"""The state of a system that is split into slabs. Every leaf leads with one entry for each device."""

from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.health import Buffer, Monitored, on_host
from pallas_sim.kernels import TILE
from pallas_sim.particles.model.neighbor_list import with_margin
from pallas_sim.particles.model.types import State
from pallas_sim.particles.slabs import tables
from pallas_sim.pytree import Struct, static

S = TypeVar("S", bound="Slabs")
NOWHERE = np.int32(2**30)  # a row beyond any table: reading it gives some row, and writing it nothing


class Halo(Struct):
    """The rows that a slab exchanges at every step, with the slab below it and with the one above."""

    sent: Array  # (2, size) its own grains, and then NOWHERE
    kept: Array  # (2, size) its ghosts of what others sent down and up
    listed: Array  # () bool: false until the first list is built, while links name rows of the whole system
    needed: Array  # () the most grains that have had to cross one face
    rows_needed: Array  # () the most grains and ghosts that the slab has had to hold
    squeezed: Array  # () bool: it has been thinner than a grain's reach
    skipped: Array  # () bool: a grain has passed through a whole slab between two lists


def no_halo(size: int) -> Halo:
    none, zero, false = jnp.full((2, size), NOWHERE), jnp.int32(0), jnp.zeros((), bool)
    return Halo(
        sent=none, kept=none, listed=false, needed=zero, rows_needed=zero, squeezed=false, skipped=false
    )


class Slabs(Struct, Monitored):
    """Grains spread over devices by `split`. A grain's row changes when it crosses to another slab.

    Attributes:
        grains: a `State` whose arrays lead with (devices, rows): own grains, ghosts and empty rows.
        row: (devices, rows) each one's row in the whole system, or -1.
        owned: (devices, rows) true for each grain on exactly one device.
        faces: (devices, 2) where each slab starts and ends, in fractions of the box.
        skin: Internal.
        halo: Internal.
        axis: across which the box is cut.
        count: the number of rows in the whole system.
        has_spare: Internal.
    """

    grains: State
    row: Array
    owned: Array
    faces: Array
    skin: Array  # (devices,) for a system that sets none; the same on all
    halo: Halo | None  # None in the frames of a rollout
    axis: int = static()
    count: int = static()
    has_spare: bool = static()  # whether the whole state has `active`

    def _headline(self) -> str:
        return f"{self.count:,} grains in {self.row.shape[-2]} slabs along axis {self.axis}"

    def _buffers(self) -> list[Buffer]:
        if (halo := self.halo) is None:
            return []
        return [
            *self.grains._buffers(),
            Buffer("grains and ghosts per device", "rows", self.row.shape[-1], halo.rows_needed, "split"),
            Buffer("ghosts per face of a slab", "halo", halo.sent.shape[-1], halo.needed, "split"),
        ]

    def _with_room(self, needed: Mapping[str, int]) -> Self:
        def enlarged(slab: Self) -> Self:
            assert slab.halo is not None
            rows, halo = len(slab.row), slab.halo.sent.shape[1]
            rows = max(rows, whole_tiles(with_margin(needed.get("rows", 0))))
            halo = max(halo, with_margin(needed.get("halo", 0)))
            found = tables.tabled(slab.grains._with_room(needed), slab.row, slab.halo.listed)
            fresh = no_halo(halo).replace(squeezed=slab.halo.squeezed, skipped=slab.halo.skipped)
            return filled(slab.replace(halo=fresh), found, slab.row, np.arange(rows), slab.owned)

        return jax.jit(lambda slabs: on_each(lambda slab, _: enlarged(slab), slabs))(self)

    def _faults(self) -> list[str]:
        if self.halo is None:
            return []
        problems = {
            "a slab became thinner than two grains and the skin, so contacts were missed; join the slabs and "
            "split them over fewer devices, or along another axis": self.halo.squeezed,
            "a grain passed through a whole slab in one step; the usual cause is a time step too large for "
            "the stiffness": self.halo.skipped,
        }
        return [problem for problem, flags in problems.items() if on_host(flags).any()]

    def _must_be_finite(self) -> Self:
        return self.replace(grains=self.grains._must_be_finite())

    def _frame(self) -> Self:
        return self.replace(grains=self.grains._frame(), halo=None)


def whole_tiles(rows: int) -> int:
    return -(-rows // TILE) * TILE


def filled(slab: S, found: tables.Tables, names: Array, picks: Array | np.ndarray, wanted: Array) -> S:
    """One slab, with the rows `picks` of some tables. Those not `wanted`, or beyond the end, are empty."""
    inside = jnp.minimum(picks, len(names) - 1)
    owned, found = (picks == inside) & wanted[inside], found.at(inside)
    active = owned & found.columns.get("active", True)
    links = found.links and found.links.replace(
        count=owned * found.links.count, held=owned * found.links.held
    )
    grains = tables.assembled(tables.Tables(found.columns | {"active": active}, links), slab.grains)
    return slab.replace(grains=grains, row=jnp.where(owned, names[inside], -1), owned=owned)


def on_each(f: Callable[..., Any], slabs: Slabs, *shared: Any) -> Any:
    """`f(slab, *shared, axis_name)` on each device. Slabs that are not sharded all run on one."""
    mesh = jax.typeof(slabs.row).sharding.mesh
    if mesh.size != len(slabs.row) or len(mesh.axis_names) != 1:
        return jax.vmap(lambda slab: f(slab, *shared, "slabs"), axis_name="slabs")(slabs)
    (name,) = mesh.axis_names

    # Under JAX 0.11, XLA crashes on an empty array that passes into or out of a shard_map.
    def local(own: Any, shared: Any) -> Any:
        results = f(jax.tree.map(lambda x: x[0], _restored(own)), *_restored(shared), name)
        return _without_empty(jax.tree.map(lambda x: x[None], results), len(slabs.row))

    specs = jax.P(name), jax.P()
    spread = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=False)
    return _restored(spread(_without_empty(slabs, 1), _without_empty(shared)))


class _Empty(Struct):
    shape: tuple[int, ...] = static()
    dtype: Any = static()


def _without_empty(tree: Any, leading: int | None = None) -> Any:
    """With only the shapes of its empty arrays, which are to come back with this `leading` size."""

    def hidden(x: Any) -> Any:
        shape = np.shape(x) if leading is None else (leading, *np.shape(x)[1:])
        return x if np.size(x) else _Empty(shape, x.dtype)

    return jax.tree.map(hidden, tree)


def _restored(tree: Any) -> Any:
    def is_empty(x: Any) -> bool:
        return isinstance(x, _Empty)

    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype) if is_empty(x) else x, tree, is_leaf=is_empty)
