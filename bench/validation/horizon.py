"""How long the gradient of a flowing bed's angle by its friction says anything about the bulk response.

For each length of run it compares the exact slope in each of several worlds with the slope of their mean,
which is taken between frictions 10% either way. Run it as `python -m bench.validation.horizon`.
"""

import jax
import jax.numpy as jnp
import numpy as np

import pallas_sim as ps
from bench import common
from pallas_sim import particles

DIAMETER, RADIUS, DT, FRICTION = 0.004, 0.03, 4e-5, 0.4  # in m and s
STRETCH, STRETCHES, WORLDS = 125, 40, 12
SHOWN = (0.005, 0.01, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.2)


def drum():
    law = particles.Hertz(young=5e6, poisson=0.3, restitution=0.5, friction=FRICTION)
    corner, sides = [-RADIUS, 0, -RADIUS], np.array([2 * RADIUS, 4 * DIAMETER, 2 * RADIUS])
    shell = particles.Cylinder([0, 0, 0], RADIUS, axis=[0, 1, 0], omega=[0, 5, 0])
    system = particles.make_system(DT, corner, sides, law, (False, True, False), [0, 0, -9.81], [shell])
    r = particles.lattice(corner, sides * [1, 1, 0.6], DIAMETER, "hcp")
    r = r[np.hypot(r[:, 0], r[:, 2]) < RADIUS - DIAMETER / 2]
    rad = particles.sample_radii(len(r), [0.4 * DIAMETER, 0.5 * DIAMETER])
    return particles.make_state(system, r, rad, 2500 * 4 / 3 * np.pi * rad**3), system


def angles(friction, state, system):
    system = system.replace(law=system.law.replace(friction=friction))

    def stretch(state, _):
        state = particles.step(state, system, jnp.int32(STRETCH))
        return state, jnp.degrees(particles.drum_angle(state, system))

    return jax.lax.scan(stretch, state, length=STRETCHES)[1]


def main() -> None:
    state, system = drum()
    state = particles.step(state, system, 10_000)
    plain, exact = jax.jit(angles), jax.jit(jax.jacfwd(angles))
    slopes, secants = [], []
    for _ in range(WORLDS):
        state = particles.step(state, system, 2500)
        slopes.append(exact(FRICTION, state, system))
        low, high = (plain(share * FRICTION, state, system) for share in (0.9, 1.1))
        secants.append((high - low) / (0.2 * FRICTION))
    ps.check(state)
    slopes, secants = np.array(slopes, float), np.array(secants, float)
    print(f"{len(state.r)} grains; slopes in degrees for each unit of friction")
    rows = []
    for time in SHOWN:
        own, bulk = (x[:, round(time / (STRETCH * DT)) - 1] for x in (slopes, secants))
        near = (own / bulk.mean() > 0.5) & (own / bulk.mean() < 2)
        scaled = time / np.sqrt(DIAMETER / 9.81)
        rows.append(
            [
                time,
                scaled,
                bulk.mean(),
                bulk.std(),
                np.median(np.abs(own)),
                f"{(own > 0).sum()}",
                f"{near.sum()}",
            ]
        )
    header = [
        "Time, s",
        "In sqrt(d/g)",
        "Bulk slope",
        "Its scatter",
        "Median |gradient|",
        "Positive",
        "Within 2x",
    ]
    common.print_table(header, rows)


if __name__ == "__main__":
    main()
