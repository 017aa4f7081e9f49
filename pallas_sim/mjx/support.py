"""MJX's helpers: names, Jacobians, the mass matrix and contact forces."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_sim import rigid
from pallas_sim.mjx.data import Data, state_of
from pallas_sim.mjx.enums import JacobianType, JointType, mujoco
from pallas_sim.mjx.math import motion_cross, quat_mul, quat_to_mat, rotate
from pallas_sim.mjx.model import Model, system_of

if TYPE_CHECKING:
    from mujoco import MjModel


def name2id(m: "Model | MjModel", typ: Any, name: str) -> int:
    """The number of a named element.

    Args:
        m: the model, or the `mujoco.MjModel`.
        typ: the kind of element, a `mujoco.mjtObj`.
        name: its name.

    Returns:
        Its number, or -1 if there is none of that name.
    """
    return m._structure.number_of(typ, name) if isinstance(m, Model) else mujoco.mj_name2id(m, typ, name)


def id2name(m: "Model | MjModel", typ: Any, i: int) -> str | None:
    """The name of an element.

    Args:
        m: the model, or the `mujoco.MjModel`.
        typ: the kind of element, a `mujoco.mjtObj`.
        i: its number.

    Returns:
        Its name, or None if it has none.
    """
    return m._structure.name_of(typ, i) if isinstance(m, Model) else mujoco.mj_id2name(m, typ, i)


def is_sparse(m: "Model | MjModel") -> bool:
    """Whether MJX would keep the mass matrix sparse. Here that changes nothing.

    Args:
        m: the model, or the `mujoco.MjModel`.

    Returns:
        The choice that `m.opt.jacobian` makes.
    """
    return m.nv >= 60 if m.opt.jacobian == JacobianType.AUTO else m.opt.jacobian == JacobianType.SPARSE


def full_m(m: Model, d: Data) -> Array:
    """The dense mass matrix, at the position to which the data's poses belong.

    Args:
        m: the model.
        d: the data.

    Returns:
        (nv, nv), as from `rigid.mass_matrix`.
    """
    return rigid.mass_matrix(state_of(d).replace(qpos=d._solved_qpos), system_of(m))


def mul_m(m: Model, d: Data, vec: Array) -> Array:
    """The product of `full_m` and a vector.

    Args:
        m: the model.
        d: the data of one environment.
        vec: (nv,) such as an acceleration, in m/s^2 or rad/s^2.

    Returns:
        (nv,) the product, then in N or N m.
    """
    return full_m(m, d) @ vec


def jac(m: Model, d: Data, point: Array, body_id: ArrayLike) -> tuple[Array, Array]:
    """The Jacobians of a point that is fixed to a body, from `d.cdof` and `d.subtree_com`.

    Args:
        m: the model.
        d: the data of one environment.
        point: (3,) in the world, in m.
        body_id: the body's number, which may be traced.

    Returns:
        The point's velocity and the body's angular velocity for a unit velocity of each DoF, (nv, 3) each.
    """
    moves, arm = _moves(m, body_id), _arm(m, d, point, body_id)
    angular, linear = d.cdof[:, :3], d.cdof[:, 3:]
    return jnp.where(moves, linear + jnp.cross(angular, arm[None]), 0), jnp.where(moves, angular, 0)


def jac_dot(m: Model, d: Data, point: Array, body_id: ArrayLike) -> tuple[Array, Array]:
    """The rates at which the two results of `jac` change, as MuJoCo's mj_jacDot."""
    moves, arm = _moves(m, body_id), _arm(m, d, point, body_id)
    velocity = d.cvel[body_id, 3:] + jnp.cross(d.cvel[body_id, :3], arm)
    # The three axes of a rotation turn with their own body, but cdof_dot has them turn with its parent.
    kind, within = m.jnt_type[m.dof_jntid], np.arange(m.nv) - m.jnt_dofadr[m.dof_jntid]
    is_rotation = (kind == JointType.BALL) | ((kind == JointType.FREE) & (within >= 3))
    rate = jnp.where(is_rotation[:, None], jax.vmap(motion_cross)(d.cvel[m.dof_bodyid], d.cdof), d.cdof_dot)
    linear = rate[:, 3:] + jnp.cross(rate[:, :3], arm[None]) + jnp.cross(d.cdof[:, :3], velocity[None])
    return jnp.where(moves, linear, 0), jnp.where(moves, rate[:, :3], 0)


def _arm(m: Model, d: Data, point: Array, body: Any) -> Array:
    return point - jnp.asarray(d.subtree_com)[jnp.asarray(m.body_rootid)[body]]


def _moves(m: Model, body: Any) -> Array:
    """(nv, 1): whether each DoF moves the body."""
    moves = m.dof_bodyid[None] == np.arange(m.nbody)[:, None]
    for child, parent in enumerate(m.body_parentid):
        moves[child] |= moves[parent]
    return jnp.asarray(moves)[body][:, None]


def apply_ft(m: Model, d: Data, force: Array, torque: Array, point: Array, body_id: ArrayLike) -> Array:
    """The generalised force of a load on a body.

    Args:
        m: the model.
        d: the data of one environment.
        force: (3,) along the world's axes, in N.
        torque: (3,) likewise, in N m.
        point: (3,) where the force acts, in m.
        body_id: the body's number.

    Returns:
        (nv,) in N or N m.
    """
    linear, angular = jac(m, d, point, body_id)
    return linear @ force + angular @ torque


def xfrc_accumulate(m: Model, d: Data) -> Array:
    """The generalised force of `d.xfrc_applied`.

    Args:
        m: the model.
        d: the data of one environment.

    Returns:
        (nv,) in N or N m.
    """

    def of_body(load: Array, center: Array, body: Array) -> Array:
        return apply_ft(m, d, load[:3], load[3:], center, body)

    return jax.vmap(of_body)(d.xfrc_applied, d.xipos, jnp.arange(m.nbody)).sum(axis=0)


def contact_force(m: Model, d: Data, contact_id: ArrayLike, to_world_frame: bool = False) -> Array:
    """The load of one contact on its second geom, as MuJoCo's mj_contactForce.

    Args:
        m: the model.
        d: the data of one environment.
        contact_id: the contact's slot in `d.contact`.
        to_world_frame: whether the result is along the world's axes, or else along those of the contact.

    Returns:
        (6,) the force in N, and then the torque in N m.
    """
    each = d._slots.spread(d._found)
    load = jnp.stack([each.force[contact_id], each.torque[contact_id]])
    return (load @ each.frame[contact_id] if to_world_frame else load).reshape(6)


def local_to_global(
    world_pos: Array, world_quat: Array, local_pos: Array, local_quat: Array
) -> tuple[Array, Array]:
    """The position (3,) and the axes (3, 3) in the world of a frame that is fixed to another."""
    return world_pos + rotate(local_pos, world_quat), quat_to_mat(quat_mul(world_quat, local_quat))
