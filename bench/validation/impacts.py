"""Single contacts against closed forms, in SI units and about 10 m from the origin.

The first eight are those of Chung and Ooi (2011).
"""

import warnings

import numpy as np

from bench.validation.results import Check, Plot
from bench.validation.units import ORIGIN, SI
from pallas_sim import particles

ROWS = 16  # every scene has so many, and the same form, so that one compiled step serves all
RIGID = 1e30  # Pa
GLASS, LIMESTONE = (48e9, 0.20, 2800), (20e9, 0.25, 2500)  # Young's modulus, Poisson's ratio and density
ALUMINIUM, MAGNESIUM, ALLOY = (70e9, 0.30, 2699), (40e9, 0.35, 1800), (70e9, 0.33, 2700)
ALUMINA, IRON, STEEL = (380e9, 0.23, 4000), (100e9, 0.25, 7000), (208e9, 0.30, 7850)
POLYETHYLENE, NYLON, COPPER = (1e9, 0.40, 1400), (2.5e9, 0.40, 1000), (120e9, 0.35, 8900)
G, BEAD = 9.81, SI.length / 2  # m/s^2, and a radius
X, Y, Z = np.eye(3)


def sphere_mass(rad, density):
    return density * 4 / 3 * np.pi * np.asarray(rad) ** 3


def hertz_impact(modulus, rad, mass, speed):
    """The greatest overlap, the greatest force and the duration, from the reduced quantities."""
    overlap = (15 * mass * speed**2 / (16 * modulus * np.sqrt(rad))) ** 0.4
    return overlap, 4 / 3 * modulus * np.sqrt(rad) * overlap**1.5, 2.9433 * overlap / speed


def hertz(solid, restitution=1.0, friction=0.0, rolling=0.0, twisting=0.0):
    """Grains of `solid`, and a rigid floor."""
    return particles.Hertz([solid[0], RIGID], [solid[1], 0], restitution, friction, rolling, twisting)


def scene(law, r, rad, mass, v=0.0, omega=0.0, gravity=(0, 0, 0), material=0):
    """Grains at `r` from a point of the floor, with the time step that is suggested for them."""
    count, floor = len(r), particles.Plane(ORIGIN, Z, material=1)
    r = ORIGIN + r
    size = np.ptp(r, axis=0) + 2 * np.max(rad)
    system = particles.make_system(1, np.min(r, 0) - np.max(rad), size, law, False, gravity, [floor])
    rows = np.minimum(np.arange(ROWS), count - 1)  # the rest are frozen copies, below the floor
    rad, mass, material = (np.broadcast_to(x, count)[rows] for x in (rad, mass, material))
    r, v, omega = (np.broadcast_to(x, (count, 3))[rows] for x in (r, v, omega))
    frozen = np.arange(ROWS) >= count
    r = r - 9 * np.max(size) * np.outer(frozen, Z)
    with warnings.catch_warnings(action="ignore"):  # of the time step that is about to be chosen
        state = particles.make_state(system, r, rad, mass, v, omega, frozen, material=material)
    return state, system.replace(dt=particles.suggest_dt(state, system))


def on_floor(law, rad, mass, v, omega=0.0, height=None, **options):
    """One grain for each velocity and spin, just touching the floor."""
    v, omega = np.broadcast_arrays(np.atleast_2d(v), omega)
    r = np.outer(np.arange(len(v)), 9 * np.max(rad) * Y) + np.outer(rad if height is None else height, Z)
    return scene(law, r, rad, mass, v, omega, **options)


def in_pairs(law, rads, masses, speeds, spins, **options):
    """For each row of `spins`, a grain that comes down on another, well above the floor."""
    rads, masses, speeds, spins = (
        x.ravel() for x in np.broadcast_arrays(rads, masses, speeds, np.atleast_2d(spins))
    )
    pair, side = np.arange(len(rads)) // 2, np.resize([1, -1], len(rads))
    r = np.outer(pair, 9 * rads.max() * Y) + np.outer(9 * rads.max() + side * rads, Z)
    return scene(law, r, rads, masses, np.outer(speeds, Z), np.outer(spins, Y), **options)


def after(state, system, time, steps=None):
    """At the suggested time step, unless `steps` says how many to take."""
    system = system.replace(dt=time / steps) if steps else system
    return particles.step(state, system, steps or int(np.ceil(time / system.dt)))


def places(state):
    """Measured from the floor's point."""
    return particles.positions(state) - ORIGIN


