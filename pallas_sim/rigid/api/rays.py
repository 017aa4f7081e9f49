"""Rays, lidars and height scans. Each ray is an item of a kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_sim.geometry.quaternions import UPRIGHT
from pallas_sim.geometry.tracing import MISS
from pallas_sim.geometry.vectors import unit
from pallas_sim.kernels import block_width, builtin_kernel, host_processor, is_on_cpu
from pallas_sim.rigid.api import scenes
from pallas_sim.rigid.api.arguments import numbers, positive_int
from pallas_sim.rigid.api.planning import Names, _chosen_frames
from pallas_sim.rigid.api.scenes import Groups, Layout
from pallas_sim.rigid.model.scenery import Scenery
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.queries.rays import Eye, RayHits, Rays, one_height, one_ray
from pallas_sim.rigid.queries.sight import Stance
from pallas_sim.rigid.sensors.cameras import Mount, Placement

_MOST_RAYS = (2**31 - 1) // 3  # a kernel's indices have 32 bits


def cast_rays(
    state: State | Array,
    system: System,
    origins: ArrayLike,
    directions: ArrayLike,
    *,
    body: str | int | None = None,
    site: str | int | None = None,
    yaw_only: bool = False,
    groups: Groups = None,
    exclude: Names | None = None,
    static: bool = True,
    max_dist: float | Array = math.inf,
) -> RayHits:
    """The first geom that each ray meets, as MuJoCo's mj_ray finds it.

    Rays meet geoms whether they collide or not, and a mesh by its own triangles. They pass through geoms
    that are wholly transparent, and through a plane from behind. The call works inside `jit` and `vmap`, and
    distances and normals have derivatives by the rays, the state and the system.

    Args:
        state: one environment or many, or an array of qpos, (nq,) with any leading axes.
        system: the model.
        origins: (n, 3) where the rays start, in m, or (3,) for all of them. For rays that differ between
            environments it is (n_envs, n, 3), or (n_envs, 1, 3). There may be several axes in place of n.
        directions: (n, 3) likewise. The two are broadcast against each other. None may be zero.
        body: the name or number of a body in whose frame the rays are given. By default that is the world.
        site: likewise, a site.
        yaw_only: whether the rays follow only that frame's position and heading, and stay level as it tilts.
        groups: the numbers of the geom groups to see, from 0 to 5. By default, all.
        exclude: a body's name or number, or a list of them, whose geoms the rays pass through.
        static: whether to see the geoms that are fixed to the world.
        max_dist: beyond this distance, a ray has missed.

    Returns:
        What each ray has met. Its arrays lead with the environments, and then the rays.
    """
    stance, system = scenes.checked_stance(state, system)
    frame, placement = _frame(system, body, site, yaw_only)
    scenery = scenes.chosen_scenery(system, groups, exclude, static)
    rays, shape = _checked_rays(origins, directions, stance.qpos.high)
    limit = _length("max_dist", max_dist)
    plan = _Plan(item=one_ray, layout=scenes.layout_of(system, scenery), frame=frame, shape=shape)
    return _run(plan, stance._replace(placement=placement), system, scenery, rays, limit)


def lidar(
    state: State | Array,
    system: System,
    *,
    body: str | int | None = None,
    site: str | int | None = None,
    azimuth: int | ArrayLike = 360,
    elevation: ArrayLike = 0.0,
    groups: Groups = None,
    exclude: Names | None = None,
    max_dist: float | Array = math.inf,
) -> RayHits:
    """Casts a fan of rays from a body or a site, one for each elevation and azimuth.

    Args:
        state: one environment or many, or an array of qpos.
        system: the model.
        body: the name or number of the body that carries the lidar. Give either this or `site`.
        site: likewise, a site.
        azimuth: (columns,) angles in rad from the frame's x axis towards its y axis, or how many to spread
            over a full turn that begins at 0.
        elevation: (rows,) angles in rad towards the frame's z axis, or one angle.
        groups: as for `cast_rays`.
        exclude: as for `cast_rays`. By default, the body that carries the lidar, if that is not the world.
        max_dist: the range, in m.

    Returns:
        Hits of shape (rows, columns) for each environment, or (columns,) for one angle of elevation.
    """
    stance, system = scenes.checked_stance(state, system)
    carrier = _carrier(system, body, site)
    if isinstance(azimuth, Array | np.ndarray) and not azimuth.ndim and azimuth.dtype.kind in "iu":
        azimuth = int(azimuth)  # a count, as any other whole number is
    if isinstance(azimuth, int | np.integer):
        azimuth = np.linspace(0, 2 * np.pi, positive_int("azimuth", azimuth), endpoint=False)
    around, up = _angles("azimuth", azimuth, 4 * np.pi), _angles("elevation", elevation, np.pi / 2)
    xp = jnp if isinstance(around, Array) or isinstance(up, Array) else np
    around, up = xp.broadcast_arrays(around, up[..., None] if around.ndim else up)
    directions = xp.stack([xp.cos(up) * xp.cos(around), xp.cos(up) * xp.sin(around), xp.sin(up)], axis=-1)
    directions = directions[(None,) * (stance.qpos.high.ndim - 1) * (directions.ndim > 2)]
    exclude = carrier if exclude is None and carrier else exclude
    return cast_rays(
        state,
        system,
        np.zeros(3),
        directions,
        body=body,
        site=site,
        groups=groups,
        exclude=exclude,
        max_dist=max_dist,
    )


def height_scan(
    state: State | Array,
    system: System,
    *,
    body: str | int | None = None,
    site: str | int | None = None,
    size: Sequence[float] = (1.6, 1.0),
    spacing: float = 0.1,
    above: float = 10.0,
    below: float = 10.0,
    groups: Groups = None,
    exclude: Names | None = None,
) -> Array:
    """How high a body or a site is above the ground, at the points of a level grid that turns with it.

    The grid follows the frame's position and heading, but not its roll or pitch. By default it is 17 x 11.

    Args:
        state: one environment or many, or an array of qpos.
        system: the model.
        body: the name or number of the body on which the grid is centred. Give either this or `site`.
        site: likewise, a site.
        size: the grid's length along the frame's x axis and its width, in m.
        spacing: between its points, in m.
        above: how far above the frame the rays start, in m. Under a ceiling, make it less than the headroom.
        below: how far below the frame they end, in m. Where there is no ground, that is the reading.
        groups: as for `cast_rays`.
        exclude: as for `cast_rays`. By default it is all bodies of the robot that carries the grid.

    Returns:
        (points along x, points along y) for each environment: the frame's height less the ground's, in m.
    """
    stance, system = scenes.checked_stance(state, system)
    carrier = _carrier(system, body, site)
    lengths = _length("above", above, is_finite=True), _length("below", below, is_finite=True)
    points = _grid(size, spacing)[(None,) * (stance.qpos.high.ndim - 1)]
    exclude = _robot_of(system, carrier) if exclude is None else exclude
    scenery = scenes.chosen_scenery(system, groups, exclude)
    frame, placement = _frame(system, body, site, yaw_only=True)
    rays, shape = _checked_rays(points, np.array([0, 0, -1]), stance.qpos.high)
    plan = _Plan(item=one_height, layout=scenes.layout_of(system, scenery), frame=frame, shape=shape)
    return _run(plan, stance._replace(placement=placement), system, scenery, rays, *lengths)


class _Frame(NamedTuple):
    mount: Mount
    is_level: bool


class _Plan(NamedTuple):
    """All that is static in a call."""

    item: Callable[..., Any]  # `one_ray` or `one_height`
    layout: Layout
    frame: _Frame | None
    shape: tuple[int, ...]  # of one environment's rays


@scenes.for_batch
def _run(plan: _Plan, stance: Stance, system: System, scenery: Scenery, rays: Rays, *lengths: Array) -> Any:
    batch, dtype = stance.qpos.high.shape[:-1], stance.qpos.high.dtype
    if not math.prod(batch + plan.shape):
        rays = Rays(*jnp.ones((2, 1, 1, 3), dtype))
    poses = scenes.poses_of(plan.layout, scenery, plan.frame and plan.frame.mount, stance, system)
    if plan.frame is None:  # the point nearest to the world's origin in the box around the rays' origins
        finite = jnp.where(jnp.isfinite(rays.origins), rays.origins, 0)
        nearest = scenes.on_grid(jnp.clip(0, finite.min(1), finite.max(1)))
        poses = poses.from_anchor(jnp.broadcast_to(nearest, poses.anchor.shape))
    eyes = Eye(anchor=poses.anchor, pos=poses.mount_pos, mat=poses.mount_mat)
    if eyes.mat is not None and plan.frame and plan.frame.is_level:
        eyes = eyes._replace(mat=None, heading=jax.vmap(unit)(eyes.mat[:, :2, 0])[0])
    scene = scenes.scene_with(plan.layout, scenery, poses, system)
    kernel = builtin_kernel(plan.item, (0, None, None, None, None))
    lengths = tuple(jnp.minimum(x, MISS).astype(dtype) for x in lengths)
    count = math.prod(plan.shape)
    world, ray = scenes.item_indices(poses, (count,))
    with block_width(_width(scenery)):
        found = kernel(world * count + ray, rays, eyes, scene, lengths)
    if isinstance(found, RayHits):
        found = found.replace(geom=scenes.geoms_of(found.geom, system))
    return jax.tree.map(lambda x: x.reshape(batch + plan.shape + x.shape[1:]), found)


def _width(scenery: Scenery) -> float:
    """Among meshes a block's rays part ways and wait for each other, so eight are faster than sixteen."""
    is_too_wide = scenery.meshes is not None and is_on_cpu() and host_processor().vector_bytes > 32
    return min(block_width.value, 0.5) if is_too_wide else block_width.value


