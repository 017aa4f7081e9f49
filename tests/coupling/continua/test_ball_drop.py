"""A ball dropped into a continuum of sand, against the craters of Uehara and others (2003)."""

import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import coupling, mpm, rigid
from tests.coupling.continua.scenes import G, model, run

BULK, FRICTION, CELLS = 1510.0, 0.3, 12  # the last across the ball
# The ball's density, its diameter, and its fall to the surface.
DROPS = [
    (1400, 0.025, 0.1),
    (700, 0.025, 0.1),
    (2200, 0.025, 0.1),
    (1400, 0.017, 0.1),
    (1400, 0.037, 0.1),
    (1400, 0.025, 0.04),
    (1400, 0.025, 0.2),
]


def settled_bed(diameter, speed):
    """A quarter of it, between smooth walls that are its mirrors. Sound is ten times as fast as the ball."""
    side, cell, sound = 2 * diameter, diameter / CELLS, 10 * speed
    young = BULK * sound**2 * 1.3 * 0.4 / 0.7
    beads = mpm.MuI(young, 0.3, diameter / 25, 2500.0, FRICTION, limit_friction=0.48, inertial_number=0.04)
    walls = [mpm.Plane([0, 0, 0], [0, 0, 1]), mpm.Box([0, 0, -1], [side, side, 1])]
    system = mpm.make_system(0.5 * cell / sound, [0, 0, 0], [side, side, 1], cell, beads, [0, 0, -G], walls)
    system = system.replace(wall_friction=[0.5, 0.0])
    state = mpm.make_state(system, *mpm.fill(system, [0, 0, 0], [side] * 3), BULK)
    # Half a period of its ringing at half its weight leaves it at rest under all of it.
    state = mpm.step(state, system.replace(gravity=[0, 0, -G / 2]), 8 * CELLS)
    ps.check(state)
    return state, system


def depth_of(density, diameter, fall):
    speed = np.sqrt(2 * G * fall)
    bed, medium = settled_bed(diameter, speed)
    height = float((bed.r[:, 2] + bed.rad).max()) + diameter / 2
    geom = f'<geom size="{diameter / 2}" density="{density / 4}" friction="{FRICTION}"/>'
    ball = model(f'<body pos="0 0 {height}"><joint type="slide"/>{geom}</body>')
    ball.opt.timestep = 10 * float(medium.dt)
    system = coupling.make_system(rigid.load(ball), medium)
    state = coupling.make_state(system, rigid.make_state(system.robot).replace(qvel=np.array([-speed])), bed)
    while state.robot.qvel[0] < 0:
        state = run(state, system, 2)
        assert state.time < 0.3
    return -float(state.robot.qpos[0])


@pytest.mark.slow
def test_the_depth_follows_the_published_exponents():
    depth = np.array([depth_of(*drop) for drop in DROPS])
    density, diameter, fall = np.array(DROPS).T
    causes = np.stack([density / BULK, diameter, fall + depth], axis=1)
    published = np.array([1 / 2, 2 / 3, 1 / 3])
    exponents = np.linalg.lstsq(np.c_[np.ones(len(depth)), np.log(causes)], np.log(depth))[0][1:]
    shares = depth / (0.14 / FRICTION * np.prod(causes**published, axis=1))
    print(f"depths {np.round(1e3 * depth, 1)} mm, {np.round(shares, 2)} of those published")
    print(f"exponents of density, diameter and drop: {np.round(exponents, 3)}")
    np.testing.assert_allclose(exponents, published, atol=0.07)
