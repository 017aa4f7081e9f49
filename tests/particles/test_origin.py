"""The physics does not depend on where the origin is: float32 far out, against float64 at the origin.

The grains are 1 mm beads of glass at its real stiffness, and they overlap by about 0.1 micrometre.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import pallas_sim as ps
from pallas_sim import particles

RAD, DT = float(np.float32(5e-4)), 2e-8
MASS = 2500 * 4 / 3 * np.pi * RAD**3
GLASS = particles.Hertz(young=7e10, poisson=0.25, restitution=0.7, friction=0.4)
MODULUS = 7e10 / (2 * (1 - 0.25**2))
PRESS, SPEED, FAR = 1e-7, 0.02, 10.0
X, Y, Z = np.eye(3)
slow = pytest.mark.slow
seeds = pytest.mark.parametrize("seed", range(4))
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def crystal(rng, side=3):
    """Beads about the origin, each pressed against its neighbours by an amount of its own."""
    sites = np.indices((side,) * 3).reshape(3, -1).T - (side - 1) / 2
    return sites * (2 * RAD - PRESS) + rng.uniform(-PRESS, PRESS, sites.shape) / 4


def motion(rng, count):
    return {"v": SPEED * rng.normal(size=(count, 3)), "omega": SPEED / RAD * rng.normal(size=(count, 3))}


def among_walls(rng, shift):
    """Each wall is metres across, tilted and moving, and a bead touches it far from its own point."""
    turn = Rotation.random(random_state=rng.integers(2**31)).as_matrix().T

    def at(*place):
        return shift + np.array(place) @ turn

    def moving(along):
        return {"velocity": 3 * along @ turn, "omega": 1e-3 * rng.normal(size=3)}

    slope = (X - Z) / 2**0.5
    walls = [
        particles.Plane(at(0, 0, -3), Z @ turn, **moving(X)),
        particles.Cylinder(at(0, 0, 0), 4.9, Y @ turn, 9.3, omega=0.5 * Y @ turn),
        particles.Cylinder(at(-2, 0, 0), 0.3, Y @ turn, 5.1, inside=False, **moving(Y)),
        particles.Cone(at(0, 0, 1), Z @ turn, 1.0, 0.3, 1.3, omega=0.5 * Z @ turn),
        particles.Mesh(
            [at(1, -3, -2), at(3, -3, -2), at(3, 3, -2), at(1, 3, -2)], [[0, 1, 2], [0, 2, 3]], **moving(Y)
        ),
        particles.Box(shift - 0.7, shift - 0.2, inside=False, velocity=0.01 * X),
    ]
    walls[4] = walls[4].replace(pivot=at(2, 0, -2))
    touches = [
        ([2.1, -3.3, -3], Z),
        ([2.94, 1.7, 3.92], -0.6 * X - 0.8 * Z),
        ([1.1, 4.65, 2.3], -Y),
        ([-2, 1.9, 0.3], Z),
        ([-1.7, 2.55, 0], (X + Y) / 2**0.5),  # the rod's rim
        ([0.9, 0, 1.6], -slope),
        ([2.7, -1.3, -2], Z),
        ([2.5, 1.5, -2], -Z),  # the seam of two triangles
        ([3, 0.7, -2], 0.6 * X + 0.8 * Z),  # an edge of the mesh
    ]
    r = [at(*(point + (RAD - PRESS) * normal)) for point, normal in touches]
    r += [shift + [-0.2, -0.5, -0.6] + (RAD - PRESS) * X, shift - 0.7 - (RAD - PRESS) / 3**0.5]
    r = np.concatenate([r, at(1.3, 2.9, 0.4) + crystal(rng) @ turn])
    system = particles.make_system(DT, shift - 5, [10] * 3, GLASS, False, -9.81 * Z, walls, "cells")
    return particles.make_state(system, r, RAD, MASS, **motion(rng, len(r))), system


def across_a_corner(rng, shift, **options):
    """A crystal that the faces of a periodic box of 10 m cut into eight."""
    anchor, length = shift - 5, rng.uniform(9, 10, 3)
    system = particles.make_system(DT, anchor, length, GLASS, search="cells", **options)
    r = crystal(rng, 4)
    grains = motion(rng, len(r))
    if "shear_rate" in options:  # so that the images above and below move alike
        grains["v"][:, 0] -= np.sign(r[:, 1]) * options["shear_rate"] * length[1] / 2
    return system, {"r": anchor + r % length, "rad": RAD, "mass": MASS, **grains}


def periodic(rng, shift):
    system, grains = across_a_corner(rng, shift)
    return particles.make_state(system, **grains), system


def bodies_in_a_deforming_box(rng, shift):
    bond = particles.Bond(young=1e9, damping=0.1)
    system, grains = across_a_corner(rng, shift, shear_rate=0.02, strain_rate=[-3, 2, -5], bond=bond)
    clump = np.full(64, -1)
    clump[[21, 22, 25, 37]], clump[[0, 1]] = 0, 1
    state = particles.make_state(system, **grains, clump=clump)
    return particles.bond(state, system, [[26, 42], [38, 42], [22, 26], [62, 63]]), system


def outcome(scene, seed, shift, run):
    state, system = scene(np.random.default_rng(seed), shift)
    after = run(state, system)
    ps.check(after)
    moved = particles.positions(after) - particles.positions(state)
    length = np.asarray(system.box_length, float)
    found = {"moved": np.where(np.abs(moved) > length[None] / 2, 0, moved)}  # leaving out those that wrapped
    found |= {name: getattr(after, name) for name in ("v", "omega", "a")}
    return after, system, found


def compare(scene, seed, run, measure=lambda state, system: {}):
    shift = np.random.default_rng([seed, 1]).uniform(-FAR, FAR, 3) / (2 if seed % 2 else 1)
    state, system, found = outcome(scene, seed, shift, run)
    found |= measure(state, system)
    assert state.r.dtype == np.float32
    with jax.enable_x64():
        state, system, expected = outcome(scene, seed, 0 * shift, run)
        expected |= measure(state, system)
    # An overlap of a ten-thousandth of a diameter, to an epsilon of that diameter, is good to a thousandth.
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=5e-3 * np.abs(values).max(), err_msg=name)
    return expected


def collide(state, system):
    return particles.step(state, system, 60)


@seeds
def test_walls_of_every_kind(seed):
    first = compare(among_walls, seed, lambda state, system: state)["a"]
    assert (np.linalg.norm(first[:11], axis=1) > 1e3).all()  # each of those beads does touch
    compare(among_walls, seed, collide)


@seeds
def test_periodic_images_and_measurements(seed):
    def measure(state, system):
        energies = particles.energies(state, system)
        face = system._precise("box_anchor").on_host()[0]
        slabs = particles.profile(state, system, axis=0, bins=4, bounds=[face, face + 3.3 * RAD])
        return {
            "stress": particles.stress(state, system),
            "potential": energies.potential,
            "kinetic": energies.kinetic,
            "solid": slabs.packing_fraction,
            "velocity": slabs.velocity,
        }

    compare(periodic, seed, collide, measure)


@seeds
def test_clumps_and_bonds_under_shear_and_strain(seed):
    compare(bodies_in_a_deforming_box, seed, collide)


@slow
@seeds
def test_loads_on_walls(seed):
    def measure(state, system):
        loads = particles.wall_loads(state, system)
        return {"force": loads.force, "torque": loads.torque}

    compare(among_walls, seed, collide, measure)


@slow
@pytest.mark.parametrize("scene", [among_walls, bodies_in_a_deforming_box])
def test_plain_xla_keeps_the_digits_of_a_constant_system(scene):
    def run(state, system):
        with ps.backend("xla"):
            return jax.jit(lambda state: collide(state, system))(state)

    compare(scene, 0, run)


@slow
@seeds
def test_slabs(seed):
    def run(state, system):
        return particles.join(collide(particles.split(state, system, jax.devices()[:2], axis=0), system))

    compare(periodic, seed, run)


@slow
def test_gradients():
    def slopes(shift):
        system, grains = across_a_corner(np.random.default_rng(0), shift)
        # Without friction, as these new contacts would sit on the kink of Coulomb's limit.
        system = system.replace(law=GLASS.replace(friction=0))
        state = particles.make_state(system, **grains)

        def loss(r, young):
            stiffer = system.replace(law=system.law.replace(young=young))
            return (particles.step(state.replace(r=r), stiffer, 12).v ** 2).sum()

        return jax.grad(loss, (0, 1))(state.r, system.law.young)

    found = slopes(np.array([7.7, -9.1, 3.3]))
    with jax.enable_x64():
        for slope, expected in zip(found, slopes(np.zeros(3))):
            np.testing.assert_allclose(slope, expected, atol=0.01 * np.abs(expected).max())


# Against closed forms. These scenes have one shape, so that they share a compiled step.

CORNER = np.array([9.7, -9.3, 9.9])


def column(heights, normal=Z, gravity=9.81, v=0.0, belt=0.0):
    """Beads at these heights above a floor through CORNER, whose own point is 9 m away."""
    along = np.cross(normal, Y)
    floor = particles.Plane(CORNER - 9 * along, normal, velocity=belt * along)
    law = GLASS.replace(friction=0)
    system = particles.make_system(DT, CORNER - 9.9, [10] * 3, law, False, -gravity * normal, [floor])
    r = CORNER + np.outer(heights, normal)
    return particles.make_state(system, r, RAD, MASS, v=v + np.zeros((3, 3)), spare=1), system


def sag(weights, reduced_rad):
    """Hertz's overlap."""
    return (0.75 * weights * MASS * 9.81 / (MODULUS * reduced_rad**0.5)) ** (2 / 3)


