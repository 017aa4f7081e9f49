"""Makes the scene that rays and cameras see in a batch of environments."""

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.quaternions import quat_mul, quat_to_mat, renormalized, rotate
from pallas_sim.geometry.tracing import HFIELD, Forest, Scene, Shapes, empty_scene, scene_of
from pallas_sim.geometry.twofold import Twofold, exactly
from pallas_sim.kernels import outside_traces
from pallas_sim.rigid.api.arguments import checked_state
from pallas_sim.rigid.api.launch import run
from pallas_sim.rigid.api.planning import Names, _checked, _numbers
from pallas_sim.rigid.model.scenery import Scenery, opaque_shapes, scenery_of, trees_of_meshes
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.state import Frame, State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.variants import variant_of
from pallas_sim.rigid.queries.sight import Posed, Stance, posed
from pallas_sim.rigid.sensors.cameras import Mount

T = TypeVar("T")
Groups = int | Sequence[int] | None

GROUPS = 6  # MuJoCo's mjNGROUP
_GRID = 2.0  # m between the places that an anchor can have
_KEPT = 16  # sets of tables for each model

_tables: weakref.WeakKeyDictionary[Source, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def kept(model: Source, key: Hashable, build: Callable[[], T]) -> T:
    """Tables are built when a call first needs them, so that a model that is never looked at pays nothing."""
    known = _tables.setdefault(model, {})
    if (tables := known.pop(key, None)) is None:
        with outside_traces():
            tables = build()
    known[key] = tables  # as the newest
    for old in list(known)[:-_KEPT]:
        known.pop(old, None)
    return tables


def kept_scenery(model: Source, is_shown: np.ndarray) -> Scenery:
    def trees(model: Source, meshes: tuple[int, ...]) -> Forest:
        return kept(
            model, ("meshes", meshes), lambda: jax.device_put(trees_of_meshes(model, meshes, is_quick=False))
        )

    return kept(model, ("scenery", is_shown.tobytes()), lambda: scenery_of(model, is_shown, trees))


def checked_stance(where: State | Frame | Array, system: System) -> tuple[Stance, System]:
    """Also notes that what is being traced depends on how the model looks."""
    configuration, system = _checked(where, system)
    if isinstance(system.qpos0, jax.core.Tracer):
        system.topology.compare_looks()
    is_state = isinstance(where, State)
    qpos = checked_state(where, system)._whole_qpos if is_state else Twofold(configuration.qpos)  # type: ignore[arg-type]
    return Stance(qpos=qpos, mocap=configuration.mocap), system


def in_groups(model: Source, groups: Groups) -> np.ndarray:
    """A mask of the shapes, (variants * ngeom,). As in MuJoCo, a group out of range counts as the nearest."""
    given: Any = range(GROUPS) if groups is None else groups
    chosen = np.ravel(given if np.isscalar(given) else list(given))
    is_list = chosen.dtype.kind in "iu" and len(set(chosen.tolist())) == len(chosen)
    if chosen.size and not (is_list and chosen.min() >= 0 and chosen.max() < GROUPS):
        raise ValueError(
            f"groups is {groups!r}, but must list different numbers from 0 to {GROUPS - 1}, such as (0, 2); "
            "for a mask like MuJoCo's geomgroup, pass np.flatnonzero(mask)"
        )
    return np.isin(np.clip(model.shapes("geom_group"), 0, GROUPS - 1), chosen)


def chosen_scenery(system: System, groups: Groups, exclude: Names | None, static: bool = True) -> Scenery:
    model = system.topology.source
    if isinstance(exclude, jax.core.Tracer):
        raise TypeError("exclude must be known while tracing; pass names or Python integers")
    is_hidden = np.zeros(model.nbody, bool) if static else model.body_weldid == 0
    if exclude is not None and np.size(exclude):
        is_hidden[list(_numbers(system, "body", exclude))] = True
    is_shown = opaque_shapes(model) & in_groups(model, groups) & ~is_hidden[model.shapes("geom_bodyid")]
    return kept_scenery(model, is_shown)


class Layout(NamedTuple):
    """Which columns of a Scenery all environments share, and which differ between them."""

    shared: tuple[int, ...]
    own: tuple[int, ...]
    ancestors: tuple[tuple[int, ...], ...]  # the bodies of the shared geoms, then their parents, and so on


def layout_of(system: System, scenery: Scenery) -> Layout:
    model, geoms = system.topology.source, np.array(scenery.geoms, int)
    bodies = model.geom_bodyid[geoms]

    def varies(**ranks: int) -> bool:
        return any(getattr(system, name).ndim > rank for name, rank in ranks.items())

    is_own = kept(model, "moving", lambda: _is_moving(model))[bodies]
    is_own |= varies(geom_pos=2, geom_quat=2, geom_size=2)
    is_own |= varies(body_pos=2, body_quat=2) & (bodies > 0)
    is_own |= varies(hfield_data=1, hfield_size=2) & (model.geom_type[geoms] == HFIELD)
    is_own |= model.nvariant > 1  # since the labels differ
    ancestors, bodies = [], bodies[~is_own]
    while bodies.any():
        ancestors.append(tuple(bodies.tolist()))
        bodies = model.body_parentid[bodies]
    shared, own = (tuple(np.flatnonzero(mask).tolist()) for mask in (~is_own, is_own))
    return Layout(shared=shared, own=own, ancestors=tuple(ancestors))


def _is_moving(model: Source) -> np.ndarray:
    is_moving = (model.body_dofnum > 0) | (model.body_mocapid >= 0)
    for body, parent in enumerate(model.body_parentid):
        is_moving[body] |= is_moving[parent]
    return is_moving


def for_batch(function: Callable[..., T]) -> Callable[..., T]:
    """Jits a function of a static plan, a Stance and more, whose results lead with the environments.

    On an explicit mesh the results are sharded as the environments are, and XLA places all in between.
    """

    @functools.wraps(function)
    def run(plan: Hashable, stance: Stance, *arrays: Any) -> T:
        sharding = jax.typeof(stance.qpos.high).sharding
        if not any(sharding.spec):
            return function(plan, stance, *arrays)
        spec = jax.P(*sharding.spec[: stance.qpos.high.ndim - 1])
        automatic = jax.sharding.auto_axes(
            functools.partial(function, plan), out_sharding=sharding.update(spec=spec)
        )
        return automatic(stance, *arrays)

    return jax.jit(run, static_argnums=0)


def item_indices(poses: Posed, shape: tuple[int, ...]) -> list[Array]:
    """For the items (environments, *shape) in one axis: the environment, and the index on each other axis."""
    worlds, *others = jnp.indices((len(poses.anchor), *shape), jnp.int32, sparse=True)
    # No anchor is infinite. But what depends on the environments' data is divided among devices as they are.
    worlds = jnp.where(jnp.isinf(poses.anchor[:, 0]).reshape(worlds.shape), 0, worlds)
    return [x.ravel() for x in jnp.broadcast_arrays(worlds, *others)]


def in_one_axis(x: Array, batch: tuple[int, ...], rank: int) -> Array:
    """An array of this rank for each environment, or one for all, as (environments, ...)."""
    own = x.shape[x.ndim - rank :]
    return jnp.broadcast_to(x, batch + own).reshape(math.prod(batch), *own)


def poses_of(layout: Layout, scenery: Scenery, mount: Mount | None, stance: Stance, system: System) -> Posed:
    """With the environments in one axis. They count from an anchor near the mount, if there is one."""
    batch, dtype = stance.qpos.high.shape[:-1], stance.qpos.high.dtype

    def for_each(x: Array, shape: tuple[int, ...]) -> Array:
        return jnp.broadcast_to(x.astype(dtype) if x.dtype.kind == "f" else x, batch + shape)

    stance = stance._replace(
        placement=jax.tree.map(lambda x: for_each(x, x.shape[-1:]), stance.placement),
        lamps=jax.tree.map(lambda x: for_each(x, x.shape), stance.lamps),
    )
    geoms = tuple(scenery.geoms[k] for k in layout.own)
    poses = run(functools.partial(posed, geoms, mount), stance, system)
    poses = jax.tree.map(lambda x: in_one_axis(x, batch, x.ndim - len(batch)), poses)
    return poses if poses.mount_pos is None else poses.from_anchor(poses.anchor + on_grid(poses.mount_pos))


def on_grid(point: Array) -> Array:
    """A place for an anchor. Differences between such places are exact."""
    return _GRID * jnp.round(lax.stop_gradient(point) / _GRID)


def scene_with(
    layout: Layout, scenery: Scenery, poses: Posed, system: System, one_sided: tuple[int, ...] = ()
) -> Scene:
    """The geoms `one_sided` are unseen from inside."""
    dtype = poses.anchor.dtype
    if not scenery.geoms:
        return empty_scene(dtype)

    def flat(x: Array, rank: int) -> Array:
        return (x.reshape(-1, *x.shape[x.ndim - rank :]) if x.ndim > rank else x).astype(dtype)

    def shapes(columns: tuple[int, ...], variant: Any, pos: Any, mat: Any) -> Shapes:
        part = scenery.only(np.array(columns))
        table = part.shapes(variant, flat(system.geom_size, 2), pos, mat)
        flags = jnp.broadcast_to(np.isin(part.geoms, one_sided).astype(np.int32), table.kind.shape)
        return table._replace(is_one_sided=flags) if one_sided else table

    fields = scenery.fields(flat(system.hfield_data, 1), flat(system.hfield_size, 2))
    shared = own = None
    if layout.shared:
        pos, mat = _fixed_frames(layout, np.array(scenery.geoms)[list(layout.shared)], system, dtype)
        shared = shapes(layout.shared, 0, pos.high, mat)._replace(remainder=pos.low)
    if layout.own:
        variant = variant_of(system)
        own = shapes(
            layout.own, jnp.ravel(variant) if np.ndim(variant) else variant, poses.geom_pos, poses.geom_mat
        )
        if fields is not None and len(fields.address) > len(scenery.grids):
            first = np.arange(len(poses.anchor), dtype=np.int32)[:, None] * len(scenery.grids)
            own = own._replace(source=own.source + jnp.where(own.kind == HFIELD, first, 0))
        if shared is not None and shared.remainder is not None:
            own = own._replace(remainder=jnp.zeros_like(own.pos))
    return scene_of(shared, scenery.kinds, own=own, meshes=scenery.meshes, fields=fields)


def _fixed_frames(
    layout: Layout, geoms: np.ndarray, system: System, dtype: np.dtype
) -> tuple[Twofold, Array]:
    """A position is a sum over the geom's ancestors, which keeps its digits far from the origin."""
    pos, quat = Twofold(system.geom_pos[geoms].astype(dtype)), system.geom_quat[geoms].astype(dtype)
    for bodies in map(np.array, layout.ancestors):
        turn = jax.vmap(renormalized)(system.body_quat[bodies].astype(dtype))
        turned = jax.tree.map(functools.partial(jax.vmap(rotate), turn), pos)
        pos, quat = exactly(system.body_pos[bodies].astype(dtype)) + turned, jax.vmap(quat_mul)(turn, quat)
    return pos, jax.vmap(lambda quat: quat_to_mat(renormalized(quat)))(quat)


def geoms_of(labels: Array, system: System) -> Array:
    is_stack = system.topology.variants is not None
    return jnp.where(labels < 0, -1, labels % max(system.topology.ngeom, 1)) if is_stack else labels
