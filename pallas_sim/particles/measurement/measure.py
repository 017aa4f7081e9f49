"""Energies, stress, loads on walls, packing fraction and profiles. All work under jit, vmap and grad."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.vectors import ratio
from pallas_sim.kernels import builtin_kernel, row
from pallas_sim.particles import checks
from pallas_sim.particles.forces import clumps
from pallas_sim.particles.laws.base import INERTIA
from pallas_sim.particles.measurement.contact_sums import Survey, survey
from pallas_sim.particles.model import periodic_box, prescribed_motion
from pallas_sim.particles.model.types import State, System
from pallas_sim.pytree import Struct


class Energies(Struct):
    kinetic: Array  # of the grains' centres
    rotational: Array  # of the grains about their centres
    potential: Array  # in contacts, with their springs of friction, and in bonds
    gravitational: Array  # zero at the origin

    @property
    def total(self) -> Array:
        return self.kinetic + self.rotational + self.potential + self.gravitational


class WallLoads(Struct):
    """What the grains do to each wall."""

    force: Array  # (walls, d)
    torque: Array  # (walls, 3), or (walls,) in 2D, about the pivot
    pivot: Array  # (walls, d) where that now is
    orientation: Array  # (walls, 4) quaternions (w, x, y, z) of the rotation since the state was made


class Profile(Struct):
    """Averages over slabs across one axis."""

    position: Array  # (bins,) of their middles
    count: Array  # (bins,) of the centres in each
    packing_fraction: Array  # (bins,) with each grain cut exactly at the slabs' faces
    velocity: Array  # (bins, d) weighted by mass
    temperature: Array  # (bins,) the mean of m |v - velocity|^2 / d
    stress: Array  # (bins, d, d)


def box(state: State, system: System) -> tuple[Array, Array]:
    """The box's lowest corner and its sides, as `strain_rate` has left them."""
    return prescribed_motion.box(system, state.clock)


def _present(state: State) -> Array:
    return jnp.ones_like(state.frozen) if state.active is None else state.active


def _moving_mass(state: State) -> Array:
    return jnp.where(_present(state) & ~state.frozen, state.mass, 0)


def _volume(state: State, system: System, volume: Any) -> Array:
    if volume is not None:
        return volume
    return jnp.prod(box(state, system)[1])


@jax.jit
def energies(state: State, system: System) -> Energies:
    """Of the whole scene. For a law of your own, the potential is the work of its normal force at rest."""
    mass, dim = _moving_mass(state), state.r.shape[-1]
    potential, spin2 = (
        survey(state, system).sums().energy.sum(),
        (state.omega.reshape(len(mass), -1) ** 2).sum(1),
    )
    return Energies(
        (mass * (state.v**2).sum(1)).sum() / 2,
        (INERTIA[dim] * mass * state.rad**2 * spin2).sum() / 2,
        potential,
        -(mass[:, None] * state.r * system.gravity[None]).sum(),
    )


@jax.jit
def wall_loads(state: State, system: System) -> WallLoads:
    """The force and torque on each of `system.walls`, in their order, and where each is."""
    found = survey(state, system)
    sums, turn = found.sums(), state.clock.moved.turn
    pivot = found.system.walls.pivot if system.walls else state.clock.moved.shift
    return WallLoads(sums.wall_force.sum(0), sums.wall_torque.sum(0), pivot, turn)


def _solid(rad: Array, dim: int) -> Array:
    return 4 / 3 * np.pi * rad**3 if dim == 3 else np.pi * rad**2


@jax.jit
def packing_fraction(state: State, system: System, volume: Any = None) -> Array:
    """The grains' volume, with overlaps counted twice, over that of the box or over `volume`."""
    solid = jnp.where(_present(state), _solid(state.rad, state.r.shape[-1]), 0)
    return solid.sum() / _volume(state, system, volume)


def _peculiar(state: State, found: Survey) -> Array:
    """Velocities less any imposed shear flow. A clump's grains all get that of its centre."""
    r, v, flow = state.r, state.v, jax.vmap(periodic_box.streaming, (0, None))
    if bodies := clumps.refreshed(state, found.system):
        r, v = (jnp.where(bodies.of[:, None] < 0, x, y[bodies.of]) for x, y in ((r, bodies.r), (v, bodies.v)))
    return v - flow(r, found.system)


@jax.jit
def stress(state: State, system: System, volume: Any = None) -> Array:
    """The mean stress (d, d), positive in compression, over the box or over `volume`.

    It sums force times arm over contacts and bonds, and m v v for velocities about the mean flow.
    """
    found, mass = survey(state, system), _moving_mass(state)
    v = _peculiar(state, found)
    v -= ratio((mass[:, None] * v).sum(0, keepdims=True), mass.sum())
    total = found.sums().virial + mass[:, None, None] * v[:, :, None] * v[:, None]
    return total.sum(0) / _volume(state, system, volume)


