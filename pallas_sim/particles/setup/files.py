"""States into files, and walls out of them. The formats themselves are in `pallas_sim.io`."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from pallas_sim import checks
from pallas_sim.files import Path
from pallas_sim.geometry.meshes.reading import read_surface
from pallas_sim.geometry.walls.shapes import Mesh
from pallas_sim.io import formats
from pallas_sim.io.records import ParticleData
from pallas_sim.io.vtk import Surface
from pallas_sim.particles.measurement.faces import FaceLoads, face_loads
from pallas_sim.particles.model.control import IS_OFF
from pallas_sim.particles.model.prescribed_motion import box_on_host, points_on_host
from pallas_sim.particles.model.types import Clock, State, System


def read_mesh(path: Path, scale: float = 1.0, *, gltf_up: str = "y", **wall: Any) -> Mesh:
    """Makes a wall of the triangles in a mesh file.

    Args:
        path: an STL, OBJ, PLY, OFF, glTF, GLB or DAE file. DAE needs the `rigid` extra.
        scale: the length of the file's unit, in m: 0.001 for a drawing in millimetres.
        gltf_up: which axis of a glTF file becomes +z. The format says "y"; "z" keeps the file's coordinates.
        **wall: the other arguments of `Mesh`, such as `velocity` and `material`.

    Returns:
        The wall, for the `walls` of `make_system`.
    """
    if isinstance(scale, bool | str) or np.ndim(scale):
        raise TypeError(f"scale is {scale!r} but must be one number")
    checks.require("scale", float(scale), *checks.POSITIVE)
    vertices, faces = read_surface(path, gltf_up)
    return Mesh(scale * vertices, faces, **wall)


def write(
    path: Path,
    state: State | ParticleData,
    system: System | None = None,
    *,
    append: bool = False,
    extra: Mapping[str, Any] | None = None,
    faces: FaceLoads | None = None,
) -> None:
    """Writes a state, the frames of a rollout, or what `read` gave. Empty rows are left out.

    The state's `fields` become columns, in every format but .data, which has no place for them.

    Args:
        path: its suffix chooses the format: LAMMPS's .data or .dump, .xyz, .csv, or ParaView's .vtu or .pvd.
            A further .gz, .bz2 or .xz compresses a text file.
        state: one state, the frames of a rollout, or a `ParticleData`.
        system: the state's system, which gives the box. A `ParticleData` has its own.
        append: adds to the frames that the file has, where otherwise the file is replaced.
        extra: more columns by name, each (n,) or (n, k), with a leading axis of frames if the state has one.
        faces: what `face_loads` gave, for the meshes in a .pvd file, likewise. By default they are measured,
            which for frames gives the wear alone.
    """
    if append not in (0, 1):
        raise TypeError(f"append is {append!r} but must be True or False")
    extra = {} if extra is None else extra
    if not isinstance(extra, Mapping) or any(map(np.ma.is_masked, extra.values())):
        raise TypeError("extra must be a dict from the names of columns to arrays without masked entries")
    if isinstance(state, ParticleData) and (system is None or isinstance(system, System)):
        extra = {**formats.renamed_extra(path, state), **extra}
        return formats.write(path, dataclasses.replace(state, extra=extra), append)
    if not isinstance(state, State) or not isinstance(system, System):
        raise TypeError("write takes a path, a State and its System; or a path and what `read` gave")
    checks.on_host("write", state, system, extra)
    if state.fields and formats.suffix(path) == "data":
        lost = ", ".join(state.fields)
        warnings.warn(
            f"a .data file has no place for {lost}; to keep fields, write a .dump file", stacklevel=2
        )
    frames, shape = jax.device_get(state._frame()), state.rad.shape
    columns = {name: np.asarray(x) for name, x in extra.items()}
    for name, values in columns.items():
        if values.shape[: len(shape)] != shape:
            raise ValueError(f"extra[{name!r}] has shape {values.shape} but must lead with {shape}")
    if faces is not None and (not isinstance(faces, FaceLoads) or faces.area.shape[:-1] != shape[:-1]):
        raise ValueError("faces must be what face_loads gave for this state, or for each of these frames")
    if len(shape) == 1:
        return _write_frame(path, frames, system, columns, append, faces or _measured(path, state, system))
    if len(shape) > 2 or formats.suffix(path) not in formats.SERIES:
        raise ValueError(
            f"{path} cannot hold states of shape {shape}; write one world's frames to a .dump, "
            ".xyz, .csv or .pvd file, or pick one state with jax.tree.map(lambda x: x[k], states)"
        )
    for k in range(shape[0]):
        frame, own, loads = jax.tree.map(lambda x, k=k: x[k], (frames, columns, faces))
        _write_frame(path, frame, system, own, append or k > 0, loads or _measured(path, frame, system))


def _measured(path: Path, state: State, system: System) -> FaceLoads | None:
    has_meshes = formats.suffix(path) == "pvd" and any(isinstance(wall, Mesh) for wall in system.walls)
    if not has_meshes or not len(state.r) or (state.neighbors is None and state.clock.wear is None):
        return None
    return face_loads(state, system)


def _write_frame(
    path: Path,
    state: State,
    system: System,
    extra: dict[str, np.ndarray],
    append: bool,
    faces: FaceLoads | None,
) -> None:
    extra = {name: np.asarray(x) for name, x in (state.fields or {}).items()} | extra
    if state.frozen.any():
        extra = {"frozen": np.asarray(state.frozen)} | extra
    if state.clumps is not None:
        extra = {"clump": np.asarray(state.clumps.of)} | extra
    anchor, length = box_on_host(system, state.clock)
    labels = np.asarray(state.ID)
    data = ParticleData(
        r=state._precise("r").on_host(),
        v=np.asarray(state.v),
        omega=np.asarray(state.omega),
        rad=np.asarray(state.rad),
        mass=np.asarray(state.mass),
        kind=np.ones_like(labels) if state.material is None else np.asarray(state.material) + 1,
        ID=labels + (labels.min(initial=1) == 0),  # LAMMPS counts from 1
        box_anchor=anchor,
        box_length=length,
        periodic=system.periodic,
        step=int(state.clock.steps),
        time=np.asarray(state.time).flat[0],  # in its own precision, so that 0.1 is written as 0.1
        extra=extra,
    )
    if state.active is not None:
        data = data.take(np.asarray(state.active))
    formats.write(
        path, data, append, _surfaces(system, state.clock, faces) if formats.suffix(path) == "pvd" else []
    )


def _surfaces(system: System, clock: Clock, loads: FaceLoads | None) -> list[Surface | None]:
    """The meshes, where they now are; None for one that is switched off."""

    def in_3d(x: np.ndarray) -> np.ndarray:
        return x if x.ndim == 1 else np.pad(x, ((0, 0), (0, 3 - x.shape[1])))

    columns = {
        name: in_3d(np.asarray(x)) for name, x in (vars(loads) if loads else {}).items() if x is not None
    }
    owners = columns.pop("wall", None)
    found: list[Surface | None] = []
    for k, wall in enumerate(system.walls):
        if isinstance(wall, Mesh):
            vertices = points_on_host(wall, k, clock, wall._precise("vertices").on_host())
            by_face = {name: x[owners == k] for name, x in columns.items()}
            surface = Surface(in_3d(vertices), np.asarray(wall.faces), by_face)
            found.append(None if clock.wall_flags[k] & IS_OFF else surface)
    return found
