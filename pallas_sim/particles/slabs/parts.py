"""Splitting a state into slabs, and joining them again."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils

from pallas_sim import checks, health, kernels
from pallas_sim.particles import laws
from pallas_sim.particles.integrate.consistency import check_fit, check_kinds
from pallas_sim.particles.model import prescribed_motion
from pallas_sim.particles.model.neighbor_list import padded
from pallas_sim.particles.model.types import State, System
from pallas_sim.particles.neighbors import validity
from pallas_sim.particles.slabs import cuts, tables
from pallas_sim.particles.slabs.stepping import check_axis
from pallas_sim.particles.slabs.types import Slabs, filled, no_halo, whole_tiles

Gather = Callable[[Any], np.ndarray]  # from a value of this process to those of all that take part


def split(
    state: State,
    system: System,
    devices: Sequence[jax.Device] | None = None,
    *,
    axis: int | None = None,
    edges: Any = None,
    rows: int | None = None,
    halo: int | None = None,
    local: bool = False,
) -> Slabs:
    """The state in one slab for each device, for `step`, `ps.rollout` and `ps.check`. `join` undoes it.

    Args:
        state: a `State` without bonds or clumps.
        system: its `System`.
        devices: by default those of all processes, each of which must make this call.
        axis: across which to cut; by default the one along which the grains spread most.
        edges: (devices - 1,) the cuts' positions in m, ascending; by default for equal shares.
        rows: room for grains and ghosts on each device; by default ample.
        halo: room for ghosts at each face of a slab; by default ample.
        local: each process gives only the grains of its own slabs, and the same `axis` and `edges`.
            The rows of the whole system then follow the order of the processes.

    Returns:
        The slabs, each on its device.
    """
    devices = list(jax.devices() if devices is None else devices)
    local = checks.flag("local", local)
    _check(state, system, devices, lacks_cuts=local and (axis is None or edges is None))
    gather = _gather if local else _alone
    r = state._precise("r").on_host()
    active = np.ones(len(r), bool) if state.active is None else np.asarray(state.active)
    axis = cuts.chosen_axis(axis, r[active], system)
    check_axis(axis, system)

    counts = gather(len(r))
    skin = 2 * validity.SKIN * gather(np.asarray(state.rad, float).mean()).mean()
    line = _line(state, system, axis, active, skin, gather)
    faces = line.faces(r[active, axis], edges, len(devices))
    own = [k for k, device in enumerate(devices) if device.process_index == jax.process_index()]
    owner = _owners(line.owners(r[:, axis], faces), active, own if local else range(len(devices)), r, axis)

    near = gather(line.ghosts(r[active, axis], faces)).max()
    held = gather(np.bincount(owner).max()).max()
    halo = _room("halo", halo, near, near + near // 2 + 32)
    rows = _room("rows", rows, held, whole_tiles(held + held // 4 + 2 * halo))

    first = counts[: jax.process_index()].sum() if local else 0
    names = jnp.arange(len(r), dtype=jnp.int32) + np.int32(first)
    state, found = _alike(state, names, gather)
    slabs = []
    for home in own:
        uncut = Slabs(
            grains=state,
            row=names,
            owned=names >= 0,
            faces=jnp.asarray(faces[home : home + 2]),
            skin=jnp.asarray(skin),
            halo=no_halo(halo),
            axis=axis,
            count=int(counts.sum()),
            has_spare=state.active is not None,
        )
        picks = np.pad(np.flatnonzero(owner == home), (0, rows), constant_values=len(r))[:rows]
        slabs.append(jax.device_put(_cut(uncut, found, np.int32(picks)), devices[home]))
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("slabs",)), jax.P("slabs"))

    def whole(*parts: Array) -> Array:
        return jax.make_array_from_single_device_arrays((len(devices), *parts[0].shape[1:]), sharding, parts)

    return jax.tree.map(whole, *slabs)


def _check(state: State, system: System, devices: list[jax.Device], lacks_cuts: bool) -> None:
    check_kinds(state, system)
    if kernels.is_tracing():
        raise TypeError("split chooses sizes from the positions, so call it outside jit and grad")
    check_fit(state, system)
    health.check(state)
    if state.bonds is not None or state.clumps is not None:
        raise NotImplementedError("bonds and clumps cannot span devices; step this state on one device")
    if state.sources or state.sinks or state.meters:
        raise NotImplementedError("sources, sinks and meters cannot span devices; step this state on one")
    if not len(state.r):
        raise ValueError("this state has no grains to split; make it with some, or with spare rows")
    if not all(isinstance(device, jax.Device) for device in devices) or len(set(devices)) != len(devices):
        raise TypeError(f"devices is {devices} but must be distinct devices, such as jax.devices()")
    if not any(device.process_index == jax.process_index() for device in devices):
        raise ValueError("devices must include one of each process that calls split")
    if lacks_cuts:
        raise ValueError("with local=True no process sees all grains, so give axis and edges")


def _line(
    state: State, system: System, axis: int, active: np.ndarray, skin: float, gather: Gather
) -> cuts.Line:
    extent = laws.extent(system.law, state.rad)
    largest = gather(np.asarray(state.rad if extent is None else extent, float)[active].max(initial=0)).max()
    anchor, length = prescribed_motion.box_on_host(system, state.clock)
    reach = 2 * largest + (skin if system.skin is None else float(system.skin))
    return cuts.Line(anchor=anchor[axis], length=length[axis], periodic=system.periodic[axis], reach=reach)


def _owners(
    by_place: np.ndarray, active: np.ndarray, homes: Sequence[int], r: np.ndarray, axis: int
) -> np.ndarray:
    """The slab of each row. Empty rows never move, so they are dealt out evenly."""
    owner = np.where(active, by_place, np.array(homes)[np.arange(len(r)) % len(homes)])
    if (foreign := ~np.isin(owner, homes)).any():
        k = foreign.argmax()
        raise ValueError(
            f"r[{k}, {axis}] is {r[k, axis]:g}, in slab {owner[k]}, but this process has the slabs {homes}; "
            "with local=True, give each process the grains between its own edges"
        )
    return owner


def _alone(value: Any) -> np.ndarray:
    return np.array([value])


def _gather(value: Any) -> np.ndarray:
    """The value of each process."""
    return multihost_utils.process_allgather(np.array(value))


def _room(name: str, asked: int | None, needed: int, ample: int) -> int:
    if asked is None:
        return int(ample)
    checks.require_count(name, asked)
    if asked < needed:
        raise ValueError(f"{name} is {asked} but a slab already needs {needed}; raise it or leave it out")
    return int(asked)


def _alike(state: State, names: Array, gather: Gather) -> tuple[State, tables.Tables]:
    """The state and its tables, with the same static sizes in every process."""
    found = jax.jit(tables.tabled)(state, names, True)
    assert found.links is not None and state.neighbors is not None
    links = padded(found.links, int(gather(found.links.index.shape[1]).max()))
    if links.faces:
        room = int(gather(links.faces.index.shape[1]).max())
        links = links.replace(faces=padded(links.faces, room))
    known = state.neighbors.replace(levels=int(gather(state.neighbors.levels).max()))
    return state.replace(neighbors=known), found.replace(links=links)


@jax.jit
def _cut(uncut: Slabs, found: tables.Tables, picks: Array) -> Slabs:
    slab = filled(uncut, found, uncut.row, picks, uncut.owned)
    return jax.tree.map(lambda x: x[None], slab)


def join(slabs: Slabs) -> State:
    """Undoes `split`. Each process gets the whole, and all must make this call.

    Args:
        slabs: what `split` or a step has returned, or the frames of a rollout of those.

    Returns:
        The whole state, or frames, with each grain in the row that it had before `split`.
    """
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
    listed = slabs.halo.listed if slabs.halo else None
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
