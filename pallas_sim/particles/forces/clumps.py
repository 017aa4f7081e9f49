"""Rigid clumps. Their grains meet others as any grain does, and then follow the body that they push."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import kernels
from pallas_sim.geometry import twofold
from pallas_sim.geometry.quaternions import UPRIGHT, conjugate, rotation, turning
from pallas_sim.geometry.twofold import Twofold, exactly
from pallas_sim.geometry.vectors import matvec, moment, ratio, spin_cross
from pallas_sim.kernels import Packed, builtin_kernel, row
from pallas_sim.particles.forces.grains import Grain, Rates, Stored
from pallas_sim.particles.laws.base import INERTIA
from pallas_sim.particles.model.periodic_box import PeriodicBox
from pallas_sim.particles.model.types import Clumps, State

T = TypeVar("T")


class Motion(NamedTuple):
    """What a step changes of a grain, as its row of the state holds it."""

    r: Twofold
    v: Twofold
    omega: Twofold
    a: Array
    alpha: Array


def labelled(labels: np.ndarray, r: Array, omega: Array) -> Clumps | None:
    """Clumps of the grains that share a label from 0 up. The first step gives them their mass and motion."""
    names = np.unique(labels[labels >= 0])
    if not (count := len(names)):
        return None
    of = np.where(labels >= 0, np.searchsorted(names, labels), -1)
    vector = jnp.zeros((count, *r.shape[1:]), r.dtype)
    spin = jnp.zeros((count, *omega.shape[1:]), r.dtype)
    clumps = Clumps(
        r=vector,
        v=vector,
        a=vector,
        omega=spin,
        orientation=jnp.tile(jnp.array([UPRIGHT], r.dtype), (count, 1)),
        angular_momentum=spin,
        torque=spin,
        inverse_mass=jnp.zeros(count, r.dtype),
        inverse_inertia=jnp.zeros((count, *omega.shape[1:] * 2), r.dtype),
        of=jnp.asarray(of, jnp.int32),
        arm=jnp.zeros_like(r),
        members=kernels.grouped(of, count),
    )
    return clumps._completed()


def _bodies(clumps: Clumps) -> Clumps:
    """Only the fields that have a row for each clump."""
    return clumps.replace(of=None, arm=None, members=None)


def _with_tables(bodies: Clumps, clumps: Clumps) -> Clumps:
    return bodies.replace(of=clumps.of, arm=clumps.arm, members=clumps.members)


def _spun(body: Clumps, orientation: Array, momentum: Array) -> Array:
    """The inverse of the inertia tensor, in the world's frame, times `momentum`."""
    if not momentum.ndim:
        return body.inverse_inertia * momentum
    matrix = rotation(orientation, 3)
    return matvec(matrix, matvec(body.inverse_inertia, matvec(matrix.T, momentum)))


# From the grains to their bodies, when the state is stale


class _Member(NamedTuple):
    row: Array
    r: Twofold
    v: Array
    omega: Array
    rad: Array
    mass: Array
    held: Array  # frozen or absent


def _first_member(k: Array, clumps: Clumps, rows: _Member) -> _Member:
    return row(rows, row(clumps.members.entries, row(clumps.members.starts, k)))


def _over_members(
    k: Array, clumps: Clumps, rows: _Member, box: PeriodicBox, add: Callable[[_Member, T], T], total: T
) -> T:
    """Folds over a clump's grains, each at the image nearest to the one before it."""

    def visit(j: Array, carry: tuple[Twofold, T]) -> tuple[Twofold, T]:
        before, total = carry
        own = row(rows, j)
        r = before + box.offset(own.r, before)
        v = box.image_velocity(own.v, before.high, own.r.high)
        return r, add(own._replace(r=r, v=v), total)

    return kernels.fold(clumps.members, k, visit, (_first_member(k, clumps, rows).r, total))[1]


