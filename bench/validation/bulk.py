"""Many grains against theory, measured laws and LAMMPS. Diameter, mass and gravity are about 1.

Each experiment has a `quick` form, with fewer grains and so wider tolerances.
"""

import jax
import numpy as np

import pallas_sim as ps
from bench import lmp
from bench.validation.results import Check, Plot
from pallas_sim import particles

SOLID = np.pi / 6  # the volume of a grain


def _gas(count, fraction, law, dt, rng):
    side = np.full(3, np.cbrt(count * SOLID / fraction))
    sites = particles.lattice(0 * side, side, side[0] / np.ceil(np.cbrt(count)))
    system, v = particles.make_system(dt, 0 * side, side, law), rng.normal(size=(count, 3))
    v -= v.mean(0)
    return particles.make_state(system, rng.permutation(sites)[:count], 0.5, 1.0, v / v.std()), system


def conservation(quick=False):
    """An elastic gas of Hertz spheres, in float64."""
    with jax.enable_x64(True):
        law = particles.Hertz(young=1e4, poisson=0.3)
        state, system = _gas(150, 0.35, law, 1e-3, np.random.default_rng(0))
        state = particles.step(state, system, 1000)
        final = particles.step(state, system, steps := 5000 if quick else 100_000)
        before, later = (float(particles.energies(x, system).total) for x in (state, final))
        yield Check(f"Elastic gas: energy after {steps:,} steps", later, before, 1e-3)
        yield Check("Elastic gas: momentum, in m v", np.abs(np.sum(final.v, 0)).max(), 0, 1e-10, 1)
        counts = 100 * 2 ** np.arange(5)
        ends = [np.asarray(particles.step(state, system.replace(dt=0.2 / n), n).v) for n in (*counts, 25_600)]
    errors = np.array([np.sqrt(np.mean((v - ends[-1]) ** 2)) for v in ends[:-1]])
    yield Check("Order of convergence in dt", np.polyfit(-np.log(counts), np.log(errors), 1)[0], 2, 0.05)
    dt = 0.2 / counts
    second = dt, errors[2] * (dt / dt[2]) ** 2
    yield Plot("Convergence", ("dt", "error in velocity"), (dt, errors), second, "second order", True)


def cooling(quick=False):
    """Haff's law, in a box too small for clusters."""
    count, e, fraction, span = (500, 0.9, 0.1, 1) if quick else (1000, 0.9, 0.1, 5)
    law = particles.Hooke(kn=1e5, restitution=1.0)
    state, system = _gas(count, fraction, law, 2e-4, np.random.default_rng(0))
    state = particles.step(state, system, 10_000)  # melts the lattice
    tau = np.sqrt(np.pi) * (1 - fraction) ** 3 / (4 * (1 - e * e) * fraction * (1 - fraction / 2))
    time, temperature = span * np.arange(21) / 20, [np.mean(np.asarray(state.v) ** 2)]
    for _ in time[1:]:
        # The springs soften as the gas cools, which keeps the overlaps the same and lets the step grow.
        steps = int(span * tau / 20 * np.sqrt(temperature[-1]) / 2e-4)
        law = law.replace(kn=1e5 * temperature[-1], restitution=e)
        state = particles.step(state, system.replace(law=law, dt=span * tau / 20 / steps), steps)
        temperature.append(np.mean(np.asarray(state.v) ** 2))
    ps.check(state)
    cooled = np.array(temperature) / temperature[0]
    rate = np.polyfit(time, cooled**-0.5, 1)[0] / np.sqrt(temperature[0])
    yield Check("Haff's law: cooling time, over that of kinetic theory", 1 / rate, 1, 0.08 if quick else 0.05)
    yield Plot(
        "Haff's law", ("1 + t / τ", "T / T₀"), (1 + time, cooled), (1 + time, (1 + time) ** -2), log=True
    )


def jamming(quick=False):
    """Frictionless grains are relaxed from random places, then shrunk until little pressure is left."""
    for dim, sizes, expected in ((3, [0.5], 0.64), (2, [0.5, 0.7], 0.84)):
        with jax.enable_x64(True):
            fractions, pressures, contacts = _unjammed(dim, sizes, expected + 0.02, quick)
        jammed, case = _intercept(fractions, pressures), "equal spheres" if dim == 3 else "two sizes of disc"
        yield Check(f"Jamming of {case}: packing fraction", jammed, expected, 0.015 if quick else 0.01)
        yield Check(
            f"Jamming of {case}: contacts, without rattlers", contacts, 2 * dim, 0.06 if quick else 0.03
        )
        if dim == 3:
            line = [jammed, fractions[0]], [0, pressures[0]]
            yield Plot(
                "Jamming in 3D", ("packing fraction", "pressure"), (fractions, pressures), line, "linear"
            )


