"""MuJoCo's soft constraint parameters: how two geoms' are mixed, and what they mean for one row."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import TINY
from pallas_sim.kernels import Index, choose, row
from pallas_sim.rigid.collision import pair_margin
from pallas_sim.rigid.model.records import GeomPair
from pallas_sim.rigid.model.system import Options, System

MIN_IMPEDANCE, MAX_IMPEDANCE, MIN_FRICTION = 1e-4, 0.9999, 1e-5  # mjMINIMP, mjMAXIMP, mjMINMU


class Softness(NamedTuple):
    push: Array  # the part of MuJoCo's aref that the spring gives
    damping: Array
    compliance: Array  # (1 - d) / d for the impedance d; times the row's inverse weight, it is MuJoCo's R

    def reference(self, velocity: Array) -> Array:
        """The acceleration that a row aims at."""
        return self.push - self.damping * velocity


class Surface(NamedTuple):
    condim: Index
    friction: Array  # along the two tangents and then about the three axes, as far as the model needs
    solref: Array
    solimp: Array


def softness(
    system: System, solref: Array, solimp: Array, violation: Array, size: Array | None = None
) -> Softness:
    """`violation` is the distance less the margin. Rows that share an impedance take it from `size`."""
    start, end = jnp.clip(solimp[:2], MIN_IMPEDANCE, MAX_IMPEDANCE)
    impedance = start + (end - start) * _ramp(jnp.abs(violation) if size is None else size, *solimp[2:])

    # A solref of mixed signs means nothing, and MuJoCo replaces it with the default.
    first, second = jnp.where((solref[0] > 0) == (solref[1] > 0), solref, jnp.array([0.02, 1], solref.dtype))
    standard = first > 0  # (time constant, damping ratio), not (-stiffness, -damping)
    time = jnp.maximum(first, 2 * system.opt.timestep) if system.topology.enabled("refsafe") else first
    time, ratio = jnp.where(standard, time, 1), jnp.where(standard, second, 1)
    stiffness = jnp.where(standard, 1 / (time * ratio) ** 2, -first) / end**2
    damping = jnp.where(standard, 2 / time, -second) / end
    push = -stiffness * impedance * violation
    return Softness(push=push, damping=damping, compliance=(1 - impedance) / impedance)


def _ramp(depth: Array, width: Array, midpoint: Array, power: Array) -> Array:
    """Rises from 0 to 1 over `width`, as two power curves that meet at `midpoint`."""
    flat = width <= TINY
    midpoint = jnp.clip(midpoint, MIN_IMPEDANCE, MAX_IMPEDANCE)
    x = jnp.minimum(depth / jnp.where(flat, 1, width), 1)
    early = x <= midpoint
    span = jnp.where(early, midpoint, 1 - midpoint)
    base = jnp.where(early, x, 1 - x) / span
    curve = jnp.where(base > 0, span * jnp.where(base > 0, base, 1) ** jnp.maximum(power, 1), 0)
    return jnp.where(flat, 0.5, jnp.where(early, curve, 1 - curve))


def row_stiffness(compliance: Array, invweight: Array) -> Array:
    """MuJoCo's D. The floor keeps the mass visible beside it in the Hessian, which matters in float32."""
    floor = 100 * jnp.finfo(compliance.dtype).eps
    return 1 / jnp.maximum(jnp.maximum(compliance, floor) * invweight, TINY)