def _weighed(k: Array, body: Clumps, clumps: Clumps, rows: _Member, box: PeriodicBox) -> Clumps:
    """A clump with the mass, momentum and angular momentum of its grains."""
    dim, start = len(body.r), _first_member(k, clumps, rows).r

    def first_moments(own: _Member, total: tuple[Array, ...]) -> tuple[Array, ...]:
        terms = own.mass, own.mass * (own.r - start).high, own.mass * own.v, own.held.astype(own.mass.dtype)
        return jax.tree.map(jnp.add, total, terms)

    zeros = tuple(jnp.zeros_like(x) for x in (body.inverse_mass, body.r, body.v, body.inverse_mass))
    mass, lever, momentum, held = _over_members(k, clumps, rows, box, first_moments, zeros)
    center, velocity = start + lever / mass, momentum / mass
    matrix = rotation(body.orientation, dim)

    def second_moments(own: _Member, total: tuple[Array, ...]) -> tuple[Array, ...]:
        offset = (own.r - center).high
        arm = matvec(matrix.T, offset)
        own_inertia = INERTIA[dim] * own.rad**2
        inertia = own_inertia + arm @ arm
        if dim == 3:
            inertia = inertia * jnp.eye(3, dtype=arm.dtype) - jnp.outer(arm, arm)
        spin = own_inertia * own.omega + moment(offset, own.v - velocity)
        return total[0] + own.mass / mass * inertia, total[1] + own.mass * spin

    zeros = tuple(jnp.zeros_like(x) for x in (body.inverse_inertia, body.omega))
    inertia, angular_momentum = _over_members(k, clumps, rows, box, second_moments, zeros)
    inverse_mass = jnp.where(held > 0, 0, 1 / mass)
    body = body._with_precise(
        r=center,
        v=exactly(jnp.where(held > 0, 0, velocity)),
        angular_momentum=exactly(jnp.where(held > 0, 0, angular_momentum)),
    )
    inverse = _inverse(inertia) if dim == 3 else 1 / inertia
    return body.replace(inverse_mass=inverse_mass, inverse_inertia=inverse * inverse_mass)


def _inverse(matrix: Array) -> Array:
    scale = 1 / jnp.trace(matrix)  # the determinant of a small clump would underflow
    a, b, c = matrix * scale
    return jnp.stack([jnp.cross(b, c), jnp.cross(c, a), jnp.cross(a, b)]) * (scale / (a @ jnp.cross(b, c)))


def _arm_in_body(k: Array, clumps: Clumps, rows: _Member, box: PeriodicBox) -> Array:
    """A grain's place in its clump's frame."""
    clump = jnp.maximum(row(clumps.of, k), 0)
    body = row(_bodies(clumps), clump)
    center = body._precise("r")

    def pick(own: _Member, r: Twofold) -> Twofold:
        return twofold.where(own.row == k, own.r, r)

    def find() -> Array:
        r = _over_members(clump, clumps, rows, box, pick, center)
        return twofold.rotate(jax.tree.map(conjugate, body._precise("orientation")), r - center).high

    return lax.cond(row(clumps.of, k) >= 0, find, lambda: jnp.zeros_like(body.r))


_weigh = builtin_kernel(_weighed, (0, 0, None, None, None))
_locate = builtin_kernel(_arm_in_body, (0, None, None, None))


def refreshed(state: State, box: PeriodicBox) -> Clumps | None:
    """The state's clumps; if it is stale, with the shape and motion that their grains now have."""
    if state.clumps is None:
        return None
    clumps = state.clumps._completed()

    def renew() -> Clumps:
        every = jnp.arange(len(state.r), dtype=jnp.int32)
        rows = _Member(
            row=every,
            r=state._precise("r").astype(state.r.dtype),
            v=state.v,
            omega=state.omega,
            rad=state.rad,
            mass=state.mass,
            held=state.frozen if state.active is None else state.frozen | ~state.active,
        )
        weighed = _with_tables(_weigh(every[: len(clumps.r)], _bodies(clumps), clumps, rows, box), clumps)
        return weighed.replace(arm=_locate(every, weighed, rows, box))

    return lax.cond(state.stale, renew, lambda: clumps)


# The bodies' own step


def _kicked(body: Clumps, duration: Array) -> Clumps:
    return body._with_precise(
        v=body._precise("v").plus_small(duration * body.a),
        angular_momentum=body._precise("angular_momentum").plus_small(duration * body.torque),
    )


def _turned(body: Clumps, dt: Array) -> Twofold:
    """The body turns at the angular velocity that it has halfway, which is found by iteration."""
    quat = halfway = body.orientation
    for _ in range(2 if body.omega.ndim else 0):
        halfway = quat + turning(quat, dt / 2 * _spun(body, halfway, body.angular_momentum))
    change = turning(quat, dt * _spun(body, halfway, body.angular_momentum))
    # Rounding would slowly change the quaternion's length. A Newton step takes it back to 1.
    excess = (quat + change) @ (quat + change) - 1
    return body._precise("orientation").plus_small(
        change - jnp.where(dt > 0, excess / 2, 0) * (quat + change)
    )


def _kicked_and_drifted(body: Clumps, owed: Array, dt: Array, box: PeriodicBox) -> Clumps:
    body = _kicked(_kicked(body, owed), dt / 2)
    r = box.carried(body._precise("r"), dt).plus_small(dt * body.v)
    r, v = box.wrapped(r, body._precise("v"))
    body = body._with_precise(r=r, v=v, orientation=_turned(body, dt))
    return body.replace(omega=_spun(body, body.orientation, body.angular_momentum))


