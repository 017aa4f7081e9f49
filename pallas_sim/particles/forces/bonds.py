"""Breakable bonds. Each is evaluated once, so that both of its ends let go in the same step."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import kernels
from pallas_sim.geometry.vectors import ratio, root, spin_cross, unit_or
from pallas_sim.kernels import Packed, builtin_kernel, row
from pallas_sim.particles.forces.contacts import ABSENT, Grain
from pallas_sim.particles.laws.friction import turned
from pallas_sim.particles.model import periodic_box
from pallas_sim.particles.model.types import Bond, Bonds, System
from pallas_sim.pytree import Struct


class Pull(Struct):
    """What a bond does to its first grain. The second gets the opposite force and couple."""

    force: Array  # (d,)
    couple: Array
    arms: Array  # (2, d) from each grain's centre to where the force acts
    energy: Array  # ()


class _Beam(Struct):
    radius: Array
    area: Array
    stretching: Array  # stiffnesses
    shearing: Array
    bending: Array
    twisting: Array


def _beam(material: Bond, rad: Array, length: Array) -> _Beam:
    radius, shear_modulus = material.radius * rad, material.young / (2 * (1 + material.poisson))
    area = np.pi * radius * radius
    stretching, shearing = material.young * area / length, shear_modulus * area / length
    return _Beam(radius, area, stretching, shearing, stretching * radius**2 / 4, shearing * radius**2 / 2)


def _split(spin: Array, normal: Array) -> tuple[Array, Array]:
    """The parts of a rotation that bend and twist a beam along `normal`."""
    twist = (spin @ normal) * normal if spin.ndim else jnp.zeros_like(spin)
    return spin - twist, twist


def _size(x: Array) -> Array:
    return root((x * x).sum())


def _survives(material: Bond, beam: _Beam, tension: Array, shear: Array, bend: Array, twist: Array) -> Array:
    """Whether the stresses at the beam's rim are within its strengths."""
    holds = jnp.ones((), bool)
    if material.tensile_strength is not None:
        holds &= tension + 4 * _size(bend) / beam.radius <= material.tensile_strength * beam.area
    if material.shear_strength is not None:
        holds &= _size(shear) + 2 * _size(twist) / beam.radius <= material.shear_strength * beam.area
    return holds


def _carried(bond: Bonds, normal: Array, swing: Array, spin: Array) -> tuple[Array, Array]:
    """What the beam remembers, turned with it: as its axis swings, and as both grains spin about that."""
    sheared = turned(bond.sheared, normal)
    if not spin.ndim:
        return sheared, bond.turned
    roll = (spin @ normal) * normal
    return _rotated(sheared, roll), _rotated(bond.turned, jnp.cross(normal, swing) + roll)


def _strained(bond: Bonds, one: Grain, other: Grain, system: System) -> tuple[Bonds, Pull]:
    material, dt, offset = system.bond, system.dt, periodic_box.rij(one.r, other.r, system)
    assert material is not None
    normal, length = unit_or(offset, jnp.eye(len(offset), dtype=offset.dtype)[0])
    arms = jnp.stack([-one.rad * offset, other.rad * offset]) / (one.rad + other.rad)
    velocity, spin = periodic_box.vij(one, other, offset, system), one.omega - other.omega
    opening = velocity @ normal
    slip = velocity - opening * normal + spin_cross(one.omega, arms[0]) - spin_cross(other.omega, arms[1])
    sheared, angle = _carried(bond, normal, ratio(dt * velocity, length), dt * (one.omega + other.omega) / 2)
    sheared, angle = sheared + dt * slip, angle + dt * spin

    beam = _beam(material, jnp.minimum(one.rad, other.rad), bond.length)
    (bent, twisted), extension = _split(angle, normal), length - bond.length
    tension, shear = beam.stretching * extension, beam.shearing * sheared
    bend, twist = beam.bending * bent, beam.twisting * twisted
    energy = (tension * extension + shear @ sheared + (bend * bent + twist * twisted).sum()) / 2

    def dashpot(stiffness: Array, mobility: Array) -> Array:
        return 2 * material.damping * root(ratio(stiffness, mobility))

    mobility, agility = one.inverse_mass + other.inverse_mass, one.inverse_inertia + other.inverse_inertia
    bending, twisting = _split(spin, normal)
    force = (
        (tension + dashpot(beam.stretching, mobility) * opening) * normal
        + shear
        + dashpot(beam.shearing, mobility) * slip
    )
    couple = (
        bend + twist + dashpot(beam.bending, agility) * bending + dashpot(beam.twisting, agility) * twisting
    )
    intact = _survives(material, beam, tension, shear, bend, twist)
    pull = jax.tree.map(lambda x: jnp.where(intact, x, 0), Pull(-force, -couple, arms, energy))
    return bond.replace(intact=intact, sheared=sheared, turned=angle), pull


def _rotated(x: Array, angle: Array) -> Array:
    """By a small rotation vector, with its length kept."""
    turn = jnp.cross(angle, x)
    return x + (turn + jnp.cross(angle, turn) / 2) / (1 + angle @ angle / 4)


def _pulled(bond: Bonds, slot: Array, grains: Grain, system: System) -> tuple[Bonds, Pull]:
    one, other = (row(grains, row(slot, k)) for k in bond.pairs)
    if one.group is not None:
        bond = bond.replace(intact=bond.intact & (one.group != ABSENT) & (other.group != ABSENT))
    slack = Pull(*(jnp.zeros_like(x) for x in (one.r, one.omega, jnp.stack([one.r, one.r]), one.rad)))
    return lax.cond(bond.intact, lambda: _strained(bond, one, other, system), lambda: (bond, slack))


_pull = builtin_kernel(_pulled, (0, None, None, None), out_layout=("batch_first", "records"))


def pulled(bonds: Bonds, slot: Array, grains: Packed, system: System) -> tuple[Bonds, Packed]:
    """The bonds, advanced by `system.dt`, and their `Pull`s."""
    after, pulls = _pull(bonds.replace(ends=None), slot, grains, system)
    return after.replace(ends=bonds.ends), pulls


def over_ends(k: Array, ends: Any, pulls: Pull, add: Any, total: Any) -> Any:
    """Folds `add(force, couple, arm, energy, total)` over the bonds of the grain in row k."""

    def visit(end: Array, total: Any) -> Any:
        pull, second = row(pulls, end >> 1), (end & 1) > 0
        sign, arm = jnp.where(second, -1, 1), jnp.where(second, pull.arms[1], pull.arms[0])
        return add(sign * pull.force, sign * pull.couple, arm, pull.energy / 2, total)

    return kernels.fold(ends, k, visit, total)
