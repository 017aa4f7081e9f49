"""Builds the constraint rows of one environment. Those that act on a single DoF are made here."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ds

from pallas_sim.kernels import Index, Records, empty, loop, loop_used, over_numbered, when, with_row
from pallas_sim.rigid.collision import ContactBuffer
from pallas_sim.rigid.constraints.contacts import contact_rows
from pallas_sim.rigid.constraints.costs import Bounded
from pallas_sim.rigid.constraints.impedance import row_stiffness, softness
from pallas_sim.rigid.constraints.rows import ContactRows, JointRows, Rows
from pallas_sim.rigid.constraints.sparse_rows import SparseConstraints, sparse_constraints
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.smooth.kinematics import Poses
from pallas_sim.rigid.smooth.tendons import Tendons


class Constraints(NamedTuple):
    """A kind that the model cannot have is None."""

    friction: JointRows | None
    limits: JointRows | None
    sparse: SparseConstraints | None
    contacts: ContactRows | None = None  # also None if each island makes its own

    @property
    def kinds(self) -> dict[str, Rows]:
        sparse = None if self.sparse is None else self.sparse.rows
        kinds = {
            "friction": self.friction,
            "limits": self.limits,
            "sparse": sparse,
            "contacts": self.contacts,
        }
        return {name: rows for name, rows in kinds.items() if rows is not None}

    def with_contacts(self, system: System, poses: Poses, found: ContactBuffer, qvel: Array) -> "Constraints":
        if not system.topology.pairs or system.topology.islands:
            return self
        return self._replace(contacts=contact_rows(system, poses, found, qvel))


def rubbing_dofs(system: System) -> Array:
    """One past the last DoF with friction. It is found at run time, so that any model can be given some."""
    return jnp.max(jnp.where(system.dof_frictionloss > 0, np.arange(1, system.nv + 1, dtype=np.int32), 0))


def mechanism_rows(
    state: State, system: System, poses: Poses, tendons: Tendons | None, rubbing: Index
) -> Constraints:
    """All but the contacts, with friction loss for the first `rubbing` DoFs."""
    tree = system.topology
    has_friction = tree.enabled("constraint", "frictionloss")
    return Constraints(
        friction=_friction_loss(system, state.qvel, rubbing) if has_friction else None,
        limits=_scalar_limits(system, state.qpos, state.qvel) if len(tree.scalar_limits) else None,
        sparse=sparse_constraints(state, system, poses, tendons),
    )


def _room(slots: int, dtype: np.dtype) -> tuple[Array, Bounded]:
    """For the rows' aref and their laws."""
    return empty((slots, 1), dtype), Bounded(
        stiffness=empty((slots,), dtype), bounds=empty((slots, 2), dtype)
    )


def _friction_loss(system: System, qvel: Array, used: Index) -> JointRows:
    def fill(dof: Index, rows: tuple[Array, Bounded]) -> tuple[Array, Bounded]:
        loss = system.dof_frictionloss[dof]
        soft = softness(system, system.dof_solref[dof], system.dof_solimp[dof], jnp.zeros_like(loss))
        stiffness = row_stiffness(soft.compliance, system._invweight.dof[dof])
        law = Bounded(stiffness=stiffness, bounds=jnp.stack([-loss, loss]))
        return with_row(rows, dof, (-soft.damping * qvel[ds(dof, 1)], law))

    aref, laws = loop(0, used, fill, _room(system.nv, qvel.dtype))
    return JointRows(used=used, aref=aref, laws=laws, dof=None)


def limit_violation(system: System, qpos: Array, end: Index, joint: Index, qposadr: Index) -> Array:
    """Negative once a hinge or a slide is within its margin of the lower `end`, 0, or of the upper, 1."""
    past = qpos[qposadr] - system.jnt_range[joint, end]
    return jnp.where(end == 0, past, -past) - system.jnt_margin[joint]


class _Limit(NamedTuple):
    end: Index
    joint: Index
    qposadr: Index
    dofadr: Index


def _scalar_limits(system: System, qpos: Array, qvel: Array) -> JointRows:
    """Lists the limits that are reached. There is a slot for both ends of every range."""
    joints, dtype = system.topology.scalar_limits, qpos.dtype
    limits = Records.of(_Limit, [_Limit(end=end, **at._asdict()) for end in (0, 1) for at in joints])

    def violation_of(limit: _Limit) -> Array:
        return limit_violation(system, qpos, limit.end, limit.joint, limit.qposadr)

    def test(k: Index, limit: _Limit, listed: tuple[Array, Array]) -> tuple[Array, Array]:
        def append(listed: tuple[Array, Array]) -> tuple[Array, Array]:
            count, reached = listed
            return count + 1, reached.at[count].set(k)

        return when(violation_of(limit) < 0, append, listed)

    used, reached = over_numbered(limits, test, (jnp.int32(0), empty((len(limits),), jnp.int32)))

    def fill(slot: Index, rows: tuple[Array, Bounded, Array]) -> tuple[Array, Bounded, Array]:
        limit = limits[reached[slot]]
        solref, solimp = system.jnt_solref[limit.joint], system.jnt_solimp[limit.joint]
        soft = softness(system, solref, solimp, violation_of(limit))
        aref = jnp.where(limit.end == 0, soft.push, -soft.push) - soft.damping * qvel[ds(limit.dofadr, 1)]
        most = jnp.finfo(dtype).max
        law = Bounded(
            stiffness=row_stiffness(soft.compliance, system._invweight.dof[limit.dofadr]),
            bounds=jnp.where(limit.end == 0, jnp.array([0, most], dtype), jnp.array([-most, 0], dtype)),
        )
        return with_row(rows, slot, (aref, law, limit.dofadr))

    room = (*_room(len(limits), dtype), empty((len(limits),), jnp.int32))
    aref, laws, dof = loop_used(used, len(limits), fill, room)
    return JointRows(used=used, aref=aref, laws=laws, dof=dof)
