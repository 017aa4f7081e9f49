"""How long a time step the stiffest contact of a scene allows. All of this runs on the host, in NumPy."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim import checks
from pallas_sim.geometry.vectors import spin_shape
from pallas_sim.particles.flows import regions, sizes
from pallas_sim.particles.integrate.consistency import check_kinds, material_count
from pallas_sim.particles.laws import JKR, BuiltIn, Contact, Hooke, history_size, respond
from pallas_sim.particles.laws.base import INERTIA
from pallas_sim.particles.laws.cohesion import Adhesive
from pallas_sim.particles.laws.elastic import Elastic, pushing_damping_ratio
from pallas_sim.particles.model.types import State, System

_STEPS = 30  # per contact, without damping
# Damping makes the error first order. So many steps per unit of -ln e keep the restitution within 1%.
_DAMPED_STEPS = {"linear": 300, "hertz": 100}
_TOO_FEW = 6  # a dense packing becomes unstable at about half of this
_LEAST_OVERLAP = 1e-3  # of the radius, assumed for a scene at rest
_CONDUCTING, _WIDEST_PATCH = 12, 0.3  # contacts of a grain, and the radius of each over the grain's


class _Grains(NamedTuple):
    """Those that move."""

    r: np.ndarray
    v: np.ndarray
    rad: np.ndarray
    mass: np.ndarray


def suggest_dt(
    state: State, system: System, *, speed: float | None = None, steps: float | None = None
) -> float:
    """A time step that resolves the scene's briefest contact, or its stiffest bond.

    With `conduction` it is also short enough for that, which alone decides if all grains are frozen.
    It reads values on the host, so call it outside `jit`.

    Args:
        state: the grains. Those that the system's sources will add count too.
        system: their `System`. Its own `dt` plays no part.
        speed: of the fastest impact, in m/s; by default from the grains' speeds, their fall, the walls and
            the bath.
        steps: per contact; by default 30, or as many more as keep the restitution within 1%.

    Returns:
        The time step, in s.
    """
    check_kinds(state, system)
    checks.on_host("suggest_dt", state, system)
    for name, value in (("speed", speed), ("steps", steps)):
        if value is not None:
            checks.require_positive_number(name, value)
    state = _with_all_to_come(state, system)
    grains, system = _on_host(state, system)
    thermal = _conduction_step(state, system)
    if not len(grains.rad) and thermal < np.inf:
        return thermal
    if not len(grains.rad):
        raise ValueError(
            "the state has no grain that moves, so any time step will do; give it the grains to come"
        )
    duration, damping = _contact(grains, system, _impact_speed(grains, system) if speed is None else speed)
    kind = "linear" if isinstance(system.law, Hooke) else "hertz"
    contact = duration / (steps or max(_STEPS, _DAMPED_STEPS[kind] * damping))
    return float(min(contact, thermal, _bond_duration(state, system) / (steps or _STEPS)))


def warn_of_long_steps(state: State, system: System) -> None:
    """For a built-in law, where the values are known."""
    if not isinstance(system.law, BuiltIn) or checks.is_traced(state, system):
        return
    grains, system = _on_host(_with_all_to_come(state, system), system)
    if not len(grains.rad):
        return
    duration, damping = _contact(grains, system, _impact_speed(grains, system))
    duration /= max(1, damping / 3)  # a dashpot can be faster than the spring
    duration = min(duration, _bond_duration(state, system))
    if duration < _TOO_FEW * system.dt:
        warnings.warn(
            f"dt is {system.dt:.3g}, too large for the stiffness: the briefest contact lasts {duration:.3g}, "
            f"or {duration / system.dt:.2g} steps, so results will be wrong or blow up; use "
            f"dt={duration / _STEPS:.2g} or less, as particles.suggest_dt advises, or a softer law",
            stacklevel=3,
        )


def warn_of_thin_sinks(state: State, system: System) -> None:
    """A sink sees only where grains are when it acts, so a fast one could pass it unseen."""
    if not system.sinks or checks.is_traced(state, system):
        return
    speed = impact_speed(_with_all_to_come(state, system), system)
    for k, sink in enumerate(system.sinks):
        depth = float(regions.narrowest(sink.region)) if getattr(sink.region, "inside", False) else np.inf
        if (travel := speed * float(system.dt) * sink.every) > depth:
            warnings.warn(
                f"sinks[{k}] is {depth:.3g} deep, but a grain may travel {travel:.3g} in the {sink.every} "
                f"steps before it acts again, and so pass it; deepen it, or give it `every` = "
                f"{max(1, int(sink.every * depth / travel))}",
                stacklevel=3,
            )


def impact_speed(state: State, system: System) -> float:
    """Of the fastest impact that is to be expected; zero if no grain can move."""
    grains, system = _on_host(state, system)
    return _impact_speed(grains, system) if len(grains.rad) else 0.0


def _with_all_to_come(state: State, system: System) -> State:
    """Not a state to step, but one to choose the time step by."""
    if not system.sources:
        return state
    count, dim = state.r.shape
    own = {name: np.asarray(getattr(state, name)) for name in ("r", "v", "rad", "mass", "frozen")}
    own["active"] = np.ones(count, bool) if state.active is None else np.asarray(state.active)
    own["material"] = np.zeros(count, int) if state.material is None else np.asarray(state.material)
    parts = [own]
    for source in system.sources:
        kinds, (middle, half) = jax.device_get((sizes.sample(source, dim), regions.bounds(source.region)))
        v, spread, material = (
            0 if x is None else np.asarray(x) for x in (source.v, source.v_spread, source.material)
        )
        new = {"rad": kinds.rad.ravel(), "mass": kinds.mass.ravel()}
        alike = {
            "v": np.abs(v) + np.full(dim, 3 * spread),
            "frozen": False,
            "active": True,
            "material": material,
        }
        for corner in (middle - half, middle + half):
            rest = {name: np.repeat([x], kinds.rad.size, 0) for name, x in (alike | {"r": corner}).items()}
            parts.append(new | rest)
    joined: dict[str, Any] = {name: np.concatenate([part[name] for part in parts]) for name in own}
    return dataclasses.replace(state, **joined)  # type: ignore[type-var]


def _on_host(state: State, system: System) -> tuple[_Grains, Any]:
    moves = ~np.asarray(state.frozen) & (True if state.active is None else np.asarray(state.active))
    grains = _Grains(*(np.asarray(getattr(state, name), float)[moves] for name in _Grains._fields))
    if isinstance(system.law, BuiltIn) and material_count(system):
        # Only pairs that can meet count: a wall's material may be as good as rigid.
        material = np.zeros(len(moves), int) if state.material is None else np.asarray(state.material)
        others = np.unique([*np.unique(material), *(wall.material for wall in system.walls)]).astype(int)
        pairs = np.ix_(np.unique(material[moves]), others)
        tables = jax.tree.map(np.asarray, _mixed(system.law))
        system = dataclasses.replace(system, law=jax.tree.map(lambda x: x[pairs] if x.ndim else x, tables))  # type: ignore[type-var]
    return grains, jax.tree.map(np.asarray, system)


_mixed = jax.jit(lambda law: law._mixed())


def _fastest_point(wall: Any, box: np.ndarray) -> float:
    """The speed of a wall's surface within a box of these sides, at most."""
    rates = [motion._fastest(len(box)) for motion in wall._motions]
    linear = [wall.velocity, wall.surface_velocity, wall.max_speed, *(x[: len(box)] for x in rates)]
    angular = [wall.omega, wall.surface_omega, *(x[len(box) :] for x in rates)]
    speed, spin = (sum(np.linalg.norm(x) for x in given if x is not None) for given in (linear, angular))
    return float(speed + spin * np.linalg.norm(box) / 2)


