"""Splitting a state into slabs, and joining them again."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from pallas_sim import health, kernels
from pallas_sim.particles import checks, laws
from pallas_sim.particles.integrate.consistency import check_fit
from pallas_sim.particles.model import prescribed_motion
from pallas_sim.particles.model.types import State, System, padded
from pallas_sim.particles.neighbors import rebuild
from pallas_sim.particles.slabs import cuts, tables
from pallas_sim.particles.slabs.stepping import check_axis
from pallas_sim.particles.slabs.types import Slabs, filled, no_halo, whole_tiles


def split(
    state: State,
    system: System,
    devices: Sequence[Any] | None = None,
    *,
    axis: int | None = None,
    edges: Any = None,
    rows: int | None = None,
    halo: int | None = None,
    local: bool = False,
) -> Slabs:
    """The state in one slab for each device, for `step`, `ps.rollout` and `ps.check`. `join` undoes it.

    Args:
        devices: by default those of all processes, each of which must make this call.
        axis: across which to cut; by default the one along which the grains spread most.
        edges: the cuts' positions, ascending, one fewer than the devices; by default for equal shares.
        rows, halo: room for grains and ghosts per device, and for ghosts per face; by default ample.
        local: each process gives only the grains of its own slabs, and the same `axis` and `edges`.
            The rows of the whole system then follow the order of the processes.
    """
    devices = list(jax.devices() if devices is None else devices)
    _check(state, system, devices, local and (axis is None or edges is None))
    r, rad = np.asarray(state.r, float), np.asarray(state.rad, float)
    active = np.ones(len(r), bool) if state.active is None else np.asarray(state.active)
    axis = cuts.chosen_axis(axis, r[active], system)
    check_axis(axis, system)
    extent, gather = laws.extent(system.law, state.rad), _gather if local else _alone
    counts, skin = gather(len(r)), 2 * rebuild.SKIN * gather(rad.mean()).mean()
    largest = gather(np.asarray(rad if extent is None else extent, float)[active].max(initial=0)).max()
    anchor, length = (float(x[axis]) for x in prescribed_motion.box(system, state.clock))
    line = cuts.Line(anchor, length, system.periodic[axis], 2 * largest + _number(system.skin, skin))
    faces = line.faces(r[active, axis], edges, len(devices))
    # Empty rows never move, so they are dealt out evenly.
    own = [k for k, device in enumerate(devices) if device.process_index == jax.process_index()]
    homes = np.array(own if local else range(len(devices)))
    owner = np.where(active, line.owners(r[:, axis], faces), homes[np.arange(len(r)) % len(homes)])
    if (foreign := ~np.isin(owner, homes)).any():
        k = foreign.argmax()
        raise ValueError(
            f"r[{k}, {axis}] is {r[k, axis]:g}, in slab {owner[k]}, but this process has the slabs {own}; "
            "with local=True, give each process the grains between its own edges"
        )
    held, near = gather(np.bincount(owner).max()).max(), gather(line.ghosts(r[active, axis], faces)).max()
    halo = _room("halo", halo, near, near + near // 2 + 32)
    rows = _room("rows", rows, held, whole_tiles(held + held // 4 + 2 * halo))
    first = counts[: jax.process_index()].sum() if local else 0
    names = jnp.arange(len(r), dtype=jnp.int32) + np.int32(first)
    state, found = _alike(state, names, gather)
    sizes: dict[str, Any] = {"axis": axis, "count": int(counts.sum()), "has_spare": state.active is not None}
    slabs = []
    for home in own:
        picks = np.pad(np.flatnonzero(owner == home), (0, rows), constant_values=len(r))[:rows]
        slab = Slabs(
            state, names, names, jnp.asarray(faces[home : home + 2]), jnp.asarray(skin), None, **sizes
        )
        slabs.append(jax.device_put(_cut(slab, found, np.int32(picks), halo), devices[home]))
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("slabs",)), jax.P("slabs"))

    def whole(*parts: Array) -> Array:
        return jax.make_array_from_single_device_arrays((len(devices), *parts[0].shape[1:]), sharding, parts)

    return jax.tree.map(whole, *slabs)


def _check(state: State, system: System, devices: list[Any], lacks_cuts: bool) -> None:
    if not isinstance(state, State) or not isinstance(system, System):
        raise TypeError(
            f"split takes a State and a System, not {type(state).__name__} and {type(system).__name__}"
        )
    if kernels.is_tracing():
        raise TypeError("split chooses sizes from the positions, so call it outside jit and grad")
    check_fit(state, system)
    health.check(state)
    if state.bonds is not None or state.clumps is not None:
        raise NotImplementedError("bonds and clumps cannot span devices; step this state on one device")
    if not len(state.r):
        raise ValueError("this state has no grains to split; make it with some, or with spare rows")
    if not all(isinstance(device, jax.Device) for device in devices) or len(set(devices)) != len(devices):
        raise TypeError(f"devices is {devices} but must be distinct devices, such as jax.devices()")
    if not any(device.process_index == jax.process_index() for device in devices):
        raise ValueError("devices must include one of each process that calls split")
    if lacks_cuts:
        raise ValueError("with local=True no process sees all grains, so give axis and edges")


def _alone(value: Any) -> np.ndarray:
    return np.array([value])


def _gather(value: Any) -> np.ndarray:
    """The value of each process."""
    return multihost_utils.process_allgather(np.array(value))


def _number(given: Any, otherwise: float) -> float:
    return otherwise if given is None else float(given)


def _room(name: str, asked: int | None, needed: int, ample: int) -> int:
    if asked is None:
        return int(ample)
    checks.require_count(name, asked)
    if asked < needed:
        raise ValueError(f"{name} is {asked} but a slab already needs {needed}; raise it or leave it out")
    return int(asked)


def _alike(state: State, names: Array, gather: Any) -> tuple[State, tables.Tables]:
    """The state and its tables, with the same static sizes in every process."""
    found = jax.jit(tables.tabled)(state, names, True)
    assert found.links is not None and state.neighbors is not None
    links = padded(found.links, ("index", "history"), int(gather(found.links.index.shape[1]).max()))
    if links.faces:
        room = int(gather(links.faces.index.shape[1]).max())
        links = links.replace(faces=padded(links.faces, ("index", "normal", "history"), room))
    known = state.neighbors.replace(levels=int(gather(state.neighbors.levels).max()))
    return state.replace(neighbors=known), found.replace(links=links)


@functools.partial(jax.jit, static_argnums=3)
def _cut(whole: Slabs, found: tables.Tables, picks: Array, halo: int) -> Slabs:
    slab = filled(whole.replace(halo=no_halo(halo)), found, whole.row, picks, whole.row >= 0)
    return jax.tree.map(lambda x: x[None], slab)


def join(slabs: Slabs) -> State:
    """The whole state, or frames, in the rows given to `split`. Each process gets it, and all must call."""
    if not isinstance(slabs, Slabs):
        raise TypeError(f"join takes the result of split, not {type(slabs).__name__}")
    if not kernels.is_tracing():
        if health.overflows(slabs) or slabs._faults():  # the whole state could not tell of them
            health.check(slabs)
        slabs = jax.tree.map(health.on_host, slabs)
    return _joined(slabs)


@jax.jit
def _joined(slabs: Slabs) -> State:
    if slabs.row.ndim > 2:
        return jax.vmap(_joined)(slabs)
    listed = slabs.halo and slabs.halo.listed
    found = jax.vmap(tables.tabled)(slabs.grains, slabs.row, listed)
    found = jax.tree.map(lambda x: x.reshape(slabs.row.size, *x.shape[2:]), found)
    targets, places = jnp.where(slabs.owned, slabs.row, slabs.count).ravel(), jnp.arange(slabs.row.size)
    found = found.at(jnp.zeros(slabs.count, places.dtype).at[targets].set(places, mode="drop"))
    if not slabs.has_spare:
        del found.columns["active"]
    like = jax.tree.map(lambda x: x[0], slabs.grains)
    if (known := slabs.grains.neighbors) is not None:
        faces = known.faces and like.neighbors.faces.replace(needed=known.faces.needed.max())
        like = like.replace(neighbors=like.neighbors.replace(needed=known.needed.max(), faces=faces))
    return tables.assembled(found, like)
