"""A rigid-body state, or frames of one, as a Scene."""

import functools
import math
from collections.abc import Callable, Iterator, Set
from typing import Any

import jax
import numpy as np

from pallas_sim.health import on_host
from pallas_sim.rigid import State, System
from pallas_sim.rigid.api.launch import run
from pallas_sim.rigid.model import tables
from pallas_sim.rigid.smooth.kinematics import geom_frames, kinematics
from pallas_sim.view import meshes
from pallas_sim.view.scene import Mesh, Part, Scene, captions
from pallas_sim.view.stage import arranged

_ENVS = 16  # shown by default
_FINE = 4000  # faces: a mesh with more is coarsened


def scene(source: Any, system: System, envs: Any, choose: Callable[[int, int], np.ndarray]) -> Scene:
    qpos, time = _timeline(source, system)
    envs = _chosen_envs(envs, qpos.shape[1])
    chosen = choose(len(qpos), 48 * len(envs) * system.topology.ngeom)
    mocap = _mocap(source, qpos.shape[:2])
    robots = []
    makers: dict[float, Callable[..., Mesh]] = {}  # for each model of a stack
    for env in envs:
        own, items = _of_env(system, env), [x[chosen, env] for x in (qpos, *mocap)]
        positions, rotations = map(np.asarray, _poses(items, own))
        poses = np.concatenate([rotations, positions[..., None]], 3)
        variant = 0 if own._variant is None else float(own._variant)
        mesh_of = makers.setdefault(variant, functools.cache(functools.partial(_mesh, own)))
        robots.append({geom: _part(own, geom, poses[:, geom], mesh_of) for geom in _visible(own)})
    parts, bounds, shift = arranged(robots, system)
    seconds = 0 if time is None else abs(float(time[chosen[-1]] - time[chosen[0]]))
    rate = float(np.clip((len(chosen) - 1) / seconds, 10, 2000)) if seconds > 0 else 25.0
    return Scene(captions(time, chosen), bounds, (-60, 20), tuple(parts), shift=shift, rate=rate)


def _timeline(source: Any, system: System) -> tuple[np.ndarray, np.ndarray | None]:
    """qpos as (frames, environments, nq), and the frames' times."""
    qpos = getattr(source, "qpos", source)
    if np.shape(qpos)[-1:] != (system.nq,):
        found = f"shape {np.shape(qpos)}" if hasattr(qpos, "shape") else f"a {type(source).__name__}"
        raise ValueError(
            f"expected a state, frames or qpos (..., {system.nq}) of this model, but found {found}"
        )
    qpos, time = on_host(qpos), on_host(source.time) if hasattr(source, "time") else None
    has_frames = qpos.ndim > 1
    if qpos.ndim == 2 and time is not None:  # one robot over time, or many at one time?
        steps = np.diff(np.ravel(time))
        has_frames = bool((steps > 0).all() if isinstance(source, State) else steps.any())
    qpos = qpos if has_frames else qpos[None]
    qpos = qpos.reshape(len(qpos), math.prod(qpos.shape[1:-1]), system.nq)
    return qpos, None if time is None or not qpos.size else time.reshape(len(qpos), -1)[:, 0]


def _mocap(source: Any, lead: tuple[int, ...]) -> list[np.ndarray]:
    given = [
        on_host(x) for name in ("mocap_pos", "mocap_quat") if (x := getattr(source, name, None)) is not None
    ]
    return [x.reshape(*lead, *x.shape[-2:]) for x in given if x.size]


def _chosen_envs(envs: Any, count: int) -> list[int]:
    envs = list(envs) if isinstance(envs, Iterator | Set) else envs
    given = np.asarray(_ENVS if envs is None else envs)
    if given.dtype.kind in "iu" and given.ndim <= 1:
        chosen = given.tolist() if given.ndim else list(range(min(int(given), count)))
        if chosen and all(-count <= env < count for env in chosen):
            return chosen
    cure = "; for a mask, pass np.flatnonzero(mask)" if given.dtype == bool and given.ndim else ""
    raise ValueError(
        f"envs is {envs!r}; give how many of the {count} to show, or a list of their numbers{cure}"
    )


