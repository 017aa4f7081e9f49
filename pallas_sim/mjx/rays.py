"""MJX's `ray`. Under `vmap`, each ray is an item of one kernel."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_sim.geometry.tracing import MISS, NOTHING, empty_scene, scene_of
from pallas_sim.kernels import builtin_kernel
from pallas_sim.mjx.data import Data
from pallas_sim.mjx.model import Model
from pallas_sim.rigid.api.scenes import in_groups, kept_scenery
from pallas_sim.rigid.model.scenery import Scenery
from pallas_sim.rigid.queries.rays import cast


def ray(
    m: Model,
    d: Data,
    pnt: ArrayLike,
    vec: ArrayLike,
    geomgroup: Sequence[int] = (),
    flg_static: bool = True,
    bodyexclude: Sequence[int] | int = -1,
) -> tuple[Array, Array]:
    """The first geom that one ray meets, as MuJoCo's mj_ray finds it. Use `vmap` for many.

    Args:
        m: the model.
        d: the data, whose `geom_xpos` and `geom_xmat` count.
        pnt: (3,) where the ray starts, in m.
        vec: (3,) its direction.
        geomgroup: for each group of geoms, whether the ray sees it. If this is empty, it sees all.
        flg_static: whether it sees the geoms that are fixed to the world.
        bodyexclude: the number of a body, or a list of them, whose geoms it passes through.

    Returns:
        The distance in multiples of `vec`, and the geom's number. Both are -1 for a miss.
    """
    pnt, vec = (jnp.asarray(x, d.geom_xpos.dtype) for x in (pnt, vec))
    if pnt.shape != (3,) or vec.shape != (3,) or d.geom_xpos.ndim != 2:
        raise ValueError(
            f"ray takes one ray and one environment, but pnt is {pnt.shape}, vec {vec.shape} and "
            f"d.geom_xpos {d.geom_xpos.shape}; use jax.vmap for many"
        )
    model = m._structure.system(m.opt._choices).topology.source
    is_shown = in_groups(model, np.flatnonzero(geomgroup).tolist() if len(geomgroup) else None)
    is_shown &= ~np.isin(model.geom_bodyid, bodyexclude)
    is_shown &= bool(flg_static) | (model.body_weldid[model.geom_bodyid] != 0)
    return _ray(kept_scenery(model, is_shown), m, d.geom_xpos, d.geom_xmat, pnt, vec)


@jax.jit
def _ray(scenery: Scenery, m: Model, pos: Array, mat: Array, pnt: Array, vec: Array) -> tuple[Array, Array]:
    geoms, dtype = np.array(scenery.geoms, np.int32), pos.dtype
    scene = empty_scene(dtype)
    if len(geoms):
        # Colours are leaves here, so which geoms are transparent is not known while tracing.
        of_material = jnp.append(m.mat_rgba[:, 3], 0)[m.geom_matid]
        is_opaque = jnp.where(m.geom_matid < 0, m.geom_rgba[:, 3], of_material)[geoms] != 0
        shapes = scenery.shapes(0, m.geom_size.astype(dtype), pos[geoms], mat[geoms].reshape(-1, 3, 3))
        scene = scene_of(
            shapes._replace(kind=jnp.where(is_opaque, shapes.kind, NOTHING)),
            (*scenery.kinds, NOTHING),
            meshes=scenery.meshes,
            fields=scenery.fields(m.hfield_data.astype(dtype), jnp.asarray(m.hfield_size, dtype)),
        )
    hits = builtin_kernel(cast, (None, 0, 0, None))(scene, pnt[None], vec[None], jnp.asarray(MISS, dtype))
    return hits.dist[0], hits.geom[0]
