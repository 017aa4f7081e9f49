"""MuJoCo's noslip pass: after the solver, friction is found again without its softness, so that it sticks.

Normal forces, limits and equalities stay as they are. Each Gauss-Seidel sweep gives one constraint after
another the friction, within its bound, that comes nearest to stopping its slip. The sweeps seldom converge,
so they go in MuJoCo's order, and the derivative follows them one by one.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from pallas_sim.geometry.vectors import TINY, dot, matvec, ratio, unit
from pallas_sim.kernels import Index, indexed, loop, loop_used, loop_while, plain, row, when, with_row
from pallas_sim.rigid.collision.order import places_in_mujoco_order
from pallas_sim.rigid.constraints.contacts import Columns, jacobian_column
from pallas_sim.rigid.constraints.costs import Cone, Law, Pyramid
from pallas_sim.rigid.constraints.reactions import Pressed, Reactions
from pallas_sim.rigid.constraints.rows import PerRow
from pallas_sim.rigid.smooth import sparse_jacobian

Solve = Callable[[Array], Array]  # applies the inverse of the mass matrix
_MOST_SECULAR_STEPS = 20


class Stuck(NamedTuple):
    """What the pass has changed."""

    qacc: Array
    added_qfrc: Array
    residuals: PerRow  # not J qacc - aref, but those at which the rows' own laws give the new forces


class _Grip(NamedTuple):
    """The friction of one constraint along its axes. For many, each field leads with their slots."""

    jacobian: Array  # (axes, nv)
    response: Array  # (axes, nv) the acceleration for a unit force
    mobility: Array  # (axes, axes) the same, along the axes
    aref: Array  # (axes,)
    bound: Array  # (axes,) on the force along each axis, or for a cone on its length
    force: Array  # (axes,) as the solver left it


class _Grips(NamedTuple):
    used: Index
    rows: _Grip
    is_round: bool


class _Sweep(NamedTuple):
    qacc: Array
    forces: dict[str, Array]
    gain: Array  # by how much this sweep has lowered the cost


def stop_slip(reactions: Reactions, solve: Solve, mass_trace: Array) -> Stuck:
    """Runs the pass from the solver's result, which `reactions` holds."""
    reactions = reactions.with_slopes()
    places = places_in_mujoco_order(reactions.system.topology, reactions.found)
    grips = {"friction": _dof_grips(reactions, solve), "sparse": _tendon_grips(reactions, solve)}
    grips["contacts"] = _contact_grips(reactions, places, solve)
    present = {kind: found for kind, found in grips.items() if found is not None}
    end = _sweeps(reactions, present, mass_trace)

    added_qfrc = jnp.zeros_like(reactions.qacc)
    for kind, found in present.items():
        added_qfrc = _with_changes(found, end.forces[kind], added_qfrc)
    return Stuck(qacc=end.qacc, added_qfrc=added_qfrc, residuals=_residuals(reactions, places, end.forces))


def _sweeps(reactions: Reactions, grips: dict[str, _Grips], mass_trace: Array) -> _Sweep:
    opt = reactions.system.opt

    def sweep(now: _Sweep) -> _Sweep:
        now = now._replace(gain=jnp.zeros_like(now.gain))
        for kind, found in grips.items():
            now = loop_used(found.used, len(found.rows.aref), functools.partial(_relax, kind, found), now)
        return now

    def sweep_if_needed(count: Index, now: _Sweep) -> _Sweep:
        # MuJoCo credits the first sweep with the softness that it removes, so a second always follows.
        return when((count < 2) | (now.gain >= opt.noslip_tolerance * mass_trace), sweep, now)

    forces = {kind: found.rows.force for kind, found in grips.items()}
    start = _Sweep(qacc=reactions.qacc, forces=forces, gain=jnp.zeros_like(mass_trace))
    return loop(0, opt.noslip_iterations, sweep_if_needed, start)


def _relax(kind: str, grips: _Grips, slot: Index, now: _Sweep) -> _Sweep:
    grip, old = plain((row(grips.rows, slot), now.forces[kind][slot]))
    slip = grip.jacobian @ plain(now.qacc) - grip.aref
    new = (_within_ball if grips.is_round else _within_box)(grip, old, slip)
    change = new - old
    gain = -dot(change, slip + matvec(grip.mobility, change) / 2)
    return _Sweep(
        qacc=now.qacc + change @ grip.response,
        forces=now.forces | {kind: now.forces[kind].at[slot].set(new)},
        gain=now.gain + lax.stop_gradient(gain),
    )


