"""Starting positions and sizes. These run on the host and return NumPy arrays."""

import contextlib
import hashlib
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from pallas_sim import checks, kernels
from pallas_sim.geometry.digits import in_two_parts
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.walls.shapes import Plane, Wall
from pallas_sim.geometry.walls.tables import clearance
from pallas_sim.health import overflows
from pallas_sim.kernels import builtin_kernel, disk_cache
from pallas_sim.particles.fire import minimize
from pallas_sim.particles.flows.sizes import check_sizes, radii_at
from pallas_sim.particles.laws import Contact, Law
from pallas_sim.particles.measurement.contact_list import contacts
from pallas_sim.particles.model import prescribed_motion
from pallas_sim.particles.model.types import State, System
from pallas_sim.particles.setup.create import Numbers, make_state, make_system

MOST_GRAINS = 10**8
_HALF = 0.5
# The sides of a cell, in distances between nearest sites, and the sites within it, in fractions of those.
_LATTICES = {
    "square": ((1, 1), [(0, 0)]),
    "hexagonal": ((1, 3**0.5), [(0, 0), (_HALF, _HALF)]),
    "cubic": ((1, 1, 1), [(0, 0, 0)]),
    "bcc": ((2 / 3**0.5,) * 3, [(0, 0, 0), (_HALF, _HALF, _HALF)]),
    "fcc": ((2**0.5,) * 3, [(0, 0, 0), (_HALF, _HALF, 0), (_HALF, 0, _HALF), (0, _HALF, _HALF)]),
    "hcp": (
        (1, 3**0.5, (8 / 3) ** 0.5),
        [(0, 0, 0), (_HALF, _HALF, 0), (0, 1 / 3, _HALF), (_HALF, 5 / 6, _HALF)],
    ),
}
_SWELLING = 1.004  # grains are pushed apart at this size, so that they need not come to rest exactly
_ROUNDS, _ROUND = 30, 200  # of FIRE, and the steps in each


def _floats(name: str, value: Numbers) -> np.ndarray:
    checks.require_real(name, value)
    checks.require_not_flags(name, value)
    return np.asarray(value, float)


def _region(box_anchor: Numbers, box_length: Numbers) -> tuple[np.ndarray, np.ndarray]:
    anchor, length = _floats("box_anchor", box_anchor), _floats("box_length", box_length)
    if length.shape not in ((2,), (3,)):
        raise ValueError(f"box_length has shape {length.shape}; give one side for each of 2 or 3 axes")
    checks.require_shape("box_anchor", anchor, length.shape, "it is the box's lowest corner")
    checks.require("box_anchor", anchor)
    checks.require("box_length", length, *checks.POSITIVE)
    return anchor, length


def lattice(box_anchor: Numbers, box_length: Numbers, spacing: float, kind: str | None = None) -> np.ndarray:
    """The sites of a lattice that fills a box, half a spacing clear of its faces.

    Args:
        box_anchor: (dim,) the box's lowest corner, in m.
        box_length: (dim,) its sides, in m.
        spacing: between nearest sites, in m.
        kind: "square" or "hexagonal" in 2D, and "cubic", "bcc", "fcc" or "hcp" in 3D; by default the first.

    Returns:
        (n, dim) positions in float64, from the bottom up along the last axis.
    """
    anchor, length = _region(box_anchor, box_length)
    checks.require_positive_number("spacing", spacing)
    kinds = [name for name, (cell, _) in _LATTICES.items() if len(cell) == len(length)]
    if (kind := kind or kinds[0]) not in kinds:
        raise ValueError(f"kind is {kind!r}; in {len(length)}D choose one of {', '.join(map(repr, kinds))}")
    cell, basis = spacing * np.array(_LATTICES[kind][0]), np.array(_LATTICES[kind][1])
    counts = np.ceil(length / cell)
    if counts.prod() * len(basis) > MOST_GRAINS:
        raise ValueError(
            f"a spacing of {spacing:g} gives over {MOST_GRAINS:,} sites in this box; check its units"
        )
    corners = np.indices(counts.astype(int)).reshape(len(cell), -1).T
    sites = ((corners[:, None] + basis) * cell).reshape(-1, len(cell))
    sites = sites[(sites <= length - spacing * (1 - 1e-9)).all(1)]
    return anchor + spacing / 2 + sites[np.lexsort(sites.T)]


