"""The potential energy of gravity and of springs."""

import jax.numpy as jnp
from jax import Array, ds

from pallas_sim.geometry.quaternions import conjugate, quat_log, quat_mul
from pallas_sim.geometry.vectors import dot, matvec, unit
from pallas_sim.kernels import over
from pallas_sim.rigid.model.records import Joint
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.smooth.forces import gravity_of
from pallas_sim.rigid.smooth.kinematics import Poses, quat_at


def _stored(stiffness: Array, poly: Array, stretch: Array) -> Array:
    return stretch**2 * (stiffness / 2 + stretch * (poly[..., 0] / 3 + stretch * poly[..., 1] / 4))


def potential_energy(system: System, poses: Poses, qpos: Array, ten_length: Array | None) -> Array:
    tree, rest = system.topology, system.qpos_spring
    energy = -dot(system.body_mass[1:], matvec(poses.in_world(poses.xipos[1:]), gravity_of(system)))
    if not tree.enabled("spring"):
        return energy

    def stored(at: Joint, stretch: Array) -> Array:
        return _stored(system.jnt_stiffness[at.joint], system.jnt_stiffnesspoly[at.joint], stretch)

    def scalar(at: Joint, energy: Array) -> Array:
        return energy + stored(at, qpos[at.qposadr] - rest[at.qposadr])

    def translation(at: Joint, energy: Array) -> Array:
        return energy + stored(at, unit(qpos[ds(at.qposadr, 3)] - rest[ds(at.qposadr, 3)])[1])

    def rotation(at: Joint, energy: Array) -> Array:
        twist = quat_log(quat_mul(conjugate(rest[ds(at.qposadr, 4)]), quat_at(qpos, at.qposadr)))
        return energy + stored(at, unit(twist)[1])

    energy = over(tree.scalar_joints, scalar, energy)
    energy = over(tree.translations, translation, energy)
    energy = over(tree.rotations, rotation, energy)
    if ten_length is None:
        return energy
    stretch = ten_length - jnp.clip(ten_length, *system.tendon_lengthspring.T)
    return energy + jnp.sum(_stored(system.tendon_stiffness, system.tendon_stiffnesspoly, stretch))