def _within_box(grip: _Grip, old: Array, slip: Array) -> Array:
    """One axis after another. An axis along which nothing can move keeps its force."""
    new = []
    for k, force in enumerate(old):
        own = grip.mobility[k, k]
        wanted = force - ratio(slip[k], jnp.where(own > TINY, own, 0))
        bound = grip.bound[k]
        new.append(jnp.where(wanted >= bound, bound, jnp.where(wanted <= -bound, -bound, wanted)))
        slip = slip + grip.mobility[k] * (new[k] - force)
    return jnp.stack(new)


def _within_ball(grip: _Grip, old: Array, slip: Array) -> Array:
    """The trust-region problem, by Newton's method on its secular equation (Moré and Sorensen, 1983)."""
    eps, identity = jnp.finfo(old.dtype).eps, jnp.eye(len(old), dtype=old.dtype)
    # This lets axes be dependent or unable to move. It only holds the force back a little towards the old.
    diagonal = jnp.diagonal(grip.mobility)
    matrix = grip.mobility + identity * (16 * eps * (diagonal + eps * diagonal.sum()) + TINY)[None]
    pull = matvec(matrix, old) - slip
    radius = grip.bound[0]

    def trial(matrix: Array, pull: Array, radius: Array, shift: Array) -> tuple[Array, Array]:
        """The force for this shift of the diagonal, and Newton's step towards that of the right length."""
        factor = jnp.linalg.cholesky(matrix + shift * identity, symmetrize_input=False), True
        force = cho_solve(factor, pull)
        way, length = unit(force)
        excess = length / jnp.maximum(radius, eps * length + TINY) - 1
        return force, excess / jnp.maximum(dot(way, cho_solve(factor, way)), TINY)

    def refine(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        shift, _, count = search
        step = trial(*lax.stop_gradient((matrix, pull, radius)), shift)[1]
        return shift + jnp.maximum(step, 0), step > eps**0.5 * shift, count + 1

    start = jnp.zeros((), old.dtype), lax.stop_gradient(radius) > 0, jnp.int32(0)
    shift, _, _ = loop_while(lambda search: search[1] & (search[2] < _MOST_SECULAR_STEPS), refine, start)
    # One more step, which is differentiated, gives the shift the slope that it has at the root.
    shift = jnp.where(shift > 0, shift + trial(matrix, pull, radius, shift)[1], 0)
    force = trial(matrix, pull, radius, shift)[0]
    return jnp.where(radius > 0, jnp.where(shift > 0, radius * unit(force)[0], force), 0)


def _with_changes(grips: _Grips, forces: Array, qfrc: Array) -> Array:
    def add(slot: Index, qfrc: Array) -> Array:
        return qfrc + plain(forces[slot] - grips.rows.force[slot]) @ plain(grips.rows.jacobian[slot])

    return loop_used(grips.used, len(forces), add, qfrc)


# The grips of each kind of constraint


def _room(slots: int, axes: int, like: Array) -> _Grip:
    def zeros(*shape: int) -> Array:
        return jnp.zeros((slots, axes, *shape), like.dtype)

    wide = zeros(len(like))
    return _Grip(
        jacobian=wide, response=wide, mobility=zeros(axes), aref=zeros(), bound=zeros(), force=zeros()
    )


def _grip(solve: Solve, jacobian: Array, aref: Array, bound: Array, force: Array) -> _Grip:
    def respond(axis: Index, response: Array) -> Array:
        return response.at[axis].set(solve(indexed(jacobian)[axis]))

    response = plain(loop(0, len(jacobian), respond, jnp.zeros_like(jacobian)))
    mobility = plain(jacobian) @ response.T
    return _Grip(jacobian=jacobian, response=response, mobility=mobility, aref=aref, bound=bound, force=force)


def _dof_grips(reactions: Reactions, solve: Solve) -> _Grips | None:
    rows, residuals, qacc = reactions.rows.friction, reactions.residuals, reactions.qacc
    assert residuals is not None
    if rows is None:
        return None

    def fill(dof: Index, grips: _Grip) -> _Grip:
        law = row(rows.laws, dof)
        jacobian = (jnp.arange(len(qacc), dtype=jnp.int32) == dof).astype(qacc.dtype)[None]
        force = law.force(residuals["friction"][dof])
        return with_row(grips, dof, _grip(solve, jacobian, rows.aref[dof], law.bounds[1:], force))

    slots = len(rows.aref)
    return _Grips(
        used=rows.used, rows=loop_used(rows.used, slots, fill, _room(slots, 1, qacc)), is_round=False
    )


def _rubbing_tendons(reactions: Reactions) -> np.ndarray:
    """Their sparse rows."""
    tables = reactions.system.topology.sparse_rows
    return np.zeros(0, np.int32) if tables is None else np.asarray(tables.frictions.columns.row)


def _tendon_grips(reactions: Reactions, solve: Solve) -> _Grips | None:
    slots, tables = indexed(_rubbing_tendons(reactions)), reactions.system.topology.sparse_rows
    if not len(slots):
        return None
    assert tables is not None and reactions.rows.sparse is not None
    rows, forces = reactions.rows.sparse.rows, reactions.on_sparse_rows()

    def fill(k: Index, grips: _Grip) -> _Grip:
        slot = slots[k]
        pulled = indexed(jnp.zeros_like(forces)).at[slot].set(1)
        jacobian = sparse_jacobian.add_forces(
            tables.pattern, rows.values, pulled, jnp.zeros_like(reactions.qacc)
        )
        bound = rows.laws.bounds[slot][1:]
        return with_row(grips, k, _grip(solve, jacobian[None], rows.aref[slot], bound, forces[slot][None]))

    grips = loop(0, len(slots), fill, _room(len(slots), 1, reactions.qacc))
    return _Grips(used=len(slots), rows=grips, is_round=False)


def _contact_grips(reactions: Reactions, places: Array, solve: Solve) -> _Grips | None:
    tree, qvel = reactions.system.topology, reactions.qvel
    if not tree.pairs:
        return None
    columns = Columns.whole(tree, reactions.poses, qvel)

    def fill(slot: Index, pressed: Pressed, grips: _Grip) -> _Grip:
        contact = pressed.contact
        directions = contact.directions()

        def fill_column(dof: Index, jacobian: Array) -> Array:
            return jacobian.at[dof].set(jacobian_column(columns, contact, directions, dof)[0])

        jacobian = plain(loop(0, tree.nv, fill_column, jnp.zeros((tree.nv, tree.condim), qvel.dtype))).T
        aref, forces = contact.reference(jacobian @ plain(qvel)), contact.law.force(pressed.residual)
        if isinstance(contact.law, Pyramid):  # opposite edges trade force, and their sum stays
            aref, bound = contact.law.collect(aref) / 2, forces[::2] + forces[1::2]
        else:
            bound = jnp.full(tree.condim - 1, contact.law.friction * forces[0])
        grip = _grip(solve, jacobian[1:], aref[1:], bound, contact.law.collect(forces)[1:])
        return with_row(grips, places[slot], grip)

    grips = reactions.over_contacts(fill, _room(len(places), tree.condim - 1, qvel))
    return _Grips(used=reactions.found.kept, rows=grips, is_round=reactions.system.opt.cone == "elliptic")


def _residual_for(law: Law, force: Array) -> Array:
    return ratio(-force, law.stiffness)


def _residuals(reactions: Reactions, places: Array, forces: dict[str, Array]) -> PerRow:
    assert reactions.residuals is not None
    residuals, rows = dict(reactions.residuals), reactions.rows

    def of_dof(dof: Index, residuals: Array) -> Array:
        assert rows.friction is not None
        return residuals.at[dof].set(_residual_for(rows.friction.law(dof), forces["friction"][dof]))

    def of_tendon(k: Index, residuals: Array) -> Array:
        assert rows.sparse is not None
        slot = indexed(_rubbing_tendons(reactions))[k]
        return residuals.at[slot].set(_residual_for(rows.sparse.rows.law(slot), forces["sparse"][k]))

    def of_contact(slot: Index, pressed: Pressed, residuals: Array) -> Array:
        law, friction = pressed.contact.law, forces["contacts"][places[slot]]
        old = law.force(pressed.residual)
        if isinstance(law, Cone):
            new = jnp.concatenate([old[:1], friction])
        else:
            pairs = old[::2] + old[1::2]
            new = jnp.stack([pairs + friction, pairs - friction], axis=1).reshape(-1) / 2
        return residuals.at[slot].set(_residual_for(law, new))

    if rows.friction is not None:
        slots = len(rows.friction.aref)
        residuals["friction"] = loop_used(rows.friction.used, slots, of_dof, residuals["friction"])
    if "sparse" in forces:
        residuals["sparse"] = loop(0, len(forces["sparse"]), of_tendon, residuals["sparse"])
    if "contacts" in forces:
        residuals["contacts"] = reactions.over_contacts(of_contact, residuals["contacts"])
    return residuals
