"""A rigid-body state, or frames of one, as a Scene."""

import functools
import math
from collections.abc import Callable, Iterator, Set
from typing import Any

import jax
import numpy as np

from pallas_sim.health import on_host
from pallas_sim.rigid import State, System
from pallas_sim.rigid.model import tables
from pallas_sim.rigid.model.paints import geom_paint, mesh_uv
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.validation import without_lists
from pallas_sim.rigid.queries.paths.plan import Plan
from pallas_sim.view import meshes
from pallas_sim.view.posing import posed
from pallas_sim.view.scene import Choose, Mesh, Part, Reel, Scene, captions, once
from pallas_sim.view.stage import Robot, Stage, stage_for

_ENVS = 16  # shown by default


class Timeline:
    """Reads the chosen environments of a state, of frames, or of an array of qpos."""

    def __init__(self, source: Any, system: System, envs: Any) -> None:
        self.system = without_lists(system)
        self.qpos, self.time, self.has_frames = _timeline(source, system)
        self.envs = _chosen_envs(envs, self.qpos.shape[1])
        self.mocap = _mocap(source, self.qpos.shape[:2])
        self.bytes_each = 48 * len(self.envs) * system.topology.ngeom
        self._shape = functools.cache(_shape)
        self._stretched = functools.cache(functools.partial(_stretched, system.topology.source))

    def robots(self, chosen: np.ndarray) -> list[Robot]:
        return [self._robot(env, chosen) for env in self.envs]

    def _robot(self, env: int, chosen: np.ndarray) -> Robot:
        system = _of_env(self.system, env)
        source = system.topology.source.variant(0 if system._variant is None else int(system._variant))
        geoms, bodies, cameras = posed(system, self.qpos[chosen, env], [x[chosen, env] for x in self.mocap])
        looks = system._appearance
        parts = {
            geom: _part(
                system, source, geom, looks.geom_rgba[geom], geoms[:, geom], self._mesh(system, source, geom)
            )
            for geom in _visible(system)
        }
        return Robot(parts=parts, cameras=cameras, bodies=bodies)

    def _mesh(self, system: System, source: Source, geom: int) -> Mesh:
        kind, size, loaded = source.geom_type[geom], system.geom_size[geom], source.geom_size[geom]
        if kind == tables.HFIELD:
            return _terrain(system, geom)
        if kind < tables.MESH or source.geom_dataid[geom] < 0:
            return self._shape(kind, *size.tolist())
        stretch = np.divide(size, loaded, out=np.ones(3), where=loaded > 0)
        return self._stretched(source.geom_dataid[geom], *stretch.tolist())

    def rate(self, chosen: np.ndarray) -> float:
        """Frames per second, at which these play in real time."""
        seconds = 0 if self.time is None else abs(float(self.time[chosen[-1]] - self.time[chosen[0]]))
        return float(np.clip((len(chosen) - 1) / seconds, 10, 2000)) if seconds > 0 else Scene.rate


def scene(source: Any, system: System, envs: Any, choose: Choose, target: Any = None) -> Scene:
    timeline = Timeline(source, system, envs)
    chosen = choose(len(timeline.qpos), timeline.bytes_each)
    robots = timeline.robots(chosen)
    return staged(timeline, chosen, robots, stage_for(robots, system.topology.source), target)


def staged(timeline: Timeline, chosen: np.ndarray, robots: list[Robot], stage: Stage, target: Any) -> Scene:
    """`robots` are those of the chosen frames."""
    source, aim = timeline.system.topology.source, _aim(target, timeline.system)

    def moving(frames: np.ndarray, robots: list[Robot]) -> dict[str, Any]:
        shift = (
            None
            if stage.shift is None
            else np.stack([np.interp(frames, chosen, x) for x in stage.shift.T], 1)
        )
        return {
            "captions": captions(timeline.time, frames),
            "parts": stage.parts(robots),
            "cameras": robots[0].cameras,
            "shift": shift,
            "target": aim(robots[0]),
        }

    count = len(timeline.qpos)
    return Scene(
        **moving(chosen, robots),
        bounds=np.array([stage.outline.min(0), stage.outline.max(0)]),
        angles=stage.angles,
        rate=timeline.rate(chosen),
        outline=stage.outline,
        last_outline=stage.last_outline,
        sky=source.textures[source.skybox] if source.skybox >= 0 else None,
        reel=Reel(
            count, timeline.rate(np.arange(count)), lambda frames: moving(frames, timeline.robots(frames))
        ),
    )