def _checked_rays(origins: ArrayLike, directions: ArrayLike, qpos: Array) -> tuple[Rays, tuple[int, ...]]:
    """The rays, and the shape that those of one environment have."""
    given = {"origins": numbers("origins", origins), "directions": numbers("directions", directions)}
    batch, found = qpos.shape[:-1], " and ".join(f"{name} {x.shape}" for name, x in given.items())
    try:
        full = np.broadcast_shapes(*(x.shape for x in given.values()))[:-1]
    except ValueError:
        full = None
    lead = batch if full is not None and len(full) > 1 else ()
    if (
        full is None
        or any(x.shape[-1:] != (3,) for x in given.values())
        or (lead and (len(full) <= len(lead) or any(n not in (1, m) for n, m in zip(full, lead))))
    ):
        each = f", or for each environment {(*batch, 'n', 3)} or {(*batch, 1, 3)}".replace("'", "") * bool(
            batch
        )
        raise ValueError(f"the rays have {found}, but each must be (3,) or (n, 3){each}")
    if isinstance(given["directions"], np.ndarray) and not given["directions"].any(axis=-1).all():
        raise ValueError("a ray's direction is zero; each needs some length")
    shape = full[len(lead) :]
    if math.prod(batch + shape) > _MOST_RAYS:
        raise ValueError(f"one call takes at most {_MOST_RAYS:,} rays, but got {math.prod(batch + shape):,}")
    return Rays(*(_in_two_axes(x.astype(qpos.dtype), lead, shape) for x in given.values())), shape


