"""How a robot answers to a change of its load within one step: the matrices that substeps move it by."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from pallas_sim import rigid
from pallas_sim.geometry.twofold import Twofold, exactly
from pallas_sim.kernels import Index, indexed, loop, plain
from pallas_sim.rigid.api.launch import run
from pallas_sim.rigid.collision import collide
from pallas_sim.rigid.constraints.assemble import mechanism_rows, rubbing_dofs
from pallas_sim.rigid.constraints.reactions import Reactions
from pallas_sim.rigid.pipeline import implicit_damping
from pallas_sim.rigid.smooth.dynamics import smooth_dynamics
from pallas_sim.rigid.smooth.forces import body_forces, mass_times
from pallas_sim.rigid.smooth.kinematics import Pose, Poses, attached


class Frames(NamedTuple):
    """Of G geoms, in the world."""

    center: Twofold  # (G, 3)
    quat: Array  # (G, 4)


class Response(NamedTuple):
    frames: Frames
    arm: Array  # (G, 3) from the centre of mass of each geom's body to the geom's centre
    jacobian: Array  # (G, 6, nv) of the centres' velocities, and then of the spins
    inverse_mass: Array  # (nv, nv)
    qfrc: Array  # (nv,) of the load


def _inverse(matrix: Array) -> Array:
    factor = jnp.linalg.cholesky(matrix)  # of its symmetric part
    return cho_solve((factor, True), jnp.eye(len(matrix), dtype=matrix.dtype))


def _linearized(state: rigid.State, system: rigid.System) -> tuple[Poses, Array, Array]:
    """The poses, the joint force of `xfrc_applied`, and the mass at the acceleration `qacc_warmstart`.

    That is the force that one more unit of acceleration takes: M, plus dt times the implicit damping, plus
    the resistance of the constraints that are active.
    """
    smooth = smooth_dynamics(state, system)
    poses, zeros = smooth.poses, jnp.zeros_like(state.qvel)
    reactions = Reactions(
        system=system,
        poses=poses,
        qvel=state.qvel,
        qacc=state.qacc_warmstart,
        found=collide(*lax.stop_gradient((system, poses)), state.max_contacts),
        rows=mechanism_rows(state, system, poses, smooth.tendons, rubbing_dofs(system)),
        residuals=None,
        differentiable=True,
    )
    still = state.replace(qvel=indexed(zeros))  # which leaves out the gyroscopic terms: they are no damping

    def constraint_force(qacc: Array) -> Array:
        return plain(reactions._replace(qacc=indexed(qacc)).added_to(indexed(zeros)))

    def fill_row(dof: Index, mass: Array) -> Array:
        qacc = indexed(zeros).at[dof].set(1)
        force = mass_times(system, poses, smooth.links, qacc)
        force -= jax.jvp(constraint_force, (plain(state.qacc_warmstart),), (plain(qacc),))[1]
        if implicit_damping.is_implicit(system):
            force += system.opt.timestep * implicit_damping.times(still, system, smooth, qacc)
        return mass.at[dof].set(force)

    mass = plain(loop(0, system.nv, fill_row, jnp.zeros((system.nv, system.nv), zeros.dtype)))
    qfrc = body_forces(system, poses, lambda body: state.xfrc_applied[body])
    return poses, qfrc, _inverse(mass) if system.opt.float64 else mass


def _on_bodies(system: rigid.System, poses: Poses, geoms: np.ndarray) -> Pose:
    def place(body: Array, pos: Array, quat: Array) -> Pose:
        return attached(poses, body, Pose(pos=pos, quat=quat))

    pos, quat = (x[geoms].astype(poses.xpos.dtype) for x in (system.geom_pos, system.geom_quat))
    return jax.vmap(place)(jnp.asarray(system.topology.geom_bodyid)[geoms], pos, quat)


def _jacobian(system: rigid.System, poses: Poses, geoms: np.ndarray, centers: Array) -> Array:
    tree, dofs = system.topology, np.arange(system.nv)[None]
    last = np.asarray(tree.geom_lastdof)[geoms, None]
    moves = (dofs <= last) & (last < np.asarray(tree.dof_end)[None])
    arm = centers[:, None] - poses.origin[None]
    spin = jnp.broadcast_to(poses.motion[None, :, :3], arm.shape)
    columns = jnp.concatenate([poses.motion[None, :, 3:] + jnp.cross(spin, arm), spin], axis=2)
    return jnp.where(moves[..., None], columns, 0).swapaxes(1, 2)


def response_of(
    state: rigid.State, system: rigid.System, geoms: np.ndarray, load: Array, qacc: Array
) -> Response:
    """At the start of a step that has found the acceleration `qacc` under the `load`, (nbody, 6)."""
    poses, qfrc, matrix = run(_linearized, state.replace(xfrc_applied=load, qacc_warmstart=qacc), system)
    local = _on_bodies(system, poses, geoms)
    world = jnp.broadcast_to(poses.xpos[0], local.pos.shape)
    return Response(
        frames=Frames(center=exactly(local.pos) - world, quat=local.quat),
        arm=local.pos - poses.xipos[np.asarray(system.topology.geom_bodyid)[geoms]],
        jacobian=_jacobian(system, poses, geoms, local.pos),
        inverse_mass=matrix if system.opt.float64 else _inverse(matrix),  # float32 would lose such a model's
        qfrc=qfrc,
    )
