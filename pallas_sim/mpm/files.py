"""States into files, for ParaView and other programs. The formats themselves are in `pallas_sim.io`."""

import jax
import numpy as np

from pallas_sim import checks
from pallas_sim.files import Path
from pallas_sim.geometry.vectors import spin_shape
from pallas_sim.geometry.walls import motion
from pallas_sim.geometry.walls.shapes import Mesh
from pallas_sim.geometry.walls.tables import tabulated
from pallas_sim.io import formats
from pallas_sim.io.records import ParticleData
from pallas_sim.io.vtk import Surface
from pallas_sim.mpm.measure import positions, stress
from pallas_sim.mpm.types import State, System


def write(path: Path, state: State, system: System, *, append: bool = False) -> None:
    """Writes a state or the frames of a rollout, with each particle's velocity, pressure and stress.

    Args:
        path: its suffix chooses the format: ParaView's .pvd for frames or .vtu for one state; or .csv, .xyz
            or LAMMPS's .dump. A .pvd also gets the walls that are meshes.
        state: one state, or the frames of a rollout.
        system: its `System`.
        append: adds to the frames that the file has, where otherwise the file is replaced.
    """
    if not isinstance(state, State) or not isinstance(system, System):
        raise TypeError("mpm.write takes a path, an mpm.State and its System")
    checks.on_host("write", state, system)
    append, lead = checks.flag("append", append), state.lost.shape[:-1]
    if not lead:
        return _write_frame(path, state, system, append)
    if len(lead) > 1 or formats.suffix(path) not in formats.SERIES:
        raise ValueError(
            f"{path} cannot hold states of shape {lead}; write one world's frames to a .pvd file, or pick "
            "one state with jax.tree.map(lambda x: x[k], states)"
        )
    for k in range(lead[0]):
        _write_frame(path, jax.tree.map(lambda x, k=k: x[k], state), system, append or k > 0)


def _write_frame(path: Path, state: State, system: System, append: bool) -> None:
    (count, dim), tensor = state.r.shape, np.asarray(stress(state, system))
    columns = {"pressure": -np.trace(tensor, axis1=1, axis2=2) / dim}
    columns |= {f"stress_{'xyz'[i]}{'xyz'[j]}": tensor[:, i, j] for i, j in zip(*np.triu_indices(dim))}
    data = ParticleData(
        r=positions(state),
        v=np.asarray(state.v),
        omega=np.zeros((count, *spin_shape(dim)), tensor.dtype),
        rad=np.asarray(state.rad),
        mass=np.asarray(state.mass),
        kind=np.ones(count, np.int32) if state.material is None else np.asarray(state.material) + 1,
        ID=np.arange(1, count + 1, dtype=np.int32),
        box_anchor=system._as_given("box_anchor").on_host(),
        box_length=system._as_given("box_length").on_host(),
        periodic=system.periodic,
        step=int(state.clock.steps),
        time=np.asarray(state.time).flat[0],  # in its own precision, so that 0.1 is written as 0.1
        extra=columns,
    )
    formats.write(path, data, append, _meshes(state, system) if formats.suffix(path) == "pvd" else [])


def _meshes(state: State, system: System) -> list[Surface | None]:
    """Where they now are; None for one that is switched off."""
    meshes = {k: wall for k, wall in enumerate(system.walls) if isinstance(wall, Mesh)}
    if not meshes or (walls := tabulated(system.walls)) is None:
        return []
    walls = motion.switched(walls.posed(state.clock.pose), state.clock.time)
    faces = walls.faces
    assert faces is not None
    vertices = np.pad(faces.vertices.on_host(), ((0, 0), (0, 3 - len(system.period))))
    owners = np.asarray(faces.wall_of_vertex)
    is_on = np.ones(len(system.walls), bool) if walls.active is None else np.asarray(walls.active)
    return [
        Surface(vertices[owners == k], np.asarray(x.faces), by_face={}) if is_on[k] else None
        for k, x in meshes.items()
    ]
