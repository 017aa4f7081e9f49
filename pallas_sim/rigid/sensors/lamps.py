"""Where a model's lights are."""

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.quaternions import rotate
from pallas_sim.geometry.shading.lights import Light
from pallas_sim.geometry.vectors import unit
from pallas_sim.kernels import choose
from pallas_sim.rigid.model.paints import Lamp
from pallas_sim.rigid.model.tables import TARGET_BODY, TARGET_COM, TRACK_BODY, TRACK_COM
from pallas_sim.rigid.smooth.kinematics import Pose, Poses


def placed_light(lamp: Lamp, poses: Poses, centers: Array, camera: Pose) -> Light:
    """One lamp's light, in the frame of the poses. `centers` are the subtrees' centres of mass."""
    body = jnp.maximum(lamp.body, 0)
    mount = choose(jnp.less(lamp.body, 0), camera, poses.of_body(body))
    own_pos, own_way = (jnp.asarray(x[:], mount.pos.dtype) for x in (lamp.light.pos, lamp.light.way))
    pos, way = mount.pos + rotate(mount.quat, own_pos), rotate(mount.quat, own_way)

    is_aimed = ((lamp.mode == TARGET_BODY) | (lamp.mode == TARGET_COM)) & (lamp.target >= 0)
    follows = (lamp.mode == TRACK_BODY) | (lamp.mode == TRACK_COM)
    watched = jnp.where(is_aimed, lamp.target, body)
    by_center = (lamp.mode == TRACK_COM) | (lamp.mode == TARGET_COM)
    point = jnp.where(by_center, centers[watched], poses.xpos[watched])
    way = jnp.where(follows, own_way, jnp.where(is_aimed, point - pos, way))
    return lamp.light._replace(pos=jnp.where(follows, point + own_pos, pos), way=unit(way)[0])
