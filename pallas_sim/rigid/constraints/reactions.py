"""The forces that the constraints exert at a given acceleration. No dense Jacobian is formed.

This serves inverse dynamics, the sensors, and the derivative of the constraint solve.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import cross, vecmat
from pallas_sim.kernels import Index, add, get, get_all, loop, loop_used, put, with_tangent
from pallas_sim.rigid.collision import Found, Touch, touch_again
from pallas_sim.rigid.constraints.assemble import Constraints
from pallas_sim.rigid.constraints.contacts import Contact, along_axes, contact_terms
from pallas_sim.rigid.constraints.rows import JointRows, PerRow
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.smooth import sparse_jacobian
from pallas_sim.rigid.smooth.forces import joint_forces
from pallas_sim.rigid.smooth.inertia import link_motions
from pallas_sim.rigid.smooth.kinematics import Poses
from pallas_sim.rigid.smooth.motion import carried


class Pressed(NamedTuple):
    """One contact with its load on the second geom, along the axes of its frame."""

    touch: Touch
    contact: Contact
    force: Array  # (3,)
    torque: Array  # (3,)

    def in_world(self) -> tuple[Array, Array]:
        return vecmat(self.force, self.contact.frame), vecmat(self.torque, self.contact.frame)


class Reactions(NamedTuple):
    """With `residuals`, values come from the solver, so that it and this agree on which rows are active.

    `differentiable` says that `found` and `residuals` are held fixed, and are to be given their slopes here.
    """

    system: System
    poses: Poses
    qvel: Array
    qacc: Array
    found: Found
    rows: Constraints
    residuals: PerRow | None
    differentiable: bool

    def _residual(self, kind: str, slot: Index, computed: Callable[[], Array]) -> Array:
        if self.residuals is None:
            return computed()
        solved = get(self.residuals[kind], slot)
        return with_tangent(solved, computed()) if self.differentiable else solved

    def on_joints(self, kind: str, qfrc: Array, part: Callable[[Array], Array] = lambda x: x) -> Array:
        """Adds the forces of "friction" or of "limits", or a `part` of each."""
        rows: JointRows | None = getattr(self.rows, kind)
        if rows is None:
            return qfrc

        def push(slot: Index, qfrc: Array) -> Array:
            residual = self._residual(kind, slot, lambda: rows.times(slot, self.qacc) - get(rows.aref, slot))
            return rows.add_force(slot, part(rows.law(slot).force(residual)), qfrc)

        return loop_used(rows.used, len(rows.aref), push, qfrc)

    def on_lines(self) -> Array:
        """The force of each sparse row."""
        tables, lines = self.system.topology.lines, self.rows.lines
        assert tables is not None and lines is not None
        rows, rates = lines.rows, sparse_jacobian.times(tables.pattern, lines.rows.values, self.qacc)

        def fill(row: Index, forces: Array) -> Array:
            residual = self._residual("lines", row, lambda: get(rates, row) - get(rows.aref, row))
            return put(forces, rows.law(row).force(residual), row)

        return loop(0, len(rates), fill, jnp.zeros_like(rates))

    def over_contacts(self, visit: Callable[[Index, Pressed, Any], Any], carry: Any) -> Any:
        """Runs `carry = visit(slot, contact, carry)` for each contact."""
        system, poses, found = self.system, self.poses, self.found
        if not system.topology.pairs:
            return carry
        motions = [link_motions(system.topology, poses, rates) for rates in (self.qvel, self.qacc)]

        def computed(contact: Contact) -> Array:
            def relative(motions: Array) -> Array:
                first, second = (carried(poses, motions, last, contact.pos) for last in contact.chains)
                return along_axes(contact.directions(), *jax.tree.map(jnp.subtract, second, first))

            return contact.law.spread(relative(motions[1])) - contact.reference(relative(motions[0]))

        def press(k: Index, carry: Any) -> Any:
            touch = get_all(found.touch, k)
            if self.differentiable:
                touch = with_tangent(touch, touch_again(system, poses, found, k))
            contact = contact_terms(system, get(found.pair, k), touch)
            residual = self._residual("contacts", k, lambda: computed(contact))
            load = contact.law.collect(contact.law.force(residual)) * contact.scale
            torque = jnp.concatenate([load[3:], jnp.zeros(6 - len(load), load.dtype)])
            return visit(k, Pressed(touch, contact, load[:3], torque), carry)

        return loop_used(found.kept, len(found.pair), press, carry)

    def added_to(self, qfrc: Array) -> Array:
        """qfrc + qfrc_constraint."""
        tree, poses = self.system.topology, self.poses
        qfrc = self.on_joints("limits", self.on_joints("friction", qfrc))
        if tree.lines is not None and self.rows.lines is not None:
            qfrc = sparse_jacobian.add_forces(
                tree.lines.pattern, self.rows.lines.rows.values, self.on_lines(), qfrc
            )

        def press(_: Index, pressed: Pressed, wrenches: Array) -> Array:
            (force, torque), contact = pressed.in_world(), pressed.contact
            for sign, last in zip((-1, 1), contact.chains):
                moment = cross(contact.pos - get(poses.origin, jnp.maximum(last, 0)), force)
                moment = moment + torque if tree.condim > 3 else moment
                wrenches = add(wrenches, sign * jnp.concatenate([moment, force]), last + 1)
            return wrenches

        if not tree.pairs:
            return qfrc
        wrenches = self.over_contacts(press, jnp.zeros((tree.nv + 1, 6), qfrc.dtype))
        return qfrc + joint_forces(self.system, poses, wrenches[1:])