def _intercept(fractions, pressures):
    return np.polyfit(pressures[-2:], fractions[-2:], 1)[1]


def _unjammed(dim, sizes, fraction, quick):
    count, rng = 150 if quick else 1000, np.random.default_rng(0)
    rad = np.resize(sizes, count)
    side = np.full(dim, ((np.pi * rad**dim * (4 / 3 if dim == 3 else 1)).sum() / fraction) ** (1 / dim))
    system = particles.make_system(0.03, 0 * side, side, particles.Hooke(kn=1.0))
    state = particles.make_state(system, side * rng.random((count, dim)), rad, 1.0, capacity=40)
    fractions, pressures = [fraction], []
    for k in range(5 if quick else 8):
        if k:
            fractions.append(
                fractions[0] - 0.005
                if k == 1
                else 0.4 * fractions[-1] + 0.6 * _intercept(fractions, pressures)
            )
        state = state.replace(rad=rad * (fractions[-1] / fraction) ** (1 / dim))
        state = particles.minimize(state, system, 200_000, 1e-9)
        pressures.append(float(np.trace(particles.stress(state, system))) / dim)
    ps.check(state)
    return np.array(fractions), np.array(pressures), float(particles.coordination(state, system, dim + 1))


def _poured(rng, anchor, size):
    """Loose grains of slightly mixed sizes, so that they do not crystallise."""
    r = particles.lattice(anchor, size, 1.1, "hcp")
    return r, rng.uniform(0.45, 0.55, len(r)), 0.3 * rng.normal(size=r.shape)


def hopper(quick=False):
    """Beverloo's law, W = C rho sqrt(g) (D - k d)^(5/2), at a round hole in a flat floor.

    The box is periodic every way, so what falls out lands on top again and the flow is steady.
    """
    side, fill, openings, time = (12, 14, [6, 8], 10) if quick else (22, 24, [6, 7, 8, 10, 12], 24)
    law = particles.Hooke(kn=1e4, kt=2e4 / 7, gamma_t=30, friction=0.5, restitution=0.5)
    anchor, size = np.array([-side / 2, -side / 2, -3]), np.array([side, side, fill + 4])
    r, rad, v = _poured(np.random.default_rng(0), anchor * [1, 1, 0], [side, side, fill])

    def with_hole(diameter):
        plate = particles.Cone([0, 0, 0], [0, 0, 1], 0, diameter / 2, side)
        return particles.make_system(1.25e-3, anchor, size, law, gravity=[0, 0, -1], walls=[plate])

    state = particles.step(particles.make_state(with_hole(0), r, rad, 1.0, v), with_hole(0), 6000)
    height, rates = np.asarray(state.r[:, 2]), []
    density = np.sum((height > 2) & (height < fill / 2)) / (side * side * (fill / 2 - 2))
    for system in map(with_hole, openings):
        state, passed = particles.step(state, system, 4000), 0
        for _ in range(2 * time):
            before, state = np.asarray(state.r[:, 2]), particles.step(state, system, 400)
            passed += np.sum(np.asarray(state.r[:, 2]) - before > fill / 2)
        rates.append(passed / time / density)
    ps.check(state)
    yield from _beverloo(np.array(openings), np.array(rates), quick)


