"""MuJoCo's inertia-based fluid model: each body meets the drag of the box that has its mass and inertia."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry.vectors import TINY, cross, dot, matvec, vecmat
from pallas_sim.kernels import Index, add, get, loop, over, put_all
from pallas_sim.rigid.model.system import System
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
    mass, moments = get(system.body_mass, body), get(system.body_inertia, body)
    squares = 6 * jnp.maximum(jnp.sum(moments) - 2 * moments, TINY) / jnp.maximum(mass, TINY)
    sides = x, y, z = jnp.where(mass < TINY, 0, jnp.sqrt(squares))
    mean = jnp.sum(sides) / 3
    viscous = jnp.pi * jnp.stack([3 * mean] * 3 + [mean**3] * 3)
    turning = [a * (b**4 + c**4) / 64 for a, b, c in ((x, y, z), (y, z, x), (z, x, y))]
    bluff = jnp.stack([y * z / 2, z * x / 2, x * y / 2, *turning])
    return system.opt.viscosity * viscous, system.opt.density * bluff


def _local(system: System, poses: Poses, body: Index, linear: Array, angular: Array) -> Array:
    axes = inertial_axes(system, poses, body)
    return jnp.concatenate([vecmat(linear, axes), vecmat(angular, axes)])


def fluid_drag(system: System, poses: Poses, qvel: Array) -> Drag:
    tree = system.topology
    velocities = link_motions(tree, poses, qvel)

    def resist(body: Index, dof: Index, drag: Drag) -> Drag:
        spin, velocity = carried(poses, velocities, dof, get(poses.xipos, body))
        flow = _local(system, poses, body, velocity - system.opt.wind, spin)
        viscous, bluff = _coefficients(system, body)
        return put_all(
            drag, Drag(-flow * (viscous + bluff * abs(flow)), viscous + 2 * bluff * abs(flow)), body
        )

    return over(tree.moving_bodies, resist, Drag(*(lax.empty((tree.nbody, 6), qvel.dtype) for _ in range(2))))


def _in_world(system: System, poses: Poses, body: Index, load: Array) -> Array:
    axes = inertial_axes(system, poses, body)
    return jnp.concatenate([matvec(axes, load[:3]), matvec(axes, load[3:])])


def drag_forces(system: System, poses: Poses, drag: Drag) -> Array:
    return body_forces(system, poses, lambda body: _in_world(system, poses, body, get(drag.load, body)))


def damping_times(system: System, poses: Poses, drag: Drag, x: Array) -> Array:
    """Minus the slope of `drag_forces` in the velocity, times x."""
    motions = link_motions(system.topology, poses, x)

    def load(body: Index) -> Array:
        spin, velocity = carried(
            poses, motions, get(system.topology.body_lastdof, body), get(poses.xipos, body)
        )
        flow = _local(system, poses, body, velocity, spin)
        return _in_world(system, poses, body, get(drag.damping, body) * flow)

    return body_forces(system, poses, load)


def add_damping(system: System, poses: Poses, drag: Drag, matrix: Array) -> Array:
    """Adds that slope, times the time step, to a matrix in the mass matrix's layout."""
    tree = system.topology

    def of_body(body: Index, last: Index, matrix: Array) -> Array:
        def column(level: Index) -> tuple[Index, Array]:
            dof = get(tree.dof_path, last, level)
            motion, arm = get(poses.motion, dof), get(poses.xipos, body) - get(poses.origin, dof)
            return dof, _local(system, poses, body, motion[3:] + cross(motion[:3], arm), motion[:3])

        def of_row(level: Index, matrix: Array) -> Array:
            dof, flow = column(level)
            load = system.opt.timestep * get(drag.damping, body) * flow
            return loop(0, level + 1, lambda k, m: add(m, dot(column(k)[1], load), dof, k), matrix)

        return loop(0, get(tree.dof_depth, last) + 1, of_row, matrix)

    return over(tree.moving_bodies, of_body, matrix)
