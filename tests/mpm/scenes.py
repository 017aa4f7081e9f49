"""Small scenes that several tests share, so that they share compiled steps too."""

import jax
import numpy as np

import pallas_sim as ps
from pallas_sim import mpm

G, CELL, DENSITY = 9.81, 0.01, 1500.0
SAND = mpm.Sand(young=2e5, poisson=0.3, friction_angle=0.5, cohesion=5.0)
RUBBER = mpm.Elastic(young=2e5, poisson=0.3)


def block(material=RUBBER, walls=(), *, dim=2, lower=0.0, origin=0.0, dt=2e-4, v=None, side=0.04, **options):
    """A cube of 4 cells a side in a box of 20, which reaches 5 cells below the origin. Gravity is down."""
    origin = np.full(dim, origin)
    options = {"gravity": -G * np.eye(dim)[-1]} | options
    system = mpm.make_system(dt, origin - 0.05, np.full(dim, 0.2), CELL, material, walls=walls, **options)
    r, volume = mpm.fill(system, origin + lower, origin + lower + side)
    return mpm.make_state(system, r, volume, DENSITY, v=v), system


def floor(dim=2, height=0.0, **options):
    up = np.eye(dim)[-1]
    return mpm.Plane(height * up, up, **options)


def run(state, system, n):
    state = mpm.step(state, system, n)
    ps.check(state)
    return state


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)
