"""Rigid clumps. Their grains meet others as any grain does, and then follow the body that they push."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import kernels
from pallas_sim.geometry.quaternions import UPRIGHT, rotation, turning
from pallas_sim.geometry.vectors import matvec, moment, ratio, spin_cross
from pallas_sim.kernels import Packed, builtin_kernel, row
from pallas_sim.particles.forces.contacts import Grain, Rates
from pallas_sim.particles.laws.base import INERTIA
from pallas_sim.particles.model import periodic_box
from pallas_sim.particles.model.types import Clumps, State, System


def labelled(labels: np.ndarray, r: Array, omega: Array) -> Clumps | None:
    """Clumps of the grains that share a label from 0 up. The first step gives them their mass and motion."""
    names = np.unique(labels[labels >= 0])
    if not (count := len(names)):
        return None
    of = np.where(labels >= 0, np.searchsorted(names, labels), -1)
    vector, spin, scalar = (
        jnp.zeros((count, *shape), r.dtype) for shape in (r.shape[1:], omega.shape[1:], ())
    )
    upright, inertia = (
        jnp.tile(jnp.array([UPRIGHT], r.dtype), (count, 1)),
        jnp.zeros((count, *omega.shape[1:] * 2), r.dtype),
    )
    tables = jnp.asarray(of, jnp.int32), jnp.zeros_like(r), kernels.grouped(of, count)
    return Clumps(vector, vector, vector, spin, upright, spin, spin, scalar, inertia, *tables)


def _bodies(clumps: Clumps) -> Clumps:
    return clumps.replace(of=None, arm=None, members=None)


def _with_tables(bodies: Clumps, clumps: Clumps) -> Clumps:
    return bodies.replace(of=clumps.of, arm=clumps.arm, members=clumps.members)


def _spun(body: Clumps, orientation: Array, momentum: Array) -> Array:
    """The inverse of the inertia tensor, in the world's frame, times `momentum`."""
    if not momentum.ndim:
        return body.inverse_inertia * momentum
    matrix = rotation(orientation, 3)
    return matvec(matrix, matvec(body.inverse_inertia, matvec(matrix.T, momentum)))


def _over_members(k: Array, clumps: Clumps, rows: Any, system: System, add: Any, total: Any) -> Any:
    """Folds over a clump's grains, each at the image nearest to the one before it."""

    def visit(j: Array, carry: Any) -> Any:
        (before, total), own = carry, row(rows, j)
        r, v = (
            before + periodic_box.rij(own["r"], before, system),
            periodic_box.nearest_velocity(own["v"], before, own["r"], system),
        )
        return r, add(own | {"r": r, "v": v}, total)

    first = row(rows["r"], row(clumps.members.entries, row(clumps.members.starts, k)))
    return kernels.fold(clumps.members, k, visit, (first, total))[1]


def _weighed(k: Array, body: Clumps, clumps: Clumps, rows: Any, system: System) -> Clumps:
    """A clump with the mass, momentum and angular momentum of its grains."""
    dim, zero = len(body.r), jnp.zeros_like(body.inverse_mass)

    def first_moments(own: Any, total: Any) -> Any:
        terms = own["mass"], own["mass"] * own["r"], own["mass"] * own["v"], own["held"].astype(zero.dtype)
        return jax.tree.map(jnp.add, total, terms)

    start = zero, jnp.zeros_like(body.r), jnp.zeros_like(body.r), zero
    mass, r, v, held = _over_members(k, clumps, rows, system, first_moments, start)
    r, v, matrix = r / mass, v / mass, rotation(body.orientation, dim)

    def second_moments(own: Any, total: Any) -> Any:
        arm, own_inertia = matvec(matrix.T, own["r"] - r), INERTIA[dim] * own["rad"] ** 2
        inertia = own_inertia + arm @ arm
        inertia = inertia * jnp.eye(3, dtype=arm.dtype) - jnp.outer(arm, arm) if dim == 3 else inertia
        momentum = own_inertia * own["omega"] + moment(own["r"] - r, own["v"] - v)
        return total[0] + own["mass"] / mass * inertia, total[1] + own["mass"] * momentum

    start = jnp.zeros_like(body.inverse_inertia), jnp.zeros_like(body.omega)  # type: ignore[assignment]
    inertia, momentum = _over_members(k, clumps, rows, system, second_moments, start)
    inverse = _inverse(inertia) if dim == 3 else 1 / inertia
    v, momentum, inverse_mass = (jnp.where(held > 0, 0, x) for x in (v, momentum, 1 / mass))
    return body.replace(
        r=r, v=v, angular_momentum=momentum, inverse_mass=inverse_mass, inverse_inertia=inverse * inverse_mass
    )


