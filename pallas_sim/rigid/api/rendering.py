"""`render`: each pixel is an item of a kernel."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.spatial.transform import Rotation

from pallas_sim.geometry.shading.surfaces import Looks
from pallas_sim.geometry.tracing import MESH
from pallas_sim.geometry.vectors import cross, unit, unit_or
from pallas_sim.kernels import builtin_kernel
from pallas_sim.rigid.api import scenes
from pallas_sim.rigid.api.arguments import numbers, per_env, positive_int
from pallas_sim.rigid.api.planning import Names, _numbers
from pallas_sim.rigid.api.scenes import Groups, Layout
from pallas_sim.rigid.model.paints import lamps_of, looks_of
from pallas_sim.rigid.model.scenery import Scenery
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.queries.images import FreeCamera, Image, Style, View, see_pixel
from pallas_sim.rigid.queries.sight import Stance
from pallas_sim.rigid.sensors.cameras import Mount, Placement

_SIZE = (320, 240)  # for a camera without a resolution
_TILE = 4  # pixels: a block of items is a square of them, whose rays take much the same way through the trees


class _Camera(NamedTuple):
    """Its arrays may lead with the environments."""

    mount: Mount
    placement: Placement
    fovy: Any
    is_orthographic: bool
    size: tuple[int, int] = _SIZE
    sensorsize: Any = (0.0, 0.0)
    intrinsic: Any = (0.0, 0.0, 0.0, 0.0)


class _Plan(NamedTuple):
    """All that is static in a call."""

    layout: Layout
    mount: Mount
    size: tuple[int, int]
    one_sided: tuple[int, ...]  # the geoms that are unseen from inside
    style: Style


def render(
    state: State | Array,
    system: System,
    *,
    camera: str | int | FreeCamera | None = None,
    size: Sequence[int] | None = None,
    groups: Groups = (0, 1, 2),
    exclude: Names | None = None,
    rgb: bool = True,
    shadows: bool = True,
) -> Image:
    """Depth, segmentation and colour, by one ray through the middle of each pixel.

    It needs no display or driver. It works inside `jit`, where images that nothing reads are not computed,
    and inside `vmap`. Depth has the derivatives that `cast_rays` has.

    Args:
        state: one environment or many, or an array of qpos, (nq,) with any leading axes.
        system: the model.
        camera: the name or number of one of the model's cameras, or a `FreeCamera`. By default it is
            MuJoCo's free camera, which shows the whole model.
        size: the width and the height, in pixels. By default, the camera's `resolution`, or else 320 x 240.
        groups: the numbers of the geom groups to see, from 0 to 5, or None for all.
        exclude: a body's name or number, or a list of them, whose geoms are not seen.
        rgb: whether to compute colours.
        shadows: whether the model's lights cast shadows.

    Returns:
        The images, and where the camera was. The arrays lead with the environments.
    """
    stance, system = scenes.checked_stance(state, system)
    model, qpos = system.topology.source, stance.qpos.high
    chosen = _chosen_camera(camera, system, qpos)
    size = chosen.size if size is None else _checked_size(size)
    if 3 * math.prod((*qpos.shape[:-1], *(n + -n % _TILE for n in size))) >= 2**31:
        raise ValueError(
            f"images of {size} for environments {qpos.shape[:-1]} are too many pixels for one call"
        )
    scenery = scenes.chosen_scenery(system, groups, exclude)
    looks, lamps, alpha = scenes.kept(model, "looks", lambda: _looks(model)) if rgb else (None, None, None)
    style = Style(
        is_orthographic=chosen.is_orthographic,
        has_shadows=bool(lamps is not None and shadows and lamps.light.casts_shadow.any()),
        is_translucent=bool(alpha is not None and (alpha[scenery.label[scenery.kind >= 0]] < 1).any()),
    )
    layout, one_sided = scenes.layout_of(system, scenery), _one_sided(model, chosen.mount.body)
    plan = _Plan(layout=layout, mount=chosen.mount, size=size, one_sided=one_sided, style=style)
    stance = stance._replace(placement=chosen.placement, lamps=lamps)
    return _render(plan, stance, system, scenery, (chosen.fovy, chosen.sensorsize, chosen.intrinsic), looks)


def _looks(model: Source) -> tuple[Any, Any, Any]:
    looks = looks_of(model)
    return jax.device_put(looks), lamps_of(model), looks.paints.rgba[:, 3]


def _one_sided(model: Source, body: int) -> tuple[int, ...]:
    """A camera on this body sees out of these geoms, as in MuJoCo, since it often sits inside one.

    A mesh may be open, and rays meet it from behind. So only those of its own link and the one before count.
    """
    is_mesh = (model.shapes("geom_type") == MESH).reshape(model.nvariant, model.ngeom).any(axis=0)
    link = model.body_weldid[body]
    links = [k for k in (link, model.body_weldid[model.body_parentid[link]]) if k]
    is_housing = np.isin(model.body_weldid[model.geom_bodyid], links) | (model.geom_bodyid == (body or -1))
    return tuple(np.flatnonzero(~is_mesh | is_housing).tolist())


@scenes.for_batch
def _render(
    plan: _Plan,
    stance: Stance,
    system: System,
    scenery: Scenery,
    lens: tuple[Any, ...],
    looks: Looks | None,
) -> Image:
    batch, dtype = stance.qpos.high.shape[:-1], stance.qpos.high.dtype
    poses = scenes.poses_of(plan.layout, scenery, plan.mount, stance, system)
    assert poses.mount_pos is not None and poses.mount_mat is not None
    lens = tuple(scenes.in_one_axis(jnp.asarray(x, dtype), batch, rank) for x, rank in zip(lens, (0, 1, 1)))
    focal, principal = jax.vmap(functools.partial(_in_pixels, plan))(*lens)
    views = View(poses.anchor, poses.mount_pos, poses.mount_mat, focal, principal, poses.lights)
    scene = scenes.scene_with(plan.layout, scenery, poses, system, plan.one_sided)

    (width, height), worlds = plan.size, math.prod(batch)
    down, across = -(-height // _TILE), -(-width // _TILE)
    world, tile_line, tile_column, line, column = scenes.item_indices(poses, (down, across, _TILE, _TILE))
    kernel = builtin_kernel(functools.partial(see_pixel, plan.style), (0, 0, 0, None, None, None))
    pixels = kernel(world, tile_column * _TILE + column, tile_line * _TILE + line, views, scene, looks)

    def as_image(x: Array) -> Array:
        tiles = x.reshape(worlds, down, across, _TILE, _TILE, *x.shape[1:]).swapaxes(2, 3)
        return tiles.reshape(worlds, down * _TILE, across * _TILE, *x.shape[1:])[:, :height, :width]

    pixels = jax.tree.map(as_image, pixels)
    image = Image(
        depth=pixels.depth,
        segmentation=scenes.geoms_of(pixels.label, system),
        rgb=pixels.rgb,
        camera_pos=views.pos + views.anchor,
        camera_mat=views.mat,
        focal=focal,
        principal=principal,
        orthographic=plan.style.is_orthographic,
    )
    return jax.tree.map(lambda x: x.reshape(batch + x.shape[1:]), image)


def _in_pixels(plan: _Plan, fovy: Array, sensorsize: Array, intrinsic: Array) -> tuple[Array, Array]:
    """The focal lengths and the principal point, as in MuJoCo's renderer. The image covers the sensor."""
    pixels = jnp.array(plan.size, fovy.dtype)
    if plan.style.is_orthographic:
        return jnp.full(2, pixels[1] / fovy), pixels / 2
    has_sensor = jnp.all(sensorsize != 0)
    density = jnp.where(has_sensor, pixels / jnp.where(has_sensor, sensorsize, 1), 0)
    by_angle = pixels[1] / 2 / jnp.tan(jnp.radians(fovy) / 2)
    return jnp.where(has_sensor, intrinsic[:2] * density, by_angle), pixels / 2 - intrinsic[2:] * density