RESTING = np.cumsum([RAD - sag(3, RAD), 2 * RAD - sag(2, RAD / 2), 2 * RAD - sag(1, RAD / 2)])
TOUCHING = np.array([1, 3, 5]) * RAD
APART = np.array([2, 6, 10]) * RAD


def heights_of(state, normal=Z):
    return (particles.positions(state)[:3] - CORNER) @ normal


def assert_rests(state, normal=Z):
    """The column sinks by two nanometres. The pairs' overlaps are blurred by 2e-8 of a diameter each."""
    np.testing.assert_allclose(TOUCHING - heights_of(state, normal), TOUCHING - RESTING, rtol=0.02)


def test_a_column_comes_to_rest_under_its_weight():
    state = particles.step(*column(TOUCHING), 150_000)
    assert_rests(state)
    assert np.abs(state.v).max() < 1e-6  # it started at 1e-4 m/s


def test_a_soft_column_rests_on_a_small_tilted_floor():
    """Here plain float32 offsets are used, which must not depend on the origin either."""
    normal, softening = np.array([0.6, 0, 0.8]), 1e5
    expected = (TOUCHING - RESTING) * softening ** (2 / 3)
    state, system = column(TOUCHING - expected, normal)
    floor = system.walls[0].replace(point=CORNER)
    system = system.replace(dt=1e-5, walls=[floor], law=system.law.replace(young=7e10 / softening))
    after = particles.step(state, system, 2000)  # six periods of its slowest swing, too few for it to topple
    np.testing.assert_allclose(TOUCHING - heights_of(after, normal), expected, rtol=1e-3)