def _pushed(
    k: Array, body: Clumps, clumps: Clumps, slot: Array, grains: Stored, rates: Rates, gravity: Array
) -> Clumps:
    """A grain's rates are its force and torque over the mass of its clump, so accelerations simply add."""
    dim = len(body.r)
    matrix = rotation(body.orientation, dim)

    def add(j: Array, total: tuple[Array, Array]) -> tuple[Array, Array]:
        grain, own = grains.at(row(slot, j)), row(rates, row(slot, j))
        a = own.a - gravity
        turn = moment(matvec(matrix, row(clumps.arm, j)), a) + INERTIA[dim] * grain.rad**2 * own.alpha
        return total[0] + a, total[1] + turn

    a, turn = kernels.fold(clumps.members, k, add, (gravity, jnp.zeros_like(body.omega)))
    return body.replace(a=jnp.where(body.inverse_mass > 0, a, 0), torque=ratio(turn, body.inverse_mass))


def _after_last_kick(body: Clumps, owed: Array) -> Clumps:
    body = _kicked(body, owed)
    return body.replace(omega=_spun(body, body.orientation, body.angular_momentum))


# From the bodies to their grains


class _Placed(NamedTuple):
    body: Clumps
    arm: Array  # in the world's frame
    r: Twofold
    v: Array


def _placed(clumps: Clumps, k: Array, box: PeriodicBox) -> _Placed:
    """The grain of row k, where its body now has it."""
    body = row(_bodies(clumps), jnp.maximum(row(clumps.of, k), 0))
    arm = twofold.rotate(body._precise("orientation"), exactly(row(clumps.arm, k)))
    r, v = box.wrapped(body._precise("r") + arm, Twofold(body.v + spin_cross(body.omega, arm.high)))
    return _Placed(body=body, arm=arm.high, r=r, v=v.high)


def _moves(clumps: Clumps, k: Array) -> Array:
    clump = row(clumps.of, k)
    return (clump >= 0) & (row(clumps.inverse_mass, jnp.maximum(clump, 0)) > 0)


def following(grain: Grain, k: Array, clumps: Clumps, box: PeriodicBox) -> Grain:
    """The grain of row k where its clump now is."""

    def follow() -> Grain:
        placed = _placed(clumps, k, box)
        return grain.moved_to(placed.r).replace(v=placed.v, omega=placed.body.omega)

    return lax.cond(_moves(clumps, k), follow, lambda: grain)


def arm(clumps: Clumps, k: Array, box: PeriodicBox) -> Array:
    """From the centre of its clump to the grain of row k; zero for a free grain."""
    return jnp.where(row(clumps.of, k) >= 0, _placed(clumps, k, box).arm, 0)


def _shared_motion(k: Array, own: Motion, clumps: Clumps, box: PeriodicBox) -> Motion:
    def follow() -> Motion:
        body, arm, _, v = _placed(clumps, k, box)
        gyroscopic = jnp.cross(body.omega, body.angular_momentum) if body.omega.ndim else 0
        alpha = _spun(body, body.orientation, body.torque - gyroscopic)
        a = body.a + spin_cross(alpha, arm) + spin_cross(body.omega, spin_cross(body.omega, arm))
        return Motion(r=own.r, v=exactly(v), omega=exactly(body.omega), a=a, alpha=alpha)

    return lax.cond(_moves(clumps, k), follow, lambda: own)


_kick_and_drift = builtin_kernel(_kicked_and_drifted, (0, None, None, None))
_push = builtin_kernel(_pushed, (0, 0, None, None, None, None, None))
_kick_last = builtin_kernel(_after_last_kick, (0, None))
_share_motion = builtin_kernel(_shared_motion, (0, 0, None, None))


def kick_and_drift(clumps: Clumps, owed: Array, dt: Array, box: PeriodicBox) -> Clumps:
    return _with_tables(_kick_and_drift(_bodies(clumps), owed, dt, box), clumps)


def pushed(clumps: Clumps, slot: Array, grains: Stored, rates: Packed, gravity: Array) -> Clumps:
    """With the accelerations and torques that their grains' rates add up to."""
    every = jnp.arange(len(clumps.r), dtype=jnp.int32)
    return _with_tables(_push(every, _bodies(clumps), clumps, slot, grains, rates, gravity), clumps)


def finished(clumps: Clumps, rows: Motion, owed: Array, box: PeriodicBox) -> tuple[Clumps, Motion]:
    """The clumps after their last half kick, and the rows of the state with their grains' motion."""
    clumps = _with_tables(_kick_last(_bodies(clumps), owed), clumps)
    return clumps, _share_motion(jnp.arange(len(clumps.of), dtype=jnp.int32), rows, clumps, box)
