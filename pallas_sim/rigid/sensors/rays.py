"""The rays of rangefinders, which run within their environment's step."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.tracing import Scene, empty_scene, first_hit, surface_at
from pallas_sim.kernels import Index, empty, over_numbered, plain, row, with_row
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.variants import variant_of
from pallas_sim.rigid.smooth.kinematics import Poses, geom_frame


def frames_of(system: System, poses: Poses, geoms: tuple[int, ...]) -> tuple[Array, Array]:
    """Their positions (n, 3) and orientations (n, 3, 3)."""

    def place(k: Index, geom: Index, frames: tuple[Array, Array]) -> tuple[Array, Array]:
        return with_row(frames, k, geom_frame(system, poses, geom))

    room = empty((len(geoms), 3), poses.xpos.dtype), empty((len(geoms), 3, 3), poses.xpos.dtype)
    return plain(over_numbered(np.array(geoms, np.int32), place, room))


def scene_for_sensors(system: System, poses: Poses) -> Scene:
    """It has no tree over the geoms, since few rays would not repay building it."""
    scenery = system.topology.sensors.scenery
    assert scenery is not None
    if not scenery.geoms:
        return empty_scene(poses.xpos.dtype)
    pos, mat = frames_of(system, poses, scenery.geoms)
    return Scene(
        shapes=scenery.shapes(variant_of(system), plain(system.geom_size), pos, mat),
        kinds=scenery.kinds,
        shared=len(scenery.geoms),
        meshes=scenery.meshes,
        fields=scenery.fields(*plain((system.hfield_data, system.hfield_size))),
    )


def cast(system: System, scene: Scene, start: Array, way: Array, body: Index) -> tuple[Array, Array]:
    """The distance to the nearest geom that is not on `body`, or -1, and the outward normal there."""
    bodies = np.tile(np.asarray(system.topology.geom_bodyid), system.topology.source.nvariant)
    hit = first_hit(scene, start, way, sees=lambda label: row(bodies, label) != body)
    surface = surface_at(scene, hit, start, way)
    return jnp.where(hit.shape < 0, -1, surface.distance), surface.normal