def _inverse(matrix: Array) -> Array:
    scale = 1 / jnp.trace(matrix)  # the determinant of a small clump would underflow
    a, b, c = matrix * scale
    return jnp.stack([jnp.cross(b, c), jnp.cross(c, a), jnp.cross(a, b)]) * (scale / (a @ jnp.cross(b, c)))


def _arms(k: Array, clumps: Clumps, rows: Any, system: System) -> Array:
    """A grain's place in its clump's frame."""
    clump = jnp.maximum(row(clumps.of, k), 0)
    center, orientation = row((clumps.r, clumps.orientation), clump)

    def find() -> Array:
        def pick(own: Any, r: Array) -> Array:
            return jnp.where(own["row"] == k, own["r"], r)

        r = _over_members(clump, clumps, rows, system, pick, center)
        return matvec(rotation(orientation, len(center)).T, r - center)

    return lax.cond(row(clumps.of, k) >= 0, find, lambda: jnp.zeros_like(center))


_weigh = builtin_kernel(_weighed, (0, 0, None, None, None))
_locate = builtin_kernel(_arms, (0, None, None, None))


def refreshed(state: State, system: System) -> Clumps | None:
    """The state's clumps; if it is stale, with the shape and motion that their grains now have."""
    if (clumps := state.clumps) is None:
        return None

    def renew() -> Clumps:
        every, held = jnp.arange(len(state.r), dtype=jnp.int32), state.frozen
        rows = {name: getattr(state, name) for name in ("r", "v", "omega", "rad", "mass")}
        rows |= {"row": every, "held": held if state.active is None else held | ~state.active}
        bodies = _weigh(every[: len(clumps.r)], _bodies(clumps), clumps, rows, system)
        weighed = _with_tables(bodies, clumps)
        return weighed.replace(arm=_locate(every, weighed, rows, system))

    return lax.cond(state.stale, renew, lambda: clumps)


def _kicked(body: Clumps, duration: Array) -> Clumps:
    return body.replace(
        v=body.v + duration * body.a, angular_momentum=body.angular_momentum + duration * body.torque
    )


def _drifted(body: Clumps, owed: Array, system: System) -> Clumps:
    """The body turns at the angular velocity that it has halfway, which is found by iteration."""
    body, dt = _kicked(_kicked(body, owed), system.dt / 2), system.dt
    q = halfway = body.orientation
    for _ in range(2 if body.omega.ndim else 0):
        halfway = q + turning(q, dt / 2 * _spun(body, halfway, body.angular_momentum))
    q = q + turning(q, dt * _spun(body, halfway, body.angular_momentum))
    q = jnp.where(dt > 0, q * lax.rsqrt(q @ q), body.orientation)
    r, v = periodic_box.wrap(periodic_box.stretched(body.r, system) + dt * body.v, body.v, system)
    return body.replace(r=r, v=v, orientation=q, omega=_spun(body, q, body.angular_momentum))