def sample_radii(
    count: int,
    rad: Numbers,
    shares: Numbers | None = None,
    *,
    by: str = "number",
    dim: int = 3,
    seed: int = 0,
) -> np.ndarray:
    """Radii in random order, which follow a size distribution as closely as so many can.

    Args:
        count: how many.
        rad: in m. With a share for each, these are the only sizes. With one share fewer, they are the
            ascending edges of bins, as from sieves.
        shares: of each size or bin, in any units; by default an equal one for each bin.
        by: whether the shares are of "number" or of "mass". Within a bin, that quantity is spread evenly.
        dim: 3, or 2 for discs, whose mass goes with their area.
        seed: of the order.

    Returns:
        (count,) radii, in m.
    """
    checks.require_count("count", count, 0)
    sizes = np.atleast_1d(_floats("rad", rad))
    shares = np.ones(max(1, len(sizes) - 1)) if shares is None else np.atleast_1d(_floats("shares", shares))
    if by not in ("number", "mass") or dim not in (2, 3):
        raise ValueError(f"by is {by!r} and dim is {dim!r}; choose 'number' or 'mass', and 2 or 3")
    if count > MOST_GRAINS:
        raise ValueError(f"count is {count:,}; ask for at most {MOST_GRAINS:,} grains")
    check_sizes(sizes, shares)
    radii = radii_at((np.arange(count) + 0.5) / max(count, 1), sizes, shares, by, dim)
    return np.random.default_rng(seed).permutation(radii)


def _spring(contact: Contact, _: None) -> Array:
    return contact.mass * contact.overlap * contact.normal  # every pair has the same period


_clearance = builtin_kernel(clearance, (None, 0))


@jax.jit
def _clearances(system: System, r: Twofold) -> Array:
    clock = prescribed_motion.started(len(system.walls), len(system.periodic), system.dt.dtype, seed=0)
    start = prescribed_motion.prepared(system, clock)
    return _clearance(prescribed_motion.present(start, clock).walls, r)


def clearances(system: System, r: np.ndarray) -> np.ndarray:
    """From each point to the nearest wall; negative inside a solid."""
    if not system.walls or not len(r):
        return np.full(len(r), np.inf)
    return np.asarray(_clearances(system, in_two_parts("r", r, system.dt.dtype)))


def random_packing(
    box_anchor: Numbers,
    box_length: Numbers,
    rad: Numbers,
    periodic: bool | Sequence[bool] = False,
    walls: Sequence[Wall] = (),
    *,
    seed: int = 0,
) -> np.ndarray:
    """Random positions in a box at which grains overlap neither each other nor any wall.

    They are scattered and then pushed apart, which reaches a packing fraction of about 0.6, or 0.8 in 2D.

    Args:
        box_anchor: (dim,) the box's lowest corner, in m.
        box_length: (dim,) its sides, in m.
        rad: (n,) radii in m, as from `sample_radii`.
        periodic: one flag for all axes, or one for each. Along the others the grains stay whole in the box.
        walls: any that the grains must keep clear of.
        seed: of the scattering.

    Returns:
        (n, dim) positions in float64.
    """
    anchor, length = _region(box_anchor, box_length)
    rad = _floats("rad", rad)
    checks.require_shape("rad", rad, (rad.size,), "give one radius for each grain, as from sample_radii")
    checks.require("rad", rad, *checks.POSITIVE)
    dim = len(length)
    fraction = (np.pi * rad**dim * (4 / 3 if dim == 3 else 1)).sum() / length.prod()
    too_dense = (
        f"these {len(rad):,} grains, which take up {fraction:.3g} of the box, do not fit without overlap; "
    )
    too_dense += "use fewer or smaller grains, or a larger box"
    if fraction > 0.92:
        raise ValueError(too_dense)
    if not len(rad):
        return np.zeros((0, dim))
    walls = [
        wall._at_rest().replace(fields=None) if isinstance(wall, Wall) else wall
        for wall in ([walls] if isinstance(walls, Wall) else walls)
    ]
    system = make_system(0.15, anchor, length, Law(_spring), periodic, walls=walls)
    sides = [(anchor, 1), (anchor + length, -1)]
    lids = [
        Plane(corner, sign * axis)
        for corner, sign in sides
        for axis, wraps in zip(np.eye(dim), system.periodic)
        if not wraps
    ]
    system = system.replace(walls=[*(wall.replace(material=0) for wall in system.walls), *lids])
    rng = np.random.default_rng(seed)
    key = _key(system, rad, rng)
    with contextlib.suppress(disk_cache.Absent):
        return np.frombuffer(disk_cache.read(key)).reshape(-1, dim).copy()
    r = _pushed_apart(system, rad, rng)
    if r is None:
        raise ValueError(too_dense)
    disk_cache.write(key, r.tobytes())
    return r


