"""What touch sensors feel of a medium, which gives a body one load rather than contacts."""

import jax.numpy as jnp
from jax import Array

from pallas_sim import rigid
from pallas_sim.geometry.vectors import cross, ratio, unit
from pallas_sim.kernels import over
from pallas_sim.rigid.api.launch import run
from pallas_sim.rigid.model.records import Cutoff, Sensor
from pallas_sim.rigid.sensors.zones import meets_site
from pallas_sim.rigid.smooth.kinematics import local_kinematics


def with_touches(data: rigid.Data, robot: rigid.State, system: rigid.System, load: Array) -> rigid.Data:
    """A sensor adds the size of the force on its body, if that force's line of action meets its site."""
    if "touch" not in system.topology.sensors.groups:
        return data
    return data.replace(sensordata=run(_felt, (robot, load, data.sensordata), system))


def _felt(item: tuple[rigid.State, Array, Array], system: rigid.System) -> Array:
    state, load, readings = item
    tree = system.topology
    poses = local_kinematics(system, state._whole_qpos, state._mocap)

    def feel(sensor: Sensor, values: Array) -> Array:
        body = tree.site_bodyid[sensor.source]
        force, torque = jnp.split(load[body], 2)
        way, size = unit(force)
        on_line = poses.xipos[body] + cross(way, torque) * ratio(1, size)
        ahead, behind = (meets_site(system, poses, sensor.source, on_line, x) for x in (way, -way))
        return values.at[sensor.address].add(jnp.where(ahead | behind, size, 0))

    def cut_off(cutoff: Cutoff, values: Array) -> Array:
        value, most = values[cutoff.address], system.sensor_cutoff[cutoff.sensor]
        return values.at[cutoff.address].set(jnp.where((most > 0) & (value > most), most, value))

    return over(tree.sensors.cutoffs, cut_off, over(tree.sensors.groups["touch"], feel, readings))
