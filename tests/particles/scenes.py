"""Random scenes, and an independent NumPy account of who touches whom."""

import numpy as np

from pallas_sim import particles, unpack

ROUGH = particles.Hooke(kn=2000.0, kt=600.0, gamma_n=3.0, gamma_t=1.0, friction=0.4)


def random_scene(seed, box, periodic, search="auto", count=150, law=ROUGH, spread=1.0, **options):
    """Overlapping grains of mixed sizes, moving and spinning, one in ten frozen."""
    rng, dim = np.random.default_rng(seed), len(box)
    anchor = rng.uniform(-5, 5, dim)
    system = particles.make_system(2e-3, anchor, box, law, periodic, search=search, **options)
    r = anchor + np.array(box) * rng.uniform(0.5 - spread / 2, 0.5 + spread / 2, (count, dim))
    rad, v = rng.uniform(0.15, 0.4, count), rng.normal(size=(count, dim))
    omega = rng.normal(size=(count, 3) if dim == 3 else count)
    state = particles.make_state(
        system, r, rad, 20 * rad**dim, v, omega, rng.random(count) < 0.1, capacity=40
    )
    return state, system


def offsets(state, system):
    """(n, n, d), from the nearest image of j to i."""
    r, length = particles.positions(state), np.asarray(system.box_length, float)
    offset = r[:, None] - r[None]
    if system.shear_rate is not None:
        slide = float(system.shear_rate * state.time) * length[1]
        offset[..., 0] -= slide * np.round(offset[..., 1] / length[1])
    return offset - np.where(system.periodic, length * np.round(offset / length), 0)


def gaps(state, system):
    """(n, n) distance between surfaces; infinite for a grain and itself, and for two frozen ones."""
    rad, frozen = np.asarray(state.rad, float), np.asarray(state.frozen)
    gap = np.linalg.norm(offsets(state, system), axis=-1) - rad[:, None] - rad[None]
    return np.where(np.eye(len(rad), dtype=bool) | (frozen[:, None] & frozen[None]), np.inf, gap)


def listed(state):
    """(n, n) how often j is on i's neighbour list."""
    links, order = unpack(state.neighbors.links), np.asarray(state.neighbors.order)
    times = np.zeros((len(order),) * 2, int)
    for i, count, index in zip(order, np.asarray(links.count), np.asarray(links.index)):
        np.add.at(times[i], order[index[:count]], 1)
    return times


def spring_accelerations(state, system):
    """Of linear springs without damping or friction, over all pairs."""
    offset, overlap = offsets(state, system), np.maximum(-gaps(state, system), 0)
    distance = np.linalg.norm(offset, axis=-1) + np.eye(len(offset))
    force = (float(system.law.kn) * (overlap / distance)[..., None] * offset).sum(1)
    return np.where(np.asarray(state.frozen)[:, None], 0, force / np.asarray(state.mass)[:, None])


def energies(state):
    """Translational and rotational, summed in float64."""
    mass, rad, v, omega = (np.asarray(x, float) for x in (state.mass, state.rad, state.v, state.omega))
    inertia = (0.4 if v.shape[1] == 3 else 0.5) * mass * rad**2
    return mass @ (v**2).sum(1) / 2, inertia @ (omega.reshape(len(mass), -1) ** 2).sum(1) / 2
