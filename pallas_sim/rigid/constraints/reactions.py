"""The forces that the constraints exert at a given acceleration. No dense Jacobian is formed.

This serves inverse dynamics, the sensors, and the derivative of the constraint solve.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, ds

from pallas_sim.geometry.vectors import cross, vecmat
from pallas_sim.kernels import Index, indexed, loop, loop_used, row, with_tangent
from pallas_sim.rigid.collision import ContactBuffer, Touch, touch_again
from pallas_sim.rigid.constraints.assemble import Constraints
from pallas_sim.rigid.constraints.contacts import Contact, along_axes, contact_terms
from pallas_sim.rigid.constraints.rows import JointRows, PerRow, Rows
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.smooth import sparse_jacobian
from pallas_sim.rigid.smooth.forces import joint_forces
from pallas_sim.rigid.smooth.inertia import link_motions
from pallas_sim.rigid.smooth.kinematics import Poses
from pallas_sim.rigid.smooth.motion import carried

T = TypeVar("T")


class Pressed(NamedTuple):
    """One contact with its load on the second geom, along the axes of its frame."""

    touch: Touch
    contact: Contact
    force: Array  # (3,)
    torque: Array  # (3,)
    residual: Array  # of its rows

    def in_world(self) -> tuple[Array, Array]:
        return vecmat(self.force, self.contact.frame), vecmat(self.torque, self.contact.frame)


class Reactions(NamedTuple):
    """With `residuals`, values come from the solver, so that it and this agree on which rows are active.

    `differentiable` says that `found` and `residuals` are held fixed, and are to be given their slopes here,
    unless the residuals `have_slopes` already.
    """

    system: System
    poses: Poses
    qvel: Array
    qacc: Array
    found: ContactBuffer
    rows: Constraints
    residuals: PerRow | None
    differentiable: bool
    have_slopes: bool = False

    def _residual(self, kind: str, slot: Index, computed: Callable[[], Array]) -> Array:
        if self.residuals is None:
            return computed()
        solved = self.residuals[kind][slot]
        return with_tangent(solved, computed()) if self.differentiable and not self.have_slopes else solved

    def with_slopes(self) -> "Reactions":
        """The same, with `residuals` that carry their derivatives."""
        if not self.differentiable:
            return self
        assert self.residuals is not None
        qacc, residuals = indexed(self.qacc), dict(self.residuals)

        def of_row(kind: str, rows: Rows, slot: Index, residuals: Array) -> Array:
            residual = self._residual(kind, slot, lambda: rows.times(slot, qacc) - rows.aref[slot])
            return residuals.at[slot].set(residual)

        for kind, rows in self.rows.kinds.items():
            room = jnp.zeros_like(residuals[kind])
            residuals[kind] = loop_used(rows.used, len(room), functools.partial(of_row, kind, rows), room)
        if "contacts" in residuals:
            room = jnp.zeros_like(residuals["contacts"])
            residuals["contacts"] = self.over_contacts(lambda k, x, room: room.at[k].set(x.residual), room)
        return self._replace(residuals=residuals, have_slopes=True)

    def on_joints(self, kind: str, qfrc: Array, part: Callable[[Array], Array] = lambda x: x) -> Array:
        """Adds the forces of "friction" or of "limits", or a `part` of each."""
        rows: JointRows | None = getattr(self.rows, kind)
        if rows is None:
            return qfrc
        qacc = indexed(self.qacc)

        def push(slot: Index, qfrc: Array) -> Array:
            residual = self._residual(kind, slot, lambda: rows.times(slot, qacc) - rows.aref[slot])
            return rows.add_force(slot, part(rows.law(slot).force(residual)), qfrc)

        return loop_used(rows.used, len(rows.aref), push, qfrc)

    def on_sparse_rows(self) -> Array:
        """The force of each."""
        tables, sparse = self.system.topology.sparse_rows, self.rows.sparse
        assert tables is not None and sparse is not None
        rows = sparse.rows
        rates = sparse_jacobian.times(tables.pattern, rows.values, self.qacc)

        def fill(slot: Index, forces: Array) -> Array:
            residual = self._residual("sparse", slot, lambda: rates[slot] - rows.aref[slot])
            return forces.at[ds(slot, 1)].set(rows.law(slot).force(residual))

        return loop(0, len(rates), fill, jnp.zeros_like(rates))

    def over_contacts(self, visit: Callable[[Index, Pressed, T], T], carry: T) -> T:
        """Runs `carry = visit(slot, contact, carry)` for each contact."""
        system, poses, found = self.system, self.poses, self.found
        if not system.topology.pairs:
            return carry
        velocities = link_motions(system.topology, poses, self.qvel)
        accelerations = link_motions(system.topology, poses, self.qacc)

        def relative(contact: Contact, motions: Array) -> Array:
            first, second = (carried(poses, motions, last, contact.pos) for last in contact.lastdofs)
            return along_axes(
                contact.directions(), second.angular - first.angular, second.linear - first.linear
            )

        def computed(contact: Contact) -> Array:
            along_rows = contact.law.spread(relative(contact, accelerations))
            return along_rows - contact.reference(relative(contact, velocities))

        def press(k: Index, carry: T) -> T:
            touch = row(found.touch, k)
            if self.differentiable:
                touch = with_tangent(touch, touch_again(system, poses, found, k))
            contact = contact_terms(system, poses, found.pair[k], touch)
            residual = self._residual("contacts", k, lambda: computed(contact))
            load = contact.law.collect(contact.law.force(residual)) * contact.scale
            if contact.pull is not None:
                load = jnp.concatenate([load[:1] - contact.pull, load[1:]])
            torque = jnp.concatenate([load[3:], jnp.zeros(6 - len(load), load.dtype)])
            pressed = Pressed(touch=touch, contact=contact, force=load[:3], torque=torque, residual=residual)
            return visit(k, pressed, carry)

        return loop_used(found.kept, len(found.pair), press, carry)

    def added_to(self, qfrc: Array) -> Array:
        """qfrc + qfrc_constraint."""
        tree, poses = self.system.topology, self.poses
        qfrc = self.on_joints("friction", qfrc)
        qfrc = self.on_joints("limits", qfrc)
        if tree.sparse_rows is not None and self.rows.sparse is not None:
            values = self.rows.sparse.rows.values
            qfrc = sparse_jacobian.add_forces(tree.sparse_rows.pattern, values, self.on_sparse_rows(), qfrc)
        if not tree.pairs:
            return qfrc

        def press(_: Index, pressed: Pressed, wrenches: Array) -> Array:
            force, torque = pressed.in_world()
            if pressed.contact.pull is not None:  # which is among the passive forces
                force += pressed.contact.pull * pressed.contact.frame[0]
            for sign, last in zip((-1, 1), pressed.contact.lastdofs):
                moment = cross(pressed.contact.pos - poses.origin[jnp.maximum(last, 0)], force)
                moment = moment + torque if tree.condim > 3 else moment
                wrenches = wrenches.at[last + 1].add(sign * jnp.concatenate([moment, force]))
            return wrenches

        wrenches = self.over_contacts(press, jnp.zeros((tree.nv + 1, 6), qfrc.dtype))
        return qfrc + joint_forces(self.system, poses, wrenches[1:])