def _impact_speed(grains: _Grains, system: Any) -> float:
    """The closing speed of two grains that each have all the energy that one could gain."""
    box = np.stack([system.box_anchor, system.box_anchor + system.box_length])
    fall = np.ptp(np.concatenate([grains.r, box]), axis=0) @ np.abs(system.gravity)
    heat = 0 if system.thermostat is None else 9 * system.thermostat.temperature / grains.mass.min()
    spread = grains.v.copy()
    if system.shear_rate is not None:
        spread[:, 0] -= system.shear_rate * (grains.r[:, 1] - box[:, 1].mean())
    speed = 2 * np.sqrt((spread**2).sum(1).max() + heat) + np.sqrt(2 * fall)
    rates = [np.abs(rate).max() for rate in (system.shear_rate, system.strain_rate) if rate is not None]
    sweeps = [_fastest_point(wall, np.asarray(system.box_length)) for wall in system.walls]
    return float(speed + max(sweeps, default=0) + 4 * sum(rates) * grains.rad.max())


def _contact(grains: _Grains, system: Any, speed: float) -> tuple[float, float]:
    """The duration of the briefest impact, of a grain with its like or with a wall, and its -ln e."""
    law, rad, mass = system.law, grains.rad / 2, grains.mass / 2
    restitution = getattr(law, "restitution", None)
    damping = 0.0 if restitution is None else -np.log(np.min(restitution))
    if isinstance(law, Hooke):
        # Sliding is the faster motion if its spring is stiff, because it also turns the grain.
        stiffness = max(np.max(law.kn), np.max(law.kt) * (1 + 1 / INERTIA[len(system.periodic)]))
        duration = np.pi * np.sqrt(mass.min() / stiffness)
        drag = (
            max(np.max(law.gamma_n), np.max(law.gamma_t)) * np.pi * np.sqrt(mass.min() / np.max(law.kn)) / 2
        )
        return duration, damping + drag
    if isinstance(law, Elastic):
        damping = np.pi * float(pushing_damping_ratio(np.min(restitution)))  # type: ignore[arg-type]
        modulus = float(law._moduli()[0].max())
        overlap = np.maximum(
            (15 * mass * speed**2 / (16 * modulus * np.sqrt(rad))) ** 0.4, 2 * _LEAST_OVERLAP * rad
        )
        if isinstance(law, Adhesive):  # at rest, adhesion alone presses the grains together
            pull = (18 if isinstance(law, JKR) else 4) * np.pi * np.max(law.surface_energy) * rad
            overlap = np.maximum(overlap, (0.75 * pull / (modulus * np.sqrt(rad))) ** (2 / 3))
        return (2.9433 * np.sqrt(15 * mass / (16 * modulus * np.sqrt(rad * overlap)))).min(), damping
    if isinstance(law, BuiltIn):
        u = (1 + np.sqrt(mass * speed**2 / 2 / law.epsilon.max())) / 2  # type: ignore[attr-defined]  # (sigma / r)^6 when closest
        stiffness = 24 * law.epsilon.max() * (26 * u - 7) * u ** (4 / 3) / (4 * rad) ** 2  # type: ignore[attr-defined]
        return np.pi * np.sqrt(mass / stiffness).min(), 0.0
    return min(_probed(law, rad[k], mass[k], speed, system) for k in {rad.argmin(), mass.argmin()}), 0.0


