"""How the robot gives way to a wrench on a link, by Featherstone's articulated-body algorithm.

A force is *reduced* if the joints below each DoF have been left to yield. In those terms the inverse of the
mass matrix is diagonal, and a wrench on a link touches only the DoFs that carry it. Unlike in the sparse
factorisation, all loops here have fixed lengths, which suits reverse mode. Vectors are as in `spatial`.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim import rigid
from pallas_sim.geometry.vectors import TINY, cross, dot
from pallas_sim.kernels import Index, empty, indexed, loop, loop_down
from pallas_sim.rigid.model.system import IMPLICIT
from pallas_sim.rigid.pipeline.implicit_damping import is_implicit
from pallas_sim.rigid.smooth.actuation import over_damping_blocks
from pallas_sim.rigid.smooth.dynamics import Smooth
from pallas_sim.rigid.smooth.inertia import from_the_world

_ENTRIES = [(i, j) for i in range(6) for j in range(i + 1)]  # of a symmetric 6 x 6 matrix


class Response(NamedTuple):
    motion: Array  # (nv, 6) that a unit velocity of each DoF causes
    absorbed: Array  # (nv, 6) the wrench that each DoF takes up for a unit of its reduced force
    mobility: Array  # (nv,) its acceleration for that unit


def response_of(state: rigid.State, system: rigid.System, smooth: Smooth) -> Response:
    tree, motion = system.topology, smooth.poses.motion
    own = _joint_inertias(state, system, smooth)

    def ascend(dof: Index, known: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        carried, absorbed, mobility = known
        below, link = _unpacked(carried, dof + 1), _matrix(smooth.links[dof])
        inertia = {key: below[key] + link[key] for key in _ENTRIES}
        axis = list(motion[dof])
        momentum = [sum(inertia[max(i, j), min(i, j)] * axis[j] for j in range(6)) for i in range(6)]
        inverse = 1 / jnp.maximum(dot(jnp.stack(momentum), motion[dof]) + own[dof], TINY)
        taken = [x * inverse for x in momentum]
        passed = jnp.stack([inertia[i, j] - taken[i] * momentum[j] for i, j in _ENTRIES]).reshape(3, 7)
        for k in range(3):
            carried = carried.at[tree.dof_parentid[dof] + 1, k].add(passed[k])
        return carried, absorbed.at[dof].set(jnp.stack(taken)), mobility.at[dof].set(inverse)

    dtype = motion.dtype
    room = jnp.zeros((tree.nv + 1, 3, 7), dtype), empty((tree.nv, 6), dtype), empty((tree.nv,), dtype)
    _, absorbed, mobility = loop_down(tree.nv, ascend, room)
    return Response(motion=motion, absorbed=absorbed, mobility=mobility)


def _unpacked(matrices: Array, row: Index) -> dict[tuple[int, int], Array]:
    """They are stored in three short runs, which stay in registers."""
    return dict(zip(_ENTRIES, [x for k in range(3) for x in matrices[row, k]]))


def _matrix(inertia: Array) -> dict[tuple[int, int], Array | float]:
    xx, yy, zz, xy, xz, yz, x, y, z, mass = inertia
    rows = [[xx], [xy, yy], [xz, yz, zz], [0, z, -y, mass], [-z, 0, x, 0, mass], [y, -x, 0, 0, 0, mass]]
    return {(i, j): rows[i][j] for i, j in _ENTRIES}


def _joint_inertias(state: rigid.State, system: rigid.System, smooth: Smooth) -> Array:
    """(nv,) armature, and the diagonal of the damping that the integrator takes implicitly."""
    if system.opt.integrator == "rk4" or not is_implicit(system):
        return system.dof_armature

    def add(dof: Index, block: Array, damping: Array) -> Array:
        for k in range(len(block)):
            damping = damping.at[dof + k].add(block[k, k])
        return damping

    damping = smooth.damping
    if system.opt.integrator in IMPLICIT:
        damping = over_damping_blocks(system, state.qpos, smooth.actuation.damping, add, damping)
    return indexed(system.dof_armature + system.opt.timestep * jnp.maximum(damping, 0))


def reduced(system: rigid.System, response: Response, qfrc: Array) -> Array:
    """(nv,) the reduced form of a generalised force."""
    tree = system.topology

    def ascend(dof: Index, known: tuple[Array, Array]) -> tuple[Array, Array]:
        wrenches, forces = known
        wrench = wrenches[dof + 1]
        force = forces[dof] + dot(response.motion[dof], wrench)
        passed = wrench - force * response.absorbed[dof]
        return wrenches.at[tree.dof_parentid[dof] + 1].add(passed), forces.at[dof].set(force)

    return loop_down(tree.nv, ascend, (jnp.zeros((tree.nv + 1, 6), qfrc.dtype), qfrc))[1]


def link_accelerations(system: rigid.System, response: Response, forces: Array) -> Array:
    """(nv + 1, 6) under these reduced forces, with the world in row 0, and without the velocities' terms."""
    tree = system.topology

    def descend(dof: Index, accelerations: Array) -> Array:
        above = accelerations[tree.dof_parentid[dof] + 1]
        qacc = forces[dof] * response.mobility[dof] - dot(response.absorbed[dof], above)
        return accelerations.at[dof + 1].set(above + qacc * response.motion[dof])

    return loop(0, tree.nv, descend, from_the_world(tree, jnp.zeros(6, forces.dtype)))


def along_path(system: rigid.System, lastdof: Index, k: Index) -> tuple[Index, Array]:
    """The k-th DoF on the way from a link to the root, and whether there is one."""
    level = system.topology.dof_depth[lastdof] - k
    return system.topology.dof_path[lastdof, jnp.maximum(level, 0)], level >= 0


def on_path(
    system: rigid.System, response: Response, lastdof: Index, length: int, arm: Array
) -> tuple[Array, list[Array]]:
    """What a link's path to the root makes of wrenches about the point `arm` from the tree's origin.

    Returns:
        (length, 6) the reduced force on each DoF of the path, for each unit wrench; and the rows of the
        link's inverse inertia at that point.
    """

    def ascend(k: Index, known: tuple[list[Array], Array, Any]) -> tuple[list[Array], Array, Any]:
        columns, slopes, inverse = known
        dof, exists = along_path(system, lastdof, k)
        own = jnp.where(exists, jnp.stack([dot(response.motion[dof], x) for x in columns]), 0)
        columns = [x - slope * response.absorbed[dof] for x, slope in zip(columns, own)]
        yielded = response.mobility[dof] * own
        inverse = {(i, j): x + yielded[i] * own[j] for (i, j), x in inverse.items()}
        return columns, slopes.at[k].set(own), inverse

    # Each column follows one unit wrench.
    axes, zeros = jnp.eye(3, dtype=arm.dtype), jnp.zeros_like(arm)
    torques = [jnp.concatenate([x, zeros]) for x in axes]
    forces = [jnp.concatenate([cross(arm, x), x]) for x in axes]
    start = torques + forces, empty((length, 6), arm.dtype), dict.fromkeys(_ENTRIES, zeros[0])
    _, slopes, inverse = loop(0, length, ascend, start)
    return slopes, [jnp.stack([inverse[max(i, j), min(i, j)] for j in range(6)]) for i in range(6)]