def _placed(clumps: Clumps, k: Array, system: System) -> tuple[Clumps, Array, Array, Array]:
    """The body of the grain in row k, and the grain's arm, position and velocity."""
    body = row(_bodies(clumps), jnp.maximum(row(clumps.of, k), 0))
    arm = matvec(rotation(body.orientation, len(body.r)), row(clumps.arm, k))
    return body, arm, *periodic_box.wrap(body.r + arm, body.v + spin_cross(body.omega, arm), system)


def _moves(clumps: Clumps, k: Array) -> Array:
    clump = row(clumps.of, k)
    return (clump >= 0) & (row(clumps.inverse_mass, jnp.maximum(clump, 0)) > 0)


def following(grain: Grain, k: Array, clumps: Clumps, system: System) -> Grain:
    """The grain of row k where its clump now is."""

    def follow() -> Grain:
        body, _, r, v = _placed(clumps, k, system)
        return grain.replace(r=r, v=v, omega=body.omega)

    return lax.cond(_moves(clumps, k), follow, lambda: grain)


def arm(clumps: Clumps, k: Array, system: System) -> Array:
    """From the centre of its clump to the grain of row k; zero for a free grain."""
    return jnp.where(row(clumps.of, k) >= 0, _placed(clumps, k, system)[1], 0)


def _pushed(k: Array, body: Clumps, clumps: Clumps, slot: Array, rows: Any, system: System) -> Clumps:
    """A grain's rates are its force and torque over the mass of its clump, so accelerations simply add."""
    matrix, dim = rotation(body.orientation, len(body.r)), len(body.r)

    def add(j: Array, total: Any) -> Any:
        grain, rates = row(rows, row(slot, j))
        a = rates.a - system.gravity
        turn = moment(matvec(matrix, row(clumps.arm, j)), a) + INERTIA[dim] * grain.rad**2 * rates.alpha
        return total[0] + a, total[1] + turn

    a, turn = kernels.fold(clumps.members, k, add, (system.gravity, jnp.zeros_like(body.omega)))
    return body.replace(a=jnp.where(body.inverse_mass > 0, a, 0), torque=ratio(turn, body.inverse_mass))


def _settled(body: Clumps, owed: Array) -> Clumps:
    body = _kicked(body, owed)
    return body.replace(omega=_spun(body, body.orientation, body.angular_momentum))


def _left(k: Array, own: dict[str, Array], clumps: Clumps, system: System) -> dict[str, Array]:
    def follow() -> dict[str, Array]:
        body, arm, _, v = _placed(clumps, k, system)
        gyroscopic = jnp.cross(body.omega, body.angular_momentum) if body.omega.ndim else 0
        alpha = _spun(body, body.orientation, body.torque - gyroscopic)
        a = body.a + spin_cross(alpha, arm) + spin_cross(body.omega, spin_cross(body.omega, arm))
        return own | {"v": v, "omega": body.omega, "a": a, "alpha": alpha}

    return lax.cond(_moves(clumps, k), follow, lambda: own)


_drift = builtin_kernel(_drifted, (0, None, None))
_push = builtin_kernel(_pushed, (0, 0, None, None, None, None))
_settle = builtin_kernel(_settled, (0, None))
_leave = builtin_kernel(_left, (0, 0, None, None))


def drifted(clumps: Clumps, owed: Array, system: System) -> Clumps:
    return _with_tables(_drift(_bodies(clumps), owed, system), clumps)


def pushed(clumps: Clumps, slot: Array, grains: Packed, rates: Packed | Rates, system: System) -> Clumps:
    every = jnp.arange(len(clumps.r), dtype=jnp.int32)
    return _with_tables(_push(every, _bodies(clumps), clumps, slot, (grains, rates), system), clumps)


def left(clumps: Clumps, rows: dict[str, Array], owed: Array, system: System) -> dict[str, Any]:
    """The clumps after their last half kick, and the rows of the state with their grains' motion."""
    clumps = _with_tables(_settle(_bodies(clumps), owed), clumps)
    return _leave(jnp.arange(len(clumps.of), dtype=jnp.int32), rows, clumps, system) | {"clumps": clumps}