def _in_two_axes(x: Array | np.ndarray, lead: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    xp = np if isinstance(x, np.ndarray) else jnp
    x = x.reshape((1,) * (len(lead + shape) + 1 - x.ndim) + x.shape)
    parts = (x.shape[: len(lead)], lead), (x.shape[len(lead) : -1], shape)
    envs, rays = (own if math.prod(own) == 1 else whole for own, whole in parts)
    return xp.broadcast_to(x, (*envs, *rays, 3)).reshape(math.prod(envs), math.prod(rays), 3)


def _length(name: str, value: float | Array, is_finite: bool = False) -> Array:
    array = numbers(name, value)
    is_known = not isinstance(array, jax.core.Tracer)
    if array.ndim or (is_known and not (float(array) >= 0 and (float(array) < math.inf or not is_finite))):
        raise ValueError(f"{name} must be one {'finite ' * is_finite}distance, 0 or more, but is {value!r}")
    return array.astype(float)  # type: ignore[return-value]


def _angles(name: str, value: ArrayLike, most: float) -> Array | np.ndarray:
    angles = numbers(name, value)
    if angles.ndim > 1:
        raise ValueError(f"{name} has shape {angles.shape}, but must be one angle or a list of them")
    if not isinstance(angles, jax.core.Tracer) and not np.all(np.abs(angles) <= most + 1e-6):
        raise ValueError(
            f"{name} reaches {np.abs(angles).max():g}, but is in rad; use np.radians for degrees"
        )
    return angles


def _grid(size: Sequence[float], spacing: float) -> np.ndarray:
    """(along x, along y, 3)"""
    if np.shape(size) != (2,) or not (np.isfinite(size).all() and min(size) >= 0 and 0 < spacing < math.inf):
        raise ValueError(
            f"size must be two lengths and spacing above 0, but they are {size!r} and {spacing!r}"
        )
    counts = (int(length / spacing + 1e-6) + 1 for length in size)
    x, y = np.meshgrid(*(spacing * (np.arange(n) - (n - 1) / 2) for n in counts), indexing="ij")
    return np.stack([x, y, 0 * x], axis=-1)


def _carrier(system: System, body: str | int | None, site: str | int | None) -> int:
    """The body of a frame."""
    frames, axis = _chosen_frames(system, body, site)
    if axis:
        raise ValueError(f"rays start from one {frames.kind}, but got a list; call once for each")
    return int(frames.bodies(system)[0])


def _frame(
    system: System, body: str | int | None, site: str | int | None, yaw_only: bool
) -> tuple[_Frame | None, Placement | None]:
    if body is None and site is None:
        if yaw_only:
            raise ValueError("yaw_only needs a frame to follow; give body= or site=")
        return None, None
    frame = _Frame(mount=Mount(body=_carrier(system, body, site)), is_level=bool(yaw_only))
    if site is None:
        return frame, Placement(pos=np.zeros(3), quat=np.array(UPRIGHT, float))
    (k,) = _chosen_frames(system, None, site)[0].numbers
    return frame, Placement(pos=system.site_pos[..., k, :], quat=system.site_quat[..., k, :])


def _robot_of(system: System, body: int) -> list[int]:
    """The bodies that hang from the same child of the world."""
    roots = np.arange(system.nbody)
    for child, parent in enumerate(system.topology.source.body_parentid):
        roots[child] = roots[parent] if parent else child
    return np.flatnonzero(roots == roots[body]).tolist() if body else []
