"""Builds the constraint rows of one environment. Those that act on a single DoF are made here."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels import Index, get, get_all, loop, loop_used, put, put_all, when
from pallas_sim.rigid.collision import Found
from pallas_sim.rigid.constraints.contacts import contact_rows
from pallas_sim.rigid.constraints.costs import Bounded
from pallas_sim.rigid.constraints.impedance import row_stiffness, softness
from pallas_sim.rigid.constraints.rows import ContactRows, JointRows, Rows
from pallas_sim.rigid.constraints.sparse_rows import Lines, make_lines
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.smooth.kinematics import Poses
from pallas_sim.rigid.smooth.tendons import Tendons


class Constraints(NamedTuple):
    """A kind that the model cannot have is None."""

    friction: JointRows | None
    limits: JointRows | None
    lines: Lines | None
    contacts: ContactRows | None = None  # also None if each island makes its own

    @property
    def kinds(self) -> dict[str, Rows]:
        rows: dict[str, Any] = self._asdict() | {"lines": self.lines and self.lines.rows}
        return {name: kind for name, kind in rows.items() if kind is not None}

    def with_contacts(self, system: System, poses: Poses, found: Found, qvel: Array) -> "Constraints":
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
    return Constraints(
        _friction_loss(system, state.qvel, rubbing) if tree.enabled("constraint", "frictionloss") else None,
        _scalar_limits(system, state.qpos, state.qvel) if len(tree.scalar_limits) else None,
        make_lines(state, system, poses, tendons),
    )


def _room(slots: int, dtype: np.dtype) -> tuple[Array, Bounded]:
    return lax.empty((slots, 1), dtype), Bounded(lax.empty((slots,), dtype), lax.empty((slots, 2), dtype))


def _friction_loss(system: System, qvel: Array, used: Index) -> JointRows:
    def fill(dof: Index, rows: tuple[Array, Bounded]) -> tuple[Array, Bounded]:
        solref, solimp, loss = get_all((system.dof_solref, system.dof_solimp, system.dof_frictionloss), dof)
        soft = softness(system, solref, solimp, jnp.zeros_like(loss))
        law = Bounded(row_stiffness(soft.compliance, get(system._weights.dof, dof)), jnp.stack([-loss, loss]))
        return put_all(rows, (-soft.damping * get(qvel, dof, size=1), law), dof)

    return JointRows(used, *loop(0, used, fill, _room(system.nv, qvel.dtype)), None)


def limit_violation(system: System, qpos: Array, end: Index, joint: Index, address: Index) -> Array:
    past = get(qpos, address) - get(system.jnt_range, joint, end)
    return jnp.where(end == 0, past, -past) - get(system.jnt_margin, joint)


def _scalar_limits(system: System, qpos: Array, qvel: Array) -> JointRows:
    """Lists the limits that are reached. There is a slot for both ends of every range."""
    table = system.topology.scalar_limits
    ends = np.concatenate([np.insert(table, 0, end, axis=1) for end in (0, 1)])
    Reached = tuple[Array, Array]  # how many, and their rows of `ends`
    Filled = tuple[Array, Bounded, Array]

    def test(k: Index, reached: Reached) -> Reached:
        violation = limit_violation(system, qpos, *get(ends, k)[:3])
        return when(violation < 0, lambda r: (r[0] + 1, put(r[1], k, r[0])), reached)

    used, which = loop(0, len(ends), test, (jnp.int32(0), lax.empty((len(ends),), jnp.int32)))

    def fill(slot: Index, rows: Filled) -> Filled:
        end, joint, address, dof = get(ends, get(which, slot))
        violation = limit_violation(system, qpos, end, joint, address)
        soft = softness(system, get(system.jnt_solref, joint), get(system.jnt_solimp, joint), violation)
        aref = jnp.where(end == 0, soft.push, -soft.push) - soft.damping * get(qvel, dof, size=1)
        most = jnp.finfo(qpos.dtype).max
        bounds = jnp.where(end == 0, jnp.array([0, most], qpos.dtype), jnp.array([-most, 0], qpos.dtype))
        stiffness = row_stiffness(soft.compliance, get(system._weights.dof, dof))
        return put_all(rows, (aref, Bounded(stiffness, bounds), dof), slot)

    empty = (*_room(len(ends), qpos.dtype), lax.empty((len(ends),), jnp.int32))
    return JointRows(used, *loop_used(used, len(ends), fill, empty))