def _key(system: System, rad: np.ndarray, rng: np.random.Generator) -> str:
    """A packing takes longer than a short run, so it is kept on disk, under all that decides it."""
    leaves, structure = kernels.flatten(system)
    arrays = map(np.asarray, (rad, *leaves))
    numbers = [(x.shape, x.dtype.name, hashlib.sha256(x.tobytes()).hexdigest()) for x in arrays]
    machine = kernels.host_processor(), kernels.described_devices(), kernels.requested_backend("auto")
    return kernels.key_of(
        "packing", numbers, kernels.fingerprint(structure), rng.bit_generator.state, machine
    )


def _pushed_apart(system: System, rad: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
    mass = (rad / rad.mean()) ** len(system.periodic)
    state = make_state(system, _scattered(system, len(rad), rad.min() / 2, rng), _SWELLING * rad, mass)
    for _ in range(_ROUNDS):
        state = _relaxed(state, system)
        found = contacts(state, system)
        swelling = (_SWELLING - 1) * (rad[found.i] + np.where(found.j < 0, 0, rad[found.j]))
        deep = ~(found.overlap < 0.9 * swelling)
        r = np.array(state._precise("r").on_host(), np.float64)
        if not deep.any():
            return r
        if len(wedged := _wedged(np.asarray(found.i[deep]), np.asarray(found.j[deep]))):
            r[wedged] = _scattered(system, len(wedged), rad[wedged].max(), rng)
            state = make_state(system, r, _SWELLING * rad, mass)
    return None


def _wedged(i: np.ndarray, j: np.ndarray) -> np.ndarray:
    """The grains that several walls press and no grain does: they are in a gap that is too narrow."""
    at_walls, walls = np.unique(i[j < 0], return_counts=True)
    return np.setdiff1d(at_walls[walls > 1], [i[j >= 0], j[j >= 0]])


def _scattered(system: System, count: int, room: float, rng: np.random.Generator) -> np.ndarray:
    """Uniformly random points, each on the grains' side of every wall and further than `room` from it."""
    anchor, length = (system._precise(name).on_host() for name in ("box_anchor", "box_length"))
    found = np.zeros((0, len(length)))
    for _ in range(1000):
        r = anchor + length * rng.random((max(count, 1000), len(length)))
        found = np.concatenate([found, r[clearances(system, r) > room]])
        if len(found) >= count:
            return found[:count]
    raise ValueError(
        "the walls leave no room for grains in this box; check the box, and which side each wall faces"
    )


def _relaxed(state: State, system: System) -> State:
    while True:
        after = minimize(state, system, _ROUND, 0.0)
        if not (needed := {buffer.option: room for buffer, room in overflows(after)}):
            return after
        state = state._with_room(needed)
