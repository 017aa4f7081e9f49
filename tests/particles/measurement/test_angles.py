"""Beds and heaps are cut from a lattice, so their angles are known."""

import jax
import numpy as np
import pytest

from pallas_sim import particles
from pallas_sim.particles.setup import create

D, SLOPE = 1e-3, np.radians(27)
FAR = np.array([40.0, -7.0, 3.0])  # m


def scene(r, periodic=False, walls=(), **options):
    """A frame will do, and so nothing is compiled."""
    dim = r.shape[1]
    gravity = -9.81 * np.eye(dim)[-1]
    system = particles.make_system(1e-5, [0] * dim, [1] * dim, particles.Hooke(1), periodic, gravity, walls)
    grains = create.checked_grains(system, r + FAR[:dim], D / 2, 1e-6, **options)
    return create._unlisted(grains, len(walls), np.uint32(0)), system


def heap(kind):
    size = np.array({"cone": [80, 80, 25], "ridge": [320, 1, 90], "discs": [320, 90]}[kind]) * D
    r = particles.lattice([*-size[:-1] / 2, 0], size, D)
    distance = np.linalg.norm(r[:, : 2 if kind == "cone" else 1], axis=1)
    return r[r[:, -1] < (size[0] / 2 - distance) * np.tan(SLOPE)]


@pytest.mark.parametrize("kind", ["cone", "ridge", "discs"])
def test_a_heap_far_from_the_origin_has_its_slope(kind):
    state, system = scene(heap(kind), (False, True, False) if kind == "ridge" else False)
    angles = jax.jit(lambda *x: [particles.heap_angle(*x, fit=fit) for fit in ("flank", "whole")])(
        state, system
    )
    np.testing.assert_allclose(
        angles, SLOPE, atol=np.radians(0.15)
    )  # the lattice makes the slope a staircase


def test_half_a_heap_between_plates_is_measured_without_strays_and_what_is_frozen_or_left_out():
    r = heap("ridge")
    r = np.concatenate([r[r[:, 0] > 0], [[0.9, 0, D / 2], [0.03, 0, -5], [0.03, 0, 5]]])
    state, system = scene(r, frozen=r[:, 2] > 1)
    angle = jax.jit(lambda *x: particles.heap_angle(*x, apex=FAR, along=1, where=r[:, 2] > 0))(state, system)
    np.testing.assert_allclose(angle, SLOPE, atol=np.radians(0.15))


@pytest.mark.parametrize(("dim", "omega", "sign"), [(2, 2.0, 1), (2, -2.0, -1), (3, [0, -2.0, 0], 1)])
def test_a_bed_in_a_drum_has_the_slope_of_its_surface(dim, omega, sign):
    r = particles.lattice([-0.03, -0.03], [0.06, 0.02], D)
    r = r[np.linalg.norm(r, axis=1) < 0.029] @ [
        [np.cos(SLOPE), np.sin(SLOPE)],
        [-np.sin(SLOPE), np.cos(SLOPE)],
    ]
    axis = None if dim == 2 else [0, 1, 0]
    walls = [
        particles.Plane(FAR[:dim], np.eye(dim)[0]),
        particles.Cylinder(FAR[:dim], 0.03, axis, omega=omega),
    ]
    state, system = scene(r if dim == 2 else np.insert(r, 1, 0.2, axis=1), walls=walls)
    np.testing.assert_allclose(jax.jit(particles.drum_angle)(state, system), sign * SLOPE, atol=1e-5)


def test_what_cannot_be_measured_is_refused():
    state, system = scene(heap("discs"))
    with pytest.raises(ValueError, match="the system has no drum"):
        particles.drum_angle(state, system)
    with pytest.raises(ValueError, match="gravity is zero"):
        particles.heap_angle(state, system.replace(gravity=None))
    with pytest.raises(ValueError, match=r"use jax\.vmap"):
        particles.heap_angle(jax.tree.map(lambda x: x[None], state), system)