def history(state, system, time, frames, steps=10):
    """Positions, velocities and accelerations at so many times."""
    system, rows = system.replace(dt=time / frames / steps), []
    for _ in range(frames):
        state = particles.step(state, system, steps)
        rows.append([places(state), np.asarray(state.v, float), np.asarray(state.a, float)])
    return time * np.arange(1, frames + 1) / frames, *np.swapaxes(rows, 0, 1)


def _plane_impact(solid, rad, speed):
    return hertz_impact(solid[0] / (1 - solid[1] ** 2), rad, sphere_mass(rad, solid[2]), speed)


def elastic_impacts():
    for test, solids, rad, speed in (
        (1, (GLASS, LIMESTONE), 0.01, 10),
        (2, (ALUMINIUM, MAGNESIUM), 0.1, 0.2),
    ):
        measured, expected = [], []
        for solid in solids:
            mass, bodies = sphere_mass(rad, solid[2]), 2 if test == 1 else 1
            reduced = np.array([solid[0] / (1 - solid[1] ** 2), rad, mass]) / bodies
            expected.append(hertz_impact(*reduced, bodies * speed))
            pair = in_pairs(hertz(solid, 1, 0.35), rad, mass, [-speed, speed], [0, 0]) if test == 1 else None
            start = pair or on_floor(hertz(solid), rad, mass, -speed * Z)
            time, r, _, a = history(*start, 1.2 * expected[-1][2], 100)
            overlap = bodies * rad - r[:, 0, 2] + (r[:, 1, 2] if pair else 0)
            measured.append([overlap.max(), mass * a[:, 0, 2].max(), np.interp(0, -overlap[60:], time[60:])])
        case = f"Chung and Ooi {test}, {'two spheres' if pair else 'sphere on a plane'}"
        for k, name in enumerate(("greatest overlap, m", "greatest force, N", "duration, s")):
            yield Check(f"{case}: {name}", np.array(measured)[:, k], np.array(expected)[:, k], 0.01)


def damped_impacts():
    asked, measured = np.array([0.2, 0.4, 0.6, 0.8, 1]), []
    for solid in (ALUMINA, IRON):
        for e in asked:
            start = on_floor(hertz(solid, e), 2.5e-3, sphere_mass(2.5e-3, solid[2]), -3.9 * Z)
            measured.append(after(*start, 2 * _plane_impact(solid, 2.5e-3, 3.9)[2]).v[0, 2] / 3.9)
    yield Check("Chung and Ooi 3: restitution from 0.2 to 1", measured, np.tile(asked, 2), 0.01)


def _rebounds(solid, rad, e, mu, v, omega=0.0):
    """The velocity along x and z, and the spin about y, after an impact on the floor."""
    start = on_floor(hertz(solid, e, mu), rad, sphere_mass(rad, solid[2]), v, omega)
    final, count = after(*start, 2 * _plane_impact(solid, rad, -v[:, 2].max())[2], 2000), len(v)
    return np.array([final.v[:count, 0], final.v[:count, 2], final.omega[:count, 1]])


def oblique_impacts():
    """The closed forms hold where the contact slides throughout."""
    angle, (e, mu, rad) = np.radians(np.arange(10, 90, 5)), (0.98, 0.092, 2.5e-3)
    v, slides = 3.9 * (np.outer(np.sin(angle), X) - np.outer(np.cos(angle), Z)), angle > np.radians(36)
    along, up, spin = np.stack([_rebounds(solid, rad, e, mu, v) for solid in (ALUMINA, ALLOY)], 1)
    gain, case = -mu * (1 + e) * v[:, 2], "Chung and Ooi 4, 40° to 85°"
    for name, measured, expected in (
        ("tangential restitution", along / v[:, 0], 1 - gain / v[:, 0]),
        ("spin, rad/s", spin, 2.5 * gain / rad),
        ("tangent of the rebound angle", (along - rad * spin) / up, (np.tan(angle) - 3.5 * mu * (1 + e)) / e),
    ):
        yield Check(f"{case}: {name}", measured[:, slides], expected[slides], 0.01)
    degrees, axes = np.degrees(angle), ("angle from the normal, °", "spin, rad/s")
    sliding = degrees[4:], 2.5 * gain[4:] / rad
    yield Plot("Oblique impact", axes, (degrees, spin[0]), sliding, "sliding throughout")

    slip, (mu, rad) = np.linspace(12, 21, 10), (0.3, 1e-5)
    v, case = np.outer(slip, X) - 5 * Z, "Chung and Ooi 5, fixed normal speed"
    along, _, spin = np.stack([_rebounds(solid, rad, 1, mu, v) for solid in (STEEL, POLYETHYLENE)], 1) / (
        5 * mu
    )
    yield Check(f"{case}: slip lost, over μ vn", slip / (5 * mu) - along + rad * spin, 7, 0.01)
    yield Check(f"{case}: R ω, over μ vn", rad * spin, 5, 0.01)