def _checked_size(size: Sequence[int]) -> tuple[int, int]:
    if np.shape(size) != (2,):
        raise ValueError(f"size must be (width, height) in pixels, but is {size!r}")
    return positive_int("the width", size[0]), positive_int("the height", size[1])


def _chosen_camera(camera: str | int | FreeCamera | None, system: System, qpos: Array) -> _Camera:
    if camera is None or (isinstance(camera, int | np.integer) and camera == -1):  # MuJoCo's number for it
        camera = _overview(system.topology.source)
    if isinstance(camera, FreeCamera):
        return _free_camera(camera, system, qpos)
    if not isinstance(camera, str | int | np.integer):
        raise TypeError(f"camera must be one name, one number or a rigid.FreeCamera, but is {camera!r}")
    return _model_camera(_numbers(system, "camera", camera)[0], system)


def _overview(model: Source) -> FreeCamera:
    if model.center is None or model.extent is None:
        raise ValueError(
            "this system was saved without its free camera; pass camera=, or load the model again"
        )
    around, up = np.radians([model.azimuth, model.elevation])
    ahead = np.array([np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)])
    above = np.array([-np.sin(up) * np.cos(around), -np.sin(up) * np.sin(around), np.cos(up)])
    return FreeCamera(
        pos=model.center - 1.5 * model.extent * ahead, lookat=model.center, fovy=model.fovy, up=above
    )