def _visible(system: System) -> np.ndarray:
    """Those that MuJoCo shows at first, unless that would hide the whole robot."""
    looks, bodies = system._appearance, system.topology.geom_bodyid
    if looks is None:
        return np.arange(len(bodies))
    shown = (looks.geom_rgba[:, 3] > 0) & (looks.geom_group <= 2)
    return np.flatnonzero(
        shown if shown[bodies > 0].any() else shown | ((bodies > 0) & (looks.geom_type != tables.ABSENT))
    )


def _of_env(system: System, env: int) -> System:
    leaves, shapes = map(on_host, jax.tree.leaves(system)), system.topology.leaf_shapes
    own = [x if x.shape == s else x.reshape(-1, *s)[env] for x, s in zip(leaves, shapes)]
    return jax.tree.unflatten(jax.tree.structure(system), own)


@jax.jit
def _poses(items: list[Any], system: System) -> Any:
    def posed(item: list[Any], system: System) -> Any:
        poses = kinematics(system, item[0], (item[1], item[2]) if item[1:] else None)
        return geom_frames(system, poses, np.arange(system.topology.ngeom))

    return run(posed, items, system)


def _part(system: System, geom: int, poses: np.ndarray, mesh_of: Callable[..., Mesh]) -> Part:
    rgba = (0.5, 0.5, 0.5, 1) if system._appearance is None else system._appearance.geom_rgba[geom].tolist()
    body = system.topology.geom_bodyid[geom]
    is_hidden = system._appearance and (system._appearance.geom_group[geom] > 2 or not rgba[3])
    alpha = 1 if is_hidden else rgba[3]  # it stands in for a missing visual geom
    rgb = np.multiply(rgba[:3], 1 - 0.15 * min(rgba[:3])).tolist()  # white would vanish on the page
    name = system.names("geom")[geom] or system.names("body")[body] or f"geom {geom}"
    poses = np.where(np.isfinite(poses).all((1, 2), keepdims=True), poses, 0)  # what blew up vanishes
    poses = poses[:1] if (poses == poses[:1]).all() else poses
    mesh = _terrain(system, geom) if system.topology.geom_type[geom] == tables.HFIELD else None
    return Part(mesh or mesh_of(geom, *system.geom_size[geom].tolist()), poses, (*rgb, alpha), name)


def _mesh(system: System, geom: int, x: float, y: float, z: float) -> Mesh:
    size, looks = np.array([x, y, z]), system._appearance
    kind = looks.geom_type[geom]
    if kind in (tables.SPHERE, tables.ELLIPSOID):
        ball = meshes.capsule(1, 0)
        return ball._replace(vertices=ball.vertices * (x if kind == tables.SPHERE else size))
    if kind in (tables.CAPSULE, tables.CYLINDER):
        return (meshes.capsule if kind == tables.CAPSULE else meshes.cylinder)(x, y)
    if kind == tables.PLANE:
        return meshes.sheet(np.array([-x, x]), np.array([-y, y]))
    if looks is None or kind < tables.MESH or looks.geom_dataid[geom] < 0:
        return meshes.box(np.array([-size, size]))
    first, count, first_face, faces = looks.mesh_spans[looks.geom_dataid[geom]]
    stretch = np.divide(size, looks.geom_size[geom], out=np.ones(3), where=looks.geom_size[geom] > 0)
    mesh = Mesh(looks.mesh_vert[first : first + count] * stretch, looks.mesh_face[first_face:][:faces])
    return meshes.coarsened(mesh, 36) if faces > _FINE and system.topology.geom_bodyid[geom] else mesh


def _terrain(system: System, geom: int) -> Mesh:
    field, address, rows, columns = system.topology.geom_grid[geom]
    (x, y, z, _), heights = system.hfield_size[field], system.hfield_data[address:][: rows * columns]
    return meshes.sheet(
        np.linspace(-x, x, columns), np.linspace(-y, y, rows), z * np.reshape(heights, (rows, -1))
    )