def contact_surface(system: System, pair: GeomPair) -> tuple[Surface, Array]:
    """The parameters and the margin of a contact between two geoms."""
    tree, opt = system.topology, system.opt

    def of_geom(geom: Index) -> Surface:
        slide, spin, roll = system.geom_friction[geom]
        friction = jnp.stack([slide, slide, spin, roll, roll][: tree.condim - 1])
        return Surface(
            condim=tree.geom_condim[geom],
            friction=friction,
            solref=system.geom_solref[geom],
            solimp=system.geom_solimp[geom],
        )

    first, second = of_geom(pair.geom1), of_geom(pair.geom2)
    lead = tree.geom_priority[pair.geom1] - tree.geom_priority[pair.geom2]
    surface = choose(lead == 0, _mix(opt, first, second), choose(lead > 0, first, second))
    if len(tree.pair_dim):
        given = Surface(
            condim=tree.pair_dim,
            friction=system.pair_friction[:, : tree.condim - 1],
            solref=system.pair_solref,
            solimp=system.pair_solimp,
        )
        surface = choose(pair.explicit >= 0, row(given, jnp.maximum(pair.explicit, 0)), surface)
    if tree.override:
        surface = surface._replace(
            friction=opt.o_friction[: tree.condim - 1], solref=opt.o_solref, solimp=opt.o_solimp
        )
    surface = surface._replace(friction=jnp.maximum(surface.friction, MIN_FRICTION))
    return surface, pair_margin(system, pair)


def stickiness(system: System, pair: GeomPair) -> Array:
    """The force with which a contact can pull, in a model whose geoms have adhesion."""
    assert system.geom_adhesion is not None and system.pair_adhesion is not None
    lead = system.topology.geom_priority[pair.geom1] - system.topology.geom_priority[pair.geom2]
    first, second = system.geom_adhesion[pair.geom1], system.geom_adhesion[pair.geom2]
    mixed = jnp.where(lead >= 0, first, 0) + jnp.where(lead <= 0, second, 0)
    if not len(system.pair_adhesion):
        return mixed
    return jnp.where(pair.explicit >= 0, system.pair_adhesion[jnp.maximum(pair.explicit, 0)], mixed)


def _mix(opt: Options, a: Surface, b: Surface) -> Surface:
    if opt.fricmix == "geometric":
        friction = jnp.sqrt(jnp.maximum(a.friction * b.friction, MIN_FRICTION**2))
    else:
        friction = (jnp.maximum if opt.fricmix == "max" else jnp.minimum)(a.friction, b.friction)
    solimp = (a.solimp + b.solimp) / 2
    if opt.solmix == "series":
        solref = _series_solref(a.solref, b.solref)
        solimp = jnp.concatenate([_harmonic_mean(a.solimp[:2], b.solimp[:2]), solimp[2:]])
    else:
        standard = (a.solref[0] > 0) & (b.solref[0] > 0)
        solref = jnp.where(standard, (a.solref + b.solref) / 2, jnp.minimum(a.solref, b.solref))
    return Surface(condim=jnp.maximum(a.condim, b.condim), friction=friction, solref=solref, solimp=solimp)


def _harmonic_mean(a: Array, b: Array) -> Array:
    return 2 * a * b / jnp.maximum(a + b, TINY)


def _series_solref(a: Array, b: Array) -> Array:
    """Two spring-dampers in series, scaled so that equal surfaces keep their parameters."""

    def spring_damper(solref: Array) -> tuple[Array, Array]:
        time, ratio = jnp.where(solref[0] > 0, solref, 1)
        return choose(solref[0] > 0, (1 / (time * ratio) ** 2, 2 / time), (-solref[0], -solref[1]))

    (ka, ba), (kb, bb) = spring_damper(a), spring_damper(b)
    springs = (ka > 0) & (kb > 0)
    dampers = jnp.where(ka > 0, bb, jnp.where(kb > 0, ba, _harmonic_mean(ba, bb)))
    ka, kb = jnp.where(springs, ka, 1), jnp.where(springs, kb, 1)
    stiffness = _harmonic_mean(ka, kb)
    ratio = (kb * ba / jnp.sqrt(ka) + ka * bb / jnp.sqrt(kb)) / (2 * (ka + kb))
    damping = 2 * jnp.sqrt(stiffness) * ratio
    direct = -jnp.stack([jnp.where(springs, stiffness, 0), jnp.where(springs, damping, dampers)])
    standard = jnp.stack([2 / jnp.maximum(damping, TINY), ratio])
    return jnp.where((a[0] > 0) & (b[0] > 0), standard, direct)