def test_a_tilted_floor_that_slides_along_itself_shakes_nothing():
    normal = np.array([0.6, 0, 0.8])
    state, system = column(RESTING, normal, belt=5000.0)  # 4 m in all
    state = particles.step(state, system, 40_000)
    assert np.abs(np.asarray(state.v) @ normal).max() < 3e-6
    np.testing.assert_allclose(heights_of(state, normal), RESTING, atol=2e-9)


def test_slow_and_fast_grains_fall_alike():
    v = np.outer([1e-3, 0.1, 5.0], Z + X)
    state, system = column(APART, v=v)
    after, time = particles.step(state, system, 50_000), 50_000 * float(system.dt)
    # In one step gravity adds 2e-7 m/s, which is below float32's resolution at 5 m/s.
    np.testing.assert_allclose(after.v[:3], v - 9.81 * time * Z, atol=5e-7)
    moved = particles.positions(after)[:3] - particles.positions(state)[:3]
    np.testing.assert_allclose(moved, v * time - 9.81 * time**2 / 2 * Z, rtol=1e-3, atol=1e-12)


def test_minimize_finds_the_overlaps():
    state, system = column(TOUCHING)
    assert_rests(particles.minimize(state, system.replace(dt=1e-7), 2000, 0.02 * MASS * 9.81))


@pytest.mark.parametrize("gap", [-2e-9, 2e-9])
def test_insert_tells_a_gap_from_an_overlap(gap):
    state, system = column(APART)
    for place in (X * (2 * RAD + gap) + APART[0] * Z, 0.1 * Y + (RAD + gap) * Z):
        after, rows = particles.insert(state, system, [CORNER + place], RAD, MASS)
        assert rows[0] == (3 if gap > 0 else -1)
        assert gap < 0 or np.abs(particles.positions(after)[3] - CORNER - place).max() < 1e-13