def _model_camera(k: int, system: System) -> _Camera:
    model = system.topology.source

    def of(name: str) -> Any:
        """The leaf if the system has it, or else as it was loaded."""
        values = getattr(model, name) if getattr(system, name) is None else getattr(system, name)
        return values[..., k] if name == "cam_fovy" else values[..., k, :]

    mount = Mount(*(int(x[k]) for x in (model.cam_bodyid, model.cam_mode, model.cam_targetbodyid)))
    placement = Placement(pos=of("cam_pos"), quat=of("cam_quat"))
    if system.cam_fovy is None and np.isnan(model.cam_mat0[k]).any():
        raise ValueError("this system was saved without its cameras' lenses; load the model again")
    if mount.mode:
        quat0 = _quat_of(model.cam_mat0[k].reshape(3, 3)) if system.cam_quat0 is None else of("cam_quat0")
        placement = placement._replace(pos0=of("cam_pos0"), poscom0=of("cam_poscom0"), quat0=quat0)
    width, height = model.cam_resolution[k].tolist()
    return _Camera(
        mount=mount,
        placement=placement,
        fovy=of("cam_fovy"),
        is_orthographic=bool(model.cam_projection[k] == 1),
        size=(width, height) if width * height > 1 else _SIZE,
        sensorsize=of("cam_sensorsize"),
        intrinsic=of("cam_intrinsic"),
    )


def _free_camera(camera: FreeCamera, system: System, qpos: Array) -> _Camera:
    given = {
        name: numbers(f"camera.{name}", getattr(camera, name)) for name in ("pos", "lookat", "up", "fovy")
    }
    pos, lookat, up, fovy = (
        per_env(f"camera.{name}", x, qpos.shape[:-1], () if name == "fovy" else (3,), qpos.dtype)
        for name, x in given.items()
    )
    if not any(isinstance(x, jax.core.Tracer) for x in given.values()):
        _check_free_camera(camera.orthographic, **{name: np.asarray(x) for name, x in given.items()})
    return _Camera(
        mount=Mount(body=_numbers(system, "body", camera.body)[0]),
        placement=Placement(pos=pos, quat=_looking(pos - lookat, up)),
        fovy=fovy,
        is_orthographic=bool(camera.orthographic),
    )


def _check_free_camera(
    is_orthographic: bool, pos: np.ndarray, lookat: np.ndarray, up: np.ndarray, fovy: np.ndarray
) -> None:
    if not np.all((fovy > 0) & (fovy < (np.inf if is_orthographic else 180))):
        raise ValueError(f"camera.fovy is {fovy}, but must be between 0 and 180 degrees, or a height in m")
    if not (pos - lookat).any(axis=-1).all() or not up.any(axis=-1).all():
        raise ValueError("the camera has no direction; lookat must differ from pos, and up from zero")


@jax.jit
@functools.partial(jnp.vectorize, signature="(3),(3)->(4)")
def _looking(back: Array, up: Array) -> Array:
    """The orientation whose z is along `back`, and whose y leans towards `up`."""
    back = unit(back)[0]
    right, sine = unit_or(cross(unit(up)[0], back), 0)
    spare = jnp.where(abs(back[0]) < 0.9, np.array([1, 0, 0], back.dtype), np.array([0, 1, 0], back.dtype))
    above = unit(cross(back, jnp.where(sine > 1e-6, right, spare)))[0]
    return _quat_of(jnp.stack([cross(above, back), above, back], axis=1))


@jax.jit
def _quat_of(mat: Array) -> Array:
    with jax.default_matmul_precision("highest"):  # or a GPU would normalise it in TF32
        return jnp.roll(Rotation.from_matrix(mat).as_quat(), 1)