def spinning_impacts():
    spins, (e, mu, rad, speed) = np.linspace(7, 21, 8), (0.5, 0.4, 0.1, 0.2)
    v, gain = np.tile(-speed * Z, (8, 1)), mu * (1 + e) * speed
    along, _, spin = np.stack([_rebounds(x, rad, e, mu, v, np.outer(spins, Y)) for x in (ALLOY, NYLON)], 1)
    yield Check("Chung and Ooi 6, spinning on a plane: speed gained, m/s", along, gain, 0.01)
    yield Check("Chung and Ooi 6: spin lost, rad/s", spins - spin, 2.5 * gain / rad, 0.01)

    def collide(solid, rads, densities, speeds, spins):
        start = in_pairs(hertz(solid, e, mu), rads, sphere_mass(rads, densities * solid[2]), speeds, spins)
        final = after(*start, 3 * _plane_impact(solid, rad, speed)[2], 3000)
        return np.array([final.v[::2, 0], final.omega[::2, 1]])

    any_spin = np.linspace(0.175, 21, 8)
    opposite = np.outer(any_spin, [1, -1])
    along, spin = np.stack([collide(x, rad, 1, [-speed, speed], opposite) for x in (ALLOY, COPPER)], 1)
    yield Check("Chung and Ooi 7, opposite spins: spin kept, rad/s", spin, any_spin, 0.01)
    yield Check("Chung and Ooi 7: sideways speed, over the normal one", along / speed, 0, 0.01, 1)

    unequal = [rad, 5 * rad], np.array([1, 1000]), [-speed, 0], np.outer(spins, [1, 0])
    along, spin = np.stack([collide(solid, *unequal) for solid in (ALLOY, NYLON)], 1)
    yield Check("Chung and Ooi 8, on a large sphere: speed gained, m/s", along, gain, 0.01)
    yield Check("Chung and Ooi 8: spin lost, rad/s", spins - spin, 2.5 * gain / rad, 0.01)


def restitution():
    """At the suggested time step, for pairs of size ratios up to 1:100 and against a wall."""
    asked = np.array([0.1, 0.15, 0.2, 0.3, 0.5, 0.7, 0.9, 0.95, 1])
    rad, density, time = 1e-3, 2500, 3e-5
    rads, speeds = rad * np.array([[1, 1], [1, 3], [1, 10], [1, 100]]), np.array([0.5, 1, 2])
    for name, law in (
        ("Hooke", lambda e: particles.Hooke(2.5e6, restitution=e)),
        ("Hertz", lambda e: hertz((25e9, 0.3), e)),
    ):
        measured = []
        for e in asked:
            pairs = after(
                *in_pairs(law(e), rads, sphere_mass(rads, density), [-1, 0], np.zeros((4, 2))), time
            )
            wall = after(*on_floor(law(e), rad, sphere_mass(rad, density), np.outer(-speeds, Z)), time)
            measured.append([*(pairs.v[0:8:2, 2] - pairs.v[1:8:2, 2]), *(wall.v[:3, 2] / speeds)])
        yield Check(f"{name}: restitution from 0.1 to 1, at the suggested dt", measured, asked[:, None], 0.01)


def _resting(law, v, omega=0.0, gravity=-G * Z):
    """A glass bead, sunk in by its weight."""
    modulus = law.young[0] / (1 - law.poisson[0] ** 2)
    sunk = (-SI.mass * gravity[2] / (4 / 3 * modulus * BEAD**0.5)) ** (2 / 3)
    return on_floor(law, BEAD, SI.mass, v, omega, height=BEAD - sunk, gravity=gravity)