def test_replace_keeps_digits():
    state, system = column(APART)
    exact = particles.positions(state)
    np.testing.assert_allclose(exact[:3], CORNER + np.outer(APART, Z), rtol=1e-14)
    np.testing.assert_array_equal(state.r, exact.astype(np.float32))
    np.testing.assert_allclose(particles.positions(state.replace(r=exact + 1e-9)), exact + 1e-9, rtol=1e-14)

    exact[0, 0] = 1.5

    def edit(state):
        return state.replace(r=state.r.at[0, 0].set(1.5))

    for run in (edit, jax.jit(edit)):
        np.testing.assert_array_equal(particles.positions(run(state)), exact)

    floor = system.walls[0].replace(point=system.walls[0].point.at[0].add(1.0))
    assert floor._precise("point").on_host()[2] == pytest.approx(CORNER[2], rel=1e-14)
    moved = system.replace(box_anchor=CORNER)
    np.testing.assert_allclose(moved._precise("box_anchor").on_host(), CORNER, rtol=1e-14)


def test_a_moved_wall_does_not_keep_the_digits_of_its_old_place():
    _, system = column(APART)
    floor = system.walls[0].replace(point=jnp.array([0.0, 0.0, 1.0]))
    np.testing.assert_array_equal(floor._precise("point").on_host(), [0, 0, 1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"r": 300.0}, "3e.05 grain diameters"),
        ({"v": 1e-6}, "wrong by more than 1%"),
        ({"point": 1e7}, r"walls\[0\] reaches"),
        ({"rad": [1e-3, 1e-3, 1.0]}, "1e.03 times"),
    ],
)
def test_a_scene_beyond_float32_is_reported(change, message):
    floor = particles.Plane([change.get("point", 0), 0, 0], Z, velocity=0 * X)
    system = particles.make_system(DT, [0] * 3, [10] * 3, GLASS, False, walls=[floor])
    r = change.get("r", 9.0) - np.outer([0, 2, 4], X)
    with pytest.warns(UserWarning, match=message):
        particles.make_state(
            system, r, change.get("rad", RAD), 1.0, v=np.full((3, 3), change.get("v", 1)), spare=1
        )


def test_a_small_torque_adds_up():
    def twist(grain):
        return jnp.zeros(2), jnp.float32(0.01 * MASS * RAD**2 / 2)

    system = particles.make_system(1e-6, [0, 0], [10, 10], particles.Hooke(kn=1.0), body_force=twist)
    state = particles.step(particles.make_state(system, [[9, 9]], RAD, MASS, omega=100.0), system, 50_000)
    np.testing.assert_allclose(state.omega - 100, 5e-4, rtol=0.02)  # each step adds a thousandth of an ulp


@slow
def test_a_million_steps_of_glass_in_a_box_of_ten_metres():
    """A column rests, a bead bounces four times, one creeps, and two meet across the periodic seam."""
    floor = particles.Plane([0, 0, 9.9], Z)
    system = particles.make_system(DT, [0] * 3, [10] * 3, GLASS, (True, True, False), -9.81 * Z, [floor])
    drop, aloft = 1e-4, 0.01
    r = [[9.5, 9.5, height] for height in RESTING]
    r += [[9, 3, RAD + drop], [7.7, 8.8, aloft], [10 - 2 * RAD, 5, aloft], [2 * RAD, 5, aloft]]
    v = np.outer([0, 0, 0, 0, 1e-3, 0.1, -0.1], X)
    state = particles.make_state(system, np.array(r) + 9.9 * Z, RAD, MASS, v)
    after = particles.step(state, system, 10**6)
    ps.check(after)
    place, time = particles.positions(after) - 9.9 * Z, 10**6 * DT

    np.testing.assert_allclose(TOUCHING - place[:3, 2], TOUCHING - RESTING, rtol=0.02)
    assert np.abs(after.v[:3]).max() < 1e-6
    bounces = 4  # after 4.5, 10.8, 15.3 and 18.4 ms
    energy = 9.81 * (place[3, 2] - RAD) + float(after.v[3, 2]) ** 2 / 2
    np.testing.assert_allclose((energy / (9.81 * drop)) ** (0.5 / bounces), 0.7, rtol=0.005)
    np.testing.assert_allclose(place[4, 0] - 7.7, 1e-3 * time, rtol=1e-3)
    np.testing.assert_allclose(place[4:, 2], aloft - 9.81 * time**2 / 2, atol=2e-8)
    np.testing.assert_allclose(after.v[5:, 0], [-0.07, 0.07], rtol=0.005)
    np.testing.assert_allclose(after.time, time, rtol=1e-6)
