"""What walls that move, hold a stress or wear add to a step, and what a box that holds a stress does."""

import argparse
import functools

import numpy as np

import pallas_sim as ps
from bench import common
from pallas_sim import particles

RAD, DT, STRESS, STEPS = 1e-3, 3e-6, 1e5, 400
LAW = particles.Hertz(young=1e8, poisson=0.3, restitution=0.5, friction=0.5)
SPACING = 1.98 * RAD  # of a lattice that bears about that stress


def planes(side, **far):
    near = [particles.Plane(np.zeros(3), axis) for axis in np.eye(3)]
    return near + [particles.Plane(np.full(3, side), -axis, **far) for axis in np.eye(3)]


def floor(side, across=32, **options):
    corners = np.indices((across + 1, across + 1, 1)).reshape(3, -1).T * side / across
    first = np.flatnonzero((corners[:, :2] < side * (1 - 0.5 / across)).all(1))[:, None]
    faces = np.concatenate([np.add(first, x) for x in ([0, across + 1, 1], [1, across + 1, across + 2])])
    return {"walls": [particles.Mesh(corners, faces, **options), *np.delete(planes(side), 2)]}


def cases(side):
    """For each feature, a system without it and one with it. The grains stay pressed together in both."""
    still = {"walls": planes(side)}
    return {
        "Three belts": (still, {"walls": planes(side, surface_omega=np.full(3, 1e-3))}),
        "Three walls oscillate": (
            still,
            {"walls": planes(side, motion=particles.Oscillation(50, [1e-6] * 3))},
        ),
        "Three walls hold a stress": (still, {"walls": planes(side, stress=STRESS)}),
        "A floor of 2,048 faces wears": (floor(side), floor(side, archard=1e-13, finnie=1e-10)),
        "A periodic box holds a stress": ({"periodic": True}, {"periodic": True, "stress": STRESS}),
    }


def contender(across, settings):
    system = particles.make_system(DT, [0] * 3, [across * SPACING] * 3, LAW, **{"periodic": False} | settings)
    r = (np.indices([across] * 3).reshape(3, -1).T + 0.5) * SPACING
    state = particles.step(particles.make_state(system, r, RAD, 1.1e-5, face_capacity=32), system, STEPS)
    ps.check(state)
    return functools.partial(particles.step, state, system, STEPS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--across", type=int, default=20, help="grains along each side of the cube")
    across, rows = parser.parse_args().across, []
    for name, pair in cases(across * SPACING).items():
        without, including = common.interleave(dict(enumerate(contender(across, x) for x in pair))).values()
        rows.append(
            [name, *(1e6 * x.seconds / STEPS for x in (without, including)), without.speedup(including)]
        )
    print(f"{common.hardware()}; {across**3:,} grains")
    common.print_table(["", "Without, µs a step", "With", "Ratio"], rows)


if __name__ == "__main__":
    main()
