"""States into files, and walls out of them. The formats themselves are in `pallas_sim.io`."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from pallas_sim.geometry.quaternions import rotation
from pallas_sim.io import formats, meshes
from pallas_sim.io.records import ParticleData
from pallas_sim.io.vtk import Surface
from pallas_sim.particles import checks
from pallas_sim.particles.model.types import State, System
from pallas_sim.particles.walls.shapes import Mesh


def read_mesh(path: str | os.PathLike[str], scale: float = 1.0, **wall: Any) -> Mesh:
    """A wall from an STL or OBJ file, with lengths times `scale`. The other arguments are any wall's."""
    checks.require("scale", float(scale), *checks.POSITIVE)
    vertices, faces = meshes.read(path)
    return Mesh(scale * vertices, faces, **wall)


def write(
    path: str | os.PathLike[str],
    state: State | ParticleData,
    system: System | None = None,
    *,
    append: bool = False,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Writes a state, the frames of a rollout, or what `read` gave. Empty rows are left out.

    Args:
        path: its suffix chooses LAMMPS's .data or .dump, .xyz, .csv, or ParaView's .vtu or .pvd.
        append: adds to the frames that the file has.
        extra: more columns by name, each with a number or a vector for every row.
    """
    if isinstance(state, ParticleData):
        return formats.write(path, dataclasses.replace(state, extra={**state.extra, **(extra or {})}), append)
    if not isinstance(state, State) or not isinstance(system, System):
        raise TypeError("write takes a path, a State and its System; or a path and what `read` gave")
    checks.on_host("write", state, system, extra)
    state, columns = (
        jax.device_get(state._frame()),
        {name: np.asarray(x) for name, x in (extra or {}).items()},
    )
    for name, values in columns.items():
        if values.shape[: state.rad.ndim] != state.rad.shape:
            raise ValueError(f"extra[{name!r}] has shape {values.shape} but must lead with {state.rad.shape}")
    if state.rad.ndim == 1:
        return _write_frame(path, state, system, columns, append)
    if state.rad.ndim > 2 or formats.suffix(path) not in formats.SERIES:
        raise ValueError(
            f"{path} cannot hold states of shape {state.rad.shape}; write one world's frames to a .dump, "
            ".xyz, .csv or .pvd file, or pick one state with jax.tree.map(lambda x: x[k], states)"
        )
    for k in range(len(state.rad)):
        frame, own = jax.tree.map(lambda x, k=k: x[k], (state, columns))
        _write_frame(path, frame, system, own, append or k > 0)


def _write_frame(path: Any, state: Any, system: System, extra: dict[str, np.ndarray], append: bool) -> None:
    moved, anchor, length = state.clock.moved, np.asarray(system.box_anchor), np.asarray(system.box_length)
    growth, count = length * np.expm1(moved.strain), len(state.r)
    if state.frozen.any():
        extra = {"frozen": state.frozen} | extra
    if state.clumps is not None:
        extra = {"clump": state.clumps.of} | extra
    kind = np.ones(count, np.int32) if state.material is None else state.material + 1
    labels = state.ID + (state.ID.min(initial=1) == 0)  # LAMMPS counts from 1
    grains = state.r, state.v, state.omega, state.rad, state.mass, kind, labels
    frame = system.periodic, int(state.clock.steps), moved.time[()]
    data = ParticleData(*grains, anchor - growth / 2, length + growth, *frame, extra)
    data = data if state.active is None else data.take(state.active)
    surfaces = _surfaces(system, moved) if formats.suffix(path) == "pvd" else []
    formats.write(path, data, append, surfaces)


def _surfaces(system: System, moved: Any) -> list[Surface]:
    """The meshes, where they now are."""
    found, dim = [], len(system.periodic)
    for wall, shift, turn in zip(system.walls, moved.shift, moved.turn):
        if isinstance(wall, Mesh):
            pivot = np.zeros(dim) if wall.pivot is None else np.asarray(wall.pivot)
            vertices = (np.asarray(wall.vertices) - pivot) @ np.asarray(rotation(turn, dim)).T + pivot + shift
            found.append((np.pad(vertices, ((0, 0), (0, 3 - dim))), np.asarray(wall.faces)))
    return found