def _beverloo(openings, rates, quick):
    """C and k depend on the grains, so they are fitted, and held against their usual ranges."""
    clear = openings - 1.4
    power, c = np.polyfit(np.log(clear), np.log(rates), 1)[0], np.mean(rates / clear**2.5)
    if quick:  # two openings are too few for a fit, so k is a typical one
        yield Check("Beverloo's law with k = 1.4: the power", power, 2.5, 0.2)
        yield Check("Beverloo's law with k = 1.4: C", c, 0.58, 0.3)
        return
    yield Check("Beverloo's law with k held at 1.4: the power", power, 2.5, None)
    yield Check("Beverloo's law with k held at 1.4: C", c, 0.58, None)
    slope, offset = np.polyfit(openings, rates**0.4, 1)
    fitted = (slope * openings + offset) ** 2.5
    yield Check("Beverloo's law with the power 5/2: fitted C", slope**2.5, 0.6, 0.05 / 0.6)
    yield Check("Beverloo's law with the power 5/2: fitted k", -offset / slope, 1.5, 0.5 / 1.5)
    yield Check("Beverloo's law with the power 5/2: discharge over the fit", rates / fitted, 1, 0.05)
    axes, clear = ("D / d - k", "discharge, in bulk volume"), openings + offset / slope
    yield Plot("Hopper", axes, (clear, rates), (clear, fitted), "power 5/2", True)


HEAP_LAW = particles.Hooke(kn=5e3, kt=1e4 / 7, gamma_n=30, gamma_t=15, friction=0.5, rolling_friction=0.1)
HEAP_DECK = """
group floor type 2
group loose type 1
pair_style granular
pair_coeff * * {law}
neighbor 0.2 bin
neigh_modify delay 0 exclude group floor floor
fix weight loose gravity 1 vector 0 0 -1
fix hold floor freeze
fix move loose nve/sphere
"""
QUICK_HEAP_OF_LAMMPS = 33.56  # degrees; `heap(quick=True, rerun=True)` measures it again


def _heap_scene(width, depth):
    """A block of grains on a rough ledge, off both sides of which it slumps."""
    rng, corner = np.random.default_rng(0), np.array([-width / 2, 0, 0])
    r, rad, v = _poured(rng, corner + np.array([0, 0, 0.9]), [width, depth, width / 2])
    floor = particles.lattice(corner - np.array([0, 0, 0.5]), [width, depth, 1], 1.0)
    floor[:, 2] = rng.uniform(-0.3, 0.3, len(floor))
    frozen, box = np.arange(len(r) + len(floor)) >= len(r), ([-width, 0, -3], [2 * width, depth, width])
    system = particles.make_system(1.6e-3, *box, HEAP_LAW, (False, True, False), [0, 0, -1])
    grains = np.concatenate([r, floor]), np.pad(rad, (0, len(floor)), constant_values=0.5), 1.0
    v = np.pad(v, ((0, len(floor)), (0, 0)))
    return particles.make_state(system, *grains, v, frozen=frozen, material=frozen, spare=0), system


def _surface(r, width, depth):
    """The mean height of the top grains, by distance from the ridge; and its slope between ridge and edge."""
    r, edges = r[np.abs(r[:, 0]) < width / 2], (np.arange(width + 1) - width / 2, np.arange(0, depth + 1, 2))
    tops = np.zeros((width, depth // 2))
    np.maximum.at(
        tops, (np.digitize(r[:, 0], edges[0]) - 1, np.digitize(r[:, 1] % depth, edges[1]) - 1), r[:, 2]
    )
    x, height = edges[0][1:] - 0.5, tops.mean(1)
    flank = (np.abs(x) > 1) & (np.abs(x) < width / 2 - 1)
    return (x, height), np.degrees(np.arctan(-np.polyfit(np.abs(x[flank]), height[flank], 1)[0]))


def heap(quick=False, rerun=False):
    """The angle of repose, beside that of LAMMPS from the same start. The full form needs LAMMPS."""
    width, depth, seconds = (20, 8, 50) if quick else (36, 10, 100)
    start, system = _heap_scene(width, depth)
    state = start
    for _ in range(seconds):
        state = particles.step(state, system, 625)
        state = particles.remove(state, state.r[:, 2] < -3)
    ps.check(state)
    ours, angle = _surface(np.asarray(state.r)[np.asarray(state.active)], width, depth)
    expected = QUICK_HEAP_OF_LAMMPS
    if rerun or not quick:
        final, _ = lmp.run(start, system, HEAP_DECK.format(law=lmp.hooke(HEAP_LAW, 0.5)), 625 * seconds)
        theirs, expected = _surface(final.r, width, depth)
        yield Plot("Heap on a ledge", ("x / d", "height / d"), ours, theirs, "LAMMPS")
    yield Check("Angle of repose beside LAMMPS, degrees", angle, expected, 0.15 if quick else 0.06)


EXPERIMENTS = [conservation, cooling, jamming, hopper, heap]