def _aim(target: Any, system: System) -> Callable[[Robot], np.ndarray | None]:
    """Where the target is in each frame. A body's is its centre of mass."""
    if isinstance(target, str):
        if not target or target not in (names := system.names("body")):
            known = ", ".join(filter(None, system.names("body")))
            raise ValueError(f"target is {target!r}, but the model's bodies are {known}")
        return lambda robot: np.nan_to_num(robot.bodies[:, names.index(target)], posinf=0, neginf=0)
    if target is not None and np.shape(target) != (3,):
        raise ValueError(f"target is {target!r} but must be a point of 3 numbers, or the name of a body")
    return lambda _: None if target is None else np.asarray(target, float)[None]


def _timeline(source: Any, system: System) -> tuple[np.ndarray, np.ndarray | None, bool]:
    """qpos as (frames, environments, nq), the frames' times, and whether the source has an axis of frames."""
    qpos = getattr(source, "qpos", source)
    if np.shape(qpos)[-1:] != (system.nq,):
        found = f"shape {np.shape(qpos)}" if hasattr(qpos, "shape") else f"a {type(source).__name__}"
        raise ValueError(
            f"expected a state, frames or qpos (..., {system.nq}) of this model, but found {found}"
        )
    qpos, time = on_host(qpos), on_host(source.time) if hasattr(source, "time") else None
    if isinstance(source, Plan):  # whose waypoints come after the environments
        qpos = np.moveaxis(qpos, -2, 0)
    has_frames = qpos.ndim > 1
    if qpos.ndim == 2 and time is not None:  # one robot over time, or many at one time?
        steps = np.diff(np.ravel(time))
        has_frames = bool((steps > 0).all() if isinstance(source, State) else steps.any())
    qpos = qpos if has_frames else qpos[None]
    qpos = qpos.reshape(len(qpos), math.prod(qpos.shape[1:-1]), system.nq)
    return qpos, None if time is None or not qpos.size else time.reshape(len(qpos), -1)[:, 0], has_frames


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
    shown = (looks.geom_rgba[:, 3] > 0) & (looks.geom_group <= 2)
    return np.flatnonzero(
        shown if shown[bodies > 0].any() else shown | ((bodies > 0) & (looks.geom_type != tables.ABSENT))
    )


def _of_env(system: System, env: int) -> System:
    leaves, shapes = map(on_host, jax.tree.leaves(system)), system.topology.leaf_shapes
    own = [x if x.shape == s else x.reshape(-1, *s)[env] for x, s in zip(leaves, shapes)]
    return jax.tree.unflatten(jax.tree.structure(system), own)


def _part(system: System, source: Source, geom: int, rgba: np.ndarray, poses: np.ndarray, mesh: Mesh) -> Part:
    *rgb, alpha = rgba.tolist()
    if source.geom_group[geom] > 2 or not alpha:  # it stands in for a missing visual geom
        alpha = 1
    rgb = np.multiply(rgb, 1 - 0.08 * min(rgb)).tolist()  # white would vanish on the page
    name = system.names("geom")[geom] or system.names("body")[source.geom_bodyid[geom]] or f"geom {geom}"
    paint, texture = geom_paint(source, geom, None, np.asarray(system.geom_size[geom]))
    return Part(mesh, once(_vanishing(poses)), (*rgb, alpha), name, paint=paint, texture=texture)


def _vanishing(poses: np.ndarray) -> np.ndarray:
    """What has blown up shrinks to a point, where it was last seen."""
    is_finite = np.isfinite(poses).all((1, 2))
    last = np.maximum.accumulate(np.where(is_finite, np.arange(len(poses)), is_finite.argmax()))
    point = np.nan_to_num(poses[last], posinf=0, neginf=0) * np.array([0, 0, 0, 1], poses.dtype)
    return np.where(is_finite[:, None, None], poses, point)


def _shape(kind: int, x: float, y: float, z: float) -> Mesh:
    size = np.array([x, y, z])
    if kind in (tables.SPHERE, tables.ELLIPSOID):
        ball = meshes.capsule(1, 0)
        return ball._replace(vertices=ball.vertices * (x if kind == tables.SPHERE else size))
    if kind in (tables.CAPSULE, tables.CYLINDER):
        return (meshes.capsule if kind == tables.CAPSULE else meshes.cylinder)(x, y)
    if kind == tables.PLANE:
        return meshes.sheet(np.array([-x, x]), np.array([-y, y]))
    return meshes.box(np.array([-size, size]))


def _stretched(source: Source, mesh: int, *stretch: float) -> Mesh:
    faces = source.mesh_face[source.mesh_faceadr[mesh] :][: source.mesh_facenum[mesh]]
    return Mesh(source.vertices_of(mesh) * stretch, faces, mesh_uv(source, mesh))


def _terrain(system: System, geom: int) -> Mesh:
    field, address, rows, columns = system.topology.geom_grid[geom]
    (x, y, z, _), heights = system.hfield_size[field], system.hfield_data[address:][: rows * columns]
    return meshes.sheet(
        np.linspace(-x, x, columns), np.linspace(-y, y, rows), z * np.reshape(heights, (rows, -1))
    )
