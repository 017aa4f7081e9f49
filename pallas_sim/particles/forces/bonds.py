"""Breakable bonds. Each is evaluated once, so that both of its ends let go in the same step."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import kernels
from pallas_sim.geometry import twofold
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.vectors import ratio, root, spin_cross
from pallas_sim.kernels import Members, Packed, builtin_kernel, row
from pallas_sim.particles.forces.contacts import relative_velocity
from pallas_sim.particles.forces.grains import ABSENT, Grain, Stored
from pallas_sim.particles.model.periodic_box import PeriodicBox
from pallas_sim.particles.model.prescribed_motion import Instant
from pallas_sim.particles.model.types import Bond, Bonds
from pallas_sim.pytree import Struct

T = TypeVar("T")


class Pull(Struct):
    """What a bond does to its first grain. The second gets the opposite force and couple."""

    force: Array  # (d,)
    couple: Array
    arms: Array  # (2, d) from each grain's centre to where the force acts
    energy: Array  # ()


class End(NamedTuple):
    """What a bond does to one of its grains."""

    force: Array
    couple: Array
    arm: Array
    energy: Array  # that grain's share


class _Beam(NamedTuple):
    radius: Array
    area: Array
    stretching: Array  # stiffnesses
    shearing: Array
    bending: Array
    twisting: Array


class _Modes(NamedTuple):
    """A number for each way in which a beam deforms: how far it has, how fast it does, or how it resists."""

    stretch: Array  # ()
    shear: Array  # (d,)
    bend: Array  # shaped as a spin
    twist: Array


def _beam(material: Bond, rad: Array, length: Array) -> _Beam:
    radius = material.radius * rad
    area = np.pi * radius * radius
    shear_modulus = material.young / (2 * (1 + material.poisson))
    stretching = material.young * area / length
    shearing = shear_modulus * area / length
    return _Beam(
        radius=radius,
        area=area,
        stretching=stretching,
        shearing=shearing,
        bending=stretching * radius**2 / 4,
        twisting=shearing * radius**2 / 2,
    )


def _modes(stretch: Array, shear: Array, turn: Array, normal: Array) -> _Modes:
    twist = (turn @ normal) * normal if turn.ndim else jnp.zeros_like(turn)
    return _Modes(stretch=stretch, shear=shear, bend=turn - twist, twist=twist)


def _size(x: Array) -> Array:
    return root((x * x).sum())


def _survives(material: Bond, beam: _Beam, load: _Modes) -> Array:
    """Whether the stresses at the beam's rim are within its strengths."""
    holds = jnp.ones((), bool)
    if material.tensile_strength is not None:
        holds &= load.stretch + 4 * _size(load.bend) / beam.radius <= material.tensile_strength * beam.area
    if material.shear_strength is not None:
        holds &= (
            _size(load.shear) + 2 * _size(load.twist) / beam.radius <= material.shear_strength * beam.area
        )
    return holds


def _rotated(x: Twofold, angle: Array) -> Twofold:
    """By a small rotation vector, with its length kept."""
    turn = jnp.cross(angle, x.high)
    return x.plus_small((turn + jnp.cross(angle, turn) / 2) / (1 + angle @ angle / 4))


def _flattened(x: Twofold, normal: Array) -> Twofold:
    """Brought into the plane of `normal`, with its length kept."""
    along = x.high @ normal
    flat = x.high - along * normal
    flat2 = flat @ flat
    usable = flat2 > np.finfo(flat2.dtype).tiny ** 0.49  # the derivative divides by its square
    loss = jnp.where(usable, along * along, 0) / jnp.where(usable, flat2, 1)
    return x.plus_small(flat * (loss / (1 + jnp.sqrt(1 + loss))) - along * normal)


def _carried(bond: Bonds, normal: Array, swing: Array, spin: Array) -> tuple[Twofold, Twofold]:
    """What the beam remembers, turned with it: as its axis swings, and as both grains spin about that."""
    sheared, turned = _flattened(bond._precise("sheared"), normal), bond._precise("turned")
    if not spin.ndim:
        return sheared, turned
    roll = (spin @ normal) * normal
    return _rotated(sheared, roll), _rotated(turned, jnp.cross(normal, swing) + roll)