def _probed(law: Any, rad: float, mass: float, speed: float, system: System) -> float:
    """For a user's law: half the period of its stiffest slope, up to the overlap that stops the impact."""
    dim, overlaps = len(system.periodic), 2 * rad * np.geomspace(1e-5, 1, 200)
    normal, dtype = jnp.eye(dim)[0], jnp.result_type(float)

    def push(overlap: Array) -> Array:
        zero = jnp.zeros_like(overlap)
        contact = Contact(
            normal=normal,
            overlap=overlap,
            normal_speed=zero,
            slip=jnp.zeros_like(normal),
            rad=zero + rad,
            mass=zero + mass,
            history=jnp.zeros(history_size(law, dim, dtype, system.fields) or dim),
            dt=zero,
            distance=4 * rad - overlap,
            spin=jnp.zeros(spin_shape(dim)),
            fields=system.fields or {},
            other_fields=system.fields or {},
            own_rad=zero + 2 * rad,
            own_mass=zero + 2 * mass,
        )
        return respond(law, contact).force[0]

    force = np.asarray(jax.jit(jax.vmap(push))(jnp.asarray(overlaps)), float)
    energy = np.cumsum(np.diff(overlaps) * (force[1:] + force[:-1]) / 2)
    reached = (np.maximum.accumulate(energy) <= mass * speed**2 / 2) | (
        overlaps[1:] <= 2 * _LEAST_OVERLAP * rad
    )
    stiffness = (np.diff(force) / np.diff(overlaps))[reached].max()
    if not stiffness > 0:
        raise ValueError(
            "the law's force does not grow with the overlap, so it has no stiffness to choose dt by"
        )
    return np.pi * np.sqrt(mass / stiffness)


def _conduction_step(state: State, system: Any) -> float:
    """So short that no grain overshoots its neighbours' temperatures, even if pressed by many."""
    if system.conduction is None or not len(state.r):
        return np.inf
    conductivities, capacities = (np.atleast_1d(x) for x in vars(system.conduction).values())
    material = np.zeros(len(state.r), int) if state.material is None else np.asarray(state.material)
    own, capacity = (x[np.minimum(material, len(x) - 1)].astype(float) for x in (conductivities, capacities))
    conductance = _CONDUCTING * 4 * own * _WIDEST_PATCH * np.asarray(state.rad)  # to a perfect conductor
    present = True if state.active is None else np.asarray(state.active)
    with np.errstate(divide="ignore"):
        return float(np.min(np.asarray(state.mass) * capacity / conductance, where=present, initial=np.inf))


def _bond_duration(state: State, system: Any) -> float:
    """Half the period of the stiffest bond, which may be that of stretching, shear or twist."""
    if state.bonds is None or system.bond is None:
        return np.inf
    pairs, bond = np.asarray(state.bonds.pairs), system.bond
    rad, mass = (np.asarray(x, float)[pairs].min(1) for x in (state.rad, state.mass))
    stiffness = bond.young * np.pi * (bond.radius * rad) ** 2 / np.asarray(state.bonds.length)
    stiffness *= max(1, max(3.5, 1.25 * bond.radius**2) / (2 * (1 + bond.poisson)), 0.625 * bond.radius**2)
    return float((np.pi * np.sqrt(mass / 2 / stiffness)).min(initial=np.inf) / (1 + bond.damping))
