"""MuJoCo's inertia-based fluid model: each body meets the drag of the box that has its mass and inertia.

It leaves alone the bodies with a geom that asks for the model in `ellipsoids`.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.vectors import TINY, cross, dot, matvec, vecmat
from pallas_sim.kernels import Index, empty, loop, over, with_row
from pallas_sim.rigid.model.records import MovingBody
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import table
from pallas_sim.rigid.smooth.forces import body_forces
from pallas_sim.rigid.smooth.inertia import link_motions
from pallas_sim.rigid.smooth.kinematics import Poses, inertial_axes
from pallas_sim.rigid.smooth.motion import carried


class Drag(NamedTuple):
    """For each moving body (nbody, 6), along its principal axes: the linear part, then the angular."""

    load: Array
    damping: Array  # minus the load's slope in the velocity


def _coefficients(system: System, body: Index) -> tuple[Array, Array]:
    """Of the speed and of its square."""
    mass, moments = system.body_mass[body], system.body_inertia[body]
    squares = 6 * jnp.maximum(jnp.sum(moments) - 2 * moments, TINY) / jnp.maximum(mass, TINY)
    sides = x, y, z = jnp.where(mass < TINY, 0, jnp.sqrt(squares))
    mean = jnp.sum(sides) / 3
    viscous = jnp.pi * jnp.stack([3 * mean] * 3 + [mean**3] * 3)
    turning = [a * (b**4 + c**4) / 64 for a, b, c in ((x, y, z), (y, z, x), (z, x, y))]
    bluff = jnp.stack([y * z / 2, z * x / 2, x * y / 2, *turning])
    if len(immersed := system.topology.immersed_geoms):
        is_box = table(~np.isin(np.arange(system.nbody), immersed.columns.body), mass.dtype.type)[body]
        viscous, bluff = is_box * viscous, is_box * bluff
    assert system.opt.viscosity is not None and system.opt.density is not None
    return system.opt.viscosity * viscous, system.opt.density * bluff


def _local(system: System, poses: Poses, body: Index, linear: Array, angular: Array) -> Array:
    axes = inertial_axes(system, poses, body)
    return jnp.concatenate([vecmat(linear, axes), vecmat(angular, axes)])


def fluid_drag(system: System, poses: Poses, qvel: Array) -> Drag:
    tree = system.topology
    velocities = link_motions(tree, poses, qvel)

    def resist(moving: MovingBody, drag: Drag) -> Drag:
        assert system.opt.wind is not None
        spin, velocity = carried(poses, velocities, moving.lastdof, poses.xipos[moving.body])
        flow = _local(system, poses, moving.body, velocity - system.opt.wind, spin)
        viscous, bluff = _coefficients(system, moving.body)
        own = Drag(load=-flow * (viscous + bluff * abs(flow)), damping=viscous + 2 * bluff * abs(flow))
        return with_row(drag, moving.body, own)

    room = Drag(load=empty((tree.nbody, 6), qvel.dtype), damping=empty((tree.nbody, 6), qvel.dtype))
    return over(tree.moving_bodies, resist, room)


def _in_world(system: System, poses: Poses, body: Index, load: Array) -> Array:
    axes = inertial_axes(system, poses, body)
    return jnp.concatenate([matvec(axes, load[:3]), matvec(axes, load[3:])])


def drag_forces(system: System, poses: Poses, drag: Drag) -> Array:
    return body_forces(system, poses, lambda body: _in_world(system, poses, body, drag.load[body]))


def damping_times(system: System, poses: Poses, drag: Drag, x: Array) -> Array:
    """Minus the slope of `drag_forces` in the velocity, times x."""
    motions = link_motions(system.topology, poses, x)

    def load(body: Index) -> Array:
        spin, velocity = carried(poses, motions, system.topology.body_lastdof[body], poses.xipos[body])
        flow = _local(system, poses, body, velocity, spin)
        return _in_world(system, poses, body, drag.damping[body] * flow)

    return body_forces(system, poses, load)


def add_damping(system: System, poses: Poses, drag: Drag, matrix: Array) -> Array:
    """Adds that slope, times the time step, to a matrix in the mass matrix's layout."""
    tree = system.topology

    def of_body(moving: MovingBody, matrix: Array) -> Array:
        def flow_of(dof: Index) -> Array:
            motion = poses.motion[dof]
            arm = poses.xipos[moving.body] - poses.origin[dof]
            return _local(system, poses, moving.body, motion[3:] + cross(motion[:3], arm), motion[:3])

        def of_row(level: Index, matrix: Array) -> Array:
            dof = tree.dof_path[moving.lastdof, level]
            load = system.opt.timestep * drag.damping[moving.body] * flow_of(dof)

            def couple(k: Index, matrix: Array) -> Array:
                return matrix.at[dof, k].add(dot(flow_of(tree.dof_path[moving.lastdof, k]), load))

            return loop(0, level + 1, couple, matrix)

        return loop(0, tree.dof_depth[moving.lastdof] + 1, of_row, matrix)

    return over(tree.moving_bodies, of_body, matrix)