def axis_of(one: Twofold, other: Twofold, box: PeriodicBox) -> tuple[Array, Twofold]:
    """The direction from the second centre to the first, and their distance."""
    along_x = jnp.eye(len(one.high), dtype=one.high.dtype)[0]
    return twofold.unit_or(box.offset(one, other), along_x)


def _strained(bond: Bonds, one: Grain, other: Grain, now: Instant) -> tuple[Bonds, Pull]:
    material, dt = now.bond, now.dt
    assert material is not None
    normal, length = axis_of(one.position, other.position, now.box)
    offset = length.high * normal
    arms = jnp.stack([-one.rad * offset, other.rad * offset]) / (one.rad + other.rad)

    velocity = relative_velocity(one, other, offset, now.box)
    opening = velocity @ normal
    slip = velocity - opening * normal + spin_cross(one.omega, arms[0]) - spin_cross(other.omega, arms[1])
    spin = one.omega - other.omega
    rate = _modes(opening, slip, spin, normal)

    sheared, turned = _carried(
        bond, normal, ratio(dt * velocity, length.high), dt * (one.omega + other.omega) / 2
    )
    sheared = sheared.plus_small(dt * slip)
    turned = turned.plus_small(dt * spin)
    strain = _modes((length - bond._precise("length")).high, sheared.high, turned.high, normal)

    beam = _beam(material, jnp.minimum(one.rad, other.rad), bond.length)
    stiffness = _Modes(stretch=beam.stretching, shear=beam.shearing, bend=beam.bending, twist=beam.twisting)
    elastic = jax.tree.map(jnp.multiply, stiffness, strain)

    sliding = one.inverse_mass + other.inverse_mass
    turning = one.inverse_inertia + other.inverse_inertia
    mobility = _Modes(stretch=sliding, shear=sliding, bend=turning, twist=turning)
    damping = jax.tree.map(lambda k, m: 2 * material.damping * root(ratio(k, m)), stiffness, mobility)
    load = jax.tree.map(lambda spring, c, speed: spring + c * speed, elastic, damping, rate)

    pull = Pull(
        force=-(load.stretch * normal + load.shear),
        couple=-(load.bend + load.twist),
        arms=arms,
        energy=jnp.stack([(force * x).sum() for force, x in zip(elastic, strain)]).sum() / 2,
    )
    intact = _survives(material, beam, elastic)
    bond = bond._with_precise(sheared=sheared, turned=turned).replace(intact=intact)
    return bond, jax.tree.map(lambda x: jnp.where(intact, x, 0), pull)


def _pulled(bond: Bonds, slot: Array, grains: Stored, now: Instant) -> tuple[Bonds, Pull]:
    one, other = (grains.at(row(slot, k)) for k in bond.pairs)
    if one.group is not None:
        bond = bond.replace(intact=bond.intact & (one.group != ABSENT) & (other.group != ABSENT))
    zero = jnp.zeros_like(one.r)
    slack = Pull(force=zero, couple=jnp.zeros_like(one.omega), arms=jnp.stack([zero, zero]), energy=zero[0])
    return lax.cond(bond.intact, lambda: _strained(bond, one, other, now), lambda: (bond, slack))


_pull = builtin_kernel(_pulled, (0, None, None, None), out_layout=("batch_first", "records"))


def pulled(bonds: Bonds, slot: Array, grains: Stored, now: Instant) -> tuple[Bonds, Packed]:
    """The bonds, advanced by `now.dt`, and their `Pull`s."""
    after, pulls = _pull(bonds.replace(ends=None), slot, grains, now)
    return after.replace(ends=bonds.ends), pulls


def over_ends(k: Array, ends: Members, pulls: Pull, add: Callable[[End, T], T], total: T) -> T:
    """Folds `add` over the bonds of the grain in row k."""

    def visit(end: Array, total: T) -> T:
        pull = row(pulls, end >> 1)
        is_second = (end & 1) > 0
        sign = jnp.where(is_second, -1, 1)
        arm = jnp.where(is_second, pull.arms[1], pull.arms[0])
        return add(
            End(force=sign * pull.force, couple=sign * pull.couple, arm=arm, energy=pull.energy / 2), total
        )

    return kernels.fold(ends, k, visit, total)