def _solid_below(height: Array, rad: Array, dim: int) -> Array:
    """Of a grain, below a plane so high above its centre."""
    cut = jnp.abs(height) < rad
    u = jnp.where(cut, height / rad, 0)
    share = u * (3 - u * u) / 4 if dim == 3 else (jnp.arcsin(u) + u * jnp.sqrt(1 - u * u)) / np.pi
    return _solid(rad, dim) * jnp.where(cut, 0.5 + share, height > 0)


def _slab(low: Array, high: Array, rows: dict[str, Array], period: Array) -> dict[str, Array]:
    """One slab's sums, over the grains in a fixed order."""
    count, dim = rows["v"].shape

    def add(k: Array, total: Any) -> Any:
        own = row(rows, k)
        x, mass = own["x"], own["mass"]
        images = [x, x - period, x + period]
        parts = [
            _solid_below(high - y, own["rad"], dim) - _solid_below(low - y, own["rad"], dim) for y in images
        ]
        solid = parts[0] + jnp.where(period > 0, parts[1] + parts[2], 0)
        terms = {"count": jnp.ones_like(x), "moving": jnp.sign(mass), "mass": mass, "virial": own["virial"]}
        terms |= {"momentum": mass * own["v"], "drift": mass * own["peculiar"]}
        terms |= {"flux": mass * jnp.outer(own["peculiar"], own["peculiar"])}
        terms = jax.tree.map(lambda term: jnp.where((x >= low) & (x < high), term, 0), terms) | {
            "solid": solid
        }
        return jax.tree.map(lambda sum_, term: sum_ + jnp.where(own["present"], term, 0), total, terms)

    shapes = dict.fromkeys(("count", "moving", "mass", "solid"), ()) | dict.fromkeys(
        ("momentum", "drift"), (dim,)
    )
    shapes |= dict.fromkeys(("virial", "flux"), (dim, dim))  # type: ignore[arg-type]
    return lax.fori_loop(0, count, add, {name: jnp.zeros(shape, low.dtype) for name, shape in shapes.items()})


_slabs = builtin_kernel(_slab, (0, 0, None, None))


def profile(state: State, system: System, axis: int = -1, bins: int = 20, bounds: Any = None) -> Profile:
    """Averages over `bins` equal slabs along `axis`, across the box or within `bounds`."""
    dim = len(system.periodic)
    checks.require_count("bins", bins)
    if not isinstance(axis, int | np.integer) or not -dim <= axis < dim:
        raise ValueError(f"axis is {axis!r} but must be from 0 to {dim - 1}")
    if bounds is not None:
        bounds = checks.numbers("bounds", bounds, state.r.dtype)
        checks.require_shape("bounds", bounds, (2,), "it is (lower, upper)")
        checks.require("bounds[1] - bounds[0]", bounds[1] - bounds[0], *checks.POSITIVE)
    return _profile(state, system, int(axis), int(bins), bounds)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _profile(state: State, system: System, axis: int, bins: int, bounds: Any) -> Profile:
    found, mass = survey(state, system), _moving_mass(state)
    now, peculiar = found.system, _peculiar(state, found)
    r, v = jax.vmap(periodic_box.wrap, (0, 0, None))(state.r, state.v, now)
    low, high = (now.box_anchor[axis], (now.box_anchor + now.box_length)[axis]) if bounds is None else bounds
    edges = jnp.linspace(low, high, bins + 1, dtype=r.dtype)
    rows = {"x": r[:, axis], "v": v, "rad": state.rad, "mass": mass, "virial": found.sums().virial}
    # Without the mean flow, the difference of squares below loses fewer digits.
    rows["peculiar"] = peculiar - ratio((mass[:, None] * peculiar).sum(0, keepdims=True), mass.sum())
    sums = _slabs(edges[:-1], edges[1:], rows | {"present": _present(state)}, periodic_box.period(now)[axis])
    volume = jnp.prod(now.box_length) / now.box_length[axis] * (high - low) / bins
    flux = sums["flux"] - ratio(
        sums["drift"][:, :, None] * sums["drift"][:, None], sums["mass"][:, None, None]
    )
    return Profile(
        (edges[:-1] + edges[1:]) / 2,
        sums["count"].astype(jnp.int32),
        sums["solid"] / volume,
        ratio(sums["momentum"], sums["mass"][:, None]),
        ratio(jnp.trace(flux, axis1=1, axis2=2), r.shape[1] * sums["moving"]),
        (sums["virial"] + flux) / volume,
    )