def sliding_and_rolling():
    solid, speed, mu = (1.3e8, 0.3), 0.03, 0.3
    time, _, v, _ = history(*_resting(hertz(solid, 0.3, mu), speed * X), 0.009, 30, 200)
    v = v[:, 0, 0]
    yield Check("Sliding turns into rolling: share of the speed kept", v[-1] / speed, 5 / 7, 1e-3)
    yield Check("Sliding: deceleration, over μ g", (v[0] - v[5]) / (time[5] - time[0]) / (mu * G), 1, 1e-3)
    corners = 1e3 * np.array([0, 2 * speed / (7 * mu * G), time[-1]]), speed * np.array([1, 5 / 7, 5 / 7])
    yield Plot("Sliding to rolling", ("time, ms", "speed, m/s"), (1e3 * time, v), corners)

    spin, span, mu = 300, 0.03, np.array([0.1, 0.05])
    start = _resting(hertz(solid, 0.3, 0, rolling=mu[0], twisting=mu[1]), 0 * X, [spin * Y, spin * Z])
    lost = spin - np.linalg.norm(after(*start, span).omega[:2], axis=1)
    expected = 5 * mu * G * span / (2 * BEAD)
    yield Check("Rolling and twisting resistance: spin lost, rad/s", lost, expected, 1e-3)

    def incline(degrees):
        gravity = G * (np.sin(np.radians(degrees)) * X - np.cos(np.radians(degrees)) * Z)
        state, system = _resting(hertz(solid, 0.3, 0.6, rolling=0.3), 0 * X, gravity=gravity)
        return (settled := after(state, system, 0.032)), after(settled, system, 0.16)

    settled, later = incline(15)
    creep = (places(later) - places(settled))[0, 0] / BEAD
    yield Check("Held on a 15° incline: creep in 0.16 s, in radii", creep, 0, 1e-9, 1)
    settled, later = incline(20)
    gained = (later.v - settled.v)[0, 0] / (later.time - settled.time)
    expected = 5 / 7 * G * (np.sin(np.radians(20)) - 0.3 * np.cos(np.radians(20)))
    yield Check("Rolling down a 20° incline: acceleration, m/s²", gained, expected, 1e-3)


def adhesion():
    """Grains so heavy that they keep their speed are drawn off the floor and off each other."""
    gamma, rad, heavy = 0.05, 1e-4, 1e12
    r, v = (
        np.array([rad * Z, 9 * rad * Z, 11 * rad * Z]) - 2e-7 * np.outer([1, 0, 1], Z),
        np.outer([1, 0, 1], 6e-7 * Z),
    )
    modulus, reduced = 1e7 / (1 - 0.25**2), np.array([rad, rad / 2])
    for kind, factor in ((particles.DMT, 4), (particles.JKR, 3)):
        law = kind([1e7, RIGID], [0.25, 0], gamma)
        _, path, _, a = history(*scene(law, r, rad, heavy, v), 1.0, 600, 1)
        force, expected = heavy * a[:, [0, 2], 2], factor * np.pi * gamma * reduced
        yield Check(f"{kind.__name__}: pull-off force, N", -force.min(0), expected, 0.01)
    patch = np.linspace(1, 2.95, 60) * (np.pi * gamma * rad**2 / (4 * modulus)) ** (1 / 3)
    overlap = patch**2 / rad - 2 * np.sqrt(np.pi * gamma * patch / modulus)
    curve = 4 * modulus * patch**3 / (3 * rad) - 4 * np.sqrt(np.pi * gamma * modulus * patch**3)
    ours = 1e9 * (rad - path[::20, 0, 2]), 1e6 * force[::20, 0]
    yield Plot("JKR unloading", ("overlap, nm", "force, μN"), ours, (1e9 * overlap, 1e6 * curve))

    # An impact loses the work of stretching the neck until it snaps (Thornton and Ning 1998).
    mass, work = sphere_mass(rad, 1000), 7.09 * ((2 * gamma) ** 5 * rad**4 / modulus**2) ** (1 / 3)
    speeds = np.sqrt(2 * work / mass) * np.array([1.5, 2, 4])
    final = after(*on_floor(law, rad, mass, np.outer(-speeds, Z)), 3e-4, 30_000)
    lost = mass * (speeds**2 - final.v[:3, 2] ** 2) / 2
    yield Check("JKR: energy lost in an undamped impact, J", lost, work, 0.01)

    stuck = after(*on_floor(law.replace(restitution=0.3), rad, mass, np.outer(-speeds, Z) / 4), 2e-3)
    patch = np.cbrt(9 * np.pi * gamma * rad**2 / modulus)
    resting = patch**2 / (3 * rad)
    yield Check("JKR: overlap at rest after a damped impact, m", rad - places(stuck)[:3, 2], resting, 0.01)


EXPERIMENTS = [
    elastic_impacts,
    damped_impacts,
    oblique_impacts,
    spinning_impacts,
    restitution,
    sliding_and_rolling,
    adhesion,
]
